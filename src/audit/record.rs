//! What the lines of the audit log say.

use core::fmt::NumBuffer;
use std::net::IpAddr;
use std::time::Duration;

use chrono::SecondsFormat;

use super::privacy::{ArgumentsKey, redact_uris};
use crate::base::clock::Time;
use crate::base::crypto::{Digest, hex_digit};
use crate::base::json::{Json, push_string};
use crate::denial::Reason;
use crate::identity::Token;

/// One decision. It holds no token or proof.
pub struct Record<'a> {
    pub time: Time,
    pub id: DecisionId,
    pub summary: Summary,
    /// The call goes ahead only once this is written.
    pub needs_receipt: bool,
    /// Nobody was identified, so this counts against the strangers' rate.
    pub from_stranger: bool,
    pub server: Option<&'a str>,
    pub method: &'a str,
    pub tool: Option<&'a str>,
    pub uris: &'a [&'a str],
    pub token: Option<&'a Token>,
    pub persona: Option<&'a str>,
    /// In canonical form, with its digest.
    pub arguments: Option<(&'a str, Digest)>,
    pub keep_arguments: bool,
    pub revision: &'a str,
    pub bundle_revision: Option<&'a str>,
    /// `file:line` of the policy rule that decided.
    pub policy_rule: Option<&'a str>,
    pub approval: Option<Approved<'a>>,
    pub source: Option<IpAddr>,
    pub trace_id: Option<&'a str>,
    pub duration: Duration,
}

#[derive(Clone, Copy)]
pub struct Approved<'a> {
    /// `consent`, `attestation`, or `required` for a call that lacked one.
    pub by_way_of: &'static str,
    pub id: Option<&'a str>,
    pub approver: Option<&'a str>,
}

impl Record<'_> {
    pub(super) fn line(&self, arguments_key: &ArgumentsKey) -> String {
        let mut line = Line::start(self.time, None);
        line.text("id", Some(self.id.as_str()));
        line.decision(self.summary);
        line.text("server", self.server);
        line.text("method", Some(self.method));
        line.text("tool", self.tool);
        if !self.uris.is_empty() {
            let uris = self.uris.iter().map(|&uri| {
                Json::String(if self.keep_arguments { uri.into() } else { redact_uris(uri) })
            });
            line.key("uris").push_str(&Json::Array(uris.collect()).verbatim());
        }
        if let Some(token) = self.token {
            push_string(line.key("caller").then(r#"{"issuer":"#), &token.issuer.name);
            line.text("subject", Some(&token.subject));
            line.text("client", token.client.as_deref());
            line.text("tenant", token.tenant.as_deref());
            line.text("persona", self.persona);
            line.0.push('}');
            line.text("binding", Some(token.binding().as_str()));
        }
        if let Some((arguments, digest)) = self.arguments {
            line.push_digest("arguments_hmac", arguments_key.sign_digest(digest));
            if self.keep_arguments {
                line.push_digest("arguments_sha256", digest);
                line.key("arguments").push_str(arguments);
            }
        }
        line.text("revision", Some(self.revision));
        line.text("bundle_revision", self.bundle_revision);
        line.text("policy_rule", self.policy_rule);
        if let Some(Approved { by_way_of, id, approver }) = self.approval {
            line.text("approval", Some(by_way_of));
            line.text("approval_id", id);
            line.text("approver", approver);
        }
        if let Some(address) = self.source {
            line.push_address("source_ip", address);
        }
        line.text("trace_id", self.trace_id);
        line.duration(self.duration);
        line.0
    }
}

/// What really happened to a request, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Summary {
    pub allowed: bool,
    pub reason: &'static str,
    /// The refusal that was not enforced.
    pub would_deny: Option<Reason>,
}

impl Summary {
    pub const fn refusal(reason: Reason) -> Self {
        Self { allowed: false, reason: reason.code(), would_deny: None }
    }

    pub const fn decision(self) -> &'static str {
        if self.allowed { "allow" } else { "deny" }
    }
}

/// What became of a call that went upstream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ending {
    /// The upstream's, if it got so far.
    pub status: Option<u16>,
    pub tool_error: Option<bool>,
    pub rpc_error: Option<i64>,
    /// Why the client did not get the whole answer.
    pub failure: Option<&'static str>,
}

pub(super) fn outcome_line(time: Time, id: DecisionId, ending: Ending, took: Duration) -> String {
    let mut line = Line::start(time, Some("outcome"));
    line.text("id", Some(id.as_str()));
    ending.status.inspect(|&status| line.number("status", status.into()));
    if let Some(failed) = ending.tool_error {
        line.key("tool_error").push_str(if failed { "true" } else { "false" });
    }
    ending.rpc_error.inspect(|code| line.key("rpc_error").push_str(&code.to_string()));
    line.text("failure", ending.failure);
    line.duration(took);
    line.0
}

/// Members that are null are left out.
pub(super) fn change_line(time: Time, kind: &str, members: &serde_json::Value) -> String {
    let mut line = Line::start(time, Some(kind));
    for (key, value) in members.as_object().into_iter().flatten() {
        if !value.is_null() {
            line.key(key).push_str(&value.to_string());
        }
    }
    line.0
}

