//! Step 5: every decision becomes one line of a hash chain, before the call may go ahead.
//!
//! Checks add lines to a batch. One task hands each batch to a thread that owns the file, so
//! a stuck disk or pipe delays no check past the deadline, and one write serves many checks.

mod chain;
mod head_record;
mod privacy;
mod record;
mod sink;
mod verify;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::IntCounter;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;

pub use self::chain::ChainKey;
pub use self::head_record::find_head_file;
pub use self::privacy::{ArgumentsKey, redact_uris};
use self::record::Batch;
pub use self::record::{Approved, DecisionId, Ending, Record, Summary};
use self::sink::Sink;
pub use self::verify::{Broken, Loss, Verifier};
use self::writer::{Job, Jobs, Writer};
use crate::base::clock::{Clock, SKEW, Time};
use crate::base::crypto::{Digest, hex, random};
use crate::base::problems::Located;
use crate::base::values::Span;
use crate::base::{Map, metrics};
use crate::denial::{Denial, Reason};

/// The audit log.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AuditConfig {
    /// Default: standard output.
    pub file: Option<PathBuf>,
    /// Records argument values, their plain SHA-256 and whole resource URIs too.
    pub arguments: bool,
    /// Behind Envoy, sends every answer through ext_proc, so that each call gets an outcome line.
    pub all_outcomes: bool,
    /// A file with a secret of 32 bytes or more, without which nobody can forge the chain.
    pub key_file: Option<Located<PathBuf>>,
    /// How long a line may take to write before its call is refused. Default: 500ms.
    pub timeout: Option<Span>,
    /// Lines a second for callers who are not identified; the rest are counted. Default: 20.
    pub stranger_rate: Option<u32>,
}

/// The settings that the log is opened with, which hold until a restart.
#[derive(Clone, PartialEq)]
pub struct AuditSettings {
    pub file: Option<PathBuf>,
    pub key: Option<ChainKey>,
    pub timeout: Duration,
    pub stranger_rate: u32,
}

pub struct Audit {
    shared: Arc<Shared>,
    flusher: Mutex<Option<JoinHandle<()>>>,
    run: u64,
    decisions: AtomicU64,
}

/// Evidence that a decision's line has been handed to the operating system.
pub struct Receipt(());

