//! Carries the upstream's answer to the client, past the follower.

use std::future::pending;
use std::pin::pin;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::future::{BoxFuture, Either, OptionFuture};
use futures_util::{FutureExt, StreamExt, stream};
use http::header::{CONTENT_LENGTH, ETAG, TRANSFER_ENCODING, UPGRADE};
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Response, Version};
use prometheus::IntCounterVec;
use tokio::time::timeout;

use super::pool::{Download, Pool, send_standing};
use super::upload::Outgoing;
use crate::base::metrics;
use crate::call::Protocol;
use crate::config::{ProxyLimits, Upstream};
use crate::denial::{Denial, Reason};
use crate::serve::backpressure::Backpressure;
use crate::serve::follow::{Follower, Framing, PRIVATE, is_event_stream};
use crate::serve::front::{BUFFER_BYTES, Body, Broken, Link, remove_hop_headers};

pub(super) struct Relay {
    /// None for a call that passes unidentified.
    follower: Option<Follower>,
    link: Arc<Link>,
    limits: ProxyLimits,
    backpressure: Backpressure,
}

impl Relay {
    pub fn new(follower: Option<Follower>, link: Arc<Link>, limits: ProxyLimits) -> Self {
        Self { follower, link, limits, backpressure: Backpressure::default() }
    }

    pub fn reads_answer(&self) -> bool {
        self.follower
            .as_ref()
            .is_some_and(|follower| follower.exchange().server.protocol == Protocol::Mcp)
    }

    pub async fn ask(
        &mut self,
        pool: &Arc<Pool>,
        upstream: &Upstream,
        (request, upload): Outgoing,
        stands: bool,
    ) -> Result<Response<Download>, Denial> {
        let mut sending = pin!(match stands {
            true => Either::Left(Box::pin(send_standing(upstream, request, &self.limits))),
            false => Either::Right(pool.send(upstream, request, &self.limits)),
        });
        let answering = async {
            loop {
                match timeout(self.limits.answer_timeout, &mut sending).await {
                    Ok(answered) => return answered,
                    Err(_) if upload.has_moved() => {}
                    Err(_) => return Err(Reason::UpstreamTimeout.into()),
                }
            }
        };
        let Some(follower) = self.follower.as_mut().filter(|_| upload.is_stream()) else {
            return answering.await;
        };
        tokio::select! {
            answered = answering => answered,
            denial = Box::pin(follower.start_monitor().wait_for_denial()) => Err(denial),
        }
    }

    /// Reads as much as must be known before the client gets a status.
    pub async fn open(&mut self, answer: Response<Download>) -> Result<Opened, Denial> {
        let (mut head, mut rest) = answer.into_parts();
        let is_plain = head
            .headers
            .get_all(TRANSFER_ENCODING)
            .iter()
            .all(|coding| coding.as_bytes().eq_ignore_ascii_case(b"chunked"));
        Reason::UpstreamBroken.unless(is_plain && !head.status.is_informational())?;
        remove_hop_headers(&mut head.headers);
        head.headers.remove(UPGRADE);
        if head.headers.remove(TRANSFER_ENCODING).is_some() {
            head.headers.remove(CONTENT_LENGTH);
        }
        head.version = Version::HTTP_11;
        let mut framing = Framing::Unread;
        if let Some(follower) = &mut self.follower {
            framing = follower.head(head.status.as_u16(), &head.headers).await?;
            if follower.exchange().may_list {
                head.headers.remove(ETAG);
                head.headers.insert(PRIVATE.0, HeaderValue::from_static(PRIVATE.1));
            }
        }
        let is_events = is_event_stream(&head.headers);
        let is_short = rest.length().is_some_and(|length| length <= BUFFER_BYTES as u64);
        let (mut first, mut is_whole) = (Bytes::new(), false);
        match framing {
            Framing::Json => {
                while first.is_empty() && !is_whole {
                    (first, is_whole) = self.next(&mut rest, false).await?;
                }
            }
            Framing::Unread | Framing::Events
                if is_short && (!is_events || rest.length() == Some(0)) =>
            {
                (first, is_whole) = self.next(&mut rest, false).await?;
                if !is_whole {
                    let mut gathered = Vec::from(first);
                    while !is_whole {
                        (first, is_whole) = self.next(&mut rest, false).await?;
                        gathered.extend_from_slice(&first);
                    }
                    first = gathered.into();
                }
            }
            Framing::Unread | Framing::Events => {}
        }
        if framing == Framing::Events || (framing == Framing::Json && is_whole) {
            head.headers.remove(CONTENT_LENGTH);
        }
        let rest = (!is_whole).then_some(rest);
        Ok(Opened { head, first, rest, is_events })
    }

