//! A request for consent as the API, the webhook and the pages give it.

use chrono::{DateTime, SecondsFormat};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::approval::{self, Consent, Status};
use crate::base::clock::Time;
use crate::catalog::{Effect, GrantScope};

#[derive(Serialize, Deserialize)]
pub struct Approvals {
    pub approvals: Vec<Approval>,
    /// The `before` of the next page.
    pub next: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Approval {
    pub id: String,
    pub url: String,
    pub status: Status,
    pub caller: Caller,
    pub server: String,
    pub method: Option<String>,
    pub tool: String,
    pub effect: Effect,
    pub title: Option<String>,
    pub sentence: Option<String>,
    /// Kept as text, so that no number loses a digit.
    pub arguments: Option<Box<RawValue>>,
    pub input_responses: Option<Box<RawValue>>,
    /// Empty in a webhook that does not send arguments.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub arguments_sha256: String,
    pub offered: Vec<GrantScope>,
    pub scope: Option<GrantScope>,
    pub session: Option<Session>,
    pub requested_at: Moment,
    pub changed_at: Moment,
    pub expires_at: Moment,
    pub answered_by: Option<String>,
    pub outcome: Option<Outcome>,
}

#[derive(Serialize, Deserialize)]
pub struct Caller {
    pub issuer: String,
    pub subject: String,
    pub client: Option<String>,
    pub tenant: Option<String>,
    pub agent: bool,
    pub acts_alone: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Session {
    pub id: String,
    pub name: String,
    pub expires_at: Moment,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub time: Moment,
    pub decision_id: String,
    pub status: Option<u16>,
    pub tool_error: Option<bool>,
    pub rpc_error: Option<i64>,
    pub failure: Option<String>,
}

impl Approval {
    pub fn new(consent: Consent, outcome: Option<approval::Outcome>, portal_url: &str) -> Self {
        let (asker, raw) = (consent.asker, |text| RawValue::from_string(text).ok());
        let (arguments, input_responses) = consent.details.map_or((None, None), |details| {
            (raw(details.arguments), details.input_responses.and_then(raw))
        });
        Self {
            url: crate::approval::link(portal_url, &consent.id),
            id: consent.id,
            status: consent.status,
            caller: Caller {
                issuer: asker.issuer,
                subject: asker.subject,
                client: asker.client,
                tenant: asker.tenant,
                agent: asker.is_agent,
                acts_alone: asker.acts_alone,
            },
            server: consent.server,
            method: consent.method,
            tool: consent.tool,
            effect: consent.effect,
            title: consent.title,
            sentence: consent.sentence,
            arguments,
            input_responses,
            arguments_sha256: consent.arguments_sha256,
            offered: consent.offered,
            scope: consent.scope,
            session: consent.session.map(|session| Session {
                id: session.id,
                name: session.name,
                expires_at: Moment(session.expires),
            }),
            requested_at: Moment(consent.requested_at.unix()),
            changed_at: Moment(consent.changed_at.unix()),
            expires_at: Moment(consent.expires),
            answered_by: consent.answered_by,
            outcome: outcome.map(|outcome| Outcome {
                time: Moment(outcome.time.unix()),
                decision_id: outcome.decision_id,
                status: outcome.status,
                tool_error: outcome.tool_error,
                rpc_error: outcome.rpc_error,
                failure: outcome.failure,
            }),
        }
    }

    /// What has become of it, in a word or two.
    pub fn state(&self) -> &'static str {
        match (self.status, self.scope) {
            (Status::Requested, _) => "Waiting",
            (Status::Granted, Some(GrantScope::Session)) => "Approved for the session",
            (Status::Granted, _) => "Approved once",
            (Status::Consumed, _) => "Used",
            (Status::Denied, _) => "Denied",
            (Status::Revoked, _) => "Revoked",
            (Status::Expired, _) => "Expired",
        }
    }

    /// What is known of the call itself. That a grant was used does not say that the call worked.
    pub fn result(&self) -> String {
        let is_session = self.scope == Some(GrantScope::Session);
        match (&self.outcome, self.status) {
            (Some(outcome), _) => {
                format!("The {}call {}.", if is_session { "latest " } else { "" }, outcome.words())
            }
            (None, Status::Granted) if is_session => {
                "The call can be repeated. No outcome has been seen.".into()
            }
            _ if is_session => "No outcome was seen. The call may have been made.".into(),
            (None, Status::Consumed) => {
                "The call was let through. Its outcome was not seen.".into()
            }
            (None, status) if status.is_live() => "The call has not been made yet.".into(),
            (None, _) => "The call was not made.".into(),
        }
    }
}

impl Caller {
    /// The agent, or else the person.
    pub fn name(&self) -> &str {
        self.client.as_deref().filter(|_| self.agent).unwrap_or(&self.subject)
    }

    /// The person whom an agent acts for.
    pub fn principal(&self) -> Option<&str> {
        (!self.acts_alone && self.name() != self.subject).then_some(&self.subject)
    }
}

impl Outcome {
    fn words(&self) -> String {
        match *self {
            Self { failure: Some(ref cause), .. } => format!("got no whole answer ({cause})"),
            Self { rpc_error: Some(code), .. } => format!("failed with JSON-RPC error {code}"),
            Self { tool_error: Some(true), .. } => "ended with an error from the tool".into(),
            Self { status: Some(status @ 400..), .. } => format!("failed with HTTP {status}"),
            Self { tool_error: Some(false), .. } => "succeeded".into(),
            Self { status: Some(status), .. } => format!("was answered with HTTP {status}"),
            Self { status: None, .. } => "got no answer".into(),
        }
    }
}

/// A Unix time, written as in RFC 3339.
#[derive(Clone, Copy)]
pub struct Moment(pub i64);

impl Moment {
    /// Such as `in 4 min` or `2 h ago`, which needs no time zone.
    pub fn seen_from(self, now: Time) -> String {
        let ahead = self.0 - now.unix();
        let span = match ahead.abs() {
            0..10 if ahead <= 0 => return "just now".into(),
            seconds @ 0..60 => format!("{seconds} s"),
            seconds @ 60..7200 => format!("{} min", seconds / 60),
            seconds => format!("{} h", seconds / 3600),
        };
        if ahead > 0 { format!("in {span}") } else { format!("{span} ago") }
    }
}

impl std::fmt::Display for Moment {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Time::from_unix(self.0).utc().to_rfc3339_opts(SecondsFormat::Secs, true).fmt(formatter)
    }
}

impl Serialize for Moment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Moment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let time = DateTime::parse_from_rfc3339(&String::deserialize(deserializer)?);
        time.map(|time| Self(time.timestamp())).map_err(serde::de::Error::custom)
    }
}
