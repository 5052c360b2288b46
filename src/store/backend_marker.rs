//! `backend.json`: which backend last served from `state_dir`.
//!
//! Neither backend knows what was spent in the other, so a switch is a loss of replay state.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::base::clock::{SKEW, Time};
use crate::base::files::write_private;

#[derive(Serialize, Deserialize)]
struct BackendMarker {
    version: u32,
    is_shared: bool,
    /// A proof or an attestation issued up to this Unix time may be spent in the other backend.
    replay_cutoff: Option<i64>,
}

/// Records the backend of this process, and returns the replay cutoff of the latest switch.
pub(super) fn record_backend(state_dir: &Path, is_shared: bool, now: Time) -> Option<i64> {
    let path = state_dir.join("backend.json");
    let bytes = fs::read(&path).ok();
    let previous = bytes.and_then(|bytes| serde_json::from_slice::<BackendMarker>(&bytes).ok());
    let replay_cutoff = match previous {
        Some(previous) if previous.is_shared == is_shared => return previous.replay_cutoff,
        Some(_) => Some(now.unix() + SKEW),
        None => None,
    };
    let marker = BackendMarker { version: FORMAT_VERSION, is_shared, replay_cutoff };
    let json = serde_json::to_vec(&marker).map_err(io::Error::from);
    if let Err(error) = json.and_then(|json| write_private(&path, &json)) {
        tracing::warn!(cause = %error, "cannot write `backend.json` under `state_dir`");
    }
    replay_cutoff
}

const FORMAT_VERSION: u32 = 1;
