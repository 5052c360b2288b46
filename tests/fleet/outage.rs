//! Valkey dies and comes back, while clients call and a thief repeats their calls.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;

use crate::fleet::Fleet;
use crate::support::{Draft, Seen, Wire, World, eventually};
use crate::valkey::Valkey;

#[derive(Default)]
struct Traffic {
    forwarded: RefCell<Vec<Wire>>,
    /// By replica and reason.
    answers: RefCell<BTreeMap<(usize, String), usize>>,
    stopped: Cell<bool>,
}

impl Traffic {
    /// Each round is a fresh call, and then the latest one that passed, on the other replica.
    async fn run(&self, fleet: &Fleet, index: usize) {
        for _ in (0..MAX_ROUNDS).take_while(|_| !self.stopped.get()) {
            let door = async |wire: &Wire| {
                let seen = fleet.send_wire(index, wire).await;
                self.forwarded.borrow_mut().extend(seen.upstream.is_some().then(|| wire.clone()));
                seen
            };
            let now = toolgate::base::clock::Clock::system().now();
            let seen = Draft::agent().send(&fleet.world, now, door).await;
            *self.answers.borrow_mut().entry((index, seen.reason().into())).or_default() += 1;
            let latest = self.forwarded.borrow().last().cloned();
            if let Some(wire) = latest {
                is_refused(&fleet.send_wire(1 - index, &wire).await);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Waits until each replica has given this answer some more times.
    async fn sees(&self, reason: &str) {
        let count =
            |index| self.answers.borrow().get(&(index, reason.into())).copied().unwrap_or(0);
        let before = [0, 1].map(count);
        eventually(reason, async || (0..2).all(|index| count(index) >= before[index] + 20)).await;
    }
}

fn is_refused(seen: &Seen) {
    let reasons = [(401, "proof_replayed"), (401, "nonce_required"), (503, "store_unavailable")];
    assert!(reasons.contains(&(seen.status, seen.reason())), "{seen:?}");
}

#[tokio::test]
#[ignore = "needs Envoy and Valkey: run tests/run"]
async fn valkey_is_killed_and_restarted_under_load_with_no_wrong_allow() {
    let mut valkey = Valkey::start("").await;
    let (fleet, traffic) = (Fleet::start(World::new(), &valkey).await, Traffic::default());
    let person = || Draft::person("stoa.consumer");
    let faults = async {
        // So that proofs with a nonce and without one are among those that are repeated.
        let plain = async || fleet.send(0, Draft::agent().ignoring_nonces()).await.status == 200;
        eventually("no nonce is needed", plain).await;
        for from_a_snapshot in [false, true] {
            if from_a_snapshot {
                valkey.order("SAVE");
            }
            traffic.sees("forwarded").await;
            valkey.kill();
            traffic.sees("store_unavailable").await;
            if from_a_snapshot {
                fleet.until_readiness_is(503).await;
                assert_eq!(fleet.send(0, person()).await.reason(), "store_unavailable");
            }
            valkey.run().await;
            traffic.sees("forwarded").await;
            let newest =
                traffic.forwarded.borrow().iter().rev().take(300).cloned().collect::<Vec<_>>();
            for (number, wire) in newest.iter().enumerate() {
                is_refused(&fleet.send_wire(number % 2, wire).await);
            }
        }
        traffic.stopped.set(true);
    };
    tokio::join!(faults, join_all((0..4).map(|client| traffic.run(&fleet, client % 2))));

    fleet.ready().await;
    for (index, replica) in fleet.replicas.iter().enumerate() {
        assert_eq!(fleet.send(index, person()).await.reason(), "forwarded");
        assert_eq!(fleet.send(index, Draft::agent()).await.reason(), "forwarded");
        let metric = async |series| replica.sidecar.metric(series).await;
        assert_eq!(metric(r#"toolgate_store_resets_total{ledger="proofs"}"#).await, 2.0);
        assert!(metric(r#"toolgate_store_failures_total{cause="disconnected"}"#).await > 0.0);
    }
    let known = ["forwarded", "store_unavailable", "nonce_required"];
    let answers = traffic.answers.borrow();
    assert!(answers.keys().all(|(_, reason)| known.contains(&reason.as_str())), "{answers:?}");
}

const MAX_ROUNDS: usize = 10_000;
