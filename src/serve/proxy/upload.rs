//! The body of the request that goes upstream. The proxy frames it itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderValue, Method, Request};

use crate::serve::front::{Body, Broken, Inbound};

/// Tells whether a body that passes as it comes is still moving.
pub(super) struct Upload(Option<Arc<AtomicBool>>);

pub(super) type Outgoing = (Request<Body>, Upload);

impl Upload {
    /// The body is `read`, unless some is left in `rest`.
    pub fn attach(mut head: Request<()>, read: Bytes, rest: Inbound) -> Outgoing {
        if rest.is_over() {
            // hyper states every length but zero, without which some servers refuse these.
            if read.is_empty() && [Method::POST, Method::PUT, Method::PATCH].contains(head.method())
            {
                head.headers_mut().insert(CONTENT_LENGTH, HeaderValue::from_static("0"));
            }
            return (head.map(|()| read.into()), Self(None));
        }
        match rest.length() {
            Some(length) => head.headers_mut().insert(CONTENT_LENGTH, length.into()),
            None => {
                head.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"))
            }
        };
        let moved = Arc::new(AtomicBool::new(false));
        let pieces = stream::try_unfold((rest, Arc::clone(&moved)), async |(mut rest, moved)| {
            let piece = rest.next().await.map_err(Broken)?;
            moved.store(true, Relaxed);
            Ok(piece.map(|piece| (piece, (rest, moved))))
        });
        (head.map(|()| Body::streaming(read, pieces.boxed())), Self(Some(moved)))
    }

    pub fn is_stream(&self) -> bool {
        self.0.is_some()
    }

    /// Since the last time that this was asked.
    pub fn has_moved(&self) -> bool {
        self.0.as_ref().is_some_and(|moved| moved.swap(false, Relaxed))
    }
}
