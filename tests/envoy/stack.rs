use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::net::TcpStream;
use toolgate::base::clock::Clock;
use toolgate::serve::listener::Connection;

use crate::support::peers::{Envoy, replaced};
use crate::support::process::Sidecar;
use crate::support::servers::{Authority, Certificate, Recorder, exchange};
use crate::support::{Draft, Seen, Wire, World};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavour {
    Shipped,
    /// As Istio and Envoy Gateway set the filter up: joined headers, the body as a string, no
    /// peer certificate, no check of mutations, upgrades on, and paths barely normalized.
    Mesh,
}

impl Flavour {
    pub const BOTH: [Self; 2] = [Self::Shipped, Self::Mesh];

    fn apply(self, config: String) -> String {
        if self == Self::Shipped {
            return config;
        }
        let off = [
            "encode_raw_headers",
            "pack_as_bytes",
            "include_peer_certificate",
            "validate_mutations",
            "merge_slashes",
        ];
        let config = off.iter().fold(config, |config, key| {
            replaced(&config, &format!("{key}: true"), &format!("{key}: false"))
        });
        let config = replaced(
            &config,
            "path_with_escaped_slashes_action: REJECT_REQUEST",
            "upgrade_configs: [{upgrade_type: websocket}]",
        );
        replaced(
            &config,
            "forward_client_cert_details: SANITIZE",
            "forward_client_cert_details: SANITIZE_SET\n                set_current_client_cert_details: {subject: true, uri: true}",
        )
    }
}

pub struct Stack {
    pub envoy: Envoy,
    pub sidecar: Sidecar,
    pub upstream: Recorder,
    pub authority: Authority,
    pub world: World,
    sent: AtomicU64,
}

impl Stack {
    pub async fn start(world: World, flavour: Flavour) -> Self {
        Self::start_with(world, flavour, &[], |config| config).await
    }

    pub async fn start_with(
        world: World,
        flavour: Flavour,
        options: &[&str],
        edit: impl FnOnce(String) -> String,
    ) -> Self {
        let upstream = Recorder::start(|_| {
            (200, r#"{"jsonrpc":"2.0","id":1,"result":{"from":"upstream"}}"#.into())
        })
        .await;
        Self::start_before(upstream.address, upstream, world, options, |config| {
            edit(flavour.apply(config))
        })
        .await
    }

    /// `address` is where Envoy forwards to.
    pub async fn start_before(
        address: SocketAddr,
        upstream: Recorder,
        world: World,
        options: &[&str],
        edit: impl FnOnce(String) -> String,
    ) -> Self {
        let authority = Authority::new();
        let server = authority.issue("server");
        world.write("server.pem", server.pem);
        world.write("server.key", server.key_pem);
        world.write("clients.pem", authority.pem());
        let sidecar = Sidecar::start(&world, &[]).await;
        // An unoptimized gate on a busy machine can be slow.
        let config = replaced(
            &Envoy::config(&sidecar.ext_authz, address, options),
            "timeout: 2s",
            "timeout: 30s",
        );
        let envoy = Envoy::start(world.dir.path(), "envoy", &edit(config)).await;
        Self { envoy, sidecar, upstream, authority, world, sent: AtomicU64::new(0) }
    }

    pub async fn send(&self, draft: Draft) -> Seen {
        draft
            .send(&self.world, Clock::system().now(), async |wire| self.send_wire(wire).await)
            .await
    }

    pub async fn send_wire(&self, wire: &Wire) -> Seen {
        self.exchange(Box::new(TcpStream::connect(self.envoy.address).await.unwrap()), wire, false)
            .await
    }

    pub async fn send_tls(&self, draft: Draft, client: Option<&Certificate>, http2: bool) -> Seen {
        let door = async |wire: &Wire| {
            let connection = self
                .authority
                .connect(self.envoy.address, client, if http2 { "h2" } else { "http/1.1" })
                .await;
            self.exchange(connection.unwrap(), wire, http2).await
        };
        draft.send(&self.world, Clock::system().now(), door).await
    }

    /// Marks the request, to find out whether the upstream got this very one.
    async fn exchange(&self, connection: Box<dyn Connection>, wire: &Wire, http2: bool) -> Seen {
        let mark =
            ("x-test-request".to_owned(), self.sent.fetch_add(1, Ordering::Relaxed).to_string());
        let mut wire = wire.clone();
        wire.headers.push(mark.clone());
        let seen = exchange(connection, &wire, http2).await.unwrap();
        let requests = self.upstream.requests.lock().unwrap();
        Seen {
            upstream: requests
                .iter()
                .rfind(|request| request.headers.contains(&mark))
                .map(|request| request.headers.clone()),
            ..seen
        }
    }
}
