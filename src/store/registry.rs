//! This replica's copy of the registered agents and the revocations.
//!
//! An entry is never deleted, only replaced by a later version. So any two copies can be merged.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::journal::Journal;
use crate::base::crypto::Digest;
use crate::base::{Map, Set};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub key: String,
    /// Counts from 1.
    pub version: u64,
    pub value: serde_json::Value,
}

impl Entry {
    /// Whether it replaces `known`, an entry with the same key.
    pub(super) fn supersedes(&self, known: &Self) -> bool {
        match self.version == known.version {
            true => self.value != known.value && self.rank() > known.rank(),
            false => self.version > known.version,
        }
    }

    /// Settles a tie of versions alike on every replica. It fits a double.
    pub(super) fn rank(&self) -> u64 {
        let digest = Digest::of(self.value.to_string().as_bytes());
        u64::from_be_bytes(digest.0.first_chunk().copied().unwrap_or_default()) >> 12
    }
}

pub struct Registry {
    path: PathBuf,
    journal: Mutex<Option<Journal>>,
    entries: RwLock<Map<String, Arc<Entry>>>,
    /// Keys whose entries are in force, but not yet in the journal.
    unrecorded: Mutex<Set<String>>,
    generation: AtomicU64,
    changed: Notify,
}

impl Registry {
    /// Writes nothing.
    pub fn open(state_dir: &Path) -> Result<Self, String> {
        let path = state_dir.join("registry.jsonl");
        let entries = Journal::read(&path)?;
        let registry = Self {
            path,
            journal: Mutex::default(),
            entries: RwLock::default(),
            unrecorded: Mutex::default(),
            generation: AtomicU64::new(0),
            changed: Notify::new(),
        };
        registry.adopt(entries);
        Ok(registry)
    }

    /// Reads the journal again.
    pub(super) fn reload(&self) -> Result<(), String> {
        self.adopt(Journal::read(&self.path)?);
        Ok(())
    }

    pub fn get(&self, key: &str) -> Option<Arc<Entry>> {
        self.entries.read().get(key).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Entry>> {
        self.entries.read().values().cloned().collect()
    }

    /// Moves at every change. Read it before the entries, and what follows from them is never stale.
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    /// Ends once the generation is another than `seen`.
    pub async fn changed(&self, seen: u64) {
        let changed = self.changed.notified();
        if self.generation() == seen {
            changed.await;
        }
    }

    /// Whether the key has this version or a later one.
    pub(super) fn has_version(&self, entry: &Entry) -> bool {
        self.get(&entry.key).is_some_and(|known| known.version >= entry.version)
    }

    /// On disk before it takes effect. False if the key has this version or a later one.
    pub(super) fn write(&self, entry: Entry) -> Result<bool, String> {
        let mut slot = self.journal.lock();
        let journal = self.ready_journal(slot.take())?;
        let is_newer = !self.has_version(&entry);
        let entries = Vec::from_iter(is_newer.then_some(entry));
        *slot = Some(journal.append(&entries)?);
        self.adopt(entries);
        Ok(is_newer)
    }

    /// Puts a shared store's entries in force at once. [`Registry::record`] takes them to the disk.
    pub(super) fn merge(&self, entries: Vec<Entry>) {
        // Held throughout, so that whoever hears of the change finds its keys here.
        let mut unrecorded = self.unrecorded.lock();
        unrecorded.extend(self.adopt(entries));
    }

    pub(super) fn record(&self) -> Result<(), String> {
        let mut slot = self.journal.lock();
        let keys = std::mem::take(&mut *self.unrecorded.lock());
        if keys.is_empty() {
            return Ok(());
        }
        let entries: Vec<_> = keys.iter().filter_map(|key| self.get(key)).collect();
        let journal = self.ready_journal(slot.take()).and_then(|journal| journal.append(&entries));
        *slot = Some(journal.inspect_err(|_| self.unrecorded.lock().extend(keys))?);
        Ok(())
    }

    /// Takes the journal if it is not held, or is mostly entries that were replaced.
    fn ready_journal(&self, held: Option<Journal>) -> Result<Journal, String> {
        let compact_at = 2 * self.entries.read().len() + 1000;
        if let Some(journal) = held.filter(|journal| journal.lines < compact_at) {
            return Ok(journal);
        }
        Journal::take(&self.path, |stored| {
            self.adopt(stored);
            self.all().into_iter().map(Arc::unwrap_or_clone).collect()
        })
    }

    /// Takes those that are later than what is known, and returns their keys.
    fn adopt(&self, given: Vec<Entry>) -> Vec<String> {
        let mut adopted = Vec::new();
        for entry in given {
            // Locked for each entry, so that a large merge holds up no check.
            let mut entries = self.entries.write();
            if entries.get(&entry.key).is_none_or(|known| entry.supersedes(known)) {
                adopted.push(entry.key.clone());
                entries.insert(entry.key.clone(), Arc::new(entry));
            }
        }
        if !adopted.is_empty() {
            self.generation.fetch_add(1, Ordering::Release);
            self.changed.notify_waiters();
        }
        adopted
    }
}
