//! Measures one call, made over and over, against a gate in this process or a running one.

mod scratch;
mod specimen;
mod steps;

use std::time::{Duration, Instant};

pub use self::scratch::{Scratch, Serving};
pub use self::specimen::{Holder, Specimen};
pub use self::steps::{Part, Stopwatch};
use super::load::{Link, Load, Measured, Pace, Progress, Target};

/// Loads an ext_authz server that must allow the call each time. `pace.count` is not read.
pub async fn measure(
    target: &Target,
    specimen: &Specimen,
    pace: Pace,
    progress: &Progress,
) -> Result<Measured, String> {
    let (mut link, mut nonce) = (Link::connect(target).await?, None);
    let mut round = async |pace: Pace, progress: &Progress| {
        probe(&mut link, specimen, &mut nonce).await?;
        let distinct = if specimen.has_proof() { pace.count } else { 1 };
        let bodies = (0..distinct).map(|_| specimen.check(nonce.as_deref()));
        let bodies = bodies.collect::<Result<Vec<_>, _>>()?;
        Load { target, bodies: &bodies, pace }.run(progress).await
    };
    let warm_up = Pace { count: 200, rate: None, at_most: Duration::from_millis(200), ..pace };
    let mut speed = round(warm_up, &Progress::default()).await?.per_second();

    let seconds = pace.at_most.as_secs_f64();
    let total = pace.rate.map_or(usize::MAX, |rate| (rate * seconds).ceil() as usize);
    let mut all = Measured::default();
    while all.latencies.len() < total && !progress.is_stopped.get() {
        let mut count = total - all.latencies.len();
        let mut at_most = pace.at_most.saturating_sub(all.elapsed);
        // Signing a proof is no part of a check, so proofs are signed in pauses between rounds.
        if specimen.has_proof() {
            at_most = at_most.min(LONGEST_ROUND);
            let needed = pace.rate.unwrap_or(speed * 1.2) * at_most.as_secs_f64();
            count = count.min(needed.ceil() as usize).min(PROOFS_AT_ONCE);
        }
        let measured = round(Pace { count, at_most, ..pace }, progress).await?;
        if measured.latencies.is_empty() {
            break;
        }
        speed = measured.per_second();
        all.add(measured);
    }
    Ok(all)
}

/// Makes the call as a client would, and keeps the latest nonce. An error says why it cannot pass.
async fn probe(
    link: &mut Link,
    specimen: &Specimen,
    nonce: &mut Option<String>,
) -> Result<(), String> {
    let (started, mut may_be_challenged) = (Instant::now(), true);
    loop {
        let answer = link.ask(specimen.check(nonce.as_deref())?).await?;
        let offered = answer.response.header("dpop-nonce").map(str::to_owned);
        let is_challenge = offered.is_some() && may_be_challenged;
        *nonce = offered.or(nonce.take());
        match (answer.allowed, &answer.would_deny) {
            (true, None) => return Ok(()),
            _ if is_challenge => may_be_challenged = false,
            // A gate that has just started may be fetching keys.
            _ if answer.response.status == 503 && started.elapsed() < STARTS_WITHIN => {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            _ => {
                let advice = "Only an allowed call can be measured; `toolgate explain` shows what would allow it.";
                return Err(format!("the call was {answer}\n{advice}"));
            }
        }
    }
}

/// Well inside the time for which a proof and its nonce are fresh.
const LONGEST_ROUND: Duration = Duration::from_secs(10);
const PROOFS_AT_ONCE: usize = 20_000;
const STARTS_WITHIN: Duration = Duration::from_secs(3);
