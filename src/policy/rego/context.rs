//! The state of the evaluation that runs on this thread. regorus passes no context to a builtin.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use regorus::Value;
use rustix::time::{ClockId, clock_gettime};

use super::EvaluationError;
use super::builtins::PatternCache;
use super::number::NumberSpellings;
use super::resource_limits::MemoryLimit;

thread_local! {
    static CONTEXT: RefCell<Context> = RefCell::default();
}

/// What all evaluations of one policy share.
#[derive(Default)]
pub struct SharedState {
    pub patterns: PatternCache,
    /// Those of the policy and its data.
    pub spellings: NumberSpellings,
}

#[derive(Default)]
pub struct Context {
    pub shared: Option<Arc<SharedState>>,
    pub deadline: Option<Deadline>,
    pub memory: MemoryLimit,
    /// Those of the input, and of the numbers that builtins parsed.
    pub spellings: NumberSpellings,
    /// The results of the clock and of random builtins, which are constant within an evaluation.
    pub memoized: BTreeMap<(&'static str, Vec<Value>), Value>,
    /// The indexes of the recorded branches that produced a value.
    pub branches: Vec<usize>,
    pub printed_lines: Vec<String>,
    /// Why a builtin ended the evaluation.
    pub error: Option<EvaluationError>,
}

impl Context {
    /// Runs `evaluate` with `self` as the current context, and returns the context's final state.
    pub fn run<T>(self, evaluate: impl FnOnce() -> T) -> (T, Self) {
        drop(CONTEXT.replace(self));
        let result = evaluate();
        (result, CONTEXT.take())
    }

    pub fn is_irregular(&self, number: &Value) -> bool {
        self.spellings.is_irregular(number)
            || self.shared.as_ref().is_some_and(|shared| shared.spellings.is_irregular(number))
    }
}

/// `access` must not call this function again.
pub fn with_context<T>(access: impl FnOnce(&mut Context) -> T) -> T {
    CONTEXT.with_borrow_mut(access)
}

/// A limit on elapsed time, or on the CPU time of this thread.
pub struct Deadline {
    /// `None` if the limit is on elapsed time.
    cpu_deadline: Option<Duration>,
    /// The CPU time cannot reach the deadline before this instant.
    next_check: Instant,
    /// The work since the clock was last read.
    pending_work: usize,
}

impl Deadline {
    pub fn after_elapsed(timeout: Duration) -> Self {
        Self { cpu_deadline: None, next_check: Instant::now() + timeout, pending_work: 0 }
    }

    pub fn after_cpu_time(timeout: Duration) -> Self {
        Self { cpu_deadline: Some(get_thread_cpu_time() + timeout), ..Self::after_elapsed(timeout) }
    }

    /// Adds `work`, in steps or bytes, and returns whether the deadline has passed.
    pub fn add_work(&mut self, work: usize) -> bool {
        self.pending_work = self.pending_work.saturating_add(work);
        if self.pending_work < WORK_PER_CLOCK_READ {
            return false;
        }
        self.pending_work = 0;
        let now = Instant::now();
        if now < self.next_check {
            return false;
        }
        let Some(cpu_deadline) = self.cpu_deadline else { return true };
        let remaining = cpu_deadline.saturating_sub(get_thread_cpu_time());
        self.next_check = now + remaining;
        remaining.is_zero()
    }

    pub fn extend(&mut self, duration: Duration) {
        self.cpu_deadline = self.cpu_deadline.map(|deadline| deadline + duration);
    }
}

fn get_thread_cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

const WORK_PER_CLOCK_READ: usize = 32;
