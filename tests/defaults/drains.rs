//! Calls in flight finish during a drain.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use crate::deployment::{Deployment, Frontend};
use crate::support::{Draft, URL, World, eventually};
use crate::upstream::{EVENTS, JSON};

const RESULT: &str = r#"{"jsonrpc":"2.0","id":7,"result":{"content":["done"]}}"#;
const ACCEPT: &str = "application/json, text/event-stream";

/// Opens a session, and returns a call in it.
async fn open_session(deployment: &Deployment) -> Draft {
    deployment.upstream.will_send(&[("content-type", JSON), ("mcp-session-id", "s-1")], RESULT);
    assert_eq!(
        deployment.send(Draft::person("stoa.consumer").rpc("initialize", json!({}))).await.status,
        200
    );
    create_call().header("mcp-session-id", "s-1")
}

fn create_call() -> Draft {
    Draft::person("stoa.consumer").header("accept", ACCEPT)
}

async fn start_drain(deployment: &Deployment) {
    eventually("the upstream has the call", async || deployment.upstream.was_asked()).await;
    deployment.sidecar.process.signal("TERM");
    eventually("it drains", async || deployment.read_log().contains("draining")).await;
}

async fn assert_long_call_finishes(frontend: Frontend, content_type: &str) {
    let mut deployment = Deployment::start(World::new(), frontend).await;
    let call = open_session(&deployment).await;
    let writer = deployment.upstream.will_stream(content_type);
    let respond = async {
        start_drain(&deployment).await;
        sleep(Duration::from_secs(11)).await;
        let event = format!("data: {RESULT}\n\n");
        writer.write(if content_type == EVENTS { &event } else { RESULT });
        drop(writer);
    };
    let (response, ()) = tokio::join!(deployment.send(call), respond);
    assert!(response.status == 200 && response.body.contains("done"), "{frontend:?} {response:?}");
    assert!(deployment.sidecar.process.exit().await.success());
}

#[tokio::test]
async fn a_long_call_in_a_session_finishes() {
    tokio::join!(
        assert_long_call_finishes(Frontend::Envoy, JSON),
        assert_long_call_finishes(Frontend::Envoy, EVENTS),
        assert_long_call_finishes(Frontend::Proxy, JSON),
        assert_long_call_finishes(Frontend::Proxy, EVENTS),
    );
}

#[tokio::test]
async fn a_stream_that_starts_during_the_drain_finishes_and_new_calls_are_not_made() {
    for frontend in Frontend::ALL {
        let mut deployment = Deployment::start(World::new(), frontend).await;
        let writer = deployment.upstream.will_stream(EVENTS);
        writer.write(&format!("data: {RESULT}\n\n"));
        drop(writer);
        let release_headers = deployment.upstream.delay_headers();
        let respond = async {
            start_drain(&deployment).await;
            sleep(Duration::from_secs(1)).await;
            if frontend == Frontend::Envoy {
                assert_eq!(deployment.send(create_call()).await.status, 503);
            }
            drop(release_headers);
        };
        let (response, ()) = tokio::join!(deployment.send(create_call()), respond);
        assert!(response.body.contains("done"), "{frontend:?} {response:?}");
        assert_eq!(deployment.upstream.request_count(), 1);
        assert!(deployment.sidecar.process.exit().await.success());
    }
}

#[tokio::test]
async fn a_get_stream_does_not_delay_the_drain() {
    for frontend in Frontend::ALL {
        let mut world = World::new();
        world.set("/listen", json!({"drain_timeout": "1h"}));
        let mut deployment = Deployment::start(world, frontend).await;
        let call = open_session(&deployment).await;
        let writer = deployment.upstream.will_stream(EVENTS);
        writer.write(": open\n\n");
        let mut stream = deployment.open(call.request("GET", URL)).await;
        stream.until(": open").await;
        start_drain(&deployment).await;
        assert!(!stream.end().await.is_cut);
        assert!(deployment.sidecar.process.exit().await.success());
    }
}

#[tokio::test]
async fn a_call_that_outlasts_drain_timeout_is_ended_and_audited() {
    for frontend in Frontend::ALL {
        let mut world = World::new();
        world.set("/listen", json!({"drain_timeout": "1s"}));
        let mut deployment = Deployment::start(world, frontend).await;
        let call = open_session(&deployment).await;
        let writer = deployment.upstream.will_stream(EVENTS);
        writer.write(": open\n\n");
        let mut stream = deployment.open(call).await;
        stream.until(": open").await;
        start_drain(&deployment).await;
        stream.end().await;
        assert!(deployment.sidecar.process.exit().await.success());
        assert!(deployment.world.audit().iter().any(|line| line["failure"].is_string()));
    }
}
