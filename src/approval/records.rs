//! What consent keeps in the store's table, and under which keys.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Approvers;
use crate::base::clock::Time;
use crate::base::values::words;
use crate::catalog::{Effect, GrantScope};
use crate::denial::{Denial, Reason};
use crate::store::{Edit, Text};

/// A request for consent, and what has become of it. Times in seconds are Unix times.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Consent {
    pub id: String,
    pub status: Status,
    pub asker: Asker,
    pub approvers: Approvers,
    pub server: String,
    /// The MCP method. None for REST.
    pub method: Option<String>,
    /// A tool's or prompt's full name, or resource URIs.
    pub tool: String,
    pub effect: Effect,
    /// The operator's words for the approver.
    pub title: Option<String>,
    pub sentence: Option<String>,
    pub arguments_sha256: String,
    /// None for large ones, which are kept apart, and only while the request could be waiting.
    pub details: Option<Details>,
    /// What the approver may choose from.
    pub offered: Vec<GrantScope>,
    pub scope: Option<GrantScope>,
    pub session: Option<Session>,
    pub requested_at: Time,
    pub changed_at: Time,
    /// When the request, or the grant, runs out.
    pub expires: i64,
    /// The subject who last granted, denied or revoked it.
    pub answered_by: Option<String>,
    pub(super) grantor: Option<Grantor>,
    pub(super) keys: Keys,
}

/// The caller of the call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Asker {
    pub issuer: String,
    pub subject: String,
    pub client: Option<String>,
    pub tenant: Option<String>,
    pub is_agent: bool,
    /// An agent that acts for nobody, so that its subject is no person.
    pub acts_alone: bool,
}

/// The caller's own text, as canonical JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Details {
    pub arguments: String,
    pub input_responses: Option<String>,
}

impl Details {
    pub(super) fn count_bytes(&self) -> usize {
        self.arguments.len() + self.input_responses.as_ref().map_or(0, String::len)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub id: String,
    pub name: String,
    pub expires: i64,
}

/// What a door saw of the latest call that a grant allowed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub time: Time,
    /// The `id` of its lines in the audit log.
    pub decision_id: String,
    pub status: Option<u16>,
    pub tool_error: Option<bool>,
    pub rpc_error: Option<i64>,
    /// Why the caller did not get the whole answer.
    pub failure: Option<String>,
}

words! {
    Status {
        Requested = "requested",
        Granted = "granted",
        Consumed = "consumed",
        Denied = "denied",
        Revoked = "revoked",
        Expired = "expired",
    }
}

impl Status {
    pub const ALL: [Self; 6] = [
        Self::Requested,
        Self::Granted,
        Self::Consumed,
        Self::Denied,
        Self::Revoked,
        Self::Expired,
    ];

    pub const fn is_live(self) -> bool {
        matches!(self, Self::Requested | Self::Granted)
    }
}

/// The records that a call leads to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Keys {
    /// The [`Live`] request of this call in this conversation.
    pub live: Text,
    /// Present for a while after a no to this call, in whichever conversation.
    pub denied: Text,
    /// The conversation's [`Session`].
    pub session: Text,
    /// What the caller has [`Held`].
    pub waiting: Text,
}

/// All that a granted call needs to read of its request. It expires with the request or grant.
#[derive(Serialize, Deserialize)]
pub(super) struct Live<'a> {
    pub id: &'a str,
    pub scope: Option<GrantScope>,
    pub session: Option<&'a str>,
    pub by: Option<Grantor>,
}

/// The same of its session.
#[derive(Deserialize)]
pub(super) struct SessionId<'a> {
    pub id: &'a str,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Grantor {
    pub issuer: String,
    pub subject: String,
}

/// What one caller's requests take up.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Held {
    /// Those that wait, and those whose large arguments are still kept.
    pub requests: Vec<Waiting>,
    /// The size of its records that a person answered in the 24 hours before `day_ends`.
    pub bytes: usize,
    pub day_ends: i64,
    /// The size of its unanswered records, by the Unix time at which they are all deleted.
    #[serde(default)]
    pub unanswered_bytes: BTreeMap<i64, usize>,
}

impl Held {
    pub fn put(&self, keys: &Keys) -> Edit {
        let ends = self.requests.iter().map(|request| request.expires);
        let ends = ends.chain(self.unanswered_bytes.keys().copied());
        put(&keys.waiting, self, ends.fold(self.day_ends, i64::max))
    }

