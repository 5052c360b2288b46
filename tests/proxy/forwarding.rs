//! What the upstream gets.

use serde_json::json;

use crate::raw::{LAST_CHUNK, RESULT, Raw, assert_refusal};
use crate::rig::{Rig, VERSIONS, bob, file, files, recorder};
use crate::support::servers::Recorder;
use crate::support::{Draft, URL, Wire, World};

fn last(upstream: &Recorder) -> Wire {
    upstream.requests.lock().unwrap().last().unwrap().clone()
}

#[tokio::test]
async fn the_upstream_gets_the_body_and_only_the_gates_word_on_who_sent_it() {
    let (rig, upstream) = Rig::recorded(World::new()).await;
    let forged = [
        "x-toolgate-subject",
        "x-toolgate-admin",
        "x_toolgate_subject",
        "x-forwarded-for",
        "x_forwarded_for",
        "x-forwarded-host",
        "x-forwarded-proto",
        "x-forwarded-prefix",
        "x-forwarded-client-cert",
        "forwarded",
        "x-real-ip",
        "client-cert",
        "proxy",
        "proxy-authorization",
        "accept-encoding",
    ];
    let draft = forged.into_iter().fold(Draft::agent(), |draft, name| draft.header(name, "forged"));
    let draft = draft.header("cookie", "a=1").twice("cookie").header("x-own", "kept");
    for (http2, via) in VERSIONS.into_iter().zip(["1.1 toolgate", "2 toolgate"]) {
        let seen = rig.send(draft.clone(), &upstream, http2).await;
        assert!(seen.upstream.iter().flatten().all(|(_, value)| value != "forged"), "{seen:?}");
        for (name, value) in [
            ("host", Some(&*upstream.address.to_string())),
            ("x-toolgate-subject", Some("svc")),
            ("x-forwarded-for", Some("127.0.0.1")),
            ("x-forwarded-host", Some("mcp.test")),
            ("x-forwarded-proto", Some("https")),
            ("via", Some(via)),
            ("cookie", Some("a=1; a=1")),
            ("x-own", Some("kept")),
            ("authorization", None),
            ("dpop", None),
        ] {
            assert_eq!(seen.told(name), value, "{name}");
        }
        assert_eq!((last(&upstream).body, &*seen.body), (draft.body.clone(), RESULT));
    }
}

#[tokio::test]
async fn connection_strips_the_clients_headers_before_the_check_and_none_of_the_gates() {
    let (rig, upstream) = Rig::recorded(World::new()).await;
    let named = "x-toolgate-subject, X-Own,x-forwarded-for, host, content-length, upgrade";
    let draft = bob().header("connection", named).header("x-own", "1").header("upgrade", "h2c");
    let seen = rig.send(draft.header("te", "trailers"), &upstream, false).await;
    assert_eq!(seen.told("x-toolgate-subject"), Some("bob"));
    assert_eq!(seen.told("x-forwarded-for"), Some("127.0.0.1"));
    assert_eq!(["x-own", "connection", "upgrade", "te"].map(|name| seen.told(name)), [None; 4]);

    let seen = rig.send(bob().header("connection", "content-type"), &upstream, false).await;
    assert_eq!(seen.reason(), "content_type_unsupported");
    let upgrade = bob().header("connection", "upgrade").header("upgrade", "websocket");
    assert_eq!(rig.send(upgrade, &upstream, false).await.reason(), "upgrade_refused");
}

#[tokio::test]
async fn only_the_trusted_hops_entries_count_and_go_on() {
    let (rig, upstream) = Rig::recorded(World::with("trusted_hops: 1")).await;
    // The second client has the same address as the hop.
    for client in ["203.0.113.9", "127.0.0.1"] {
        let draft = bob().header("x-forwarded-for", format!("10.0.0.1, {client}"));
        let seen = rig.send(draft, &upstream, false).await;
        assert_eq!(seen.told("x-forwarded-for"), Some(&*format!("{client}, 127.0.0.1")));
        rig.outcome().await;
        let audit = rig.world.audit();
        assert_eq!(
            audit.iter().rfind(|line| line["decision"] == "allow").unwrap()["source_ip"],
            client
        );
    }
}

