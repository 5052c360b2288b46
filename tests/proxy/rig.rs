use std::net::SocketAddr;

use serde_json::{Value, json};
use tokio::net::TcpStream;
use toolgate::base::clock::Clock;

use crate::raw::{Puppet, RESULT, Raw};
use crate::support::process::Sidecar;
use crate::support::servers::{Recorder, exchange};
use crate::support::{Draft, Seen, URL, Wire, World, eventually};

/// Whether it is HTTP/2.
pub const VERSIONS: [bool; 2] = [false, true];
pub const FILES: &str = "https://api.test/files";

pub struct Rig {
    pub sidecar: Sidecar,
    pub address: SocketAddr,
    pub world: World,
}

impl Rig {
    pub async fn start(mut world: World) -> Self {
        world.set("/listen", json!({"proxy": "127.0.0.1:0"}));
        let sidecar = Sidecar::start(&world, &[]).await;
        Self { address: sidecar.proxy.unwrap(), sidecar, world }
    }

    /// Before an upstream that keeps each request.
    pub async fn recorded(mut world: World) -> (Self, Recorder) {
        let upstream = recorder().await;
        world.set("/servers/0", json!({"upstream": format!("http://{}", upstream.address)}));
        (Self::start(world).await, upstream)
    }

    /// Before an upstream that the test plays.
    pub async fn played(mut world: World) -> (Self, Puppet) {
        let upstream = Puppet::start().await;
        world.set("/servers/0", json!({"upstream": format!("http://{}", upstream.address())}));
        (Self::start(world).await, upstream)
    }

    pub async fn send(&self, draft: Draft, upstream: &Recorder, http2: bool) -> Seen {
        let door = async |wire: &Wire| {
            let before = upstream.count();
            let seen = self.exchange(wire, http2).await;
            let got = upstream.requests.lock().unwrap().get(before).cloned();
            Seen { upstream: got.map(|request| request.headers), ..seen }
        };
        draft.send(&self.world, Clock::system().now(), door).await
    }

    pub async fn exchange(&self, wire: &Wire, http2: bool) -> Seen {
        let connection = TcpStream::connect(self.address).await.unwrap();
        exchange(Box::new(connection), wire, http2).await.unwrap()
    }

    pub fn sign(&self, draft: Draft) -> Wire {
        draft.wire(&self.world, Clock::system().now(), None)
    }

    /// Sends the call on a new connection, and leaves the answer to the test.
    pub async fn open(&self, draft: Draft) -> Raw {
        let mut client = Raw::connect(self.address).await;
        client.request(&self.sign(draft)).await;
        client
    }

    /// The outcome of the last call that was allowed.
    pub async fn outcome(&self) -> Value {
        let mut found = None;
        eventually("the outcome is recorded", async || {
            let log = self.world.read("audit.jsonl");
            let lines: Vec<Value> = log.lines().flat_map(serde_json::from_str).collect();
            let call = lines.iter().rfind(|line| line["decision"] == "allow").unwrap();
            found = lines.iter().find(|line| line["id"] == call["id"] && *line != call).cloned();
            found.is_some()
        })
        .await;
        found.unwrap()
    }
}

pub async fn recorder() -> Recorder {
    Recorder::start(|_| (200, RESULT.into())).await
}

/// A call that needs no nonce.
pub fn bob() -> Draft {
    Draft::person("stoa.consumer")
}

pub fn bobs_stream() -> Draft {
    bob().request("GET", URL).header("accept", "text/event-stream")
}

/// The only server is a REST API that takes uploads.
pub fn files() -> World {
    let mut world = World::with("policy: null\nagents: null");
    let paths =
        json!({"/{name}": {"get": {"operationId": "read"}, "put": {"operationId": "write"}}});
    world.write("files.json", json!({"openapi": "3.1.0", "paths": paths}).to_string());
    world.set(
        "/catalog",
        json!({"apis": [{"tenant": "acme", "name": "files", "openapi": "files.json"}]}),
    );
    world.set("/subscriptions/0", json!({"api": "acme:files"}));
    let public = ["GET /healthz", "GET /files/status"];
    world.set("/servers/0", json!({"url": FILES, "api": "acme:files", "protocol": "rest", "body": "ignore", "public": public}));
    world
}

pub fn file(method: &str, below: &str) -> Draft {
    bob().to(FILES).request(method, &format!("{FILES}{below}"))
}
