//! Tools from UAC contracts.

use serde_json::{Value, json};
use toolgate::catalog::Effect;

use crate::billing::{self, admin, with_body};
use crate::support::servers::Authority;
use crate::support::verdicts::{FORWARDED, expect, metric};
use crate::support::{Draft, Gateway, World};

const CONTRACT: &str = include_str!("fixtures/orders.json");

fn world(contract: &str) -> World {
    let mut world = billing::world();
    world.set("", json!({"catalog": {"contracts": ["contracts"]}}));
    world.set("/servers/0", json!({"api": "acme:orders"}));
    world.set("/agents/0", json!({"tools": ["acme:orders:*"]}));
    world.write("contracts/orders.json", contract);
    world
}

fn call(caller: Draft, op: &str) -> Draft {
    caller.tool(&format!("acme:orders:{op}"), json!({}))
}

#[test]
fn names_and_effects_follow_the_endpoints() {
    let snapshot = world(CONTRACT).snapshot();
    let entries = &snapshot.access.catalog.api("acme:orders").unwrap().entries;
    assert_eq!(
        Vec::from_iter(entries.iter().map(|tool| (tool.op(), tool.effect))),
        [
            ("get_orders_order_id", Effect::Read),
            ("place", Effect::Write),
            ("quote", Effect::Read),
            ("refund", Effect::Write),
            ("replace_or_drop", Effect::Destructive),
        ]
    );
}

#[tokio::test]
async fn a_contracts_rules_hold_on_both_protocols() {
    let place = |amount| admin().tool("acme:orders:place", json!({"amount": amount}));
    expect(
        &Gateway::new(world(CONTRACT)),
        [
            (place(json!(1)), FORWARDED),
            (place(json!(1.5)), "argument_mistyped"),
            (call(admin(), "refund"), "approval_unavailable"),
            (call(Draft::agent(), "quote"), "unsafe_for_agents"),
            (billing::rest("HEAD /orders/1"), FORWARDED),
            (billing::rest("PUT /orders/1"), "approval_unavailable"),
            (with_body("POST /orders", json!({"amount": 1})), FORWARDED),
            (with_body("POST /orders", json!({"amount": true})), "argument_mistyped"),
            (with_body("POST /orders", json!([{"amount": 900}])), "argument_mistyped"),
            (with_body("POST /orders?amount=900", json!({"amount": 1})), "query_ambiguous"),
        ],
    )
    .await;
}

#[tokio::test]
async fn a_tool_name_holds_only_on_a_server_tied_to_the_api() {
    for (api, verdict) in [(Value::Null, "tool_unknown"), (json!("acme:orders"), FORWARDED)] {
        let mut world = world(CONTRACT);
        world.set("/servers/1", json!({"api": api}));
        expect(&Gateway::new(world), [(admin().tool("price_check", json!({})), verdict)]).await;
    }
}

#[tokio::test]
async fn a_high_classification_demands_a_certificate_whatever_the_config_says() {
    use rustls::pki_types::{CertificateDer, pem::PemObject};
    let certificate = Authority::new().issue("client");
    let bound = admin().claims(json!({"cnf": {"x5t#S256": certificate.thumbprint.to_string()}}));
    for class in ["\"VH\"", "\"VVH\""] {
        let mut world = world(&CONTRACT.replace("\"H\"", class));
        world.set(
            "/catalog",
            json!({"apis": [{"tenant": "acme", "name": "orders", "classification": "H"}]}),
        );
        let mut gateway = Gateway::new(world);
        gateway.certificate =
            Some(CertificateDer::from_pem_slice(certificate.pem.as_bytes()).unwrap().to_vec());
        expect(
            &gateway,
            [
                (call(bound.clone(), "place"), FORWARDED),
                (call(admin().dpop(true), "place"), "certificate_required"),
            ],
        )
        .await;
    }
}

#[tokio::test]
async fn a_draft_exposes_nothing_and_a_deprecated_contract_is_counted() {
    let draft = CONTRACT.replace("published", "draft");
    expect(&Gateway::new(world(&draft)), [(call(admin(), "place"), "tool_unknown")]).await;
    let world = world(&CONTRACT.replace("published", "deprecated"));
    world.write("contracts/v3.json", draft.replace("place", "next"));
    expect(
        &Gateway::new(world),
        [(call(admin(), "place"), FORWARDED), (call(admin(), "next"), "tool_unknown")],
    )
    .await;
    assert_eq!(metric(r#"toolgate_deprecated_uses_total{api="acme:orders"}"#), 1);
}

#[tokio::test]
async fn the_config_adds_a_team_and_an_environment() {
    let developer =
        || call(Draft::person("stoa.developer").claims(json!({"teams": ["shop"]})), "place");
    for (team, environment, verdict) in [
        (None, Some("dev"), "team_mismatch"),
        (Some("shop"), None, "environment_forbidden"),
        (Some("shop"), Some("dev"), FORWARDED),
    ] {
        let mut world = world(CONTRACT);
        let api = toolgate::dev::signer::merged(
            json!({"tenant": "acme", "name": "orders"}),
            json!({"team": team, "environment": environment}),
        );
        world.set("/catalog", json!({"apis": [api]}));
        expect(&Gateway::new(world), [(developer(), verdict)]).await;
    }
}

#[test]
fn a_fault_is_reported_with_its_file_and_line() {
    for (from, to, line, cause) in [
        ("\"acme\"", "\"ac:me\"", 4, "holds ':'"),
        ("published", "live", 6, "`live`"),
        ("\"2.0.0\",", "\"2.0.0\"", 4, "expected `,`"),
        ("DELETE", "DELEET", 10, "did you mean `DELETE`?"),
        ("\"/quotes\"", "\"quotes\"", 18, "does not start with `/`"),
        ("\"refund\"", "\"Quote\"", 24, "two endpoints are named `quote`"),
        ("\"integer\"", "\"int\"", 12, "not a JSON Schema type"),
        ("human_approval\": true", "human_aproval\": true", 24, "`requires_human_approval`?"),
        ("approval\": true", "approval\": \"yes\"", 27, "boolean"),
    ] {
        let problems = world(&CONTRACT.replace(from, to)).problems();
        let first = problems.lines().next().unwrap_or_default();
        assert!(
            first.starts_with(&format!("contracts/orders.json:{line}: error"))
                && first.contains(cause),
            "{to}: {problems}"
        );
    }
    let slip = json!({"tenant": "acme", "name": "orders", "tools": {"plaec": {"approval": "any"}}});
    let problems = world(CONTRACT).set("/catalog", json!({"apis": [slip]})).problems();
    assert!(problems.contains("error: there is no `plaec`; did you mean `place`?"), "{problems}");
    let twice = world(CONTRACT);
    twice.write("contracts/copy.json", CONTRACT);
    assert!(twice.problems().contains("`contracts/copy.json` also publishes `acme:orders`"));
}
