//! One upstream behind both doors, at addresses that outlast any one toolgate.

use std::net::SocketAddr;
use std::process::Command;

use serde_json::json;

use crate::support::peers::{Envoy, replaced};
use crate::support::process::{BINARY, Process, Sidecar};
use crate::support::servers::{Recorder, get};
use crate::support::{World, eventually};
use crate::valkey::own_address;

pub const DOORS: [&str; 2] = ["Envoy", "proxy"];
/// The upstream lists it, and no caller may see it.
pub const HIDDEN_TOOL: &str = "beta:hr:salaries";

pub struct Site {
    envoy: Envoy,
    pub upstream: Recorder,
    pub world: World,
    ext_authz: SocketAddr,
    admin: SocketAddr,
    proxy: SocketAddr,
}

impl Site {
    /// toolgate is not yet running.
    pub async fn new(mut world: World) -> Self {
        let tools = json!({"tools": [{"name": "acme:crm:search"}, {"name": HIDDEN_TOOL}]});
        let upstream = Recorder::start(move |wire| {
            let lists = String::from_utf8_lossy(&wire.body).contains("tools/list");
            let result = if lists { tools.clone() } else { json!({"content": []}) };
            (200, json!({"jsonrpc": "2.0", "id": 7, "result": result}).to_string())
        })
        .await;
        let [ext_authz, admin, proxy] = [(); 3].map(|()| own_address());
        world.set("/listen", json!({"ext_authz": ext_authz, "admin": admin, "proxy": proxy}));
        world.set("/servers/0", json!({"upstream": format!("http://{}", upstream.address)}));
        world.set("/audit", json!({"stranger_rate": null}));
        // An unoptimized gate on a busy machine can be slow.
        let config = Envoy::config(&ext_authz.to_string(), upstream.address, &[]);
        let config = replaced(&config, "timeout: 2s", "timeout: 30s");
        let envoy = Envoy::start(world.dir.path(), "envoy", &config).await;
        Self { envoy, upstream, world, ext_authz, admin, proxy }
    }

    /// In the order of [`DOORS`].
    pub fn doors(&self) -> [SocketAddr; 2] {
        [self.envoy.address, self.proxy]
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(BINARY);
        command.arg("serve").current_dir(self.world.dir.path());
        command
    }

    pub async fn start(&self) -> Sidecar {
        self.start_with(&mut self.command()).await
    }

    pub async fn start_with(&self, command: &mut Command) -> Sidecar {
        self.adopt(Process::spawn(command, self.world.dir.path(), "toolgate")).await
    }

    /// Waits until the process is ready.
    pub async fn adopt(&self, mut process: Process) -> Sidecar {
        eventually("toolgate is ready", async || {
            let exit = process.0.try_wait().unwrap();
            assert!(exit.is_none(), "{exit:?}: {}", self.world.read("toolgate.err"));
            get(self.admin, "/readyz").await.is_ok_and(|seen| seen.status == 200)
        })
        .await;
        let (ext_authz, proxy) = (self.ext_authz.to_string(), Some(self.proxy));
        Sidecar { process, ext_authz, admin: self.admin, proxy, portal: None }
    }

    /// Changes a file in one step, as a reader may come at any moment.
    pub fn replace(&self, name: &str, contents: impl AsRef<[u8]>) {
        self.world.write("next", contents);
        std::fs::rename(self.world.path("next"), self.world.path(name)).unwrap();
    }
}

/// Waits until the gate says that it is alive, but cannot serve.
pub async fn until_unready(gate: &Sidecar) {
    eventually("toolgate is not ready", async || gate.get("/readyz").await.0 == 503).await;
    assert_eq!(gate.get("/healthz").await.0, 200);
}

pub async fn drain(mut gate: Sidecar) {
    gate.process.signal("TERM");
    let exit = gate.process.exit().await;
    assert!(exit.success(), "{exit}");
}
