//! The types and limits of session and task ownership that both backends share.

use super::Text;
use crate::base::crypto::Digest;
use crate::denial::{Denial, Reason};

/// A session id or a task id, as the store sees it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OwnedId {
    pub digest: Digest,
    /// An upstream never issues this id twice, so a replica may cache its owner briefly.
    pub is_unique: bool,
    /// Whether [`SHORT_IDLE_SECONDS`] may apply. A client replaces a lost session, but not a task.
    pub is_replaceable: bool,
}

/// The relation between an id and one caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// The caller owns the id. `origin` is the value stored by the claim.
    Owner { origin: Option<Text> },
    /// Another caller owns the id.
    Foreign,
    /// The id was never claimed, or it expired, was released, was evicted or was lost.
    Unknown,
}

pub(super) type Fingerprint = [u8; 16];

pub(super) fn fingerprint(digest: Digest) -> Fingerprint {
    digest.0.first_chunk().copied().unwrap_or_default()
}

pub(super) fn store_full() -> Denial {
    Reason::StoreFull.because("too many sessions and tasks")
}

pub const MAX_ORIGIN_BYTES: usize = 8 << 10;
/// The accounted size of an entry without its origin, including its indexes.
pub(super) const ENTRY_BYTES: usize = 256;
pub(super) const MAX_CAPACITY_BYTES: usize = 1_000_000 * ENTRY_BYTES;

/// The idle timeout of an id.
pub(super) const IDLE_SECONDS: i64 = 24 * 3600;
/// The idle timeout of a replaceable id if its owner exceeds [`HEAVY_OWNER_BYTES`], or if the
/// store is nearly full. It bounds the lifetime of sessions that a client never deletes.
pub(super) const SHORT_IDLE_SECONDS: i64 = 3600;
pub(super) const HEAVY_OWNER_BYTES: usize = 1000 * ENTRY_BYTES;
/// Added to each idle timeout, so that not every use of an id needs a write.
pub(super) const IDLE_SLACK_SECONDS: i64 = 60;

/// An owner's quota is the free space divided by this, and at least the capacity divided by
/// [`super::SHARES`]. A claim above the quota evicts that owner's least recently used ids.
pub(super) const FREE_SPACE_DIVISOR: usize = 4;
