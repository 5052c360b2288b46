//! The shared ledger of who owns each session and task.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::try_join_all;
use quick_cache::sync::Cache;

use super::ledger::{Kind, Ledger};
use super::link::Failure;
use super::part_of;
use crate::base::clock::Time;
use crate::base::crypto::Digest;
use crate::denial::Denial;
use crate::store::ownership::{
    ENTRY_BYTES, FREE_SPACE_DIVISOR, Fingerprint, HEAVY_OWNER_BYTES, IDLE_SECONDS,
    IDLE_SLACK_SECONDS, MAX_CAPACITY_BYTES, OwnedId, Ownership, SHORT_IDLE_SECONDS, fingerprint,
    store_full,
};
use crate::store::{SHARES, Text, nearly_full};

pub(in crate::store) struct Owners {
    parts: Vec<Arc<Ledger>>,
    /// Saves the round trips of a busy session. It holds only unique ids without an origin.
    cache: Cache<Fingerprint, CachedOwner>,
}

#[derive(Clone, Copy)]
struct CachedOwner {
    owner: Fingerprint,
    era: u32,
    confirmed_at: Time,
}

impl Owners {
    pub(super) fn new(parts: Vec<Arc<Ledger>>) -> Self {
        Self { parts, cache: Cache::new(CACHE_CAPACITY) }
    }

    pub async fn claim(
        &self,
        id: OwnedId,
        owner: Digest,
        origin: Option<&str>,
        now: Time,
    ) -> Result<Ownership, Denial> {
        if origin.is_none() && self.is_cached(id, owner, now) {
            return Ok(Ownership::Owner { origin: None });
        }
        self.run_operation("claim", id, owner, origin, now).await
    }

    pub async fn use_id(
        &self,
        id: OwnedId,
        caller: Digest,
        now: Time,
    ) -> Result<Ownership, Denial> {
        if self.is_cached(id, caller, now) {
            return Ok(Ownership::Owner { origin: None });
        }
        self.run_operation("use", id, caller, None, now).await
    }

    pub async fn release(&self, id: OwnedId, owner: Digest) -> Result<bool, Denial> {
        let key = fingerprint(id.digest);
        let is_released = self.ledger(&key)?.read("release", &(&fingerprint(owner), &key)).await;
        self.cache.remove(&key);
        Ok(is_released?)
    }

    pub async fn owned(
        &self,
        ids: &[Digest],
        owner: Digest,
        now: Time,
    ) -> Result<Vec<bool>, Denial> {
        let mut answers = vec![false; ids.len()];
        for (ids, answers) in ids.chunks(IDS_AT_ONCE).zip(answers.chunks_mut(IDS_AT_ONCE)) {
            let part = |id: &Digest| part_of(&id.0, self.parts.len());
            let asked = self.parts.iter().enumerate().map(|(index, ledger)| async move {
                let own = ids.iter().filter(|id| part(id) == index);
                let own: Vec<_> = own.map(|&id| fingerprint(id).to_vec()).collect();
                let found: Vec<bool> = match own.is_empty() {
                    true => Vec::new(),
                    false => ledger.read("owned", &(now.unix(), &fingerprint(owner), own)).await?,
                };
                Ok::<_, Failure>(found.into_iter())
            });
            let mut found = try_join_all(asked).await?;
            for (id, answer) in ids.iter().zip(answers) {
                *answer = found.get_mut(part(id)).and_then(Iterator::next).unwrap_or(false);
            }
        }
        Ok(answers)
    }

    fn is_cached(&self, id: OwnedId, caller: Digest, now: Time) -> bool {
        let key = fingerprint(id.digest);
        self.cache.get(&key).is_some_and(|cached| {
            cached.owner == fingerprint(caller)
                && self.ledger(&key).is_ok_and(|ledger| ledger.era() == cached.era)
                && cached.confirmed_at <= now
                && now.since(cached.confirmed_at) < CACHE_TTL
        })
    }

    async fn run_operation(
        &self,
        operation: &str,
        id: OwnedId,
        caller: Digest,
        origin: Option<&str>,
        now: Time,
    ) -> Result<Ownership, Denial> {
        let (key, caller) = (fingerprint(id.digest), fingerprint(caller));
        let ledger = self.ledger(&key)?;
        let arguments = (now.unix(), &caller, &key, id.is_replaceable, origin);
        let (era, (status, origin)): (_, (String, Option<String>)) =
            ledger.write_by(ledger.deadline(), operation, &arguments).await?;
        if status == "owner" && id.is_unique && origin.is_none() {
            self.cache.insert(key, CachedOwner { owner: caller, era, confirmed_at: now });
        } else {
            self.cache.remove(&key);
        }
        match status.as_str() {
            "owner" => Ok(Ownership::Owner { origin: origin.map(Text::from) }),
            "foreign" => Ok(Ownership::Foreign),
            "unknown" => Ok(Ownership::Unknown),
            _ => Err(store_full()),
        }
    }

    fn ledger(&self, id: &Fingerprint) -> Result<&Arc<Ledger>, Failure> {
        self.parts.get(part_of(id, self.parts.len())).ok_or(Failure::Disconnected)
    }
}

pub(super) static KIND: LazyLock<Kind> = LazyLock::new(|| {
    let constants = [
        ("IDLE_SECONDS", IDLE_SECONDS + IDLE_SLACK_SECONDS),
        ("SHORT_IDLE_SECONDS", SHORT_IDLE_SECONDS + IDLE_SLACK_SECONDS),
        ("ENTRY_BYTES", ENTRY_BYTES as i64),
        ("CAPACITY_BYTES", MAX_CAPACITY_BYTES as i64),
        ("NEARLY_FULL_BYTES", nearly_full(MAX_CAPACITY_BYTES) as i64),
        ("HEAVY_OWNER_BYTES", HEAVY_OWNER_BYTES as i64),
        ("MIN_QUOTA_BYTES", (MAX_CAPACITY_BYTES / SHARES) as i64),
        ("FREE_SPACE_DIVISOR", FREE_SPACE_DIVISOR as i64),
    ];
    let keys = &["owners", "idle", "held", "details", "recency"];
    Kind::new("owners", keys, &constants, include_str!("owners.lua"))
});

/// For this long after another replica releases an id, this one can still accept its owner.
const CACHE_TTL: Duration = Duration::from_secs(1);
const CACHE_CAPACITY: usize = 10_000;
const IDS_AT_ONCE: usize = 1000;