    /// The size of the caller's records, without large arguments.
    pub fn sum_record_bytes(&self) -> usize {
        self.bytes + self.unanswered_bytes.values().sum::<usize>()
    }

    /// The size of the large arguments that are stored for the caller.
    pub fn sum_large_bytes(&self) -> usize {
        self.requests.iter().map(|request| request.large_bytes).sum()
    }

    pub fn add_unanswered(&mut self, request: &Consent) {
        *self.get_unanswered_bucket(request) += request.estimate_bytes();
    }

    /// Counts `request`, given as it was before the answer, for the rest of the day.
    pub fn mark_answered(&mut self, request: &Consent) {
        let bucket = self.get_unanswered_bucket(request);
        *bucket = bucket.saturating_sub(request.estimate_bytes());
        self.bytes += request.estimate_bytes();
    }

    fn get_unanswered_bucket(&mut self, request: &Consent) -> &mut usize {
        let bucket_end = (request.kept_until() / BUCKET_SECONDS + 1) * BUCKET_SECONDS;
        self.unanswered_bytes.entry(bucket_end).or_default()
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Waiting {
    pub id: String,
    pub expires: i64,
    pub large_bytes: usize,
    pub is_answered: bool,
}

impl Consent {
    /// As it stands now, whether or not its expiry has been written down.
    pub(super) fn seen_at(mut self, now: Time) -> Self {
        if self.status.is_live() && now.unix() >= self.expires {
            self.status = Status::Expired;
        }
        self
    }

    pub(super) fn put(&self) -> Edit {
        let rank = self.changed_at.micros();
        let inboxes = self.approvers.inboxes(&self.asker).into_iter();
        let mut lists: Vec<_> = inboxes.map(|name| (inbox(&name, self.status), rank)).collect();
        if self.status.is_live() {
            lists.push((DUE.into(), self.expires));
            lists.extend(self.session.iter().map(|session| (key("in", &session.id), rank)));
        }
        Edit::Put {
            key: key("request", &self.id),
            text: encode(self),
            until: self.kept_until(),
            lists,
        }
    }

    pub(super) fn put_live(&self) -> Edit {
        let live = Live {
            id: &self.id,
            scope: self.scope,
            session: self.session.as_ref().map(|session| session.id.as_str()),
            by: self.grantor.clone(),
        };
        put(&self.keys.live, &live, self.expires)
    }

    /// The size that counts against the caller's quota, without large arguments.
    fn estimate_bytes(&self) -> usize {
        RECORD_BYTES + self.tool.len() + self.details.as_ref().map_or(0, Details::count_bytes)
    }

    /// A caller can make requests at will, but a person answers few.
    fn kept_until(&self) -> i64 {
        self.expires + if self.answered_by.is_some() { ANSWERED_KEPT_FOR } else { 3600 }
    }
}

pub(super) fn key(kind: &str, name: &str) -> Text {
    key_text(kind, name).into()
}

pub(super) fn key_text(kind: &str, name: &str) -> String {
    [FORMAT_VERSION, ":", kind, ":", name].concat()
}

pub(super) fn inbox(name: &str, status: Status) -> Text {
    key(status.as_str(), name)
}

pub(super) fn put(key: &Text, record: &impl Serialize, until: i64) -> Edit {
    Edit::Put { key: key.clone(), text: encode(record), until, lists: Vec::new() }
}

pub(super) fn decode<'a, T: Deserialize<'a>>(text: Option<&'a Text>) -> Result<Option<T>, Denial> {
    let decoded = text.map(|text| serde_json::from_str(text)).transpose();
    decoded.map_err(|_| Reason::StoreUnavailable.because("it holds a record that cannot be read"))
}

fn encode(record: &impl Serialize) -> Text {
    serde_json::to_string(record).unwrap_or_default().into()
}

/// Live requests and grants, by when they run out.
pub(super) const DUE: &str = "1:due";
pub(super) const ANSWERED_KEPT_FOR: i64 = 24 * 3600;
const RECORD_BYTES: usize = 2 << 10;
const BUCKET_SECONDS: i64 = 600;
/// Leads every key, so that replicas never read a format that they do not know.
const FORMAT_VERSION: &str = "1";
