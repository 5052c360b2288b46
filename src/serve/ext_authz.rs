//! The door for Envoy: ext_authz v3, ext_proc v3 and gRPC health.

mod check;
mod expected_streams;
mod filter_monitor;
mod gathering;
mod intake;
mod metadata;
mod process;
mod processing;
mod protobuf;
mod unary;

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_server::ExternalProcessorServer;
use futures_util::future::join;
use http_body_util::Either;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

use self::expected_streams::ExpectedStreams;
use self::filter_monitor::FilterMonitor;
use self::gathering::Gathering;
use self::intake::Intake;
use self::metadata::Metadata;
use self::process::Processor;
use super::listener::{Connection, Listener};
use super::{Health, Phase, front};
use crate::audit::Ending;
use crate::base::log;
use crate::base::memory_budget::{CONNECTION_BYTES, Pool, Reservation};
use crate::base::work::to_the_end;
use crate::call::{MAX_BODY_BYTES, Request};
use crate::config::ProxyLimits;
use crate::denial::{Denial, Reason};
use crate::gate::Verdict;

pub(super) struct ExtAuthz {
    health: Arc<Health>,
    reporter: HealthReporter,
    pin: Option<String>,
    filter_monitor: Arc<FilterMonitor>,
    expected_streams: ExpectedStreams,
    phase: watch::Sender<Phase>,
}

