//! Connections to the upstreams, over HTTP/1.1.
//!
//! The request that holds a connection drives it. That saves two hops between tasks, and a request
//! that is dropped closes its connection, which is how HTTP/1.1 cancels.

use std::convert::identity;
use std::error::Error;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::TRANSFER_ENCODING;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::standing::{HeadOnly, Standing};
use crate::base::crypto::Digest;
use crate::base::http::causes;
use crate::base::{Map, log, metrics};
use crate::config::{ProxyLimits, Upstream};
use crate::denial::{Denial, Reason};
use crate::serve::front::{BUFFER_BYTES, Body, Broken};
use crate::serve::listener::Connection;

/// Idle connections, the newest last. It is no part of the config, so it outlives a reload.
#[derive(Default)]
pub(super) struct Pool(Mutex<Map<Digest, Vec<(Line, Instant)>>>);

impl Pool {
    /// Tries another connection only if hyper hands the request back, with no byte of it sent.
    pub async fn send(
        self: &Arc<Self>,
        upstream: &Upstream,
        mut request: Request<Body>,
        limits: &ProxyLimits,
    ) -> Result<Response<Download>, Denial> {
        loop {
            let (mut line, is_new) = match self.take(upstream.key, limits) {
                Some(line) => (line, false),
                None => {
                    (Box::pin(Line::open(upstream, limits.connect_timeout, identity)).await?, true)
                }
            };
            let sent = line.sender.try_send_request(request);
            match line.drive(sent).await {
                Ok(response) => {
                    let home = (Arc::clone(self), upstream.key);
                    return Ok(response
                        .map(|body| Download::Pooled(Pooled { body, line: Some(line), home })));
                }
                Err(mut failed) => match failed.take_message() {
                    Some(unsent) if !is_new => request = unsent,
                    Some(_) => return Err(unavailable(upstream, "it hung up", failed.error())),
                    None => return Err(broken(failed.error())),
                },
            }
        }
    }

    fn take(&self, key: Digest, limits: &ProxyLimits) -> Option<Line> {
        loop {
            let (mut line, since) = self.0.lock().get_mut(&key)?.pop()?;
            let now = Instant::now();
            if now - since < limits.upstream_idle_timeout
                && now - line.opened_at < limits.upstream_max_age
                && line.is_ready()
            {
                return Some(line);
            }
        }
    }

    /// Closes the connections that have been idle for too long.
    pub fn sweep(&self, patience: Duration) {
        let mut stale = Vec::new();
        self.0.lock().retain(|_, idle| {
            let count = idle.partition_point(|(_, since)| since.elapsed() >= patience);
            stale.extend(idle.drain(..count));
            !idle.is_empty()
        });
    }
}

/// Sends a request for a standing stream, on a connection of its own.
pub(super) async fn send_standing(
    upstream: &Upstream,
    request: Request<Body>,
    limits: &ProxyLimits,
) -> Result<Response<Download>, Denial> {
    let mut line = Line::open(upstream, limits.connect_timeout, HeadOnly::new).await?;
    let sent = line.sender.send_request(request);
    let response = line.drive(sent).await.map_err(|error| broken(&error))?;
    let is_chunked = response.headers().contains_key(TRANSFER_ENCODING);
    let length = response.body().size_hint().exact();
    let download = match line.connection {
        Some(connection) => Download::Standing(
            connection.into_parts().io.into_inner().into_body(length, is_chunked),
        ),
        None if length == Some(0) => Download::Empty,
        None => return Err(Reason::UpstreamBroken.into()),
    };
    Ok(response.map(|_| download))
}

async fn connect(upstream: &Upstream) -> Result<Box<dyn Connection>, Denial> {
    let stream = TcpStream::connect((upstream.name.as_str(), upstream.port)).await;
    let stream = stream.map_err(|error| unavailable(upstream, "no connection", &error))?;
    stream.set_nodelay(true).unwrap_or(());
    let Some((tls, name)) = upstream.tls.clone() else { return Ok(Box::new(stream)) };
    let secured = TlsConnector::from(tls).connect(name, stream).await;
    Ok(Box::new(secured.map_err(|error| unavailable(upstream, "TLS failed", &error))?))
}

struct Line<C: Connection = Box<dyn Connection>> {
    sender: http1::SendRequest<Body>,
    /// None once it has ended.
    connection: Option<Box<http1::Connection<TokioIo<C>, Body>>>,
    opened_at: Instant,
}

