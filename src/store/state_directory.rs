//! The exclusive lock on `state_dir`.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::base::crypto::{Digest, random};
use crate::base::files::creating;

#[derive(Debug, thiserror::Error)]
pub(super) enum StateError {
    #[error(
        "`state_dir` `{}` is in use by another toolgate process; stop that process, or give each process its own `state_dir` and a shared `store`",
        .0.display()
    )]
    Locked(PathBuf),
    #[error("cannot lock `{}`: {source}; put `state_dir` on a file system with `flock`", path.display())]
    Lock { path: PathBuf, source: io::Error },
    #[error("cannot read `{}`: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot read `{}`: format {version} needs a newer toolgate", path.display())]
    UnsupportedVersion { path: PathBuf, version: u32 },
}

/// Held by the one process that serves from a `state_dir`, until it is released or dropped.
pub(super) struct StateLock(Option<File>);

impl StateLock {
    pub fn acquire(state_dir: &Path) -> Result<Self, StateError> {
        if is_empty(state_dir) {
            tracing::warn!(
                state_dir = %state_dir.display(),
                "`state_dir` is empty; unless this is the first start, its removed agents, revocations and sessions are lost, so keep it on a persistent volume"
            );
        }
        let path = state_dir.join("serve.lock");
        let file = fs::create_dir_all(state_dir)
            .and_then(|()| creating().write(true).open(&path))
            .or_else(|error| File::open(&path).map_err(|_| error));
        let file = match file {
            Ok(file) => file,
            // Without writable state, the embedded store denies whatever two processes could repeat.
            Err(error) => {
                tracing::warn!(cause = %error, "cannot create `serve.lock` under `state_dir`");
                return Ok(Self(None));
            }
        };
        match file.try_lock() {
            Ok(()) => Ok(Self(Some(file))),
            Err(TryLockError::WouldBlock) => Err(StateError::Locked(state_dir.to_owned())),
            Err(TryLockError::Error(source)) => Err(StateError::Lock { path, source }),
        }
    }

    /// Identifies this directory: the value is the same after a restart, and differs for a copy.
    pub fn get_directory_id(&self) -> Digest {
        let Some(metadata) = self.0.as_ref().and_then(|file| file.metadata().ok()) else {
            return Digest(random());
        };
        // Without a birth time, the modification time serves: the file is never written.
        let time = metadata.created().or_else(|_| metadata.modified()).ok();
        let nanoseconds = time.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
        let nanoseconds = nanoseconds.unwrap_or_default().as_nanos();
        Digest::of(format!("{} {nanoseconds}", metadata.ino()).as_bytes())
    }

    pub fn release(&self) {
        // Closing the file is not enough while a forked child still has its descriptor.
        drop(self.0.as_ref().map(File::unlock));
    }
}

impl Drop for StateLock {
    fn drop(&mut self) {
        self.release();
    }
}

fn is_empty(directory: &Path) -> bool {
    let mut entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.all(|entry| entry.file_name() == "lost+found")
}
