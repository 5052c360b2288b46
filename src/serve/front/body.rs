//! The body of a message that the gate sends.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use http::{HeaderName, HeaderValue, Response, StatusCode};
use hyper::body::{Frame, SizeHint};

use super::{BUFFER_BYTES, Link};
use crate::base::memory_budget::Reservation;
use crate::denial::{Denial, Reason};
use crate::gate::Reply;

#[derive(Default)]
pub struct Body {
    ready: Bytes,
    rest: Option<BoxStream<'static, Result<Bytes, Broken>>>,
    _reservation: Option<Reservation>,
}

/// Why a body stops short. The peer sees its stream or connection cut.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Broken(pub Denial);

impl Body {
    pub fn streaming(first: Bytes, rest: BoxStream<'static, Result<Bytes, Broken>>) -> Self {
        Self { ready: first, rest: Some(rest), _reservation: None }
    }

    /// Keeps `reservation` until the body has been sent or dropped.
    #[must_use]
    pub fn with_reservation(self, reservation: Reservation) -> Self {
        Self { _reservation: Some(reservation), ..self }
    }
}

impl From<Bytes> for Body {
    fn from(whole: Bytes) -> Self {
        Self { ready: whole, ..Self::default() }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        while self.ready.is_empty() {
            let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
            match ready!(rest.as_mut().poll_next(context)) {
                Some(chunk) => self.ready = chunk?,
                None => self.rest = None,
            }
        }
        // In pieces, so that a slow reader of a long answer is seen to move.
        let length = self.ready.len().min(BUFFER_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.ready.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.ready.is_empty() && self.rest.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match self.rest {
            None => SizeHint::with_exact(self.ready.len() as u64),
            Some(_) => SizeHint::default(),
        }
    }
}

pub fn respond(Reply { status, headers, body }: Reply) -> Response<Body> {
    let mut response = Response::new(Bytes::from(body).into());
    *response.status_mut() =
        StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    for (name, value) in headers {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            response.headers_mut().append(name, value);
        }
    }
    response
}

impl Link {
    /// Counts a large piece of an answer against the connection until it has been written.
    pub fn hold(self: &Arc<Self>, piece: Bytes) -> Result<Bytes, Denial> {
        if piece.len() <= BUFFER_BYTES {
            return Ok(piece);
        }
        let held = self.unread.fetch_add(piece.len(), Relaxed);
        let piece = Bytes::from_owner(Unread(piece, Arc::clone(self)));
        (held < MAX_UNREAD_BYTES).then_some(piece).ok_or_else(|| {
            Reason::AnswerWithheld.because("this connection has 64 MiB of answers unread")
        })
    }
}

struct Unread(Bytes, Arc<Link>);

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        self.1.unread.fetch_sub(self.0.len(), Relaxed);
    }
}

const MAX_UNREAD_BYTES: usize = 64 << 20;

/// Tells a connection whether one of its requests waits for the gate or for the client.
pub(super) struct Busy {
    link: Arc<Link>,
    is_set: bool,
}

impl Busy {
    pub fn new(link: Arc<Link>) -> Self {
        let mut busy = Self { link, is_set: false };
        busy.set(true);
        busy
    }

    fn set(&mut self, is_busy: bool) {
        if !is_busy {
            self.link.moved.store(true, Relaxed);
        }
        match (std::mem::replace(&mut self.is_set, is_busy), is_busy) {
            (false, true) => drop(self.link.busy.fetch_add(1, Relaxed)),
            (true, false) => drop(self.link.busy.fetch_sub(1, Release)),
            _ => {}
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.set(false);
    }
}

/// An answer's body. Between giving a piece and being asked for the next, it waits for the client.
pub(super) struct Watched {
    body: Body,
    busy: Busy,
}

impl Watched {
    pub fn new(body: Body, mut busy: Busy) -> Self {
        busy.set(false);
        Self { body, busy }
    }
}

impl hyper::body::Body for Watched {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        self.busy.set(polled.is_pending());
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
