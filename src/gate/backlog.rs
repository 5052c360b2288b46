//! Tells when the workers have fallen behind. Refusing some checks at once then keeps the rest in
//! time, where otherwise all would be answered after their callers had given up.
//!
//! It watches the runtime's own queue, where the requests of every door wait, read or not, and
//! counts those that a door keeps in a queue of its own. Those who send the most are shed first.

mod shares;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeMetrics};

use self::shares::Shares;
use crate::base::crypto::Digest;

pub(super) struct Backlog {
    runtime: RuntimeMetrics,
    at_doors: Arc<AtomicUsize>,
    /// Whether the latest check found the queue long.
    was_long: AtomicBool,
    lag: Mutex<Lag>,
    shares: Mutex<Shares>,
}

impl Backlog {
    /// Of the runtime that it is called in.
    pub fn new() -> Self {
        let lag =
            Lag { behind: Duration::ZERO, latest: Instant::now(), shed_in_a_row: 0, credit: 0 };
        Self {
            runtime: Handle::current().metrics(),
            at_doors: Arc::default(),
            was_long: false.into(),
            lag: lag.into(),
            shares: Mutex::new(Shares::new()),
        }
    }

    pub fn note_waiting(&self) -> Waiting {
        self.at_doors.fetch_add(1, Relaxed);
        Waiting(Arc::clone(&self.at_doors))
    }

    /// To be asked once for each check. With a short queue it writes nothing, and reads no clock.
    pub fn admits(&self, caller: impl FnOnce() -> Option<Digest>) -> bool {
        let waiting = self.runtime.global_queue_depth() + self.at_doors.load(Relaxed);
        let (is_long, was_long) = (waiting >= LONG_QUEUE, self.was_long.load(Relaxed));
        if is_long != was_long {
            self.was_long.store(is_long, Relaxed);
        }
        if !is_long {
            return true;
        }
        let caller = caller();
        let is_modest = self.shares.lock().is_modest(caller);
        self.lag.lock().admits((waiting, was_long), is_modest, Instant::now())
    }
}

/// A request that counts as waiting until this is dropped.
pub struct Waiting(Arc<AtomicUsize>);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// How far checks are behind the pace that would clear the queue in time.
struct Lag {
    behind: Duration,
    latest: Instant,
    /// Of the callers that are not modest.
    shed_in_a_row: u32,
    /// Earned by shedding, and spent on modest callers when even they are too late.
    credit: u32,
}

impl Lag {
    fn admits(
        &mut self,
        (waiting, was_long): (usize, bool),
        is_modest: bool,
        now: Instant,
    ) -> bool {
        let took = now - std::mem::replace(&mut self.latest, now);
        let allowed = CLEAR_WITHIN.div_f64(waiting as f64);
        self.behind = match was_long {
            // The overload is over, or the process was paused, which shedding would not mend.
            _ if took >= CALM => Duration::ZERO,
            true => (self.behind + took).saturating_sub(allowed).min(MODEST_BURST + CLEAR_WITHIN),
            false => self.behind,
        };
        if is_modest {
            let admits = self.behind <= MODEST_BURST || self.credit >= SHED_FOR_EACH_MADE;
            self.credit = if admits {
                self.credit.saturating_sub(SHED_FOR_EACH_MADE)
            } else {
                self.credit + 1
            };
            return admits;
        }
        let admits = self.behind <= BURST || self.shed_in_a_row == SHED_FOR_EACH_MADE;
        self.shed_in_a_row = if admits { 0 } else { self.shed_in_a_row + 1 };
        self.credit = (self.credit + u32::from(!admits)).min(MOST_CREDIT);
        admits
    }
}

/// Beside those that each worker holds, which are 256 at most.
const LONG_QUEUE: usize = 128;
const CLEAR_WITHIN: Duration = Duration::from_millis(50);
/// Checks may fall this far behind, so that a burst is served whole.
const BURST: Duration = Duration::from_millis(300);
/// Shedding the others has this long to catch up, before a modest caller is shed too.
const MODEST_BURST: Duration = Duration::from_secs(1);
const CALM: Duration = Duration::from_millis(250);
/// So that some calls pass even when more come than can be refused.
const SHED_FOR_EACH_MADE: u32 = 9;
const MOST_CREDIT: u32 = 50 * SHED_FOR_EACH_MADE;

#[cfg(test)]
mod tests {
    use super::*;

    fn calm() -> Lag {
        Lag { behind: Duration::ZERO, latest: Instant::now(), shed_in_a_row: 0, credit: 0 }
    }

    /// The percentage shed, where a check takes 100 µs and a refusal 10.
    fn shed(lag: &mut Lag, checks: usize, waiting: usize) -> usize {
        let (mut now, mut shed) = (lag.latest, 0);
        for _ in 0..checks {
            let admits = lag.admits((waiting, true), false, now);
            shed += usize::from(!admits);
            now += Duration::from_micros(if admits { 100 } else { 10 });
        }
        (shed * 100 + checks / 2) / checks
    }

    #[test]
    fn it_sheds_just_enough_to_clear_the_queue_in_time_and_never_all() {
        for (waiting, percent) in [(500, 0), (1000, 56), (2000, 83), (100_000, 90)] {
            let mut lag = calm();
            shed(&mut lag, 20_000, waiting);
            assert_eq!(shed(&mut lag, 20_000, waiting), percent, "{waiting}");
        }
    }

    #[test]
    fn modest_callers_pass_while_shedding_keeps_up_and_then_get_what_is_still_made() {
        for (waiting, admitted) in [(2000, 1000), (100_000, 50)] {
            let mut lag = calm();
            shed(&mut lag, 100_000, waiting);
            let modest = (0..1000).take_while(|_| lag.admits((waiting, true), true, lag.latest));
            assert_eq!(modest.count(), admitted);
        }
    }

    #[test]
    fn new_tokens_get_their_part_among_many_equal_callers() {
        let (mut lag, mut shares, mut admitted) = (calm(), Shares::new(), 0);
        let mut now = lag.latest;
        for turn in 0..230_000_u32 {
            let caller = (turn % 23 > 0).then(|| Digest::of(&(turn % 1000).to_be_bytes()));
            let admits = lag.admits((2000, true), shares.is_modest(caller), now);
            admitted += u32::from(admits && caller.is_none());
            now += Duration::from_micros(if admits { 100 } else { 10 });
        }
        assert!(admitted >= 1000, "{admitted} of 10,000");
    }

    #[test]
    fn bursts_are_served_whole() {
        let mut lag = calm();
        for _ in 0..10 {
            assert_eq!(shed(&mut lag, 3000, 3000), 0);
            assert!(lag.admits((3000, true), false, lag.latest + CALM));
        }
    }

    #[test]
    fn the_time_between_waves_is_no_lag() {
        let mut lag = calm();
        for _ in 0..100 {
            assert!(lag.admits((300, false), false, lag.latest + CALM / 2));
            assert_eq!(shed(&mut lag, 300, 300), 0);
        }
    }
}
