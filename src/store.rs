//! Ledgers: state that, unlike a cache, may never be forgotten early.
//!
//! Each operation is atomic, and means the same in the embedded store and in a shared one.

mod agents;
mod attestations;
mod backend_marker;
mod config;
mod embedded;
mod freshness;
mod high_water;
mod journal;
mod owners;
mod ownership;
mod proofs;
mod registry;
mod secret;
mod shared;
mod snapshot;
mod state_directory;
mod table;

use std::sync::Arc;
use std::time::Duration;

pub use self::agents::{AgentHistory, ClientKey};
pub use self::attestations::AttestationUse;
use self::backend_marker::record_backend;
pub use self::config::{StoreConfig, StoreSettings};
use self::embedded::Embedded;
pub use self::freshness::{FRESH_FOR, ProofUse, Spend};
pub use self::ownership::{MAX_ORIGIN_BYTES, OwnedId, Ownership};
pub use self::registry::{Entry, Registry};
use self::shared::Shared;
use self::state_directory::StateLock;
pub use self::table::{Edit, Place, Text};
use crate::base::clock::{Clock, Time};
use crate::base::crypto::Digest;
use crate::denial::{Denial, Reason};

/// It outlives every reload of the config.
pub struct Store {
    pub agents: AgentHistory,
    pub registry: Arc<Registry>,
    backend: Backend,
    state_lock: StateLock,
    /// What was issued up to this Unix time may be spent in the backend that was used before.
    replay_cutoff: i64,
}

/// The shared store's futures are boxed, so that they do not swell every check of an embedded one.
enum Backend {
    Embedded(Box<Embedded>),
    Shared(Box<Shared>),
}

impl Store {
    /// Locks `state_dir`. Must be called inside the runtime that serves checks. It waits for no
    /// server.
    pub fn open(
        settings: &StoreSettings,
        registry: Arc<Registry>,
        clock: &Clock,
    ) -> Result<Self, String> {
        let state_dir = &settings.state_dir;
        let state_lock = StateLock::acquire(state_dir).map_err(|error| error.to_string())?;
        // The previous process may have written since `registry` was read.
        registry.reload()?;
        let agents = AgentHistory::open(state_dir)?;
        let backend = match &settings.server {
            Some(server) => {
                Embedded::delete_snapshots(state_dir);
                Backend::Shared(Box::new(Shared::start(
                    server,
                    settings.proof_capacity,
                    Arc::clone(&registry),
                    state_lock.get_directory_id(),
                    clock,
                )))
            }
            None => {
                let embedded = Embedded::open(settings, clock.now());
                Backend::Embedded(Box::new(embedded.map_err(|error| error.to_string())?))
            }
        };
        let replay_cutoff =
            record_backend(state_dir, settings.is_shared(), clock.now()).unwrap_or(i64::MIN);
        Ok(Self { agents, registry, backend, state_lock, replay_cutoff })
    }

    /// Saves what a clean restart keeps, and unlocks `state_dir`. No request may follow.
    pub async fn close(&self) {
        if let Backend::Embedded(store) = &self.backend
            && tokio::time::timeout(CLOSE_TIMEOUT, store.close()).await.is_err()
        {
            // A write is still in progress, so the lock is held until the process exits.
            return;
        }
        self.state_lock.release();
    }

    /// Refuses while the registry may lack what another replica has written.
    pub fn check_current(&self) -> Result<(), Denial> {
        match &self.backend {
            Backend::Embedded(_) => Ok(()),
            Backend::Shared(store) => store.replica.check_current(),
        }
    }

    /// A MAC that every replica of this store computes alike. It may change at a restart.
    pub fn mac(&self, purpose: &str, message: &[u8]) -> Digest {
        match &self.backend {
            Backend::Embedded(store) => store.secret.mac(purpose, message),
            Backend::Shared(store) => store.replica.secret.load().mac(purpose, message),
        }
    }

    /// Like [`Store::mac`], but a restart of the embedded store does not change it.
    pub fn persistent_mac(&self, purpose: &str, message: &[u8]) -> Digest {
        match &self.backend {
            Backend::Embedded(store) => store.persistent_secret.mac(purpose, message),
            Backend::Shared(_) => self.mac(purpose, message),
        }
    }

    /// Records a verified proof, unless it is stale or was recorded before.
    pub async fn spend_proof(&self, proof: &ProofUse<'_>, now: Time) -> Result<Spend, Denial> {
        if proof.nonce.is_none() && proof.issued_at <= self.replay_cutoff {
            return Ok(Spend::NeedsNonce);
        }
        match &self.backend {
            Backend::Embedded(store) => {
                let spend = store.proofs.spend(proof, now);
                // A nonce is void once the spent proofs are lost, so its proofs need no mark.
                let needs_mark = matches!(spend, Spend::Fresh { .. }) && proof.nonce.is_none();
                let is_safe = !needs_mark || store.high_water.covers(proof.issued_at).await;
                Ok(if is_safe { spend } else { Spend::NeedsNonce })
            }
            Backend::Shared(store) => {
                let spent = store.proofs.spend(proof, &store.replica.secret.load(), now);
                spent.await
            }
        }
    }

    pub fn nonce(&self, now: Time) -> String {
        match &self.backend {
            Backend::Embedded(store) => store.proofs.nonce(now),
            Backend::Shared(store) => store.proofs.nonce(&store.replica.secret.load(), now),
        }
    }