    /// `stands` is set for a stream that no answer ends, so that a drain does.
    pub fn pass(mut self, opened: Opened, stands: bool) -> Response<Body> {
        let Opened { mut head, first, rest, is_events } = opened;
        let Some(rest) = rest else { return Response::from_parts(head, first.into()) };
        // hyper keeps the map, which has the room that the request's headers took.
        let mut snug = HeaderMap::with_capacity(head.headers.len());
        for (name, value) in &head.headers {
            snug.append(name, value.clone());
        }
        head.headers = snug;
        let lapse = self.follower.as_mut().and_then(Follower::lapse);
        let drain = (stands && is_events).then(|| self.link.draining());
        let end = async move {
            tokio::select! {
                Some(denial) = OptionFuture::from(lapse) => Some(denial),
                Some(()) = OptionFuture::from(drain) => None,
                else => pending().await,
            }
        };
        let flow = Box::new(Flow { relay: self, rest, is_events, end: end.boxed() });
        let pieces = stream::unfold(Some(flow), async |flow| {
            let mut flow = flow?;
            let (piece, goes_on) = flow.step().await;
            Some((piece, goes_on.then_some(flow)))
        });
        Response::from_parts(head, Body::streaming(first, pieces.boxed()))
    }

    /// Records why there is no answer, or no more of it.
    pub fn fail(&mut self, denial: &Denial) {
        FAILURES.with_label_values(&[denial.reason.code()]).inc();
        drop(self.follower.as_mut().map(|follower| follower.fail(denial)));
    }

    /// The next bytes for the client, and whether they are the last.
    async fn next(&mut self, rest: &mut Download, may_idle: bool) -> Result<(Bytes, bool), Denial> {
        let (piece, is_last) = match may_idle {
            true => rest.next().await?,
            false => timeout(self.limits.answer_timeout, rest.next())
                .await
                .map_err(|_| Reason::UpstreamTimeout)??,
        };
        let Some(follower) = &mut self.follower else {
            return Ok((self.backpressure.reserve_buffers(piece).await?, is_last));
        };
        // Boxed, since an idle stream would hold the room for it.
        let passed = Box::pin(follower.body(piece, is_last)).await?;
        let passed = self.backpressure.reserve_buffers(passed).await?;
        Ok((self.link.hold(passed)?, is_last || follower.is_over()))
    }
}

/// An answer whose head may go to the client.
pub(super) struct Opened {
    head: Parts,
    first: Bytes,
    rest: Option<Download>,
    is_events: bool,
}

/// The rest of an answer, which passes as it comes.
struct Flow {
    relay: Relay,
    rest: Download,
    is_events: bool,
    /// Ends when the caller is denied, or with no denial at a drain.
    end: BoxFuture<'static, Option<Denial>>,
}

impl Flow {
    /// The next bytes, and whether more may follow.
    async fn step(&mut self) -> (Result<Bytes, Broken>, bool) {
        let denial = tokio::select! {
            biased;
            lapsed = &mut self.end => match lapsed {
                Some(denial) if !self.is_events => denial,
                lapsed => return (Ok(self.farewell(lapsed)), false),
            },
            next = self.relay.next(&mut self.rest, self.is_events) => match next {
                Ok((piece, is_last)) => return (Ok(piece), !is_last),
                Err(denial) => denial,
            },
        };
        self.relay.fail(&denial);
        // hyper drops what it has not yet written when a body fails.
        tokio::task::yield_now().await;
        (Err(Broken(denial)), false)
    }

    /// The last bytes of an event stream that the gate ends. A call that waits is told why.
    fn farewell(&mut self, lapsed: Option<Denial>) -> Bytes {
        let Some(follower) = &mut self.relay.follower else { return Bytes::new() };
        let Some(denial) = lapsed else {
            follower.finish();
            return Bytes::new();
        };
        let last = follower.last_event(&denial);
        self.relay.fail(&denial);
        last.into()
    }
}

static FAILURES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counters(
        "toolgate_proxy_failures_total",
        "Forwarded requests that got no whole answer through the proxy.",
        &["reason"],
    )
});