impl ExtAuthz {
    pub fn new(health: Arc<Health>, pin: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            filter_monitor: FilterMonitor::new(Arc::clone(&health.gate)),
            health,
            reporter: HealthReporter::new(),
            pin,
            expected_streams: ExpectedStreams::default(),
            phase: watch::Sender::new(Phase::Serving),
        })
    }

    pub async fn serve(self: Arc<Self>, listener: Listener, stop: impl Future) {
        let connections = Mutex::new(GracefulShutdown::new());
        let mut accepting = Box::pin(listener.accept_until(pending::<()>(), |connection| {
            self.spawn_connection(connection, &connections.lock());
        }));
        tokio::select! {
            biased;
            () = self.publish_readiness() => {}
            _ = &mut accepting => return,
            _ = stop => {}
        }
        self.report_health().await;
        self.phase.send_replace(Phase::Draining);

        // GOAWAY moves Envoy to another replica. If there is none, it reconnects to this one.
        let shut_down = || std::mem::take(&mut *connections.lock()).shutdown();
        let accept_expected_streams = async {
            // The checks in flight have yet to record their streams.
            tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
            tokio::select! {
                biased;
                () = self.wait_for_expected_streams() => {}
                _ = accepting => {}
            }
            shut_down().await;
        };
        let mut drained = pin!(join(shut_down(), accept_expected_streams));
        let drain_timeout = self.health.gate.snapshot().settings.drain_timeout;
        if tokio::time::timeout(drain_timeout, &mut drained).await.is_err() {
            self.phase.send_replace(Phase::Closing);
            drained.await;
        }
    }

    fn spawn_connection(
        self: &Arc<Self>,
        connection: Box<dyn Connection>,
        connections: &GracefulShutdown,
    ) {
        if connections.count() >= self.limits().max_connections {
            return front::turn_away();
        }
        let Ok(reservation) = Reservation::try_new(Pool::Connections, CONNECTION_BYTES) else {
            return front::turn_away();
        };
        let serving = Arc::clone(self).connection(connection, connections.watcher());
        tokio::spawn(async move {
            serving.await;
            drop(reservation);
        });
    }

    async fn wait_for_expected_streams(&self) {
        while *self.phase.borrow() != Phase::Closing
            && self.expected_streams.is_stream_expected(self.health.gate.now())
        {
            tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
        }
    }

    async fn publish_readiness(&self) {
        let mut reported = None;
        loop {
            let ready = self.health.readiness().is_ok();
            if reported.replace(ready) != Some(ready) {
                self.report_health().await;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn report_health(&self) {
        let status = if self.health.readiness().is_ok() {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        };
        for service in [
            "",
            "envoy.service.auth.v3.Authorization",
            "envoy.service.ext_proc.v3.ExternalProcessor",
        ] {
            self.reporter.set_service_status(service, status).await;
        }
    }

    fn limits(&self) -> ProxyLimits {
        self.health.gate.snapshot().proxying.limits
    }

    /// Takes TLS, if it is on, and the bytes that open HTTP/2.
    async fn greet(&self, mut connection: Box<dyn Connection>) -> Option<Box<dyn Connection>> {
        let tls = self.health.gate.snapshot().ext_authz_tls.clone();
        if let Some(tls) = tls {
            let secured = TlsAcceptor::from(tls).accept(connection).await.inspect_err(|error| {
                if log::may_repeat() {
                    tracing::warn!(cause = %error, "TLS handshake failed");
                }
            });
            connection = Box::new(secured.ok()?);
        }
        let mut preface = [0; PREFACE.len()];
        connection.read_exact(&mut preface).await.ok()?;
        if preface != PREFACE && log::may_repeat() {
            tracing::warn!("a connection to ext_authz is not HTTP/2; check Envoy's cluster");
        }
        (preface == PREFACE).then_some(connection)
    }

    async fn connection(self: Arc<Self>, connection: Box<dyn Connection>, watcher: Watcher) {
        let accepts_checks = *self.phase.borrow() == Phase::Serving;
        let greeting = tokio::time::timeout(self.limits().request_timeout, self.greet(connection));
        let Ok(Some(connection)) = Box::pin(greeting).await else { return };
        let intake = Intake::new(Arc::clone(&self.health.gate));
        let mut server = http2::Builder::new(intake.clone());
        // Envoy resets a stream whenever its client hangs up, which must not look like an attack.
        server
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .max_local_error_reset_streams(None)
            .max_header_list_size(MAX_METADATA_BYTES)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .max_send_buf_size(front::BUFFER_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(MAX_FRAME_BYTES)
            .auto_date_header(false);
        let service = service_fn(|request| Arc::clone(&self).route(request, accepts_checks));
        let socket = TokioIo::new(Gathering::new(connection, PREFACE));
        if let Err(error) =
            intake.run(watcher.watch(server.serve_connection(socket, service))).await
        {
            tracing::debug!(cause = %error, "an ext_authz connection ended");
        }
    }

    async fn route(
        self: Arc<Self>,
        request: http::Request<Incoming>,
        accepts_checks: bool,
    ) -> Result<http::Response<Either<unary::Answer, Body>>, Infallible> {
        if request.uri().path() != "/envoy.service.auth.v3.Authorization/Check" {
            return Ok(Box::pin(self.route_other(request)).await?.map(Either::Right));
        }
        let mut message = unary::receive(request.into_body(), || self.limits()).await;
        if !accepts_checks {
            message = Err(Reason::Overloaded.because("this instance is shutting down"));
        }
        // Envoy resets the stream when its client leaves, perhaps just after a grant was spent.
        let (response, mut unsent) = to_the_end(self.check(message)).await;
        unsent.0 = None;
        Ok(response.map(Either::Left))
    }

    async fn check(
        self: Arc<Self>,
        message: Result<Bytes, Denial>,
    ) -> (http::Response<unary::Answer>, Unsent) {
        let (gate, pin) = (&self.health.gate, self.pin.as_deref());
        let message = message.as_deref().map_err(Denial::clone);
        let (verdict, request) = match message.and_then(|message| check::request(message, pin)) {
            Ok(mut request) => {
                request.lacks_response_filter = self.filter_monitor.is_missing();
                (gate.check(&request).await, request)
            }
            Err(denial) => {
                (Box::pin(gate.refuse(&Request::default(), denial)).await, Request::default())
            }
        };
        let response = unary::send(|out| {
            let metadata = Metadata::new(gate, &self.filter_monitor, &verdict, &request);
            check::respond(&verdict, &request, &metadata, out);
        });
        self.expected_streams.record_check(&verdict, &request);
        drop(request);
        (response, Unsent(Some((self, verdict))))
    }

    async fn route_other(
        &self,
        request: http::Request<Incoming>,
    ) -> Result<http::Response<Body>, Infallible> {
        if request.uri().path() != "/envoy.service.ext_proc.v3.ExternalProcessor/Process" {
            let health = HealthService::from_health_reporter(self.reporter.clone());
            return HealthServer::new(health).call(request).await;
        }
        let (gate, phase) = (Arc::clone(&self.health.gate), self.phase.subscribe());
        let filter_monitor = Arc::clone(&self.filter_monitor);
        ExternalProcessorServer::new(Processor { gate, filter_monitor, phase })
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
            .call(request)
            .await
    }
}

/// Records that an allowed call was not made, unless its verdict is taken to be sent.
struct Unsent(Option<(Arc<ExtAuthz>, Verdict)>);

impl Drop for Unsent {
    fn drop(&mut self) {
        if let Some((door, verdict)) = &self.0
            && let Some(exchange) = verdict.exchange()
        {
            let ending = Ending { failure: Some("cancelled"), ..Ending::default() };
            door.health.gate.conclude(&exchange, ending);
        }
    }
}

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// RFC 9113 section 3.4.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// With tracing on, Envoy copies the client's `tracestate` here, and too much is a gRPC error.
const MAX_METADATA_BYTES: u32 = 256 << 10;
/// The most that a stream whose client does not read can hold unread.
const STREAM_WINDOW_BYTES: u32 = 128 << 10;
/// Far above [`STREAM_WINDOW_BYTES`], so that stalled responses block no check.
const WINDOW_BYTES: u32 = 32 << 20;
/// Most checks then come in one frame, and are read where they lie.
const MAX_FRAME_BYTES: u32 = 256 << 10;
const MAX_STREAMS: u32 = 4096;
/// The largest body, and room for headers.
const MAX_MESSAGE_BYTES: usize = MAX_BODY_BYTES + (1 << 20);
