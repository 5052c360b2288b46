//! The body of a client's request, read within limits of time and memory.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout, timeout_at};

use super::Link;
use crate::base::json::MIN_RESERVED_TEXT_BYTES;
use crate::base::memory_budget::{Pool, REQUEST_OVERHEAD_BYTES, Reservation};
use crate::denial::{Denial, Reason};

pub struct Inbound {
    /// None once it has ended or broken.
    rest: Option<Incoming>,
    /// What was read by a gathering that failed, the later part last.
    unread: [Bytes; 2],
    length: Option<u64>,
    is_http2: bool,
    link: Arc<Link>,
}

impl Inbound {
    pub(super) fn new(body: Incoming, is_http2: bool, link: Arc<Link>) -> Self {
        let length = body.size_hint().exact();
        let rest = Some(body).filter(|body| !body.is_end_stream());
        Self {
            length: rest.as_ref().map_or(Some(0), |_| length),
            rest,
            unread: <_>::default(),
            is_http2,
            link,
        }
    }

    /// The length that the client announced.
    pub fn length(&self) -> Option<u64> {
        self.length
    }

    /// Whether nothing is left to read.
    pub fn is_over(&self) -> bool {
        self.rest.is_none() && self.unread.iter().all(Bytes::is_empty)
    }

    /// The next piece, for a body that is passed on as it comes. Trailers are dropped.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Denial> {
        if let Some(unread) = self.unread.iter_mut().find(|unread| !unread.is_empty()) {
            return Ok(Some(std::mem::take(unread)));
        }
        let patience = self.link.limits.request_timeout;
        timeout(patience, self.piece()).await.map_err(|_| Reason::RequestTimeout)?
    }

    /// The whole body. After a refusal, [`Inbound::next`] still gives all of it.
    pub(super) async fn gather(
        &mut self,
        limit: usize,
        head_bytes: impl Fn() -> usize,
    ) -> Result<Bytes, Denial> {
        let too_large = || {
            let (count, unit) =
                if limit < 1 << 20 { (limit >> 10, "KiB") } else { (limit >> 20, "MiB") };
            Reason::BodyTooLarge.because(format!("more than {count} {unit}"))
        };
        self.length.is_none_or(|length| length <= limit as u64).ok_or_else(too_large)?;
        // Most bodies come with their head, and need no copy, timer or reservation.
        let mut piece = self.piece().now_or_never().transpose()?.flatten().unwrap_or_default();
        if self.rest.is_none() && piece.len() < MIN_RESERVED_TEXT_BYTES.min(limit) {
            return Ok(piece);
        }
        let mut reservation =
            Reservation::new(Pool::Requests).with_pool_limit(self.link.limits.max_buffered);
        if self.rest.is_none() && piece.len() <= limit && reservation.try_grow(piece.len()).is_ok()
        {
            return Ok(reservation.attach(piece));
        }
        let (mut held, overhead) = (Vec::new(), head_bytes() + REQUEST_OVERHEAD_BYTES);
        let max_capacity = self.length.map_or(limit, |length| length as usize);
        let deadline = Instant::now() + self.link.limits.request_timeout;
        let denial = loop {
            if held.len() + piece.len() > limit {
                break too_large();
            }
            // It goes by what has come, since announcing a length costs a stranger nothing.
            let length = held.len() + piece.len();
            let capacity = length.next_power_of_two().min(max_capacity).max(length);
            if let Err(error) = reservation.try_grow(capacity + overhead) {
                break error.into();
            }
            held.reserve_exact(capacity - held.len());
            held.extend_from_slice(&std::mem::take(&mut piece));
            match timeout_at(deadline, self.piece()).await {
                Ok(Ok(Some(next))) => piece = next,
                Ok(Ok(None)) => return Ok(reservation.attach(held)),
                Ok(Err(denial)) => return Err(denial),
                Err(_) => break Reason::RequestTimeout.into(),
            }
        };
        self.unread = [reservation.attach(held), piece];
        Err(denial)
    }

    async fn piece(&mut self) -> Result<Option<Bytes>, Denial> {
        let Some(rest) = &mut self.rest else { return Ok(None) };
        let frame = rest.frame().await;
        let is_over = rest.is_end_stream();
        let piece = frame.transpose().map(|frame| frame.and_then(|frame| frame.into_data().ok()));
        if is_over || !matches!(piece, Ok(Some(_))) {
            self.rest = None;
        }
        piece.map_err(|_| Reason::FramingAmbiguous.because("the body does not end as announced"))
    }
}

impl Drop for Inbound {
    /// Closing a socket with bytes unread resets it, and the client would lose its answer.
    fn drop(&mut self) {
        if let Some(mut rest) = self.rest.take().filter(|_| !self.is_http2)
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(timeout(
                LINGER,
                async move { while let Some(Ok(_)) = rest.frame().await {} },
            ));
        }
    }
}

const LINGER: Duration = Duration::from_secs(2);
