use std::sync::atomic::{AtomicUsize, Ordering};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use toolgate::dev::signer::merged;

use crate::site::{delete, world};
use crate::support::checks::Checks;
use crate::support::process::Sidecar;
use crate::support::servers::Recorder;
use crate::support::{Wire, World, eventually};

const KEY: &str = "a key of more than 24 bytes, as text";

/// Starts the binary, and makes a call that waits.
async fn ask(address: std::net::SocketAddr, changes: Value) -> (World, Sidecar, String) {
    let (mut world, url) = (world(), format!("http://{address}/hook/private-path"));
    world.set("/portal", json!({"webhook": merged(json!({"url": url, "secret": KEY}), changes)}));
    let sidecar = Sidecar::start(&world, &[]).await;
    let (checks, call) = (Checks::connect(&world, &sidecar).await, delete(json!({"name": "Ada"})));
    let seen = checks.send(&world, call.clone()).await;
    assert_eq!(checks.send(&world, call).await.reason(), "approval_required");
    let id = seen.header("x-toolgate-approval").unwrap().to_owned();
    (world, sidecar, id)
}

async fn until(sidecar: &Sidecar, result: &str) {
    let series = format!(r#"toolgate_webhooks_total{{result="{result}"}}"#);
    eventually(&series, async || sidecar.metric(&series).await == 1.0).await;
}

fn verified(wire: &Wire) -> Value {
    let head = format!("{}.{}.", wire.header("webhook-id"), wire.header("webhook-timestamp"));
    let signature = wire.header("webhook-signature").strip_prefix("v1,").unwrap();
    let (key, signed) =
        (hmac::Key::new(hmac::HMAC_SHA256, KEY.as_bytes()), [head.as_bytes(), &wire.body].concat());
    hmac::verify(&key, &signed, &BASE64_STANDARD.decode(signature).unwrap()).unwrap();
    serde_json::from_slice(&wire.body).unwrap()
}

#[tokio::test]
async fn it_is_signed_holds_no_argument_and_is_tried_again() {
    let count = AtomicUsize::new(0);
    let status = move || if count.fetch_add(1, Ordering::Relaxed) == 0 { 503 } else { 200 };
    let receiver = Recorder::start(move |_| (status(), String::new())).await;
    let (_world, sidecar, id) = ask(receiver.address, json!({})).await;
    until(&sidecar, "delivered").await;
    let requests = receiver.requests.lock().unwrap();
    assert_eq!(requests.len(), 2);
    for wire in requests.iter() {
        let event = verified(wire);
        assert_eq!(wire.header("webhook-id"), id);
        assert_eq!([&event["type"], &event["approvers"][0]], ["approval.requested", "alice"]);
        assert_eq!(event["data"]["url"], format!("https://gate.test/approvals/{id}"));
        assert!(!event.to_string().contains(r#""Ada""#));
        assert_eq!(event["data"].get("arguments_sha256"), None);
    }
}

#[tokio::test]
async fn arguments_go_on_request_and_a_refusal_is_final() {
    let receiver = Recorder::start(|_| (404, String::new())).await;
    let secret = format!("whsec_{}", BASE64_STANDARD.encode(KEY));
    let (world, sidecar, _) =
        ask(receiver.address, json!({"arguments": true, "secret": secret})).await;
    until(&sidecar, "failed").await;
    assert_eq!(receiver.count(), 1);
    assert_eq!(verified(&receiver.requests.lock().unwrap()[0])["data"]["arguments"]["name"], "Ada");
    eventually("it is logged", async || world.read("toolgate.err").contains("status 404")).await;
    assert!(!world.read("toolgate.err").contains("private-path"));
}

#[tokio::test]
async fn a_silent_receiver_holds_up_neither_the_call_nor_the_stop() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (world, mut sidecar, _) = ask(silent.local_addr().unwrap(), json!({})).await;
    sidecar.process.signal("TERM");
    assert!(sidecar.process.exit().await.success());
    assert!(world.read("toolgate.err").contains("webhooks were dropped"));
}
