//! The in-memory index from ids to owners, with a quota and an LRU order for each owner.

use std::collections::BTreeSet;

use crate::base::Map;
use crate::denial::Denial;
use crate::store::ownership::{
    ENTRY_BYTES, FREE_SPACE_DIVISOR, Fingerprint, HEAVY_OWNER_BYTES, IDLE_SECONDS,
    IDLE_SLACK_SECONDS, OwnedId, Ownership, SHORT_IDLE_SECONDS, fingerprint, store_full,
};
use crate::store::{SHARES, Text, nearly_full};

pub(super) struct Index {
    capacity_bytes: usize,
    used_bytes: usize,
    /// Sharded, so that no rehash, sweep or compaction holds the lock for long.
    shards: Box<[Map<Fingerprint, Entry>; SHARD_COUNT]>,
    next_sweep_shard: u8,
    bytes_by_owner: Map<Fingerprint, usize>,
    /// Owner, `Entry::sequence` and id.
    recency: BTreeSet<(Fingerprint, u64, Fingerprint)>,
    last_sequence: u64,
    /// The ids whose current state is not in the log file. `None` if the file must be rewritten.
    unwritten_ids: Option<Vec<Fingerprint>>,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub owner: Fingerprint,
    /// Unix time.
    pub expires: i64,
    /// Increases with each use of any id.
    pub sequence: u64,
    pub origin: Option<Text>,
}

impl Entry {
    fn size(&self) -> usize {
        ENTRY_BYTES + self.origin.as_deref().map_or(0, str::len)
    }
}

impl Index {
    pub fn new(capacity_bytes: usize) -> Self {
        Self {
            capacity_bytes,
            used_bytes: 0,
            shards: Box::new(std::array::from_fn(|_| Map::default())),
            next_sweep_shard: 0,
            bytes_by_owner: Map::default(),
            recency: BTreeSet::new(),
            last_sequence: 0,
            unwritten_ids: Some(Vec::new()),
        }
    }

    pub fn len(&self) -> usize {
        self.recency.len()
    }

    pub fn get(&self, id: Fingerprint) -> Option<&Entry> {
        self.shard(id[0]).get(&id)
    }

    pub fn is_owned(&self, id: Fingerprint, owner: Fingerprint, now: i64) -> bool {
        self.get(id).is_some_and(|entry| entry.owner == owner && now < entry.expires)
    }

    /// Looks up `id`. If `caller` owns it, this counts as a use.
    pub fn use_id(&mut self, id: OwnedId, caller: Fingerprint, now: i64) -> Ownership {
        let key = fingerprint(id.digest);
        let expires = now + self.get_idle_timeout(id, caller);
        self.last_sequence += 1;
        let sequence = self.last_sequence;
        let Some(entry) = self.shard_mut(key[0]).get_mut(&key).filter(|entry| now < entry.expires)
        else {
            return Ownership::Unknown;
        };
        if entry.owner != caller {
            return Ownership::Foreign;
        }
        let previous_sequence = std::mem::replace(&mut entry.sequence, sequence);
        let origin = entry.origin.clone();
        if entry.expires < expires {
            entry.expires = expires + IDLE_SLACK_SECONDS;
            self.mark_unwritten(key);
        }
        self.recency.remove(&(caller, previous_sequence, key));
        self.recency.insert((caller, sequence, key));
        Ownership::Owner { origin }
    }

    /// Assigns `id` to `owner` unless it is foreign. Also returns whether an entry was written.
    pub fn claim(
        &mut self,
        id: OwnedId,
        owner: Fingerprint,
        origin: Option<Text>,
        now: i64,
    ) -> Result<(Ownership, bool), Denial> {
        match self.use_id(id, owner, now) {
            Ownership::Unknown => {}
            Ownership::Owner { origin: stored } if origin.is_some() && origin != stored => {}
            ownership => return Ok((ownership, false)),
        }
        let key = fingerprint(id.digest);
        self.delete(key);
        let expires = now + self.get_idle_timeout(id, owner) + IDLE_SLACK_SECONDS;
        let entry = Entry { owner, expires, sequence: self.last_sequence, origin: origin.clone() };
        self.enforce_quota(owner, entry.size());
        if !self.try_insert(key, entry) {
            return Err(store_full());
        }
        self.mark_unwritten(key);
        Ok((Ownership::Owner { origin }, true))
    }

    /// Returns whether `owner` owned `id`.
    pub fn release(&mut self, id: Fingerprint, owner: Fingerprint) -> bool {
        let is_owner = self.get(id).is_some_and(|entry| entry.owner == owner);
        if is_owner {
            self.delete(id);
        }
        is_owner
    }

    /// Applies one record of the log file. `None` removes `id`.
    pub fn restore(&mut self, id: Fingerprint, entry: Option<Entry>) {
        self.remove(id);
        if let Some(entry) = entry {
            self.last_sequence = self.last_sequence.max(entry.sequence);
            self.try_insert(id, entry);
        }
    }

    /// Removes the expired entries of one shard.
    pub fn sweep(&mut self, now: i64) {
        let shard_index = self.next_sweep_shard;
        self.next_sweep_shard = shard_index.wrapping_add(1);
        let shard = self.shard_mut(shard_index);
        let expired: Vec<_> = shard.extract_if(|_, entry| entry.expires <= now).collect();
        shard.shrink_to(2 * shard.len());
        for (id, entry) in expired {
            self.unindex(id, &entry);
        }
        self.bytes_by_owner.shrink_to(4 * self.bytes_by_owner.len());
    }

    pub fn has_unwritten_changes(&self) -> bool {
        self.unwritten_ids.as_ref().is_none_or(|ids| !ids.is_empty())
    }

