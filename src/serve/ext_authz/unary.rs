//! The gRPC framing of one message each way.
//!
//! A message that is too large or broken is ours to refuse here. As a gRPC error, it would pass
//! under Envoy's `failure_mode_allow`.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};

use super::MAX_MESSAGE_BYTES;
use super::gathering::GATHERED_BYTES;
use super::protobuf::Writer;
use crate::base::json::MIN_RESERVED_TEXT_BYTES;
use crate::base::memory_budget::{Pool, REQUEST_OVERHEAD_BYTES, Reservation};
use crate::config::ProxyLimits;
use crate::denial::{Denial, Reason};

/// A message that is large or must be waited for counts against the memory budget, and has a deadline.
pub(super) async fn receive(
    mut body: Incoming,
    limits: impl FnOnce() -> ProxyLimits,
) -> Result<Bytes, Denial> {
    // Most come whole with their head, and need no copy, timer or reservation.
    let mut first = next(&mut body).now_or_never().transpose()?.unwrap_or_default();
    if let Some(length @ ..MIN_RESERVED_TEXT_BYTES) = announced(&first)?
        && first.len() >= PREFIX_BYTES + length
    {
        first.advance(PREFIX_BYTES);
        first.truncate(length);
        return Ok(first);
    }
    let ProxyLimits { request_timeout, max_buffered, .. } = limits();
    let mut reservation = Reservation::new(Pool::Requests).with_pool_limit(max_buffered);
    if let Some(length) = announced(&first)?
        && let Some(message) = first.get(PREFIX_BYTES..PREFIX_BYTES + length)
    {
        reservation.try_grow(length)?;
        return Ok(reservation.attach(first.slice_ref(message)));
    }
    let gathering = gather(body, first, reservation);
    let gathered = Box::pin(tokio::time::timeout(request_timeout, gathering)).await;
    gathered.map_err(|_| Reason::RequestTimeout)?
}

async fn gather(
    mut body: Incoming,
    mut piece: Bytes,
    mut reservation: Reservation,
) -> Result<Bytes, Denial> {
    reservation.try_grow(REQUEST_OVERHEAD_BYTES)?;
    let length = loop {
        match announced(&piece)? {
            Some(length) => break length,
            None if piece.is_empty() => piece = next(&mut body).await?,
            None => piece = [piece, next(&mut body).await?].concat().into(),
        }
    };
    // All of it at once: Envoy sends its checks side by side, and each would be refused half read.
    reservation.try_grow(REQUEST_OVERHEAD_BYTES + length)?;
    piece.advance(PREFIX_BYTES);
    let mut whole = Vec::with_capacity(length);
    loop {
        piece.truncate(length - whole.len());
        whole.extend_from_slice(&std::mem::take(&mut piece));
        if whole.len() == length {
            return Ok(reservation.attach(whole));
        }
        piece = next(&mut body).await?;
    }
}

async fn next(body: &mut Incoming) -> Result<Bytes, Denial> {
    let frame = body.frame().await.and_then(|frame| frame.ok()?.into_data().ok());
    frame.ok_or_else(|| Reason::CheckInvalid.into())
}

/// The length of the message, once its prefix is whole.
fn announced(start: &[u8]) -> Result<Option<usize>, Denial> {
    let Some(&[compression, length @ ..]) = start.first_chunk::<PREFIX_BYTES>() else {
        return Ok(None);
    };
    Reason::CheckInvalid.unless(compression == 0)?;
    let length = u32::from_be_bytes(length) as usize;
    (length <= MAX_MESSAGE_BYTES).ok_or_else(|| Reason::BodyTooLarge.because("more than 8 MiB"))?;
    Ok(Some(length))
}

pub(super) fn send(fill: impl FnOnce(&mut Writer)) -> Response<Answer> {
    let mut message = Writer(Vec::with_capacity(USUAL_ANSWER_BYTES));
    message.0.extend([0; PREFIX_BYTES]);
    fill(&mut message);
    let Writer(mut framed) = message;
    let length = u32::try_from(framed.len() - PREFIX_BYTES).unwrap_or(u32::MAX);
    framed.splice(1..PREFIX_BYTES, length.to_be_bytes());
    let mut response = Response::new(Answer { message: framed.into(), has_ended: false });
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

pub(super) struct Answer {
    message: Bytes,
    has_ended: bool,
}

impl Body for Answer {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        const OK: (HeaderName, HeaderValue) =
            (HeaderName::from_static("grpc-status"), HeaderValue::from_static("0"));
        // h2 gives a frame of 1 KiB or more a system call of its own.
        let length = match self.message.len() {
            length @ ..GATHERED_BYTES => length.min(1000),
            length => length,
        };
        let frame =
            (length > 0).then(|| Frame::data(self.message.split_to(length))).or_else(|| {
                let has_ended = std::mem::replace(&mut self.has_ended, true);
                (!has_ended).then(|| Frame::trailers(HeaderMap::from_iter([OK])))
            });
        Poll::Ready(frame.map(Ok))
    }
}

const PREFIX_BYTES: usize = 5;
/// Includes a ticket.
const USUAL_ANSWER_BYTES: usize = 2048;
