//! Who holds a subscription, and what it covers.

use serde_json::json;

use crate::cast::*;
use crate::support::Gateway;
use crate::support::verdicts::{FORWARDED, expect};

const MISSING: &str = "subscription_missing";

#[tokio::test]
async fn a_subscription_is_held_by_subject_team_role_or_client() {
    for (holder, other, may_revoke) in [
        ("subject: bob", json!({"sub": "Bob"}), FORWARDED),
        ("team: sales", json!({"teams": ["finance"], "sub": "sales"}), FORWARDED),
        ("role: buyer", json!({"roles": [CONSUMER], "teams": ["buyer"]}), MISSING),
        ("client: web", json!({"client_id": "cli", "sub": "web"}), MISSING),
    ] {
        let gateway = build_restricting_gateway(&format!(
            "subscriptions: [{{id: s, {holder}, api: 'acme:pay'}}]"
        ));
        let holder = || bob("").claims(json!({"roles": [CONSUMER, "buyer"]}));
        expect(
            &gateway,
            [
                (holder().call("acme:pay:send"), FORWARDED),
                (holder().call("acme:crm:search"), MISSING),
                (holder().claims(other.clone()).call("acme:pay:send"), MISSING),
                (holder().claims(json!({"tenant": "beta"})).call("acme:pay:send"), "tool_unknown"),
                (on_api(holder(), "get_metrics", "pay"), "forwarded own"),
                (on_subscription(holder(), "get_subscription", "s"), FORWARDED),
                (on_subscription(holder().claims(other), "get_subscription", "s"), MISSING),
                (on_subscription(holder(), "revoke_subscription", "s"), may_revoke),
            ],
        )
        .await;
    }
}

#[tokio::test]
async fn a_persona_counts_as_a_role_and_as_no_other_holder() {
    for (holder, verdict) in
        [("role", FORWARDED), ("subject", MISSING), ("team", MISSING), ("client", MISSING)]
    {
        let mut world =
            world(&format!("subscriptions: [{{{holder}: {CONSUMER}, api: 'acme:crm'}}]"));
        world.set("/issuers/0", json!({"roles": {"buyer": CONSUMER}}));
        expect(&Gateway::new(world), [(bob("buyer"), verdict)]).await;
    }
}

#[tokio::test]
async fn a_claim_subscribes_only_where_the_issuer_names_it() {
    let caller = || {
        bob(CONSUMER)
            .claims(json!({"plans": ["acme:pay", "beta:hr"], "subscriptions": ["acme:pay"]}))
    };
    expect(&gateway("{}"), [(caller().call("acme:pay:send"), MISSING)]).await;
    expect(
        &changed("/issuers/0", json!({"claims": {"subscriptions": "/plans"}})),
        [
            (caller().call("acme:pay:send"), FORWARDED),
            (caller().call("acme:lab:run"), MISSING),
            (caller().call("beta:hr:salaries"), "tool_unknown"),
        ],
    )
    .await;
}

#[tokio::test]
async fn effects_and_tools_narrow_a_subscription() {
    let (ok, bob) = (FORWARDED, || bob(CONSUMER));
    for (narrowing, verdicts) in [
        (json!({}), [ok, ok, ok, ok, ok]),
        (json!({"effects": ["read"]}), [ok, MISSING, ok, ok, ok]),
        (json!({"effects": []}), [MISSING; 5]),
        (json!({"tools": ["ref*", "crm://customers/1*"]}), [MISSING, ok, MISSING, ok, MISSING]),
        (
            json!({"tools": ["acme:crm:s*", "refund"], "effects": ["read"]}),
            [ok, MISSING, ok, MISSING, MISSING],
        ),
    ] {
        let calls = [
            bob(),
            bob().call("acme:crm:refund"),
            bob().prompt("acme:crm:summarize"),
            bob().read("crm://customers/12"),
            bob().read("crm://customers/2"),
        ];
        expect(&changed("/subscriptions/0", narrowing), calls.into_iter().zip(verdicts)).await;
    }
}

#[tokio::test]
async fn a_subject_of_another_issuer_is_someone_else() {
    let gateway = gateway(
        r#"
issuers:
  - {issuer: "https://idp.test", jwks_file: jwks.json, tenants: [acme]}
  - {issuer: "https://other.test", jwks_file: jwks.json, tenants: [acme]}
agents: []
subscriptions: [{subject: bob, issuer: "https://idp.test", api: "acme:crm"}]
"#,
    );
    let other = bob(CONSUMER).claims(json!({"iss": "https://other.test"}));
    expect(&gateway, [(bob(CONSUMER), FORWARDED), (other, MISSING)]).await;
}
