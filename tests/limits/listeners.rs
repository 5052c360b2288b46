//! Peers of ext_authz and admin that are slow, many or large. The proxy's are in its own suite.

use std::convert::Infallible;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use envoy_types::pb::envoy::config::core::v3::HeaderValue;
use envoy_types::pb::envoy::extensions::filters::http::ext_proc::v3::processing_mode::BodySendMode;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request;
use envoy_types::pb::envoy::service::ext_proc::v3::{HttpBody, HttpHeaders, ProcessingRequest};
use futures_util::future::{BoxFuture, select_all};
use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, ToSocketAddrs};
use toolgate::base::clock::Clock;
use toolgate::dev::load::frame;
use toolgate::dev::sample::check_request;

use crate::bob;
use crate::support::checks::Checks;
use crate::support::process::{BINARY, Process, Sidecar};
use crate::support::verdicts::FORWARDED;
use crate::support::{Draft, World, eventually};

/// Sends a check's bytes as they are given.
struct Peer(SendRequest<UnsyncBoxBody<Bytes, Infallible>>);

impl Peer {
    async fn connect(sidecar: &Sidecar) -> Self {
        let socket = TokioIo::new(TcpStream::connect(&sidecar.ext_authz).await.unwrap());
        let (sender, driver) = Builder::new(TokioExecutor::new())
            .initial_stream_window_size(64 << 10)
            .handshake(socket)
            .await
            .unwrap();
        tokio::spawn(driver);
        Self(sender)
    }

    /// Each piece is a frame, and the stream then stays open. Gives the answer, as text.
    fn send(&mut self, pieces: Vec<Bytes>, tracestate: &str) -> BoxFuture<'static, String> {
        let frames = stream::iter(pieces).map(Frame::data).map(Ok).chain(stream::pending());
        let request = grpc("auth.v3.Authorization/Check")
            .header("tracestate", tracestate)
            .body(StreamBody::new(frames).boxed_unsync());
        let answer = self.0.send_request(request.unwrap());
        async {
            let body = answer.await.unwrap().collect().await.unwrap();
            String::from_utf8_lossy(&body.to_bytes()).into_owned()
        }
        .boxed()
    }
}

fn grpc(method: &str) -> http::request::Builder {
    http::Request::post(format!("http://gate/envoy.service.{method}"))
        .header("content-type", "application/grpc")
}

/// What Envoy shows ext_proc of a 404 with a body of 4 MiB, all of which must be given back.
fn long_answer() -> Vec<Bytes> {
    let (mut status, mut head) = (HeaderValue::default(), HttpHeaders::default());
    (status.key, status.value) = (":status".into(), "404".into());
    head.headers.get_or_insert_default().headers.push(status);
    let mut piece = HttpBody::default();
    piece.body = vec![b'x'; 64 << 10];
    let shown = |request| {
        let mut message = ProcessingRequest::default();
        let config = message.protocol_config.get_or_insert_default();
        config.set_response_body_mode(BodySendMode::FullDuplexStreamed);
        message.request = Some(request);
        frame(&message)
    };
    let pieces = std::iter::repeat_n(shown(Request::ResponseBody(piece)), 64);
    [shown(Request::ResponseHeaders(head))].into_iter().chain(pieces).collect()
}

fn framed(world: &World, draft: &Draft) -> Bytes {
    let wire = draft.wire(world, Clock::system().now(), None);
    let headers = wire.request().headers;
    frame(&check_request(&wire.method, (&wire.host, &wire.target), headers.all(), &wire.body))
}

fn unfinished(message: &Bytes) -> Vec<Bytes> {
    vec![message.slice(..message.len() - 1)]
}

/// Says `text`, and returns what comes before the other side hangs up.
async fn until_closed(address: impl ToSocketAddrs, text: &str) -> Vec<u8> {
    let (mut socket, mut heard) = (TcpStream::connect(address).await.unwrap(), Vec::new());
    socket.write_all(text.as_bytes()).await.unwrap();
    drop(socket.read_to_end(&mut heard).await);
    heard
}

#[tokio::test]
async fn a_check_may_come_in_any_pieces_and_with_a_clients_long_tracestate() {
    let world = World::new();
    let sidecar = Sidecar::start(&world, &[]).await;
    let (mut peer, message) = (Peer::connect(&sidecar).await, framed(&world, &bob()));
    for size in [1, 4, 5, 6, message.len() - 1, message.len()] {
        let pieces = message.chunks(size).map(Bytes::copy_from_slice).collect();
        assert!(peer.send(pieces, "").await.contains("allowed"), "{size}");
    }
    assert!(peer.send(vec![message], &"x".repeat(60 << 10)).await.contains("allowed"));
}

#[tokio::test]
async fn a_slow_check_is_refused_and_a_silent_peer_closed() {
    let world = World::with("proxy: {request_timeout: 1s}");
    let sidecar = Sidecar::start(&world, &[]).await;
    let (mut peer, message) = (Peer::connect(&sidecar).await, framed(&world, &bob()));
    let (headless, short, silent, halting, other) = tokio::join!(
        peer.send(Vec::new(), ""),
        peer.send(unfinished(&message), ""),
        until_closed(&sidecar.ext_authz, ""),
        until_closed(&sidecar.ext_authz, "PRI * HTTP/2.0"),
        until_closed(&sidecar.ext_authz, "GET / HTTP/1.1\r\nhost: gate\r\n\r\n"),
    );
    assert!(headless.contains("request_timeout") && short.contains("request_timeout"));
    assert_eq!([silent, halting, other], [b""; 3]);
    assert!(world.read("toolgate.err").contains("is not HTTP/2"));
    // Envoy's connection stays, however long it was idle.
    assert!(peer.send(vec![message], "").await.contains("allowed"));
}

