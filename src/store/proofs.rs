//! The embedded ledger of spent DPoP proofs.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use aws_lc_rs::digest::{Context, SHA256};
use parking_lot::Mutex;
use prometheus::IntGauge;
use serde::{Deserialize, Serialize};

use super::freshness::{self, CLOCK_SLACK, Dated, FRESH_FOR, ProofUse, Spend};
use super::secret::Secret;
use super::{SHARES, nearly_full};
use crate::base::clock::{SKEW, Time};
use crate::base::{Map, Set, metrics};

pub struct ProofLedger {
    capacity: usize,
    holder_hasher: RandomState,
    secret: Secret,
    state: Mutex<State>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ProofSnapshot {
    /// The key of nonces and fingerprints.
    secret: String,
    state: State,
}

impl ProofLedger {
    /// No earlier ledger took a proof that had no nonce and was made after `newest`.
    pub fn new(capacity: usize, newest: i64, now: Time) -> Self {
        let state = State {
            buckets: BTreeMap::new(),
            entries: 0,
            latest: now.unix(),
            newest,
            // The second part counts only if the clock has stepped back since.
            blind_until: (now.unix() + SKEW).max(newest + CLOCK_SLACK),
            era: 0,
        };
        Self::from_snapshot(capacity, ProofSnapshot { secret: Secret::generate(now).text, state })
    }

    pub(super) fn from_snapshot(capacity: usize, snapshot: ProofSnapshot) -> Self {
        ENTRIES.set(snapshot.state.entries as i64);
        Self {
            capacity,
            holder_hasher: RandomState::new(),
            secret: Secret::from_text(snapshot.secret),
            state: Mutex::new(snapshot.state),
        }
    }

    /// Moves the state into a snapshot. Afterwards no proof is accepted that the next process,
    /// which starts from that snapshot, could accept too.
    pub(super) fn close(&self) -> ProofSnapshot {
        let mut state = self.state.lock();
        let closed = State {
            buckets: BTreeMap::new(),
            entries: 0,
            blind_until: i64::MAX,
            era: state.era ^ (1 << 31),
            ..*state
        };
        ProofSnapshot {
            secret: self.secret.text.clone(),
            state: std::mem::replace(&mut state, closed),
        }
    }

    /// Frees expired proofs while no new ones arrive.
    pub fn sweep(&self, now: Time) {
        let mut state = self.state.lock();
        state.remove_expired(now.unix() - SWEEP_DELAY_SECONDS);
        ENTRIES.set(state.entries as i64);
    }

    /// Keyed, so that nobody can aim a collision at another caller's proof.
    fn compute_fingerprint(&self, proof: &ProofUse<'_>) -> u64 {
        let mut context = Context::new(&SHA256);
        for part in [self.secret.text.as_bytes(), &proof.key.0, proof.id.as_bytes()] {
            context.update(part);
        }
        u64::from_le_bytes(context.finish().as_ref().first_chunk().copied().unwrap_or_default())
    }

    /// Records a verified proof, unless it is stale or was recorded before.
    pub fn spend(&self, proof: &ProofUse<'_>, now: Time) -> Spend {
        let fingerprint = self.compute_fingerprint(proof);
        let holder = self.holder_hasher.hash_one(proof.holder);
        let dated = Dated::of(proof, &self.secret, 0, now);

        let mut state = self.state.lock();
        state.advance(now.unix());
        if state.buckets.values().any(|bucket| bucket.proofs.contains(&fingerprint)) {
            return Spend::Replayed;
        }
        let covered = dated.filter(|dated| match dated.era {
            Some(era) => era == state.era,
            None => dated.made > state.blind_until,
        });
        let Some(Dated { made, renew_nonce, era }) = covered else { return Spend::NeedsNonce };
        if state.entries >= self.capacity {
            return Spend::Full;
        }
        if state.entries >= nearly_full(self.capacity)
            && state.held_by(holder) > self.capacity / SHARES
        {
            return Spend::OverShare;
        }
        let bucket =
            state.buckets.entry((made + FRESH_FOR).div_euclid(BUCKET_SECONDS)).or_default();
        bucket.proofs.insert(fingerprint);
        *bucket.holders.entry(holder).or_default() += 1;
        state.entries += 1;
        if era.is_none() {
            state.newest = state.newest.max(made);
        }
        ENTRIES.set(state.entries as i64);
        Spend::Fresh { renew_nonce }
    }

