//! The file in `state_dir` that holds the last `seq` and `hash` written to an audit file.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::chain::Head;
use crate::base::crypto::Digest;
use crate::base::files::creating;

pub(super) struct HeadRecord(File);

impl HeadRecord {
    /// Opens the record of `audit_file` for writing, and creates it if it is missing.
    pub fn create(audit_file: &Path, state_dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(state_dir)?;
        creating().read(true).write(true).open(find_head_file(audit_file, state_dir)?).map(Self)
    }

    pub fn open(head_file: &Path) -> io::Result<Self> {
        File::open(head_file).map(Self)
    }

    /// Returns `None` if nothing has been recorded, or the record has another version.
    pub fn read_head(&self) -> Option<Head> {
        let mut bytes = [0; RECORD_BYTES];
        self.0.read_exact_at(&mut bytes, 0).ok()?;
        let (seq, hash) = bytes.strip_prefix(&[VERSION])?.split_first_chunk()?;
        Some(Head { seq: u64::from_be_bytes(*seq), hash: Digest(hash.try_into().ok()?) })
    }

    pub fn write_head(&self, head: Head) -> io::Result<()> {
        let mut bytes = [VERSION; RECORD_BYTES];
        let fields = head.seq.to_be_bytes().into_iter().chain(head.hash.0);
        bytes.iter_mut().skip(1).zip(fields).for_each(|(slot, byte)| *slot = byte);
        self.0.write_all_at(&bytes, 0)
    }
}

/// Returns the path that the head record of `audit_file` has, whether or not it exists.
pub fn find_head_file(audit_file: &Path, state_dir: &Path) -> io::Result<PathBuf> {
    let name = Digest::of(fs::canonicalize(audit_file)?.as_os_str().as_encoded_bytes()).short();
    Ok(state_dir.join(format!("audit-{name}.head")))
}

const VERSION: u8 = 1;
const RECORD_BYTES: usize = 1 + 8 + 32;
