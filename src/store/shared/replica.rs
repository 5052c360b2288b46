//! Keeps this replica's registry and secret the same as the shared store's, in both directions.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use prometheus::{IntCounter, IntGauge};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::ledger::{Kind, Ledger};
use super::link::{Failure, Outage};
use crate::base::clock::Time;
use crate::base::{Map, Set, metrics};
use crate::denial::{Denial, Reason};
use crate::store::secret::Secret;
use crate::store::{Entry, Registry};

pub(in crate::store) struct Replica {
    pub secret: ArcSwap<Secret>,
    ledger: Arc<Ledger>,
    registry: Arc<Registry>,
    /// The eras in which the store has answered `register` since the last sync began.
    answered_in: Mutex<Set<u32>>,
    started: Instant,
    /// Milliseconds after `started`.
    current_until: AtomicU64,
}

/// How much of the store's registry this replica has read.
#[derive(Clone, Copy, Default)]
struct Cursor {
    /// Zero before the first sync.
    era: u32,
    change: u64,
    /// Whether the store is known to have all that this replica has.
    compared: bool,
}

impl Replica {
    pub(super) fn new(ledger: Arc<Ledger>, registry: Arc<Registry>, now: Time) -> Self {
        LazyLock::force(&RESTORED);
        JOURNAL_OK.set(1);
        UP.set(0);
        let secret = ArcSwap::from_pointee(Secret::generate(now));
        let (started, current_until) = (Instant::now(), AtomicU64::new(0));
        Self { secret, ledger, registry, answered_in: Mutex::default(), started, current_until }
    }

    pub fn check_current(&self) -> Result<(), Denial> {
        (self.milliseconds(Instant::now()) < self.current_until.load(Ordering::Acquire))
            .ok_or_else(|| Reason::StoreUnavailable.because("the gate is not in step with it"))
    }

    pub async fn register(&self, entry: Entry) -> Result<bool, Denial> {
        if self.registry.has_version(&entry) {
            return Ok(false);
        }
        let (arguments, began) = (encode(&entry)?, Instant::now());
        let (era, (written, stored)): (_, (bool, String)) = loop {
            match self.ledger.tend("register", &arguments).await? {
                (era, Some(answer)) => break (era, answer),
                // Another replica may be about to restore this very version.
                _ if began.elapsed() < 2 * SETTLE => sleep(POLL_EVERY / 4).await,
                _ => return Err(Reason::StoreUnavailable.because("it is being restored")),
            }
        };
        self.registry.merge(vec![decode(&stored)?]);
        self.answered_in.lock().insert(era);
        // The entry is in force, so a failing disk changes nothing. `keep_journal` reports it.
        drop(timeout(WAIT_FOR_DISK, self.record()).await);
        // A Cluster's client may have sent it twice.
        Ok(written || stored == arguments.3)
    }

    pub(super) async fn follow(self: Arc<Self>) {
        let (mut cursor, link) = (Cursor::default(), &self.ledger.link);
        let mut outage = Outage::new("cannot read the store's agents and revocations");
        loop {
            // An answer from an earlier era may have come after the comparison for this one.
            cursor.compared &= self.answered_in.lock().drain().all(|era| era == cursor.era);
            let synced = self.sync(cursor).await;
            cursor = outage.note(link, synced).unwrap_or(cursor);
            UP.set(self.check_current().is_ok().into());
            // The first connection is usually a moment away.
            let starting = cursor.era == 0 && self.started.elapsed() < POLL_EVERY;
            sleep(if starting { POLL_EVERY / 20 } else { POLL_EVERY }).await;
        }
    }

    /// Apart from `follow`, so that a slow disk delays no revocation.
    pub(super) async fn keep_journal(self: Arc<Self>) {
        let mut outage = Outage::new("cannot keep a copy of agents and revocations in `state_dir`");
        loop {
            let seen = self.registry.generation();
            let recorded = outage.log(&self.ledger.link.server, self.record().await).is_some();
            JOURNAL_OK.set(recorded.into());
            match recorded {
                true => self.registry.changed(seen).await,
                false => sleep(RETRY_JOURNAL).await,
            }
        }
    }

    async fn record(&self) -> Result<(), Failure> {
        let registry = Arc::clone(&self.registry);
        let recorded = spawn_blocking(move || registry.record()).await;
        recorded.unwrap_or_else(|error| Err(error.to_string())).map_err(Failure::Other)
    }

