//! Wall-clock time, read once for each check and handed down.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

/// The source of the time. Tests use a manual one.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<AtomicI64>>);

impl Clock {
    pub fn system() -> Self {
        Self(None)
    }

    /// A clock that moves only when [`Clock::step`] is called.
    pub fn manual(start: Time) -> Self {
        Self(Some(Arc::new(AtomicI64::new(start.0))))
    }

    #[expect(clippy::disallowed_methods, reason = "the one place that reads the system clock")]
    pub fn now(&self) -> Time {
        match &self.0 {
            Some(micros) => Time(micros.load(Ordering::Relaxed)),
            None => {
                let elapsed = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
                Time(i64::try_from(elapsed.as_micros()).unwrap_or(i64::MAX))
            }
        }
    }

    /// Moves a manual clock, forwards or backwards.
    pub fn step(&self, seconds: i64) {
        if let Some(micros) = &self.0 {
            micros.fetch_add(seconds.saturating_mul(MICROS), Ordering::Relaxed);
        }
    }
}

/// Microseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(i64);

impl Time {
    pub const fn from_unix(seconds: i64) -> Self {
        Self(seconds.saturating_mul(MICROS))
    }

    pub const fn unix(self) -> i64 {
        self.0.div_euclid(MICROS)
    }

    pub const fn micros(self) -> i64 {
        self.0
    }

    pub const fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    /// Zero if `earlier` is not.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }

    pub fn utc(self) -> DateTime<Utc> {
        DateTime::from_timestamp_micros(self.0).unwrap_or_default()
    }
}

/// A duration in the whole seconds that tokens count in.
pub fn seconds(duration: Duration) -> i64 {
    i64::try_from(duration.as_secs()).unwrap_or(i64::MAX)
}

/// How far ahead of ours another machine's clock may be, in seconds.
pub const SKEW: i64 = 5;

const MICROS: i64 = 1_000_000;
