//! Policy on the parameters in a REST call's path.

use serde_json::json;

use crate::billing::{self, rest};
use crate::support::Gateway;
use crate::support::verdicts::{FORWARDED, expect};

const DOCUMENT: &str = r#"
openapi: 3.1.0
paths:
  /integer/{id}: {get: {parameters: [{name: id, in: path, schema: {type: integer}}]}}
  /number/{id}: {get: {parameters: [{name: id, in: path, schema: {type: number}}]}}
  /flag/{id}: {get: {parameters: [{name: id, in: path, schema: {type: boolean}}]}}
  /text/{id}: {get: {parameters: [{name: id, in: path, schema: {type: string}}]}}
  /list/{id}: {get: {parameters: [{name: id, in: path, schema: {type: array, items: {type: integer}}}]}}
  /unread/{n}: {get: {parameters: [{name: n, in: path, schema: {type: integer}}]}}
  /file/{id}.{form}: {get: {parameters: [{name: id, in: path, schema: {type: integer}}]}}
  /reçu/né{id}: {get: {}}
"#;
const DENIED: &str = "policy_denied";
const MISTYPED: &str = "argument_mistyped";

async fn check(condition: &str, rows: &[(&str, &str)]) {
    let mut world = billing::world();
    let policy = format!("package toolgate\nallow := true\ndeny contains 1 if {condition}");
    world.write("policy.rego", policy);
    world.write("billing.yaml", DOCUMENT);
    let tool = json!({"route": "GET /inline/{id}", "input_schema": {"properties": {"params": {"properties": {"id": {"type": "integer"}}}}}});
    world.set("/catalog/apis/0", json!({"tools": {"inline": tool}}));
    let rows = rows.iter().map(|(path, verdict)| (rest(&format!("GET {path}")), *verdict));
    expect(&Gateway::new(world), rows).await;
}

#[tokio::test]
async fn a_parameter_that_policy_reads_has_one_spelling() {
    let rows = [
        ("/integer/7", DENIED),
        ("/integer/70", FORWARDED),
        ("/integer/0", FORWARDED),
        ("/integer/-7", FORWARDED),
        ("/integer/007", MISTYPED),
        ("/integer/+7", MISTYPED),
        ("/integer/7.0", MISTYPED),
        ("/integer/7.5", MISTYPED),
        ("/integer/7e0", MISTYPED),
        ("/integer/0x7", MISTYPED),
        ("/integer/7%20", MISTYPED),
        ("/integer/-0", MISTYPED),
        ("/integer/true", MISTYPED),
        ("/number/7.5", FORWARDED),
        ("/number/7.50", MISTYPED),
        ("/flag/true", FORWARDED),
        ("/flag/True", MISTYPED),
        ("/flag/1", MISTYPED),
        ("/text/007", FORWARDED),
        ("/list/1,2", FORWARDED),
        ("/list/1,02", MISTYPED),
        ("/unread/007", FORWARDED),
        ("/inline/007", MISTYPED),
        ("/file/8.pdf", FORWARDED),
        ("/file/7.pdf", DENIED),
        ("/file/07.pdf", MISTYPED),
        ("/file/7.tar.gz", "path_ambiguous"),
        ("/re%C3%A7u/n%C3%A97", DENIED),
    ];
    check(r#"input.request.path_params.id == "7""#, &rows).await;
}

#[tokio::test]
async fn a_policy_that_reads_the_path_reads_all_its_parameters() {
    let rows = [("/unread/7", DENIED), ("/unread/8", FORWARDED), ("/unread/007", MISTYPED)];
    check(r#"input.arguments.path == "/unread/7""#, &rows).await;
}
