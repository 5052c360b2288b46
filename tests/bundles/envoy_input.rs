//! `policy.input: envoy`: the OPA-Envoy plugin's input document, embedded and in a remote OPA.

use serde_json::{Value, json};

use crate::support::peers::{self, Opa};
use crate::support::process::{Sidecar, toolgate};
use crate::support::{Draft, Gateway, World, checks::Checks};
use crate::{build_refund_call, create_world};

const API_URL: &str = "https://api.test/v1";

/// Returns a config with `rules` in the package `envoy.authz`, an MCP server and a REST server.
pub fn create_envoy_world(rules: &str) -> World {
    let mut world = create_world("");
    world.write("policy.rego", format!("package envoy.authz\n{rules}\n"));
    world.set("/policy", json!({"input": "envoy"}));
    world
}

fn create_rest_world(rules: &str) -> World {
    let mut world = create_envoy_world(rules);
    world.set("", json!({"servers": [{"url": API_URL, "protocol": "rest", "api": "acme:crm"}]}));
    world.set("/catalog/apis/0/tools/refund", json!({"route": "POST /orders/{id}"}));
    world
}

fn build_rest_call(target: &str, body: Value) -> Draft {
    Draft::person("stoa.consumer")
        .to(API_URL)
        .request("POST", &format!("{API_URL}{target}"))
        .body(body.to_string())
}

/// Starts an OPA with `policy.rego`, and points the config at it.
pub async fn switch_to_opa(world: &mut World) -> Opa {
    let opa = Opa::start(peers::opa(), world.dir.path(), &["policy.rego"]).await;
    world.set("/policy", json!({"rego": null, "opa": format!("http://{}", opa.address)}));
    opa
}

