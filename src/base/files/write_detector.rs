//! Detects that a file is still open for writing, since a partial file can be valid and allow more.
//!
//! No single source sees every writer, so three are combined:
//! - `/proc` lists the descriptors of processes that this one may inspect.
//! - inotify reports any local process, in any container, from the time that a watch is added.
//! - A file of another user that changed before its watch was added must first stay unchanged.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::Files;
use crate::base::{Map, Set};

/// Why a file must not be loaded yet.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PendingWrite {
    #[error("`{}` is open for writing in process {pid}", path.display())]
    OpenInProcess { path: PathBuf, pid: u32 },
    #[error("`{}` was written to and has not been closed", path.display())]
    NotClosed { path: PathBuf },
    #[error("`{}` was modified by another user less than {} s ago", path.display(), QUIET_PERIOD.as_secs())]
    RecentlyModified { path: PathBuf },
}

pub struct WriteDetector {
    /// `None` if the user's limit on inotify instances is reached.
    inotify: Option<OwnedFd>,
    /// When each file's watch descriptor was added.
    watched_since: Map<i32, SystemTime>,
    /// Files that were created or modified, and not closed since.
    unclosed: Set<EventTarget>,
}

/// A watch descriptor and, for a directory's watch, the name of a file in it.
type EventTarget = (i32, Option<OsString>);

impl WriteDetector {
    /// Starts to watch `files`.
    pub fn new(files: &Files) -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        let inotify = inotify.inspect_err(|error| {
            tracing::warn!(cause = %error, "inotify is unavailable, so a writer in another container may go undetected");
        });
        let mut detector =
            Self { inotify: inotify.ok(), watched_since: Map::default(), unclosed: Set::default() };
        for path in files.paths() {
            detector.add_watches(path);
        }
        detector
    }

    /// Checks every regular file in `files`, and watches those that are new.
    pub fn check_files(&mut self, files: &Files) -> Result<(), PendingWrite> {
        self.read_events();
        let mut paths_by_inode = Map::default();
        let mut result = Ok(());
        for path in files.paths() {
            let targets = self.add_watches(path);
            if let Some(metadata) = fs::metadata(path).ok().filter(Metadata::is_file) {
                paths_by_inode.insert((metadata.dev(), metadata.ino()), path);
                result = result.and_then(|()| self.check_file(path, &metadata, &targets));
            }
        }
        find_writing_process(&paths_by_inode).map_or(result, Err)
    }

    /// Consumes the queued inotify events. Call it regularly, so that the queue does not overflow.
    pub fn read_events(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        // A link is created without being opened, and so is never closed.
        let mut created = Set::default();
        while let Ok(event) = reader.next() {
            let name = event.file_name().map(|name| OsString::from_vec(name.to_bytes().into()));
            let (target, flags) = ((event.wd(), name), event.events());
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                self.unclosed.clear();
                self.watched_since.clear();
            } else if flags == ReadFlags::CREATE {
                created.insert(target);
            } else if flags == ReadFlags::MODIFY
                || (flags == ReadFlags::OPEN && created.remove(&target))
            {
                self.unclosed.insert(target);
            } else if !flags.contains(ReadFlags::OPEN) {
                // The file was closed, renamed, replaced or deleted.
                self.unclosed.remove(&target);
            }
            if flags.contains(ReadFlags::IGNORED) {
                self.watched_since.remove(&event.wd());
            }
        }
    }

    fn check_file(
        &self,
        path: &Path,
        metadata: &Metadata,
        targets: &[EventTarget],
    ) -> Result<(), PendingWrite> {
        if targets.iter().any(|target| self.unclosed.contains(target)) {
            return Err(PendingWrite::NotClosed { path: path.to_owned() });
        }
        let Ok(modified_at) = metadata.modified() else { return Ok(()) };
        let is_own_file = metadata.uid() == rustix::process::geteuid().as_raw();
        let was_watched = targets.iter().any(|(watch, _)| {
            self.watched_since.get(watch).is_some_and(|&since| since < modified_at)
        });
        if !is_own_file && !was_watched && modified_at.elapsed().is_ok_and(|age| age < QUIET_PERIOD)
        {
            return Err(PendingWrite::RecentlyModified { path: path.to_owned() });
        }
        Ok(())
    }

    /// Watches a directory, or a file and its directory. Returns the targets of the file's events.
    #[expect(clippy::disallowed_methods, reason = "compared with modification times of files")]
    fn add_watches(&mut self, path: &Path) -> Vec<EventTarget> {
        let mut targets = Vec::new();
        let (Some(inotify), Ok(path)) = (&self.inotify, path.canonicalize()) else {
            return targets;
        };
        if path.is_dir() {
            inotify::add_watch(inotify, &path, DIRECTORY_EVENTS).ok();
            return targets;
        }
        if let Ok(watch) = inotify::add_watch(inotify, &path, FILE_EVENTS) {
            self.watched_since.entry(watch).or_insert_with(SystemTime::now);
            targets.push((watch, None));
        }
        if let Some(directory) = path.parent()
            && let Ok(watch) = inotify::add_watch(inotify, directory, DIRECTORY_EVENTS)
        {
            targets.push((watch, path.file_name().map(ToOwned::to_owned)));
        }
        targets
    }
}

