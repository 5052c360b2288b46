//! Outbound connections are replaced, so that a host name that moves is followed.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use toolgate::base::clock::Clock;

use crate::support::process::Sidecar;
use crate::support::servers::exchange;
use crate::support::{Draft, ISSUER, URL, World};

/// Keeps every connection open, as a server does after its name has moved to another.
struct KeepAliveServer {
    address: SocketAddr,
    has_moved: Arc<AtomicBool>,
    /// Whether a request arrived on a connection that was opened after the move.
    has_reconnected: Arc<AtomicBool>,
}

impl KeepAliveServer {
    async fn start(response: Value) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let server = Self { address, has_moved: Arc::default(), has_reconnected: Arc::default() };
        let (has_moved, has_reconnected) =
            (server.has_moved.clone(), server.has_reconnected.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let is_new = has_moved.load(Relaxed);
                let (has_reconnected, body) = (has_reconnected.clone(), response.to_string());
                let service = service_fn(move |request: http::Request<Incoming>| {
                    has_reconnected.fetch_or(is_new, Relaxed);
                    let response = http::Response::new(body.clone());
                    async move {
                        drop(request.collect().await);
                        Ok::<_, Infallible>(response)
                    }
                });
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        server
    }

    fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

#[tokio::test]
async fn busy_connections_to_the_upstream_opa_and_the_issuer_are_replaced() {
    let now = Clock::system().now();
    let claims = json!({
        "active": true, "iss": ISSUER, "aud": URL, "sub": "bob", "client_id": "web",
        "tenant": "acme", "roles": ["stoa.consumer"], "exp": now.unix() + 600, "token_type": "Bearer",
    });
    let upstream = KeepAliveServer::start(json!({"jsonrpc": "2.0", "id": 7, "result": {}})).await;
    let opa = KeepAliveServer::start(json!({"result": {"allow": true}})).await;
    let issuer = KeepAliveServer::start(claims).await;
    let mut world = World::new();
    let introspection =
        json!({"endpoint": issuer.url(), "client_id": "gate", "client_secret": "s"});
    world
        .set("/listen", json!({"proxy": "127.0.0.1:0"}))
        .set("/servers/0", json!({"upstream": upstream.url()}))
        .set("/issuers/0", json!({"introspection": introspection, "allow_http": true}))
        .set(
            "/policy",
            json!({"rego": null, "opa": opa.url(), "opa_reads": ["query"], "cache": false}),
        );
    let sidecar = Sidecar::start(&world, &[]).await;

    let servers = [&upstream, &opa, &issuer];
    let get_reconnections = || servers.map(|server| server.has_reconnected.load(Relaxed));
    // At least 45 s of steady load.
    for index in 0..450 {
        let wire = Draft::person("").wire_with(&format!("opaque-{index}"), &world, now, None);
        let connection = TcpStream::connect(sidecar.proxy.unwrap()).await.unwrap();
        let response = exchange(Box::new(connection), &wire, false).await.unwrap();
        assert_eq!(response.status, 200, "{response:?}");
        servers.iter().for_each(|server| server.has_moved.store(true, Relaxed));
        if get_reconnections() == [true; 3] {
            break;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(get_reconnections(), [true; 3]);
}
