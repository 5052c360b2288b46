//! One memory budget for the process.
//!
//! Whatever grows with traffic takes a [`Reservation`] before it allocates. Long-lived tables are
//! sized from [`MemoryLimit`]. [`spawn_monitor`] measures all memory outside the reservations,
//! subtracts it from the capacity, and returns freed memory to the operating system.

mod limit;
mod monitor;
mod procfs;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Notify;

pub use self::limit::MemoryLimit;
pub use self::monitor::spawn_monitor;

/// What a reservation is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// The fixed cost of open connections and streams.
    Connections,
    /// Buffered request bodies.
    Requests,
    /// Buffered response bodies.
    Responses,
    /// Transport buffers of large responses that pass as they arrive.
    Streaming,
    /// Parsed JSON, policy input and other memory that is freed when a computation ends.
    Evaluation,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the memory budget is exhausted")]
pub struct BudgetExhausted;

/// Bytes that count against the budget until this value is dropped.
pub struct Reservation {
    budget: &'static Budget,
    pool: Pool,
    pool_limit: usize,
    bytes: usize,
}

impl Reservation {
    /// Creates an empty reservation.
    pub fn new(pool: Pool) -> Self {
        Self { budget: &BUDGET, pool, pool_limit: usize::MAX, bytes: 0 }
    }

    /// Reserves `bytes` without waiting.
    pub fn try_new(pool: Pool, bytes: usize) -> Result<Self, BudgetExhausted> {
        let mut reservation = Self::new(pool);
        reservation.try_grow(bytes)?;
        Ok(reservation)
    }

    /// Makes growth fail if the pool's total would exceed `pool_limit`, or three quarters of it
    /// for a large body. The limit is a parameter because a reload can change it.
    #[must_use]
    pub fn with_pool_limit(mut self, pool_limit: usize) -> Self {
        self.pool_limit = pool_limit;
        self
    }

    /// Grows to a total of `bytes`. On an error the reservation is unchanged.
    pub fn try_grow(&mut self, bytes: usize) -> Result<(), BudgetExhausted> {
        if bytes <= self.bytes {
            return Ok(());
        }
        let increment = bytes - self.bytes;
        let is_large = self.is_large(bytes);
        if self.pool == Pool::Evaluation && !self.budget.fits_resident_memory(increment) {
            return Err(BudgetExhausted);
        }
        let pool_limit = match self.pool {
            Pool::Requests | Pool::Responses if is_large => self.pool_limit / 4 * 3,
            Pool::Connections => self.budget.limit.load(Relaxed) / 2,
            _ => self.pool_limit,
        };
        let pool_total = self.budget.pool_total(self.pool);
        try_add(pool_total, increment, pool_limit)?;
        let total_limit = self.budget.total_limit(self.pool, is_large);
        if let Err(error) = try_add(&self.budget.reserved, increment, total_limit) {
            pool_total.fetch_sub(increment, Relaxed);
            return Err(error);
        }
        let previous_bytes = std::mem::replace(&mut self.bytes, bytes);
        if is_large {
            // A buffer frees its previous allocation each time that it doubles.
            if bytes.leading_zeros() < previous_bytes.leading_zeros() {
                self.budget.unpurged.fetch_add(previous_bytes, Relaxed);
            }
            self.budget.purge_if_needed();
        }
        Ok(())
    }

    /// Reserves `bytes` for a computation, waiting like [`Reservation::grow`]. Large computations
    /// together get a quarter of the limit and a larger one runs almost alone, so that each still
    /// finds memory for its later stages.
    pub async fn for_evaluation(bytes: usize) -> Result<Self, BudgetExhausted> {
        let mut reservation = Self::new(Pool::Evaluation);
        if reservation.is_large(bytes) {
            let limit = reservation.budget.limit.load(Relaxed);
            reservation.pool_limit = (limit / 4).max(bytes + limit / 8);
        }
        reservation.grow(bytes).await?;
        Ok(reservation)
    }

    /// Like [`Reservation::try_grow`], but waits up to [`WAIT_TIMEOUT`] for memory to be released.
    pub async fn grow(&mut self, bytes: usize) -> Result<(), BudgetExhausted> {
        if self.try_grow(bytes).is_ok() {
            return Ok(());
        }
        let retry = async {
            loop {
                let released = self.budget.released.notified();
                if self.try_grow(bytes).is_ok() {
                    return;
                }
                released.await;
            }
        };
        Box::pin(tokio::time::timeout(WAIT_TIMEOUT, retry)).await.map_err(|_| BudgetExhausted)
    }

    /// Sets the size without checking any limit, for memory that is already allocated or freed.
    pub fn resize(&mut self, bytes: usize) {
        let previous_bytes = std::mem::replace(&mut self.bytes, bytes);
        if bytes == previous_bytes {
            return;
        }
        let difference = bytes.wrapping_sub(previous_bytes);
        self.budget.pool_total(self.pool).fetch_add(difference, Relaxed);
        self.budget.reserved.fetch_add(difference, Relaxed);
        if bytes < previous_bytes && self.is_large(previous_bytes) {
            self.budget.unpurged.fetch_add(previous_bytes - bytes, Relaxed);
            self.budget.released.notify_waiters();
        }
    }

    /// Keeps the reservation until every slice of the returned `content` is dropped.
    pub fn attach(self, content: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        Bytes::from_owner(ReservedBytes { content, _reservation: self })
    }