/// Searches other processes' descriptors. `paths_by_inode` is keyed by device and inode number.
fn find_writing_process(paths_by_inode: &Map<(u64, u64), &Path>) -> Option<PendingWrite> {
    let list_directory = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten();
    list_directory(Path::new("/proc")).find_map(|process| {
        let pid = process.file_name().to_str()?.parse().ok()?;
        if pid == std::process::id() {
            return None;
        }
        list_directory(&process.path().join("fd")).find_map(|descriptor| {
            let path = paths_by_inode.get(&get_writable_inode(&descriptor.path())?)?;
            Some(PendingWrite::OpenInProcess { path: path.to_path_buf(), pid })
        })
    })
}

/// The inode behind `/proc/PID/fd/N`, if it is a file that was opened for writing.
fn get_writable_inode(link: &Path) -> Option<(u64, u64)> {
    // Sockets and pipes have targets such as `socket:[1]`. The link's mode is the access mode.
    if !fs::read_link(link).ok()?.is_absolute() || link.symlink_metadata().ok()?.mode() & 0o200 == 0
    {
        return None;
    }
    link.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

const QUIET_PERIOD: Duration = Duration::from_secs(2);
const FILE_EVENTS: WatchFlags = WatchFlags::MODIFY.union(WatchFlags::CLOSE_WRITE);
/// Without `MODIFY`, which each write to an audit file in the same directory would cause.
const DIRECTORY_EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::OPEN)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::DELETE);

/// `/proc` is not searched for this process, so these tests exercise inotify alone.
#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;

    use super::*;

    #[test]
    fn inotify_reports_a_modified_or_created_file_until_it_is_closed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("data.yaml");
        fs::write(&path, "a: 1\n").unwrap();
        let mut files = Files::beside(&path);
        files.text(&path).unwrap();
        let mut detector = WriteDetector::new(&files);
        assert_eq!(detector.check_files(&files), Ok(()));

        for is_recreated in [false, true] {
            if is_recreated {
                fs::remove_file(&path).unwrap();
            }
            let mut file = File::create(&path).unwrap();
            file.write_all(b"a: 2\n").unwrap();
            let expected = Err(PendingWrite::NotClosed { path: path.clone() });
            assert_eq!(detector.check_files(&files), expected);
            files.text(&path).unwrap();
            assert_eq!(detector.check_files(&files), expected);
            drop(file);
            assert_eq!(detector.check_files(&files), Ok(()));
        }

        let source = directory.path().join("source");
        fs::rename(&path, &source).unwrap();
        fs::hard_link(&source, &path).unwrap();
        assert_eq!(detector.check_files(&files), Ok(()));
    }
}