/// Stands for decisions that got no line of their own.
pub(super) fn count_line(time: Time, summary: Summary, count: u64) -> String {
    let mut line = Line::start(time, Some("count"));
    line.decision(summary);
    line.number("count", count);
    line.0
}

/// Withdraws an `allow` whose line was written too late for its call.
pub(super) fn correction_line(time: Time, id: DecisionId) -> String {
    let mut line = Line::start(time, Some("correction"));
    line.text("id", Some(id.as_str()));
    line.decision(Summary::refusal(Reason::AuditUnavailable));
    line.0
}

/// What a crash left at the end of an audit file.
pub(super) struct Damage {
    /// The bytes after the last whole line. A power cut can leave NUL bytes in place of data.
    pub bytes: Vec<u8>,
    /// How many lines the head record counts beyond the last whole line.
    pub lost_lines: u64,
}

pub(super) fn torn_line(time: Time, damage: &Damage) -> String {
    let text: Vec<u8> = damage.bytes.iter().copied().filter(|&byte| byte != 0).collect();
    let nul_bytes = (damage.bytes.len() - text.len()) as u64;
    let mut line = Line::start(time, Some("torn"));
    line.text("text", Some(&String::from_utf8_lossy(&text)));
    for (key, count) in [("nul_bytes", nul_bytes), ("lost_lines", damage.lost_lines)] {
        if count > 0 {
            line.number(key, count);
        }
    }
    line.0
}

/// Returns `lost_lines` of a written line of [`torn_line`].
pub(super) fn parse_lost_lines(line: &str) -> Option<u64> {
    serde_json::from_str::<serde_json::Value>(line).ok()?.get("lost_lines")?.as_u64()
}

/// Ends a chain, so that lines cut from its end show.
pub(super) fn stop_line(time: Time) -> String {
    Line::start(time, Some("stop")).0
}

/// Whether a written line is one of [`stop_line`].
pub(super) fn is_stop_line(line: &str) -> bool {
    line.split(',').nth(2) == Some(r#""kind":"stop""#)
}

/// A JSON object that is left open, for the chain's members to follow.
struct Line(String);

impl Line {
    fn start(time: Time, kind: Option<&str>) -> Self {
        let mut line = Self(String::with_capacity(640));
        line.0.push_str(r#"{"v":"#);
        line.0.push_str(FORMAT_VERSION.format_into(&mut NumBuffer::new()));
        line.text("time", Some(&time.utc().to_rfc3339_opts(SecondsFormat::Micros, true)));
        line.text("kind", kind);
        line
    }

    fn decision(&mut self, summary: Summary) {
        self.text("decision", Some(summary.decision()));
        self.text("reason", Some(summary.reason));
        self.text("would_deny", summary.would_deny.map(Reason::code));
    }

    fn key(&mut self, key: &str) -> &mut String {
        self.0.then(",\"").then(key).then("\":")
    }

    fn text(&mut self, key: &str, value: Option<&str>) {
        if let Some(value) = value {
            push_string(self.key(key), value);
        }
    }

    /// Writes IPv4 without `Display`, which costs about as much as the HMAC of the arguments.
    fn push_address(&mut self, key: &str, address: IpAddr) {
        let IpAddr::V4(address) = address else {
            return self.text(key, Some(&address.to_string()));
        };
        let output = self.key(key);
        for (prefix, octet) in ["\"", ".", ".", "."].into_iter().zip(address.octets()) {
            output.then(prefix).push_str(octet.format_into(&mut NumBuffer::new()));
        }
        output.push('"');
    }

    fn push_digest(&mut self, key: &str, digest: Digest) {
        digest.push_to(self.key(key).then("\""));
        self.0.push('"');
    }

    fn duration(&mut self, duration: Duration) {
        self.number("duration_us", u64::try_from(duration.as_micros()).unwrap_or(u64::MAX));
    }

    fn number(&mut self, key: &str, value: u64) {
        self.key(key).push_str(value.format_into(&mut NumBuffer::new()));
    }
}

trait Then {
    fn then(&mut self, text: &str) -> &mut Self;
}

impl Then for String {
    fn then(&mut self, text: &str) -> &mut Self {
        self.push_str(text);
        self
    }
}

/// Open lines, each ended by a newline, which JSON never holds.
#[derive(Default)]
pub(super) struct Batch(String);

impl Batch {
    pub fn push(&mut self, line: &str) {
        self.0.then(line).push('\n');
    }

    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.0.split_terminator('\n')
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn clear(&mut self) {
        self.0.clear();
        self.0.shrink_to(KEPT_CAPACITY);
    }
}

/// Unique across replicas: a random number for the process, and a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DecisionId([u8; 32]);

impl DecisionId {
    pub(super) fn new(run: u64, count: u64) -> Self {
        let number = u128::from(run) << 64 | u128::from(count);
        Self(std::array::from_fn(|index| hex_digit((number >> (124 - 4 * index)) as u8)))
    }

    pub fn read(text: &str) -> Option<Self> {
        text.as_bytes().try_into().ok().map(Self)
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }
}

pub(super) const FORMAT_VERSION: u64 = 1;
pub(super) const KEPT_CAPACITY: usize = 256 << 10;
