//! The real binary behind one frontend, in front of an upstream that the test scripts.

#![allow(dead_code, reason = "each topic uses a part of this")]

use std::net::SocketAddr;

use serde_json::{Value, json};
use tokio::net::TcpStream;
use toolgate::base::clock::Clock;

use crate::reading::Reading;
use crate::support::peers::{Envoy, free_address, replaced};
use crate::support::process::Sidecar;
use crate::support::servers::exchange;
use crate::support::{Draft, Seen, Wire, World, eventually};
use crate::upstream::Upstream;

const PORTAL: &str = "https://gate.test";
const DEFAULT_RESPONSE: &str = r#"{"jsonrpc":"2.0","id":7,"result":{"content":[]}}"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frontend {
    Envoy,
    Proxy,
}

impl Frontend {
    pub const ALL: [Self; 2] = [Self::Envoy, Self::Proxy];
}

pub struct Deployment {
    envoy: Option<Envoy>,
    pub sidecar: Sidecar,
    /// Sends an empty tool result unless the test prepares another response.
    pub upstream: Upstream,
    pub world: World,
}

impl Deployment {
    pub async fn start(world: World, frontend: Frontend) -> Self {
        Self::start_with(world, frontend, |config| config).await
    }

    /// `edit_envoy_config` receives the shipped Envoy file, with this test's addresses.
    pub async fn start_with(
        mut world: World,
        frontend: Frontend,
        edit_envoy_config: impl FnOnce(String) -> String,
    ) -> Self {
        let upstream = Upstream::start_with_default(Some(DEFAULT_RESPONSE)).await;
        match frontend {
            // A fixed port, so that Envoy reconnects after a restart.
            Frontend::Envoy => world.set("/listen", json!({"ext_authz": free_address()})),
            Frontend::Proxy => world
                .set("/listen", json!({"proxy": "127.0.0.1:0"}))
                .set("/servers/0", json!({"upstream": format!("http://{}", upstream.address)})),
        };
        let sidecar = Sidecar::start(&world, &[]).await;
        let mut envoy = None;
        if frontend == Frontend::Envoy {
            let config = Envoy::config(&sidecar.ext_authz, upstream.address, &[]);
            // An unoptimized binary on a busy machine can be slow.
            let config = edit_envoy_config(replaced(&config, "timeout: 2s", "timeout: 30s"));
            envoy = Some(Envoy::start(world.dir.path(), "envoy", &config).await);
        }
        Self { envoy, sidecar, upstream, world }
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.envoy.as_ref().map(|envoy| envoy.address).or(self.sidecar.proxy).unwrap()
    }

    /// Sends `signal`, such as `TERM` or `KILL`, and starts a new process in the same directory.
    pub async fn restart(&mut self, signal: &str) {
        self.sidecar.process.signal(signal);
        self.sidecar.process.exit().await;
        self.sidecar = Sidecar::start(&self.world, &[]).await;
    }

    /// Starts another Envoy on `config`, while toolgate keeps running.
    pub async fn replace_envoy(self, config: &str) -> Self {
        Self {
            envoy: Some(Envoy::start(self.world.dir.path(), "second-envoy", config).await),
            ..self
        }
    }

    /// Sets fields of the config as [`World::set`] does, and waits until the reload is active.
    pub async fn reconfigure(&mut self, pointer: &str, changes: Value) {
        let series = r#"toolgate_config_reloads_total{result="ok"}"#;
        let reload_count = self.sidecar.metric(series).await;
        self.world.set(pointer, changes);
        eventually("the reload is active", async || {
            self.sidecar.metric(series).await > reload_count
        })
        .await;
    }

    /// Sends one request, and retries a nonce challenge. Not for concurrent use.
    pub async fn send(&self, draft: Draft) -> Seen {
        let send_wire = async |wire: &Wire| self.send_wire(wire).await;
        draft.send(&self.world, Clock::system().now(), send_wire).await
    }

    /// `upstream` of the result is set, and empty, if the request was forwarded.
    pub async fn send_wire(&self, wire: &Wire) -> Seen {
        let request_count = self.upstream.request_count();
        let connection = TcpStream::connect(self.address()).await.unwrap();
        let response = exchange(Box::new(connection), wire, false).await.unwrap();
        Seen {
            upstream: (self.upstream.request_count() > request_count).then(Vec::new),
            ..response
        }
    }

    /// Sends one request, and returns at the response headers.
    pub async fn open(&self, draft: Draft) -> Reading {
        let wire = draft.wire(&self.world, Clock::system().now(), None);
        Reading::open(self.address(), &wire, false).await
    }

    /// Posts to the portal's API as an admin. The config needs [`enable_portal`].
    pub async fn post_as_admin(&self, path: &str, body: Value) -> Seen {
        let claims = json!({"sub": "root", "client_id": "portal", "aud": PORTAL});
        let admin = Draft::person("stoa.admin").claims(claims);
        let draft = admin.request("POST", &format!("{PORTAL}/api/{path}")).body(body.to_string());
        let wire = draft.wire(&self.world, Clock::system().now(), None);
        let connection = TcpStream::connect(self.sidecar.portal.unwrap()).await.unwrap();
        exchange(Box::new(connection), &wire, false).await.unwrap()
    }

    /// The standard error of the current process.
    pub fn read_log(&self) -> String {
        self.world.read("toolgate.err")
    }
}

pub fn enable_portal(mut world: World) -> World {
    world.set("", json!({"portal": {"url": PORTAL}}));
    world.set("/listen", json!({"portal": "127.0.0.1:0"}));
    world
}
