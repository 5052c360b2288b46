//! A load driver. Every answer is checked, so a fast refusal cannot pass for a fast allow.

mod link;

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::try_join_all;

use self::link::PATIENCE;
pub use self::link::{Answer, Link, Target, frame};

#[derive(Clone, Copy)]
pub struct Pace {
    pub count: usize,
    pub in_flight: usize,
    /// Requests a second, whatever the answers do. None sends each as soon as it can.
    pub rate: Option<f64>,
    /// The load ends after this long, even short of `count`.
    pub at_most: Duration,
}

pub struct Load<'a> {
    pub target: &'a Target,
    /// Sent in order, starting over when the count is larger.
    pub bodies: &'a [Bytes],
    pub pace: Pace,
}

/// Lets another future watch a load, and end it early.
#[derive(Default)]
pub struct Progress {
    pub answered: Cell<usize>,
    pub is_stopped: Cell<bool>,
}

#[derive(Default)]
pub struct Measured {
    pub elapsed: Duration,
    /// In ascending order. With a rate, each counts from when it was due, so that a stall shows.
    pub latencies: Vec<Duration>,
}

impl Measured {
    pub fn add(&mut self, more: Self) {
        self.elapsed += more.elapsed;
        self.latencies.extend(more.latencies);
        self.latencies.sort();
    }

    pub fn per_second(&self) -> f64 {
        self.latencies.len() as f64 / self.elapsed.as_secs_f64()
    }

    /// The latency that this share of the requests stayed within.
    pub fn micros(&self, share: f64) -> f64 {
        let index = (self.latencies.len().saturating_sub(1) as f64 * share) as usize;
        self.latencies.get(index).map_or(0.0, |latency| latency.as_nanos() as f64 / 1e3)
    }
}

impl Load<'_> {
    pub async fn run(&self, progress: &Progress) -> Result<Measured, String> {
        let Pace { count, in_flight, rate, at_most } = self.pace;
        let mut links: Vec<Link> = Vec::new();
        for index in 0..in_flight {
            let shared = match self.target {
                Target::ExtAuthz { connections, .. } => index.checked_sub(*connections),
                Target::Http { .. } => None,
            };
            links.push(match shared.and_then(|earlier| links.get(earlier)?.share()) {
                Some(shared) => shared,
                None => Link::connect(self.target).await?,
            });
        }
        let latencies = RefCell::new(Vec::with_capacity(count.min(1 << 20)));
        let (next, waiting, started) = (Cell::new(0), tokio::sync::Mutex::new(()), Instant::now());
        let take_turn = async || {
            // One worker at a time waits for its moment, so that waiting costs the same at any rate.
            let _turn = if rate.is_some() { Some(waiting.lock().await) } else { None };
            let (index, now) = (next.get(), started.elapsed());
            let due = rate.map_or(now, |rate| Duration::from_secs_f64(index as f64 / rate));
            (index < count && due.max(now) < at_most && !progress.is_stopped.get()).then_some(())?;
            next.set(index + 1);
            wait_until(started + due).await;
            Some((index, started + due))
        };
        let workers = links.into_iter().map(async |mut link| {
            while let Some((index, due)) = take_turn().await {
                let body = self.bodies.get(index % self.bodies.len().max(1));
                let body = body.ok_or("there is nothing to send")?;
                self.target.check(&link.send(body.clone()).await?)?;
                latencies.borrow_mut().push(due.elapsed());
                progress.answered.update(|answered| answered + 1);
            }
            Ok::<_, String>(())
        });
        let answered = tokio::time::timeout(at_most + PATIENCE, try_join_all(workers)).await;
        answered.map_err(|_| "the server stopped answering")??;
        let (elapsed, mut latencies) = (started.elapsed(), latencies.into_inner());
        latencies.sort_unstable();
        // The last request of a schedule has its interval too.
        let scheduled =
            Duration::from_secs_f64(rate.map_or(0.0, |rate| latencies.len() as f64 / rate));
        Ok(Measured { elapsed: elapsed.max(scheduled), latencies })
    }
}

/// The runtime's timers tick in milliseconds, which would drown what is measured.
async fn wait_until(due: Instant) {
    if let Some(early) =
        due.checked_sub(Duration::from_millis(2)).filter(|&early| Instant::now() < early)
    {
        tokio::time::sleep_until(early.into()).await;
    }
    while Instant::now() < due {
        tokio::task::yield_now().await;
    }
}
