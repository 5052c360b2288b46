//! A listener that faces clients: TLS, HTTP/1.1 and HTTP/2, their limits, and the drain.

mod body;
mod hosts;
mod inbound;
mod visit;
mod wire;

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use http::{HeaderValue, Response};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use prometheus::{IntCounter, IntGauge};
use rustls::pki_types::CertificateDer;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

pub use self::body::{Body, Broken, respond};
use self::body::{Busy, Watched};
use self::hosts::Hosts;
pub use self::inbound::Inbound;
pub use self::visit::{Visit, remove_hop_headers};
use self::wire::Wire;
use super::Phase;
use super::listener::{Connection, Listener};
use crate::base::memory_budget::{CONNECTION_BYTES, Pool, Reservation};
use crate::base::{log, metrics};
use crate::config::ProxyLimits;
use crate::gate::Gate;

/// What answers the requests of a listener.
pub trait Door: Send + Sync + 'static {
    /// Dropped if the client leaves. [`Visit::check`] comes before anything else.
    fn answer(&self, visit: Visit) -> impl Future<Output = Response<Body>> + Send;
}

/// Serves until `stop` ends, and then lets the requests under way finish.
pub async fn serve(door: Arc<impl Door>, gate: Arc<Gate>, listener: Listener, stop: impl Future) {
    let (phase, _) = watch::channel(Phase::Serving);
    let front = Arc::new(Front { http: builder(), gate, open: Hosts::default() });
    let accept = |connection, address: Option<IpAddr>| {
        let snapshot = front.gate.snapshot();
        // A trusted hop brings many clients.
        let host = address.filter(|_| snapshot.trusted_hops == 0);
        let limits = snapshot.proxying.limits;
        if !front.open.have_room(host, limits.max_connections) {
            return turn_away();
        }
        let Ok(reservation) = Reservation::try_new(Pool::Connections, CONNECTION_BYTES) else {
            return turn_away();
        };
        let link = Link::new(Arc::clone(&front), address, limits, phase.subscribe(), reservation);
        tokio::spawn(converse(Arc::clone(&door), connection, link));
    };
    if listener.accept_peers_until(stop, accept).await.is_err() {
        // Dropping `phase` closes the open connections.
        return;
    }
    phase.send_replace(Phase::Draining);
    if timeout(front.gate.snapshot().settings.drain_timeout, phase.closed()).await.is_err() {
        tracing::warn!("requests are still under way; cutting them off");
        phase.send_replace(Phase::Closing);
        // Each has yet to record its outcome.
        phase.closed().await;
    }
}

/// Notes a connection that is closed for want of room.
pub(super) fn turn_away() {
    TURNED_AWAY.inc();
    if log::may_repeat() {
        tracing::warn!(
            "a connection was closed at once: `proxy.max_connections` or the memory budget is exhausted"
        );
    }
}

struct Front {
    http: auto::Builder<TokioExecutor>,
    gate: Arc<Gate>,
    open: Hosts,
}

/// One client's connection. It lives as long as any of its requests.
pub struct Link {
    pub address: Option<IpAddr>,
    /// The same, for `x-forwarded-for`.
    pub address_text: HeaderValue,
    certificate: Option<CertificateDer<'static>>,
    front: Arc<Front>,
    limits: ProxyLimits,
    phase: watch::Receiver<Phase>,
    /// The requests whose next step is not the client's to take.
    busy: AtomicUsize,
    /// The bytes of its large answers that are not yet written.
    unread: AtomicUsize,
    moved: AtomicBool,
    framed_twice: AtomicBool,
    _reservation: Reservation,
}

impl Link {
    fn new(
        front: Arc<Front>,
        address: Option<IpAddr>,
        limits: ProxyLimits,
        phase: watch::Receiver<Phase>,
        reservation: Reservation,
    ) -> Self {
        front.open.add(address);
        OPEN.inc();
        let text = address.and_then(|address| address.to_string().try_into().ok());
        Self {
            address,
            address_text: text.unwrap_or(HeaderValue::from_static("unknown")),
            certificate: None,
            front,
            limits,
            phase,
            busy: 0.into(),
            unread: 0.into(),
            moved: false.into(),
            framed_twice: false.into(),
            _reservation: reservation,
        }
    }

