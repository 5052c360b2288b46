//! A remote OPA is slow, or gone.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::join_all;
use serde_json::json;
use tokio::sync::watch;

use crate::mock::Mock;
use crate::rounds;
use crate::site::Site;
use crate::support::peers::{Opa, opa};
use crate::support::{Gateway, World};
use crate::traffic::{BEARER, FORWARDED, LIST, Traffic, person};
use crate::valkey::own_address;

#[tokio::test]
#[ignore = "needs Envoy and OPA: run tests/run"]
async fn a_slow_opa() {
    let mut world = World::new();
    let opa = Opa::start(opa(), world.dir.path(), &["policy.rego"]).await;
    let url = format!("http://{}", opa.address);
    world.set("", json!({"policy": {"opa": url, "cache": false}}));
    let site = Site::new(world).await;
    let gate = site.start().await;
    let traffic = Traffic::during(&site, async |traffic| {
        for _ in 0..rounds() {
            opa.process.signal("STOP");
            // What needs no policy goes on.
            tokio::join!(traffic.sees(BEARER, "policy_unavailable"), traffic.sees(LIST, FORWARDED));
            assert_eq!(gate.get("/healthz").await.0, 200);
            opa.process.signal("CONT");
            traffic.recovers().await;
        }
    })
    .await;
    traffic.reckon(gate).await;
}

/// Each question takes a connection, and the process has only so many descriptors.
#[tokio::test]
async fn a_slow_opa_is_asked_only_so_much_at_once() {
    const AT_ONCE: usize = 256;
    let (address, asked) = (own_address(), Arc::new(watch::Sender::new(0)));
    let (waiting, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let peak = Arc::clone(&most);
    let _opa = Mock::start(address, move |body| {
        let (asked, waiting, most) = (Arc::clone(&asked), Arc::clone(&waiting), Arc::clone(&most));
        async move {
            // Only the request for the list of policies has no body.
            if body.is_empty() {
                return (403, String::new());
            }
            most.fetch_max(waiting.fetch_add(1, Relaxed) + 1, Relaxed);
            asked.send_modify(|asked| *asked += 1);
            drop(asked.subscribe().wait_for(|&asked| asked >= AT_ONCE).await);
            // Time for any further questions to come.
            tokio::time::sleep(std::time::Duration::from_millis(300)).await;
            waiting.fetch_sub(1, Relaxed);
            (200, r#"{"result": {"allow": true}}"#.into())
        }
    })
    .await;
    let url = format!("http://{address}");
    let policy = json!({"opa": url, "opa_reads": [], "cache": false, "timeout": "30s"});
    let mut world = World::new();
    world.set("", json!({"policy": policy}));
    let gateway = Gateway::new(world);
    let wire = gateway.sign(person());
    let answers = join_all((0..AT_ONCE + 40).map(|_| gateway.send_wire(&wire))).await;
    assert!(answers.iter().all(|seen| seen.reason() == FORWARDED));
    assert_eq!(peak.load(Relaxed), AT_ONCE);
}