impl Audit {
    /// Must be called inside the runtime that serves checks.
    pub fn open(settings: &AuditSettings, state_dir: &Path, clock: Clock) -> Result<Self, String> {
        LazyLock::force(&FAILURES);
        LazyLock::force(&DROPPED);
        let run = u64::from_be_bytes(random());
        let host = std::env::var("HOSTNAME").map(|name| name + "-").unwrap_or_default();
        let instance = host + &hex(run.to_be_bytes().into_iter().take(4));
        let sink = Sink::open(settings.file.as_deref(), state_dir)?;
        let arguments_key = ArgumentsKey::load(settings.key.as_ref(), state_dir)
            .map_err(|error| error.to_string())?
            .unwrap_or_else(|| ArgumentsKey::generate(state_dir));
        let ends_chain = sink.is_stream();
        let jobs = Writer::spawn(sink, settings.key.clone(), &instance)?;
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            wake: Notify::new(),
            strangers: Mutex::default(),
            stranger_rate: settings.stranger_rate,
            arguments_key,
        });
        let flusher = Flusher {
            shared: Arc::clone(&shared),
            jobs,
            timeout: settings.timeout,
            clock,
            ends_chain,
        };
        Ok(Self {
            shared,
            flusher: Mutex::new(Some(tokio::spawn(flusher.run()))),
            run,
            decisions: AtomicU64::new(0),
        })
    }

    pub fn arguments_key(&self) -> &ArgumentsKey {
        &self.shared.arguments_key
    }

    pub fn next_id(&self) -> DecisionId {
        DecisionId::new(self.run, self.decisions.fetch_add(1, Ordering::Relaxed))
    }

    /// Queues the line at once. The future tells whether it was written in time.
    pub fn record(
        &self,
        record: &Record<'_>,
    ) -> impl Future<Output = Result<Receipt, Denial>> + use<> {
        let written = self.shared.enqueue(record);
        async move {
            let written = match written {
                Some(written) => written.await.is_ok(),
                None => false,
            };
            written.then_some(Receipt(())).ok_or(Reason::AuditUnavailable.into())
        }
    }

    /// Nothing waits for this line, since the call has been made.
    pub fn record_outcome(&self, time: Time, id: DecisionId, ending: Ending, took: Duration) {
        self.shared.push(&record::outcome_line(time, id, ending, took), None);
    }

    /// Records a change of state. It is queued even while the log is stalled.
    pub fn record_change(
        &self,
        time: Time,
        kind: &str,
        members: &serde_json::Value,
    ) -> impl Future<Output = ()> + use<> {
        let (written, receiver) = oneshot::channel();
        let waiter = Some(Waiter { written, conditional: None });
        self.shared.push(&record::change_line(time, kind, members), waiter);
        async { drop(receiver.await) }
    }

    pub fn is_healthy(&self) -> bool {
        !self.shared.queue.lock().stalled
    }

    /// Writes what is left, and takes no more.
    pub async fn close(&self) {
        self.shared.queue.lock().closed = true;
        self.shared.wake.notify_one();
        let flusher = self.flusher.lock().take();
        if let Some(flusher) = flusher {
            drop(tokio::time::timeout(CLOSE_WITHIN, flusher).await);
        }
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        self.shared.queue.lock().closed = true;
        self.shared.wake.notify_one();
    }
}

struct Shared {
    queue: Mutex<Queue>,
    wake: Notify,
    /// The current second, and the lines that strangers have had in it. Those with a genuine
    /// token count under its holder, so that noise cannot hide the use of a stolen one.
    strangers: Mutex<(i64, Map<Option<Digest>, u32>)>,
    stranger_rate: u32,
    arguments_key: ArgumentsKey,
}

#[derive(Default)]
struct Queue {
    batch: Batch,
    waiters: Vec<Waiter>,
    /// Decisions that get no line of their own, by what they said.
    counts: Map<Summary, u64>,
    stalled: bool,
    closed: bool,
}

struct Waiter {
    written: oneshot::Sender<()>,
    /// The id of a call that goes ahead only if its line is written in time.
    conditional: Option<DecisionId>,
}

impl Shared {
    fn enqueue(&self, record: &Record<'_>) -> Option<oneshot::Receiver<()>> {
        let has_line = !record.from_stranger || self.admits_stranger(record);
        // Written before the lock is taken, so that a large record holds up no other check.
        let line = has_line.then(|| record.line(&self.arguments_key));
        let mut queue = self.queue.lock();
        let down = queue.stalled || queue.closed || queue.batch.len() > MAX_BATCH_BYTES;
        let Some(line) = line.filter(|_| !down) else {
            let refused =
                record.needs_receipt.then_some(Summary::refusal(Reason::AuditUnavailable));
            *queue.counts.entry(refused.unwrap_or(record.summary)).or_default() += 1;
            return None;
        };
        let (written, receiver) = oneshot::channel();
        let first = queue.batch.is_empty();
        queue.batch.push(&line);
        queue
            .waiters
            .push(Waiter { written, conditional: record.needs_receipt.then_some(record.id) });
        drop(queue);
        if first {
            self.wake.notify_one();
        }
        Some(receiver)
    }

    fn push(&self, line: &str, waiter: Option<Waiter>) {
        let mut queue = self.queue.lock();
        if queue.closed || queue.batch.len() > 2 * MAX_BATCH_BYTES {
            return DROPPED.inc();
        }
        let first = queue.batch.is_empty();
        queue.batch.push(line);
        if !queue.stalled {
            queue.waiters.extend(waiter);
        }
        drop(queue);
        if first {
            self.wake.notify_one();
        }
    }

