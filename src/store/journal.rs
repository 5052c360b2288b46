//! A file of JSON lines under `state_dir`, each on the disk before it counts.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::files::write_private;

/// The right to write one journal, which one process holds at a time.
pub(super) struct Journal {
    path: PathBuf,
    file: File,
    _lock: File,
    pub lines: usize,
}

impl Journal {
    /// What the journal holds, without taking it. One that does not exist is empty.
    pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>, String> {
        let unreadable = |cause: String| format!("cannot read `{}`: {cause}", path.display());
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read.map_err(|error| unreadable(error.to_string()))?,
        };
        let mut records = Vec::new();
        let line_count = bytes.split_inclusive(|&byte| byte == b'\n').count();
        for (line, number) in bytes.split_inclusive(|&byte| byte == b'\n').zip(1..) {
            let record = serde_json::from_slice(line).and_then(|Line::<Version> { v, .. }| {
                (v == FORMAT_VERSION).then(|| serde_json::from_slice::<Line<T>>(line)).transpose()
            });
            match record {
                Ok(Some(line)) => records.push(line.record),
                Ok(None) => {
                    return Err(unreadable(format!("line {number} needs a newer toolgate")));
                }
                // A crash cut the last line short, so nothing was done on the strength of it.
                Err(_) if !line.ends_with(b"\n") || line.trim_ascii().is_empty() => {}
                // A power cut left blocks of the last append unwritten.
                Err(_) if number == line_count && line.contains(&0) => {}
                Err(error) => {
                    return Err(unreadable(format!(
                        "line {number}: {error}; restore it from a backup"
                    )));
                }
            }
        }
        Ok(records)
    }

    /// Takes the journal, and writes it anew with what `compact` makes of its records.
    pub fn take<T: Serialize + DeserializeOwned>(
        path: &Path,
        compact: impl FnOnce(Vec<T>) -> Vec<T>,
    ) -> Result<Self, String> {
        let lock = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| {
            let lock = File::create(path.with_extension("lock"))?;
            lock.try_lock().map_err(|_| io::Error::other("another toolgate is using it"))?;
            Ok(lock)
        });
        let lock = lock.map_err(|error| unwritable(path, &error))?;
        let records = compact(Self::read(path)?);
        let file = encode(&records)
            .and_then(|lines| write_private(path, &lines))
            .and_then(|()| File::options().append(true).mode(0o600).open(path));
        let file = file.map_err(|error| unwritable(path, &error))?;
        Ok(Self { path: path.to_owned(), file, _lock: lock, lines: records.len() })
    }

    /// After a failure the file may end in a piece of a line, so it must be taken again.
    pub fn append<T: Serialize>(mut self, records: &[T]) -> Result<Self, String> {
        encode(records)
            .and_then(|lines| self.file.write_all(&lines))
            .and_then(|()| self.file.sync_data())
            .map_err(|error| unwritable(&self.path, &error))?;
        self.lines += records.len();
        Ok(self)
    }
}

#[derive(Serialize, Deserialize)]
struct Line<T> {
    v: u32,
    #[serde(flatten)]
    record: T,
}

#[derive(Deserialize)]
struct Version {}

fn encode<T: Serialize>(records: &[T]) -> io::Result<Vec<u8>> {
    let mut lines = Vec::new();
    for record in records {
        serde_json::to_writer(&mut lines, &Line { v: FORMAT_VERSION, record })?;
        lines.push(b'\n');
    }
    Ok(lines)
}

fn unwritable(path: &Path, error: &io::Error) -> String {
    format!("cannot write `{}`: {error}; give each toolgate a writable `state_dir`", path.display())
}

const FORMAT_VERSION: u32 = 1;
