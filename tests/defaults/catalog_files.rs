//! An empty file, an unread field or an unresolved `$ref` never removes a restriction.

use serde_json::{Value, json};

use crate::deployment::{Deployment, Frontend};
use crate::support::process::toolgate;
use crate::support::{Draft, World, eventually};

const CONTRACT: &str = "name: pay
tenant_id: acme
classification: H
status: published
endpoints:
  - path: /refunds
    methods: [POST]
    operation_id: refund
";
const OVERLAY: &str = "- {tenant: acme, name: pay, tools: {refund: {approval: human}}}";
const DOCUMENT: &str = "openapi: 3.1.0
paths:
  /users/{id}:
    get: {operationId: getUser}
  /users/all:
    get: {operationId: exportUsers}
";

fn build_world(catalog: Value) -> World {
    let mut world = World::with(
        r#"{agents: [{client_id: bot, tenant: acme, tools: ["acme:pay:*"]}], subscriptions: []}"#,
    );
    world.set("", json!({"catalog": catalog}));
    world.write("contracts/pay.yaml", CONTRACT);
    world.write("apis/pay.yaml", OVERLAY);
    world.write("api.yaml", DOCUMENT);
    world
}

fn build_contract_world() -> World {
    build_world(json!({"contracts": ["contracts"], "include": ["apis"]}))
}

fn build_openapi_world(file: &str) -> World {
    build_world(json!({"apis": [{"tenant": "acme", "name": "pay", "openapi": file}]}))
}

#[track_caller]
fn assert_fails(world: &World, words: &str, cause: &str) {
    let output = toolgate(world.dir.path(), words, &[]);
    let text = output.out + &output.err;
    assert!(output.code == 1 && text.contains(cause), "expected {cause}: {text}");
}

