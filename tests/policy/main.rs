//! Step 3: embedded Rego, its cache, a running OPA, and the templates.

#[path = "../support/mod.rs"]
mod support;

mod builtins;
mod cache;
mod deadline;
mod decisions;
mod differential;
mod failures;
mod generated;
mod input;
mod loading;
mod manual;
mod parity;
mod remote;
mod spelling;
mod templates;

use serde_json::{Value, json};
use support::peers::{self, Opa};
use support::{Draft, Gateway, ISSUER, URL, World};
use toolgate::config::Snapshot;
use toolgate::dev::rehearsal::{Asker, Question, Report};

/// A policy that allows what `rules` do not deny. They start on line 3, and `imports` on line 1.
fn policy(rules: &str) -> String {
    let (imports, rules): (Vec<_>, Vec<_>) =
        rules.lines().partition(|line| line.starts_with("import "));
    let imports: String = imports.iter().map(|import| format!("\n{import}")).collect();
    format!("package toolgate{imports}\ndefault allow := true\n{}\n", rules.join("\n"))
}

fn world(rules: &str) -> World {
    let mut world = World::new();
    // They would draw a warning.
    world.set("/catalog/apis/0/tools", json!({"merge": null, "delete": {"effect": "write"}}));
    world.write("policy.rego", policy(rules));
    world
}

fn gateway(rules: &str) -> Gateway {
    Gateway::new(world(rules))
}

fn refund(arguments: Value) -> Draft {
    Draft::person("stoa.consumer").tool("acme:crm:refund", arguments)
}

/// A refund whose arguments are given as text, so that numbers keep their digits.
fn question(arguments: &str) -> Question {
    let (tool, arguments) = (Some("acme:crm:refund".into()), Some(arguments.into()));
    Question { tool, arguments, ..Question::default() }
}

/// Asks as `bob`, with further claims.
async fn ask(snapshot: &Snapshot, question: &Question, claims: Value) -> Report {
    let bob = json!({
        "iss": ISSUER, "aud": URL, "sub": "bob", "client_id": "web", "tenant": "acme", "roles": ["stoa.consumer"],
        "exp": 4_000_000_000_u64,
    });
    let claims = toolgate::dev::signer::merged(bob, claims).to_string();
    question
        .rehearse(snapshot, Asker::Token(toolgate::identity::Unverified::Claims(claims.as_bytes())))
        .await
        .unwrap()
}

/// `allow` or a reason, with policy's messages for `policy_denied`.
fn verdict(report: &Report) -> String {
    match (report.reason, &report.message) {
        (Some("policy_denied"), Some(message)) => {
            format!("denied {}", message.strip_prefix("policy refuses this call ").unwrap())
        }
        (reason, _) => reason.unwrap_or("allow").to_owned(),
    }
}

async fn judged(snapshot: &Snapshot, arguments: &str) -> String {
    verdict(&ask(snapshot, &question(arguments), json!({})).await)
}

async fn start_opa(world: &World, arguments: &[&str]) -> Opa {
    Opa::start(peers::opa(), world.dir.path(), arguments).await
}

/// Points the config at a running OPA.
fn use_opa(world: &mut World, address: std::net::SocketAddr) {
    world.set("/policy", json!({"rego": null, "data": null, "opa": format!("http://{address}")}));
}
