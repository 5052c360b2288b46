//! The real programs that `tests/peers/install` provides.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::eventually;
use super::process::Process;
use super::servers::get;

/// A program under `.peers/`.
pub fn program(path: &str) -> PathBuf {
    let program = Path::new(env!("CARGO_MANIFEST_DIR")).join(".peers").join(path);
    assert!(program.exists(), "{} is missing; run tests/peers/install", program.display());
    program
}

pub fn opa() -> Command {
    Command::new(program("conda/bin/opa"))
}

/// A port that was free a moment ago, on a loopback address that no other process picks ports on.
pub fn free_address() -> SocketAddr {
    let [_, _, high, low] = std::process::id().to_be_bytes();
    let own =
        std::net::TcpListener::bind(SocketAddr::from(([127, 77, high, low.clamp(1, 254)], 0)));
    own.or_else(|_| std::net::TcpListener::bind("127.0.0.1:0")).unwrap().local_addr().unwrap()
}

/// `opa run --server`.
pub struct Opa {
    pub process: Process,
    pub address: SocketAddr,
}

impl Opa {
    pub async fn start(mut command: Command, folder: &Path, files: &[&str]) -> Self {
        let address = free_address();
        command.args([
            "run",
            "--server",
            "--skip-version-check",
            "--log-level",
            "error",
            "--addr",
            &address.to_string(),
        ]);
        let process = Process::spawn(command.args(files), folder, "opa");
        eventually("OPA answers", async || get(address, "/health").await.is_ok()).await;
        Self { process, address }
    }
}

/// Envoy on the shipped config.
pub struct Envoy {
    pub process: Process,
    pub address: SocketAddr,
}

impl Envoy {
    /// The shipped config with this test's addresses, and with the `#option ` lines of each option on.
    pub fn config(gate: &str, upstream: SocketAddr, options: &[&str]) -> String {
        let shipped = include_str!("../../envoy/envoy.yaml");
        let socket = |address: SocketAddr| {
            format!("socket_address: {{address: {}, port_value: {}}}", address.ip(), address.port())
        };
        let gate = gate.strip_prefix("unix:").map_or_else(
            || socket(gate.parse().unwrap()),
            |path| format!("pipe: {{path: {path}}}"),
        );
        let any = socket("127.0.0.1:0".parse().unwrap());
        let shipped_at = |port: u16| socket(([127, 0, 0, 1], port).into());
        let addresses = [(9901, any.clone()), (8080, any), (9191, gate), (3000, socket(upstream))];
        let config = addresses.iter().fold(shipped.to_owned(), |config, (port, own)| {
            replaced(&config, &shipped_at(*port), own)
        });
        options.iter().fold(config, |config, option| replaced(&config, &format!("#{option} "), ""))
    }

    /// A config with its list of HTTP filters changed, as JSON.
    pub fn with_filters(config: &str, edit: impl FnOnce(&mut Vec<Value>)) -> String {
        let mut config: Value = serde_saphyr::from_str(config).unwrap();
        let manager =
            &mut config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0];
        edit(manager["typed_config"]["http_filters"].as_array_mut().unwrap());
        config.to_string()
    }

    pub async fn start(folder: &Path, name: &str, config: &str) -> Self {
        let (file, admin_file) =
            (folder.join(format!("{name}.yaml")), folder.join(format!("{name}.admin")));
        std::fs::write(&file, config).unwrap();
        let mut command = Command::new(Self::binary());
        command.arg("-c").arg(file).arg("--admin-address-path").arg(&admin_file);
        command.args([
            "--disable-hot-restart",
            "--concurrency",
            "1",
            "--log-level",
            "warn",
            "--file-flush-interval-msec",
            "50",
        ]);
        let mut process = Process::spawn(&mut command, folder, name);

        let mut port = None;
        eventually("Envoy is ready", async || {
            assert!(process.0.try_wait().unwrap().is_none(), "{}", std::fs::read_to_string(folder.join(format!("{name}.err"))).unwrap());
            let Some(admin) = std::fs::read_to_string(&admin_file).ok().and_then(|text| text.parse().ok()) else { return false };
            if get(admin, "/ready").await.is_ok_and(|ready| ready.status == 200) {
                let listeners: Value = get(admin, "/listeners?format=json").await.unwrap().json();
                port = listeners["listener_statuses"][0]["local_address"]["socket_address"]["port_value"].as_u64();
            }
            port.is_some()
        })
        .await;
        Self { process, address: ([127, 0, 0, 1], port.unwrap() as u16).into() }
    }

    /// The binary itself: the wheel's launcher is a Python script.
    fn binary() -> PathBuf {
        std::env::var_os("ENVOY").map(PathBuf::from).unwrap_or_else(|| {
            let python = std::fs::read_dir(program("venv/lib")).unwrap().next().unwrap().unwrap();
            python.path().join("site-packages/envoy/_bin/envoy")
        })
    }
}

/// Fails if the shipped config no longer has the text, so that no test runs another config than it means to.
#[track_caller]
pub fn replaced(text: &str, from: &str, to: &str) -> String {
    assert!(text.contains(from), "`{from}` is not in the config");
    text.replace(from, to)
}
