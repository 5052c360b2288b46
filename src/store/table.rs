//! The embedded table: records that expire, changed by compare-and-swap, and ranked lists of them.
//!
//! Consent is built on it, so that its rules are written once for every kind of store.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use parking_lot::RwLock;
use prometheus::IntGauge;
use serde::{Deserialize, Serialize};

use crate::base::clock::Time;
use crate::base::{Map, metrics};
use crate::denial::{Denial, Reason};

pub type Text = Arc<str>;

pub enum Edit {
    /// The key must hold exactly this, or with None nothing. It is judged before any other edit.
    Expect(Text, Option<Text>),
    /// The record is gone from the second `until` on. It is in the given lists, and in no others.
    Put {
        key: Text,
        text: Text,
        until: i64,
        lists: Vec<Place>,
    },
    Remove(Text),
    /// Fails with `store_full` unless the table admits `added_bytes` more from a caller, who would
    /// then have `caller_bytes` in it.
    Reserve {
        added_bytes: usize,
        caller_bytes: usize,
    },
}

impl Edit {
    /// The length of the text that this edit stores.
    pub fn count_written_bytes(&self) -> usize {
        match self {
            Self::Put { text, .. } => text.len(),
            Self::Expect(..) | Self::Remove(_) | Self::Reserve { .. } => 0,
        }
    }
}

/// A list's name, and a record's rank in it, which is below 2^53.
pub type Place = (Text, i64);

pub(super) struct Table {
    capacity_bytes: usize,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    records: Map<Text, Record>,
    lists: Map<Text, BTreeSet<(i64, Text)>>,
    by_expiry: BTreeSet<(i64, Text)>,
    bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    text: Text,
    until: i64,
    lists: Vec<Place>,
}

impl Table {
    pub fn new(capacity_bytes: usize, records: Map<Text, Record>) -> Self {
        let mut state = State::default();
        for (key, record) in records {
            state.put(&key, record);
        }
        Self { capacity_bytes: capacity_bytes.min(MAX_CAPACITY_BYTES), state: state.into() }
    }

    /// Empties the table, so that no grant in the result can still be spent here.
    pub fn take_records(&self) -> Map<Text, Record> {
        std::mem::take(&mut *self.state.write()).records
    }

    pub fn read<const N: usize>(&self, keys: [&str; N], now: Time) -> [Option<Text>; N] {
        let state = self.state.read();
        keys.map(|key| state.get(key, now).cloned())
    }

    pub fn commit(&self, edits: &[Edit], now: Time) -> Result<bool, Denial> {
        let mut state = self.state.write();
        let (mut adds, mut is_admitted) = (false, true);
        for edit in edits {
            match edit {
                Edit::Expect(key, text) if state.get(key, now) != text.as_ref() => {
                    return Ok(false);
                }
                Edit::Put { key, .. } => adds |= !state.records.contains_key(key),
                &Edit::Reserve { added_bytes, caller_bytes } => {
                    is_admitted &= state.bytes
                        < compute_admission_limit(self.capacity_bytes, added_bytes, caller_bytes);
                }
                Edit::Expect(..) | Edit::Remove(_) => {}
            }
        }
        if !is_admitted {
            return Err(full());
        }
        // What is there can always be changed, so that a full table still takes a revocation.
        if adds
            && state.bytes > self.capacity_bytes
            && !edits.iter().any(|edit| state.replaces(edit))
        {
            return Err(full());
        }
        for edit in edits {
            match edit {
                Edit::Expect(..) | Edit::Reserve { .. } => {}
                Edit::Remove(key) => state.remove(key),
                Edit::Put { key, text, until, lists } => state.put(
                    key,
                    Record { text: Arc::clone(text), until: *until, lists: lists.clone() },
                ),
            }
        }
        Ok(true)
    }

    pub fn list(&self, name: &str, below: i64, limit: usize, now: Time) -> Vec<Text> {
        let state = self.state.read();
        let Some(list) = state.lists.get(name) else { return Vec::new() };
        let ranked = list.range(..(below, Text::default())).rev();
        ranked.filter_map(|(_, key)| state.get(key, now)).take(limit).cloned().collect()
    }

    pub fn sweep(&self, now: Time) {
        let mut state = self.state.write();
        for _ in 0..SWEPT_AT_ONCE {
            let due = state.by_expiry.first().filter(|(until, _)| *until <= now.unix());
            let Some((_, key)) = due.cloned() else { break };
            state.remove(&key);
        }
        if state.records.capacity() > 8 * state.records.len() + 1024 {
            state.records.shrink_to_fit();
            state.lists.shrink_to_fit();
        }
        BYTES.set(state.bytes as i64);
    }
}

impl State {
    fn get(&self, key: &str, now: Time) -> Option<&Text> {
        self.records.get(key).filter(|record| now.unix() < record.until).map(|record| &record.text)
    }

    /// Whether the edit changes a record that is in some list.
    fn replaces(&self, edit: &Edit) -> bool {
        let Edit::Put { key, .. } = edit else { return false };
        self.records.get(key).is_some_and(|record| !record.lists.is_empty())
    }

    fn put(&mut self, key: &Text, record: Record) {
        self.remove(key);
        for (list, rank) in &record.lists {
            self.lists.entry(Arc::clone(list)).or_default().insert((*rank, Arc::clone(key)));
        }
        self.by_expiry.insert((record.until, Arc::clone(key)));
        self.bytes += record.weight();
        self.records.insert(Arc::clone(key), record);
    }

    fn remove(&mut self, key: &Text) {
        let Some(record) = self.records.remove(key) else { return };
        self.bytes -= record.weight();
        self.by_expiry.remove(&(record.until, Arc::clone(key)));
        for (name, rank) in record.lists {
            let Some(list) = self.lists.get_mut(&name) else { continue };
            list.remove(&(rank, Arc::clone(key)));
            if list.is_empty() {
                self.lists.remove(&name);
            }
        }
    }
}

impl Record {
    fn weight(&self) -> usize {
        self.text.len() + RECORD_OVERHEAD_BYTES + LIST_ENTRY_BYTES * self.lists.len()
    }
}

/// Returns the size below which a table admits an [`Edit::Reserve`].
///
/// Any caller may use the first half. The second half is a reserve, in which a caller may have a
/// small fraction of the free space, so heavy callers cannot take it from the others.
pub(super) fn compute_admission_limit(
    capacity_bytes: usize,
    added_bytes: usize,
    caller_bytes: usize,
) -> usize {
    let reserve_limit = capacity_bytes.saturating_sub(caller_bytes.saturating_mul(RESERVE_DIVISOR));
    (capacity_bytes / 2).saturating_sub(added_bytes).max(reserve_limit)
}

pub(super) fn full() -> Denial {
    Reason::StoreFull.because("too many approvals")
}

static BYTES: LazyLock<IntGauge> = LazyLock::new(|| {
    metrics::gauge("toolgate_consent_bytes", "Roughly the memory that requests and grants take.")
});

pub(super) const MAX_CAPACITY_BYTES: usize = 512 << 20;
const RESERVE_DIVISOR: usize = 64;
/// The key, the allocation headers, and the entries in `records` and `by_expiry`.
const RECORD_OVERHEAD_BYTES: usize = 400;
const LIST_ENTRY_BYTES: usize = 200;
const SWEPT_AT_ONCE: usize = 2000;
