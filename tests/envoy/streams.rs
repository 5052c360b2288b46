//! Streams through Envoy end with their tokens.

use serde_json::json;
use toolgate::dev::signer::Signer;
use toolgate::identity::jws::Algorithm;

use crate::rig::{Filter, Rig};
use crate::support::{Draft, URL, World, eventually};
use crate::upstream::{EVENTS, JSON};

fn bob() -> Draft {
    Draft::person("stoa.consumer")
}

/// Returns what the client read, whether it was cut off, and the outcome's `failure`.
async fn until_it_ends(
    rig: Rig,
    draft: Draft,
    then: impl FnOnce(&World),
) -> (String, bool, String) {
    let writer = rig.upstream.will_stream(EVENTS);
    writer.write(": open\n");
    let mut seen = rig.open(draft).await;
    seen.until(": open").await;
    then(&rig.stack.world);
    let seen = seen.end().await;
    eventually("the upstream is let go", async || writer.write(":\n").is_closed()).await;
    (seen.text, seen.is_cut, rig.outcome(1).await["failure"].as_str().unwrap().to_owned())
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_stream_ends_when_its_token_expires() {
    let expires = async |filter, draft: Draft, is_told| {
        let rig = Rig::start(filter, false).await;
        let (text, is_cut, failure) = until_it_ends(rig, draft.time("exp", 5), |_| {}).await;
        assert_eq!((is_cut, &*failure), (filter == Filter::Streamed, "token_expired"));
        assert_eq!(text.contains("token_expired"), is_told, "{text}");
    };
    tokio::join!(
        expires(Filter::Shipped, bob().request("GET", URL), false),
        expires(Filter::Shipped, bob().rpc("subscriptions/listen", json!({})), true),
        expires(Filter::Late, bob().request("GET", URL), false),
        expires(Filter::Streamed, bob().request("GET", URL), false),
    );
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_stream_ends_when_its_key_is_withdrawn() {
    let rig = Rig::start(Filter::Shipped, false).await;
    let keys = json!({"keys": [Signer::generate(Algorithm::Es256).unwrap().published()]});
    let withdraw = |world: &World| world.write("jwks.json", keys.to_string());
    let (_, is_cut, failure) = until_it_ends(rig, bob().request("GET", URL), withdraw).await;
    assert_eq!((is_cut, &*failure), (false, "token_key_unknown"));
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_rest_stream_is_cut_when_its_token_expires() {
    let mut world = World::with("policy: null\nagents: null");
    let tools = json!({"watch": {"route": "GET /changes"}});
    world.set("/catalog", json!({"apis": [{"tenant": "acme", "name": "crm", "tools": tools}]}));
    world.set("/servers/0", json!({"api": "acme:crm", "protocol": "rest"}));
    let rig = Rig::start_with(world, false, |config| config).await;
    let draft = bob().request("GET", &format!("{URL}/changes")).claims(json!({"aud": URL}));
    let draft = draft.header("accept", EVENTS).time("exp", 5);
    let (_, is_cut, failure) = until_it_ends(rig, draft, |_| {}).await;
    assert_eq!((is_cut, &*failure), (true, "token_expired"));
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn json_without_an_end_is_cut_at_the_maximum_call_duration() {
    let mut world = World::with("max_call_duration: 1s");
    world.set("/audit", json!({"all_outcomes": true}));
    let rig = Rig::start_with(world, false, |config| config).await;
    let writer = rig.upstream.will_stream(JSON);
    writer.write(&format!(r#"{{"result":{{"content":"{}"#, "x".repeat(2 << 20)));
    assert!(rig.send(bob().time("exp", 5)).await.is_cut);
    assert_eq!(rig.outcome(1).await["failure"], "token_expired");
}
