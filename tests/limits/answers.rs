//! What issuers, OPA and upstreams may answer.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::json;
use toolgate::denial::Reason;
use toolgate::serve::follow::Follower;

use crate::bob;
use crate::support::servers::Recorder;
use crate::support::verdicts::FORWARDED;
use crate::support::{Draft, Gateway, URL, World};

async fn follow(gateway: &Gateway, draft: Draft) -> Follower {
    let verdict = gateway.gate.check(&gateway.sign(draft).request()).await;
    let mut follower = Follower::new(Arc::clone(&gateway.gate), verdict.exchange().unwrap());
    let headers = [(http::header::CONTENT_TYPE, "application/json".parse().unwrap())];
    follower.head(200, &headers.into_iter().collect()).await.unwrap();
    follower
}

fn list(kib: usize) -> Bytes {
    let tools = [json!({"name": "acme:crm:search", "description": "x".repeat(kib << 10)})];
    json!({"jsonrpc": "2.0", "id": 7, "result": {"tools": tools}}).to_string().into()
}

/// A server that answers with `json`, and spaces up to a length. Returns its URL.
async fn padded(json: String, length: usize) -> String {
    let answer = move |_: &_| (200, json.clone() + &" ".repeat(length - json.len()));
    format!("http://{}", Recorder::start(answer).await.address)
}

#[tokio::test]
async fn a_fetched_key_set_may_have_1_mib() {
    for (length, verdict) in [(1 << 20, FORWARDED), ((1 << 20) + 1, "keys_unavailable")] {
        let mut world = World::new();
        let url = padded(world.read("jwks.json"), length).await;
        world.set("/issuers/0", json!({"jwks_file": null, "jwks_uri": url, "allow_http": true}));
        assert_eq!(Gateway::new(world).reason(bob()).await, verdict);
    }
}

#[tokio::test]
async fn an_opaque_token_may_have_8_kib() {
    let mut world = World::new();
    let active = json!({
        "active": true, "aud": URL, "exp": 1_900_000_000, "sub": "bob", "tenant": "acme",
        "client_id": "web", "roles": ["stoa.consumer"],
    });
    let endpoint = padded(active.to_string(), 1000).await;
    let asked = json!({"endpoint": endpoint, "client_id": "gate", "client_secret": "secret"});
    world.set("/issuers/0", json!({"allow_http": true, "introspection": asked}));
    let gateway = Gateway::new(world);
    for (length, verdict) in [(8 << 10, FORWARDED), ((8 << 10) + 1, "token_malformed")] {
        let draft = bob().header("authorization", format!("Bearer {}", "x".repeat(length)));
        assert_eq!(gateway.reason(draft).await, verdict);
    }
}

#[tokio::test]
async fn an_answer_from_opa_may_have_64_mib() {
    for (length, verdict) in [(64 << 20, FORWARDED), ((64 << 20) + 1, "policy_unavailable")] {
        let mut world = World::new();
        let url = padded(json!({"result": {"allow": true}}).to_string(), length).await;
        world.set("/policy", json!({"rego": null, "opa": url, "opa_reads": ["amount"]}));
        assert_eq!(Gateway::new(world).reason(bob()).await, verdict);
    }
}

/// One after the other, since all followers in a process share their memory.
#[tokio::test]
async fn upstreams_answers_are_limited_alone_and_together() {
    each_message_has_a_limit().await;
    those_unfinished_or_unread_share_one().await;
}

async fn each_message_has_a_limit() {
    let gateway = Gateway::new(World::new());
    for (method, limit) in [("ping", 1 << 20), ("tools/list", 32 << 20)] {
        let mut follower = follow(&gateway, bob().rpc(method, json!({}))).await;
        let start = r#"{"result":{"content":"#;
        for piece in [start.to_owned(), " ".repeat(limit - start.len())] {
            assert_eq!(follower.body(piece.into(), false).await.unwrap(), "");
        }
        let past = follower.body(" ".into(), false).await;
        let expected = if method == "ping" { Ok(limit + 1) } else { Err(Reason::ListUnreadable) };
        assert_eq!(past.map(|passed| passed.len()).map_err(|denial| denial.reason), expected);
    }
}

async fn those_unfinished_or_unread_share_one() {
    let gateway = Gateway::new(World::with("proxy: {max_buffered_mib: 1}"));
    let listing = async || follow(&gateway, bob().rpc("tools/list", json!({}))).await;
    let listed = async |kib| listing().await.body(list(kib), true).await;

    let mut unfinished = listing().await;
    assert_eq!(unfinished.body(list(400), false).await.unwrap(), "");
    let unread = listed(400).await.unwrap();
    assert_eq!(listed(400).await.unwrap_err().reason, Reason::Overloaded);
    assert!(listed(200).await.is_ok());

    // Other answers are no longer held, and pass as they come.
    let start = Bytes::from(format!(r#"{{"result":{{"content":["{}"#, "x".repeat(100 << 10)));
    assert_eq!(follow(&gateway, bob()).await.body(start.clone(), false).await.unwrap(), start);
    let unknown = Bytes::from(String::from_utf8_lossy(&start).replace("content", "_meta"));
    let refused = follow(&gateway, bob()).await.body(unknown, false).await.unwrap_err();
    assert_eq!(refused.reason, Reason::Overloaded, "it may yet turn out to be a list");

    drop((unfinished, unread));
    assert_eq!(follow(&gateway, bob()).await.body(start, false).await.unwrap(), "");
    assert!(listed(1000).await.is_ok());
}
