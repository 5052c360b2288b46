//! `policy.opa`, against a real OPA.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use crate::support::peers::{Opa, free_address};
use crate::support::servers::exchange;
use crate::support::{Gateway, Wire, World, eventually};
use crate::{judged, refund, start_opa, use_opa, world};

/// Passes connections from `address` on to OPA, and counts them.
async fn relay(address: SocketAddr, opa: &Opa) -> Arc<AtomicUsize> {
    let (listener, target) = (TcpListener::bind(address).await.unwrap(), opa.address);
    let count = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&count);
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            counted.fetch_add(1, Ordering::Relaxed);
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut near, &mut TcpStream::connect(target).await?)
                    .await
            });
        }
    });
    count
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn its_verdicts_and_errors_are_the_gates() {
    let mut world = world(
        "deny contains \"no\" if lower(input.arguments.x) == \"b\"\nrequire_approval := input.arguments.ask",
    );
    let opa = start_opa(&world, &["policy.rego"]).await;
    use_opa(&mut world, opa.address);
    let snapshot = world.snapshot();
    for (arguments, expected) in [
        (r#"{"x": "a"}"#, "allow"),
        (r#"{"x": "b"}"#, "denied (no)"),
        (r#"{"x": 5}"#, "policy_failed"),
        (r#"{"x": "a", "ask": true}"#, "approval_unavailable"),
        (r#"{"x": "a", "ask": "true"}"#, "policy_failed"),
    ] {
        assert_eq!(judged(&snapshot, arguments).await, expected, "{arguments}");
    }
    let elsewhere = world.set("/policy", json!({"package": "other"})).snapshot();
    assert_eq!(judged(&elsewhere, r#"{"x": "a"}"#).await, "policy_unavailable");
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn calls_are_refused_until_it_is_up_and_then_share_connections() {
    let (mut world, address) = (World::new(), free_address());
    let opa = start_opa(&world, &["policy.rego"]).await;
    use_opa(&mut world, address);
    let gateway = Gateway::new(world);
    let call = async |amount| gateway.reason(refund(json!({"amount": amount}))).await;
    assert_eq!(call(0).await, "policy_unavailable");
    let connections = relay(address, &opa).await;
    eventually("OPA is asked", async || call(0).await == "forwarded").await;
    for amount in 1..40 {
        assert_eq!(call(amount).await, "forwarded");
    }
    assert!(connections.load(Ordering::Relaxed) < 5);

    drop(opa);
    assert_eq!(call(41).await, "policy_unavailable");
    eventually("the last decision expires", async || call(39).await == "policy_unavailable").await;
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn a_stalled_opa_is_a_503_until_it_runs_again() {
    let mut world = World::new();
    let opa = start_opa(&world, &["policy.rego"]).await;
    use_opa(&mut world, opa.address);
    world.set("/policy", json!({"timeout": "300ms"}));
    let gateway = Gateway::new(world);
    let passes =
        async |amount| gateway.reason(refund(json!({"amount": amount}))).await == "forwarded";
    eventually("OPA is asked", async || passes(1).await).await;
    assert_eq!(gateway.gate.snapshot().policy.as_ref().unwrap().cached_decisions(), 1);
    opa.process.signal("STOP");
    let seen = gateway.send(refund(json!({"amount": 2}))).await;
    assert_eq!((seen.status, seen.reason()), (503, "policy_unavailable"));
    opa.process.signal("CONT");
    eventually("OPA is asked again", async || passes(2).await).await;
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn an_opa_that_lists_no_policies_needs_opa_reads_and_its_token() {
    let mut world = World::new();
    world.write(
        "authz.rego",
        "package system.authz\ndefault allow := false\nallow if { input.identity == \"sesame\"; input.path[1] == \"data\" }",
    );
    let flags = ["--authentication=token", "--authorization=basic", "authz.rego", "policy.rego"];
    let opa = start_opa(&world, &flags).await;
    use_opa(&mut world, opa.address);
    for (token, reads, arguments, expected) in [
        ("sesame", json!(["amount"]), r#"{"amount": 1}"#, "allow"),
        ("sesame", json!(["amount"]), r#"{"Amount": 1}"#, "argument_ambiguous"),
        ("barley", json!(["amount"]), r#"{"amount": 1}"#, "policy_unavailable"),
        ("sesame", json!(null), r#"{"amount": 1}"#, "policy_unavailable"),
    ] {
        world.set("/policy", json!({"opa_token": token, "opa_reads": reads}));
        assert_eq!(judged(&world.snapshot(), arguments).await, expected, "{token} {reads}");
    }
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn spelling_is_guarded_from_the_moment_that_it_gets_its_first_policy() {
    let mut world = World::new();
    let opa = start_opa(&world, &[]).await;
    use_opa(&mut world, opa.address);
    let snapshot = world.snapshot();
    let variant = async || judged(&snapshot, r#"{"Amount": 900}"#).await;
    assert_eq!(variant().await, "policy_unavailable");
    let upload = Wire {
        method: "PUT".into(),
        host: "localhost".into(),
        target: "/v1/policies/main".into(),
        headers: Vec::new(),
        body: world.read("policy.rego").into(),
    };
    let connection = Box::new(TcpStream::connect(opa.address).await.unwrap());
    assert_eq!(exchange(connection, &upload, false).await.unwrap().status, 200);
    eventually("OPA is asked", async || variant().await != "policy_unavailable").await;
    assert_eq!(variant().await, "argument_ambiguous");
}
