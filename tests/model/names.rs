//! Wire names: aliases, separators, servers tied to one API, and an API's resources and prompts.

use serde_json::json;

use crate::cast::*;
use crate::support::verdicts::{FORWARDED, expect, metric};
use crate::support::{Draft, Gateway};

#[tokio::test]
async fn an_alias_gets_its_targets_rules_and_is_counted() {
    let gateway = gateway("aliases: {'acme:crm:counted': 'acme:crm:search'}");
    let old = |caller: Draft| caller.call("acme:crm:counted");
    let seen = gateway.send(old(Draft::agent())).await;
    assert_eq!(seen.told("x-toolgate-tool"), Some("acme:crm:search"));
    expect(
        &gateway,
        [
            (old(bob(SECURITY)), "persona_forbids"),
            (old(bob(OWNER)).without("authorization"), "token_missing"),
            (bob(OWNER), FORWARDED),
            (on_api(bob(OWNER), "get_api_details", "beta:hr"), "target_unknown"),
        ],
    )
    .await;
    assert_eq!(metric(r#"toolgate_alias_uses_total{alias="acme:crm:counted"}"#), 2);
    let seen = gateway.send(on_api(bob(CONSUMER), "get_api_details", "crm")).await;
    assert_eq!(seen.told("x-toolgate-tool"), Some("stoa_get_api"));
}

#[test]
fn names_that_clash_or_mislead_do_not_load() {
    for (config, problem) in [
        ("aliases: {old: 'acme:crm:serch'}", "did you mean `acme:crm:search`?"),
        ("aliases: {'acme:crm:refund': 'acme:crm:search'}", "cannot be an alias"),
        ("aliases: {'beta:hr:old': 'acme:crm:search'}", "different tenants"),
        ("servers: [{url: 'https://mcp.test/mcp', api: 'acme:crn'}]", "did you mean `acme:crm`?"),
        (
            "servers: [{url: 'https://mcp.test/mcp', separator: __}]\naliases: {acme__crm__refund: 'acme:crm:search'}",
            "are both `acme__crm__refund`",
        ),
    ] {
        let problems = world(config).problems();
        assert!(problems.contains("error") && problems.contains(problem), "{config}: {problems}");
    }
}

#[tokio::test]
async fn a_separator_changes_only_the_wire_names() {
    let mut world = world("aliases: {'acme:crm:find': 'acme:crm:search'}");
    world.set("/servers/0", json!({"separator": "__"}));
    let gateway = Gateway::new(world);
    expect(
        &gateway,
        [
            (Draft::agent().call("acme__crm__search"), FORWARDED),
            (Draft::agent().call("acme__crm__find"), FORWARDED),
            (Draft::agent().call("acme:crm:search"), "tool_unknown"),
            (bob(OWNER).prompt("acme__crm__summarize"), FORWARDED),
            (bob(OWNER).call("beta__hr__salaries"), "tool_unknown"),
            (
                bob(OWNER).tool("stoa_get_tool_schema", json!({"name": "acme__crm__search"})),
                FORWARDED,
            ),
        ],
    )
    .await;
    let seen =
        gateway.send(bob(OWNER).tool("stoa_search_tools", json!({"query": "customer"}))).await;
    assert_eq!(listed(&seen), ["acme__crm__search"]);
}

#[tokio::test]
async fn a_server_with_an_api_offers_that_api_alone() {
    let gateway = changed("/servers/0", json!({"api": "acme:crm"}));
    let seen = gateway.send(Draft::agent().call("search")).await;
    assert_eq!(seen.told("x-toolgate-tool"), Some("acme:crm:search"));
    let admin = || bob(ADMIN);
    expect(
        &gateway,
        [(admin().prompt("summarize"), FORWARDED), (admin().read("crm://customers/1"), FORWARDED)],
    )
    .await;
    let names = ["acme:crm:search", "run", "stoa_list_tools", "stoa_get_api_details", "summarize"];
    let others =
        [admin().read("stoa://apis"), admin().read("hr://staff/1"), admin().prompt("search")];
    let absent = names.map(|name| admin().call(name)).into_iter().chain(others);
    expect(&gateway, absent.map(|draft| (draft, "tool_unknown"))).await;
}

#[tokio::test]
async fn a_uri_that_several_apis_cover_needs_the_right_to_all() {
    let resources =
        ["crm://customers/vip", "crm://customers/bank-{id}", "crm://*/all", "pay://ledger"];
    let gateway = changed("/catalog/apis/3", json!({"resources": resources}));
    for (uri, verdict) in [
        ("crm://customers/1", FORWARDED),
        ("crm://customers/vip", "team_mismatch"),
        ("crm://customers/bank-1", "team_mismatch"),
        ("crm://customers/all", "team_mismatch"),
        ("pay://ledger", "team_mismatch"),
        ("crm://customers/1/cards", "tool_unknown"),
        ("crm://customers/1?all", "tool_unknown"),
        ("crm://customers/%76ip", "uri_ambiguous"),
    ] {
        expect(&gateway, bob(OWNER).each_use_of(uri).map(|draft| (draft, verdict))).await;
    }
    let complete = json!({"ref": {"type": "ref/prompt", "name": "acme:crm:summarize"}});
    let complete = |role| bob(role).rpc("completion/complete", complete.clone());
    expect(&gateway, [(complete(OWNER), FORWARDED), (complete(SECURITY), "persona_forbids")]).await;
}

#[tokio::test]
async fn escapes_take_a_uri_past_no_entry_or_rule() {
    let resources = ["crm://customers/a@b", "crm://customers/caf%C3%A9", "crm://customers/~{id}"];
    let mut world = world("{}");
    world.set("/catalog/apis/3", json!({"resources": resources}));
    world
        .set("/catalog/apis/0", json!({"resources": ["crm://customers/*", "crm://customers/*?*"]}));
    world.set(
        "/agents/0",
        json!({"tools": ["crm://customers/d%20e", "crm://customers/1?q=*&scope=own"]}),
    );
    let rule = r#"deny contains "no" if input.tool.uri == "crm://customers/c@d""#;
    world.write("policy.rego", format!("package toolgate\ndefault allow := true\n{rule}"));
    let gateway = Gateway::new(world);
    for (caller, id, verdict) in [
        (bob(OWNER), "a%40c", FORWARDED),
        (bob(OWNER), "a%40b", "team_mismatch"),
        (bob(OWNER), "café", "team_mismatch"),
        (bob(OWNER), "caf%c3%a9", "team_mismatch"),
        (bob(OWNER), "%7Eroot", "team_mismatch"),
        (bob(OWNER), "c%40d", "policy_denied"),
        (Draft::agent(), "d%20e", FORWARDED),
        (Draft::agent(), "d%20f", "not_whitelisted"),
        (Draft::agent(), "d%20e%20", "uri_ambiguous"),
        (Draft::agent(), "1?q=a%40b&scope=own", FORWARDED),
        (Draft::agent(), "1?q=a%26scope=own", "not_whitelisted"),
    ] {
        let uses = caller.each_use_of(&format!("crm://customers/{id}"));
        expect(&gateway, uses.map(|draft| (draft, verdict))).await;
    }
}

#[test]
fn a_problem_shows_control_characters_as_text() {
    let problems = crate::cast::world(r#"aliases: {old: "a\e[2J\nb"}"#).problems();
    assert!(problems.contains(r"has no tool `a\u001b[2J\u000ab`"), "{problems}");
}
