//! The embedded store of session and task ownership: an in-memory index with a log on disk.
//!
//! A claim reaches the operating system before it returns, so it survives `kill -9`. A failed or
//! slow write does not fail the claim, because an id whose owner is lost is denied to everyone.

mod index;
mod log_file;

use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::IntGauge;
use tokio::sync::OwnedMutexGuard;
use tokio::task::{JoinHandle, spawn_blocking};

use self::index::Index;
use self::log_file::LogFile;
use super::Text;
use super::ownership::{MAX_CAPACITY_BYTES, OwnedId, Ownership, fingerprint};
use super::state_directory::StateError;
use crate::base::clock::Time;
use crate::base::crypto::Digest;
use crate::base::metrics;
use crate::denial::Denial;

pub(super) struct Owners {
    index: Arc<Mutex<Index>>,
    log_file: Arc<tokio::sync::Mutex<LogFile>>,
}

impl Owners {
    pub fn open(state_dir: &Path, capacity_bytes: usize, now: Time) -> Result<Self, StateError> {
        let mut index = Index::new(capacity_bytes.min(MAX_CAPACITY_BYTES));
        let log_file = LogFile::load(state_dir.join("owners.jsonl"), &mut index, now)?;
        Ok(Self { index: Arc::new(index.into()), log_file: Arc::new(log_file.into()) })
    }

    pub async fn claim(
        &self,
        id: OwnedId,
        owner: Digest,
        origin: Option<Text>,
        now: Time,
    ) -> Result<Ownership, Denial> {
        let (ownership, is_changed) =
            self.index.lock().claim(id, fingerprint(owner), origin, now.unix())?;
        if is_changed {
            self.flush().await;
        }
        Ok(ownership)
    }

    pub fn use_id(&self, id: OwnedId, caller: Digest, now: Time) -> Ownership {
        self.index.lock().use_id(id, fingerprint(caller), now.unix())
    }

    pub async fn release(&self, id: OwnedId, owner: Digest) -> bool {
        let is_changed = self.index.lock().release(fingerprint(id.digest), fingerprint(owner));
        if is_changed {
            self.flush().await;
        }
        is_changed
    }

    pub fn is_owned(&self, id: Digest, owner: Digest, now: Time) -> bool {
        self.index.lock().is_owned(fingerprint(id), fingerprint(owner), now.unix())
    }

    /// Removes the expired ids of one shard, and starts a write if one is needed.
    pub fn maintain(&self, now: Time) {
        let mut index = self.index.lock();
        index.sweep(now.unix());
        OWNED_IDS.set(index.len() as i64);
        drop(index);
        if let Ok(log_file) = Arc::clone(&self.log_file).try_lock_owned() {
            self.start_write(log_file);
        }
    }

    /// Waits until all changes so far are written, for [`WRITE_TIMEOUT`] at most.
    pub async fn flush(&self) {
        let write = async {
            if let Some(task) = self.start_write(Arc::clone(&self.log_file).lock_owned().await) {
                drop(task.await);
            }
        };
        drop(Box::pin(tokio::time::timeout(WRITE_TIMEOUT, write)).await);
    }

    fn start_write(&self, mut log_file: OwnedMutexGuard<LogFile>) -> Option<JoinHandle<()>> {
        if !log_file.is_write_due(&self.index.lock()) {
            return None;
        }
        let index = Arc::clone(&self.index);
        Some(spawn_blocking(move || log_file.write(&index)))
    }
}

static OWNED_IDS: LazyLock<IntGauge> = LazyLock::new(|| {
    metrics::gauge("toolgate_owned_ids", "Sessions and tasks whose owner is remembered in memory.")
});

/// Shorter than the timeouts in the shipped Envoy config.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
