//! Starts each server on one core, and reads what it costs from /proc.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::time::Instant;
use toolgate::config::Address;
use toolgate::denial::Reason;
use toolgate::dev::load::{Link, Target};

use crate::calls::{Ask, Calls};
use crate::setup::Setup;
use crate::support::eventually;
use crate::support::peers::{self, Opa};
use crate::support::process::{BINARY, Process, Sidecar, run};
use crate::work::Work;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Toolgate,
    /// Its requests are plain HTTP, which Envoy takes too.
    Proxy,
    Floor,
    SignatureFloor,
    Opa,
    OpaWithTokenCache,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Toolgate | Self::Proxy => "toolgate",
            Self::Floor => "floor",
            Self::SignatureFloor => "signature floor",
            Self::Opa => "OPA",
            Self::OpaWithTokenCache => "OPA, JWT cache on",
        }
    }

    pub fn floor_for(calls: Calls) -> Self {
        if calls.has_proof() { Self::SignatureFloor } else { Self::Floor }
    }

    pub fn is_opa(self) -> bool {
        matches!(self, Self::Opa | Self::OpaWithTokenCache)
    }
}

pub struct Server<'w> {
    pub kind: Kind,
    pub address: Address,
    pub proxy: Option<SocketAddr>,
    pub portal: Option<SocketAddr>,
    pub process: Process,
    pub work: &'w Work,
    pub setup: Setup,
    started: Instant,
}

impl<'w> Server<'w> {
    pub async fn toolgate(work: &'w Work, setup: Setup) -> Self {
        Self::start(Kind::Toolgate, work, setup).await
    }

    pub async fn start_all(kinds: &[Kind], work: &'w Work) -> Vec<Self> {
        let mut servers = Vec::new();
        for &kind in kinds {
            servers.push(Self::start(kind, work, work.setup()).await);
        }
        servers
    }

    pub async fn start(kind: Kind, work: &'w Work, setup: Setup) -> Self {
        let setup = setup.save();
        let (folder, mut proxy, mut portal) = (setup.path(), None, None);
        let (process, address) = match kind {
            Kind::Toolgate | Kind::Proxy => {
                let sidecar = start_toolgate(folder, setup.workers).await;
                (proxy, portal) = (sidecar.proxy, sidecar.portal);
                let address = match sidecar.ext_authz.strip_prefix("unix:") {
                    Some(path) => Address::Unix(folder.join(path)),
                    None => Address::Tcp(sidecar.ext_authz.parse().unwrap()),
                };
                (sidecar.process, address)
            }
            Kind::Floor | Kind::SignatureFloor => {
                let (address, verifies) = (peers::free_address(), kind == Kind::SignatureFloor);
                let mut command = pinned(std::env::current_exe().unwrap(), 1);
                command.args(["floor", &address.to_string(), &verifies.to_string()]);
                let process = Process::spawn(&mut command, folder, "floor");
                let listens = async || std::net::TcpStream::connect(address).is_ok();
                eventually("the floor listens", listens).await;
                (process, Address::Tcp(address))
            }
            Kind::Opa | Kind::OpaWithTokenCache => {
                let cache = [
                    "--set",
                    "caching.inter_query_builtin_value_cache.named.io_jwt.max_num_entries=10000",
                ];
                let files =
                    [&["opa.rego", "opa.json"][..], if kind == Kind::Opa { &[] } else { &cache }]
                        .concat();
                let opa = Opa::start(pinned(peers::opa().get_program(), 1), folder, &files).await;
                (opa.process, Address::Tcp(opa.address))
            }
        };
        Self { kind, address, proxy, portal, process, work, setup, started: Instant::now() }
    }

    /// For its first seconds a store challenges every proof for a nonce, and these calls have none.
    pub async fn take_proofs(&self, calls: Calls) {
        if calls.has_proof() && self.kind == Kind::Toolgate {
            let seconds = if self.setup.config.get("store").is_some() { 11 } else { 7 };
            tokio::time::sleep_until(self.started + Duration::from_secs(seconds)).await;
        }
    }

    pub fn target(&self, calls: Calls) -> Target {
        let is_refused = calls.ask == Ask::Refused;
        match self.address {
            Address::Tcp(address) if self.kind.is_opa() => Target::Http {
                address,
                path: "/v1/data/envoy/authz/allow".into(),
                expect: if is_refused { r#""result":false"# } else { r#""result":true"# },
            },
            _ => Target::ExtAuthz {
                address: self.address.clone(),
                connections: self.setup.workers,
                refusal: is_refused.then_some(Reason::NotWhitelisted.code()),
            },
        }
    }

    pub async fn link(&self) -> Link {
        Link::connect(&self.target(Calls::TOKEN)).await.unwrap()
    }

    pub fn cpu_micros(&self) -> f64 {
        cpu_micros(&self.process)
    }

    pub fn megabytes(&self, field: &str) -> f64 {
        megabytes(&self.process, field)
    }
}

/// It takes a worker for each core that it is given.
pub async fn start_toolgate(folder: &Path, cores: usize) -> Sidecar {
    let process = Process::spawn(pinned(BINARY, cores).arg("serve"), folder, "toolgate");
    let sidecar = Sidecar::adopt(process, folder).await;
    eventually("toolgate is ready", async || sidecar.get("/readyz").await.0 == 200).await;
    sidecar
}

/// User and system time of all threads.
pub fn cpu_micros(process: &Process) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.0.id())).unwrap();
    let stats = threads
        .filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>() / 1e3
}

pub fn megabytes(process: &Process, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.0.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}

/// Installs the peers if there are none, and keeps this process, which makes the load, off the servers' core.
pub fn prepare() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    if !root.join(".peers").exists() {
        run(&mut Command::new(root.join("tests/peers/install"))).succeeded();
    }
    // Both ends of each idle stream are in this process.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let own = std::process::id().to_string();
    run(Command::new("taskset").args(["--cpu-list", "--pid", &CORES[1].to_string(), &own]))
        .succeeded();
}

/// Moves a running process to the servers' core.
pub fn pin(process: &Process) {
    let (core, id) = (CORES[0].to_string(), process.0.id().to_string());
    run(Command::new("taskset").args(["--all-tasks", "--cpu-list", "--pid", &core, &id]))
        .succeeded();
}

/// On the servers' core, and with two `cores` on the load's as well.
fn pinned(program: impl AsRef<OsStr>, cores: usize) -> Command {
    let list: Vec<_> = CORES[..cores].iter().map(u32::to_string).collect();
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", &list.join(",")]).arg(program);
    command
}

/// The first and the last core that this process may use.
static CORES: LazyLock<[u32; 2]> = LazyLock::new(|| {
    let status = std::fs::read_to_string("/proc/self/status").expect("the load bench needs Linux");
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let cores: Vec<u32> = list.trim().split([',', '-']).map(|core| core.parse().unwrap()).collect();
    assert!(cores.len() > 1, "the load bench needs two cores");
    [cores[0], cores[cores.len() - 1]]
});