#[tokio::test]
async fn large_checks_share_one_limit_that_leaves_room_for_calls() {
    let world = World::with("proxy: {max_buffered_mib: 2}");
    let sidecar = Sidecar::start(&world, &[]).await;
    let large = || bob().tool("acme:crm:search", json!({"query": "x".repeat(700 << 10)}));
    let (mut peer, message) = (Peer::connect(&sidecar).await, framed(&world, &large()));
    let waiting = (0..3).map(|_| peer.send(unfinished(&message), ""));
    let (first, _, held) = select_all(waiting).await;
    assert!(first.contains("overloaded"));
    let small = framed(&world, &bob());
    assert!(peer.send(vec![small.slice(..9), small.slice(9..)], "").await.contains("allowed"));

    let checks = Checks::connect(&world, &sidecar).await;
    assert_eq!(checks.send(&world, large()).await.status, 503);
    drop((held, peer));
    let passes = async || checks.send(&world, large()).await.reason() == FORWARDED;
    eventually("the memory is given back", passes).await;
    for _ in 0..4 {
        assert!(passes().await);
    }
}

#[tokio::test]
async fn answers_that_are_stuck_hold_up_no_check() {
    let world = World::new();
    let sidecar = Sidecar::start(&world, &[]).await;
    let (mut peer, sent) = (Peer::connect(&sidecar).await, Arc::new(AtomicUsize::new(0)));
    let mut unread = Vec::new();
    for _ in 0..4 {
        let sent = Arc::clone(&sent);
        let frames = stream::iter(long_answer()).map(move |message| {
            sent.fetch_add(message.len(), Relaxed);
            Ok(Frame::data(message))
        });
        let request = grpc("ext_proc.v3.ExternalProcessor/Process");
        let request = request.body(StreamBody::new(frames).boxed_unsync()).unwrap();
        unread.push(peer.0.send_request(request).await.unwrap());
    }
    // Each stream then has its whole window unread.
    eventually("the streams are full", async || sent.load(Relaxed) > 4 * (128 << 10)).await;
    for _ in 0..20 {
        assert!(peer.send(vec![framed(&world, &bob())], "").await.contains("allowed"));
    }
}

#[tokio::test]
async fn a_check_may_describe_1000_headers() {
    let world = World::new();
    let sidecar = Sidecar::start(&world, &[]).await;
    let checks = Checks::connect(&world, &sidecar).await;
    for (count, verdict) in [(990, FORWARDED), (1001, "header_invalid")] {
        let draft = bob().edit(move |wire| {
            wire.headers
                .extend((wire.headers.len()..count).map(|n| (format!("x-{n}"), "1".into())));
        });
        assert_eq!(checks.send(&world, draft).await.reason(), verdict);
    }
}

#[tokio::test]
async fn a_connection_to_ext_authz_past_the_limit_is_closed() {
    let world = World::with("proxy: {max_connections: 2, request_timeout: 1h}");
    let sidecar = Sidecar::start(&world, &[]).await;
    let mut open = Vec::new();
    for _ in 0..2 {
        let checks = Checks::connect(&world, &sidecar).await;
        assert_eq!(checks.send(&world, bob()).await.reason(), FORWARDED);
        open.push(checks);
    }
    assert_eq!(until_closed(&sidecar.ext_authz, "").await, b"");
    assert_eq!(sidecar.metric("toolgate_client_connections_refused_total").await, 1.0);
    open.pop();
    let preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\nthen no frame";
    let is_greeted = async || {
        let mut socket = TcpStream::connect(&sidecar.ext_authz).await.unwrap();
        socket.write_all(preface.as_bytes()).await.is_ok() && socket.read_u8().await.is_ok()
    };
    eventually("there is room", is_greeted).await;
}

#[tokio::test]
async fn a_low_soft_limit_on_open_files_is_no_limit_on_connections() {
    let world = World::with("proxy: {request_timeout: 1h}");
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"ulimit -S -n 64 && exec "$0" serve"#, BINARY]);
    let folder = world.dir.path();
    let sidecar = Sidecar::adopt(Process::spawn(&mut shell, folder, "toolgate"), folder).await;
    let mut peers = Vec::new();
    for _ in 0..100 {
        peers.push(Peer::connect(&sidecar).await);
    }
    let message = framed(&world, &bob());
    let mut last = peers[99].send(vec![message], "");
    let is_allowed = async || (&mut last).now_or_never().is_some_and(|own| own.contains("allowed"));
    eventually("the last is answered", is_allowed).await;
}

#[tokio::test]
async fn idle_connections_to_admin_make_room_for_a_health_check() {
    let world = World::new();
    let sidecar = Sidecar::start(&world, &[]).await;
    let mut idle = Vec::new();
    for _ in 0..256 {
        idle.push(TcpStream::connect(sidecar.admin).await.unwrap());
    }
    assert_eq!(sidecar.get("/healthz").await.0, 200);
    let mut are_answered = Vec::new();
    for socket in &mut idle[..2] {
        let is_sent = socket.write_all(b"GET /healthz HTTP/1.1\r\n\r\n").await.is_ok();
        are_answered.push(is_sent && socket.read_u8().await.is_ok());
    }
    assert_eq!(are_answered, [false, true]);
}
