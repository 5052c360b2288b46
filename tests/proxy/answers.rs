//! What the client gets, and what is recorded of it.

use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::raw::{EVENTS, JSON, LAST_CHUNK, RESULT, assert_refusal};
use crate::rig::{Rig, VERSIONS, bob, bobs_stream, file, files};
use crate::support::peers::free_address;
use crate::support::servers::Recorder;
use crate::support::{URL, World, eventually};

#[tokio::test]
async fn a_list_is_filtered_and_private_or_else_withheld() {
    let (rig, upstream) = Rig::played(World::new()).await;
    let tools = json!([{"name": "acme:crm:search"}, {"name": "beta:hr:salaries"}]);
    let list = json!({"jsonrpc": "2.0", "id": 7, "result": {"tools": tools}}).to_string();
    let asking = || bob().rpc("tools/list", json!({}));
    let mut client = rig.open(asking()).await;
    let mut upstream = upstream.called().await;
    upstream.answer("etag: \"1\"\r\ncache-control: public\r\n", &list).await;
    let answer = client.message().await;
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(head.contains("cache-control: private, no-store") && !head.contains("etag"), "{head}");
    let body: Value = serde_json::from_str(body).unwrap();
    assert_eq!(body["result"]["tools"], json!([tools[0]]));

    client.request(&rig.sign(asking())).await;
    upstream.message().await;
    let event = format!("data: {list}\n\n");
    let head =
        EVENTS.replace("transfer-encoding: chunked", &format!("content-length: {}", event.len()));
    upstream.write(head + &event).await;
    let events = client.until(&format!("\r\n{LAST_CHUNK}")).await;
    assert!(events.contains("acme:crm:search") && !events.contains("salaries"), "{events}");

    client.request(&rig.sign(asking())).await;
    upstream.message().await;
    upstream.answer("", &list[1..]).await;
    assert_refusal(&client.message().await, 502, "list_unreadable");
    assert_eq!(rig.outcome().await["failure"], "list_unreadable");
}

#[tokio::test]
async fn a_session_in_an_answer_is_its_callers_and_a_tools_error_is_recorded() {
    let (rig, upstream) = Rig::played(World::new()).await;
    let mut client = rig.open(bob()).await;
    let failed = r#"{"jsonrpc":"2.0","id":7,"result":{"isError":true}}"#;
    upstream.called().await.answer("mcp-session-id: s1\r\n", failed).await;
    assert!(client.message().await.ends_with(failed));
    let outcome = rig.outcome().await;
    assert_eq!((&outcome["status"], &outcome["tool_error"]), (&json!(200), &json!(true)));
    assert_eq!(outcome["failure"], Value::Null);

    let other = bob().claims(json!({"sub": "eve", "roles": ["stoa.admin"]}));
    let mut client = rig.open(other.header("mcp-session-id", "s1")).await;
    assert_refusal(&client.message().await, 403, "session_foreign");
}

#[tokio::test]
async fn events_pass_as_they_come_until_the_client_leaves() {
    let (rig, upstream) = Rig::played(World::new()).await;
    let mut client = rig.open(bob()).await;
    let mut upstream = upstream.called().await;
    upstream.write(EVENTS).await;
    client.until("\r\n\r\n").await;
    for event in [
        "id: 1\ndata:\n\n",
        ": still here\n\n",
        "data: {\"method\":\"notifications/progress\"}\n\n",
    ] {
        upstream.chunk(event).await;
        client.until(event).await;
    }
    drop(client);
    assert_eq!(upstream.rest().await, "");
    assert_eq!(rig.outcome().await["failure"], "cancelled");
}

#[tokio::test]
async fn a_cancelled_call_is_cancelled_upstream() {
    let (rig, upstream) = Rig::played(World::new()).await;
    for http2 in VERSIONS {
        let wire = rig.sign(bob());
        let mut called = tokio::select! {
            seen = rig.exchange(&wire, http2) => panic!("{seen:?}"),
            called = upstream.called() => called,
        };
        assert_eq!(called.rest().await, "");
        assert_eq!(rig.outcome().await["failure"], "cancelled");
    }
}

