//! What each step of a check costs on its own, with no socket.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::{Scratch, Specimen};
use crate::base::clock::Clock;
use crate::base::values::words;
use crate::call::{Route, RouteKind};
use crate::denial::Denial;
use crate::gate::{Call, Context, Gate, Outcome, judge};
use crate::identity::Audience;

words! {
    Part {
        Read = "read",
        Identify = "identify",
        Judge = "entitle and policy",
        Whole = "all, with the audit line",
    }
}

impl Part {
    pub const ALL: [Self; 4] = [Self::Read, Self::Identify, Self::Judge, Self::Whole];
}

pub struct Stopwatch<'a> {
    gate: Arc<Gate>,
    specimen: &'a Specimen,
    _folder: TempDir,
}

impl<'a> Stopwatch<'a> {
    /// Must be called inside a runtime.
    pub fn new(scratch: Scratch, specimen: &'a Specimen) -> Result<Self, String> {
        let gate = Arc::new(Gate::open(Arc::new(scratch.snapshot), Clock::system())?);
        Ok(Self { gate, specimen, _folder: scratch.folder })
    }

    /// The median time of one, over small batches that take about so long in all.
    pub async fn typical(&self, part: Part, within: Duration) -> Result<Duration, String> {
        const BATCH: u32 = 16;
        let (started, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || started.elapsed() < within {
            times.push(self.time(part, BATCH.into()).await? / BATCH);
        }
        times.sort_unstable();
        Ok(times.get(times.len() / 2).copied().unwrap_or_default())
    }

    /// The time that so many take. Each must pass, and making its proof is not counted.
    pub async fn time(&self, part: Part, count: u64) -> Result<Duration, String> {
        let mut spent = Duration::ZERO;
        for done in (0..count).step_by(AT_ONCE) {
            let batch = self.batch(part, ((count - done) as usize).min(AT_ONCE)).await;
            spent += batch.map_err(|cause| format!("cannot time the step `{part}`: {cause}"))?;
        }
        Ok(spent)
    }

    async fn batch(&self, part: Part, count: usize) -> Result<Duration, String> {
        let Self { gate, specimen, .. } = self;
        gate.maintain();
        let (snapshot, now, store) = (gate.snapshot(), gate.now(), gate.store());
        let (nonce, spends) = (store.nonce(now), matches!(part, Part::Identify | Part::Whole));
        let own = specimen.headers(Some(&nonce))?;
        let fresh = |_| if spends { specimen.headers(Some(&nonce)) } else { Ok(own.clone()) };
        let headers = (0..count).map(fresh).collect::<Result<Vec<_>, _>>()?;
        let requests: Vec<_> = headers.iter().map(|lines| specimen.request(lines)).collect();

        let (first, text) = (specimen.request(&own), |denial: Denial| denial.to_string());
        let Route { server, kind } = snapshot.servers.route(&first).map_err(text)?;
        let RouteKind::Guarded { below } = kind else { return Err("its route is public".into()) };
        let identify = async |request| {
            let audience = Audience::server(server, below);
            let caller = snapshot.identity.identify(request, audience, store, now).await;
            caller.map_err(|refusal| text(refusal.denial))
        };
        let read = |request| Call::read(request, server, below, &snapshot.access.catalog);
        let (caller, call) = (identify(&first).await?, read(&first));
        let source = first.source(snapshot.trusted_hops);
        let context = Context { snapshot: &snapshot, server, request: &first, source, now };

        let started = Instant::now();
        for request in &requests {
            match part {
                Part::Read => {
                    black_box(read(request)).fault.map_or(Ok(()), |fault| Err(text(fault)))?;
                }
                Part::Identify => drop(identify(request).await?),
                Part::Judge => {
                    let judged = judge(&context, caller.token(), &call).await;
                    let grounds = judged.and_then(|judgement| judgement.grounds);
                    grounds.map_err(|refusal| text(refusal.denial))?;
                }
                Part::Whole => {
                    if let Outcome::Denial(denial) = gate.check(request).await.outcome {
                        return Err(text(denial));
                    }
                }
            }
        }
        Ok(started.elapsed())
    }
}

const AT_ONCE: usize = 256;
