//! Valkey restarts, or hangs. Two replicas meet the same in tests/fleet.

use serde_json::json;

use crate::site::{Site, until_unready};
use crate::support::World;
use crate::traffic::{PROOF, REPLAY, Traffic};
use crate::valkey::Valkey;
use crate::{rounds, sized};

#[tokio::test]
#[ignore = "needs Envoy and Valkey: run tests/run"]
async fn valkey_restarts_empty_or_from_an_old_snapshot_or_hangs() {
    let (mut valkey, mut world) = (Valkey::start("").await, World::new());
    world.set("", json!({"store": valkey.url()}));
    let site = Site::new(world).await;
    let gate = site.start().await;
    let traffic = Traffic::during(&site, async |traffic| {
        for from_a_snapshot in [false, true].repeat(rounds()) {
            drop(std::fs::remove_file(valkey.dir.path().join("dump.rdb")));
            if from_a_snapshot {
                valkey.order("SAVE");
                traffic.recovers().await;
            }
            valkey.kill();
            traffic.sees(PROOF, "store_unavailable").await;
            if sized(from_a_snapshot, false) {
                until_unready(&gate).await;
            }
            valkey.run().await;
            tokio::join!(traffic.recovers(), traffic.sees(REPLAY, "nonce_required"));
        }
        for _ in 0..rounds() {
            valkey.signal("STOP");
            traffic.sees(PROOF, "store_unavailable").await;
            valkey.signal("CONT");
            traffic.recovers().await;
        }
    })
    .await;
    traffic.reckon(gate).await;
}
