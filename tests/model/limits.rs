//! Teams, environments, scopes and tiers, each from both sides.

use serde_json::json;

use crate::cast::*;
use crate::personas::{TOOLS, arguments};
use crate::support::Draft;
use crate::support::verdicts::{FORWARDED, expect};

#[tokio::test]
async fn each_persona_calls_only_its_own_proxied_tools() {
    let gateway = gateway("{}");
    let (ok, team, stage) = (FORWARDED, "team_mismatch", "environment_forbidden");
    let (unpaid, no, unknown) = ("subscription_missing", "persona_forbids", "tool_unknown");
    let tools = [
        "acme:crm:refund",
        "acme:lab:run",
        "acme:stage:run",
        "acme:pay:send",
        "acme:orphan:run",
        "beta:hr:salaries",
        "acme:crm:absent",
    ];
    for (role, verdicts) in [
        (ADMIN, [ok, ok, ok, ok, ok, ok, unknown]),
        (OWNER, [ok, ok, ok, team, team, unknown, unknown]),
        (DEVELOPER, [stage, ok, ok, team, team, unknown, unknown]),
        (CONSUMER, [ok, unpaid, unpaid, unpaid, unpaid, unknown, unknown]),
        (SECURITY, [no, no, no, no, no, unknown, unknown]),
    ] {
        let caller = bob(role).claims(json!({"scope": null}));
        expect(&gateway, tools.map(|tool| caller.clone().call(tool)).into_iter().zip(verdicts))
            .await;
    }
    expect(
        &gateway,
        [
            (bob("viewer"), "persona_missing"),
            (bob(ADMIN).call("acme:crm:merge"), "approval_unavailable"),
        ],
    )
    .await;
}

#[tokio::test]
async fn every_target_is_held_to_the_callers_team_or_subscriptions() {
    let gateway = gateway("{}");
    let others = json!({"api_id": "pay", "subscription_id": "sub-2", "team": "finance"});
    for (name, scope, _, keys, verdicts) in
        TOOLS.into_iter().filter(|row| !matches!(row.3, "" | "name"))
    {
        let target = keys.split(' ').next().unwrap();
        for (role, column, foreign) in [
            (OWNER, 1, "team_mismatch"),
            (DEVELOPER, 2, "team_mismatch"),
            (CONSUMER, 3, "subscription_missing"),
        ] {
            let with = |value: serde_json::Value| {
                let mut arguments = arguments(keys);
                arguments[target] = value;
                bob(role).tool(&format!("stoa_{name}"), arguments)
            };
            let unknown = if target == "team" { foreign } else { "target_unknown" };
            let expected = match (verdicts[column], scope, name, role) {
                ("persona_forbids", ..) => continue,
                (_, "catalog:read", ..) => [FORWARDED, FORWARDED, "restriction_unsupported"],
                (_, _, "create_subscription", CONSUMER) => [FORWARDED, "target_missing", unknown],
                _ => [foreign, "target_missing", unknown],
            };
            let calls = [others[target].clone(), json!(null), json!("absent")].map(with);
            expect(&gateway, calls.into_iter().zip(expected)).await;
        }
    }
}

#[tokio::test]
async fn resources_have_the_limits_of_tools() {
    let gateway = gateway("{}");
    for (role, path, verdict) in [
        (OWNER, "metrics/pay/summary", "team_mismatch"),
        (OWNER, "metrics/acme:crm/timeseries", FORWARDED),
        (OWNER, "subscriptions/sub-2", "team_mismatch"),
        (DEVELOPER, "errors/pay/recent", "team_mismatch"),
        (DEVELOPER, "errors/{api_id}/recent", "target_unknown"),
        (CONSUMER, "metrics/lab/timeseries", "subscription_missing"),
        (CONSUMER, "subscriptions/sub-2", "subscription_missing"),
        (CONSUMER, "apis/pay/versions", FORWARDED),
        (CONSUMER, "apis/pay/secrets", "tool_unknown"),
        (CONSUMER, "apis/../audit/events", "uri_ambiguous"),
        (CONSUMER, "apis/a%2Fb", "uri_ambiguous"),
    ] {
        let uses = bob(role).each_use_of(&format!("stoa://{path}"));
        expect(&gateway, uses.map(|draft| (draft, verdict))).await;
    }
}

