//! Each persona against each core tool and resource. The tables restate the model's
//! specification, and must never be derived from the embedded data.

use serde_json::{Value, json};

use crate::cast::*;
use crate::support::verdicts::{FORWARDED, expect};
use crate::support::{Draft, Gateway};

const OK: &str = FORWARDED;
const TEAM: &str = "forwarded team";
const OWN: &str = "forwarded own";
const GATE: &str = "answered";
const NO: &str = "persona_forbids";
const ASK: &str = "approval_unavailable";

const PEOPLE: [&str; 5] = [ADMIN, OWNER, DEVELOPER, CONSUMER, SECURITY];

/// Name, scope, effect, arguments, and the verdict for each of `PEOPLE`.
pub type Row = (&'static str, &'static str, &'static str, &'static str, [&'static str; 5]);

#[rustfmt::skip]
pub const TOOLS: [Row; 35] = [
    ("platform_info",          "platform:read",       "read",        "",                   [OK, NO, NO, NO, NO]),
    ("health_check",           "platform:read",       "read",        "",                   [OK, NO, NO, NO, NO]),
    ("get_config",             "platform:read",       "read",        "",                   [OK, NO, NO, NO, NO]),
    ("list_tools",             "",                    "read",        "",                   [GATE; 5]),
    ("get_tool_schema",        "",                    "read",        "name",               [OK; 5]),
    ("search_tools",           "",                    "read",        "",                   [GATE; 5]),
    ("list_apis",              "catalog:read",        "read",        "",                   [OK; 5]),
    ("search_apis",            "catalog:read",        "read",        "",                   [OK; 5]),
    ("get_api",                "catalog:read",        "read",        "api_id",             [OK; 5]),
    ("get_api_versions",       "catalog:read",        "read",        "api_id",             [OK; 5]),
    ("create_api",             "catalog:write",       "write",       "team",               [OK, OK, NO, NO, NO]),
    ("deploy_api",             "catalog:write",       "write",       "api_id environment", [OK, OK, OK, NO, NO]),
    ("undeploy_api",           "catalog:write",       "destructive", "api_id environment", [OK, OK, OK, NO, NO]),
    ("deprecate_api",          "catalog:write",       "destructive", "api_id",             [OK, OK, NO, NO, NO]),
    ("list_subscriptions",     "subscriptions:read",  "read",        "",                   [OK, TEAM, NO, OWN, NO]),
    ("get_subscription",       "subscriptions:read",  "read",        "subscription_id",    [OK, OK, NO, OK, NO]),
    ("create_subscription",    "subscriptions:write", "write",       "api_id",             [OK, OK, NO, OK, NO]),
    ("update_subscription",    "subscriptions:write", "write",       "subscription_id",    [OK, OK, NO, OK, NO]),
    ("revoke_subscription",    "subscriptions:write", "destructive", "subscription_id",    [OK, OK, NO, OK, NO]),
    ("rotate_api_key",         "subscriptions:write", "destructive", "subscription_id",    [OK, OK, NO, OK, NO]),
    ("get_metrics",            "metrics:read",        "read",        "api_id",             [OK, OK, OK, OWN, OK]),
    ("get_metrics_timeseries", "metrics:read",        "read",        "api_id",             [OK, OK, OK, OWN, OK]),
    ("get_slow_requests",      "metrics:read",        "read",        "api_id",             [OK, OK, OK, OWN, OK]),
    ("list_alerts",            "metrics:read",        "read",        "",                   [OK, TEAM, TEAM, OWN, OK]),
    ("list_errors",            "logs:technical",      "read",        "api_id",             [OK, OK, OK, NO, OK]),
    ("analyze_errors",         "logs:technical",      "read",        "api_id",             [OK, OK, OK, NO, OK]),
    ("get_error_details",      "logs:technical",      "read",        "",                   [OK, TEAM, TEAM, NO, OK]),
    ("get_error_snapshot",     "logs:technical",      "read",        "",                   [OK, TEAM, TEAM, NO, OK]),
    ("validate_contract",      "catalog:read",        "read",        "",                   [OK; 5]),
    ("export_openapi",         "catalog:read",        "read",        "api_id",             [OK; 5]),
    ("export_mcp",             "catalog:read",        "read",        "api_id",             [OK; 5]),
    ("import_openapi",         "catalog:write",       "write",       "team",               [OK, OK, NO, NO, NO]),
    ("get_security_score",     "security:read",       "read",        "",                   [OK, NO, NO, NO, OK]),
    ("list_audit_events",      "security:read",       "read",        "",                   [OK, NO, NO, NO, OK]),
    ("scan_vulnerabilities",   "security:write",      "write",       "",                   [OK, NO, NO, NO, ASK]),
];

#[rustfmt::skip]
pub const RESOURCES: [(&str, &str, [&str; 5]); 15] = [
    ("platform/info",          "platform:read",      [OK, NO, NO, NO, NO]),
    ("platform/health",        "platform:read",      [OK, NO, NO, NO, NO]),
    ("apis",                   "catalog:read",       [OK; 5]),
    ("apis/crm",               "catalog:read",       [OK; 5]),
    ("apis/crm/versions",      "catalog:read",       [OK; 5]),
    ("subscriptions",          "subscriptions:read", [OK, TEAM, NO, OWN, NO]),
    ("subscriptions/sub-1",    "subscriptions:read", [OK, OK, NO, OK, NO]),
    ("metrics/crm/summary",    "metrics:read",       [OK, OK, OK, OWN, OK]),
    ("metrics/crm/timeseries", "metrics:read",       [OK, OK, OK, OWN, OK]),
    ("alerts/active",          "metrics:read",       [OK, TEAM, TEAM, OWN, OK]),
    ("errors/crm/recent",      "logs:technical",     [OK, OK, OK, NO, OK]),
    ("errors/snapshot-9",      "logs:technical",     [OK, TEAM, TEAM, NO, OK]),
    ("audit/events",           "security:read",      [OK, NO, NO, NO, OK]),
    ("security/score",         "security:read",      [OK, NO, NO, NO, OK]),
    ("tools",                  "",                   [OK; 5]),
];

/// Arguments that name what is Bob's own.
pub fn arguments(keys: &str) -> Value {
    let own = json!({"api_id": "crm", "environment": "dev", "subscription_id": "sub-1", "team": "sales", "name": "stoa_list_tools"});
    keys.split_whitespace().map(|key| (key, own[key].clone())).collect()
}

fn call(caller: Draft, (name, _, _, keys, _): Row) -> Draft {
    caller.tool(&format!("stoa_{name}"), arguments(keys))
}

/// The gate answers a read of its own list, and forwards the other uses.
fn uses(caller: Draft, path: &str, verdict: &'static str) -> Vec<(Draft, &'static str)> {
    let read = if path == "tools" && verdict == OK { GATE } else { verdict };
    let drafts = caller.each_use_of(&format!("stoa://{path}"));
    drafts.into_iter().zip([read, verdict, verdict, verdict]).collect()
}

#[tokio::test]
async fn each_person_gets_their_verdict_on_each_core_tool() {
    let gateway = build_restricting_gateway("{}");
    for (column, role) in PEOPLE.into_iter().enumerate() {
        println!("{role}");
        expect(&gateway, TOOLS.map(|row| (call(bob(role), row), row.4[column]))).await;
    }
}

#[tokio::test]
async fn each_person_gets_their_verdict_on_each_use_of_each_resource() {
    let gateway = build_restricting_gateway("{}");
    for (column, role) in PEOPLE.into_iter().enumerate() {
        println!("{role}");
        let rows = RESOURCES.map(|(path, _, verdicts)| uses(bob(role), path, verdicts[column]));
        expect(&gateway, rows.concat()).await;
    }
}

#[tokio::test]
async fn an_agent_gets_the_core_entries_on_its_whitelist_and_no_others() {
    let with = |tools: Value| -> Gateway { changed("/agents/0", json!({"tools": tools})) };
    let all = with(json!(["stoa_*", "stoa://*", "stoa://*/*", "stoa://*/*/*"]));
    let verdict = |row: Row| if row.2 == "destructive" { ASK } else { row.4[0] };
    expect(&all, TOOLS.map(|row| (call(Draft::agent(), row), verdict(row)))).await;
    expect(&all, RESOURCES.map(|(path, ..)| uses(Draft::agent(), path, OK)).concat()).await;

    let none = with(json!(["acme:crm:search"]));
    // The tool whose schema is asked for is off the whitelist too, which is found first.
    let refusal = |row: Row| if row.3 == "name" { "tool_unknown" } else { "not_whitelisted" };
    expect(&none, TOOLS.map(|row| (call(Draft::agent(), row), refusal(row)))).await;
    let rows = RESOURCES.map(|(path, ..)| uses(Draft::agent(), path, "not_whitelisted"));
    expect(&none, rows.concat()).await;
}

#[tokio::test]
async fn each_core_entry_needs_its_own_scope_and_no_other() {
    let gateway = gateway("{}");
    let tools = TOOLS.map(|row| (call(bob(ADMIN), row), row.1));
    let resources =
        RESOURCES.map(|(path, scope, _)| (bob(ADMIN).read(&format!("stoa://{path}")), scope));
    for (draft, scope) in tools.into_iter().chain(resources).filter(|row| !row.1.is_empty()) {
        let scope = format!("stoa:{scope}");
        let others = ALL_SCOPES.replace(&scope, "").replace("stoa:logs:full", "");
        let holding = |scopes: &str| draft.clone().claims(json!({"scope": scopes}));
        expect(&gateway, [(holding(&scope), OK), (holding(&others), "scope_missing")]).await;
    }
}

#[tokio::test]
async fn the_core_tools_are_these_with_these_effects() {
    let gateway = gateway("catalog: {}\nagents: []\nsubscriptions: []");
    let answer = gateway.send(bob(ADMIN).call("stoa_list_tools")).await.json();
    let tools = answer["result"]["structuredContent"]["tools"].as_array().unwrap().iter();
    let found: Value =
        tools.map(|tool| (tool["name"].as_str().unwrap(), tool["effect"].clone())).collect();
    assert_eq!(found, Value::from_iter(TOOLS.map(|row| (format!("stoa_{}", row.0), row.2))));
}
