//! What following an answer costs at the proxy: long lists, and idle event streams.

use std::cell::OnceCell;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use toolgate::base::clock::Clock;
use toolgate::serve::listener::Connection;

use crate::doors::{RESULT, run, timed};
use crate::rounds::{cpu_micros, median, rates};
use crate::servers::{megabytes, start_toolgate};
use crate::support::process::Process;
use crate::support::servers::Authority;
use crate::support::{Draft, URL, World};
use crate::{bare, sized, table};

async fn start_proxy(world: &mut World, upstream: SocketAddr) -> (SocketAddr, Process) {
    world.set("/listen", json!({"proxy": "127.0.0.1:0"}));
    world.set("/servers/0", json!({"upstream": format!("http://{upstream}")}));
    let sidecar = start_toolgate(world.dir.path(), 1).await;
    (sidecar.proxy.unwrap(), sidecar.process)
}

/// Every other tool is another tenant's.
pub async fn lists() {
    table(0, "Tools | List | Time | CPU | CPU per tool");
    for count in [50, 500, 5000, 50_000].into_iter().take(sized(4, 2)) {
        let describe = |index: usize| {
            let schema = json!({"type": "object", "properties": {"query": {"type": "string", "description": "What to look for"}}, "required": ["query"]});
            let name = format!("{}:operation_{}", ["acme:crm", "beta:hr"][index % 2], index / 2);
            json!({"name": name, "description": "Finds the records that match a query, newest first.", "inputSchema": schema})
        };
        let tools: Vec<_> = (0..count).map(describe).collect();
        let list = json!({"jsonrpc": "2.0", "id": 7, "result": {"tools": tools}}).to_string();
        let entries = Value::from_iter(
            (0..count / 2).map(|index| (format!("operation_{index}"), json!({"effect": "read"}))),
        );
        let apis = [("acme", "crm"), ("beta", "hr")]
            .map(|(tenant, name)| json!({"tenant": tenant, "name": name, "tools": entries}));
        let mut world = World::new();
        world.set("", json!({"agents": null, "catalog": {"apis": apis}}));
        let (address, process) = start_proxy(&mut world, bare::upstream(&list)).await;

        let wire = person().rpc("tools/list", json!({})).wire(&world, Clock::system().now(), None);
        let requests = [bare::request(wire.headers, &wire.body)];
        let (own, checked) = (Value::from_iter(tools.into_iter().step_by(2)), OnceCell::new());
        let is_right = |body: &[u8]| {
            body == checked.get_or_init(|| {
                assert!(serde_json::from_slice::<Value>(body).unwrap()["result"]["tools"] == own);
                body.to_vec()
            })
        };
        let mut runs = Vec::new();
        for _ in 0..sized(6, 2) {
            runs.push(run((address, &[&process]), &requests, timed(1), is_right).await);
        }
        let (rate, cpu) = (median(rates(&runs[1..])), cpu_micros(&runs[1..]));
        println!(
            "| {count} | {} kB | {:.2} ms | {:.2} ms | {:.2} µs |",
            list.len() / 1000,
            1e3 / rate,
            cpu / 1e3,
            cpu / count as f64
        );
    }
}

pub async fn streams() {
    let streams = sized(5000, 200);
    table(1, &format!("{streams} idle event streams over | Memory added | For each"));
    for (name, protocol, each) in [
        ("HTTP/1.1", None, 1),
        ("HTTP/1.1 with TLS", Some("http/1.1"), 1),
        ("HTTP/2 with TLS, 100 a connection", Some("h2"), 100),
    ] {
        let (mut world, authority) = (World::new(), Authority::new());
        let own = authority.issue("server");
        world.write("own.pem", own.pem);
        world.write("own.key", own.key_pem);
        world.set(
            "",
            json!({"tls": protocol.map(|_| json!({"cert": "own.pem", "key": "own.key"}))}),
        );
        let (address, process) = start_proxy(&mut world, bare::upstream(RESULT)).await;
        let token = person().token(&world, Clock::system().now());
        let open = async |_| {
            let connection: Box<dyn Connection> = match protocol {
                None => Box::new(TcpStream::connect(address).await.unwrap()),
                Some(protocol) => authority.connect(address, None, protocol).await.unwrap(),
            };
            listen(connection, &token, each).await
        };
        // The first connection pays for what all share.
        let _first = open(0).await;
        let before = megabytes(&process, "VmRSS");
        let bodies = stream::iter(0..streams / each).map(open).buffer_unordered(16).concat().await;
        // The allocator gives back what it freed after a second or so.
        tokio::time::sleep(Duration::from_secs(3)).await;
        let added = megabytes(&process, "VmRSS") - before;
        assert!(
            bodies.into_iter().all(|mut body| body.frame().now_or_never().is_none()),
            "a stream ended"
        );
        println!("| {name} | {added:.0} MB | {:.1} kB |", added * 1e3 / streams as f64);
    }
}

/// Opens streams on one connection, and reads the first event of each.
async fn listen(
    connection: Box<dyn Connection>,
    token: &str,
    count: usize,
) -> Vec<hyper::body::Incoming> {
    let request = |target| {
        let request = http::Request::get(target)
            .header("host", "mcp.test")
            .header("accept", "text/event-stream");
        request
            .header("authorization", format!("Bearer {token}"))
            .body(Empty::<Bytes>::new())
            .unwrap()
    };
    let (connection, mut bodies) = (TokioIo::new(connection), Vec::new());
    if count == 1 {
        let (mut sender, driver) = http1::handshake(connection).await.unwrap();
        tokio::spawn(driver);
        bodies.push(sender.send_request(request("/mcp")).await.unwrap().into_body());
    } else {
        let (mut sender, driver) =
            http2::handshake(TokioExecutor::new(), connection).await.unwrap();
        tokio::spawn(driver);
        for _ in 0..count {
            bodies.push(sender.send_request(request(URL)).await.unwrap().into_body());
        }
    }
    for body in &mut bodies {
        assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), bare::EVENT);
    }
    bodies
}

fn person() -> Draft {
    Draft::person("stoa.consumer")
}
