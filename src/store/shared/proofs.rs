//! The shared ledger of spent DPoP proofs. The proofs of concurrent checks go in one call.

use std::sync::{Arc, LazyLock};

use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::ledger::{Kind, Ledger};
use super::link::Failure;
use super::part_of;
use crate::base::clock::Time;
use crate::base::crypto::Digest;
use crate::denial::Denial;
use crate::store::freshness::{self, Dated, FRESH_FOR, ProofUse, Spend};
use crate::store::secret::Secret;
use crate::store::{SHARES, nearly_full};

pub(in crate::store) struct Proofs(Vec<Part>);

struct Part {
    ledger: Arc<Ledger>,
    queue: mpsc::UnboundedSender<Waiting>,
}

struct Waiting {
    /// As `proofs.lua` unpacks it.
    packed: Vec<u8>,
    deadline: Instant,
    answer: oneshot::Sender<Result<u8, Failure>>,
}

impl Proofs {
    pub(super) fn start(
        ledgers: Vec<Arc<Ledger>>,
        capacity: usize,
        tasks: &mut JoinSet<()>,
    ) -> Self {
        let part = |ledger| {
            let (queue, waiting) = mpsc::unbounded_channel();
            tasks.spawn(send_batches(Arc::clone(&ledger), capacity, waiting));
            Part { ledger, queue }
        };
        Self(ledgers.into_iter().map(part).collect())
    }

    pub fn spend(
        &self,
        proof: &ProofUse<'_>,
        secret: &Secret,
        now: Time,
    ) -> impl Future<Output = Result<Spend, Denial>> + use<> {
        // By key, so that the retry after a challenge meets the part whose era it was told.
        let part = part_of(&proof.key.0, self.0.len());
        // The ledger refuses an undated proof, and its answer brings the era for the next nonce.
        let dated = Dated::of(proof, secret, part, now).filter(|dated| dated.era != Some(0));
        let Dated { made, era, renew_nonce } = dated.unwrap_or_default();
        let (issuer, client, subject) = proof.holder;
        let fingerprint = Digest::of(&[&proof.key.0, proof.id.as_bytes()].concat());
        let holder = Digest::of_parts([issuer, client.unwrap_or_default(), subject]);
        let era = era.unwrap_or(0).to_be_bytes();
        let packed = [&fingerprint.0[..16], &holder.0[..8], &era, &made.to_be_bytes()].concat();

        let (answer, answered) = oneshot::channel();
        if let Some(Part { ledger, queue }) = self.0.get(part) {
            drop(queue.send(Waiting { packed, deadline: ledger.deadline(), answer }));
        }
        async move {
            match answered.await.unwrap_or(Err(Failure::Disconnected))? {
                b'f' => Ok(Spend::Fresh { renew_nonce }),
                b'r' => Ok(Spend::Replayed),
                b'n' => Ok(Spend::NeedsNonce),
                b's' => Ok(Spend::OverShare),
                b'c' => Ok(Spend::Full),
                _ => Err(Failure::OutOfMemory.into()),
            }
        }
    }

    pub fn nonce(&self, secret: &Secret, now: Time) -> String {
        freshness::nonce(secret, self.0.iter().map(|part| part.ledger.era()), now)
    }
}

/// Never waits for more proofs. The queue is bounded by time: its oldest proof sets the deadline.
async fn send_batches(
    ledger: Arc<Ledger>,
    capacity: usize,
    mut queue: mpsc::UnboundedReceiver<Waiting>,
) {
    let lanes = Arc::new(Semaphore::new(CALLS_UNDER_WAY));
    while let Ok(lane) = Arc::clone(&lanes).acquire_owned().await {
        let mut batch = Vec::new();
        queue.recv_many(&mut batch, PROOFS_IN_A_CALL).await;
        let Some(deadline) = batch.first().map(|oldest| oldest.deadline) else { return };
        let ledger = Arc::clone(&ledger);
        tokio::spawn(async move {
            let packed: Vec<_> = batch.iter().map(|waiting| waiting.packed.as_slice()).collect();
            let arguments = (capacity, nearly_full(capacity), capacity / SHARES, packed.concat());
            let answers = ledger.write_by::<Vec<u8>>(deadline, "spend", &arguments).await;
            drop(lane);
            for (index, waiting) in batch.into_iter().enumerate() {
                drop(waiting.answer.send(match &answers {
                    Ok((_, letters)) => letters.get(index).copied().ok_or(Failure::Disconnected),
                    Err(failure) => Err(failure.clone()),
                }));
            }
        });
    }
}

pub(super) static KIND: LazyLock<Kind> = LazyLock::new(|| {
    let constants = [("FRESH_FOR", FRESH_FOR)];
    let code = concat!(include_str!("failover.lua"), include_str!("proofs.lua"));
    Kind::new("proofs", &["spent", "shares", "replicas"], &constants, code)
});

const CALLS_UNDER_WAY: usize = 4;
const PROOFS_IN_A_CALL: usize = 256;
