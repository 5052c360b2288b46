//! Answers on their way through ext_proc.

use serde_json::json;

use crate::rig::{Filter, Rig};
use crate::support::peers::{Envoy, replaced};
use crate::support::{Draft, URL, World, eventually};
use crate::upstream::{EVENTS, JSON};

const MINE: &str = "acme:crm:search";
const HIDDEN: &str = "beta:hr:salaries";
const AS_JSON: &[(&str, &str)] = &[("content-type", JSON)];
const RESULT: &str = r#"{"jsonrpc":"2.0","id":7,"result":{"content":[],"isError":true}}"#;

fn bob() -> Draft {
    Draft::person("stoa.consumer")
}

fn ask() -> Draft {
    bob().rpc("tools/list", json!({}))
}

fn resume() -> Draft {
    bob().request("GET", URL).header("last-event-id", "1")
}

/// It names each of two tools `times` times.
fn list(times: usize) -> String {
    let tools = [HIDDEN, MINE].map(|name| json!({"name": name, "description": "x".repeat(1000)}));
    let tools: Vec<_> = tools.iter().cycle().take(2 * times).collect();
    json!({"jsonrpc": "2.0", "id": 7, "result": {"tools": tools}}).to_string()
}

async fn each_rig(test: impl AsyncFn(Rig, Filter)) {
    for (filter, http2) in Filter::ALL.into_iter().flat_map(|own| [(own, false), (own, true)]) {
        println!("{filter:?}, HTTP/2: {http2}");
        test(Rig::start(filter, http2).await, filter).await;
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn lists_of_any_size_are_filtered_as_json_and_as_events() {
    each_rig(async |rig, _| {
        for times in [1, 3000] {
            let headers = [AS_JSON[0], ("etag", "\"1\""), ("cache-control", "public")];
            rig.upstream.will_send(&headers, list(times));
            let seen = rig.send(ask()).await;
            assert_eq!(seen.tools(), vec![MINE; times]);
            let caching = (seen.header("cache-control"), seen.header("etag"));
            assert_eq!(caching, (Some("private, no-store"), None));

            rig.upstream.will_stream(EVENTS).write(&format!("data: {}\n\n", list(times)));
            assert_eq!(rig.send(ask()).await.tools(), vec![MINE; times]);
        }
        rig.upstream.will_send(AS_JSON, list(1));
        let large = bob().rpc("tools/list", json!({"cursor": "c".repeat(1 << 20)}));
        assert_eq!(rig.send(large).await.tools(), [MINE]);
        let outcome = rig.outcome(5).await;
        assert_eq!((&outcome["status"], outcome.get("failure")), (&json!(200), None));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn events_pass_as_they_come_and_a_replayed_list_is_filtered() {
    each_rig(async |rig, _| {
        let (writer, priming) = (rig.upstream.will_stream(EVENTS), "id: 1\nretry: 5\ndata:\n\n");
        // Its headers do not wait for an event.
        let mut seen = rig.open(resume()).await;
        writer.write(priming);
        seen.until(priming).await;
        let event = format!("data: {}\n\n", list(1));
        let (start, rest) = event.split_at(1500);
        writer.write(start).write(rest).write(": more\n");
        seen.until(": more").await;
        assert_eq!(seen.tools(), [MINE]);

        drop(seen);
        assert_eq!(rig.outcome(1).await["failure"], "cancelled");
        eventually("the upstream is let go", async || writer.write(":\n").is_closed()).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_list_that_cannot_be_read_is_withheld() {
    each_rig(async |rig, filter| {
        rig.upstream.will_send(&[AS_JSON[0], ("content-encoding", "gzip")], list(1));
        let seen = rig.send(ask()).await;
        assert_eq!(
            (seen.verdict(), seen.header("content-encoding")),
            ((502, "list_unreadable"), None)
        );

        for times in [1, 500] {
            rig.upstream.will_send(AS_JSON, list(times) + "}");
            let seen = rig.send(ask()).await;
            assert_eq!(seen.message()["error"]["data"]["reason"], "list_unreadable");
            assert_eq!(seen.head.status, if filter == Filter::Streamed { 200 } else { 502 });
        }

        let writer = rig.upstream.will_stream(EVENTS);
        writer.write(&format!("data: {}}}\n\n", list(1))).write(&format!("data: {}\n\n", list(1)));
        // Only in full duplex does the answer end while the upstream goes on.
        let _open = (filter != Filter::Streamed).then_some(writer);
        let seen = rig.send(ask()).await;
        assert_eq!(seen.message()["error"]["data"]["reason"], "list_unreadable");
        assert!(!seen.text.contains(HIDDEN) && !seen.is_cut, "{seen:?}");
        assert_eq!(rig.outcome(4).await["failure"], "list_unreadable");
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn trailers_let_no_list_through() {
    for filter in Filter::ALL {
        let rig = Rig::start(filter, true).await;
        let unended = format!("data: {}", list(100));
        for (kind, body) in
            [(JSON, list(100)), (EVENTS, format!("{unended}\n\n")), (EVENTS, unended)]
        {
            let writer = rig.upstream.will_stream(kind);
            writer.write(&body);
            writer.trailer();
            let seen = rig.send(ask()).await;
            if filter == Filter::Streamed && !body.ends_with('\n') {
                assert_eq!(seen.text, "");
            } else {
                assert_eq!(seen.tools(), vec![MINE; 100]);
                assert_eq!(seen.trailers.unwrap()["x-trailer"], "kept");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn other_answers_pass_unchanged_and_the_matcher_spares_them_the_trip() {
    each_rig(async |rig, filter| {
        let long = format!("[{}]", vec![RESULT; 20_000].join(","));
        for body in [RESULT, &long, ""] {
            rig.upstream.will_send(AS_JSON, body.to_owned());
            let seen = rig.send(bob()).await;
            assert!(seen.text == body);
            if filter == Filter::Shipped && !body.is_empty() {
                assert_eq!(seen.header("content-length"), Some(&*body.len().to_string()));
            }
        }
        rig.upstream.will_send(AS_JSON, "up");
        assert_eq!(rig.send(bob().request("GET", "https://mcp.test/healthz")).await.text, "up");

        let refused = rig.send(bob().tool(HIDDEN, json!({}))).await;
        assert_eq!(
            (refused.verdict(), &refused.message()["id"]),
            ((403, "tool_unknown"), &json!(7))
        );
        let metadata = "https://mcp.test/.well-known/oauth-protected-resource/mcp";
        assert_eq!(rig.send(bob().request("GET", metadata)).await.message()["resource"], URL);
        let hidden_path = bob().edit(|wire| wire.target = "/a%2fb".into());
        let is_unfollowed = filter == Filter::Shipped;
        assert_eq!(
            (rig.streams().await == 0, rig.outcomes().is_empty()),
            (is_unfollowed, is_unfollowed)
        );
        assert_eq!(rig.send(hidden_path).await.verdict(), (400, ""));

        // Nothing that a client sends is the metadata that the matcher reads.
        rig.upstream.will_send(AS_JSON, list(1));
        let claiming = ask().header("ticket", "").header("x-toolgate-ticket", "");
        assert_eq!(rig.send(claiming.header("accept-encoding", "gzip")).await.tools(), [MINE]);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_session_is_its_first_callers_from_the_answer_on() {
    let rig = Rig::start(Filter::Shipped, false).await;
    let eve = || Draft::person("stoa.admin").claims(json!({"sub": "eve"}));
    let handed = [AS_JSON[0], ("mcp-session-id", "s-1")];
    rig.upstream.will_send(&handed, "{}");
    assert_eq!(
        rig.send(bob().rpc("initialize", json!({}))).await.header("mcp-session-id"),
        Some("s-1")
    );
    assert_eq!(
        rig.send(eve().header("mcp-session-id", "s-1")).await.verdict().1,
        "session_foreign"
    );

    rig.upstream.will_send(&handed, "");
    let seen = rig.send(eve().rpc("initialize", json!({}))).await;
    assert_eq!((seen.verdict(), seen.header("mcp-session-id")), ((502, "answer_withheld"), None));
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn all_outcomes_follows_every_call() {
    let mut world = World::new();
    world.set("/audit", json!({"all_outcomes": true}));
    let rig = Rig::start_with(world, false, |config| config).await;
    rig.upstream.will_send(AS_JSON, RESULT);
    assert_eq!(rig.send(bob()).await.text, RESULT);
    let (outcome, audit) = (rig.outcome(1).await, rig.stack.world.audit());
    let decision = audit.iter().find(|line| line["decision"] == "allow").unwrap();
    assert_eq!((&outcome["id"], &outcome["tool_error"]), (&decision["id"], &json!(true)));

    let file = "x".repeat(5 << 20);
    rig.upstream.will_send(&[("content-type", "text/plain")], file.clone());
    assert!(rig.send(bob()).await.text == file);
    assert_eq!(rig.outcome(2).await.get("failure"), None);

    rig.upstream.will_stream(EVENTS).write(&format!("data: {}\n\n", list(1)));
    assert_eq!(rig.send(bob()).await.tools(), [MINE]);
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_careless_ext_proc_config_withholds_lists_and_says_why() {
    for (from, to, cause) in [
        ("untyped: [envoy.filters.http.ext_authz]", "untyped: []", "forwarding_namespaces"),
        ("FULL_DUPLEX_STREAMED", "NONE", "response_body_mode"),
        ("FULL_DUPLEX_STREAMED", "BUFFERED_PARTIAL", "response_body_mode"),
        ("response_header_mode: SEND", "response_header_mode: SKIP", "response_header_mode"),
        ("request_header_mode: SEND", "request_body_mode: BUFFERED", "request's body"),
    ] {
        let rig = Rig::start_with(World::new(), false, |config| replaced(&config, from, to)).await;
        rig.upstream.will_send(AS_JSON, list(1));
        let seen = rig.send(ask()).await;
        assert!(rig.stack.world.read("toolgate.err").contains(cause), "{to}");
        // Headers that toolgate is not shown may be gone before it can refuse.
        if cause == "forwarding_namespaces" {
            assert_eq!((seen.verdict(), rig.upstream.was_asked()), ((403, "check_missing"), false));
        } else if !(cause == "response_header_mode" && seen.is_cut && seen.text.is_empty()) {
            assert_eq!(
                (seen.verdict(), seen.text.contains(cause)),
                ((502, "answer_withheld"), true)
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_ticket_from_another_gate_is_refused_before_the_call_is_made() {
    let other = World::new();
    let stranger = crate::support::process::Sidecar::start(&other, &[]).await;
    let rig = Rig::start_with(World::new(), false, |config| {
        let config = Envoy::with_filters(&config, |filters| {
            filters[1]["typed_config"]["extension_config"]["typed_config"]["grpc_service"] =
                json!({"envoy_grpc": {"cluster_name": "other"}});
        });
        let mut config: serde_json::Value = config.parse().unwrap();
        let clusters = config["static_resources"]["clusters"].as_array_mut().unwrap();
        let mut cluster = clusters[0].clone();
        cluster["name"] = json!("other");
        let endpoint = &mut cluster["load_assignment"]["endpoints"][0]["lb_endpoints"][0];
        endpoint["endpoint"]["address"]["socket_address"]["port_value"] =
            stranger.ext_authz.rsplit(':').next().unwrap().parse().unwrap();
        clusters.push(cluster);
        config.to_string()
    })
    .await;
    rig.upstream.will_send(AS_JSON, list(1));
    assert_eq!(rig.send(ask()).await.verdict(), (502, "answer_withheld"));
    assert!(!rig.upstream.was_asked());
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_drain_ends_streams_and_a_crash_lets_nothing_through() {
    let stop = async |filter, signal| {
        let mut rig = Rig::start(filter, false).await;
        let writer = rig.upstream.will_stream(EVENTS);
        writer.write(": open\n");
        let mut seen = rig.open(resume()).await;
        seen.until(": open").await;
        rig.stack.sidecar.process.signal(signal);
        assert_eq!(rig.stack.sidecar.process.exit().await.success(), signal == "TERM");
        writer.write(&format!("data: {}\n\n", list(1)));
        let seen = seen.end().await;
        assert!(!seen.text.contains(HIDDEN));
        assert_eq!(seen.is_cut, filter == Filter::Streamed || signal == "KILL");
        assert_eq!(rig.outcomes().len(), usize::from(signal == "TERM"));
        assert!(!rig.stack.world.read("toolgate.err").contains("still open"));
    };
    tokio::join!(
        stop(Filter::Shipped, "TERM"),
        stop(Filter::Unmatched, "TERM"),
        stop(Filter::Streamed, "TERM"),
        stop(Filter::Shipped, "KILL"),
        stop(Filter::Streamed, "KILL"),
    );
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn more_streams_than_envoy_allows_by_default_hold_up_no_call() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let rig = Rig::start(Filter::Shipped, false).await;
    let mut held = Vec::new();
    for _ in 0..1030 {
        let (writer, seen) = (rig.upstream.will_stream(EVENTS), rig.open(resume()).await);
        assert_eq!(seen.verdict(), (200, ""));
        held.push((writer, seen));
    }
    rig.upstream.will_send(AS_JSON, list(1));
    assert_eq!(rig.send(ask()).await.tools(), [MINE]);
}
