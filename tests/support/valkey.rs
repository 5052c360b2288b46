//! Real `valkey-server` processes on loopback: one, or a Cluster.

#![allow(dead_code, reason = "each suite uses a part of this")]

use std::net::{SocketAddr, TcpListener};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::support::eventually;
use crate::support::peers::{free_address, program};
use crate::support::process::Process;

pub struct Valkey {
    pub process: Option<Process>,
    pub address: SocketAddr,
    pub dir: TempDir,
    options: Vec<String>,
}

impl Valkey {
    /// Not yet running. `options` are flags of `valkey-server`, split at spaces.
    pub fn new(options: &str) -> Self {
        Self::at(own_address(), options)
    }

    pub fn at(address: SocketAddr, options: &str) -> Self {
        let options = options.split_whitespace().map(String::from).collect();
        Self { process: None, address, dir: TempDir::new().unwrap(), options }
    }

    pub async fn start(options: &str) -> Self {
        let mut valkey = Self::new(options);
        valkey.run().await;
        valkey
    }

    /// Three primaries that share the slots, in the slots' order.
    pub async fn cluster() -> Vec<Self> {
        let nodes = [Self::node(), Self::node(), Self::node()];
        Self::join(nodes.into()).await
    }

    /// A node of a Cluster, not yet running.
    pub fn node() -> Self {
        let bus = own_address();
        Self::new(&format!(
            "--cluster-enabled yes --cluster-port {} --cluster-announce-ip {}",
            bus.port(),
            bus.ip()
        ))
    }

    pub async fn join(mut nodes: Vec<Self>) -> Vec<Self> {
        let count = nodes.len();
        for (index, node) in nodes.iter_mut().enumerate() {
            node.run().await;
            let (first, next) = (16384 * index / count, 16384 * (index + 1) / count);
            node.order(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            node.order(&format!("CLUSTER ADDSLOTSRANGE {first} {}", next - 1));
        }
        for (index, node) in nodes.iter().enumerate() {
            nodes[..index].iter().for_each(|earlier| node.meet(earlier));
        }
        let is_up = |node: &Self| node.ask::<String>("CLUSTER INFO").contains("cluster_state:ok");
        eventually("the Cluster is up", async || nodes.iter().all(is_up)).await;
        nodes
    }

    pub fn meet(&self, other: &Self) {
        // `127.0.0.1:port@bus`
        let nodes: String = other.ask("CLUSTER NODES");
        let own = nodes.lines().find(|line| line.contains("myself")).unwrap();
        let (port, bus) = own.split([' ', ',']).nth(1).unwrap().split_once('@').unwrap();
        let port = port.rsplit(':').next().unwrap();
        self.order(&format!("CLUSTER MEET {} {port} {bus}", other.address.ip()));
    }

    /// Starts the server, with whatever it saved before.
    pub async fn run(&mut self) {
        let mut command = Command::new(program("conda/bin/valkey-server"));
        command.args(["--bind", &self.address.ip().to_string()]);
        command.args(["--port", &self.address.port().to_string()]);
        command.args(["--save", "", "--protected-mode", "no", "--repl-diskless-sync-delay", "0"]);
        let mut process = Process::spawn(command.args(&self.options), self.dir.path(), "valkey");
        eventually("Valkey is ready", async || {
            let log = std::fs::read_to_string(self.dir.path().join("valkey.out")).unwrap();
            assert!(process.0.try_wait().unwrap().is_none(), "Valkey exited: {log}");
            log.contains("Ready to accept connections")
        })
        .await;
        self.process = Some(process);
    }

    /// As `kill -9` does.
    pub fn kill(&mut self) {
        self.process = None;
    }

    pub async fn restart(&mut self) {
        self.kill();
        self.run().await;
    }

    pub fn signal(&self, name: &str) {
        self.process.as_ref().unwrap().signal(name);
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    /// Blocks, so on one thread nothing of the test's happens meanwhile. Words are split at spaces.
    pub fn try_ask<T: FromRedisValue>(&self, words: &str) -> RedisResult<T> {
        let mut command = redis::Cmd::new();
        command.arg(words.split(' ').collect::<Vec<_>>());
        command.query(&mut redis::Client::open(self.url())?.get_connection()?)
    }

    #[track_caller]
    pub fn ask<T: FromRedisValue>(&self, words: &str) -> T {
        self.try_ask(words).unwrap_or_else(|error| panic!("{words}: {error}"))
    }

    #[track_caller]
    pub fn order(&self, words: &str) {
        self.ask::<redis::Value>(words);
    }

    /// A field of `INFO`, or nothing.
    pub fn info(&self, field: &str) -> String {
        let info: String = self.ask("INFO everything");
        let value = info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap_or_default().to_owned()
    }
}

/// Never the same twice, so that no test takes the port of another's server while that is down.
pub fn own_address() -> SocketAddr {
    static NEXT: AtomicU16 = AtomicU16::new(20_000);
    let ip = free_address().ip();
    std::iter::repeat_with(|| SocketAddr::new(ip, NEXT.fetch_add(1, Ordering::Relaxed)))
        .find(|address| TcpListener::bind(address).is_ok())
        .unwrap()
}