    fn is_large(&self, bytes: usize) -> bool {
        match self.pool {
            Pool::Connections => false,
            Pool::Streaming => true,
            Pool::Requests | Pool::Responses => {
                bytes > SMALL_BODY_BYTES + REQUEST_OVERHEAD_BYTES * 2
            }
            Pool::Evaluation => bytes > SMALL_EVALUATION_BYTES,
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

struct ReservedBytes<T> {
    content: T,
    _reservation: Reservation,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for ReservedBytes<T> {
    fn as_ref(&self) -> &[u8] {
        self.content.as_ref()
    }
}

/// All sizes are in bytes.
struct Budget {
    limit: AtomicUsize,
    /// Resident memory outside the reservations: the config, caches, stores and thread stacks.
    unreserved: AtomicUsize,
    reserved: AtomicUsize,
    pool_totals: [AtomicUsize; 5],
    /// Released by large reservations, and possibly still resident in the allocator.
    unpurged: AtomicUsize,
    released: Notify,
}

impl Budget {
    const fn new(limit: usize) -> Self {
        Self {
            limit: AtomicUsize::new(limit),
            unreserved: AtomicUsize::new(0),
            reserved: AtomicUsize::new(0),
            pool_totals: [const { AtomicUsize::new(0) }; 5],
            unpurged: AtomicUsize::new(0),
            released: Notify::const_new(),
        }
    }

    fn pool_total(&self, pool: Pool) -> &AtomicUsize {
        let [connections, requests, responses, streaming, evaluation] = &self.pool_totals;
        match pool {
            Pool::Connections => connections,
            Pool::Requests => requests,
            Pool::Responses => responses,
            Pool::Streaming => streaming,
            Pool::Evaluation => evaluation,
        }
    }

    /// The maximum of all reservations. A sixteenth of the limit is left for the executable, kernel
    /// socket buffers and fragmentation. The lower bound keeps small requests working.
    fn capacity(&self) -> usize {
        let limit = self.limit.load(Relaxed);
        (limit - limit / 16).saturating_sub(self.unreserved.load(Relaxed)).max(limit / 32)
    }

    /// The total up to which a reservation may grow. Large bodies fail first, so that those already
    /// admitted can be evaluated and sent. Small requests fail last.
    fn total_limit(&self, pool: Pool, is_large: bool) -> usize {
        let (capacity, limit) = (self.capacity(), self.limit.load(Relaxed));
        if !is_large {
            return capacity;
        }
        // Large request bodies also fill HTTP/2 windows and leave freed pages in the allocator,
        // which no reservation covers. So those beyond the first count twice, up to a bound.
        let request_bytes = self.pool_total(Pool::Requests).load(Relaxed);
        let margin_bytes = request_bytes.saturating_sub(limit / 32).min(limit / 4);
        let capacity = capacity.saturating_sub(margin_bytes);
        match pool {
            Pool::Requests | Pool::Responses => capacity.saturating_sub(limit / 8) / 3 * 2,
            Pool::Connections | Pool::Streaming => capacity.saturating_sub(limit / 8),
            Pool::Evaluation => capacity.saturating_sub(limit / 32),
        }
    }

    /// Checks a very large `increment` against measured memory. The estimate in `unreserved` can
    /// miss pages that other threads have freed and the allocator has not yet returned.
    fn fits_resident_memory(&self, increment: usize) -> bool {
        let limit = self.limit.load(Relaxed);
        if increment <= limit / 8 {
            return true;
        }
        self.purge();
        procfs::read_resident_bytes().is_none_or(|bytes| bytes + increment <= limit - limit / 16)
    }

    fn purge_if_needed(&self) {
        if self.reserved.load(Relaxed) + self.unpurged.load(Relaxed) > self.capacity() {
            self.purge();
        }
    }

    /// Returns the allocator's free memory to the operating system.
    fn purge(&self) {
        self.unpurged.store(0, Relaxed);
        mimalloc::collect(true);
    }

    /// Reservations are upper bounds, so unreserved memory is between `resident_bytes - reserved`
    /// and `resident_bytes`. The estimate moves only as far as needed to stay in that range.
    fn update_unreserved(&self, resident_bytes: usize) {
        let minimum = resident_bytes.saturating_sub(self.reserved.load(Relaxed));
        let estimate = self.unreserved.load(Relaxed).clamp(minimum, resident_bytes);
        self.unreserved.store(estimate, Relaxed);
    }
}

fn try_add(total: &AtomicUsize, increment: usize, limit: usize) -> Result<(), BudgetExhausted> {
    let add = |total: usize| total.checked_add(increment).filter(|&sum| sum <= limit);
    total.try_update(Relaxed, Relaxed, add).map(drop).map_err(|_| BudgetExhausted)
}

static BUDGET: Budget = Budget::new(limit::DEFAULT_BYTES);

/// Bodies up to this size are shed last.
pub const SMALL_BODY_BYTES: usize = 64 << 10;
/// Approximate memory of a pending request, without its headers and body.
pub const REQUEST_OVERHEAD_BYTES: usize = 8 << 10;
/// Approximate memory of an idle connection.
pub const CONNECTION_BYTES: usize = 24 << 10;
/// Approximate memory of a forwarded request, with its upstream connection or ext_proc stream.
pub const STREAM_BYTES: usize = 24 << 10;
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(5);
const SMALL_EVALUATION_BYTES: usize = 1 << 20;