    fn admits_stranger(&self, record: &Record<'_>) -> bool {
        let (now, holder) = (record.time.unix(), record.token.map(|token| token.holder));
        let (second, lines) = &mut *self.strangers.lock();
        // Checks finish out of order, so only a step of the clock starts an earlier second anew.
        if !(*second - SKEW..=*second).contains(&now) {
            (*second, *lines) = (now, Map::default());
        }
        let lines = lines.entry(holder).or_default();
        *lines = lines.saturating_add(1);
        *lines <= self.stranger_rate
    }
}

struct Flusher {
    shared: Arc<Shared>,
    jobs: Jobs,
    timeout: Duration,
    clock: Clock,
    /// A stream's chain is not taken up again, so its end is marked.
    ends_chain: bool,
}

impl Flusher {
    async fn run(self) {
        let mut tick = tokio::time::interval(Duration::from_secs(1));
        let mut spare = Batch::default();
        loop {
            let counts_due = tokio::select! {
                biased;
                _ = tick.tick() => true,
                () = self.shared.wake.notified() => false,
            };
            // Checks that are ready to run get to join the batch first.
            tokio::task::yield_now().await;
            let (batch, waiters, closed) = {
                let mut queue = self.shared.queue.lock();
                if counts_due || queue.closed {
                    for (summary, count) in std::mem::take(&mut queue.counts) {
                        queue.batch.push(&record::count_line(self.clock.now(), summary, count));
                    }
                }
                (
                    std::mem::replace(&mut queue.batch, spare),
                    std::mem::take(&mut queue.waiters),
                    queue.closed,
                )
            };
            spare = if batch.is_empty() { batch } else { self.write(batch, waiters).await };
            if closed && self.shared.queue.lock().batch.is_empty() {
                break;
            }
            if closed {
                self.shared.wake.notify_one();
            }
        }
        if self.ends_chain {
            spare.push(&record::stop_line(self.clock.now()));
            self.write(spare, Vec::new()).await;
        }
    }

    /// Returns the batch, emptied, for its buffer to be used again.
    async fn write(&self, batch: Batch, waiters: Vec<Waiter>) -> Batch {
        let (done, mut written) = oneshot::channel();
        self.jobs.send(Job { batch, done });
        if let Ok(Ok(batch)) = tokio::time::timeout(self.timeout, &mut written).await {
            waiters.into_iter().for_each(|waiter| waiter.written.send(()).unwrap_or(()));
            return batch;
        }

        tracing::error!("the audit log cannot be written in time; calls are refused until it can");
        FAILURES.inc();
        {
            // These lines may yet reach the log saying `allow`, so each is followed by the truth.
            let mut queue = self.shared.queue.lock();
            queue.stalled = true;
            let queued = std::mem::take(&mut queue.waiters);
            for id in waiters.into_iter().chain(queued).filter_map(|waiter| waiter.conditional) {
                queue.batch.push(&record::correction_line(self.clock.now(), id));
            }
        }
        let Ok(batch) = written.await else { return std::future::pending().await };
        tracing::info!("the audit log can be written again");
        self.shared.queue.lock().stalled = false;
        self.shared.wake.notify_one();
        batch
    }
}

static FAILURES: LazyLock<IntCounter> = LazyLock::new(|| {
    metrics::counter(
        "toolgate_audit_stalls_total",
        "Times that the audit log could not be written in time.",
    )
});

static DROPPED: LazyLock<IntCounter> = LazyLock::new(|| {
    metrics::counter(
        "toolgate_audit_dropped_total",
        "Outcomes and changes that found no room while the audit log was stalled.",
    )
});

const MAX_BATCH_BYTES: usize = 64 << 20;
const CLOSE_WITHIN: Duration = Duration::from_secs(2);
