//! The shared table of expiring records and ranked lists. After any loss it starts empty.

use std::sync::{Arc, LazyLock};

use super::ledger::{Kind, Ledger};
use crate::base::clock::Time;
use crate::base::crypto::{Digest, hex, random};
use crate::denial::Denial;
use crate::store::ownership::fingerprint;
use crate::store::table::{Edit, MAX_CAPACITY_BYTES, Text, compute_admission_limit, full};

pub(in crate::store) struct Table(pub(super) Arc<Ledger>);

impl Table {
    pub async fn read<const N: usize>(
        &self,
        keys: [&str; N],
        now: Time,
    ) -> Result<[Option<Text>; N], Denial> {
        let arguments = (now.unix(), Vec::from(keys.map(member)));
        let texts: Vec<Option<String>> = self.0.read("read", &arguments).await?;
        let mut texts = texts.into_iter();
        Ok(keys.map(|_| texts.next().flatten().map(Text::from)))
    }

    pub async fn commit(&self, edits: &[Edit], now: Time) -> Result<bool, Denial> {
        let edits = edits.iter().map(|edit| match edit {
            Edit::Expect(key, Some(text)) => ("holds", member(key), &**text, 0, Vec::new()),
            Edit::Expect(key, None) => ("lacks", member(key), "", 0, Vec::new()),
            Edit::Remove(key) => ("remove", member(key), "", 0, Vec::new()),
            &Edit::Reserve { added_bytes, caller_bytes } => {
                let limit = compute_admission_limit(MAX_CAPACITY_BYTES, added_bytes, caller_bytes);
                ("reserve", String::new(), "", limit as i64, Vec::new())
            }
            Edit::Put { key, text, until, lists } => {
                let places = lists.iter().flat_map(|(list, rank)| place(list, *rank));
                ("put", member(key), &**text, (*until).max(1), places.collect())
            }
        });
        // A Cluster's client sends a call again when its connection breaks.
        let receipt = self.0.link.server.cluster.then(|| format!("!{}", hex(random::<16>())));
        let arguments = (now.unix(), receipt.unwrap_or_default(), edits.collect::<Vec<_>>());
        self.0.write::<Option<bool>>("commit", &arguments).await?.ok_or_else(full)
    }

    pub async fn list(
        &self,
        name: &str,
        below: i64,
        limit: usize,
        now: Time,
    ) -> Result<Vec<Text>, Denial> {
        let arguments = (now.unix(), limit, place(name, i64::MIN), place(name, below));
        let texts: Vec<String> = self.0.read("list", &arguments).await?;
        Ok(texts.into_iter().map(Text::from).collect())
    }
}

/// Never empty, as the member that marks a ledger's key is.
fn member(key: &str) -> String {
    format!(":{key}")
}

/// Bytes that sort by list, and then by rank.
fn place(list: &str, rank: i64) -> Vec<u8> {
    let list = fingerprint(Digest::of(list.as_bytes()));
    [&list[..], &(rank ^ i64::MIN).to_be_bytes()].concat()
}

pub(super) static KIND: LazyLock<Kind> = LazyLock::new(|| {
    let constants = [
        ("CAPACITY", MAX_CAPACITY_BYTES as i64),
        ("PLACE", place("", 0).len() as i64),
        ("RECEIPT_SECONDS", 60),
    ];
    let keys = &["records", "expiry", "lists", "places"];
    Kind::new("table", keys, &constants, include_str!("table.lua"))
});
