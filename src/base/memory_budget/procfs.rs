//! Reads memory limits and usage from Linux's `/proc` and cgroup file systems.

use std::fs;
use std::path::{Path, PathBuf};

/// The process's anonymous resident memory, which the kernel cannot reclaim.
pub(super) fn read_resident_bytes() -> Option<usize> {
    read_kib_field("/proc/self/status", "RssAnon:")
}

pub(super) fn read_machine_bytes() -> Option<usize> {
    read_kib_field("/proc/meminfo", "MemTotal:")
}

/// The lowest memory limit of the process's cgroup and its ancestors, in v1 or v2.
/// `process_directory` is `/proc/self`, except in tests.
pub(super) fn read_cgroup_limit(process_directory: &Path) -> Option<usize> {
    let memberships = fs::read_to_string(process_directory.join("cgroup")).ok()?;
    let mountinfo = fs::read(process_directory.join("mountinfo")).ok()?;
    let mountinfo = String::from_utf8_lossy(&mountinfo);
    let mounts = mountinfo.lines().filter_map(CgroupMount::parse);
    mounts.filter_map(|mount| mount.read_limit(&memberships)).min()
}

/// A mounted cgroup hierarchy that can have the memory controller.
struct CgroupMount {
    is_v2: bool,
    /// The cgroup that appears at `mount_point`. In a container it is not `/`.
    root: PathBuf,
    mount_point: PathBuf,
}

impl CgroupMount {
    /// Parses a line of `mountinfo`; see proc_pid_mountinfo(5).
    fn parse(line: &str) -> Option<Self> {
        let (mount_fields, filesystem_fields) = line.split_once(" - ")?;
        let is_v2 = match filesystem_fields.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => true,
            ["cgroup", _, options] if has_memory_controller(options) => false,
            _ => return None,
        };
        let unescape = |path: &str| path.replace("\\040", " ").replace("\\134", "\\").into();
        let mut paths = mount_fields.split(' ').skip(3).map(unescape);
        Some(Self { is_v2, root: paths.next()?, mount_point: paths.next()? })
    }

    /// `memberships` is the content of `/proc/self/cgroup`.
    fn read_limit(&self, memberships: &str) -> Option<usize> {
        let cgroup = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let is_match = if self.is_v2 {
                controllers.is_empty()
            } else {
                has_memory_controller(controllers)
            };
            is_match.then_some(Path::new(path))
        })?;
        let ancestors = cgroup.strip_prefix(&self.root).ok()?.ancestors();
        let directories = ancestors.map(|ancestor| self.mount_point.join(ancestor));
        directories.filter_map(|directory| self.read_directory_limit(&directory)).min()
    }

    fn read_directory_limit(&self, directory: &Path) -> Option<usize> {
        let read_limit = |name, prefix| read_field(&directory.join(name), prefix);
        let limits = if self.is_v2 {
            [read_limit("memory.max", ""), read_limit("memory.high", "")]
        } else {
            // The second includes ancestors above the mount's root.
            [
                read_limit("memory.limit_in_bytes", ""),
                read_limit("memory.stat", "hierarchical_memory_limit "),
            ]
        };
        limits.into_iter().flatten().min()
    }
}

fn has_memory_controller(list: &str) -> bool {
    list.split(',').any(|name| name == "memory")
}

fn read_kib_field(path: &str, prefix: &str) -> Option<usize> {
    read_field(Path::new(path), prefix)?.checked_mul(1024)
}

/// The number after `prefix` on the first line that starts with it. `max` gives `None`.
fn read_field(path: &Path, prefix: &str) -> Option<usize> {
    let text = fs::read_to_string(path).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(prefix))?;
    value.split_whitespace().next()?.parse().ok()
}
