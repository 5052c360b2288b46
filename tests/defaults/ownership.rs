//! A session or a task keeps its owner across restarts, and an id without an owner is nobody's.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::json;
use toolgate::base::clock::Clock;

use crate::deployment::{Deployment, Frontend};
use crate::support::node::{McpClient, node, serve};
use crate::support::peers::free_address;
use crate::support::process::{BINARY, Sidecar, run};
use crate::support::{Draft, URL, World, eventually};
use crate::upstream::{EVENTS, JSON};
use crate::valkey::Valkey;

const SESSION: &str = "session-0123456789abcdef";
const TASK: &str = "task-0123456789abcdef";

fn create_owner() -> Draft {
    Draft::person("stoa.consumer")
}

fn create_other_tenant() -> Draft {
    Draft::person("stoa.admin").claims(json!({"sub": "eve", "tenant": "beta"}))
}

fn ping_session(caller: Draft) -> Draft {
    caller.rpc("ping", json!({})).header("mcp-session-id", SESSION)
}

fn get_task(caller: Draft) -> Draft {
    caller.rpc("tasks/get", json!({"taskId": TASK}))
}

async fn open_session(deployment: &Deployment) {
    let headers = [("content-type", JSON), ("mcp-session-id", SESSION)];
    deployment.upstream.will_send(&headers, r#"{"jsonrpc":"2.0","id":7,"result":{}}"#);
    let response = deployment.send(create_owner().rpc("initialize", json!({}))).await;
    assert_eq!(response.header("mcp-session-id"), Some(SESSION), "{response:?}");
}

async fn open_session_and_task(deployment: &Deployment) {
    open_session(deployment).await;
    let result = json!({"jsonrpc": "2.0", "id": 7, "result": {"task": {"taskId": TASK}}});
    deployment.upstream.will_send(&[("content-type", JSON)], result.to_string());
    let call = create_owner().rpc("tools/call", json!({"name": "acme:crm:search", "task": {}}));
    assert_eq!(deployment.send(call).await.json(), result);
}

/// Retries while Envoy or the store reconnects after a restart.
async fn wait_until_serving(deployment: &Deployment) {
    let is_serving = async || deployment.send(create_owner()).await.status == 200;
    eventually("a call is forwarded", is_serving).await;
}

async fn assert_owner_alone_is_forwarded(deployment: &Deployment) {
    for (draft, expected) in [
        (ping_session(create_other_tenant()), "session_foreign"),
        (get_task(create_other_tenant()), "task_foreign"),
        (ping_session(create_owner()), "forwarded"),
        (get_task(create_owner()), "forwarded"),
    ] {
        assert_eq!(deployment.send(draft).await.reason(), expected);
    }
}

async fn assert_session_is_unknown(deployment: &Deployment) {
    for caller in [create_other_tenant(), create_owner()] {
        let response = deployment.send(ping_session(caller)).await;
        assert_eq!((response.status, response.reason()), (404, "session_unknown"));
    }
}

async fn assert_session_and_task_are_unknown(deployment: &Deployment) {
    assert_session_is_unknown(deployment).await;
    for caller in [create_other_tenant(), create_owner()] {
        assert_eq!(deployment.send(get_task(caller)).await.reason(), "task_unknown");
    }
}

fn create_world_with_store(valkey: &Valkey) -> World {
    let mut world = World::new();
    world.set("", json!({"store": {"url": valkey.url(), "timeout": "10s"}}));
    world
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn ownership_survives_a_kill_and_a_clean_restart() {
    for frontend in Frontend::ALL {
        let mut deployment = Deployment::start(World::new(), frontend).await;
        open_session_and_task(&deployment).await;
        for signal in ["KILL", "TERM"] {
            deployment.restart(signal).await;
            wait_until_serving(&deployment).await;
            assert_owner_alone_is_forwarded(&deployment).await;
        }
        let metadata = deployment.world.path("state/owners.jsonl").metadata().unwrap();
        assert_eq!(metadata.permissions().mode() & 0o077, 0);
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn ids_are_nobodys_after_the_state_directory_is_lost() {
    for frontend in Frontend::ALL {
        let mut deployment = Deployment::start(World::new(), frontend).await;
        open_session_and_task(&deployment).await;
        std::fs::remove_dir_all(deployment.world.path("state")).unwrap();
        deployment.restart("KILL").await;
        wait_until_serving(&deployment).await;
        assert_session_and_task_are_unknown(&deployment).await;
    }
}

#[tokio::test]
#[ignore = "needs Envoy and Valkey: run tests/run"]
async fn ids_are_nobodys_after_valkey_loses_its_data() {
    for frontend in Frontend::ALL {
        let mut valkey = Valkey::start("").await;
        let mut deployment = Deployment::start(create_world_with_store(&valkey), frontend).await;
        wait_until_serving(&deployment).await;
        open_session_and_task(&deployment).await;
        deployment.restart("KILL").await;
        wait_until_serving(&deployment).await;
        assert_owner_alone_is_forwarded(&deployment).await;

        valkey.restart().await;
        let series = r#"toolgate_store_resets_total{ledger="owners"}"#;
        eventually("the loss is found", async || deployment.sidecar.metric(series).await > 0.0)
            .await;
        wait_until_serving(&deployment).await;
        assert_session_and_task_are_unknown(&deployment).await;
    }
}

#[tokio::test]
#[ignore = "needs Envoy and Valkey: run tests/run"]
async fn only_the_end_of_a_session_frees_its_id() {
    for frontend in Frontend::ALL {
        let valkey = Valkey::start("").await;
        for world in [World::new(), create_world_with_store(&valkey)] {
            let deployment = Deployment::start(world, frontend).await;
            wait_until_serving(&deployment).await;
            for (http_method, status, is_freed) in [
                ("DELETE", 405, false),
                ("DELETE", 500, false),
                ("GET", 404, false),
                ("POST", 400, false),
                ("DELETE", 200, true),
                ("DELETE", 204, true),
                ("DELETE", 404, true),
                ("POST", 404, true),
            ] {
                open_session(&deployment).await;
                // Servers repeat the id in every response.
                deployment.upstream.will_send(&[("mcp-session-id", SESSION)], "");
                deployment.upstream.set_status(status);
                let request = match http_method {
                    "POST" => ping_session(create_owner()),
                    _ => ping_session(create_owner()).request(http_method, URL),
                };
                assert_eq!(deployment.send(request).await.status, status);
                if is_freed {
                    assert_session_is_unknown(&deployment).await;
                } else {
                    let response = deployment.send(ping_session(create_owner())).await;
                    assert_eq!(response.reason(), "forwarded", "{http_method} {status}");
                }
            }
        }
    }
}

#[tokio::test]
async fn a_deleted_session_stays_free_after_a_kill() {
    let mut deployment = Deployment::start(World::new(), Frontend::Proxy).await;
    open_session_and_task(&deployment).await;
    // An event id makes the gate store which calls a resumed stream belongs to.
    let event = "id: 1\ndata: {\"jsonrpc\":\"2.0\",\"id\":7,\"result\":{\"content\":[]}}\n\n";
    deployment.upstream.will_send(&[("content-type", EVENTS)], event);
    assert_eq!(deployment.send(create_owner().header("mcp-session-id", SESSION)).await.body, event);
    let delete = ping_session(create_owner()).request("DELETE", URL);
    assert_eq!(deployment.send(delete).await.reason(), "forwarded");
    deployment.restart("KILL").await;
    assert_session_is_unknown(&deployment).await;
    let count_ids = async || deployment.sidecar.metric("toolgate_owned_ids").await;
    eventually("the task alone is stored", async || count_ids().await == 1.0).await;
}

#[tokio::test]
async fn damaged_lines_are_skipped_and_a_newer_format_stops_the_start() {
    let mut deployment = Deployment::start(World::new(), Frontend::Proxy).await;
    open_session_and_task(&deployment).await;
    deployment.sidecar.process.signal("KILL");
    deployment.sidecar.process.exit().await;
    let records = deployment.world.read("state/owners.jsonl");

    deployment.world.write("state/owners.jsonl", format!("{records}{{\"v\":2}}\n"));
    let output = run(Command::new(BINARY).arg("serve").current_dir(deployment.world.dir.path()));
    assert!(output.code != 0 && output.err.contains("format 2 needs a newer"), "{}", output.err);

    deployment.world.write("state/owners.jsonl", format!("\0\0\0\n{records}{{\"v\":1,\"id\0\0"));
    deployment.sidecar = Sidecar::start(&deployment.world, &[]).await;
    assert_owner_alone_is_forwarded(&deployment).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the MCP SDK: run tests/run"]
async fn the_sdk_keeps_its_session_across_a_restart_and_gets_404_after_a_loss() {
    let mut world = World::new();
    let (_server, upstream) = serve(&mut node("everything.ts"), world.dir.path(), "upstream").await;
    let address = free_address();
    let url = format!("http://{address}/mcp");
    world.set("/listen", json!({"proxy": address}));
    world.set("/servers/0", json!({"url": url, "upstream": format!("http://{upstream}/mcp")}));
    let mut sidecar = Sidecar::start(&world, &[]).await;
    let token = create_owner().to(&url).token(&world, Clock::system().now());
    let options = json!({"url": url, "token": token});
    let mut client = McpClient::connect(options.clone()).await;

    for is_state_lost in [false, true] {
        drop(sidecar);
        if is_state_lost {
            std::fs::remove_dir_all(world.path("state")).unwrap();
        }
        sidecar = Sidecar::start(&world, &[]).await;
        let reply = client.request("ping", json!({})).await;
        let expected_status = if is_state_lost { json!(404) } else { json!(null) };
        assert_eq!(reply["error"]["status"], expected_status, "{reply:#}");
        assert_eq!(reply["result"].is_object(), !is_state_lost, "{reply:#}");
    }
    let mut reconnected = McpClient::connect(options).await;
    assert_ne!(reconnected.connected["result"]["session"], client.connected["result"]["session"]);
    assert!(reconnected.request("ping", json!({})).await["result"].is_object());
}
