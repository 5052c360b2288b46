//! During `SENTINEL FAILOVER` two primaries accept writes. No proof may pass on both.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use toolgate::base::clock::Clock;

use crate::deployment::{Deployment, Frontend, enable_portal};
use crate::support::peers::program;
use crate::support::process::Process;
use crate::support::{Draft, World, eventually};
use crate::valkey::{Valkey, own_address};

const MAX_ROUND_COUNT: usize = 600;

/// A primary, its standby and a Sentinel.
struct ReplicatedValkey {
    primary: Valkey,
    standby: Valkey,
    sentinel: Valkey,
}

impl ReplicatedValkey {
    async fn start() -> Self {
        let primary = Valkey::start("").await;
        let (ip, port) = (primary.address.ip(), primary.address.port());
        let standby =
            Valkey::start(&format!("--replicaof {ip} {port} --replica-announce-ip {ip}")).await;
        let is_replicating = async || standby.info("master_link_status") == "up";
        eventually("the standby replicates", is_replicating).await;

        let mut sentinel = Valkey::at(own_address(), "");
        let config = format!(
            "bind {ip}\nport {}\nprotected-mode no\nsentinel monitor store {ip} {port} 1\n",
            sentinel.address.port()
        );
        let config_path = sentinel.dir.path().join("sentinel.conf");
        std::fs::write(&config_path, config).unwrap();
        let mut command = Command::new(program("conda/bin/valkey-sentinel"));
        command.arg(config_path);
        sentinel.process = Some(Process::spawn(&mut command, sentinel.dir.path(), "sentinel"));
        Self { primary, standby, sentinel }
    }

    async fn fail_over(&self) {
        let is_accepted = async || self.sentinel.try_ask::<()>("SENTINEL FAILOVER store").is_ok();
        eventually("Sentinel starts the failover", is_accepted).await;
        eventually("the standby is promoted", async || has_role(&self.standby, "master")).await;
    }

    /// Returns an address that forwards each new connection to the most recently promoted server.
    async fn start_load_balancer(&self) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (primary, standby) = (self.primary.address, Valkey::at(self.standby.address, ""));
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let target = if has_role(&standby, "master") { standby.address } else { primary };
                let mut server = TcpStream::connect(target).await.unwrap();
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                });
            }
        });
        address
    }
}

/// False on a connection error too, since Sentinel disconnects the clients of a server.
fn has_role(valkey: &Valkey, role: &str) -> bool {
    let info = valkey.try_ask::<String>("INFO replication");
    info.is_ok_and(|info| info.contains(&format!("role:{role}")))
}

/// Starts two replicas that trust the first one's issuer, and waits until they need no nonce.
async fn start_replicas(store: SocketAddr) -> [Deployment; 2] {
    let mut worlds = [World::new(), enable_portal(World::new())];
    worlds[1].write("jwks.json", worlds[0].read("jwks.json"));
    for world in &mut worlds {
        world.set("", json!({"store": {"url": format!("redis://{store}"), "timeout": "10s"}}));
    }
    let [first, second] = worlds.map(|world| Deployment::start(world, Frontend::Proxy));
    let replicas = [first.await, second.await];
    eventually("a proof passes", async || count_forwards(&replicas).await == 1).await;
    replicas
}

/// Sends one new proof to both replicas. Its `iat` is ahead, which gets it past a loss soonest.
async fn count_forwards(replicas: &[Deployment; 2]) -> usize {
    let wire = Draft::agent().proof_age(-4).wire(&replicas[0].world, Clock::system().now(), None);
    let mut forward_count = 0;
    for replica in replicas {
        forward_count += usize::from(replica.send_wire(&wire).await.upstream.is_some());
    }
    assert!(forward_count <= 1, "a proof was replayed");
    forward_count
}

async fn replay_until_demotion(valkey: &ReplicatedValkey, replicas: &[Deployment; 2]) {
    for _ in 0..MAX_ROUND_COUNT {
        count_forwards(replicas).await;
        if has_role(&valkey.primary, "slave") {
            return;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    panic!("Sentinel did not demote the former primary");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Valkey: run tests/run"]
async fn no_replay_passes_while_one_replica_restarts_and_proofs_recover() {
    let valkey = ReplicatedValkey::start().await;
    let mut replicas = start_replicas(valkey.start_load_balancer().await).await;
    valkey.fail_over().await;
    replicas[1].restart("TERM").await;
    replay_until_demotion(&valkey, &replicas).await;
    eventually("a proof needs no nonce", async || count_forwards(&replicas).await == 1).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Valkey: run tests/run"]
async fn no_replay_passes_while_one_replica_can_reach_only_the_former_primary() {
    let valkey = ReplicatedValkey::start().await;
    let mut replicas = start_replicas(valkey.primary.address).await;
    valkey.fail_over().await;
    replicas[1].world.set("/store", json!({"url": valkey.standby.url()}));
    replicas[1].restart("KILL").await;
    replay_until_demotion(&valkey, &replicas).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Valkey: run tests/run"]
async fn a_revocation_on_the_new_primary_reaches_a_replica_of_one_that_is_never_demoted() {
    let valkey = ReplicatedValkey::start().await;
    let mut replicas = start_replicas(valkey.start_load_balancer().await).await;
    drop(valkey.sentinel);
    valkey.standby.order("REPLICAOF NO ONE");
    replicas[1]
        .world
        .write("jwks.json", json!({"keys": [replicas[1].world.issuer.published()]}).to_string());
    replicas[1].restart("TERM").await;
    let revoke = async || replicas[1].post_as_admin("revocations", json!({"subject": "bob"})).await;
    eventually("the revocation is stored", async || revoke().await.status == 201).await;
    let call = async || replicas[0].send(Draft::person("stoa.consumer")).await;
    eventually("the caller is denied", async || call().await.reason() == "caller_revoked").await;
}
