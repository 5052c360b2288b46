//! Passes a caller's newer token to the open stream of its session, on any replica.
//!
//! The stream keeps one record in the store's table. Other requests of the session update that
//! record only if it exists, so a session without a stream stores nothing.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::RandomState;
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::{Exchange, Gate};
use crate::base::crypto::Digest;
use crate::denial::Denial;
use crate::identity::Token;
use crate::store::{Edit, Text};

/// The record must outlive the token, since the stream reads it after the expiry.
const RETENTION_SECONDS: i64 = 30;
const ASSUMED_CALLER_BYTES: usize = 1 << 30;
const MAX_UPDATE_ATTEMPTS: usize = 3;
const OFFERED_TOKEN_CAPACITY: usize = 10_000;

#[derive(Serialize, Deserialize)]
struct Record {
    /// The decision id of the stream that was opened last.
    stream: String,
    /// Of the newest token.
    expires: i64,
    /// Carries the newest token, unless that is the stream's own.
    ticket: Option<String>,
}

/// The pairs of session and token that were already offered, which saves a read for each request.
pub(super) struct OfferedTokens {
    hashes: Cache<u64, ()>,
    hasher: RandomState,
}

impl OfferedTokens {
    pub fn new() -> Self {
        Self { hashes: Cache::new(OFFERED_TOKEN_CAPACITY), hasher: RandomState::default() }
    }

    /// Returns whether the pair is new.
    pub fn insert(&self, session: &str, token: &Token) -> bool {
        let hash = self.hasher.hash_one((session, token.digest));
        let is_new = self.hashes.get(&hash).is_none();
        if is_new {
            self.hashes.insert(hash, ());
        }
        is_new
    }
}

/// The record of one open stream. Dropping it removes the record.
pub(super) struct RenewalSlot {
    gate: Arc<Gate>,
    key: Text,
    stream: String,
}

impl RenewalSlot {
    /// Returns `None` unless `exchange` is a GET in a session.
    pub async fn open(gate: &Arc<Gate>, exchange: &Exchange) -> Option<Self> {
        let key = build_key(exchange).filter(|_| exchange.http_method == http::Method::GET)?;
        let slot = Self { gate: Arc::clone(gate), key, stream: exchange.id.as_str().to_owned() };
        let expires = exchange.token.expires().unix();
        let take_over = |stored: Option<Record>| {
            let newer = stored.filter(|stored| stored.expires > expires);
            let (expires, ticket) =
                newer.map_or((expires, None), |newer| (newer.expires, newer.ticket));
            Some(build_put(&slot.key, &Record { stream: slot.stream.clone(), expires, ticket }))
        };
        gate.update_record(&slot.key, take_over).await.ok()?;
        Some(slot)
    }

    /// Returns the request that brought the newest token, if that has not expired.
    pub async fn find_newer_exchange(&self) -> Option<Exchange> {
        let now = self.gate.now();
        let [text] = self.gate.store.read([&self.key], now).await.ok()?;
        let record: Record = serde_json::from_str(&text?).ok()?;
        let exchange = self.gate.decode_ticket(&record.ticket?).ok()?;
        (now < exchange.token.expires()).then_some(exchange)
    }
}

impl Drop for RenewalSlot {
    fn drop(&mut self) {
        let Ok(runtime) = Handle::try_current() else { return };
        let (gate, key, stream) =
            (self.gate.clone(), self.key.clone(), std::mem::take(&mut self.stream));
        runtime.spawn(async move {
            let remove = |stored: Option<Record>| {
                (stored?.stream == stream).then(|| Edit::Remove(key.clone()))
            };
            gate.update_record(&key, remove).await
        });
    }
}

impl Gate {
    /// Offers the token of an allowed request to its session's stream. On a store error the stream
    /// ends with its own token.
    pub(super) async fn offer_token(&self, exchange: Exchange) {
        let Some(key) = build_key(&exchange) else { return };
        let exchange = Exchange { saved_request: None, ..exchange };
        let expires = exchange.token.expires().unix();
        let renew = |stored: Option<Record>| {
            let stored = stored.filter(|stored| stored.expires < expires)?;
            Some(build_put(
                &key,
                &Record { expires, ticket: Some(self.ticket(&exchange)), ..stored },
            ))
        };
        drop(self.update_record(&key, renew).await);
    }

    /// Applies the edit that `update` returns for the stored record, by compare-and-swap.
    async fn update_record(
        &self,
        key: &Text,
        update: impl Fn(Option<Record>) -> Option<Edit>,
    ) -> Result<(), Denial> {
        for _ in 0..MAX_UPDATE_ATTEMPTS {
            let [text] = self.store.read([key], self.now()).await?;
            let stored = text.as_deref().and_then(|text| serde_json::from_str(text).ok());
            let Some(edit) = update(stored) else { break };
            // These records are optional, so they never take from the reserve for approvals.
            let reserve = matches!(edit, Edit::Put { .. }).then(|| Edit::Reserve {
                added_bytes: edit.count_written_bytes(),
                caller_bytes: ASSUMED_CALLER_BYTES,
            });
            let edits: Vec<_> =
                [Edit::Expect(key.clone(), text), edit].into_iter().chain(reserve).collect();
            if self.store.commit(&edits, self.now()).await? {
                break;
            }
        }
        Ok(())
    }
}

/// The leading number is the version of [`Record`].
fn build_key(exchange: &Exchange) -> Option<Text> {
    let parts =
        [&*exchange.token.holder.to_string(), &exchange.server.url, exchange.session.as_ref()?];
    Some(format!("1:stream:{}", Digest::of_parts(parts)).into())
}

fn build_put(key: &Text, record: &Record) -> Edit {
    Edit::Put {
        key: key.clone(),
        text: serde_json::to_string(record).unwrap_or_default().into(),
        until: record.expires + RETENTION_SECONDS,
        lists: Vec::new(),
    }
}
