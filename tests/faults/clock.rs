//! The clock of the toolgate process steps. The clients keep the true time.

use serde_json::json;

use crate::site::Site;
use crate::support::World;
use crate::support::peers::program;
use crate::support::process::Sidecar;
use crate::traffic::{BEARER, FORWARDED, PLAIN_PROOF, REPLAY, Traffic};
use crate::valkey::Valkey;
use crate::{rounds, sized};

fn set_clock(site: &Site, seconds_ahead: i64) {
    site.replace("clock", format!("{seconds_ahead:+}\n"));
}

async fn start(site: &Site, seconds_ahead: i64) -> Sidecar {
    set_clock(site, seconds_ahead);
    let mut command = site.command();
    command.env("LD_PRELOAD", program("faketime/libfaketimeMT.so.1"));
    command.env("FAKETIME_TIMESTAMP_FILE", site.world.path("clock"));
    command.envs([("FAKETIME_NO_CACHE", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")]);
    site.start_with(&mut command).await
}

/// Each step forwards makes the ledger forget, and each step back makes old proofs look fresh.
async fn step_both_ways(traffic: &Traffic<'_>) {
    for (seconds, bearer) in [
        (120, FORWARDED),
        (-120, FORWARDED),
        (3600, "token_expired"),
        (-3600, "token_not_yet_valid"),
    ] {
        set_clock(traffic.site, seconds);
        traffic.sees(BEARER, bearer).await;
        if bearer == FORWARDED {
            tokio::join!(traffic.recovers(), traffic.sees(PLAIN_PROOF, "nonce_required"));
        }
        set_clock(traffic.site, 0);
        traffic.recovers().await;
    }
}

#[tokio::test]
#[ignore = "needs Envoy and libfaketime: run tests/run"]
async fn the_clock_steps_both_ways() {
    let site = Site::new(World::new()).await;
    let gate = start(&site, 0).await;
    let traffic = Traffic::during(&site, async |traffic| {
        traffic.sees(PLAIN_PROOF, FORWARDED).await;
        for _ in 0..rounds() {
            step_both_ways(traffic).await;
            // The hour that the clock was ahead does not have to pass first.
            traffic.sees(PLAIN_PROOF, FORWARDED).await;
        }
    })
    .await;
    traffic.reckon(gate).await;
}

#[tokio::test]
#[ignore = "needs Envoy, Valkey and libfaketime: run tests/run"]
async fn the_clock_steps_both_ways_on_a_shared_store() {
    let (valkey, mut world) = (Valkey::start("").await, World::new());
    world.set("", json!({"store": valkey.url()}));
    let site = Site::new(world).await;
    let gate = start(&site, 0).await;
    let traffic = Traffic::during(&site, async |traffic| {
        if sized(true, false) {
            traffic.sees(PLAIN_PROOF, FORWARDED).await;
        }
        for _ in 0..rounds() {
            step_both_ways(traffic).await;
        }
    })
    .await;
    traffic.reckon(gate).await;
}

/// As a machine does that boots with a slow clock, and then learns the time.
#[tokio::test]
#[ignore = "needs Envoy and libfaketime: run tests/run"]
async fn a_restart_with_the_clock_behind() {
    let site = Site::new(World::new()).await;
    let mut gate = start(&site, 0).await;
    let traffic = Traffic::during(&site, async |traffic| {
        for _ in 0..rounds() {
            traffic.sees(PLAIN_PROOF, FORWARDED).await;
            traffic.recovers().await;
            gate.process.0.kill().unwrap();
            gate.process.exit().await;
            gate = start(&site, -120).await;
            traffic.recovers().await;
            set_clock(&site, 0);
            traffic.sees(REPLAY, "nonce_required").await;
        }
    })
    .await;
    traffic.reckon(gate).await;
}