    /// Returns the ids changed since the last call, or `None` if there were too many to track.
    pub fn take_unwritten_ids(&mut self) -> Option<Vec<Fingerprint>> {
        self.unwritten_ids.replace(Vec::new())
    }

    pub fn mark_all_unwritten(&mut self) {
        self.unwritten_ids = None;
    }

    #[expect(clippy::indexing_slicing, reason = "there is a shard for each value of a byte")]
    pub fn shard(&self, index: u8) -> &Map<Fingerprint, Entry> {
        &self.shards[usize::from(index)]
    }

    #[expect(clippy::indexing_slicing, reason = "there is a shard for each value of a byte")]
    fn shard_mut(&mut self, index: u8) -> &mut Map<Fingerprint, Entry> {
        &mut self.shards[usize::from(index)]
    }

    fn get_owner_bytes(&self, owner: Fingerprint) -> usize {
        self.bytes_by_owner.get(&owner).copied().unwrap_or(0)
    }

    fn get_idle_timeout(&self, id: OwnedId, owner: Fingerprint) -> i64 {
        let is_under_pressure = self.get_owner_bytes(owner) >= HEAVY_OWNER_BYTES
            || self.used_bytes >= nearly_full(self.capacity_bytes);
        if id.is_replaceable && is_under_pressure { SHORT_IDLE_SECONDS } else { IDLE_SECONDS }
    }

    /// Evicts up to twice `added_bytes`, so an owner above its quota shrinks with each claim.
    fn enforce_quota(&mut self, owner: Fingerprint, added_bytes: usize) {
        let free_bytes = self.capacity_bytes - self.used_bytes;
        let quota = (free_bytes / FREE_SPACE_DIVISOR).max(self.capacity_bytes / SHARES);
        let target_bytes = (quota.saturating_sub(added_bytes))
            .max(self.get_owner_bytes(owner).saturating_sub(2 * added_bytes));
        while self.get_owner_bytes(owner) > target_bytes
            && let Some(&(_, _, oldest_id)) = self.recency.range((owner, 0, [0; 16])..).next()
        {
            self.delete(oldest_id);
        }
    }

    /// Returns false if `entry` does not fit. `id` must not be present.
    fn try_insert(&mut self, id: Fingerprint, entry: Entry) -> bool {
        if self.used_bytes + entry.size() > self.capacity_bytes {
            return false;
        }
        self.used_bytes += entry.size();
        *self.bytes_by_owner.entry(entry.owner).or_default() += entry.size();
        self.recency.insert((entry.owner, entry.sequence, id));
        self.shard_mut(id[0]).insert(id, entry);
        true
    }

    /// Removes `id` from the index and from the log file.
    fn delete(&mut self, id: Fingerprint) {
        if self.remove(id) {
            self.mark_unwritten(id);
        }
    }

    fn remove(&mut self, id: Fingerprint) -> bool {
        let entry = self.shard_mut(id[0]).remove(&id);
        entry.inspect(|entry| self.unindex(id, entry)).is_some()
    }

    fn unindex(&mut self, id: Fingerprint, entry: &Entry) {
        self.used_bytes -= entry.size();
        self.recency.remove(&(entry.owner, entry.sequence, id));
        match self.get_owner_bytes(entry.owner) - entry.size() {
            0 => self.bytes_by_owner.remove(&entry.owner),
            remaining_bytes => self.bytes_by_owner.insert(entry.owner, remaining_bytes),
        };
    }

    fn mark_unwritten(&mut self, id: Fingerprint) {
        match &mut self.unwritten_ids {
            Some(ids) if ids.len() < MAX_UNWRITTEN_IDS => ids.push(id),
            _ => self.mark_all_unwritten(),
        }
    }
}

const SHARD_COUNT: usize = 256;
/// Bounds the memory that a stalled disk can cost.
const MAX_UNWRITTEN_IDS: usize = 50_000;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::crypto::Digest;

    const CAPACITY_IDS: usize = 10_000;

    fn create_id(number: usize) -> OwnedId {
        OwnedId { digest: Digest::of(&number.to_le_bytes()), is_unique: true, is_replaceable: true }
    }

    fn create_owner(number: usize) -> Fingerprint {
        fingerprint(create_id(number).digest)
    }

    #[test]
    fn full_index_denies_new_ids_and_evicts_none_of_another_owner() {
        let mut index = Index::new(CAPACITY_IDS * ENTRY_BYTES);
        for number in 0..CAPACITY_IDS {
            index.claim(create_id(number), create_owner(number), None, 0).unwrap();
        }
        let overflow = index.claim(create_id(CAPACITY_IDS), create_owner(CAPACITY_IDS), None, 0);
        assert_eq!(overflow, Err(store_full()));
        assert_eq!(index.len(), CAPACITY_IDS);
    }

    #[test]
    fn many_heavy_owners_leave_space_and_expiry_frees_all_of_it() {
        let mut index = Index::new(CAPACITY_IDS * ENTRY_BYTES);
        for number in 0..5 * CAPACITY_IDS {
            let origin = (number % 7 == 0).then(|| Text::from("x".repeat(300)));
            index.claim(create_id(number), create_owner(number % 20), origin, 0).unwrap();
        }
        assert!(index.used_bytes < index.capacity_bytes / 10 * 9);

        (0..SHARD_COUNT).for_each(|_| index.sweep(IDLE_SECONDS + IDLE_SLACK_SECONDS));
        assert_eq!((index.used_bytes, index.len(), index.bytes_by_owner.capacity()), (0, 0, 0));
        assert!(index.shards.iter().all(|shard| shard.capacity() == 0));
    }
}
