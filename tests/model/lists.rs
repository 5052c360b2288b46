//! What the gate tells a caller about tools, and who may keep the protocol going.

use serde_json::{Value, json};

use crate::cast::*;
use crate::support::Draft;
use crate::support::verdicts::{FORWARDED, expect};

#[tokio::test]
async fn a_list_holds_exactly_what_the_caller_may_use() {
    let gateway = changed(
        "/agents/0",
        json!({"tools": ["acme:crm:d*", "acme:pay:*", "stoa_list_tools", "stoa://tools"]}),
    );
    let scopeless = |role| bob(role).claims(json!({"scope": null}));
    let meta = "stoa_get_tool_schema stoa_list_tools stoa_search_tools";
    for (caller, expected) in [
        (scopeless(SECURITY), meta.to_owned()),
        (scopeless(DEVELOPER), format!("{meta} acme:lab:run acme:stage:run")),
        (
            scopeless(CONSUMER),
            format!("{meta} acme:crm:dump acme:crm:merge acme:crm:refund acme:crm:search"),
        ),
        (Draft::agent(), "stoa_list_tools acme:pay:list acme:pay:send".to_owned()),
    ] {
        for ask in [caller.clone().call("stoa_list_tools"), caller.read("stoa://tools")] {
            let seen = gateway.send(ask).await;
            assert_eq!(
                (listed(&seen).join(" "), &seen.json()["id"]),
                (expected.clone(), &json!(7))
            );
        }
    }
}

#[tokio::test]
async fn a_search_matches_names_and_descriptions_within_reach() {
    let gateway = gateway("{}");
    for (role, query, found) in [
        (OWNER, "CUSTOMER finds", "acme:crm:search"),
        (OWNER, "salaries", ""),
        (ADMIN, "salaries", "beta:hr:salaries"),
    ] {
        let seen = gateway.send(bob(role).tool("stoa_search_tools", json!({"query": query}))).await;
        assert_eq!(listed(&seen).join(" "), found);
    }
}

#[tokio::test]
async fn a_long_list_comes_in_pages() {
    let tools: Value = (0..1500).map(|number| (format!("t{number:04}"), json!({}))).collect();
    let gateway = changed("/catalog/apis/1", json!({"tools": tools}));
    let page = |cursor: &Value| {
        bob(OWNER).tool("stoa_search_tools", json!({"query": "lab", "cursor": cursor}))
    };
    let cursor = |seen: &crate::support::Seen| {
        seen.json()["result"]["structuredContent"]["nextCursor"].clone()
    };
    let first = gateway.send(page(&Value::Null)).await;
    let second = gateway.send(page(&cursor(&first))).await;
    let expected: Vec<_> = (0..1500).map(|number| format!("acme:lab:t{number:04}")).collect();
    assert_eq!(
        ([listed(&first), listed(&second)].concat(), cursor(&second)),
        (expected, Value::Null)
    );
}

#[tokio::test]
async fn a_schema_is_shown_only_for_a_tool_that_the_caller_may_use() {
    let ask = |arguments| bob(CONSUMER).tool("stoa_get_tool_schema", arguments);
    expect(
        &gateway("{}"),
        [
            (ask(json!({"name": "acme:crm:search"})), FORWARDED),
            (ask(json!({"tool_name": "stoa_get_api_details"})), FORWARDED),
            (ask(json!({"name": "acme:pay:list"})), "tool_unknown"),
            (ask(json!({"tool_name": "stoa_get_config"})), "tool_unknown"),
            (ask(json!({"name": "acme:crm:search", "tool_name": "acme:pay:list"})), "tool_unknown"),
            (
                ask(json!({"name": "acme:crm:search", "Tool_Name": "acme:pay:list"})),
                "argument_ambiguous",
            ),
            (ask(json!({})), "target_missing"),
        ],
    )
    .await;
}

#[tokio::test]
async fn housekeeping_needs_a_caller_who_may_use_something_there_and_skips_policy() {
    let mut world = world("{}");
    world
        .set("/servers/0", json!({"api": "acme:crm"}))
        .write("policy.rego", "package toolgate\nallow := false");
    let gateway = crate::support::Gateway::new(world);
    for (caller, verdict) in [
        (bob(CONSUMER), FORWARDED),
        (Draft::agent(), FORWARDED),
        (bob(DEVELOPER), "nothing_allowed"),
        (bob(CONSUMER).claims(json!({"sub": "eve"})), "nothing_allowed"),
        (bob(OWNER).claims(json!({"tenant": "beta"})), "nothing_allowed"),
        (bob(OWNER).claims(json!({"tenant": null})), "tenant_missing"),
        (bob("viewer"), "persona_missing"),
    ] {
        let methods = ["initialize", "ping", "tools/list", "logging/setLevel", "tasks/list"];
        expect(&gateway, methods.map(|method| (caller.clone().rpc(method, json!({})), verdict)))
            .await;
        expect(&gateway, [(caller.request("GET", crate::support::URL), verdict)]).await;
    }
    expect(&gateway, [(bob(CONSUMER).call("search"), "policy_denied")]).await;
}