#[tokio::test]
async fn a_developer_deploys_to_dev_and_staging_only() {
    let deploy =
        |role, key: &str, to| bob(role).tool("stoa_deploy_api", json!({"api_id": "crm", key: to}));
    expect(
        &gateway("{}"),
        [
            (deploy(DEVELOPER, "environment", json!("staging")), FORWARDED),
            (deploy(DEVELOPER, "environment", json!("prod")), "environment_forbidden"),
            (deploy(DEVELOPER, "environment", json!("Dev")), "environment_forbidden"),
            (deploy(DEVELOPER, "environment", json!(null)), "environment_forbidden"),
            (deploy(DEVELOPER, "environment", json!(["dev"])), "argument_mistyped"),
            (deploy(DEVELOPER, "Environment", json!("dev")), "argument_ambiguous"),
            (deploy(OWNER, "environment", json!("prod")), FORWARDED),
        ],
    )
    .await;
}

#[tokio::test]
async fn a_scope_must_be_in_both_the_token_and_the_persona() {
    let with =
        |role, scope: &str, tool| on_api(bob(role).claims(json!({"scope": scope})), tool, "crm");
    let export = |scope: &str| bob(OWNER).claims(json!({"scope": scope})).call("acme:crm:export");
    let gateway = gateway("{}");
    expect(
        &gateway,
        [
            (with(OWNER, "stoa:catalog:*", "get_api"), FORWARDED),
            (with(OWNER, "stoa:catalog:*", "deprecate_api"), FORWARDED),
            (with(OWNER, "stoa:catalog:*", "get_metrics"), "scope_missing"),
            (with(OWNER, "stoa:catalog:write", "get_api"), "scope_missing"),
            (with(OWNER, "stoa:*", "get_api"), "scope_missing"),
            (with(OWNER, "*", "get_api"), "scope_missing"),
            (with(CONSUMER, "stoa:catalog:*", "deprecate_api"), "persona_forbids"),
            (with(DEVELOPER, "stoa:logs:full", "list_errors"), FORWARDED),
            (with(DEVELOPER, "stoa:logs:functional", "list_errors"), "scope_missing"),
            (with(CONSUMER, "stoa:logs:full", "list_errors"), "persona_forbids"),
            (export("crm:export"), FORWARDED),
            (export(ALL_SCOPES), "scope_missing"),
        ],
    )
    .await;
    let refused = gateway.send(with(OWNER, "", "get_api")).await;
    let challenge = refused.header("www-authenticate").unwrap();
    assert!(
        challenge.contains("insufficient_scope")
            && challenge.contains(r#"scope="stoa:catalog:read""#),
        "{challenge}"
    );
}

#[tokio::test]
async fn the_upstream_is_told_only_the_effective_scopes() {
    let scopes = "stoa:catalog:* stoa:logs:full stoa:security:read stoa:* * crm:export";
    for (tier, role, told) in [
        ("enterprise", CONSUMER, "stoa:catalog:read crm:export"),
        (
            "enterprise",
            OWNER,
            "stoa:catalog:read stoa:catalog:write stoa:logs:functional stoa:logs:technical crm:export",
        ),
        ("community", OWNER, "stoa:catalog:read stoa:logs:functional crm:export"),
    ] {
        let gateway = gateway(&format!("tenants: {{acme: {{tier: {tier}}}}}"));
        let seen = gateway.send(bob(role).claims(json!({"scope": scopes}))).await;
        assert_eq!(seen.told("x-toolgate-scopes"), Some(told));
    }
}

#[tokio::test]
async fn an_agent_that_acts_alone_holds_only_the_scopes_of_its_tenants_tier() {
    let agent = Draft::agent().claims(json!({"scope": "stoa:catalog:*"}));
    for (tier, told) in
        [("enterprise", "stoa:catalog:read stoa:catalog:write"), ("community", "stoa:catalog:read")]
    {
        let gateway = gateway(&format!("tenants: {{acme: {{tier: {tier}}}}}"));
        assert_eq!(gateway.send(agent.clone()).await.told("x-toolgate-scopes"), Some(told));
    }
}

#[tokio::test]
async fn in_a_community_tenant_only_an_admin_holds_enterprise_scopes() {
    let gateway = build_restricting_gateway("tenants: {acme: {tier: community}}");
    let enterprise = ["catalog:write", "logs:technical", "security:read", "security:write"];
    for (column, role) in [ADMIN, OWNER, DEVELOPER, CONSUMER, SECURITY].into_iter().enumerate() {
        let rows = TOOLS.into_iter().filter(|row| row.4[column] != "persona_forbids");
        expect(
            &gateway,
            rows.map(|(name, scope, _, keys, verdicts)| {
                let barred = role != ADMIN && enterprise.contains(&scope);
                (
                    bob(role).tool(&format!("stoa_{name}"), arguments(keys)),
                    if barred { "tier_forbids" } else { verdicts[column] },
                )
            }),
        )
        .await;
    }
}

#[tokio::test]
async fn one_of_several_personas_must_allow_the_whole_call() {
    let gateway = gateway("{}");
    for roles in [[DEVELOPER, SECURITY], [SECURITY, DEVELOPER]] {
        let both = || bob("").claims(json!({"roles": roles}));
        let deploy =
            |api, to| both().tool("stoa_deploy_api", json!({"api_id": api, "environment": to}));
        expect(
            &gateway,
            [
                (deploy("crm", "dev"), FORWARDED),
                (deploy("pay", "dev"), "team_mismatch"),
                (deploy("crm", "prod"), "environment_forbidden"),
                (on_api(both(), "list_errors", "pay"), FORWARDED),
                (both().call("stoa_list_alerts"), FORWARDED),
                (both().call("stoa_scan_vulnerabilities"), "approval_unavailable"),
            ],
        )
        .await;
        let seen = gateway.send(deploy("crm", "dev")).await;
        assert_eq!(seen.told("x-toolgate-persona"), Some(DEVELOPER));
        assert!(!seen.told("x-toolgate-scopes").unwrap().contains("security"));
    }
}

#[tokio::test]
async fn unknown_targets_pass_only_to_an_upstream_that_restricts() {
    let gateway = changed("/servers/0", json!({"upstream_restricts": true}));
    let get = |role, id| on_subscription(bob(role), "get_subscription", id);
    expect(
        &gateway,
        [
            (get(CONSUMER, "sub-9"), "forwarded own"),
            (get(OWNER, "sub-9"), "forwarded team"),
            (get(CONSUMER, "sub-2"), "subscription_missing"),
            (get(CONSUMER, "sub-3"), "target_unknown"),
            (get(CONSUMER, "../../beta/subscriptions/sub-3"), "target_unknown"),
            (bob(CONSUMER).call("stoa_get_subscription"), "target_missing"),
            (on_api(bob(OWNER), "deprecate_api", "new"), "forwarded team"),
            (on_api(bob(OWNER), "deprecate_api", "../beta/hr"), "target_unknown"),
            (on_api(bob(OWNER), "deprecate_api", "beta:new"), "target_unknown"),
            (get(CONSUMER, "sub-9").header("x-toolgate-restrict", "tenant"), "forwarded own"),
            (get(CONSUMER, "sub-1").header("x-toolgate-restrict", "tenant"), FORWARDED),
        ],
    )
    .await;
}

#[tokio::test]
async fn policy_sees_the_api_of_the_target_and_of_no_other_argument() {
    let world = world("{}");
    world.write("policy.rego", "package toolgate\nallow if input.tool.environment == \"dev\"");
    let revoke = json!({"subscription_id": "sub-9", "api_id": "lab"});
    expect(
        &crate::support::Gateway::new(world),
        [
            (on_api(bob(ADMIN), "get_metrics", "lab"), FORWARDED),
            (on_api(bob(ADMIN), "get_metrics", "crm"), "policy_denied"),
            (on_subscription(bob(ADMIN), "revoke_subscription", "sub-2"), FORWARDED),
            (bob(ADMIN).tool("stoa_revoke_subscription", revoke), "policy_denied"),
            (on_api(bob(ADMIN), "scan_vulnerabilities", "lab"), "policy_denied"),
        ],
    )
    .await;
}
