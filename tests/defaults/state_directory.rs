//! One process serves from a `state_dir`, and a clean restart keeps its spent proofs and consent.

use std::fs;
use std::process::Command;

use serde_json::json;
use toolgate::base::clock::Clock;

use crate::deployment::{Deployment, Frontend, enable_portal};
use crate::support::process::{BINARY, Process, Sidecar, toolgate};
use crate::support::{Draft, Wire, World, eventually};

const EMPTY_WARNING: &str = "`state_dir` is empty";

/// Sends proofs without a nonce until one is forwarded, and returns that request.
async fn wait_until_proofs_need_no_nonce(deployment: &Deployment) -> Wire {
    let mut wire = None;
    eventually("a proof needs no nonce", async || {
        let wire = wire.insert(sign_proof(deployment, 0));
        deployment.send_wire(wire).await.status == 200
    })
    .await;
    wire.unwrap()
}

fn sign_proof(deployment: &Deployment, age_seconds: i64) -> Wire {
    Draft::agent().proof_age(age_seconds).wire(&deployment.world, Clock::system().now(), None)
}

async fn stop_cleanly(deployment: &mut Deployment) {
    deployment.sidecar.process.signal("TERM");
    assert!(deployment.sidecar.process.exit().await.success());
}

#[tokio::test]
async fn a_second_process_refuses_to_start_and_other_commands_work() {
    // The audit file has a lock of its own.
    let mut deployment = Deployment::start(World::with("audit: null"), Frontend::Proxy).await;
    let directory = deployment.world.dir.path().to_owned();
    let mut second = Process::spawn(Command::new(BINARY).arg("serve"), &directory, "second");
    assert!(!second.exit().await.success());
    let error = deployment.world.read("second.err");
    assert!(error.contains("`state_dir`") && error.contains("in use by another"), "{error}");

    toolgate(&directory, "validate", &[]).succeeded();
    assert_eq!(deployment.send(Draft::agent()).await.reason(), "forwarded");
    deployment.restart("KILL").await;
    assert_eq!(deployment.send(Draft::agent()).await.reason(), "forwarded");
}

#[tokio::test]
async fn an_empty_state_directory_is_logged() {
    let mut deployment = Deployment::start(World::new(), Frontend::Proxy).await;
    assert!(deployment.read_log().contains(EMPTY_WARNING));
    deployment.restart("KILL").await;
    assert!(!deployment.read_log().contains(EMPTY_WARNING));

    stop_cleanly(&mut deployment).await;
    fs::remove_dir_all(deployment.world.path("state")).unwrap();
    fs::create_dir_all(deployment.world.path("state/lost+found")).unwrap();
    deployment.sidecar = Sidecar::start(&deployment.world, &[]).await;
    assert!(deployment.read_log().contains(EMPTY_WARNING));
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_clean_restart_needs_no_nonce_and_reopens_no_proof() {
    for frontend in Frontend::ALL {
        let mut deployment = Deployment::start(World::new(), frontend).await;
        let mut spent = vec![wait_until_proofs_need_no_nonce(&deployment).await];
        let challenge = deployment.send_wire(&sign_proof(&deployment, 1000)).await;
        let nonce = challenge.header("dpop-nonce");
        for _ in 0..2 {
            let with_nonce = Draft::agent().wire(&deployment.world, Clock::system().now(), nonce);
            let unspent = sign_proof(&deployment, 0);
            for wire in [sign_proof(&deployment, -4), with_nonce] {
                assert_eq!(deployment.send_wire(&wire).await.reason(), "forwarded");
                spent.push(wire);
            }
            deployment.restart("TERM").await;
            let bearer_call = async || deployment.send(Draft::person("stoa.consumer")).await;
            eventually("Envoy reconnects", async || bearer_call().await.status == 200).await;
            for wire in &spent {
                assert_eq!(deployment.send_wire(wire).await.reason(), "proof_replayed");
            }
            for wire in [sign_proof(&deployment, 0), unspent] {
                assert_eq!(deployment.send_wire(&wire).await.reason(), "forwarded");
                spent.push(wire);
            }
        }
    }
}

#[tokio::test]
async fn saved_proofs_are_used_once_even_if_they_are_restored_from_a_backup() {
    let mut deployment = Deployment::start(World::new(), Frontend::Proxy).await;
    wait_until_proofs_need_no_nonce(&deployment).await;
    for restores_backup in [false, true] {
        stop_cleanly(&mut deployment).await;
        let backup = ["state/proofs.json", "state/proofs.newest"]
            .map(|name| (name, deployment.world.read(name)));
        deployment.sidecar = Sidecar::start(&deployment.world, &[]).await;
        let spent = wait_until_proofs_need_no_nonce(&deployment).await;
        deployment.sidecar.process.signal("KILL");
        deployment.sidecar.process.exit().await;
        if restores_backup {
            backup.iter().for_each(|(name, content)| deployment.world.write(name, content));
        }
        deployment.sidecar = Sidecar::start(&deployment.world, &[]).await;
        assert_eq!(deployment.send_wire(&spent).await.reason(), "nonce_required");
    }
}

#[tokio::test]
async fn a_clean_restart_keeps_consent_and_no_restart_restores_a_spent_grant() {
    let mut world = enable_portal(World::new());
    world.set("/agents/0", json!({"approvers": ["root"]}));
    let mut deployment = Deployment::start(world, Frontend::Proxy).await;
    let delete = |id: &str| Draft::agent().tool("acme:crm:delete", json!({"id": id}));
    let mut approval_ids = Vec::new();
    for id in ["waiting", "granted", "denied"] {
        let response = deployment.send(delete(id)).await;
        approval_ids.push(response.header("x-toolgate-approval").unwrap().to_owned());
    }
    for (approval_id, action) in approval_ids[1..].iter().zip(["grant", "deny"]) {
        let path = format!("approvals/{approval_id}/{action}");
        assert_eq!(deployment.post_as_admin(&path, json!({"scope": "once"})).await.status, 200);
    }

    deployment.restart("TERM").await;
    let waiting = deployment.send(delete("waiting")).await;
    assert_eq!(waiting.header("x-toolgate-approval"), Some(approval_ids[0].as_str()));
    assert_eq!(deployment.send(delete("denied")).await.reason(), "approval_denied");
    assert_eq!(deployment.send(delete("granted")).await.reason(), "forwarded");
    deployment.restart("KILL").await;
    assert_eq!(deployment.send(delete("granted")).await.reason(), "approval_required");
}

#[test]
fn a_plaintext_store_off_loopback_needs_an_opt_out() {
    let mut world = World::new();
    world.set("", json!({"store": "redis://valkey.invalid"}));
    let output = toolgate(world.dir.path(), "validate", &[]);
    let message = format!("{}{}", output.out, output.err);
    assert!(output.code != 0 && message.contains("allow_plaintext: true"), "{message}");

    world.set("", json!({"store": {"url": "redis://valkey.invalid", "allow_plaintext": true}}));
    toolgate(world.dir.path(), "validate", &[]).succeeded();
}
