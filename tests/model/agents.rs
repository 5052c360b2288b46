//! Whitelists, and for whom an agent acts.

use serde_json::json;

use crate::cast::*;
use crate::support::Draft;
use crate::support::verdicts::{FORWARDED, expect};

fn acting_for(role: &str) -> Draft {
    bob(role).dpop(true).claims(json!({"client_id": "bot"}))
}

#[tokio::test]
async fn a_wildcard_stays_in_its_segment_and_skips_unsafe_tools() {
    let agent = Draft::agent;
    let (ok, off) = (FORWARDED, "not_whitelisted");
    for (tools, verdicts) in [
        (json!(["acme:crm:*"]), [ok, "unsafe_for_agents", off, ok, off, off]),
        (json!(["acme:crm:*", "acme:crm:dump"]), [ok, ok, off, ok, off, off]),
        (json!(["acme:*:l*", "crm://customers/*"]), [off, off, ok, off, ok, off]),
        (json!(["*"]), [off, off, off, off, off, ok]),
        (json!(["crm://customers/2"]), [off; 6]),
    ] {
        let calls = [
            agent().call("acme:crm:export"),
            agent().call("acme:crm:dump"),
            agent().call("acme:pay:list"),
            agent().prompt("acme:crm:summarize"),
            agent().read("crm://customers/1"),
            agent().call("stoa_get_config"),
        ];
        expect(&changed("/agents/0", json!({"tools": tools})), calls.into_iter().zip(verdicts))
            .await;
    }
}

#[tokio::test]
async fn an_agent_that_acts_for_a_person_needs_both_to_allow_the_call() {
    let tools = ["acme:crm:search", "acme:pay:list", "stoa_list_alerts"];
    let own_account = || acting_for("").claims(json!({"sub": "svc", "roles": null}));
    let mut world = world("{}");
    world.set("/agents/0", json!({"tools": tools, "subject": "svc"}));
    world.set("/servers/0", json!({"upstream_restricts": true}));
    expect(
        &crate::support::Gateway::new(world),
        [
            (acting_for(CONSUMER), FORWARDED),
            (acting_for(CONSUMER).call("acme:crm:refund"), "not_whitelisted"),
            (acting_for(CONSUMER).call("acme:pay:list"), "subscription_missing"),
            (acting_for(CONSUMER).call("stoa_list_alerts"), "forwarded own"),
            (
                acting_for(CONSUMER).claims(json!({"scope": null})).call("stoa_list_alerts"),
                "scope_missing",
            ),
            (acting_for(SECURITY), "persona_forbids"),
            (acting_for("viewer"), "persona_missing"),
            (acting_for(ADMIN), "forwarded tenant"),
            (acting_for(ADMIN).call("acme:crm:refund"), "not_whitelisted"),
            (acting_for(ADMIN).call("beta:hr:salaries"), "tool_unknown"),
            (acting_for(AGENT).call("acme:pay:list"), FORWARDED),
            (own_account().call("acme:pay:list"), FORWARDED),
            (own_account().call("acme:crm:refund"), "not_whitelisted"),
        ],
    )
    .await;
}

#[tokio::test]
async fn the_registration_names_the_tenant_and_without_one_nothing_is_allowed() {
    let with = |claims| Draft::agent().claims(claims);
    expect(
        &gateway("{}"),
        [
            (with(json!({"tenant": null})), FORWARDED),
            (with(json!({"tenant": "beta"})), "tenant_mismatch"),
            (with(json!({"client_id": "stray"})), "agent_unregistered"),
            (with(json!({"client_id": "stray"})).ping(), "agent_unregistered"),
            (with(json!({"client_id": "stray", "roles": [AGENT, ADMIN]})), "agent_unregistered"),
        ],
    )
    .await;
}

#[tokio::test]
async fn attest_sets_the_least_effect_that_needs_an_approval() {
    for (attest, verdict) in [("destructive", FORWARDED), ("write", "approval_unavailable")] {
        let gateway = changed("/agents/0", json!({"tools": ["acme:crm:*"], "attest": attest}));
        expect(
            &gateway,
            [(Draft::agent(), FORWARDED), (Draft::agent().call("acme:crm:refund"), verdict)],
        )
        .await;
    }
}
