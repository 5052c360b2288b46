//! Signing out voids all of a person's earlier sign-ins, so that a copied cookie is of no use.
//!
//! A sign-in carries the mark of the sign-out before it, and holds until there is a newer one. It
//! also carries the table's own mark, which goes if the store loses its sign-outs.

use serde::{Deserialize, Serialize};

use crate::base::crypto::{Digest, hex, random};
use crate::denial::{Denial, Reason};
use crate::gate::Gate;
use crate::identity::Token;
use crate::store::Edit;

#[derive(Default, Serialize, Deserialize)]
pub struct Marks {
    table: Option<String>,
    sign_out: Option<String>,
}

impl Marks {
    /// Only the first sign-in writes, so that approvers still get in when the table is full.
    pub(super) async fn for_sign_in(gate: &Gate, person: &Token) -> Result<Self, Denial> {
        let marks = Self::read(gate, person).await?;
        if marks.table.is_some() {
            return Ok(marks);
        }
        let edits =
            [Edit::Expect(table_key().into(), None), mark(gate, table_key(), TABLE_SECONDS)];
        gate.store().commit(&edits, gate.now()).await?;
        Self::read(gate, person).await
    }

    pub(super) async fn check(&self, gate: &Gate, person: &Token) -> Result<(), Denial> {
        let Self { table, sign_out } = Self::read(gate, person).await?;
        (table.is_some()
            && table == self.table
            && (sign_out.is_none() || sign_out == self.sign_out))
            .ok_or(Reason::TokenMissing.because("your sign-in has ended"))
    }

    async fn read(gate: &Gate, person: &Token) -> Result<Self, Denial> {
        let marks = gate.store().read([&table_key(), &key(person)], gate.now()).await?;
        let [table, sign_out] = marks.map(|mark| mark.map(|mark| mark.to_string()));
        Ok(Self { table, sign_out })
    }
}

pub(super) async fn end_all(gate: &Gate, person: &Token) -> Result<(), Denial> {
    gate.store().commit(&[mark(gate, key(person), MAX_VISIT_SECONDS)], gate.now()).await.map(drop)
}

fn mark(gate: &Gate, key: String, seconds: i64) -> Edit {
    let (text, until) = (hex(random::<16>()).into(), gate.now().unix() + seconds);
    Edit::Put { key: key.into(), text, until, lists: Vec::new() }
}

fn key(person: &Token) -> String {
    let name = Digest::of_parts([&*person.issuer.name, &person.subject]);
    format!("{FORMAT_VERSION}:signed-out:{name}")
}

fn table_key() -> String {
    format!("{FORMAT_VERSION}:sign-ins")
}

pub(super) const MAX_VISIT_SECONDS: i64 = 8 * 3600;
const TABLE_SECONDS: i64 = 10 * 365 * 24 * 3600;
const FORMAT_VERSION: u32 = 1;
