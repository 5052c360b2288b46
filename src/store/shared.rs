//! The store on Valkey or Redis. Each ledger is a few keys in one slot, behind one script.

mod ledger;
mod link;
mod owners;
mod proofs;
mod replica;
mod server;
mod table;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::join_all;
use prometheus::{IntGauge, IntGaugeVec};
use tokio::task::JoinSet;

use self::ledger::{Kind, Ledger};
use self::link::{Failure, Link, Outage};
use self::owners::Owners;
use self::proofs::Proofs;
use self::replica::Replica;
pub(super) use self::server::Server;
use self::table::Table;
use super::{AttestationUse, Registry};
use crate::base::clock::Clock;
use crate::base::crypto::Digest;
use crate::base::{Map, metrics};
use crate::denial::Denial;

pub(super) struct Shared {
    pub replica: Arc<Replica>,
    pub proofs: Proofs,
    pub owners: Owners,
    pub table: Table,
    attestations: Arc<Ledger>,
    /// Ended when the store is dropped.
    _tasks: JoinSet<()>,
}

impl Shared {
    pub fn start(
        server: &Server,
        capacity: usize,
        registry: Arc<Registry>,
        replica_id: Digest,
        clock: &Clock,
    ) -> Self {
        let link = Arc::new(Link::new(server.clone()));
        let ledger = |kind, tag| Arc::new(Ledger::new(kind, tag, &link, clock));
        let tags = || TAGS.into_iter().take(if server.cluster { TAGS.len() } else { 1 });
        let parts = |kind| tags().map(|tag| ledger(kind, tag)).collect::<Vec<_>>();
        let (proofs, owners) = (parts(&proofs::KIND), parts(&owners::KIND));
        let [home, ..] = TAGS;
        let (table, attestations) = (ledger(&table::KIND, home), ledger(&ATTESTATIONS, home));
        let replica = Arc::new(Replica::new(ledger(&replica::KIND, home), registry, clock.now()));

        let mut tasks = JoinSet::new();
        let swept = proofs.iter().chain(&owners).chain([&table, &attestations]).cloned().collect();
        tasks.spawn(sweep(Arc::clone(&link), swept, replica_id));
        tasks.spawn(Arc::clone(&replica).follow());
        tasks.spawn(Arc::clone(&replica).keep_journal());
        tasks.spawn(link.keep());
        Self {
            replica,
            proofs: Proofs::start(proofs, capacity, &mut tasks),
            owners: Owners::new(owners),
            table: Table(table),
            attestations,
            _tasks: tasks,
        }
    }

    pub async fn spend_attestation(&self, used: AttestationUse) -> Result<bool, Denial> {
        let arguments = (&used.id.0, used.issued_at, used.expires);
        let spent: Option<bool> = self.attestations.write("spend", &arguments).await?;
        Ok(spent.ok_or(Failure::OutOfMemory)?)
    }
}

/// Frees what has expired. It also finds a loss early, so that fewer calls are refused for it.
async fn sweep(link: Arc<Link>, ledgers: Vec<Arc<Ledger>>, replica_id: Digest) {
    let (mut outage, mut warned) = (Outage::new("part of the store cannot be used"), false);
    loop {
        drop(tokio::time::timeout(SWEEP_EVERY, link.renewed.notified()).await);
        if !link.is_connected() {
            continue;
        }
        let swept = join_all(ledgers.iter().map(|ledger| sweep_one(ledger, replica_id))).await;
        let swept = swept.into_iter().collect::<Result<Vec<_>, _>>();
        let Some(swept) = outage.note(&link, swept) else { continue };

        let mut entries = Map::<_, i64>::default();
        for (ledger, report) in ledgers.iter().zip(&swept) {
            *entries.entry(ledger.kind.name).or_default() += report.entry_count;
        }
        entries.iter().for_each(|(name, &count)| ENTRIES.with_label_values(&[name]).set(count));
        let evicts = swept.iter().any(|report| report.evicts);
        link.set_failover_possible(swept.iter().any(|report| report.is_failover_possible));
        EVICTS.set(evicts.into());
        if evicts && !warned {
            tracing::warn!(
                store = %link.server,
                "the store may evict toolgate's keys, which voids approvals; set `maxmemory-policy noeviction`"
            );
        }
        warned = evicts;
    }
}

struct SweepReport {
    entry_count: i64,
    /// Whether the ledger's node may evict its keys.
    evicts: bool,
    /// Whether the node recently lost a standby, which may have been promoted.
    is_failover_possible: bool,
}

async fn sweep_one(ledger: &Ledger, replica_id: Digest) -> Result<SweepReport, Failure> {
    loop {
        let (has_more, entry_count, evicts, is_failover_possible): (bool, _, _, _) =
            ledger.tend("sweep", &(SWEPT_AT_ONCE, &replica_id.0)).await?.1;
        if !has_more {
            return Ok(SweepReport { entry_count, evicts, is_failover_possible });
        }
    }
}

/// Which of `parts` a digest belongs to.
fn part_of(digest: &[u8], parts: usize) -> usize {
    usize::from(digest.first().copied().unwrap_or(0)) % parts
}

static ATTESTATIONS: LazyLock<Kind> = LazyLock::new(|| {
    let code =
        concat!(include_str!("shared/failover.lua"), include_str!("shared/attestations.lua"));
    Kind::new("attestations", &["spent", "replicas"], &[], code)
});
static ENTRIES: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    metrics::gauges("toolgate_store_entries", "Entries in the shared store.", &["ledger"])
});
static EVICTS: LazyLock<IntGauge> = LazyLock::new(|| {
    metrics::gauge("toolgate_store_evicts", "1 if the shared store may evict toolgate's keys.")
});

/// Hash tags whose slots lie in the middle of each eighth of a Cluster's slots.
const TAGS: [u16; 8] = [570, 750, 130, 310, 606, 426, 246, 520];
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// Few enough that no check waits long behind a sweep.
const SWEPT_AT_ONCE: usize = 500;