    /// One small call, unless something has changed.
    async fn sync(&self, mut cursor: Cursor) -> Result<Cursor, Failure> {
        let was_synced = cursor.era != 0;
        // While comparing, what we know and have not yet met in the store.
        let (mut missing, mut news) = (Map::<String, Arc<Entry>>::default(), Vec::new());
        let read = async {
            loop {
                let asked = Instant::now();
                let (era, (page, change, secret, settled)): (_, (Vec<String>, _, String, bool)) =
                    self.ledger.tend("changes", &cursor.change).await?;
                if era != cursor.era || !cursor.compared {
                    cursor = Cursor { era, change: 0, compared: true };
                    let known = self.registry.all().into_iter();
                    missing = known.map(|entry| (entry.key.clone(), entry)).collect();
                    continue;
                }
                for json in &page {
                    let entry = decode(json)?;
                    if missing.get(&entry.key).is_some_and(|known| !known.supersedes(&entry)) {
                        missing.remove(&entry.key);
                    }
                    if self.registry.get(&entry.key).is_none_or(|known| entry.supersedes(&known)) {
                        news.push(entry);
                    }
                }
                cursor.change = change;
                if page.len() < PAGE {
                    return Ok::<_, Failure>((asked, secret, settled));
                }
            }
        };
        let read = read.await;
        // At once, so that what follows from the registry is worked out once.
        self.registry.merge(news);
        let (asked, secret, settled) = read?;
        self.restore(missing.into_values().collect()).await?;
        self.agree_on_secret(secret, was_synced).await?;
        if settled {
            self.current_until.store(self.milliseconds(asked + CUT_OFF), Ordering::Release);
        }
        Ok(cursor)
    }

    async fn restore(&self, entries: Vec<Arc<Entry>>) -> Result<(), Failure> {
        let mut restored = 0;
        for page in entries.chunks(PAGE) {
            let page = page.iter().map(|entry| encode(entry)).collect::<Result<Vec<_>, _>>()?;
            restored += self.ledger.tend::<u64>("restore", &page).await?.1;
        }
        if restored > 0 {
            RESTORED.inc_by(restored);
            tracing::warn!(restored, "gave the store agents and revocations that it lacked");
        }
        Ok(())
    }

    /// The oldest secret that has been in use wins, so a newcomer at an emptied store voids nothing.
    async fn agree_on_secret(&self, mut stored: String, in_use: bool) -> Result<(), Failure> {
        let own = self.secret.load_full();
        if stored.is_empty() || (in_use && own.text < stored) {
            let arguments = (stored.as_str(), own.text.as_str());
            stored = self.ledger.tend("offer_secret", &arguments).await?.1;
        }
        if !in_use || stored < own.text {
            self.secret.store(Arc::new(Secret::from_text(stored)));
        }
        Ok(())
    }

    fn milliseconds(&self, time: Instant) -> u64 {
        time.duration_since(self.started).as_millis() as u64
    }
}

/// The key is never empty, as the member that marks a ledger's key is.
fn encode(entry: &Entry) -> Result<(String, u64, u64, String), Failure> {
    let json = serde_json::to_string(entry).map_err(|error| Failure::Other(error.to_string()))?;
    // What no replica could read back would cut them all off.
    decode(&json).map(|_| (format!(":{}", entry.key), entry.version, entry.rank(), json))
}

fn decode(json: &str) -> Result<Entry, Failure> {
    serde_json::from_str(json).map_err(|error| {
        Failure::Other(format!("an entry cannot be read ({:?})", error.classify()))
    })
}

pub(super) static KIND: LazyLock<Kind> = LazyLock::new(|| {
    let constants = [("PAGE", PAGE as i64), ("SETTLE_MS", SETTLE.as_millis() as i64)];
    let keys = &["entries", "versions", "changes"];
    Kind::new("registry", keys, &constants, include_str!("registry.lua"))
});
static UP: LazyLock<IntGauge> = LazyLock::new(|| {
    metrics::gauge("toolgate_store_up", "1 while this replica is in step with the shared store.")
});
static JOURNAL_OK: LazyLock<IntGauge> = LazyLock::new(|| {
    let help = "0 while this replica cannot copy agents and revocations to its disk.";
    metrics::gauge("toolgate_store_journal_ok", help)
});
static RESTORED: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Agents and revocations that this replica gave back to the shared store.";
    metrics::counter("toolgate_store_restored_total", help)
});

const POLL_EVERY: Duration = Duration::from_millis(200);
/// How long a replica trusts its registry after it last read the store's.
const CUT_OFF: Duration = Duration::from_secs(4);
/// How long replicas have, after a loss, to reconnect and begin to restore.
const SETTLE: Duration = Duration::from_millis(1500);
const WAIT_FOR_DISK: Duration = Duration::from_secs(1);
const RETRY_JOURNAL: Duration = Duration::from_secs(2);
const PAGE: usize = 250;
