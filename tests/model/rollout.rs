//! Shadowed tenants and observed servers.

use serde_json::{Value, json};

use crate::cast::*;
use crate::support::verdicts::{FORWARDED, expect, metric, verdict};
use crate::support::{Draft, Gateway};

fn last_decision(gateway: &Gateway) -> Value {
    let line = gateway.world.audit().pop().unwrap();
    json!([line["decision"], line["reason"], line["would_deny"]])
}

fn would_deny(mode: &str, reason: &str) -> u64 {
    metric(&format!(r#"toolgate_would_deny_total{{mode="{mode}",reason="{reason}"}}"#))
}

#[tokio::test]
async fn shadow_lets_through_what_rights_policy_or_approval_would_stop() {
    let gateway = gateway("tenants: {acme: {mode: shadow}}");
    for (draft, forwarded, reason) in [
        (bob(SECURITY), FORWARDED, "persona_forbids"),
        (bob(CONSUMER).call("acme:pay:send"), FORWARDED, "subscription_missing"),
        (Draft::agent().call("acme:crm:refund"), FORWARDED, "not_whitelisted"),
        (bob(OWNER).tool("acme:crm:refund", json!({"amount": 101})), FORWARDED, "policy_denied"),
        (bob(OWNER).call("acme:crm:merge"), FORWARDED, "approval_unavailable"),
        (bob("viewer").ping(), FORWARDED, "persona_missing"),
        (bob(CONSUMER).call("stoa_list_audit_events"), "forwarded tenant", "persona_forbids"),
    ] {
        let before = would_deny("shadow", reason);
        let seen = gateway.send(draft).await;
        assert_eq!((&*verdict(&seen), seen.told("x-toolgate-tenant")), (forwarded, Some("acme")));
        assert_eq!(seen.told("authorization"), None);
        assert_eq!(last_decision(&gateway), json!(["allow", "shadow", reason]));
        assert!(would_deny("shadow", reason) > before);
    }
    expect(&gateway, [(bob(OWNER), FORWARDED)]).await;
    assert_eq!(last_decision(&gateway), json!(["allow", "allowed", null]));
}

#[tokio::test]
async fn shadow_still_enforces_identity_form_tenants_and_core_changes() {
    let mut world = world("tenants: {acme: {mode: shadow}}");
    world.set("/catalog/apis/3", json!({"classification": "VH"}));
    let of_beta = || bob(SECURITY).claims(json!({"tenant": "beta"}));
    expect(
        &Gateway::new(world),
        [
            (bob(OWNER).time("exp", 0), "token_expired"),
            (bob(OWNER).call("acme:pay:list"), "certificate_required"),
            (bob(OWNER).tool("acme:crm:refund", json!({"Amount": 101})), "argument_ambiguous"),
            (bob(OWNER).call("acme:crm:absent"), "tool_unknown"),
            (bob(OWNER).call("beta:hr:salaries"), "tool_unknown"),
            (bob(OWNER).claims(json!({"tenant": null})), "tenant_missing"),
            (on_api(bob(OWNER), "deprecate_api", "pay"), "team_mismatch"),
            (bob(SECURITY).call("stoa_scan_vulnerabilities"), "approval_unavailable"),
            (of_beta(), "tool_unknown"),
            (of_beta().call("stoa_get_config"), "persona_forbids"),
        ],
    )
    .await;
}

#[tokio::test]
async fn a_shadowed_refusal_carries_no_enforced_entry_past_its_approval() {
    let world = world("tenants: {beta: {mode: shadow}}");
    let rules = r#"package toolgate
allow if input.tool.uri != "hr://staff/refused"
require_approval if endswith(input.tool.uri, "/guarded")"#;
    world.write("policy.rego", rules);
    let listen = |uris: [&str; 2]| {
        let params = json!({"notifications": {"resourceSubscriptions": uris}});
        bob(ADMIN).rpc("subscriptions/listen", params)
    };
    let (refused, guarded) = ("hr://staff/refused", "crm://customers/guarded");
    expect(
        &Gateway::new(world),
        [
            (listen([refused, "crm://customers/1"]), FORWARDED),
            (listen([refused, "hr://staff/guarded"]), FORWARDED),
            (listen([refused, guarded]), "policy_denied"),
            (listen([guarded, refused]), "policy_denied"),
            (listen(["hr://staff/guarded", guarded]), "approval_unavailable"),
        ],
    )
    .await;
}

#[tokio::test]
async fn observe_passes_everything_with_its_credentials_and_no_identity() {
    let gateway = changed("/servers/0", json!({"mode": "observe"}));
    for (draft, reason) in [
        (bob(OWNER), None),
        (bob(OWNER).call("stoa_list_tools"), None),
        (bob(OWNER).time("exp", 0), Some("token_expired")),
        (bob(OWNER).call("beta:hr:salaries"), Some("tool_unknown")),
        (bob(OWNER).body("[]"), Some("batch_unsupported")),
    ] {
        let seen = gateway
            .send(draft.header("x-toolgate-tenant", "beta").header("x-toolgate-other", "1"))
            .await;
        assert!(seen.told("authorization").is_some());
        assert!(seen.upstream.unwrap().iter().all(|(name, _)| !name.starts_with("x-toolgate")));
        assert_eq!(last_decision(&gateway), json!(["allow", "observe", reason]));
        assert!(reason.is_none_or(|reason| would_deny("observe", reason) == 1));
    }
    let dotted = bob(OWNER).edit(|wire| wire.target = "/x/../mcp".into());
    expect(&gateway, [(dotted, "path_ambiguous")]).await;
}
