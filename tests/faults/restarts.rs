//! The process goes, and another takes its place.

use crate::rounds;
use crate::site::{Site, drain};
use crate::support::World;
use crate::traffic::{BEARER, FORWARDED, GONE, PLAIN_PROOF, REPLAY, Traffic};

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn kill_9() {
    let site = Site::new(World::new()).await;
    let mut gate = site.start().await;
    let traffic = Traffic::during(&site, async |traffic| {
        for _ in 0..rounds() {
            // So that proofs with a nonce and without one are among those that are replayed.
            traffic.sees(PLAIN_PROOF, FORWARDED).await;
            for _ in 0..2 {
                gate.process.0.kill().unwrap();
                traffic.sees(BEARER, GONE).await;
                gate = site.start().await;
                tokio::join!(traffic.recovers(), traffic.sees(REPLAY, "nonce_required"));
            }
        }
    })
    .await;
    traffic.reckon(gate).await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_drain_answers_every_call_that_was_made() {
    let site = Site::new(World::new()).await;
    let mut gate = Some(site.start().await);
    let traffic = Traffic::during(&site, async |traffic| {
        for _ in 0..2 * rounds() {
            drain(gate.take().unwrap()).await;
            gate = Some(site.start().await);
            traffic.recovers().await;
        }
    })
    .await;
    traffic.reckon(gate.unwrap()).await;
    assert_eq!(traffic.count(|_, answer| answer == FORWARDED), site.upstream.count());
}