#[tokio::test]
async fn a_stream_ends_with_its_token_or_at_the_maximum_call_duration() {
    let (rig, upstream) = Rig::played(World::with("max_call_duration: 1s")).await;
    let mut streams = Vec::new();
    for (draft, is_told) in [(bobs_stream(), false), (bob(), true)] {
        let client = rig.open(draft.time("exp", 4)).await;
        let mut called = upstream.called().await;
        called.write(EVENTS).await;
        streams.push((client, called, is_told));
    }
    for (mut client, mut called, is_told) in streams {
        client.until("\r\n\r\n").await;
        let events = client.until(LAST_CHUNK).await;
        assert_eq!(
            events.contains(r#""id":7"#) && events.contains("token_expired"),
            is_told,
            "{events}"
        );
        assert_eq!(called.rest().await, "");
    }
    assert_eq!(rig.outcome().await["failure"], "token_expired");
}

#[tokio::test]
async fn an_upstream_that_is_down_gives_502() {
    let mut world = World::new();
    world.set("/servers/0", json!({"upstream": format!("http://{}", free_address())}));
    let rig = Rig::start(world).await;
    let seen = rig.exchange(&rig.sign(bob()), true).await;
    assert_eq!(
        (seen.status, seen.reason(), &seen.json()["id"]),
        (502, "upstream_unavailable", &json!(7))
    );
    assert_eq!(rig.outcome().await["failure"], "upstream_unavailable");
    let series = r#"toolgate_proxy_failures_total{reason="upstream_unavailable"}"#;
    assert_eq!(rig.sidecar.metric(series).await, 1.0);
}

#[tokio::test]
async fn an_upstream_that_is_slow_gives_504() {
    let (rig, upstream) = Rig::played(World::with("proxy: {answer_timeout: 700ms}")).await;
    for start in [String::new(), format!("{JSON}content-length: 9\r\n\r\n{{")] {
        let mut client = rig.open(bob()).await;
        let mut called = upstream.called().await;
        called.write(start).await;
        assert_refusal(&client.message().await, 504, "upstream_timeout");
        assert_eq!(called.rest().await, "");
        assert_eq!(rig.outcome().await["failure"], "upstream_timeout");
    }
}

#[tokio::test]
async fn an_answer_that_is_cut_short_or_no_http_gives_502() {
    for (world, draft) in [(World::new(), bob()), (files(), file("GET", "/a"))] {
        let (rig, upstream) = Rig::played(world).await;
        for start in [
            String::new(),
            "hello\r\n\r\n".into(),
            JSON.into(),
            format!("{JSON}content-length: 9\r\n\r\n{{}}"),
            format!("{JSON}transfer-encoding: gzip, chunked\r\n\r\n{LAST_CHUNK}"),
            "HTTP/1.1 101 Switching Protocols\r\nupgrade: websocket\r\n\r\n".into(),
        ] {
            let mut client = rig.open(draft.clone()).await;
            upstream.called().await.write(start).await;
            assert_refusal(&client.message().await, 502, "upstream_broken");
            assert_eq!(rig.outcome().await["failure"], "upstream_broken");
        }
    }
}

#[tokio::test]
async fn an_upstreams_head_may_have_100_headers_in_64_kib() {
    let (rig, upstream) = Rig::played(World::new()).await;
    for (count, length, status) in
        [(97, 1, 200), (98, 1, 502), (1, 63 << 10, 200), (1, 200 << 10, 502)]
    {
        let line = format!("x-more: {}\r\n", "x".repeat(length));
        let head =
            format!("{JSON}connection: close\r\ncontent-length: 2\r\n{}", line.repeat(count));
        let mut client = rig.open(bob()).await;
        let mut called = upstream.called().await;
        tokio::spawn(async move { called.stream.write_all((head + "\r\n{}").as_bytes()).await });
        let first_line = client.until("\r\n").await;
        assert!(first_line.starts_with(&format!("HTTP/1.1 {status}")), "{count} of {length}");
    }
}

#[tokio::test]
async fn a_stream_that_is_cut_short_is_cut_for_the_client_too() {
    let (rig, upstream) = Rig::played(World::new()).await;
    let mut client = rig.open(bob()).await;
    upstream.called().await.write(format!("{EVENTS}9\r\ndata: 1\n\n\r\n")).await;
    let got = client.rest().await;
    assert!(got.ends_with("data: 1\n\n\r\n"), "{got}");
    assert_eq!(rig.outcome().await["failure"], "upstream_broken");
}

#[tokio::test]
async fn a_standing_stream_may_be_answered_in_any_framing() {
    let (rig, upstream) = Rig::played(World::new()).await;
    let unframed = "HTTP/1.0 200 OK\ncontent-type: text/event-stream\n\n";
    let whole = "data: 1\n\n\r\n0\r\n\r\n";
    for (answer, end, failure) in [
        (format!("HTTP/1.1 103 Early Hints\r\n\r\n{EVENTS}9\r\n{whole}"), whole, None),
        (format!("{unframed}data: 1\n\n"), whole, None),
        ("HTTP/1.1 405 No\r\ncontent-length: 2\r\n\r\nno".into(), "\r\n\r\nno", None),
        (
            "HTTP/1.1 405 No\r\nconnection: close\r\ncontent-length: 0\r\n\r\n".into(),
            "GMT\r\n\r\n",
            None,
        ),
        (format!("{EVENTS}9\r\ndata: 1\n\n\r\n"), "data: 1\n\n\r\n", Some("upstream_broken")),
        ("HTTP/1.1 200 OK\r\n".into(), "}", Some("upstream_broken")),
    ] {
        let mut client = rig.open(bobs_stream().header("connection", "close")).await;
        upstream.called().await.write(&answer).await;
        let got = client.rest().await;
        assert!(got.ends_with(end), "{answer:?}: {got:?}");
        assert_eq!(rig.outcome().await["failure"].as_str(), failure, "{answer:?}");
    }
}

#[tokio::test]
async fn answers_without_a_body_or_a_length_keep_their_meaning() {
    let mut world = files();
    world.set("/servers/0", json!({"public": ["HEAD /size"]}));
    let (rig, upstream) = Rig::played(world).await;
    let mut client = rig.open(bob().request("HEAD", "https://api.test/size")).await;
    let mut called = upstream.called().await;
    called.write(format!("{JSON}content-length: 900000\r\n\r\n")).await;
    assert!(client.until("\r\n\r\n").await.contains("content-length: 900000"));

    client.request(&rig.sign(file("PUT", "/a"))).await;
    assert!(called.message().await.contains("content-length: 0"));
    called.write("HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n").await;
    assert!(client.message().await.starts_with("HTTP/1.1 204"));
    assert_eq!(rig.outcome().await["failure"], Value::Null);

    client.request(&rig.sign(file("GET", "/a"))).await;
    called.message().await;
    called.write("HTTP/1.0 200 OK\r\n\r\nto the end").await;
    drop(called);
    assert!(client.until("to the end\r\n0\r\n\r\n").await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn a_connection_is_reused_across_a_reload_and_no_call_is_sent_twice() {
    let (mut rig, upstream) = Rig::played(World::with("proxy: {upstream_idle_timeout: 5m}")).await;
    let mut client = rig.open(bob()).await;
    let mut called = upstream.called().await;
    called.answer("", RESULT).await;
    client.message().await;

    rig.world.set("/proxy", json!({"answer_timeout": "1m"}));
    let reloads = r#"toolgate_config_reloads_total{result="ok"}"#;
    eventually("the config reloads", async || rig.sidecar.metric(reloads).await == 1.0).await;
    client.request(&rig.sign(bobs_stream().without("accept"))).await;
    called.message().await;
    drop(called);
    assert_refusal(&client.message().await, 502, "upstream_broken");
    assert!(upstream.is_undisturbed());
}

#[tokio::test]
async fn a_connection_that_the_upstream_closed_or_spoke_on_is_not_used() {
    let (rig, upstream) = Rig::played(World::with("proxy: {upstream_idle_timeout: 5m}")).await;
    let mut kept = Vec::new();
    for speaks in [false, true, false] {
        let mut client = rig.open(bob()).await;
        let mut called = upstream.called().await;
        called.answer("", RESULT).await;
        assert!(client.message().await.ends_with(RESULT));
        if speaks {
            called.answer("", r#"{"for":"the next caller"}"#).await;
            kept.push(called);
        }
    }
}

#[tokio::test]
async fn an_idle_upstream_connection_is_closed() {
    let (rig, upstream) = Rig::played(World::with("proxy: {upstream_idle_timeout: 100ms}")).await;
    let _client = rig.open(bob()).await;
    let mut called = upstream.called().await;
    called.answer("", RESULT).await;
    assert_eq!(called.rest().await, "");
}

#[tokio::test]
async fn a_drain_ends_standing_streams_and_finishes_calls() {
    let (mut rig, upstream) = Rig::played(World::new()).await;
    let mut listener = rig.open(bobs_stream()).await;
    let mut stream = upstream.called().await;
    stream.write(EVENTS).await;
    listener.until("\r\n\r\n").await;
    let mut caller = rig.open(bob()).await;
    let mut call = upstream.called().await;

    rig.sidecar.process.signal("TERM");
    assert_eq!(listener.rest().await, LAST_CHUNK);
    call.answer("", RESULT).await;
    assert!(caller.rest().await.ends_with(RESULT));
    assert!(rig.sidecar.process.exit().await.success());
    let audit = rig.world.audit();
    assert_eq!(
        audit.iter().filter(|line| line["status"] == 200 && line["failure"].is_null()).count(),
        2
    );
}

#[tokio::test]
async fn a_call_that_outlasts_the_drain_still_has_its_outcome() {
    let mut world = World::new();
    world.set("/listen", json!({"drain_timeout": "1s"}));
    let (mut rig, upstream) = Rig::played(world).await;
    let _caller = rig.open(bob()).await;
    let _call = upstream.called().await;
    rig.sidecar.process.signal("TERM");
    assert!(rig.sidecar.process.exit().await.success());
    assert_eq!(rig.outcome().await["failure"], "cancelled");
}

#[tokio::test]
async fn a_call_whose_client_leaves_during_the_check_gets_its_outcome() {
    let (rig, _upstream) = Rig::played(World::new()).await;
    for _ in 0..30 {
        drop(rig.open(bob()).await);
    }
    eventually("each allowed call has an outcome", async || {
        let log = rig.world.read("audit.jsonl");
        let allowed = log.matches(r#""reason":"allowed""#).count();
        allowed > 0 && allowed == log.matches(r#""failure":"cancelled""#).count()
    })
    .await;
}

#[tokio::test]
async fn a_list_with_content_is_filtered_and_an_empty_session_is_nobodys() {
    let (rig, upstream) = Rig::played(World::new()).await;
    let list = r#"{"jsonrpc":"2.0","id":7,"result":{"content":[],"tools":[{"name":"hidden"}]}}"#;
    for subject in ["alice", "eve"] {
        let caller = bob().claims(json!({"sub": subject, "roles": ["stoa.admin"]}));
        let mut client = rig.open(caller.rpc("tools/list", json!({}))).await;
        upstream.called().await.answer("connection: close\r\nmcp-session-id:\r\n", list).await;
        let answer = client.message().await;
        assert!(answer.contains(r#""tools":[]"#), "{answer}");
    }
}

#[tokio::test]
async fn a_body_that_was_not_judged_is_the_last_thing_on_its_connection() {
    let (rig, upstream) = Rig::played(files()).await;
    let mut client = rig.open(file("PUT", "/a").body("GET /secret HTTP/1.1\r\n\r\n")).await;
    let mut called = upstream.accept().await;
    assert!(called.message().await.contains("connection: close\r\n"));
    called.answer("", RESULT).await;
    client.message().await;
    assert_eq!(called.rest().await, "");
}

#[tokio::test]
async fn an_upload_with_an_expired_token_ends_at_the_maximum_call_duration() {
    let mut world = files();
    world.set("", json!({"max_call_duration": "1s"}));
    let (rig, upstream) = Rig::played(world).await;
    let endless = file("PUT", "/a").header("transfer-encoding", "chunked").time("exp", 3);
    let mut client = rig.open(endless).await;
    client.chunk("a start").await;
    let mut called = upstream.accept().await;
    assert_refusal(&client.message().await, 401, "token_expired");
    assert!(!called.rest().await.ends_with(&format!("\r\n{LAST_CHUNK}")));
}

#[tokio::test]
async fn a_connection_that_reads_nothing_holds_a_bounded_number_of_large_answers() {
    let tool = json!({"name": "acme:crm:search", "description": "x".repeat(20 << 20)});
    let list = json!({"jsonrpc": "2.0", "id": 7, "result": {"tools": [tool]}}).to_string();
    let upstream = Recorder::start(move |_| (200, list.clone())).await;
    let mut world = World::new();
    world.set("/servers/0", json!({"upstream": format!("http://{}", upstream.address)}));
    let rig = Rig::start(world).await;
    let connection = TokioIo::new(tokio::net::TcpStream::connect(rig.address).await.unwrap());
    let mut builder = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
    builder.initial_stream_window_size(64 << 10);
    let (mut sender, driver) = builder.handshake(connection).await.unwrap();
    tokio::spawn(driver);
    let (wire, mut unread) = (rig.sign(bob().rpc("tools/list", json!({}))), Vec::new());
    for _ in 0..5 {
        let request = (wire.headers.iter())
            .fold(http::Request::post(URL), |request, (name, value)| request.header(name, value));
        let request = request.body(String::from_utf8(wire.body.clone()).unwrap()).unwrap();
        unread.push(sender.send_request(request).await.unwrap());
    }
    let statuses: Vec<_> = unread.iter().map(|answer| answer.status().as_u16()).collect();
    assert_eq!(statuses, [200, 200, 200, 200, 502]);
}

#[tokio::test]
async fn a_large_list_on_another_calls_stream_is_filtered_and_a_large_result_is_not() {
    let (rig, upstream) = Rig::played(World::new()).await;
    let items = json!([{"name": "hidden", "text": "x".repeat(2 << 20)}]);
    for (result, shown) in
        [(r#"{"tools":"#, r#""tools":[]"#), (r#"{"content":[],"tools":"#, "hidden")]
    {
        let mut client = rig.open(bob()).await;
        let body = format!(r#"{{"id":"\"content\":","result":{result}{items}}}}}"#);
        let mut called = upstream.called().await;
        let head = format!("{JSON}connection: close\r\ncontent-length: {}\r\n\r\n", body.len());
        tokio::spawn(async move { called.stream.write_all((head + &body).as_bytes()).await });
        assert!(client.until(shown).await.starts_with("HTTP/1.1 200"));
    }
}
