//! The OPA-Envoy plugin's result object, through real Envoy and through the proxy.

use std::net::SocketAddr;

use serde_json::{Value, json};
use tokio::net::TcpStream;
use toolgate::base::clock::Clock;

use crate::envoy_input::{create_envoy_world, switch_to_opa};
use crate::support::peers::{Envoy, replaced};
use crate::support::process::Sidecar;
use crate::support::servers::{Recorder, exchange};
use crate::support::{Draft, Gateway, Seen, World};

/// Returns the result object that the call has as an argument, so that one policy covers every case.
const ECHO_POLICY: &str = "allow := input.arguments.result";

fn build_call(result: Value) -> Draft {
    Draft::person("stoa.consumer").tool("acme:crm:refund", json!({"result": result}))
}

async fn send_through(
    address: SocketAddr,
    world: &World,
    upstream: &Recorder,
    call: Draft,
) -> Seen {
    let wire = call.wire(world, Clock::system().now(), None);
    let connection = TcpStream::connect(address).await.unwrap();
    let response = exchange(Box::new(connection), &wire, false).await.unwrap();
    Seen {
        upstream: upstream.requests.lock().unwrap().pop().map(|request| request.headers),
        ..response
    }
}

#[tokio::test]
#[ignore = "needs Envoy and OPA: run tests/run"]
async fn status_body_and_headers_apply_in_both_frontends() {
    for is_remote in [false, true] {
        let upstream =
            Recorder::start(|_| (200, r#"{"jsonrpc":"2.0","id":7,"result":{}}"#.into())).await;
        let mut world = create_envoy_world(ECHO_POLICY);
        world.set("/listen", json!({"proxy": "127.0.0.1:0"}));
        world.set(
            "/servers/0",
            json!({"upstream": format!("http://{}", upstream.address), "refusal_status": 200}),
        );
        let _opa = if is_remote { Some(switch_to_opa(&mut world).await) } else { None };
        let sidecar = Sidecar::start(&world, &[]).await;
        let config = replaced(
            &Envoy::config(&sidecar.ext_authz, upstream.address, &[]),
            "timeout: 2s",
            "timeout: 30s",
        );
        let envoy = Envoy::start(world.dir.path(), "envoy", &config).await;
        for address in [envoy.address, sidecar.proxy.unwrap()] {
            let send = async |call| send_through(address, &world, &upstream, call).await;
            assert_allow_changes(&send).await;
            assert_denial_changes(&send).await;
        }
    }
}

async fn assert_allow_changes(send: impl AsyncFn(Draft) -> Seen) {
    let result = json!({
        "allowed": true, "http_status": 200, "body": "unused", "dynamic_metadata": {"a": 1},
        "headers": {"X-User": "bob", "x-groups": ["a", "b"], "x-empty": ""},
        "request_headers_to_remove": ["X-Debug"],
        "response_headers_to_add": [{"x-trace": "1"}, {"x-trace": "2"}],
    });
    let forged = ["x-user", "x.user", "x-empty", "x-debug", "x.debug", "x-kept"];
    let call =
        forged.into_iter().fold(build_call(result), |call, name| call.header(name, "forged"));
    let response = send(call.twice("x-user")).await;
    assert_eq!(
        forged.map(|name| response.told(name)),
        [Some("bob"), None, None, None, None, Some("forged")]
    );
    assert_eq!(response.told("x-groups"), Some("a,b"));
    assert_eq!(response.told("x-toolgate-subject"), Some("bob"));
    assert_eq!((response.status, response.all("x-trace")), (200, vec!["1", "2"]));
}

async fn assert_denial_changes(send: impl AsyncFn(Draft) -> Seen) {
    let headers = json!({"retry-after": "30", "content-type": "application/json", "cache-control": "private"});
    let response = send(build_call(
        json!({"allowed": false, "http_status": 451, "body": "[1]", "headers": headers}),
    ))
    .await;
    assert_eq!(
        (response.reason(), response.status, &*response.body),
        ("policy_denied", 451, "[1]")
    );
    assert_eq!(response.all("retry-after"), ["30"]);
    assert_eq!(response.all("content-type"), ["application/json"]);
    assert_eq!(response.all("cache-control").join(","), "no-store,private");

    for status in [200, 302, 503] {
        let response =
            send(build_call(json!({"allowed": false, "http_status": status, "body": "<b>no</b>"})))
                .await;
        assert_eq!(
            (response.reason(), response.status, &*response.body),
            ("policy_denied", 403, "<b>no</b>")
        );
        assert_eq!(response.header("content-type"), Some("text/plain; charset=utf-8"));
    }
    let response = send(build_call(json!({"allowed": false, "http_status": 429}))).await;
    assert_eq!(
        (response.status, &response.json()["error"]["data"]["reason"]),
        (429, &json!("policy_denied"))
    );
}

#[tokio::test]
async fn result_that_touches_a_protected_header_fails() {
    let gateway = Gateway::new(create_envoy_world(ECHO_POLICY));
    let names = "Host :path :authority x-original-url x-http-method-override x-envoy-original-path x-forwarded-host \
                 content-length Transfer-Encoding content-encoding connection upgrade accept-encoding \
                 x-toolgate-tenant X_Toolgate_Subject mcp-session-id Mcp_Name toolgate-attestation \
                 Authorization proxy-authorization dpop cookie set-cookie x-api-key";
    for name in names.split_whitespace() {
        for result in [
            json!({"allowed": true, "headers": {name: "a"}}),
            json!({"allowed": true, "request_headers_to_remove": [name]}),
            json!({"allowed": true, "response_headers_to_add": {name: "a"}}),
            json!({"allowed": false, "headers": {name: "a"}}),
        ] {
            assert_eq!(
                gateway.reason(build_call(result.clone())).await,
                "policy_failed",
                "{result}"
            );
        }
    }
}

#[tokio::test]
async fn malformed_result_fails() {
    let gateway = Gateway::new(create_envoy_world(ECHO_POLICY));
    for (result, expected) in [
        (json!(true), "forwarded"),
        (json!(false), "policy_denied"),
        (
            json!({"allowed": true, "query_parameters_to_set": {}, "query_parameters_to_remove": []}),
            "forwarded",
        ),
        (json!({"allowed": true, "query_parameters_to_set": {"a": "b"}}), "policy_failed"),
        (json!({"allowed": true, "query_parameters_to_remove": ["a"]}), "policy_failed"),
        (json!("true"), "policy_failed"),
        (json!({}), "policy_failed"),
        (json!({"allowed": "true"}), "policy_failed"),
        (json!({"allowed": true, "headers": {"x-a": "a\r\nx-b: b"}}), "policy_failed"),
        (json!({"allowed": true, "headers": {"x a": "a"}}), "policy_failed"),
        (json!({"allowed": true, "headers": {"x-a": 1}}), "policy_failed"),
        (json!({"allowed": true, "headers": {"x-a": "a".repeat(17_000)}}), "policy_failed"),
        (json!({"allowed": true, "headers": {"x-a": vec!["a"; 33]}}), "policy_failed"),
        (json!({"allowed": true, "headers": {"content-type": "text/plain"}}), "policy_failed"),
        (json!({"allowed": true, "request_headers_to_remove": "x-a"}), "policy_failed"),
        (json!({"allowed": false, "http_status": "403"}), "policy_failed"),
        (json!({"allowed": false, "body": {}}), "policy_failed"),
        (json!({"allowed": false, "body": "a".repeat(66_000)}), "policy_failed"),
    ] {
        assert_eq!(gateway.reason(build_call(result.clone())).await, expected, "{result}");
    }
}

#[tokio::test]
async fn result_object_allows_nothing_in_the_default_format() {
    let mut world = create_envoy_world(ECHO_POLICY);
    world.set("/policy", json!({"input": "toolgate", "package": "envoy.authz"}));
    assert_eq!(
        Gateway::new(world).reason(build_call(json!({"allowed": true}))).await,
        "policy_denied"
    );
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn rule_selects_a_result_that_is_built_key_by_key() {
    let rules = r#"default allow := false
allow if input.parsed_body.params.arguments.result == "ok"
result["allowed"] := allow
result["http_status"] := 402 if not allow"#;
    for is_remote in [false, true] {
        let mut world = create_envoy_world(rules);
        world.set("/policy", json!({"rule": "result"}));
        let _opa = if is_remote { Some(switch_to_opa(&mut world).await) } else { None };
        let gateway = Gateway::new(world);
        assert_eq!(gateway.reason(build_call(json!("ok"))).await, "forwarded");
        assert_eq!(gateway.send(build_call(json!("no"))).await.status, 402);
    }
}

#[tokio::test]
async fn documented_example_runs() {
    let (_, example) = include_str!("../../docs/opa-envoy.md").split_once("```rego\n").unwrap();
    let world = create_envoy_world("");
    world.write("policy.rego", example.split_once("```").unwrap().0);
    let gateway = Gateway::new(world);
    assert_eq!(gateway.reason(build_call(json!(1)).header("x-region", "eu")).await, "forwarded");
    assert_eq!(gateway.send(build_call(json!(1))).await.status, 429);
}

#[tokio::test]
async fn resources_of_one_request_must_get_the_same_headers() {
    let gateway = Gateway::new(create_envoy_world(
        r#"allow := {"allowed": true, "headers": {"x-uri": input.tool.uri}}"#,
    ));
    for (uris, expected) in [
        (["crm://customers/1"; 2], "forwarded"),
        (["crm://customers/1", "crm://customers/2"], "policy_failed"),
    ] {
        let params = json!({"notifications": {"resourceSubscriptions": uris}});
        assert_eq!(
            gateway
                .reason(Draft::person("stoa.consumer").rpc("subscriptions/listen", params))
                .await,
            expected
        );
    }
}
