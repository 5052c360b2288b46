//! An open stream stays subject to revocation, access rules and policy, and a call gets its result.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::deployment::{Deployment, Frontend, enable_portal};
use crate::reading::Reading;
use crate::support::servers::Recorder;
use crate::support::{Draft, URL, World, eventually};
use crate::upstream::{EVENTS, JSON, Writer};

const RESULT_EVENT: &str = "data: {\"jsonrpc\":\"2.0\",\"id\":7,\"result\":{\"content\":[]}}\n\n";
const SESSION: &str = "session-0123456789abcdef";
const DENY_LARGE_LIMITS: &str = "package toolgate\ndefault allow := true\ndeny contains \"limit\" if input.arguments.limit > 5\n";

fn build_consumer() -> Draft {
    Draft::person("stoa.consumer")
}

/// Needs [`build_world_with_unbound_agent`], so that no nonce challenge comes first.
fn build_agent() -> Draft {
    Draft::agent().dpop(false)
}

fn build_world_with_unbound_agent() -> World {
    let mut world = World::new();
    world.set("/agents/0", json!({"binding": "optional"}));
    world
}

fn build_session_stream() -> Draft {
    build_consumer().request("GET", URL).header("mcp-session-id", SESSION)
}

/// Returns once the client has received the first event.
async fn open_stream(deployment: &Deployment, draft: Draft) -> (Writer, Reading) {
    let writer = deployment.upstream.will_stream(EVENTS);
    writer.write(": open\n\n");
    let mut response = deployment.open(draft).await;
    response.until(": open").await;
    (writer, response)
}

async fn open_session(deployment: &Deployment) {
    deployment.upstream.will_send(&[("content-type", JSON), ("mcp-session-id", SESSION)], "{}");
    let response = deployment.send(build_consumer().rpc("initialize", json!({}))).await;
    assert_eq!(response.reason(), "forwarded");
}

/// Waits for toolgate to end the stream, and returns the `failure` of its outcome line.
async fn wait_for_failure(deployment: &Deployment, response: Reading) -> String {
    let text = response.end().await.text;
    let find_failure = || {
        let audit = deployment.world.audit();
        audit.iter().rev().find_map(|line| Some(line.get("failure")?.as_str()?.to_owned()))
    };
    eventually(&format!("a failure is recorded after `{text}`"), async || find_failure().is_some())
        .await;
    find_failure().unwrap()
}

