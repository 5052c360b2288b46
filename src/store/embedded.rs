//! The store of a single process: tables in memory, with files under `state_dir`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::attestations::SpentAttestations;
use super::high_water::HighWater;
use super::owners::Owners;
use super::proofs::{ProofLedger, ProofSnapshot};
use super::secret::Secret;
use super::state_directory::StateError;
use super::table::Table;
use super::{StoreSettings, snapshot};
use crate::base::clock::Time;

pub(super) struct Embedded {
    state_dir: PathBuf,
    pub secret: Secret,
    pub persistent_secret: Secret,
    pub proofs: ProofLedger,
    pub high_water: HighWater,
    pub owners: Owners,
    pub attestations: Arc<SpentAttestations>,
    pub table: Table,
}

#[derive(Serialize, Deserialize)]
struct SavedProofs {
    /// The value of `proofs.newest` at shutdown. It differs once another process has spent a proof.
    watermark: i64,
    ledger: ProofSnapshot,
}

impl Embedded {
    pub fn open(settings: &StoreSettings, now: Time) -> Result<Self, StateError> {
        let StoreSettings { state_dir, proof_capacity, memory_limit, .. } = settings;
        let owners = Owners::open(state_dir, memory_limit.ownership_bytes(), now)?;
        let (high_water, watermark) = HighWater::open(state_dir);
        let proofs = match snapshot::take::<SavedProofs>(&state_dir.join(PROOFS_FILE)) {
            Some(saved) if saved.watermark == watermark => {
                ProofLedger::from_snapshot(*proof_capacity, saved.ledger)
            }
            _ => ProofLedger::new(*proof_capacity, watermark, now),
        };
        let records = snapshot::take(&state_dir.join(TABLE_FILE)).unwrap_or_default();
        Ok(Self {
            state_dir: state_dir.clone(),
            secret: Secret::generate(now),
            persistent_secret: Secret::load_or_create(&state_dir.join("key.json"), now),
            proofs,
            high_water,
            owners,
            attestations: Arc::new(SpentAttestations::new(state_dir)),
            table: Table::new(memory_limit.consent_bytes(), records),
        })
    }

    /// Moves the spent proofs and the table into snapshots for the next process.
    pub async fn close(&self) {
        let (ledger, records) = (self.proofs.close(), self.table.take_records());
        self.owners.flush().await;
        let proofs = SavedProofs { watermark: self.high_water.flush().await, ledger };
        let state_dir = self.state_dir.clone();
        let save = move || {
            snapshot::save(&state_dir.join(PROOFS_FILE), proofs);
            if !records.is_empty() {
                snapshot::save(&state_dir.join(TABLE_FILE), records);
            }
        };
        drop(tokio::task::spawn_blocking(save).await);
    }

    /// For a process with a shared store, after which the snapshots would be outdated.
    pub fn delete_snapshots(state_dir: &Path) {
        for name in [PROOFS_FILE, TABLE_FILE] {
            snapshot::unlink(&state_dir.join(name));
        }
    }
}

const PROOFS_FILE: &str = "proofs.json";
const TABLE_FILE: &str = "consent.json";
