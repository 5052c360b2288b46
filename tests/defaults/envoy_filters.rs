//! A missing Envoy filter is detected and fails closed, and the released Envoy file still works.

use serde_json::{Value, json};

use crate::deployment::{Deployment, Frontend, enable_portal};
use crate::support::peers::{Envoy, replaced};
use crate::support::{Draft, Seen, URL, World, eventually};
use crate::upstream::{EVENTS, JSON};

const LIST: &str = r#"{"jsonrpc":"2.0","id":7,"result":{"tools":[{"name":"acme:crm:search"},{"name":"beta:hr:salaries"}]}}"#;

fn build_consumer() -> Draft {
    Draft::person("stoa.consumer")
}

async fn start_with_filters(world: World, edit: impl FnOnce(&mut Vec<Value>)) -> Deployment {
    Deployment::start_with(world, Frontend::Envoy, |config| Envoy::with_filters(&config, edit))
        .await
}

fn remove_ext_proc(filters: &mut Vec<Value>) {
    filters.retain(|filter| !filter.to_string().contains("ExternalProcessor"));
}

/// Replaces the filters of the shipped file with those that `toolgate init` 0.1.0 wrote.
fn use_released_filters(filters: &mut Vec<Value>) {
    let released = replaced(include_str!("envoy-0.1.0.yaml"), "timeout: 2s", "timeout: 30s");
    Envoy::with_filters(&released, |released| std::mem::swap(filters, released));
}

async fn list_tools(deployment: &Deployment) -> Seen {
    deployment.upstream.will_send(&[("content-type", JSON)], LIST);
    deployment.send(build_consumer().rpc("tools/list", json!({}))).await
}

async fn assert_list_is_filtered(deployment: &Deployment) {
    let response = list_tools(deployment).await;
    assert_eq!(response.json()["result"]["tools"], json!([{"name": "acme:crm:search"}]));
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn no_list_passes_without_ext_proc() {
    let deployment = start_with_filters(World::new(), remove_ext_proc).await;
    eventually("lists are denied with the cause", async || {
        let response = list_tools(&deployment).await;
        assert!(response.status >= 400 && response.upstream.is_none(), "{response:?}");
        response.reason() == "response_filter_missing"
    })
    .await;
    assert!(deployment.read_log().contains("inspect_responses: false"));
    let stream = deployment.send(build_consumer().request("GET", URL)).await;
    assert_eq!(stream.reason(), "response_filter_missing");
    assert_eq!(deployment.send(build_consumer()).await.reason(), "forwarded");
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn lists_pass_again_once_ext_proc_is_added() {
    let mut shipped = String::new();
    let deployment = Deployment::start_with(World::new(), Frontend::Envoy, |config| {
        shipped.clone_from(&config);
        Envoy::with_filters(&config, remove_ext_proc)
    })
    .await;
    eventually("lists are denied", async || {
        list_tools(&deployment).await.reason() == "response_filter_missing"
    })
    .await;
    let deployment = deployment.replace_envoy(&shipped).await;
    eventually("lists pass", async || list_tools(&deployment).await.status == 200).await;
    assert_list_is_filtered(&deployment).await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn opt_out_passes_lists_and_gives_an_id_to_its_first_user() {
    for pointer in ["", "/servers/0"] {
        let mut world = World::new();
        world.set(pointer, json!({"inspect_responses": false}));
        let deployment = start_with_filters(world, remove_ext_proc).await;
        assert_eq!(list_tools(&deployment).await.body, LIST);
        let in_session = |draft: Draft| draft.header("mcp-session-id", "session-0123456789abcdef");
        assert_eq!(deployment.send(in_session(build_consumer())).await.reason(), "forwarded");
        assert_eq!(deployment.send(in_session(Draft::agent())).await.reason(), "session_foreign");
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn no_request_passes_without_ext_authz() {
    // Another authorization service, which returns a `decision_id` as OPA does.
    let code = r#"function envoy_on_request(handle)
        handle:streamInfo():dynamicMetadata():set("envoy.filters.http.ext_authz", "decision_id", "1")
    end"#;
    let other_service = json!({"name": "lua", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua",
        "default_source_code": {"inline_string": code},
    }});
    for replacement in [None, Some(other_service)] {
        let deployment =
            start_with_filters(World::new(), |filters| drop(filters.splice(..1, replacement)))
                .await;
        let response = deployment.send(build_consumer().without("authorization")).await;
        assert_eq!((response.status, response.reason()), (403, "check_missing"));
        assert!(deployment.read_log().contains("ext_authz did not allow"));
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn released_envoy_file_filters_lists_and_ends_streams() {
    let deployment = start_with_filters(enable_portal(World::new()), use_released_filters).await;
    assert_list_is_filtered(&deployment).await;
    assert_eq!(deployment.send(Draft::agent()).await.reason(), "forwarded");
    let health = build_consumer().request("GET", "https://mcp.test/healthz");
    assert_eq!(deployment.send(health).await.reason(), "forwarded");

    let writer = deployment.upstream.will_stream(EVENTS);
    writer.write(": open\n\n");
    let mut response = deployment.open(build_consumer()).await;
    response.until(": open").await;
    deployment.post_as_admin("revocations", json!({"subject": "bob"})).await;
    assert!(response.end().await.text.contains("caller_revoked"));
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn ext_proc_without_request_headers_redirects_at_most_one_list() {
    let deployment = start_with_filters(World::new(), |filters| {
        use_released_filters(filters);
        let ext_proc = &mut filters[1]["typed_config"]["extension_config"]["typed_config"];
        ext_proc["processing_mode"]["request_header_mode"] = json!("SKIP");
    })
    .await;
    let response = list_tools(&deployment).await;
    assert_eq!((response.status, response.header("location")), (307, Some("/mcp")));
    assert!(response.message().contains("request_header_mode"));
    assert_list_is_filtered(&deployment).await;
    assert_list_is_filtered(&deployment).await;
}