#[tokio::test]
async fn several_servers_need_no_pin_and_each_gets_its_own_path() {
    let (one, other) = (recorder().await, recorder().await);
    let at = |upstream: &Recorder, path| format!("http://{}{path}", upstream.address);
    let mut world = World::new();
    let seen_as = json!({"hosts": ["inner"], "path": "/rewritten"});
    world.set("", json!({"servers": [
        {"url": URL, "upstream": at(&one, "/rpc/"), "public": ["GET /healthz"]},
        {"url": "https://mcp.test/b", "upstream": at(&other, "/"), "upstream_host": "b.internal"},
        {"url": "https://mcp.test/c", "upstream": at(&other, "/mcp"), "match": seen_as},
        {"url": "https://mcp.test/envoys"},
    ]}));
    let rig = Rig::start(world).await;
    let rewrite =
        |wire: &mut Wire| (wire.host, wire.target) = ("inner".into(), "/rewritten".into());
    for (draft, upstream, target) in [
        (bob().edit(|wire| wire.target += "?a=%20"), &one, "/rpc/?a=%20"),
        (bob().edit(|wire| wire.target = "http://mcp.test/mcp".into()), &one, "/rpc/"),
        (bob().request("GET", "https://mcp.test/healthz"), &one, "/healthz"),
        (bob().to("https://mcp.test/c").edit(rewrite), &other, "/mcp"),
        (bob().to("https://mcp.test/b"), &other, "/"),
    ] {
        assert_eq!(rig.send(draft, upstream, false).await.reason(), "forwarded", "{target}");
        assert_eq!(last(upstream).target, target);
    }
    assert_eq!(last(&other).header("host"), "b.internal");
    for (url, cause) in
        [("https://mcp.test/envoys", "no `upstream`"), ("https://mcp.test/d", "mcp.test/d")]
    {
        let seen = rig.send(bob().to(url), &one, false).await;
        assert_eq!(seen.reason(), "server_unknown");
        assert!(seen.message().contains(cause), "{seen:?}");
    }
}

#[tokio::test]
async fn a_rest_path_goes_below_the_upstreams() {
    let upstream = recorder().await;
    for (base, read, status) in [
        ("", "/files/a%20b?v=2", "/files/status"),
        ("/", "/a%20b?v=2", "/status"),
        ("/v1", "/v1/a%20b?v=2", "/v1/status"),
    ] {
        let mut world = files();
        world.set("/servers/0", json!({"upstream": format!("http://{}{base}", upstream.address)}));
        let rig = Rig::start(world).await;
        for (draft, target) in [
            (file("GET", "/a%20b?v=2"), read),
            (file("GET", "/status").without("authorization"), status),
            (bob().request("GET", "https://api.test/healthz"), "/healthz"),
        ] {
            assert_eq!(rig.send(draft, &upstream, true).await.reason(), "forwarded", "{target}");
            assert_eq!(last(&upstream).target, target);
        }
    }
}

#[tokio::test]
async fn ambiguous_framing_is_refused_and_nothing_goes_upstream() {
    let mut world = World::new();
    world.set("/servers/0", json!({"public": ["PUT /healthz"]}));
    let (rig, upstream) = Rig::recorded(world).await;
    let send = async |text: String| {
        let mut client = Raw::connect(rig.address).await;
        client.write(text).await;
        client.message().await
    };
    let public = |lines: &str| format!("PUT /healthz HTTP/1.1\r\n{lines}\r\n{LAST_CHUNK}");
    for lines in [
        "host: mcp.test\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n",
        "host: mcp.test\r\ntransfer-encoding: chunked\r\ncontent-length: 5\r\n",
        "host: mcp.test\r\ntransfer-encoding: gzip, chunked\r\n",
        "host: mcp.test\r\ntransfer-encoding: chunked\r\ntransfer-encoding: chunked\r\n",
        "host: mcp.test\r\nhost: other.test\r\n",
        "",
    ] {
        assert_refusal(&send(public(lines)).await, 400, "framing_ambiguous");
    }
    for (text, reason) in [
        ("GET http://mcp.test/healthz HTTP/1.1\r\nhost: other.test\r\n\r\n", "framing_ambiguous"),
        (
            "POST /mcp HTTP/1.1\r\nhost: mcp.test\r\ntransfer-encoding: chunked\r\n\r\n1\r\nab\r\n",
            "framing_ambiguous",
        ),
        ("CONNECT mcp.test:443 HTTP/1.1\r\nhost: mcp.test:443\r\n\r\n", "upgrade_refused"),
        ("OPTIONS * HTTP/1.1\r\nhost: mcp.test\r\n\r\n", "path_ambiguous"),
    ] {
        assert_refusal(&send(text.into()).await, 400, reason);
    }
    // hyper refuses these before they are requests.
    for lines in [
        "content-length: 5\r\ncontent-length: 6",
        "content-length: +5",
        "content-length : 5",
        "transfer-encoding: identity",
        "a: b\r\n folded",
    ] {
        let answer = send(public(&format!("host: mcp.test\r\n{lines}\r\n"))).await;
        assert!(answer.starts_with("HTTP/1.1 400 "), "{lines}: {answer}");
    }
    let seen = rig.send(bob().header("host", "other.test"), &upstream, true).await;
    assert_eq!((seen.reason(), upstream.count()), ("framing_ambiguous", 0));
    let valid = send(public("host: mcp.test\r\ntransfer-encoding: chunked\r\n")).await;
    assert!(valid.ends_with(RESULT), "{valid}");
}