#[track_caller]
fn assert_valid(world: &World) {
    toolgate(world.dir.path(), "validate", &[]).succeeded();
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn an_emptied_include_file_fails_the_reload_and_the_approval_stays() {
    for frontend in Frontend::ALL {
        let deployment = Deployment::start(build_contract_world(), frontend).await;
        deployment.world.write("apis/pay.yaml", "");
        let count_reloads = async |result| {
            let series = format!(r#"toolgate_config_reloads_total{{result="{result}"}}"#);
            deployment.sidecar.metric(&series).await
        };
        eventually("a reload has ended", async || {
            count_reloads("ok").await + count_reloads("failed").await > 0.0
        })
        .await;
        let refund = Draft::agent().tool("acme:pay:refund", json!({}));
        assert_eq!(deployment.send(refund).await.reason(), "approval_unavailable");
    }
}

#[test]
fn a_catalog_file_without_content_is_a_load_error() {
    for contents in ["", "\n", "# to do\n", "---\n", "\u{feff}\r\n", "null", "-\n"] {
        for file in ["apis/pay.yaml", "contracts/pay.yaml"] {
            let world = build_contract_world();
            world.write(file, contents);
            assert_fails(&world, "validate", file);
        }
        let world = build_openapi_world("api.yaml");
        world.write("api.yaml", contents);
        assert_fails(&world, "validate", "api.yaml");
    }
    for file in ["apis/pay.yaml", "contracts/pay.yaml"] {
        let world = build_contract_world();
        std::fs::remove_file(world.path(file)).unwrap();
        assert_fails(&world, "validate", "this directory has no");
    }
    let world = build_contract_world();
    world.write("apis/pay.yaml", "[]");
    assert_valid(&world);
}

#[test]
fn a_truncated_contract_is_a_load_error() {
    let (header, _) = CONTRACT.split_once("endpoints:").unwrap();
    for (contract, cause) in [
        (format!("{header}endpoints: []"), "`endpoints` is empty"),
        (format!("{header}endpoints:"), "endpoints"),
        (format!("{CONTRACT}    llm:"), "`llm` has no value"),
        (format!("{CONTRACT}    llm:\n      requires_human_approval:"), "has no value"),
        (CONTRACT.replace("id: refund", "id: quote"), "has no tool `refund`"),
    ] {
        let world = build_contract_world();
        world.write("contracts/pay.yaml", contract);
        assert_fails(&world, "validate", cause);
    }
}

#[test]
fn a_restriction_that_a_contract_states_in_an_unread_field_is_a_load_error() {
    for (addition, field) in [
        ("    requires_approval: true", "requires_approval"),
        ("    requiresHumanApproval: true", "requiresHumanApproval"),
        ("    safe_for_agents: false", "safe_for_agents"),
        ("    x-llm: {requires_human_approval: true}", "x-llm"),
        ("    LLM: {summary: a}", "LLM"),
        ("    metadata: {mcp: {side_effects: destructive}}", "metadata"),
        ("    inputSchema: {}", "inputSchema"),
        ("    llm: {requires_approval: true}", "requires_approval"),
        ("    llm: {gated: true}", "gated"),
        ("llm: {requires_human_approval: true}", "llm"),
        ("required_policies: [mtls]", "required_policies"),
        ("required_policies: [human-approval]", "required_policies"),
    ] {
        let mut world = build_contract_world();
        world.write("contracts/pay.yaml", format!("{CONTRACT}{addition}"));
        assert_fails(&world, "validate", &format!("`{field}`"));
        assert_valid(world.set("/catalog", json!({"ignore_fields": [field]})));
    }
    let world = build_contract_world();
    let harmless = "    tags: [a]\n    backend_url: b\nx-owner: c\nrequired_policies: [rate-limit]";
    world.write("contracts/pay.yaml", format!("{CONTRACT}{harmless}"));
    assert_valid(&world);
}

#[test]
fn an_operation_that_would_be_dropped_or_renamed_fails_the_load_and_the_import() {
    let operation = "get: {operationId: exportUsers}";
    let with_schema =
        |schema| format!("post: {{requestBody: {{content: {{application/json: {schema}}}}}}}");
    for (replacement, cause) in [
        ("get: {$ref: './export.yaml'}".into(), "leaves the file"),
        ("get: {$ref: '#/nowhere'}".into(), "points to nothing"),
        ("get: {$ref: '#/paths/~1users~1all/get'}".into(), "circle"),
        ("get:\n      $ref: #/components/export".into(), "quoted string"),
        ("get:".into(), "must hold"),
        (String::new(), "must hold"),
        ("GET: {operationId: exportUsers}".into(), "lower case"),
        ("x-amazon-apigateway-any-method: {}".into(), "not an HTTP method"),
        ("get: {operationID: exportUsers}".into(), "did you mean `operationId`"),
        ("get: {operationId: {$ref: id.yaml}}".into(), "must be a string"),
        ("get: {parameters: {$ref: list.yaml}}".into(), "leaves the file"),
        ("get: {x-requires-approval: true}".into(), "x-requires-approval"),
        ("get: {x-openai-isConsequential: true}".into(), "isConsequential"),
        ("get: {}\n    x-llm: {}".into(), "x-llm"),
        (with_schema("{$ref: media.yaml}"), "leaves the file"),
        (with_schema("{schema: {$ref: schema.yaml}}"), "leaves the file"),
        (with_schema("{schema: {properties: {$ref: all.yaml}}}"), "cannot be a `$ref`"),
        (with_schema("{schema: {$dynamicRef: '#node'}}"), "$dynamicRef"),
    ] {
        let world = build_openapi_world("api.yaml");
        world.write("api.yaml", DOCUMENT.replace(operation, &replacement));
        assert_fails(&world, "validate", cause);
        assert_fails(&world, "import api.yaml --api acme:pay", cause);
    }
    for (paths, cause) in [
        (r#"{"/a": {"get": {}}, "/a": {"put": {}}}"#, "`/a` is given twice"),
        (r#"{"/a": {"get": {}, "get": {}}}"#, "`get` is given twice"),
        ("{}", "no operation"),
    ] {
        let world = build_openapi_world("api.json");
        world.write("api.json", format!(r#"{{"openapi": "3.1.0", "paths": {paths}}}"#));
        assert_fails(&world, "validate", cause);
    }
}
