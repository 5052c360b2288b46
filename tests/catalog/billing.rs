//! One OpenAPI document behind a REST server and an MCP server, with the verdicts that it gives.

use serde_json::{Value, json};

use crate::support::verdicts::FORWARDED;
use crate::support::{Draft, World};

pub const DOCUMENT: &str = include_str!("fixtures/billing.yaml");
pub const BASE: &str = "https://api.test/billing";

const CONFIG: &str = r#"
routing: host
servers:
  - {url: "https://api.test/billing", api: "acme:billing", protocol: rest}
  - {url: "https://mcp.test/mcp"}
catalog: {apis: [{tenant: acme, name: billing, openapi: billing.yaml}]}
agents: [{client_id: bot, tenant: acme, tools: ["acme:billing:*"]}]
subscriptions: []
"#;

const POLICY: &str = r#"package toolgate
default allow := true
deny contains "amount" if input.arguments.amount > 100
deny contains "amount" if input.arguments.body.amount > 100
deny contains "part" if input.arguments.body.parts[_].amount > 100
deny contains "note" if input.arguments.body.note == "no"
deny contains "size" if input.arguments.query.page_size > 100
deny contains "tag" if "secret" in input.arguments.query.tag
deny contains "id" if 13 in input.arguments.query.ids
deny contains "id" if input.request.path_params.id == "13"
"#;

pub fn world() -> World {
    let world = World::with(CONFIG);
    world.write("billing.yaml", DOCUMENT);
    world.write("policy.rego", POLICY);
    world
}

pub fn admin() -> Draft {
    Draft::person("stoa.admin")
}

/// The agent's call of a route such as `GET /invoices`.
pub fn rest(route: &str) -> Draft {
    let (method, target) = route.split_once(' ').unwrap();
    Draft::agent().to(BASE).request(method, &format!("{BASE}{target}"))
}

pub fn with_body(route: &str, body: Value) -> Draft {
    rest(route).body(body.to_string())
}

/// What the document must give, however it was loaded.
pub fn verdicts() -> Vec<(Draft, &'static str)> {
    let (denied, mistyped) = ("policy_denied", "argument_mistyped");
    let create = |body| with_body("POST /invoices", body);
    let change = |body| with_body("PATCH /invoices/7", body);
    let tool = |op, arguments| Draft::agent().tool(&format!("acme:billing:{op}"), arguments);
    vec![
        (rest("GET /invoices/7"), FORWARDED),
        (rest("GET /invoices/13"), denied),
        (rest("POST /invoices/7:void"), FORWARDED),
        (rest("POST /invoices/13:void"), denied),
        (rest("GET /re%C3%A7us"), FORWARDED),
        (rest("DELETE /invoices/7"), "approval_unavailable"),
        (rest("PUT /invoices/7"), "tool_unknown"),
        (rest("GET /invoices?page_size=100&tag=a&tag=b&ids=1,2&other=x"), FORWARDED),
        (rest("GET /invoices?page_size=101"), denied),
        (rest("GET /invoices?page_size=many"), mistyped),
        (rest("GET /invoices?page_size=1.5"), mistyped),
        (rest("GET /invoices?page_size=900e-2"), mistyped),
        (rest("GET /invoices?tag=secret"), denied),
        (rest("GET /invoices?ids=1,13"), denied),
        (rest("GET /invoices?ids=1,013"), mistyped),
        (create(json!({"amount": 99.5, "note": null, "parts": [{"amount": 1}]})), FORWARDED),
        (create(json!({"amount": 101})), denied),
        (create(json!({"page_size": 101})), "query_ambiguous"),
        (create(json!({"amount": "1"})), mistyped),
        (create(json!({"amount": null})), mistyped),
        (create(json!({"note": ["no"]})), mistyped),
        (create(json!({"parts": [{"amount": false}]})), mistyped),
        (create(json!([{"amount": 101}])), mistyped),
        // Policy does not read it, so its type is the upstream's affair.
        (create(json!({"memo": 1})), FORWARDED),
        (change(json!({"amount": 1})), FORWARDED),
        (change(json!([])), FORWARDED),
        (change(json!({"amount": true})), mistyped),
        (tool("createInvoice", json!({"amount": 1})), FORWARDED),
        (tool("createInvoice", json!({"amount": true})), mistyped),
        (tool("createinvoice", json!({})), "tool_unknown"),
        (tool("export_invoices", json!({})), FORWARDED),
        (tool("delete_invoices_id", json!({})), "approval_unavailable"),
    ]
}
