//! Existing OPA policies: request fields in the input, the OPA-Envoy document, bundles and Rego tests.

#[path = "../support/mod.rs"]
mod support;

mod envoy_input;
mod envoy_result;
mod fixtures;
mod local;
mod polling;
mod rego_tests;
mod remote_input;
mod request_fields;
mod signatures;

use serde_json::json;
use support::{Draft, World};

/// Returns a config whose policy allows what `rules` do not deny.
fn create_world(rules: &str) -> World {
    let mut world = World::new();
    // The default catalog's approvals would draw a warning.
    world.set("/catalog/apis/0/tools", json!({"merge": null, "delete": {"effect": "write"}}));
    world.write("policy.rego", format!("package toolgate\ndefault allow := true\n{rules}\n"));
    world
}

fn build_refund_call() -> Draft {
    Draft::person("stoa.consumer").tool("acme:crm:refund", json!({"amount": 5}))
}
