//! Tracks until when an allowed call may still open an ext_proc stream, which a drain must accept.
//!
//! Envoy opens one for a streamed response only once the response's headers arrive. It opens none
//! for any other response, so the end of such a call cannot be observed.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::base::clock::Time;
use crate::call::{Protocol, Request};
use crate::gate::Verdict;

#[derive(Default)]
pub(super) struct ExpectedStreams {
    /// A Unix time in seconds. It changes at most once a second, so checks do not contend for it.
    deadline: AtomicI64,
}

impl ExpectedStreams {
    pub fn record_check(&self, verdict: &Verdict, request: &Request<'_>) {
        let Some((forwarded, server)) = verdict.forwarded().zip(verdict.server.as_ref()) else {
            return;
        };
        let (checked_at, deadline) = (forwarded.time.unix(), self.deadline.load(Relaxed));
        if !server.inspect_responses || deadline >= checked_at + RESPONSE_HEADERS_SECONDS {
            return;
        }
        let timeout_seconds = if forwarded.followed {
            REQUEST_HEADERS_SECONDS
        } else if server.protocol == Protocol::Rest || request.accepts_events() {
            RESPONSE_HEADERS_SECONDS
        } else {
            return;
        };
        if deadline < checked_at + timeout_seconds {
            self.deadline.fetch_max(checked_at + timeout_seconds, Relaxed);
        }
    }

    pub fn is_stream_expected(&self, now: Time) -> bool {
        now.unix() <= self.deadline.load(Relaxed)
    }
}

/// For a stream that opens right after the check: the rest of the current second, and one more.
const REQUEST_HEADERS_SECONDS: i64 = 1;
/// Any drain after such a call lasts this long, so it stays within the 10 s of `docker stop`.
const RESPONSE_HEADERS_SECONDS: i64 = 8;