    /// Ends once the process has begun to stop.
    pub fn draining(&self) -> impl Future<Output = ()> + use<> {
        self.reaches(Phase::Draining)
    }

    fn reaches(&self, wanted: Phase) -> impl Future<Output = ()> + use<> {
        let mut phase = self.phase.clone();
        async move { drop(phase.wait_for(|phase| *phase >= wanted).await) }
    }

    /// Ends once the client has neither sent a request nor read an answer for too long.
    async fn neglected(&self) {
        let mut patience = self.limits.request_timeout;
        loop {
            sleep(patience).await;
            // In this order, since a request that ends marks a move and then stops being busy.
            let is_busy = self.busy.load(std::sync::atomic::Ordering::Acquire) > 0;
            if !self.moved.swap(false, Relaxed) && !is_busy {
                return;
            }
            patience = self.limits.idle_timeout;
        }
    }

    async fn secure(&mut self, connection: Box<dyn Connection>) -> Option<Box<dyn Connection>> {
        let Some(tls) = self.front.gate.snapshot().tls.clone() else { return Some(connection) };
        let handshake =
            timeout(self.limits.request_timeout, TlsAcceptor::from(tls).accept(connection));
        let secured = tokio::select! {
            secured = handshake => secured.ok()?,
            () = self.draining() => return None,
        };
        let secured = secured.inspect_err(|error| {
            if log::may_repeat() {
                tracing::info!(cause = %error, "a client's TLS handshake failed");
            }
        });
        let secured = secured.ok()?;
        self.certificate = secured.get_ref().1.peer_certificates().and_then(<[_]>::first).cloned();
        Some(Box::new(secured))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.front.open.remove(self.address);
        OPEN.dec();
    }
}

async fn converse(door: Arc<impl Door>, connection: Box<dyn Connection>, mut link: Link) {
    // What is boxed here and below would otherwise take room for as long as a stream lasts.
    let Some(connection) = Box::pin(link.secure(connection)).await else { return };
    let link = Arc::new(link);
    let service = service_fn(|request| {
        let (door, busy) = (Arc::clone(&door), Busy::new(Arc::clone(&link)));
        let visit = Visit::new(request, Arc::clone(&link));
        Box::pin(async move {
            let response = door.answer(visit).await;
            Ok::<_, Infallible>(response.map(|body| Watched::new(body, busy)))
        })
    });
    let wire = TokioIo::new(Wire::new(connection, Arc::clone(&link)));
    let mut serving = pin!(link.front.http.serve_connection(wire, service));
    let is_draining = tokio::select! {
        biased;
        _ = &mut serving => return,
        () = link.neglected() => false,
        () = link.draining() => true,
    };
    serving.as_mut().graceful_shutdown();
    tokio::select! {
        _ = serving => {}
        () = link.neglected(), if !is_draining => {}
        () = link.reaches(Phase::Closing) => {}
    }
}

fn builder() -> auto::Builder<TokioExecutor> {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().header_read_timeout(None).max_buf_size(BUFFER_BYTES).writev(true);
    builder
        .http2()
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(BUFFER_BYTES as u32)
        .max_send_buf_size(BUFFER_BYTES)
        .initial_stream_window_size(WINDOW_BYTES / 2)
        .initial_connection_window_size(WINDOW_BYTES);
    builder
}

static OPEN: LazyLock<IntGauge> = LazyLock::new(|| {
    metrics::gauge("toolgate_client_connections", "Open connections to the proxy and the portal.")
});
static TURNED_AWAY: LazyLock<IntCounter> = LazyLock::new(|| {
    metrics::counter(
        "toolgate_client_connections_refused_total",
        "Connections closed at once because `proxy.max_connections` or the memory budget was exhausted.",
    )
});

/// The largest head, and about the most that waits for a peer that does not read.
pub const BUFFER_BYTES: usize = 64 << 10;
const WINDOW_BYTES: u32 = 1 << 20;
const MAX_STREAMS: u32 = 256;
