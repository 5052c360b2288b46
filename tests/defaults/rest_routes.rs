//! A REST call is authorized as the operation that the upstream will run.

use serde_json::json;

use crate::deployment::{Deployment, Frontend};
use crate::support::{Draft, World};

const BASE: &str = "https://mcp.test/s3";

const DOCUMENT: &str = r##"openapi: 3.1.0
paths:
  /b: {get: {operationId: okList}, post: {operationId: okUpload}}
  /b?policy: {get: {operationId: getPolicy}, post: {operationId: setPolicy}}
  /b?list-type=2: {get: {operationId: okListV2}}
  /b#acl: {get: {operationId: getAcl, parameters: [{name: acl, in: query}]}}
  /b?stats&id={id}: {get: {operationId: getStats}}
  /q?Action=Send: {get: {operationId: okSend}}
  /q?Action=Purge: {get: {operationId: purge}}
  /t: {get: {operationId: okPlain}}
  /t#X-Target=Drop: {get: {operationId: drop}}
  /users/{id}: {get: {operationId: okUser}, put: {operationId: okChange}}
  /users/all: {get: {$ref: "#/components/x-export"}}
  /users/root: {$ref: "#/components/pathItems/root", put: {operationId: changeRoot}}
x-ms-paths:
  /b?comp=keys: {get: {operationId: getKeys}}
components:
  x-export: {operationId: exportUsers}
  pathItems: {root: {get: {operationId: getRoot}}}
"##;

/// The agent may call the operations whose name starts with `ok` or `get_`, as a generated one does.
fn build_world(document: &str) -> World {
    let world = World::with(
        r#"
servers: [{url: "https://mcp.test/s3", api: "acme:s3", protocol: rest}]
catalog: {apis: [{tenant: acme, name: s3, openapi: api.yaml}]}
agents: [{client_id: bot, tenant: acme, tools: ["acme:s3:ok*", "acme:s3:get_*"]}]
subscriptions: []
"#,
    );
    world.write("api.yaml", document);
    world
}

fn build_request(route: &str) -> Draft {
    let (method, target) = route.split_once(' ').unwrap();
    Draft::agent().to(BASE).request(method, &format!("{BASE}{target}"))
}

