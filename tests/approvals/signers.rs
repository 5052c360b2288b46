//! Attestations from the command line and from Python, against the real binary.

use std::process::Command;

use serde_json::json;
use toolgate::base::crypto::Digest;
use toolgate::base::json::Json;

use crate::attestations::{ATTESTER, trusting};
use crate::support::checks::Checks;
use crate::support::process::{Sidecar, run, toolgate};
use crate::support::{Draft, URL, World, peers};

const ARGUMENTS: &str = r#"{ "z": [1.0, 1e21, -0.0], "😀": "é\n", "דּ": {"b": null, "a": true} }"#;

/// What the gate says to the call with the attestation, the first time and the second.
async fn verdicts(world: &World, attestation: &str) -> [String; 2] {
    let sidecar = Sidecar::start(world, &[]).await;
    let checks = Checks::connect(world, &sidecar).await;
    let params = format!(r#"{{"name":"acme:crm:delete","arguments":{ARGUMENTS}}}"#);
    let body = format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#);
    let call = Draft::agent().body(body).header("toolgate-attestation", attestation.trim());
    let send = async || checks.send(world, call.clone()).await.reason().to_owned();
    [send().await, send().await]
}

#[tokio::test]
async fn the_command_makes_a_key_set_and_signs_for_it() {
    let (world, _) = trusting(World::new(), &["acme:*:*"]);
    let attest = |words: &str, more: &[&str]| {
        toolgate(world.dir.path(), &format!("attest --key change.key {words}"), more)
    };
    let call = format!("--attester {ATTESTER} --server {URL} --tool acme:crm:delete --client bot");
    assert!(attest(&call, &[]).err.contains("cannot read `change.key`"));
    world.write("change.json", attest("--jwks", &[]).succeeded());
    assert!(attest(&format!("{call} --ttl 6m"), &[]).err.contains("from 1s to 5m"));
    assert!(attest(&call, &["--arguments", r#"{"a":1,"a":2}"#]).err.contains("appears twice"));
    assert_eq!(attest("", &[]).code, 2);

    let signed = attest(&format!("{call} --subject svc"), &["--arguments", ARGUMENTS]).succeeded();
    assert_eq!(verdicts(&world, &signed).await, ["forwarded", "attestation_spent"]);
}

#[tokio::test]
#[ignore = "needs Python's joserfc and rfc8785: run tests/run"]
async fn python_signs_one_that_works_once() {
    let (world, signer) = trusting(World::new(), &["acme:*:*"]);
    world.write("change.key", signer.pem());
    let claims = json!({
        "iss": ATTESTER, "aud": URL, "sub": "svc", "client_id": "bot", "tenant": "acme",
        "tool": "acme:crm:delete",
    });
    let mut python = Command::new(peers::program("venv/bin/python"));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/attest.py"));
    python.arg(world.path("change.key")).args([&claims.to_string(), ARGUMENTS]);
    let signed = run(&mut python).succeeded();
    assert_eq!(verdicts(&world, &signed).await, ["forwarded", "attestation_spent"]);
}

#[test]
fn the_manuals_vectors_hold() {
    let (_, table) = include_str!("../../docs/approvals.md").split_once("| Arguments |").unwrap();
    let rows: Vec<_> = table.lines().skip(2).take_while(|line| line.starts_with('|')).collect();
    assert!(rows.len() >= 5);
    for row in rows {
        let cells: Vec<_> = row.split('`').skip(1).step_by(2).collect();
        let canonical = Json::parse(cells[0].as_bytes()).unwrap().canonical();
        assert_eq!([&canonical, &Digest::of(canonical.as_bytes()).to_string()], cells[1..]);
    }
}