    /// Assigns `id` to `owner` unless it is [`Ownership::Foreign`].
    ///
    /// An `origin` of up to [`MAX_ORIGIN_BYTES`] replaces the stored one, and `None` keeps it.
    pub async fn claim(
        &self,
        id: OwnedId,
        owner: Digest,
        origin: Option<&str>,
        now: Time,
    ) -> Result<Ownership, Denial> {
        if origin.is_some_and(|origin| origin.len() > MAX_ORIGIN_BYTES) {
            return Err(Reason::InternalError.because("`origin` exceeds `MAX_ORIGIN_BYTES`"));
        }
        match &self.backend {
            Backend::Embedded(store) => {
                store.owners.claim(id, owner, origin.map(Text::from), now).await
            }
            Backend::Shared(store) => Box::pin(store.owners.claim(id, owner, origin, now)).await,
        }
    }

    /// Looks up `id`, and resets its idle timeout if `caller` owns it.
    pub async fn use_id(
        &self,
        id: OwnedId,
        caller: Digest,
        now: Time,
    ) -> Result<Ownership, Denial> {
        match &self.backend {
            Backend::Embedded(store) => Ok(store.owners.use_id(id, caller, now)),
            Backend::Shared(store) => Box::pin(store.owners.use_id(id, caller, now)).await,
        }
    }

    /// Makes `id` [`Ownership::Unknown`] if `owner` owns it, and returns whether that was so.
    pub async fn release(&self, id: OwnedId, owner: Digest) -> Result<bool, Denial> {
        match &self.backend {
            Backend::Embedded(store) => Ok(store.owners.release(id, owner).await),
            Backend::Shared(store) => Box::pin(store.owners.release(id, owner)).await,
        }
    }

    /// Which of the ids are `owner`'s. It claims none.
    pub async fn owned(
        &self,
        ids: &[Digest],
        owner: Digest,
        now: Time,
    ) -> Result<Vec<bool>, Denial> {
        match &self.backend {
            Backend::Embedded(store) => {
                Ok(ids.iter().map(|&id| store.owners.is_owned(id, owner, now)).collect())
            }
            Backend::Shared(store) => Box::pin(store.owners.owned(ids, owner, now)).await,
        }
    }

    /// Records an attestation for good. False if it was, or may have been, spent before.
    pub async fn spend_attestation(&self, used: AttestationUse, now: Time) -> Result<bool, Denial> {
        if used.issued_at <= self.replay_cutoff {
            return Ok(false);
        }
        match &self.backend {
            Backend::Embedded(store) => {
                let attestations = Arc::clone(&store.attestations);
                on_disk(move || attestations.spend(used, now)).await
            }
            Backend::Shared(store) => Box::pin(store.spend_attestation(used)).await,
        }
    }

    /// The table's records at these keys.
    pub async fn read<const N: usize>(
        &self,
        keys: [&str; N],
        now: Time,
    ) -> Result<[Option<Text>; N], Denial> {
        match &self.backend {
            Backend::Embedded(store) => Ok(store.table.read(keys, now)),
            Backend::Shared(store) => Box::pin(store.table.read(keys, now)).await,
        }
    }

    /// Makes all the edits or, if an [`Edit::Expect`] does not hold, none.
    pub async fn commit(&self, edits: &[Edit], now: Time) -> Result<bool, Denial> {
        match &self.backend {
            Backend::Embedded(store) => store.table.commit(edits, now),
            Backend::Shared(store) => Box::pin(store.table.commit(edits, now)).await,
        }
    }

    /// The records of one of the table's lists whose rank is below `below`, highest first.
    pub async fn list(
        &self,
        name: &str,
        below: i64,
        limit: usize,
        now: Time,
    ) -> Result<Vec<Text>, Denial> {
        match &self.backend {
            Backend::Embedded(store) => Ok(store.table.list(name, below, limit, now)),
            Backend::Shared(store) => Box::pin(store.table.list(name, below, limit, now)).await,
        }
    }

    /// Writes an entry for good, and into this replica's registry before it returns.
    /// False if the key already has this version or a later one, which the registry then holds.
    pub async fn register(&self, entry: Entry) -> Result<bool, Denial> {
        match &self.backend {
            Backend::Embedded(_) => {
                let registry = Arc::clone(&self.registry);
                on_disk(move || registry.write(entry)).await
            }
            Backend::Shared(store) => Box::pin(store.replica.register(entry)).await,
        }
    }

    /// Frees what has expired. To be called a few times a second.
    pub fn maintain(&self, now: Time) {
        // A shared store has tasks of its own for this.
        if let Backend::Embedded(store) = &self.backend {
            store.proofs.sweep(now);
            store.owners.maintain(now);
            store.table.sweep(now);
        }
    }
}

/// Waits for the disk on another thread, so that no other check does.
async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, Denial> {
    let done = tokio::task::spawn_blocking(work).await;
    done.unwrap_or_else(|error| Err(error.to_string())).map_err(|cause| {
        tracing::error!(cause, "cannot keep state on disk");
        Reason::StoreUnavailable.because("`state_dir` cannot be written")
    })
}

/// From this many entries on, a ledger holds each caller to a share.
const fn nearly_full(capacity: usize) -> usize {
    capacity / 10 * 8
}

/// A caller's share is this part of a ledger.
const SHARES: usize = 1000;
/// Keeps a stalled disk from blocking the exit.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