/// Waits until a token that was signed before this call with `lifetime_seconds` is expired, and
/// until an open stream has been checked again.
async fn wait_past_expiry(lifetime_seconds: u64) {
    tokio::time::sleep(Duration::from_secs(lifetime_seconds + 2)).await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn revocation_ends_a_call_stream_outside_a_session() {
    for frontend in Frontend::ALL {
        let deployment = Deployment::start(enable_portal(World::new()), frontend).await;
        let (_writer, response) = open_stream(&deployment, build_consumer()).await;
        deployment.post_as_admin("revocations", json!({"subject": "bob"})).await;
        assert_eq!(wait_for_failure(&deployment, response).await, "caller_revoked");
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn revocation_ends_a_rest_stream_of_any_content_type() {
    for frontend in Frontend::ALL {
        for content_type in [JSON, "application/x-ndjson"] {
            let mut world = enable_portal(World::with("agents: null"));
            let tools = json!({"watch": {"route": "GET /changes"}});
            world.set(
                "/catalog",
                json!({"apis": [{"tenant": "acme", "name": "crm", "tools": tools}]}),
            );
            world.set("/servers/0", json!({"api": "acme:crm", "protocol": "rest"}));
            let mut deployment = Deployment::start(world, frontend).await;
            let writer = deployment.upstream.will_stream(content_type);
            writer.write("{}\n");
            let mut response = deployment
                .open(build_consumer().request("GET", &format!("{URL}/changes?a=1")))
                .await;
            response.until("{}").await;

            deployment.reconfigure("", json!({"aliases": {}})).await;
            writer.write("[]\n");
            response.until("[]").await;
            deployment.post_as_admin("revocations", json!({"subject": "bob"})).await;
            assert_eq!(wait_for_failure(&deployment, response).await, "caller_revoked");
        }
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn removed_rights_end_an_open_stream() {
    let listen = json!({"notifications": {"resourceSubscriptions": ["crm://customers/12"]}});
    let whitelist = || json!({"tools": ["acme:crm:refund"]});
    let cases = [
        (build_consumer(), "", json!({"subscriptions": null}), "subscription_missing"),
        (build_agent(), "/agents/0", whitelist(), "not_whitelisted"),
        (
            build_agent().rpc("subscriptions/listen", listen),
            "/agents/0",
            whitelist(),
            "not_whitelisted",
        ),
        (build_agent().request("GET", URL), "/agents/0", json!({"tools": []}), "nothing_allowed"),
        (build_consumer(), "/catalog/apis/0/tools", json!({"search": null}), "tool_unknown"),
        (build_consumer(), "/issuers/0", json!({"binding": "all"}), "token_unbound"),
    ];
    for frontend in Frontend::ALL {
        for (draft, pointer, changes, expected) in cases.clone() {
            let mut deployment =
                Deployment::start(build_world_with_unbound_agent(), frontend).await;
            let (_writer, response) = open_stream(&deployment, draft).await;
            deployment.reconfigure(pointer, changes).await;
            assert_eq!(wait_for_failure(&deployment, response).await, expected);
        }
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn new_policy_ends_only_the_streams_that_it_denies() {
    for frontend in Frontend::ALL {
        for query in ["Ada".to_owned(), "x".repeat(100_000)] {
            let mut deployment = Deployment::start(World::new(), frontend).await;
            let search = |limit| {
                build_consumer().tool("acme:crm:search", json!({"limit": limit, "query": query}))
            };
            let (writer, mut allowed) = open_stream(&deployment, search(5)).await;
            let (_writer, denied) = open_stream(&deployment, search(6)).await;
            deployment.world.write("strict.rego", DENY_LARGE_LIMITS);
            deployment.reconfigure("/policy", json!({"rego": ["strict.rego"]})).await;
            assert_eq!(wait_for_failure(&deployment, denied).await, "policy_denied");
            writer.write(RESULT_EVENT);
            allowed.until("\"result\"").await;
        }
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn policy_on_an_omitted_argument_ends_the_stream_only_when_it_changes() {
    let build_policy = |word| {
        format!(
            "package toolgate\ndefault allow := true\ndeny contains \"no\" if contains(input.arguments.query, \"{word}\")\n"
        )
    };
    for frontend in Frontend::ALL {
        let world = World::new();
        world.write("policy.rego", build_policy("secret"));
        let mut deployment = Deployment::start(world, frontend).await;
        let search =
            build_consumer().tool("acme:crm:search", json!({"query": "x".repeat(100_000)}));
        let (writer, mut response) = open_stream(&deployment, search).await;
        deployment.reconfigure("", json!({"aliases": {}})).await;
        writer.write(": still open\n\n");
        response.until("still open").await;
        deployment.world.write("policy.rego", build_policy("x"));
        assert_eq!(wait_for_failure(&deployment, response).await, "policy_failed");
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn resumed_stream_is_authorized_as_the_call_that_it_continues() {
    for frontend in Frontend::ALL {
        let mut deployment = Deployment::start(World::new(), frontend).await;
        open_session(&deployment).await;
        let call = build_consumer().tool("acme:crm:search", json!({"limit": 6}));
        let (writer, mut response) =
            open_stream(&deployment, call.header("mcp-session-id", SESSION)).await;
        writer.write("id: 1\ndata: \n\n");
        response.until("id: 1").await;
        drop(response);

        let resumption = || build_session_stream().header("last-event-id", "1");
        let (_writer, resumed) = open_stream(&deployment, resumption()).await;
        deployment.world.write("strict.rego", DENY_LARGE_LIMITS);
        deployment.reconfigure("/policy", json!({"rego": ["strict.rego"]})).await;
        resumed.end().await;
        assert_eq!(deployment.send(resumption()).await.reason(), "policy_denied");
        assert_eq!(deployment.send(build_session_stream()).await.reason(), "forwarded");
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn update_of_a_forbidden_resource_is_dropped_from_a_stream() {
    let build_event = |id| {
        let params = json!({"uri": format!("crm://customers/{id}")});
        let message = json!({"jsonrpc": "2.0", "method": "notifications/resources/updated", "params": params});
        format!("data: {message}\n\n")
    };
    for frontend in Frontend::ALL {
        let deployment = Deployment::start(build_world_with_unbound_agent(), frontend).await;
        let (writer, mut response) =
            open_stream(&deployment, build_agent().request("GET", URL)).await;
        writer.write(&build_event(22)).write(&build_event(12));
        response.until("customers/12").await;
        assert!(!response.text.contains("customers/22"), "{}", response.text);
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn issuers_withdrawal_of_an_opaque_token_ends_its_stream() {
    join_all(Frontend::ALL.map(async |frontend| {
        let is_active = Arc::new(AtomicBool::new(true));
        let served = Arc::clone(&is_active);
        let issuer = Recorder::start(move |request| {
            assert!(request.body.starts_with(b"token=opaque-secret&"));
            let claims = json!({
                "active": served.load(Ordering::Relaxed), "token_type": "bearer", "sub": "bob", "client_id": "web",
                "aud": URL, "exp": 4_000_000_000_u64, "tenant": "acme", "roles": ["stoa.consumer"],
            });
            (200, claims.to_string())
        })
        .await;
        let mut world = World::new();
        let endpoint = format!("http://{}/introspect", issuer.address);
        let introspection = json!({"client_id": "gate", "client_secret": "s", "endpoint": endpoint, "cache": "1s"});
        world.set("/issuers/0", json!({"introspection": introspection, "allow_http": true}));
        let deployment = Deployment::start(world, frontend).await;
        let draft = build_consumer().header("authorization", "Bearer opaque-secret");
        let (_writer, response) = open_stream(&deployment, draft).await;
        is_active.store(false, Ordering::Relaxed);
        assert_eq!(wait_for_failure(&deployment, response).await, "token_inactive");
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn call_gets_its_result_after_its_token_expires() {
    join_all(Frontend::ALL.map(async |frontend| {
        let deployment = Deployment::start(World::new(), frontend).await;
        open_session(&deployment).await;
        let call = build_consumer().header("mcp-session-id", SESSION).time("exp", 4);
        let (writer, mut response) = open_stream(&deployment, call).await;
        wait_past_expiry(4).await;
        writer.write(RESULT_EVENT);
        response.until("\"result\"").await;
        // Nothing is pending any more, so the expiry applies.
        assert_eq!(wait_for_failure(&deployment, response).await, "token_expired");
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn expired_call_still_ends_on_revocation_and_at_the_maximum_duration() {
    let cases = Frontend::ALL.into_iter().flat_map(|frontend| [(frontend, "1h"), (frontend, "5s")]);
    join_all(cases.map(async |(frontend, max_call_duration)| {
        let mut world = enable_portal(World::new());
        world.set("", json!({"max_call_duration": max_call_duration}));
        let deployment = Deployment::start(world, frontend).await;
        let (_writer, response) = open_stream(&deployment, build_consumer().time("exp", 4)).await;
        let mut expected = "token_expired";
        if max_call_duration == "1h" {
            wait_past_expiry(4).await;
            deployment.post_as_admin("revocations", json!({"subject": "bob"})).await;
            expected = "caller_revoked";
        }
        assert_eq!(wait_for_failure(&deployment, response).await, expected);
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn session_stream_continues_only_with_a_newer_token_in_that_session() {
    let cases =
        Frontend::ALL.into_iter().flat_map(|frontend| [(frontend, true), (frontend, false)]);
    join_all(cases.map(async |(frontend, is_in_session)| {
        let deployment = Deployment::start(enable_portal(World::new()), frontend).await;
        open_session(&deployment).await;
        let (writer, mut response) =
            open_stream(&deployment, build_session_stream().time("exp", 6)).await;
        let ping = build_consumer().claims(json!({"jti": "newer"})).rpc("ping", json!({}));
        let ping = if is_in_session { ping.header("mcp-session-id", SESSION) } else { ping };
        assert_eq!(deployment.send(ping).await.reason(), "forwarded");
        let mut expected = "token_expired";
        if is_in_session {
            wait_past_expiry(6).await;
            writer.write(": renewed\n\n");
            response.until("renewed").await;
            deployment.post_as_admin("revocations", json!({"token_id": "newer"})).await;
            expected = "token_revoked";
        }
        assert_eq!(wait_for_failure(&deployment, response).await, expected);
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn outcome_ignores_the_response_to_another_request() {
    for frontend in Frontend::ALL {
        let deployment = Deployment::start(World::new(), frontend).await;
        open_session(&deployment).await;
        let (writer, mut response) =
            open_stream(&deployment, build_consumer().header("mcp-session-id", SESSION)).await;
        writer.write(RESULT_EVENT);
        writer.write("data: {\"jsonrpc\":\"2.0\",\"id\":8,\"error\":{\"code\":-32603}}\n\n");
        response.until("-32603").await;
        drop(writer);
        response.end().await;
        let find_outcomes = || -> Vec<Value> {
            deployment.world.audit().into_iter().filter(|line| line["kind"] == "outcome").collect()
        };
        eventually("both outcomes are recorded", async || find_outcomes().len() == 2).await;
        let outcome = &find_outcomes()[1];
        assert_eq!((&outcome["tool_error"], &outcome["rpc_error"]), (&json!(false), &Value::Null));
    }
}
