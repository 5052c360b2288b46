//! A date on disk that no spent proof is newer than. A process that starts with its clock behind
//! would otherwise take the proofs of the one before it for new, once its clock had caught up.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, io};

use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::base::files::creating;
use crate::base::log;

pub(super) struct HighWater {
    written: Arc<AtomicI64>,
    /// Held while it is being written.
    path: Arc<Mutex<PathBuf>>,
    /// Held during `sync_data`, so that a stalled disk blocks one thread at most.
    sync_lock: Arc<Mutex<()>>,
}

impl HighWater {
    /// Returns the mark too, which is zero if none can be read.
    pub fn open(state_dir: &Path) -> (Self, i64) {
        let path = state_dir.join("proofs.newest");
        let text = fs::read_to_string(&path).unwrap_or_default();
        let time = text.strip_prefix(FORMAT).and_then(|time| time.trim().parse::<u32>().ok());
        if time.is_none() && !text.is_empty() {
            tracing::warn!("`proofs.newest` under `state_dir` is not of format 1, and is ignored");
        }
        let written = time.map_or(0, i64::from);
        (
            Self {
                written: Arc::new(written.into()),
                path: Arc::new(path.into()),
                sync_lock: Arc::default(),
            },
            written,
        )
    }

    /// Whether the mark has reached `time`. It is kept ahead, so only the first proof after a
    /// pause waits for the disk.
    pub async fn covers(&self, time: i64) -> bool {
        let is_covered = || time <= self.written.load(Relaxed);
        if !is_covered() {
            let raising = async {
                let path = Arc::clone(&self.path).lock_owned().await;
                if !is_covered() {
                    drop(self.raise(path, time).await);
                }
            };
            drop(Box::pin(tokio::time::timeout(WRITE_WITHIN, raising)).await);
        } else if time == self.written.load(Relaxed)
            && let Ok(path) = Arc::clone(&self.path).try_lock_owned()
        {
            self.raise(path, time);
        }
        is_covered()
    }

    /// Waits for a write in progress, and returns the mark on disk.
    pub async fn flush(&self) -> i64 {
        let _path = self.path.lock().await;
        self.written.load(Relaxed)
    }

    fn raise(&self, path: OwnedMutexGuard<PathBuf>, time: i64) -> JoinHandle<()> {
        let (written, sync_lock) = (Arc::clone(&self.written), Arc::clone(&self.sync_lock));
        let mark = written.load(Relaxed).max(time + SECONDS_AHEAD);
        spawn_blocking(move || match write(&path, mark) {
            Ok(file) => {
                written.store(mark, Relaxed);
                // In its own task, so that no proof waits for the device.
                if let Ok(sync_guard) = sync_lock.try_lock_owned() {
                    spawn_blocking(move || drop((file.sync_data(), sync_guard)));
                }
            }
            Err(error) if log::may_repeat() => tracing::warn!(
                cause = %error,
                "cannot write `proofs.newest` under `state_dir`, so proofs need a nonce"
            ),
            Err(_) => {}
        })
    }
}

/// In place and of one length, so that a crash leaves the old mark or the new.
fn write(path: &Path, mark: i64) -> io::Result<fs::File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = creating().write(true).open(path)?;
    file.write_all_at(format!("{FORMAT}{mark:020}\n").as_bytes(), 0)?;
    Ok(file)
}

const FORMAT: &str = "1 ";
/// A restart is blind for this long anyway.
const SECONDS_AHEAD: i64 = 2;
/// Shorter than the ext_authz timeout in the shipped Envoy config.
const WRITE_WITHIN: Duration = Duration::from_secs(1);
