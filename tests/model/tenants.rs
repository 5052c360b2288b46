//! The tenant boundary.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::TestRunner;
use serde_json::json;

use crate::cast::*;
use crate::personas::{RESOURCES, TOOLS, arguments};
use crate::support::verdicts::{FORWARDED, expect};
use crate::support::{Draft, Gateway, Seen, seeded};

#[tokio::test]
async fn arguments_that_name_another_tenant_are_for_admins_only() {
    let gateway = build_restricting_gateway("{}");
    for (arguments, refusal) in [
        (json!({"tenant_id": "beta"}), "target_unknown"),
        (json!({"tenant_id": "beta", "api_id": "hr"}), "target_unknown"),
        (json!({"api_id": "beta:hr"}), "target_unknown"),
        (json!({"subscription_id": "sub-3"}), "target_unknown"),
        (json!({"tenant_id": "acme"}), FORWARDED),
    ] {
        let list = |role| bob(role).tool("stoa_list_apis", arguments.clone());
        expect(&gateway, [(list(ADMIN), FORWARDED), (list(SECURITY), refusal)]).await;
    }
    let list = |arguments| bob(SECURITY).tool("stoa_list_apis", arguments);
    let homeless = |role| bob(role).claims(json!({"tenant": null}));
    expect(
        &gateway,
        [
            (list(json!({"Tenant_ID": "beta"})), "argument_ambiguous"),
            (list(json!({"tenant_id": ["beta"]})), "argument_mistyped"),
            (on_api(bob(SECURITY), "get_metrics", "hr"), "forwarded tenant"),
            (homeless(OWNER), "tenant_missing"),
            (homeless(OWNER).call("absent"), "tenant_missing"),
            (homeless(OWNER).call("stoa_list_tools"), "tenant_missing"),
            (homeless(ADMIN), FORWARDED),
        ],
    )
    .await;
}

#[tokio::test]
async fn an_admin_persona_does_not_carry_another_personas_rights_across() {
    let gateway = gateway("personas: {overseer: {admin: true, core: none, proxied: none}}");
    let both = || bob("").claims(json!({"roles": ["overseer", OWNER]}));
    let list = |tenant| both().tool("stoa_list_apis", json!({"tenant_id": tenant}));
    expect(
        &gateway,
        [
            (list("acme"), FORWARDED),
            (list("beta"), "persona_forbids"),
            (both().call("beta:hr:salaries"), "persona_forbids"),
            (both().call("stoa_list_apis").claims(json!({"tenant": null})), "persona_forbids"),
        ],
    )
    .await;
}

#[tokio::test]
async fn an_unknown_name_passes_only_if_it_cannot_lead_out_of_the_tenant() {
    let rows = [
        ("absent", "forwarded tenant"),
        ("absent/../../beta", "target_unknown"),
        ("absent?tenant=beta", "target_unknown"),
        ("..", "target_unknown"),
    ];
    let rows = rows.map(|(api, verdict)| (on_api(bob(OWNER), "get_api", api), verdict));
    expect(&build_restricting_gateway("{}"), rows).await;
}

#[tokio::test]
async fn an_admin_of_a_limited_issuer_is_confined_on_every_call() {
    let mut world = world("subscriptions: []\ntenants: {acme: {mode: shadow}}");
    world.set("/issuers/0", json!({"tenants": ["acme"]}));
    let confined = "forwarded tenant";
    expect(
        &Gateway::new(world),
        [
            (bob(ADMIN), confined),
            (bob(ADMIN).call("stoa_list_audit_events"), confined),
            (bob(ADMIN).rpc("resources/list", json!({})), confined),
            (bob(ADMIN).call("acme:crm:export"), confined),
            (bob(ADMIN).claims(json!({"roles": [OWNER, ADMIN]})), confined),
            (bob(OWNER), FORWARDED),
            (bob(ADMIN).call("beta:hr:salaries"), "tool_unknown"),
            (on_api(bob(ADMIN), "get_api", "beta:hr"), "target_unknown"),
            (bob(ADMIN).claims(json!({"tenant": "beta"})), "tenant_mismatch"),
        ],
    )
    .await;
}

