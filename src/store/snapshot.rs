//! Files that carry in-memory state from a clean shutdown to the next start.
//!
//! A snapshot that is used twice would make the proofs and grants spent in between valid again.
//! So it is deleted when it is read, and a copy of it is ignored.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::files::write_private_with;

#[derive(Serialize, Deserialize)]
struct SnapshotFile<T> {
    version: u32,
    file_id: FileId,
    content: T,
}

/// Differs between a file and its copy.
#[derive(PartialEq, Serialize, Deserialize)]
struct FileId {
    inode: u64,
    created: Option<SystemTime>,
}

impl FileId {
    fn from_file(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { inode: metadata.ino(), created: metadata.created().ok() })
    }
}

/// Writes `content` to `path`, and logs a failure.
pub(super) fn save(path: &Path, content: impl Serialize) {
    let write = |file: &File| {
        let file_id = FileId::from_file(file)?;
        let mut writer = BufWriter::new(file);
        let stored = SnapshotFile { version: FORMAT_VERSION, file_id, content };
        serde_json::to_writer(&mut writer, &stored)?;
        writer.flush()
    };
    if let Err(error) = write_private_with(path, write) {
        tracing::error!(path = %path.display(), cause = %error, "cannot write a snapshot");
    }
}

/// Deletes the snapshot at `path`, and returns its content if it is valid.
pub(super) fn take<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let file = unlink(path)?;
    let stored = serde_json::from_reader::<_, SnapshotFile<T>>(BufReader::new(&file)).ok();
    let valid = stored.filter(|stored| {
        stored.version == FORMAT_VERSION
            && FileId::from_file(&file).is_ok_and(|file_id| file_id == stored.file_id)
    });
    if valid.is_none() {
        tracing::warn!(
            path = %path.display(),
            "ignored a snapshot that is damaged, of another version or a copy"
        );
    }
    valid.map(|stored| stored.content)
}

/// Returns the open file once its deletion is durable.
pub(super) fn unlink(path: &Path) -> Option<File> {
    let (file, directory) = (File::open(path).ok()?, path.parent()?);
    if let Err(error) = fs::remove_file(path).and_then(|()| File::open(directory)?.sync_all()) {
        tracing::warn!(path = %path.display(), cause = %error, "ignored a snapshot that cannot be deleted");
        return None;
    }
    Some(file)
}

const FORMAT_VERSION: u32 = 1;
