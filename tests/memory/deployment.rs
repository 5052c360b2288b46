//! The real binary under a memory limit, in front of an upstream that sends large lists.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::process::Command;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use toolgate::base::clock::Clock;

use crate::cgroup::Cgroup;
use crate::support::peers::{Envoy, replaced};
use crate::support::process::{BINARY, Process, Sidecar};
use crate::support::servers::exchange;
use crate::support::{Draft, Seen, Wire, World};

/// Makes policy read the whole of `rows`, so that it is copied into the policy input.
const POLICY: &str = r#"package toolgate
default allow := true
deny contains "no rows" if input.arguments.rows == []
"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frontend {
    Envoy,
    Proxy,
}

pub struct Deployment {
    envoy: Option<Envoy>,
    pub sidecar: Sidecar,
    pub limit_mib: usize,
    /// Resident memory before any request.
    pub initial_mib: usize,
    world: World,
    _cgroup: Option<Cgroup>,
}

impl Deployment {
    /// The limit is 256 MiB, or `MEMORY_LIMIT_MIB`. It is a cgroup's limit where one can be created,
    /// and otherwise `memory_limit_mib`. The upstream's tool list has about `list_bytes`.
    pub async fn start(frontend: Frontend, list_bytes: usize) -> Self {
        let limit_mib = std::env::var("MEMORY_LIMIT_MIB").map_or(256, |mib| mib.parse().unwrap());
        let upstream = start_upstream(list_bytes).await;
        let mut world = World::with("subscriptions: [{role: stoa.consumer, api: 'acme:crm'}]");
        world.write("policy.rego", POLICY);
        world
            .set("", json!({"portal": {"url": "https://gate.test"}}))
            .set("/listen", json!({"proxy": "127.0.0.1:0", "portal": "127.0.0.1:0"}))
            .set("/servers/0", json!({"upstream": format!("http://{upstream}")}));
        let name = format!("toolgate{}", world.dir.path().file_name().unwrap().display());
        let cgroup = Cgroup::create(&name, limit_mib << 20).inspect_err(|error| {
            println!("cannot create a cgroup ({error}); using `memory_limit_mib`");
            world.set("", json!({"memory_limit_mib": limit_mib}));
        });
        let cgroup = cgroup.ok();
        let mut command =
            cgroup.as_ref().map_or_else(|| Command::new(BINARY), |own| own.create_command(BINARY));
        let process = Process::spawn(command.arg("serve"), world.dir.path(), "toolgate");
        let sidecar = Sidecar::adopt(process, world.dir.path()).await;
        let mut envoy = None;
        if frontend == Frontend::Envoy {
            // An unoptimized binary on a busy machine can be slow.
            let config = Envoy::config(&sidecar.ext_authz, upstream, &[]);
            let config = replaced(&config, "timeout: 2s", "timeout: 60s");
            envoy = Some(Envoy::start(world.dir.path(), "envoy", &config).await);
        }
        let mut deployment =
            Self { envoy, sidecar, limit_mib, initial_mib: 0, world, _cgroup: cgroup };
        deployment.initial_mib = deployment.read_memory_mib("VmRSS");
        deployment
    }

    pub fn address(&self) -> SocketAddr {
        self.envoy.as_ref().map(|envoy| envoy.address).or(self.sidecar.proxy).unwrap()
    }

    pub fn sign_request(&self, draft: &Draft) -> Wire {
        draft.wire(&self.world, Clock::system().now(), None)
    }

    /// Returns `None` if the connection is cut before the response is complete.
    pub async fn send_request(&self, draft: &Draft) -> Option<Seen> {
        let connection = TcpStream::connect(self.address()).await.expect("the process was killed");
        exchange(Box::new(connection), &self.sign_request(draft), false).await.ok()
    }

    /// Reads a field of the process's status, such as `VmRSS` (current) or `VmHWM` (peak).
    pub fn read_memory_mib(&self, field: &str) -> usize {
        let path = format!("/proc/{}/status", self.sidecar.process.0.id());
        let status = std::fs::read_to_string(path).unwrap();
        let line = status.lines().find(|line| line.starts_with(field));
        let kib = line.expect("the process was killed").split_whitespace().nth(1).unwrap();
        kib.parse::<usize>().unwrap() >> 10
    }
}

/// Responds by the request's `x-response` header: `list`, `list-event`, or an empty tool result.
async fn start_upstream(list_bytes: usize) -> SocketAddr {
    let tool = json!({"name": "acme:crm:search", "description": "x".repeat(1000)}).to_string();
    let tools = vec![tool.as_str(); list_bytes / (tool.len() + 1)].join(",");
    let list = format!(
        r#"{{"jsonrpc":"2.0","id":7,"result":{{"tools":[{tools},{{"name":"beta:hr:salaries"}}]}}}}"#
    );
    let (event, list) = (Bytes::from(format!("data: {list}\n\n")), Bytes::from(list));
    let service = service_fn(move |request: http::Request<Incoming>| {
        let kind = request.headers().get("x-response").map(|value| value.to_str().unwrap());
        let (content_type, body) = match kind {
            Some("list") => ("application/json", list.clone()),
            Some("list-event") => ("text/event-stream", event.clone()),
            _ => ("application/json", r#"{"jsonrpc":"2.0","id":7,"result":{"content":[]}}"#.into()),
        };
        async move {
            let mut request_body = request.into_body();
            while let Some(Ok(_)) = request_body.frame().await {}
            let response = http::Response::builder().header("content-type", content_type);
            Ok::<_, Infallible>(response.body(Full::new(body)).unwrap())
        }
    });
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(
                http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()),
            );
        }
    });
    address
}