#[tokio::test]
async fn another_tenants_things_look_exactly_like_unknown_ones() {
    let gateway = gateway("{}");
    type Probe = fn(&str) -> Draft;
    let probes: [(Probe, _); 5] = [
        (|name| bob(OWNER).call(name), ["beta:hr:salaries", "beta:hr:absent"]),
        (|name| bob(OWNER).prompt(name), ["beta:hr:review", "beta:hr:absent"]),
        (|api| on_api(bob(OWNER), "get_api", api), ["beta:hr", "beta:absent"]),
        (|id| on_subscription(bob(OWNER), "get_subscription", id), ["sub-3", "sub-9"]),
        (
            |uri| {
                let uris = json!({"resourceSubscriptions": ["stoa://audit/events", uri]});
                bob(OWNER).rpc("subscriptions/listen", json!({"notifications": uris}))
            },
            ["hr://staff/1", "hr://absent/1"],
        ),
    ];
    let shown = |seen: Seen| (seen.status, seen.reason().to_owned(), seen.message());
    for (probe, [real, absent]) in probes {
        assert_eq!(
            shown(gateway.send(probe(real)).await),
            shown(gateway.send(probe(absent)).await)
        );
    }
}

/// Calls that name something of beta, in each way that there is.
fn reaches_into_beta() -> Vec<Draft> {
    let mut calls = vec![
        bob("").call("beta:hr:salaries"),
        bob("").call("salaries"),
        bob("").prompt("beta:hr:review"),
    ];
    calls.extend(bob("").each_use_of("hr://staff/1"));
    calls.push(bob("").tool("stoa_get_tool_schema", json!({"name": "beta:hr:salaries"})));
    for (name, _, _, keys, _) in TOOLS {
        for (key, value) in
            [("tenant_id", "beta"), ("api_id", "beta:hr"), ("subscription_id", "sub-3")]
        {
            let mut arguments = arguments(keys);
            arguments[key] = json!(value);
            calls.push(bob("").tool(&format!("stoa_{name}"), arguments));
        }
    }
    for (path, ..) in
        RESOURCES.iter().filter(|row| row.0.contains("crm") || row.0.contains("sub-1"))
    {
        let path = path.replace("crm", "beta%3Ahr").replace("sub-1", "sub-3");
        calls.extend(bob("").each_use_of(&format!("stoa://{path}")));
    }
    calls
}

#[test]
fn nobody_but_an_admin_reaches_another_tenant() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _inside = runtime.enter();
    let gateways = [("enforce", "enforce", false), ("shadow", "enforce", true), ("enforce", "shadow", true), ("shadow", "shadow", false)]
        .map(|(acme, beta, restricts)| {
            let mut world = world(&format!("tenants: {{acme: {{mode: {acme}}}, beta: {{mode: {beta}}}}}\naliases: {{salaries: 'beta:hr:salaries'}}"));
            world.set("/servers/0", json!({"upstream_restricts": restricts}));
            world.set("/issuers/0", json!({"claims": {"subscriptions": "/plans"}}));
            world.set("/agents/0", json!({"tools": ["*", "*:*:*", "*://*", "*://*/*", "*://*/*/*"]}));
            Gateway::new(world)
        });
    let calls = reaches_into_beta();
    let cases = (
        0..gateways.len(),
        // The few proxied calls come first, and get half of the draws.
        prop_oneof![0..8_usize, 0..calls.len()],
        subsequence(vec![ADMIN, OWNER, DEVELOPER, CONSUMER, SECURITY, AGENT], 0..=3),
        select(vec!["web", "bot"]),
        select(vec![Some("acme"), Some("acme"), Some("Beta"), None]),
    );
    let reached = std::cell::Cell::new(0);
    let outcome = TestRunner::new(seeded(1000)).run(&cases, |(gateway, call, roles, client, tenant)| {
        let claims = json!({"roles": roles, "client_id": client, "tenant": tenant, "plans": ["beta:hr"]});
        let seen = runtime.block_on(gateways[gateway].send(calls[call].clone().dpop(true).claims(claims)));
        let is_admin = roles.contains(&ADMIN) && !roles.contains(&AGENT) && client == "web";
        prop_assert_eq!(seen.status == 200, is_admin, "{}", seen.body);
        reached.update(|count| count + u32::from(is_admin));
        Ok(())
    });
    outcome.unwrap();
    assert!(reached.get() > 20, "too few admins show that the calls are valid");
}
