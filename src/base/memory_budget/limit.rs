//! The process's memory limit, and the fraction of it that each long-lived table may use.

use std::path::Path;

use super::{CONNECTION_BYTES, procfs};

/// The maximum resident memory of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLimit {
    bytes: usize,
}

impl MemoryLimit {
    pub const fn from_bytes(bytes: usize) -> Self {
        Self { bytes }
    }

    /// The cgroup's limit. Without one, 1 GiB or `minimum_default_bytes`, whichever is larger.
    /// The result never exceeds the machine's memory.
    pub fn detect(minimum_default_bytes: usize) -> Self {
        let machine_bytes = procfs::read_machine_bytes().unwrap_or(usize::MAX);
        // cgroup v1 reports "unlimited" as a very large number.
        let cgroup_bytes =
            procfs::read_cgroup_limit(Path::new("/proc/self")).filter(|&bytes| bytes < 1 << 60);
        let bytes = cgroup_bytes.unwrap_or(DEFAULT_BYTES.max(minimum_default_bytes));
        Self::from_bytes(bytes.min(machine_bytes))
    }

    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// For the table of consent requests and grants.
    pub fn consent_bytes(self) -> usize {
        self.bytes / 16
    }

    /// For the DPoP replay store.
    pub fn replay_bytes(self) -> usize {
        self.bytes / 32 * 3
    }

    /// For the owners of sessions and tasks.
    pub fn ownership_bytes(self) -> usize {
        self.bytes / 16
    }

    /// The upper bound of the token cache's default size.
    pub fn token_cache_bytes(self) -> usize {
        self.bytes / 16
    }

    /// The default of `proxy.max_buffered_mib`, in bytes. The largest list fits in the minimum.
    pub fn default_buffer_bytes(self) -> usize {
        (self.bytes / 4).clamp(48 << 20, 256 << 20)
    }

    /// The default of `proxy.max_connections`.
    pub fn default_connection_count(self) -> usize {
        (self.bytes / 4 / CONNECTION_BYTES).min(10_000)
    }
}

impl Default for MemoryLimit {
    fn default() -> Self {
        Self::from_bytes(DEFAULT_BYTES)
    }
}

pub(super) const DEFAULT_BYTES: usize = 1 << 30;
