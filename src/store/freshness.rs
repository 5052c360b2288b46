//! When a DPoP proof is fresh, and the nonces that cover what a ledger cannot have seen.
//!
//! A ledger starts a new era whenever it may have lost entries. A nonce names the era of each part
//! of the ledger, so a proof that carries it can have been spent in that era alone.

use aws_lc_rs::constant_time::verify_slices_are_equal;

use super::secret::Secret;
use crate::base::clock::{SKEW, Time};
use crate::base::crypto::{Digest, base64url, from_base64url};

/// What the ledger needs to know of a proof.
pub struct ProofUse<'a> {
    pub key: Digest,
    pub id: &'a str,
    pub issued_at: i64,
    pub nonce: Option<&'a str>,
    /// Issuer, client and subject: whose share of the ledger this takes.
    pub holder: (&'a str, Option<&'a str>, &'a str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spend {
    Fresh { renew_nonce: bool },
    Replayed,
    NeedsNonce,
    Full,
    OverShare,
}

/// A fresh proof. It remains for the ledger to say whether it would have seen it before.
#[derive(Clone, Copy, Default)]
pub(super) struct Dated {
    pub made: i64,
    /// What its nonce says of this part of the ledger.
    pub era: Option<u32>,
    pub renew_nonce: bool,
}

impl Dated {
    /// None for a stale proof, and for a nonce that is not ours.
    pub fn of(proof: &ProofUse<'_>, secret: &Secret, part: usize, now: Time) -> Option<Self> {
        let now = now.unix();
        // A nonce stands in for `iat`, so a client with a wrong clock can still get through.
        let (made, era) = match proof.nonce {
            Some(nonce) => open(secret, nonce, part).map(|(issued, era)| (issued, Some(era)))?,
            None => (proof.issued_at, None),
        };
        (now - FRESH_FOR..=now + SKEW).contains(&made).then(|| Self {
            made,
            era,
            renew_nonce: era.is_some() && now - made >= FRESH_FOR / 2,
        })
    }
}

pub(super) fn nonce(secret: &Secret, eras: impl IntoIterator<Item = u32>, now: Time) -> String {
    let mut nonce = now.unix().to_be_bytes().to_vec();
    nonce.extend(eras.into_iter().flat_map(u32::to_be_bytes));
    nonce.extend(tag(secret, &nonce));
    base64url(nonce)
}

/// The time of a nonce, and its era for one part.
fn open(secret: &Secret, nonce: &str, part: usize) -> Option<(i64, u32)> {
    let bytes = from_base64url(nonce)?;
    let (sealed, given) = bytes.split_last_chunk::<TAG_BYTES>()?;
    verify_slices_are_equal(&tag(secret, sealed), given).ok()?;
    let (issued, eras) = sealed.split_first_chunk()?;
    Some((i64::from_be_bytes(*issued), u32::from_be_bytes(*eras.as_chunks().0.get(part)?)))
}

fn tag(secret: &Secret, sealed: &[u8]) -> [u8; TAG_BYTES] {
    secret.mac("dpop nonce", sealed).0.first_chunk().copied().unwrap_or_default()
}

/// Seconds for which a proof, or a nonce, is fresh.
pub const FRESH_FOR: i64 = 60;
/// Times reach a ledger slightly out of order, from checks under way and from replicas' clocks.
pub(super) const CLOCK_SLACK: i64 = 3;
const TAG_BYTES: usize = 18;