    pub fn nonce(&self, now: Time) -> String {
        let era = self.state.lock().era;
        freshness::nonce(&self.secret, [era], now)
    }
}

#[derive(Serialize, Deserialize)]
struct State {
    /// Proofs by when they go stale, so that expiry drops a whole set at once.
    buckets: BTreeMap<i64, Bucket>,
    entries: usize,
    latest: i64,
    /// The latest `iat` of a proof that was spent without a nonce.
    newest: i64,
    /// A proof made up to this time may have been spent on a ledger that is gone.
    blind_until: i64,
    /// Nonces of an earlier era are void.
    era: u32,
}

impl State {
    fn advance(&mut self, now: i64) {
        if now < self.latest - CLOCK_SLACK {
            // The clock stepped back, so expired proofs look fresh again: start over as a restart does.
            self.blind_until = self.blind_until.max(self.newest);
            self.era = self.era.wrapping_add(1);
            self.buckets.clear();
            self.entries = 0;
            self.latest = now;
        }
        self.remove_expired(now);
    }

    fn remove_expired(&mut self, now: i64) {
        self.latest = self.latest.max(now);
        while let Some(oldest) = self.buckets.first_entry()
            && (oldest.key() + 1) * BUCKET_SECONDS <= now - CLOCK_SLACK
        {
            self.entries -= oldest.remove().proofs.len();
        }
    }

    fn held_by(&self, holder: u64) -> usize {
        self.buckets.values().filter_map(|bucket| bucket.holders.get(&holder)).sum()
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Bucket {
    proofs: Set<u64>,
    #[serde(skip)]
    holders: Map<u64, usize>,
}

static ENTRIES: LazyLock<IntGauge> = LazyLock::new(|| {
    metrics::gauge("toolgate_proof_ledger_entries", "Spent DPoP proofs being remembered.")
});

/// The most memory that a spent proof takes, with the unused slots of its hash tables.
pub(super) const PROOF_BYTES: usize = 48;
/// Keeps a sweep from making the time of a slow check look like a clock that stepped back.
const SWEEP_DELAY_SECONDS: i64 = 30;
const BUCKET_SECONDS: i64 = 4;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::crypto::Digest;

    const START: i64 = 1_800_000_000;
    const FRESH: Spend = Spend::Fresh { renew_nonce: false };

    fn spend(ledger: &ProofLedger, subject: &str, id: &str, made: i64, now: i64) -> Spend {
        let holder = ("issuer", None, subject);
        let proof =
            ProofUse { key: Digest([1; 32]), id, issued_at: START + made, nonce: None, holder };
        ledger.spend(&proof, Time::from_unix(START + now))
    }

    #[test]
    fn a_spent_proof_is_refused_at_every_later_second() {
        for made in 100..100 + BUCKET_SECONDS {
            let ledger = ProofLedger::new(10, 0, Time::from_unix(START));
            assert_eq!(spend(&ledger, "a", "1", made, made - SKEW), FRESH);
            for now in made - SKEW..made + 200 {
                for now in [now, now - CLOCK_SLACK] {
                    let again = spend(&ledger, "a", "1", made, now);
                    assert!(matches!(again, Spend::Replayed | Spend::NeedsNonce), "{now}");
                }
            }
            assert_eq!(ledger.state.lock().entries, 0);
        }
    }

    #[test]
    fn a_full_ledger_refuses_and_forgets_nothing() {
        let ledger = ProofLedger::new(1000, 0, Time::from_unix(START));
        let ids: Vec<_> = (0..1000).map(|n| n.to_string()).collect();
        assert!(ids.iter().all(|id| spend(&ledger, id, id, 100, 100) == FRESH));
        assert_eq!(spend(&ledger, "late", "late", 100, 100), Spend::Full);
        assert!(ids.iter().all(|id| spend(&ledger, id, id, 100, 160) == Spend::Replayed));
        assert_eq!(spend(&ledger, "late", "late", 170, 170), FRESH);
    }

    #[test]
    fn one_caller_cannot_fill_the_ledger_for_the_rest() {
        let ledger = ProofLedger::new(1000, 0, Time::from_unix(START));
        let results: Vec<_> =
            (0..1000).map(|n| spend(&ledger, "greedy", &n.to_string(), 100, 100)).collect();
        assert_eq!(results.iter().filter(|&&result| result == FRESH).count(), 800);
        assert_eq!(results[999], Spend::OverShare);
        assert_eq!(spend(&ledger, "modest", "x", 100, 100), FRESH);
    }

    #[test]
    fn a_clock_that_steps_back_does_not_reopen_a_proof() {
        let ledger = ProofLedger::new(10, 0, Time::from_unix(START));
        assert_eq!(spend(&ledger, "a", "1", 100, 100), FRESH);
        assert_eq!(spend(&ledger, "a", "2", 500, 500), FRESH);
        assert_eq!(spend(&ledger, "a", "1", 100, 100), Spend::NeedsNonce);

        let now = Time::from_unix(START + 100);
        let nonce = ledger.nonce(now);
        let holder = ("issuer", None, "a");
        let proof =
            ProofUse { key: Digest([1; 32]), id: "3", issued_at: 0, nonce: Some(&nonce), holder };
        assert_eq!(ledger.spend(&proof, now), FRESH);
        assert_eq!(ledger.spend(&proof, now), Spend::Replayed);
    }
}
