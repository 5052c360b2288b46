//! The dynamic metadata of a check, which tells Envoy's ext_proc filters what to do.

use std::sync::Arc;

use super::filter_monitor::FilterMonitor;
use crate::call::{Header, Protocol, Request};
use crate::denial::Reason;
use crate::gate::{Gate, Outcome, Verdict};

pub(super) const REASON: &str = "reason";
pub(super) const DECISION_ID: &str = "decision_id";
pub(super) const TICKET: &str = "ticket";
/// Limits the responses that go to ext_proc: `never`, `streams`, or `streams-and-json` where JSON
/// can be a stream too. Without this key every response goes, so an unchecked request does.
pub(super) const INSPECT: &str = "inspect";
pub(super) const CONTENT_LENGTH: &str = "content_length";

pub(super) struct Metadata<'a> {
    verdict: &'a Verdict,
    ticket: Option<String>,
    inspect: Option<&'static str>,
    /// The original header of a request that stays blocked until ext_proc restores it.
    content_length: Option<&'a str>,
}

impl<'a> Metadata<'a> {
    pub fn new(
        gate: &Gate,
        filter_monitor: &Arc<FilterMonitor>,
        verdict: &'a Verdict,
        request: &Request<'a>,
    ) -> Self {
        let metadata = Self { verdict, ticket: None, inspect: Some("never"), content_length: None };
        // ext_proc sees denials too, so this one reveals a filter that has been added since.
        if matches!(&verdict.outcome, Outcome::Denial(denial) if denial.reason == Reason::ResponseFilterMissing)
        {
            filter_monitor.expect_stream();
            return Self { ticket: Some(String::new()), inspect: None, ..metadata };
        }
        let exchange = verdict.exchange().filter(|exchange| exchange.server.inspect_responses);
        let Some((exchange, forwarded)) = exchange.zip(verdict.forwarded()) else {
            return metadata;
        };
        let ticket = Some(gate.ticket(&exchange));
        if !forwarded.followed {
            let inspect = match exchange.server.protocol {
                Protocol::Mcp => "streams",
                Protocol::Rest => "streams-and-json",
            };
            return Self { ticket, inspect: Some(inspect), ..metadata };
        }
        filter_monitor.expect_stream();
        let is_blocked =
            forwarded.awaits.requires_inspection() && filter_monitor.can_block_requests();
        let content_length = request.headers.one(Header::ContentLength).ok().flatten();
        let content_length = is_blocked.then(|| content_length.unwrap_or_default());
        Self { verdict, ticket, inspect: None, content_length }
    }

    pub fn is_request_blocked(&self) -> bool {
        self.content_length.is_some()
    }

    pub fn entries(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let entries = [
            (REASON, Some(self.verdict.summary.reason)),
            (DECISION_ID, Some(self.verdict.id.as_str())),
            ("would_deny", self.verdict.summary.would_deny.map(Reason::code)),
            (TICKET, self.ticket.as_deref()),
            (INSPECT, self.inspect),
            (CONTENT_LENGTH, self.content_length),
        ];
        entries.into_iter().filter_map(|(key, text)| Some((key, text?)))
    }
}
