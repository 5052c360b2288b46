//! Loads servers in turns, and sums up the rounds.

use std::time::Duration;

use toolgate::dev::load::{Load, Measured, Pace, Progress};

use crate::calls::Calls;
use crate::servers::Server;
use crate::sized;

/// One server's share of one round.
pub struct Run {
    pub measured: Measured,
    pub cpu_micros: f64,
}

/// Sends each request as soon as an earlier one is answered.
pub fn closed(count: usize, in_flight: usize) -> Pace {
    let at_most = Duration::from_millis(sized(2000, 300));
    Pace { count: sized(count, count.div_ceil(20)), in_flight, rate: None, at_most }
}

/// Holds a rate, whatever the answers do.
pub fn open(rate: f64, seconds: f64) -> Pace {
    let seconds = sized(seconds, 0.3);
    let at_most = Duration::from_secs_f64(seconds * 1.2);
    Pace {
        count: (rate * seconds).ceil() as usize,
        in_flight: IN_FLIGHT,
        rate: Some(rate),
        at_most,
    }
}

impl Server<'_> {
    pub async fn run(&self, calls: Calls, pace: Pace) -> Run {
        self.take_proofs(calls).await;
        let bodies = self.work.bodies(calls, self.kind, pace.count);
        let before = self.cpu_micros();
        let measured = self.load(calls, &bodies, pace, &Progress::default()).await;
        Run { cpu_micros: (self.cpu_micros() - before) / measured.latencies.len() as f64, measured }
    }

    pub async fn load(
        &self,
        calls: Calls,
        bodies: &[bytes::Bytes],
        pace: Pace,
        progress: &Progress,
    ) -> Measured {
        let measured = Load { target: &self.target(calls), bodies, pace }.run(progress).await;
        measured.unwrap_or_else(|cause| panic!("{}, {}: {cause}", self.kind.name(), calls.name))
    }

    /// As fast as it goes, for a fraction of a second.
    pub async fn saturate(&self, calls: Calls) -> Run {
        // OPA needs a connection for each request in flight, and 16 keep its core busy.
        let (count, in_flight) =
            if self.kind.is_opa() { (300, 16) } else { (calls.count / 2, IN_FLIGHT) };
        self.run(calls, closed(count, in_flight)).await
    }

    /// The checks a second that it can take.
    pub async fn capacity(&self, calls: Calls) -> f64 {
        let mut runs = Vec::new();
        for _ in 0..sized(4, 2) {
            runs.push(self.saturate(calls).await);
        }
        median(rates(&runs[1..]))
    }
}

/// The rounds that count. One more comes before them, to warm up.
pub fn rounds() -> usize {
    sized(15, 1)
}

/// Takes turns among servers in short rounds, so that a noisy moment falls on all.
pub async fn alternate(contenders: &[(&Server<'_>, Calls)]) -> Vec<Vec<Run>> {
    let mut runs: Vec<Vec<Run>> = contenders.iter().map(|_| Vec::new()).collect();
    for round in 0..=rounds() {
        for ((server, calls), runs) in contenders.iter().zip(&mut runs) {
            if round == 0 {
                let (count, at_most) = (calls.tokens, Duration::from_mins(1));
                server.run(*calls, Pace { count, in_flight: 16, rate: None, at_most }).await;
            }
            let run = server.saturate(*calls).await;
            runs.extend((round > 0).then_some(run));
        }
    }
    runs
}

/// Prints what each contender costs, beside the first.
pub async fn compare(contenders: &[(&Server<'_>, Calls)]) {
    let runs = alternate(contenders).await;
    crate::table(1, "Calls | Checks a second | CPU per check | × the first (range) | Peak memory");
    for ((server, calls), own) in contenders.iter().zip(&runs) {
        let ratios = own.iter().zip(&runs[0]).map(|(own, first)| own.cpu_micros / first.cpu_micros);
        println!(
            "| {} | {:.0} | {:.1} µs | {} | {:.0} MB |",
            calls.name,
            median(rates(own)),
            cpu_micros(own),
            ranged(ratios, 2),
            server.megabytes("VmHWM")
        );
    }
}

/// The least, the median and the greatest.
pub fn spread(values: impl IntoIterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|index| values[index])
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    spread(values)[1]
}

/// The median, and the range in brackets.
pub fn ranged(values: impl IntoIterator<Item = f64>, digits: usize) -> String {
    let [least, median, most] = spread(values);
    format!("{median:.digits$} ({least:.digits$}–{most:.digits$})")
}

pub fn rates(runs: &[Run]) -> impl Iterator<Item = f64> {
    runs.iter().map(|run| run.measured.per_second())
}

pub fn cpu_micros(runs: &[Run]) -> f64 {
    median(runs.iter().map(|run| run.cpu_micros))
}

/// The cells for p50, p99 and p99.9.
pub fn quantiles(measured: &Measured) -> String {
    [0.5, 0.99, 0.999].map(|share| format!("{:.0} µs", measured.micros(share))).join(" | ")
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub const IN_FLIGHT: usize = 64;
