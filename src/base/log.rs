//! The operator's log, on standard error.

mod outlet;

use std::collections::BTreeMap;
use std::panic::Location;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::outlet::Outlet;
pub use self::outlet::flush;

pub fn start(level: Level, json: bool) {
    // Libraries stay silent at every level: their debug output holds headers, and so tokens.
    let own = Targets::new().with_target("toolgate", level);
    let lines = tracing_subscriber::fmt::layer().with_writer(|| Outlet).with_target(false);
    let lines = if json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    drop(tracing_subscriber::registry().with(lines.with_filter(own)).try_init());
}

/// Limits the rate of a message that callers can cause. Each call site has its own limit, so that
/// a flood of one message suppresses no other.
#[track_caller]
pub fn may_repeat() -> bool {
    static WINDOWS: Mutex<BTreeMap<&Location<'_>, (Instant, u32)>> = Mutex::new(BTreeMap::new());
    let now = Instant::now();
    let mut windows = WINDOWS.lock();
    let (started_at, message_count) = windows.entry(Location::caller()).or_insert((now, 0));
    if now.duration_since(*started_at) >= Duration::from_secs(1) {
        (*started_at, *message_count) = (now, 0);
    }
    *message_count = message_count.saturating_add(1);
    *message_count <= MAX_MESSAGES_PER_SECOND
}

const MAX_MESSAGES_PER_SECOND: u32 = 10;