#[test]
fn document_has_the_plugins_shape_and_explain_redacts_credentials() {
    let world = create_rest_world("allow := true");
    let command = "explain --subject bob --client web --tenant acme --role stoa.consumer --json \
                   --peer spiffe://test/cart --source-ip 192.0.2.7 --time 2027-01-15T08:00:00Z";
    let flags = [
        ["--request", "POST /orders/a%40b?tag=x+y&page=2"],
        ["--arguments", r#"{"n":1}"#],
        ["--header", "Authorization: Bearer secret-token"],
        ["--header", "cookie: session=secret-cookie"],
    ];
    let output = toolgate(world.dir.path(), command, flags.as_flattened());
    assert!(!output.out.contains("secret-"), "{}", output.out);
    let mut input = output.json()["policy_input"].take();
    for key in ["caller", "tool", "arguments", "responses", "request", "time"] {
        assert!(input.as_object_mut().unwrap().remove(key).is_some(), "{key}");
    }
    let target = "/v1/orders/a%40b?tag=x+y&page=2";
    let headers = json!({
        ":authority": "api.test", ":method": "POST", ":path": target, ":scheme": "https",
        "authorization": "[redacted]", "cookie": "[redacted]",
        "content-length": "7", "content-type": "application/json",
    });
    let http = json!({
        "method": "POST", "scheme": "https", "host": "api.test", "path": target,
        "headers": headers, "body": r#"{"n":1}"#, "size": 7,
    });
    let expected = json!({
        "attributes": {
            "source": {"address": {"socketAddress": {"address": "192.0.2.7"}}, "principal": "spiffe://test/cart"},
            "request": {"time": {"seconds": 1_800_000_000}, "http": http},
        },
        "parsed_path": ["v1", "orders", "a@b"],
        "parsed_query": {"tag": ["x y"], "page": ["2"]},
        "parsed_body": {"n": 1},
        "truncated_body": false,
        "source_principal": "spiffe://test/cart",
        "version": {"ext_authz": "v3", "encoding": "protojson"},
    });
    assert_eq!(input, expected);
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn embedded_and_remote_agree_and_guard_what_the_policy_reads() {
    let rules = r#"import input.attributes.request.http
default allow := false
allow if {
    [_, token] := split(http.headers.authorization, " ")
    count(split(token, ".")) == 3
    input.parsed_path = ["v1", "orders", _]
    not deny
}
deny if input.parsed_body.wipe == true
deny if input.parsed_query.mode[_] == "force"
deny if http.headers["x-region"] == "us""#;
    for is_remote in [false, true] {
        let mut world = create_rest_world(rules);
        let _opa = if is_remote { Some(switch_to_opa(&mut world).await) } else { None };
        let gateway = Gateway::new(world);
        let valid = || build_rest_call("/orders/7", json!({"wipe": false, "Other": 1}));
        for (call, expected) in [
            (valid(), "forwarded"),
            (build_rest_call("/orders/7", json!({"wipe": true})), "policy_denied"),
            (build_rest_call("/orders/7", json!({"Wipe": true})), "argument_ambiguous"),
            (build_rest_call("/orders/7?mode=force", json!({})), "policy_denied"),
            (build_rest_call("/orders/7?Mode=force", json!({})), "argument_ambiguous"),
            (valid().header("x-region", "eu"), "forwarded"),
            (valid().header("x-region", "us"), "policy_denied"),
            (valid().header("x_region", "us"), "header_invalid"),
            (valid().claims(json!({"tenant": "beta"})), "tool_unknown"),
        ] {
            assert_eq!(gateway.reason(call).await, expected, "remote: {is_remote}");
        }
    }
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn policy_that_reads_an_ignored_body_denies() {
    for (rules, expected) in [
        ("allow if not input.parsed_body.wipe", "body_unjudged"),
        (r#"allow if not input.attributes.request.http.body == "wipe""#, "body_unjudged"),
        (r#"allow if input.attributes.request.http.method == "POST""#, "forwarded"),
    ] {
        for is_remote in [false, true] {
            let mut world = create_rest_world(rules);
            world.set("/servers/0", json!({"body": "ignore"}));
            let _opa = if is_remote { Some(switch_to_opa(&mut world).await) } else { None };
            let call = build_rest_call("/orders/7", json!({"wipe": true}));
            assert_eq!(
                Gateway::new(world).reason(call).await,
                expected,
                "{rules}, remote: {is_remote}"
            );
        }
    }
}

#[tokio::test]
async fn mcp_arguments_are_guarded_through_parsed_body_and_cached_by_what_is_read() {
    let gateway =
        Gateway::new(create_envoy_world("allow if not input.parsed_body.params.arguments.wipe"));
    for (arguments, expected) in [
        (json!({"Body": "a", "Query": "b"}), "forwarded"),
        (json!({"note": "c"}), "forwarded"),
        (json!({"wipe": true}), "policy_denied"),
        (json!({"WIPE": true}), "argument_ambiguous"),
    ] {
        let call = Draft::person("stoa.consumer").tool("acme:crm:refund", arguments);
        assert_eq!(gateway.reason(call).await, expected);
    }
    assert_eq!(gateway.gate.snapshot().policy.as_ref().unwrap().cached_decisions(), 2);
}

#[test]
fn field_that_is_never_set_is_a_load_error() {
    for (reference, expected) in [
        ("attributes.destination.principal", "there, it sets `request`, `source`"),
        ("attributes.metadataContext.filterMetadata", "there, it sets `request`, `source`"),
        ("attributes.request.http.methd", "`method`"),
        ("attributes.request.http.headers.Authorization", "lower case"),
        ("attributes.request.http.headers.host", "`:authority`"),
        ("parsed_pth", "`parsed_path`"),
    ] {
        let problems = create_envoy_world(&format!("allow if not input.{reference}")).problems();
        assert!(
            problems.starts_with("policy.rego:2: error") && problems.contains(expected),
            "{problems}"
        );
    }
    let problems = create_world("deny contains 1 if input.attributes.request").problems();
    assert!(problems.contains("set `policy.input: envoy`"), "{problems}");
}

#[test]
fn explain_gives_its_token_to_the_policy() {
    let world = create_envoy_world("allow if input.attributes.request.http.headers.authorization");
    let token = build_refund_call().token(&world, toolgate::base::clock::Clock::system().now());
    let output =
        toolgate(world.dir.path(), "explain --input --tool acme:crm:refund --token", &[&token])
            .succeeded();
    assert!(!output.contains(&token), "{output}");
}

#[tokio::test]
async fn printed_and_returned_credentials_are_redacted() {
    let world = create_envoy_world(
        r#"import input.attributes.request.http
allow if print("headers:", http.headers)
deny contains http.headers.cookie"#,
    );
    let sidecar = Sidecar::start(&world, &[]).await;
    let checks = Checks::connect(&world, &sidecar).await;
    let response =
        checks.send(&world, build_refund_call().header("cookie", "id=secret-cookie")).await;
    assert!(response.message().ends_with("(id=[redacted])"), "{}", response.message());
    crate::support::eventually("the print is logged", async || {
        world.read("toolgate.err").contains("headers:")
    })
    .await;
    let log = world.read("toolgate.err");
    assert!(!log.contains("secret-cookie") && !log.contains("eyJ"), "{log}");
}
