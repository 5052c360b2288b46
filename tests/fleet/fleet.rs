//! Two real replicas, each behind a real Envoy of its own, on one Valkey and one upstream.

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::json;
use tokio::net::TcpStream;
use toolgate::base::clock::Clock;
use toolgate::dev::signer::merged;

use crate::support::peers::{Envoy, replaced};
use crate::support::process::{BINARY, Process, Sidecar};
use crate::support::servers::{Recorder, exchange};
use crate::support::{Draft, Seen, Wire, World, eventually};
use crate::valkey::Valkey;

pub struct Fleet {
    pub replicas: Vec<Replica>,
    pub upstream: Recorder,
    pub world: World,
    sent: AtomicU64,
}

/// Replica N has its log, its `audit.jsonl` and its `state` in the world's folder `replica-N`.
pub struct Replica {
    pub envoy: Envoy,
    pub sidecar: Sidecar,
}

impl Fleet {
    /// Ends once both are ready. A new store refuses attestations issued in its first 8 seconds.
    pub async fn start(mut world: World, valkey: &Valkey) -> Self {
        let answer = r#"{"jsonrpc":"2.0","id":7,"result":{"from":"upstream"}}"#;
        let upstream = Recorder::start(|_| (200, answer.into())).await;
        // A busy test machine must not turn into a timeout.
        world.set("", json!({"store": {"url": valkey.url(), "timeout": "10s"}}));
        let mut fleet = Self { replicas: Vec::new(), upstream, world, sent: AtomicU64::new(0) };
        fleet.replicas = Vec::from(<[_; 2]>::from(tokio::join!(fleet.launch(0), fleet.launch(1))));
        fleet.ready().await;
        fleet
    }

    /// Kills a replica and its Envoy, and starts them on new ports with the world's config.
    pub async fn restart(&mut self, index: usize) {
        drop(self.replicas.remove(index));
        let replica = self.launch(index).await;
        self.replicas.insert(index, replica);
    }

    pub async fn ready(&self) {
        self.until_readiness_is(200).await;
    }

    pub async fn until_readiness_is(&self, status: u16) {
        for Replica { sidecar, .. } in &self.replicas {
            eventually("readiness changes", async || sidecar.get("/readyz").await.0 == status)
                .await;
        }
    }

    /// Follows a nonce challenge, as a client does.
    pub async fn send(&self, index: usize, draft: Draft) -> Seen {
        let door = async |wire: &Wire| self.send_wire(index, wire).await;
        draft.send(&self.world, Clock::system().now(), door).await
    }

    /// Signs a call with a nonce from that replica, to send it as it is, or more than once.
    pub async fn sign(&self, index: usize, draft: &Draft) -> Wire {
        let challenge = self.send(index, Draft::agent().proof_age(1000).ignoring_nonces()).await;
        draft.wire(&self.world, Clock::system().now(), challenge.header("dpop-nonce"))
    }

    pub async fn send_wire(&self, index: usize, wire: &Wire) -> Seen {
        let number = self.sent.fetch_add(1, Ordering::Relaxed);
        let (mut wire, mark) = (wire.clone(), ("x-test-request".to_owned(), number.to_string()));
        wire.headers.push(mark.clone());
        let connection = TcpStream::connect(self.replicas[index].envoy.address).await.unwrap();
        let seen = exchange(Box::new(connection), &wire, false).await.unwrap();
        let requests = self.upstream.requests.lock().unwrap();
        let forwarded = requests.iter().rfind(|request| request.headers.contains(&mark));
        Seen { upstream: forwarded.map(|request| request.headers.clone()), ..seen }
    }

    async fn launch(&self, index: usize) -> Replica {
        let name = format!("replica-{index}");
        let mut config = serde_json::from_str(&self.world.read("toolgate.yaml")).unwrap();
        config = merged(config, json!({"state_dir": format!("{name}/state")}));
        config["audit"]["file"] = json!(format!("{name}/audit.jsonl"));
        let (file, folder) = (format!("{name}.yaml"), self.world.path(&name));
        self.world.write(&file, config.to_string());
        std::fs::create_dir_all(&folder).unwrap();

        let mut command = Command::new(BINARY);
        command.args(["serve", "--config"]).arg(self.world.path(&file));
        let process = Process::spawn(&mut command, &folder, "toolgate");
        let sidecar = Sidecar::adopt(process, &folder).await;
        let config = Envoy::config(&sidecar.ext_authz, self.upstream.address, &[]);
        let config = replaced(&config, "timeout: 2s", "timeout: 30s");
        drop(std::fs::remove_file(folder.join("envoy.admin")));
        Replica { envoy: Envoy::start(&folder, "envoy", &config).await, sidecar }
    }
}
