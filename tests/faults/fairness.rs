//! One caller takes all that it can get, and another must not notice.

use serde_json::{Value, json};
use toolgate::base::clock::Clock;

use crate::support::checks::Checks;
use crate::support::process::Sidecar;
use crate::support::{Draft, Gateway, World, eventually};
use crate::traffic::{FORWARDED, agent, person};
use crate::valkey::Valkey;

fn greedy(draft: Draft) -> Draft {
    draft.claims(json!({"sub": "greedy"}))
}

/// Sends until the first answer other than `usual`, and gives that and the count before it.
async fn exhaust(gateway: &Gateway, usual: &str, call: impl Fn(usize) -> Draft) -> (usize, String) {
    for count in 0..2000 {
        let reason = gateway.reason(call(count)).await;
        if reason != usual {
            return (count, reason);
        }
    }
    panic!("there is no limit");
}

async fn ledger_and_queue_are_shared(store: Value) {
    let mut world = World::new();
    let portal = json!({"url": "https://gate.test"});
    world.set("", json!({"store": store, "proof_capacity": 100, "portal": portal}));
    world.set("/listen", json!({"portal": "127.0.0.1:0"}));
    world.set("/agents/0", json!({"approvers": ["alice"]}));
    let gateway = Gateway::new(world);
    eventually("the gate is ready", async || gateway.gate.readiness().is_ok()).await;

    let delete = |number: usize| agent().tool("acme:crm:delete", json!({"id": number}));
    let asked = exhaust(&gateway, "approval_required", |number| greedy(delete(number))).await;
    assert_eq!(asked, (20, "approvals_pending".into()));
    assert_eq!(gateway.reason(delete(0)).await, "approval_required");

    let spent = exhaust(&gateway, FORWARDED, |_| greedy(agent())).await;
    assert_eq!(spent, (80 - 22, "proof_share_exceeded".into()));
    assert_eq!(gateway.reason(agent().claims(json!({"sub": "modest"}))).await, FORWARDED);
}

#[tokio::test]
async fn one_caller_cannot_use_up_the_proof_ledger_or_the_approval_queue() {
    ledger_and_queue_are_shared(Value::Null).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn nor_those_of_a_shared_store() {
    let valkey = Valkey::start("").await;
    ledger_and_queue_are_shared(json!({"url": valkey.url(), "timeout": "10s"})).await;
}

#[tokio::test]
async fn one_caller_cannot_push_other_tokens_out_of_the_cache() {
    const MISSES: &str = "toolgate_token_cache_misses_total";
    let mut world = World::new();
    world.set("", json!({"token_cache_mib": 1}));
    let gate = Sidecar::start(&world, &[]).await;
    let checks = Checks::connect(&world, &gate).await;
    let token = person().token(&world, Clock::system().now());
    let modest = person().header("authorization", format!("Bearer {token}"));
    assert_eq!(checks.send(&world, modest.clone()).await.reason(), FORWARDED);
    // Twice what the cache holds.
    for number in 0..400 {
        let flood = person().claims(json!({"jti": format!("{number:05000}")}));
        assert_eq!(checks.send(&world, flood).await.reason(), FORWARDED);
    }
    assert_eq!(checks.send(&world, modest).await.reason(), FORWARDED);
    assert_eq!(gate.metric(MISSES).await, 401.0);
}
