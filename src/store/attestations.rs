//! The embedded ledger of spent attestations, which outlives a restart.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::journal::Journal;
use crate::base::Set;
use crate::base::clock::Time;
use crate::base::crypto::Digest;

/// What the ledger needs to know of an attestation.
#[derive(Clone, Copy)]
pub struct AttestationUse {
    /// Of its issuer and `jti`.
    pub id: Digest,
    pub issued_at: i64,
    pub expires: i64,
}

pub(super) struct SpentAttestations {
    path: PathBuf,
    open: Mutex<Option<Open>>,
}

struct Open {
    journal: Journal,
    ids: Set<String>,
    /// The latest expiry of any that was dropped, so that a clock stepping back reopens none.
    forgotten_until: i64,
    compact_at: usize,
}

#[derive(Serialize, Deserialize)]
struct Spent {
    /// None stands for all that expired up to this time.
    id: Option<String>,
    expires: i64,
}

impl SpentAttestations {
    pub fn new(state_dir: &Path) -> Self {
        Self { path: state_dir.join("attestations.jsonl"), open: Mutex::default() }
    }

    pub fn spend(&self, used: AttestationUse, now: Time) -> Result<bool, String> {
        let mut slot = self.open.lock();
        let mut open = match slot.take().filter(|open| open.journal.lines < open.compact_at) {
            Some(open) => open,
            None => self.compact(now)?,
        };
        let id = used.id.to_string();
        let fresh = used.expires > open.forgotten_until && open.ids.insert(id.clone());
        if fresh {
            open.journal = open.journal.append(&[Spent { id: Some(id), expires: used.expires }])?;
        }
        *slot = Some(open);
        Ok(fresh)
    }

    fn compact(&self, now: Time) -> Result<Open, String> {
        let (mut ids, mut forgotten_until) = (Set::default(), 0);
        let journal = Journal::take(&self.path, |mut records: Vec<Spent>| {
            let gone =
                records.extract_if(.., |spent| spent.id.is_none() || spent.expires < now.unix());
            forgotten_until = gone.map(|spent| spent.expires).max().unwrap_or(0);
            ids.extend(records.iter().filter_map(|spent| spent.id.clone()));
            records.push(Spent { id: None, expires: forgotten_until });
            records
        })?;
        Ok(Open { compact_at: 2 * journal.lines + 1000, journal, ids, forgotten_until })
    }
}