impl<C: Connection> Line<C> {
    async fn open(
        upstream: &Upstream,
        within: Duration,
        wrap: impl FnOnce(Box<dyn Connection>) -> C,
    ) -> Result<Self, Denial> {
        let stream = tokio::time::timeout(within, connect(upstream)).await;
        let stream =
            stream.map_err(|error| unavailable(upstream, "no connection in time", &error))??;
        let mut builder = http1::Builder::new();
        let handshake =
            builder.max_buf_size(BUFFER_BYTES).handshake(TokioIo::new(wrap(stream))).await;
        let (sender, connection) =
            handshake.map_err(|error| unavailable(upstream, "no connection", &error))?;
        OPENED.inc();
        Ok(Self { sender, connection: Some(Box::new(connection)), opened_at: Instant::now() })
    }

    /// Whether it can take a request. This notices an upstream that has hung up.
    fn is_ready(&mut self) -> bool {
        self.turn(&mut Context::from_waker(Waker::noop()));
        self.connection.is_some() && self.sender.is_ready()
    }

    async fn drive<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| {
            self.turn(context);
            work.as_mut().poll(context)
        })
        .await
    }

    /// hyper gives a connection's error to the request or body that waits on it.
    fn turn(&mut self, context: &mut Context<'_>) {
        self.connection.take_if(|connection| Pin::new(connection).poll(context).is_ready());
    }
}

/// An answer's body.
pub(super) enum Download {
    Pooled(Pooled),
    Standing(Standing),
    Empty,
}

/// At its end, the connection goes back to the pool.
pub(super) struct Pooled {
    body: Incoming,
    line: Option<Line>,
    home: (Arc<Pool>, Digest),
}

impl Download {
    pub fn length(&self) -> Option<u64> {
        match self {
            Self::Pooled(pooled) => pooled.body.size_hint().exact(),
            Self::Standing(standing) => standing.length(),
            Self::Empty => Some(0),
        }
    }

    /// The next piece, and whether it is the last. Trailers are dropped.
    pub async fn next(&mut self) -> Result<(Bytes, bool), Denial> {
        match self {
            Self::Pooled(pooled) => pooled.next().await,
            Self::Standing(standing) => standing.next().await.map_err(|error| broken(&error)),
            Self::Empty => Ok((Bytes::new(), true)),
        }
    }
}

impl Pooled {
    async fn next(&mut self) -> Result<(Bytes, bool), Denial> {
        let Some(line) = &mut self.line else { return Ok((Bytes::new(), true)) };
        let frame = match futures_util::FutureExt::now_or_never(self.body.frame()) {
            Some(frame) => frame,
            None => line.drive(self.body.frame()).await,
        };
        let piece = frame.transpose().map_err(|error| broken(&error))?;
        let is_last = piece.is_none() || self.body.is_end_stream();
        if is_last {
            self.release();
        }
        Ok((piece.and_then(|frame| frame.into_data().ok()).unwrap_or_default(), is_last))
    }

    fn release(&mut self) {
        let Some(mut line) = self.line.take() else { return };
        if line.sender.is_ready() || line.is_ready() {
            let (pool, key) = &self.home;
            let mut pool = pool.0.lock();
            let idle = pool.entry(*key).or_default();
            if idle.len() < MAX_IDLE {
                idle.push((line, Instant::now()));
            }
        }
    }
}

/// The caller is told the kind of cause, and the log the rest.
fn unavailable(upstream: &Upstream, kind: &'static str, error: &(dyn Error + 'static)) -> Denial {
    if log::may_repeat() {
        let Upstream { name, port, .. } = upstream;
        tracing::warn!(upstream = name, port, cause = causes(error), "cannot reach an upstream");
    }
    Reason::UpstreamUnavailable.because(kind)
}

fn broken(error: &(dyn Error + 'static)) -> Denial {
    if let Some(Broken(of_client)) = error.source().and_then(|source| source.downcast_ref()) {
        return of_client.clone();
    }
    if log::may_repeat() {
        tracing::warn!(cause = causes(error), "an upstream gave no whole answer");
    }
    Reason::UpstreamBroken.into()
}

static OPENED: LazyLock<IntCounter> = LazyLock::new(|| {
    metrics::counter("toolgate_upstream_connections_total", "Connections that the proxy opened.")
});

/// For each upstream.
const MAX_IDLE: usize = 1024;
