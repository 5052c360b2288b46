//! Where lines go: a file that is resumed after a restart and reopened after rotation, or a stream.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::chain::{Head, Sealed};
use super::head_record::HeadRecord;
use super::record::Damage;
use crate::base::files::creating;

pub(super) struct Sink {
    out: File,
    is_pipe: bool,
    log: Option<Log>,
    /// Where the chain stood when the sink was opened.
    pub head: Option<Head>,
    /// The end of the file, if a crash damaged it. It has been removed from the file.
    pub damage: Option<Damage>,
}

/// What is known of a regular file.
struct Log {
    path: PathBuf,
    inode: (u64, u64),
    length: u64,
    /// Holds the chain's head, for when the file is rotated away while toolgate is down.
    head_record: HeadRecord,
}

impl Sink {
    pub fn is_stream(&self) -> bool {
        self.log.is_none()
    }

    pub fn open(path: Option<&Path>, state_dir: &Path) -> Result<Self, String> {
        let stream = |out: File| {
            let is_pipe = out.metadata().is_ok_and(|file| file.file_type().is_fifo());
            Self { out, is_pipe, log: None, head: None, damage: None }
        };
        let Some(path) = path.filter(|path| *path != "/dev/stdout") else {
            let out = io::stdout()
                .as_fd()
                .try_clone_to_owned()
                .map_err(|error| format!("cannot use standard output: {error}"))?;
            return Ok(stream(out.into()));
        };
        let failed =
            |error: io::Error| format!("cannot open the audit file `{}`: {error}", path.display());
        if fs::metadata(path).is_ok_and(|file| !file.is_file()) {
            return File::options().append(true).open(path).map(stream).map_err(failed);
        }
        let (out, inode, length) = open_log(path).map_err(failed)?;
        let (last, torn) = tail(&out, length).map_err(failed)?;
        let in_file =
            last.map(|line| Sealed::read(line.trim_end()).map(|sealed| sealed.head).ok_or(()));
        let not_ours = || {
            format!(
                "`{}` does not end with a line of toolgate's; move it away, or choose another `audit.file`",
                path.display()
            )
        };
        let in_file = in_file.transpose().map_err(|()| not_ours())?;
        let data = torn.iter().filter(|&&byte| byte != 0);
        let starts_as_line = data.zip(b"{\"v\":").all(|(own, expected)| own == expected);
        if !(starts_as_line || (in_file.is_some() && torn.contains(&0))) {
            return Err(not_ours());
        }

        let head_record = HeadRecord::create(path, state_dir).map_err(|error| {
            format!(
                "cannot write under `{}`: {error}; set `state_dir` to a writable folder",
                state_dir.display()
            )
        })?;
        let length = length - torn.len() as u64;
        let marked = head_record.read_head();
        // A file with no whole line may follow a rotated one, so its first `seq` is unknown.
        let lost_lines =
            marked.zip(in_file).map_or(0, |(marked, last)| marked.seq.saturating_sub(last.seq));
        if !torn.is_empty() {
            out.set_len(length).map_err(failed)?;
            tracing::warn!(
                path = %path.display(),
                damaged_bytes = torn.len(),
                lost_lines,
                "the end of the audit file is damaged; a `torn` line records it"
            );
        }
        Ok(Self {
            out,
            is_pipe: false,
            log: Some(Log { path: path.to_owned(), inode, length, head_record }),
            // If the file's end was cut off, going on from the head record leaves the gap for all to see.
            head: marked.into_iter().chain(in_file).max_by_key(|head| head.seq),
            damage: (!torn.is_empty()).then_some(Damage { bytes: torn, lost_lines }),
        })
    }

    /// Follows a rotation. Returns whether the next line will be the first of its file.
    pub fn prepare(&mut self) -> io::Result<bool> {
        let Some(log) = &mut self.log else { return Ok(false) };
        match fs::metadata(&log.path) {
            Ok(file) if (file.dev(), file.ino()) == log.inode => log.length = file.len(),
            _ => (self.out, log.inode, log.length) = open_log(&log.path)?,
        }
        Ok(log.length == 0)
    }

    /// Writes what it can, and takes that off the front of `bytes`.
    pub fn write(&mut self, bytes: &mut &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.out.write(if self.is_pipe { untearable(bytes) } else { bytes }) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(count) => *bytes = bytes.get(count..).unwrap_or_default(),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Whether the file was moved or emptied since [`Sink::prepare`], as is done to free a full disk.
    pub fn was_rotated(&self) -> bool {
        self.log.as_ref().is_some_and(|log| {
            !fs::metadata(&log.path)
                .is_ok_and(|file| (file.dev(), file.ino()) == log.inode && file.len() >= log.length)
        })
    }

    /// Takes a partly written batch off a file that has been rotated away.
    pub fn take_back(&self) {
        if let Some(log) = self
            .log
            .as_ref()
            .filter(|log| self.out.metadata().is_ok_and(|file| file.len() > log.length))
        {
            drop(self.out.set_len(log.length));
        }
    }

    pub fn mark(&self, head: Head) {
        if let Some(log) = &self.log {
            // The log itself is authoritative, and a stale head record yields to it.
            drop(log.head_record.write_head(head));
        }
    }
}

/// The first lines, as many as a pipe takes whole or not at all. The next process to write to the
/// pipe could not mend a piece of a line, and its own first line would be joined to it.
fn untearable(lines: &[u8]) -> &[u8] {
    let Some(most) = lines.get(..PIPE_BUF) else { return lines };
    let end = memchr::memrchr(b'\n', most).or_else(|| memchr::memchr(b'\n', lines));
    end.and_then(|end| lines.get(..=end)).unwrap_or(lines)
}

fn open_log(path: &Path) -> io::Result<(File, (u64, u64), u64)> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = creating().read(true).append(true).open(path)?;
    file.try_lock().map_err(|_| {
        io::Error::other("another toolgate is writing to it; give each its own file")
    })?;
    let metadata = file.metadata()?;
    Ok((file, (metadata.dev(), metadata.ino()), metadata.len()))
}

/// The last whole line that has no NUL byte, and the bytes after it.
fn tail(file: &File, length: u64) -> io::Result<(Option<String>, Vec<u8>)> {
    let mut window = 4096;
    loop {
        let start = length.saturating_sub(window);
        let mut bytes = vec![0; usize::try_from(length - start).map_err(io::Error::other)?];
        file.read_exact_at(&mut bytes, start)?;
        let mut end = bytes.len();
        // The window's first line may have begun before it.
        let lines = bytes.split_inclusive(|&byte| byte == b'\n').skip(usize::from(start > 0));
        for line in lines.collect::<Vec<_>>().into_iter().rev() {
            if line.ends_with(b"\n") && !line.contains(&0) {
                let line = String::from_utf8_lossy(line).into_owned();
                return Ok((Some(line), bytes.split_off(end)));
            }
            end -= line.len();
        }
        if start == 0 {
            return Ok((None, bytes));
        }
        window *= 4;
    }
}

const PIPE_BUF: usize = 4096;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pipe_gets_whole_lines_that_it_takes_in_one_step() {
        for (line, count, taken) in
            [(1000, 4, 4000), (1000, 5, 4000), (1024, 9, 4096), (5000, 2, 5000)]
        {
            let lines = format!("{}\n", "x".repeat(line - 1)).repeat(count);
            assert_eq!(untearable(lines.as_bytes()).len(), taken);
        }
    }
}
