//! The config changes and extends the built-in scopes, personas and core entries.

use serde_json::json;

use crate::cast::*;
use crate::support::Gateway;
use crate::support::verdicts::{FORWARDED, expect};

#[tokio::test]
async fn an_override_changes_only_the_fields_that_it_gives() {
    let gateway = gateway(
        r#"
scopes: {"stoa:metrics:read": {tier: enterprise}, "stoa:logs:technical": {tier: community}}
personas: {stoa.developer: {environments: [dev]}}
tenants: {acme: {tier: community}}
"#,
    );
    expect(
        &gateway,
        [
            (bob(DEVELOPER).call("acme:lab:run"), FORWARDED),
            (bob(DEVELOPER).call("acme:stage:run"), "environment_forbidden"),
            (bob(DEVELOPER).call("acme:pay:list"), "team_mismatch"),
            (on_api(bob(DEVELOPER), "list_errors", "crm"), FORWARDED),
            (on_api(bob(DEVELOPER), "get_metrics", "crm"), "tier_forbids"),
        ],
    )
    .await;
}

#[tokio::test]
async fn an_operator_adds_and_removes_scopes_personas_and_core_entries() {
    let mut world = world(
        r#"
scopes: {"bill:read": {}, "bill:all": {includes: ["bill:read"]}}
personas: {auditor: {scopes: ["bill:all"], core: all}, clerk: {scopes: ["bill:read"], proxied: all}}
"#,
    );
    world.set("/catalog", json!({"core": {
        "tools": {
            "invoices": {"scope": "bill:read", "effect": "read", "target": "api_id"},
            "stoa_get_config": {"enabled": false},
            "stoa_deprecate_api": {"approval": "consent"},
        },
        "resources": {"bill://{tenant_id}/{id}/total": {"scope": "bill:read", "target": "api_id"}},
        "prompts": {"onboard": {"scope": "bill:read"}},
    }}));
    let holder = |role| bob(role).claims(json!({"scope": "bill:all"}));
    let invoices = |role| holder(role).tool("invoices", json!({"api_id": "pay"}));
    expect(
        &Gateway::new(world),
        [
            (invoices("auditor"), FORWARDED),
            (invoices(ADMIN), FORWARDED),
            (invoices("clerk"), "team_mismatch"),
            (invoices(OWNER), "persona_forbids"),
            (invoices("auditor").claims(json!({"scope": ALL_SCOPES})), "scope_missing"),
            (holder("auditor"), "persona_forbids"),
            (holder("clerk").call("acme:pay:send"), FORWARDED),
            (holder("clerk").call("beta:hr:salaries"), "tool_unknown"),
            (holder("clerk").read("bill://acme/crm/total"), FORWARDED),
            (holder("clerk").read("bill://acme/pay/total"), "team_mismatch"),
            (holder("auditor").read("bill://beta/hr/total"), "target_unknown"),
            (holder("auditor").prompt("onboard"), FORWARDED),
            (holder(CONSUMER).prompt("onboard"), "persona_forbids"),
            (bob(ADMIN).call("stoa_get_config"), "tool_unknown"),
            (on_api(bob(OWNER), "deprecate_api", "crm"), "approval_unavailable"),
            (on_api(bob(OWNER), "deprecate_api", "pay"), "team_mismatch"),
        ],
    )
    .await;
    let bare = changed("/catalog", json!({"core": {"builtin": false}}));
    expect(&bare, [(bob(ADMIN).call("stoa_list_apis"), "tool_unknown"), (bob(ADMIN), FORWARDED)])
        .await;
}

#[tokio::test]
async fn a_parameter_named_for_the_target_outranks_any_other_in_the_uri() {
    let entry = json!({"scope": "stoa:metrics:read", "target": "api_id"});
    let resources = json!({"due://{period}/{api_id}": entry, "paid://{api_id}/{period}": entry});
    let rows = [
        ("due://may/crm", FORWARDED),
        ("due://crm/pay", "team_mismatch"),
        ("paid://crm/may", FORWARDED),
        ("paid://pay/crm", "team_mismatch"),
    ];
    let gateway = changed("/catalog", json!({"core": {"resources": resources}}));
    expect(&gateway, rows.map(|(uri, verdict)| (bob(OWNER).read(uri), verdict))).await;
}

#[tokio::test]
async fn a_persona_that_is_held_to_subscriptions_cannot_act_for_a_team() {
    let gateway = gateway("personas: {stoa.consumer: {scopes: ['stoa:catalog:*']}}");
    let create = |role| bob(role).tool("stoa_create_api", json!({"team": "sales"}));
    expect(&gateway, [(create(OWNER), FORWARDED), (create(CONSUMER), "persona_forbids")]).await;
}

#[test]
fn a_slip_in_an_override_is_reported() {
    for (config, severity, hint) in [
        (
            "catalog: {core: {tools: {stoa_get_confg: {enabled: false}}}}",
            "error",
            "`stoa_get_config`?",
        ),
        (
            "catalog: {core: {tools: {stoa_deploy_apis: {approval: any}}}}",
            "error",
            "`stoa_deploy_api`?",
        ),
        ("personas: {stoa.develper: {proxied: none}}", "error", "`stoa.developer`?"),
        ("catalog: {core: {tools: {wipe: {effect: destructive}}}}", "error", "give it a `scope`"),
        ("personas: {clerk: {scopes: ['stoa:metric:read']}}", "error", "`stoa:metrics:read`?"),
        ("scopes: {all: {includes: ['stoa:metric:read']}}", "error", "`stoa:metrics:read`?"),
        ("personas: {stoa.agent: {proxied: all}}", "error", "its whitelist"),
    ] {
        let problems = world(&format!("{config}\nagents: []\nsubscriptions: []")).problems();
        assert!(problems.contains(severity) && problems.contains(hint), "{config}: {problems}");
    }
    let meant = world("personas: {stoa.develper: {proxied: none}, stoa.developer: {}}").problems();
    assert!(!meant.contains("error"), "{meant}");
}
