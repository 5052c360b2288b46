//! A real MCP server behind one of the doors, at a URL that clients can really call.

use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use toolgate::base::clock::Clock;
use toolgate::base::http;

use crate::support::node::{node, serve};
use crate::support::peers::{self, Envoy, replaced};
use crate::support::process::{Process, Sidecar, toolgate};
use crate::support::servers::Authority;
use crate::support::{Draft, World, eventually};

#[derive(Clone, Copy, PartialEq)]
pub enum Door {
    Envoy,
    Proxy,
}

pub struct Upstream {
    pub address: SocketAddr,
    _process: Process,
}

impl Upstream {
    /// The Python SDK's server, with the tools `search` and `export`, as the API `acme:crm`.
    pub async fn crm(world: &mut World) -> Self {
        world.set("/servers/0", json!({"api": "acme:crm"}));
        let address = peers::free_address();
        let mut command = python("mcp_server.py");
        command.args([address.ip().to_string(), address.port().to_string()]);
        let _process = Process::spawn(&mut command, world.dir.path(), "upstream");
        eventually("the MCP server listens", async || TcpStream::connect(address).is_ok()).await;
        Self { address, _process }
    }

    /// A TypeScript server as the API `acme:demo`, with the catalog that `import` makes of it.
    /// `alice` and `bob` subscribe to all of it, and the agent `bot` may use `whitelist`.
    pub async fn imported(script: &str, whitelist: &[&str]) -> (Self, World) {
        let mut world = World::with(
            r#"
            catalog: {include: [demo.yaml]}
            subscriptions: [{subject: alice, api: "acme:demo"}, {subject: bob, api: "acme:demo"}]
            "#,
        );
        world.set("/servers/0", json!({"api": "acme:demo"}));
        world.set("/agents/0", json!({"tools": whitelist, "binding": "optional"}));
        let (_process, address) = serve(&mut node(script), world.dir.path(), "upstream").await;
        let upstream = Self { address: address.parse().unwrap(), _process };
        let import = "import --api acme:demo -o demo.yaml";
        toolgate(world.dir.path(), import, &[&upstream.url()]).succeeded();
        (upstream, world)
    }

    pub fn url(&self) -> String {
        format!("http://{}/mcp", self.address)
    }
}

pub fn python(script: &str) -> Command {
    let mut command = Command::new(peers::program("venv/bin/python"));
    command.arg(format!("{}/tests/peers/{script}", env!("CARGO_MANIFEST_DIR")));
    command
}

pub struct Site {
    pub url: String,
    pub http: reqwest::Client,
    _envoy: Option<Envoy>,
    _sidecar: Sidecar,
    pub world: World,
}

impl Site {
    /// With an authority the door has TLS, and the authority's certificate is in `clients.pem`.
    pub async fn start(
        door: Door,
        mut world: World,
        upstream: SocketAddr,
        tls: Option<&Authority>,
    ) -> Self {
        if let Some(authority) = tls {
            let server = authority.issue("server");
            world.write("server.pem", server.pem);
            world.write("server.key", server.key_pem);
            world.write("clients.pem", authority.pem());
        }
        if door == Door::Proxy {
            let files =
                json!({"cert": "server.pem", "key": "server.key", "client_ca": "clients.pem"});
            world
                .set("/listen", json!({"proxy": "127.0.0.1:0"}))
                .set("/servers/0", json!({"upstream": format!("http://{upstream}/mcp")}))
                .set("", json!({"tls": tls.map(|_| files)}));
        }
        let sidecar = Sidecar::start(&world, &[]).await;
        let (address, envoy) = match door {
            Door::Proxy => (sidecar.proxy.unwrap(), None),
            Door::Envoy => {
                let options = tls.map(|_| "tls");
                let config = Envoy::config(&sidecar.ext_authz, upstream, options.as_slice());
                // An unoptimized gate on a busy machine can be slow.
                let config = replaced(&config, "timeout: 2s", "timeout: 30s");
                let envoy = Envoy::start(world.dir.path(), "envoy", &config).await;
                (envoy.address, Some(envoy))
            }
        };

        // The door picked its own port, so the public URL comes with a reload.
        let origin = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
        let url = format!("{origin}/mcp");
        world.set("/servers/0", json!({"url": url}));
        let roots = tls.map(Authority::pem);
        let http = http::client(&url.parse().unwrap(), roots.as_deref(), Duration::from_mins(1));
        let http = http.unwrap().build().unwrap();
        let metadata = format!("{origin}/.well-known/oauth-protected-resource/mcp");
        eventually("the gate knows its URL", async || {
            http.get(&metadata).send().await.unwrap().status() == 200
        })
        .await;
        Self { url, http, _envoy: envoy, _sidecar: sidecar, world }
    }

    /// An unbound token of the world's own issuer, for the agent `bot` or for a consumer.
    pub fn token(&self, who: &str) -> String {
        let draft = match who {
            "bot" => Draft::agent().dpop(false),
            _ => Draft::person("stoa.consumer").claims(json!({"sub": who})),
        };
        draft.claims(json!({"aud": self.url})).token(&self.world, Clock::system().now())
    }

    /// One member of each audit line with this decision.
    pub fn audited(&self, decision: &str, member: &str) -> Vec<Value> {
        let lines = self.world.audit().into_iter();
        lines.filter(|line| line["decision"] == decision).map(|line| line[member].clone()).collect()
    }

    /// The reasons of the refusals, without the challenges that every client starts with.
    pub fn refusals(&self) -> Vec<Value> {
        let mut reasons = self.audited("deny", "reason");
        reasons.retain(|reason| {
            !["server_unknown", "token_missing", "nonce_required"].iter().any(|own| reason == own)
        });
        reasons
    }
}

/// One member of each entry of a list.
pub fn each<'a>(list: &'a Value, member: &str) -> Vec<&'a str> {
    let entries = list.as_array().unwrap_or_else(|| panic!("not a list: {list}"));
    entries.iter().filter_map(|entry| entry[member].as_str()).collect()
}

/// What a tool said, from a line of the TypeScript client.
#[track_caller]
pub fn said(line: &Value) -> &str {
    line["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("no text: {line:#}"))
}

/// The gate's last reason, from a line of the TypeScript client that must be an error.
#[track_caller]
pub fn refusal(line: &Value) -> &str {
    assert!(line["error"].is_object(), "not refused: {line:#}");
    each(&line["http"], "reason").pop().unwrap_or_else(|| panic!("not by the gate: {line:#}"))
}