async fn assert_reasons(deployment: &Deployment, cases: &[(&str, &str)]) {
    for (route, expected) in cases {
        assert_eq!(deployment.send(build_request(route)).await.reason(), *expected, "{route}");
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn an_operation_behind_a_reference_keeps_its_name() {
    for frontend in Frontend::ALL {
        let deployment = Deployment::start(build_world(DOCUMENT), frontend).await;
        let cases = [
            ("GET /users/7", "forwarded"),
            ("GET /users/all", "not_whitelisted"),
            ("GET /users/root", "not_whitelisted"),
            ("PUT /users/root", "not_whitelisted"),
        ];
        assert_reasons(&deployment, &cases).await;
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn operations_that_differ_by_a_query_are_told_apart_or_denied() {
    for frontend in Frontend::ALL {
        let deployment = Deployment::start(build_world(DOCUMENT), frontend).await;
        let cases = [
            ("GET /b", "forwarded"),
            ("GET /b?prefix=policy&id=1", "forwarded"),
            ("GET /b?list-type=2&prefix=a", "forwarded"),
            ("GET /q?Action=Send", "forwarded"),
            ("GET /b?policy", "not_whitelisted"),
            ("GET /b?a=1&p%6Flicy=", "not_whitelisted"),
            ("GET /b?acl", "not_whitelisted"),
            ("GET /b?id=1&stats", "not_whitelisted"),
            ("GET /b?comp=keys", "not_whitelisted"),
            ("GET /q?Action=Purge", "not_whitelisted"),
            ("GET /b?Policy", "query_ambiguous"),
            ("GET /b?policy[]=1", "query_ambiguous"),
            ("GET /b?list-type=2&policy", "query_ambiguous"),
            ("GET /b?comp=KEYS", "query_ambiguous"),
            ("GET /q?Action=Send&action=Purge", "query_ambiguous"),
            ("GET /q", "tool_unknown"),
            ("GET /t", "path_ambiguous"),
        ];
        assert_reasons(&deployment, &cases).await;
        for (body, expected) in
            [(json!({"a": 1}), "forwarded"), (json!({"policy": 1}), "query_ambiguous")]
        {
            let upload = build_request("POST /b").body(body.to_string());
            assert_eq!(deployment.send(upload).await.reason(), expected);
        }
    }
}

const FORM_DOCUMENT: &str = "openapi: 3.1.0
paths:
  /search: {post: {operationId: okSearch}, get: {operationId: okList}}
  /pages: {post: {operationId: okPage, requestBody: {content: {application/json: {schema: {properties: {limit: {}}}}}}}}
  /files/{id}: {post: {operationId: okTouch}, delete: {operationId: remove}}
  /jobs: {post: {operationId: okStart}}
  /jobs?purge: {post: {operationId: purge}}
";
const QUERY_RULE: &str = "deny contains \"limit\" if input.arguments.query.limit == \"all\"";
const BODY_RULE: &str = "deny contains \"amount\" if input.arguments.body.amount == \"all\"";

fn build_form_world(rules: &[&str]) -> World {
    let world = build_world(FORM_DOCUMENT);
    world.write("policy.rego", format!("package toolgate\nallow := true\n{}", rules.join("\n")));
    world
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn an_ignored_form_cannot_evade_a_query_rule_or_select_another_operation() {
    let form = "application/x-www-form-urlencoded";
    for frontend in Frontend::ALL {
        for (rules, cases) in [
            (
                &[QUERY_RULE][..],
                &[
                    ("POST /search", form, "body_unjudged"),
                    ("POST /search", "Multipart/Form-Data; boundary=x", "body_unjudged"),
                    ("POST /search", "application/json", "body_unjudged"),
                    ("POST /search", "application/pdf", "forwarded"),
                ][..],
            ),
            (
                &[],
                &[
                    ("POST /search", form, "forwarded"),
                    ("POST /files/1", form, "body_unjudged"),
                    ("POST /files/1", "application/pdf", "forwarded"),
                    ("POST /jobs", form, "body_unjudged"),
                ],
            ),
        ] {
            let mut world = build_form_world(rules);
            world.set("/servers/0", json!({"body": "ignore"}));
            let mut deployment = Deployment::start(world, frontend).await;
            let build_upload = |route, content_type| {
                build_request(route).body("limit=all").header("content-type", content_type)
            };
            for &(route, content_type, expected) in cases {
                let response = deployment.send(build_upload(route, content_type)).await;
                assert_eq!(response.reason(), expected, "{route} {content_type}");
            }
            deployment.reconfigure("/servers/0", json!({"merges_parameters": false})).await;
            for &(route, content_type, _) in cases {
                assert_eq!(
                    deployment.send(build_upload(route, content_type)).await.reason(),
                    "forwarded"
                );
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_parameter_cannot_evade_a_rule_in_the_other_part_of_the_request() {
    for frontend in Frontend::ALL {
        let deployment =
            Deployment::start(build_form_world(&[QUERY_RULE, BODY_RULE]), frontend).await;
        for (route, body, expected) in [
            ("POST /search?limit=5", json!({"amount": "5", "other": 1}), "forwarded"),
            ("POST /pages", json!({"limit": "all"}), "forwarded"),
            ("POST /search", json!({"limit": "all"}), "query_ambiguous"),
            ("POST /search?amount=all", json!({}), "query_ambiguous"),
        ] {
            let response = deployment.send(build_request(route).body(body.to_string())).await;
            assert_eq!(response.reason(), expected, "{route} {body}");
        }
        assert_reasons(&deployment, &[("GET /search?amount=all", "forwarded")]).await;
    }
}
