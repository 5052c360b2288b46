//! Decisions by the digest of their input. Those asked for once cannot push out those in use.

use std::time::{Duration, Instant};

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::Outcome;
use crate::base::crypto::Digest;

pub(super) enum CachedFor {
    Never,
    Revision,
    Time(Duration),
}

pub(super) struct Decisions {
    entries: Cache<Digest, Entry, Footprint>,
    lifetime: Option<Duration>,
}

#[derive(Clone)]
struct Entry {
    outcome: Outcome,
    expires: Option<Instant>,
}

impl Decisions {
    pub fn new(cached_for: CachedFor) -> Option<Self> {
        let lifetime = match cached_for {
            CachedFor::Never => return None,
            CachedFor::Revision => None,
            CachedFor::Time(lifetime) => Some(lifetime),
        };
        let entries = Cache::with_weighter(BYTES / ENTRY_BYTES, BYTES as u64, Footprint);
        Some(Self { entries, lifetime })
    }

    pub fn get(&self, key: &Digest) -> Option<Outcome> {
        let Entry { outcome, expires } = self.entries.get(key)?;
        expires.is_none_or(|expires| Instant::now() < expires).then_some(outcome)
    }

    pub fn insert(&self, key: Digest, outcome: Outcome) {
        let expires = self.lifetime.map(|lifetime| Instant::now() + lifetime);
        self.entries.insert(key, Entry { outcome, expires });
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }
}

#[derive(Clone)]
struct Footprint;

impl Weighter<Digest, Entry> for Footprint {
    fn weight(&self, _: &Digest, entry: &Entry) -> u64 {
        (entry.outcome.estimate_size() + ENTRY_BYTES) as u64
    }
}

const BYTES: usize = 4 << 20;
const ENTRY_BYTES: usize = 150;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_new_inputs_pushes_out_no_decision_in_use() {
        let cache = Decisions::new(CachedFor::Revision).unwrap();
        let key = |number: usize| Digest::of(&number.to_be_bytes());
        let (in_use, flood) = (0..100, 100..4 * BYTES / ENTRY_BYTES);
        for number in in_use.clone().chain(flood.clone()) {
            cache.insert(key(number), Outcome::Allow { requires_approval: false, details: None });
            assert!(flood.contains(&number) || cache.get(&key(number)).is_some());
        }
        assert!(cache.count() <= BYTES / ENTRY_BYTES);
        assert!(in_use.into_iter().all(|number| cache.get(&key(number)).is_some()));
    }
}
