//! Detects an Envoy that has ext_authz but no ext_proc, which would return lists unfiltered.
//!
//! A check cannot see the filters behind it. So ext_authz *blocks* a request whose response must
//! be inspected, by setting an invalid `Content-Length`, and ext_proc restores that header. If
//! ext_proc is missing, the upstream rejects the request unread (RFC 9112 section 6.3).
//!
//! Blocking is stateless, and is what prevents the leak. The monitor adds the diagnosis: once
//! tickets go unredeemed, it logs the cause and has such requests denied with a reason.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use crate::gate::Gate;
use crate::store::Edit;

/// The `Content-Length` of a blocked request.
pub(super) const BLOCKED_CONTENT_LENGTH: &str = "toolgate-requires-ext-proc";

/// How long Envoy may take from a check to its ext_proc stream.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(1);
/// One ticket may go unredeemed because its client disconnected.
const MAX_UNCONFIRMED_TICKETS: u32 = 1;
/// The Unix time of the last ext_proc stream, which another replica may have served.
const STORE_KEY: &str = "1:ext-proc-seen";
const STORE_RETENTION_SECONDS: i64 = 24 * 3600;
/// The stored time is rounded, and replicas' clocks differ.
const STORE_TOLERANCE_SECONDS: i64 = 2;

pub(super) struct FilterMonitor {
    gate: Arc<Gate>,
    is_missing: AtomicBool,
    /// Envoy has `request_header_mode: SKIP`, so ext_proc cannot unblock a request.
    skips_request_headers: AtomicBool,
    /// The Unix time of the last ext_proc stream to this process, or 0.
    confirmed_at: AtomicI64,
    unconfirmed_count: AtomicU32,
    is_timer_running: AtomicBool,
}

impl FilterMonitor {
    pub fn new(gate: Arc<Gate>) -> Arc<Self> {
        Arc::new(Self {
            gate,
            is_missing: false.into(),
            skips_request_headers: false.into(),
            confirmed_at: 0.into(),
            unconfirmed_count: 0.into(),
            is_timer_running: false.into(),
        })
    }

    pub fn is_missing(&self) -> bool {
        self.is_missing.load(Relaxed)
    }

    pub fn can_block_requests(&self) -> bool {
        !self.skips_request_headers.load(Relaxed)
    }

    /// Records whether ext_proc first saw a request at its response headers.
    pub fn set_skips_request_headers(&self, skips: bool) {
        if self.skips_request_headers.swap(skips, Relaxed) != skips && skips {
            tracing::warn!("ext_proc receives no request headers; set `request_header_mode: SEND`");
        }
    }

    /// Records that a check returned a ticket that ext_proc must receive.
    pub fn expect_stream(self: &Arc<Self>) {
        self.unconfirmed_count.fetch_add(1, Relaxed);
        if self.is_timer_running.swap(true, Relaxed) {
            return;
        }
        let (monitor, started_at) = (Arc::clone(self), self.gate.now().unix());
        tokio::spawn(async move {
            tokio::time::sleep(CONFIRMATION_TIMEOUT).await;
            monitor.is_timer_running.store(false, Relaxed);
            monitor.check_confirmed_since(started_at).await;
        });
    }

    /// Records that ext_proc received the metadata of a check.
    pub fn confirm_stream(&self) {
        let now = self.gate.now();
        self.unconfirmed_count.store(0, Relaxed);
        self.is_missing.store(false, Relaxed);
        if self.confirmed_at.swap(now.unix(), Relaxed) == now.unix() {
            return;
        }
        let gate = Arc::clone(&self.gate);
        let put = Edit::Put {
            key: STORE_KEY.into(),
            text: now.unix().to_string().into(),
            until: now.unix() + STORE_RETENTION_SECONDS,
            lists: Vec::new(),
        };
        tokio::spawn(async move { gate.store().commit(&[put], now).await });
    }

    async fn check_confirmed_since(&self, started_at: i64) {
        if self.unconfirmed_count.load(Relaxed) == 0 {
            return;
        }
        let Ok([stored]) = self.gate.store().read([STORE_KEY], self.gate.now()).await else {
            return;
        };
        let stored_at = stored.and_then(|text| text.parse::<i64>().ok());
        let confirmed_at = self.confirmed_at.load(Relaxed);
        if confirmed_at > started_at
            || stored_at.is_some_and(|time| time + STORE_TOLERANCE_SECONDS >= started_at)
        {
            self.unconfirmed_count.store(0, Relaxed);
            self.is_missing.store(false, Relaxed);
            return;
        }
        // With `SKIP`, a slow upstream delays the confirmation.
        let was_confirmed = confirmed_at > 0 || stored_at.is_some();
        if was_confirmed
            && (!self.can_block_requests()
                || self.unconfirmed_count.load(Relaxed) <= MAX_UNCONFIRMED_TICKETS)
        {
            return;
        }
        if !self.is_missing.swap(true, Relaxed) {
            tracing::error!(
                "Envoy does not call ext_proc, so lists and event streams are denied; add the \
                 ext_proc filter, or set `inspect_responses: false`"
            );
        }
    }
}