#[tokio::test]
async fn a_chunked_call_that_expects_leave_goes_on_whole_and_without_its_trailers() {
    let (rig, upstream) = Rig::played(World::new()).await;
    let body = String::from_utf8(bob().body).unwrap();
    let head = bob().without("content-length").header("transfer-encoding", "chunked");
    let head = head.header("expect", "100-continue").header("trailer", "x-toolgate-subject");
    let mut client = rig.open(head.edit(|wire| wire.body.clear())).await;
    client.until("HTTP/1.1 100 Continue\r\n\r\n").await;
    client.chunk(&body[..9]).await;
    client.chunk(&body[9..]).await;
    client.write("0\r\nx-toolgate-subject: forged\r\n\r\n").await;

    let mut upstream = upstream.accept().await;
    let got = upstream.message().await;
    assert!(got.ends_with(&body), "{got}");
    assert!(
        ["chunked", "expect", "trailer", "forged"].iter().all(|word| !got.contains(word)),
        "{got}"
    );
    upstream
        .answer("connection: x-hop\r\nx-hop: 1\r\nkeep-alive: timeout=5\r\nx-end: 1\r\n", RESULT)
        .await;
    let answer = client.message().await;
    assert!(
        answer.contains("x-end") && !answer.contains("x-hop") && !answer.contains("keep-alive"),
        "{answer}"
    );
}

#[tokio::test]
async fn an_upload_passes_as_it_comes() {
    let (rig, upstream) = Rig::played(files()).await;
    let mut client = rig.open(file("PUT", "/a").header("transfer-encoding", "chunked")).await;
    client.chunk("first").await;
    let mut upstream = upstream.accept().await;
    upstream.until("first").await;
    client.write("0\r\nx-toolgate-subject: forged\r\n\r\n").await;
    assert_eq!(upstream.until(LAST_CHUNK).await, format!("\r\n{LAST_CHUNK}"));
    upstream.answer("", "{}").await;
    assert!(client.message().await.ends_with("{}"));
    assert_eq!(rig.outcome().await["status"], 200);
}

#[tokio::test]
async fn only_a_body_that_must_be_judged_is_refused_for_its_size() {
    let large: Vec<_> = (0..9_u32 << 20).map(|index| (index % 251) as u8).collect();
    let mut observed = World::new();
    observed.set("/servers/0", json!({"mode": "observe"}));
    for (world, draft, reason) in [
        (World::new(), bob(), "body_too_large"),
        (observed, bob(), "forwarded"),
        (files(), file("PUT", "/a"), "forwarded"),
    ] {
        let (rig, upstream) = Rig::recorded(world).await;
        let sized = draft.body(large.clone());
        let chunked =
            sized.clone().without("content-length").header("transfer-encoding", "chunked");
        for (draft, http2) in [(sized.clone(), false), (sized, true), (chunked, false)] {
            assert_eq!(rig.send(draft, &upstream, http2).await.reason(), reason);
            assert!(reason != "forwarded" || last(&upstream).body == large);
        }
    }
}
