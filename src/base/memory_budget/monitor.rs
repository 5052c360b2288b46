//! Measures resident memory, and returns free memory to the operating system.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use super::{BUDGET, MemoryLimit, procfs};
use crate::base::metrics;

/// Applies `limit` to the process's budget, and starts the thread that monitors it. Call it once.
pub fn spawn_monitor(limit: MemoryLimit) -> io::Result<()> {
    BUDGET.limit.store(limit.bytes(), Relaxed);
    let to_gauge_value = |bytes: usize| i64::try_from(bytes).unwrap_or(i64::MAX);
    metrics::gauge("toolgate_memory_limit_bytes", "The size of the memory budget.")
        .set(to_gauge_value(limit.bytes()));
    let reserved_gauge = metrics::gauge(
        "toolgate_memory_reserved_bytes",
        "Memory reserved for connections, bodies and their evaluation.",
    );
    let resident_bytes = purge_and_measure();
    if resident_bytes > limit.bytes() / 2 {
        tracing::warn!(
            resident_bytes,
            limit_bytes = limit.bytes(),
            "the config uses more than half of the memory budget, so large requests may be shed; raise the container's limit or `memory_limit_mib`"
        );
    }
    let monitor = move || {
        let mut purged_at = Instant::now();
        loop {
            thread::sleep(SAMPLE_INTERVAL);
            let is_under_pressure =
                procfs::read_resident_bytes().is_some_and(|bytes| bytes > limit.bytes() / 2);
            if is_under_pressure || purged_at.elapsed() >= PURGE_INTERVAL {
                purge_and_measure();
                purged_at = Instant::now();
            }
            reserved_gauge.set(to_gauge_value(BUDGET.reserved.load(Relaxed)));
            // Releasing a small reservation notifies no waiter.
            BUDGET.released.notify_waiters();
        }
    };
    thread::Builder::new().name("memory".into()).spawn(monitor).map(drop)
}

/// Returns the resident bytes, or 0 on a system without `/proc`.
fn purge_and_measure() -> usize {
    BUDGET.purge();
    let resident_bytes = procfs::read_resident_bytes().unwrap_or(0);
    BUDGET.update_unreserved(resident_bytes);
    resident_bytes
}

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
const PURGE_INTERVAL: Duration = Duration::from_secs(1);
