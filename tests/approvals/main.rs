//! Attestations and consent, at the gate.

#[path = "../support/mod.rs"]
mod support;

#[path = "../support/desk.rs"]
mod desk;

mod approvers;
mod attestations;
mod consent;
mod model;
mod signers;

use serde_json::{Value, json};
use support::{Draft, Gateway, World};
use toolgate::approval::Decision;
use toolgate::catalog::GrantScope;
use toolgate::gate::Desk;

const ONCE: Decision = Decision::Grant(GrantScope::Once);
const SESSION: Decision = Decision::Grant(GrantScope::Session);
const ASKED: &str = "approval_required";

/// The agent `bot` has the approver `alice`.
fn world() -> World {
    let mut world = World::new();
    world.set("", json!({"portal": {"url": desk::PORTAL}}));
    world.set("/listen", json!({"portal": "127.0.0.1:0"}));
    world.set("/agents/0", json!({"approvers": ["alice"]}));
    world
}

/// The agent's destructive call.
fn delete(arguments: Value) -> Draft {
    Draft::agent().tool("acme:crm:delete", arguments)
}

fn in_chat(draft: Draft, name: &str) -> Draft {
    draft.header("toolgate-conversation", name)
}

async fn alice(gateway: &Gateway) -> Desk {
    desk::desk(gateway, desk::visitor("alice", "stoa.consumer")).await
}

/// Makes a call that must wait, and returns its request's id.
async fn ask(gateway: &Gateway, draft: Draft) -> String {
    let seen = gateway.send(draft).await;
    assert_eq!(seen.reason(), ASKED, "{}", seen.body);
    seen.header("x-toolgate-approval").unwrap().to_owned()
}

/// Sends each wire from a task of its own, of which exactly one must be forwarded.
async fn race(gateway: &std::sync::Arc<Gateway>, wires: Vec<support::Wire>) -> Vec<String> {
    let tasks = wires.into_iter().map(|wire| {
        let gateway = gateway.clone();
        tokio::spawn(async move { gateway.send_wire(&wire).await.reason().to_owned() })
    });
    let reasons = futures_util::future::try_join_all(tasks).await.unwrap();
    assert_eq!(reasons.iter().filter(|reason| *reason == "forwarded").count(), 1, "{reasons:?}");
    reasons
}
