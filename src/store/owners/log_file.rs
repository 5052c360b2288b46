//! `owners.jsonl`: an append-only log of ownership changes, compacted from the in-memory index.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::index::{Entry, Index};
use crate::base::clock::Time;
use crate::base::crypto::{base64url, from_base64url};
use crate::base::files::write_private_with;
use crate::store::Text;
use crate::store::ownership::Fingerprint;
use crate::store::state_directory::StateError;

pub(super) struct LogFile {
    path: PathBuf,
    /// `None` until the first compaction, and after a failed write.
    file: Option<File>,
    compaction_threshold_bytes: u64,
    /// Set while writes fail.
    retry_at: Option<Instant>,
}

/// The state of one id. The last record of an id is current.
#[derive(Serialize, Deserialize)]
struct Record {
    v: u32,
    id: String,
    /// `None` if the id was released or evicted.
    entry: Option<StoredEntry>,
}

#[derive(Serialize, Deserialize)]
struct StoredEntry {
    owner: String,
    expires: i64,
    sequence: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    origin: Option<Text>,
}

#[derive(Deserialize)]
struct RecordVersion {
    v: u32,
}

impl LogFile {
    /// Reads the file at `path` into `index`. Damaged lines are skipped, since appends are not
    /// synced and a power cut can leave any bytes.
    pub fn load(path: PathBuf, index: &mut Index, now: Time) -> Result<Self, StateError> {
        let log_file = Self { path, file: None, compaction_threshold_bytes: 0, retry_at: None };
        if !log_file.path.exists() {
            return Ok(log_file);
        }
        let read_error = |source| StateError::Read { path: log_file.path.clone(), source };
        let mut damaged_line_count = 0_usize;
        for line in BufReader::new(File::open(&log_file.path).map_err(read_error)?).split(b'\n') {
            let line = line.map_err(read_error)?;
            if let Some((id, entry)) = decode_record(&line) {
                index.restore(id, entry.filter(|entry| now.unix() < entry.expires));
            } else if let Ok(RecordVersion { v: version }) = serde_json::from_slice(&line)
                && version != FORMAT_VERSION
            {
                return Err(StateError::UnsupportedVersion { path: log_file.path, version });
            } else {
                damaged_line_count += 1;
            }
        }
        if damaged_line_count > 0 {
            tracing::warn!(
                damaged_line_count,
                "skipped damaged lines of `owners.jsonl`; their sessions and tasks are denied"
            );
        }
        index.mark_all_unwritten();
        Ok(log_file)
    }

    pub fn is_write_due(&self, index: &Index) -> bool {
        index.has_unwritten_changes() && self.retry_at.is_none_or(|time| time <= Instant::now())
    }

    /// Writes the changes of `index`. After a failure, the next call rewrites the whole file.
    pub fn write(&mut self, index: &Mutex<Index>) {
        let Err(error) = self.try_write(index) else {
            self.retry_at = None;
            return;
        };
        index.lock().mark_all_unwritten();
        if self.retry_at.replace(Instant::now() + RETRY_INTERVAL).is_none() {
            tracing::error!(
                cause = %error,
                "cannot write `owners.jsonl` under `state_dir`; a restart would end new sessions and tasks"
            );
        }
    }

    fn try_write(&mut self, index: &Mutex<Index>) -> io::Result<()> {
        let unwritten_ids = index.lock().take_unwritten_ids();
        let (Some(mut file), Some(ids)) = (self.file.take(), unwritten_ids) else {
            return self.compact(index);
        };
        let mut writer = BufWriter::new(&file);
        for id in ids {
            let entry = index.lock().get(id).cloned();
            write_record(&mut writer, id, entry)?;
        }
        writer.into_inner()?;
        if file.stream_position()? > self.compaction_threshold_bytes {
            index.lock().mark_all_unwritten();
        }
        self.file = Some(file);
        Ok(())
    }

    fn compact(&mut self, index: &Mutex<Index>) -> io::Result<()> {
        let mut file = write_private_with(&self.path, |file| {
            let mut writer = BufWriter::new(file);
            for shard_index in 0..=u8::MAX {
                let shard = index.lock().shard(shard_index).clone();
                for (id, entry) in shard {
                    write_record(&mut writer, id, Some(entry))?;
                }
            }
            writer.flush()
        })?;
        self.compaction_threshold_bytes = 2 * file.stream_position()? + MIN_COMPACTION_BYTES;
        self.file = Some(file);
        Ok(())
    }
}

fn write_record(writer: &mut impl Write, id: Fingerprint, entry: Option<Entry>) -> io::Result<()> {
    let entry = entry.map(|Entry { owner, expires, sequence, origin }| StoredEntry {
        owner: base64url(owner),
        expires,
        sequence,
        origin,
    });
    serde_json::to_writer(&mut *writer, &Record { v: FORMAT_VERSION, id: base64url(id), entry })?;
    writer.write_all(b"\n")
}

/// Returns `None` unless `line` is a valid record of [`FORMAT_VERSION`].
fn decode_record(line: &[u8]) -> Option<(Fingerprint, Option<Entry>)> {
    let Ok(Record { v: FORMAT_VERSION, id, entry }) = serde_json::from_slice(line) else {
        return None;
    };
    let id = decode_fingerprint(&id)?;
    let Some(StoredEntry { owner, expires, sequence, origin }) = entry else {
        return Some((id, None));
    };
    Some((id, Some(Entry { owner: decode_fingerprint(&owner)?, expires, sequence, origin })))
}

fn decode_fingerprint(text: &str) -> Option<Fingerprint> {
    from_base64url(text)?.try_into().ok()
}

const FORMAT_VERSION: u32 = 1;
const MIN_COMPACTION_BYTES: u64 = 256 << 10;
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
