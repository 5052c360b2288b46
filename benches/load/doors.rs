//! Whole requests: through the proxy, and through Envoy plus toolgate on the same one core.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use envoy_types::pb::envoy::service::auth::v3::CheckRequest;
use envoy_types::pb::envoy::service::auth::v3::authorization_client::AuthorizationClient;
use prost::Message;
use serde_json::json;
use tonic::transport::Endpoint;
use toolgate::dev::load::Pace;

use crate::calls::Calls;
use crate::rounds::{IN_FLIGHT, Run, closed, cpu_micros, median, ranged, rates, rounds};
use crate::servers::{self, Kind, Server, pin};
use crate::support::peers::Envoy;
use crate::support::process::Process;
use crate::work::Work;
use crate::{bare, floor, sized, table};

/// A server's own proxy, or an Envoy that asks it.
struct Door<'w> {
    server: Server<'w>,
    envoy: Option<Envoy>,
}

impl<'w> Door<'w> {
    /// Envoy has the shipped config, less each stretch from one text up to another.
    async fn behind_envoy(server: Server<'w>, upstream: SocketAddr, cuts: &[[&str; 2]]) -> Self {
        let mut config = Envoy::config(&server.address.to_string(), upstream, &[]);
        for [from, to] in cuts {
            config.drain(config.find(from).unwrap()..config.find(to).unwrap());
        }
        let envoy = Envoy::start(server.setup.path(), "envoy", &config).await;
        pin(&envoy.process);
        Self { server, envoy: Some(envoy) }
    }

    async fn run(&self, calls: Calls, pace: Pace) -> Run {
        let Self { server, envoy } = self;
        server.take_proofs(calls).await;
        let requests = server.work.bodies(calls, Kind::Proxy, pace.count);
        let address = envoy.as_ref().map(|envoy| envoy.address).or(server.proxy).unwrap();
        let mut processes = vec![&server.process];
        processes.extend(envoy.as_ref().map(|envoy| &envoy.process));
        let has_result = |body: &[u8]| body.trim_ascii_end().ends_with(RESULT.as_bytes());
        run((address, &processes), &requests, pace, has_result).await
    }
}

pub async fn run(
    (address, processes): (SocketAddr, &[&Process]),
    requests: &[Bytes],
    pace: Pace,
    is_right: impl Fn(&[u8]) -> bool,
) -> Run {
    let spent = || processes.iter().copied().map(servers::cpu_micros).sum::<f64>();
    let before = spent();
    let measured = bare::load(address, requests, pace, is_right).await;
    Run { cpu_micros: (spent() - before) / measured.latencies.len() as f64, measured }
}

/// As many as fit in a short round.
pub fn timed(in_flight: usize) -> Pace {
    let at_most = Duration::from_millis(sized(400, 100));
    Pace { count: usize::MAX, in_flight, rate: None, at_most }
}

async fn alternate(doors: &[&Door<'_>], calls: Calls, pace: Pace) -> Vec<Vec<Run>> {
    let mut runs: Vec<Vec<Run>> = doors.iter().map(|_| Vec::new()).collect();
    for round in 0..=rounds() {
        for (door, runs) in doors.iter().zip(&mut runs) {
            let run = door.run(calls, pace).await;
            runs.extend((round > 0).then_some(run));
        }
    }
    runs
}

pub async fn proxy() {
    let (work, upstream) = (Work::new(), bare::upstream(RESULT));
    let start = async |all_outcomes: bool| {
        let setup = work
            .setup()
            .set("/listen", json!({"proxy": "127.0.0.1:0"}))
            .set("/servers/0", json!({"upstream": format!("http://{upstream}")}))
            .set("/audit", json!({"all_outcomes": all_outcomes}));
        Server::toolgate(&work, setup).await
    };
    let envoy = async |all, cuts: &[_]| Door::behind_envoy(start(all).await, upstream, cuts).await;
    let streaming_upstream = bare::start_streaming_upstream(RESULT);
    let streaming =
        async |cuts: &[_]| Door::behind_envoy(start(false).await, streaming_upstream, cuts).await;
    let doors = [
        ("proxy", Door { server: start(false).await, envoy: None }),
        ("Envoy plus toolgate, as shipped", envoy(false, &[]).await),
        ("without ext_proc", envoy(false, &[EXT_PROC]).await),
        ("without ext_proc or an access log", envoy(false, &[EXT_PROC, ACCESS_LOG]).await),
        ("with `audit.all_outcomes`", envoy(true, &[]).await),
        ("an event-stream response, as shipped", streaming(&[]).await),
        ("an event-stream response, without ext_proc", streaming(&[EXT_PROC]).await),
    ];
    let runs =
        alternate(&doors.each_ref().map(|(_, door)| door), Calls::TOKEN, timed(IN_FLIGHT)).await;
    table(1, "Door | Requests a second | CPU per request | The proxy's times as many (range)");
    for ((name, _), own) in doors.iter().zip(&runs) {
        let times = ranged(rates(&runs[0]).zip(rates(own)).map(|(proxy, own)| proxy / own), 1);
        println!("| {name} | {:.0} | {:.1} µs | {times} |", median(rates(own)), cpu_micros(own));
    }
}

/// What asking adds to the median of one request at a time.
pub async fn envoy() {
    let (work, upstream) = (Work::new(), bare::upstream(RESULT));
    let door = async |kind, setup, cuts: &[_]| {
        Door::behind_envoy(Server::start(kind, &work, setup).await, upstream, cuts).await
    };
    let gate = door(Kind::Toolgate, work.setup(), &[]).await;
    let alone = door(Kind::Floor, work.setup(), &[BOTH_FILTERS]).await;
    let answer = answer_of(&gate.server).await;
    table(2, "Calls | Envoy asks | It adds | toolgate adds this many times as much (range)");
    for calls in [Calls::TOKEN, Calls::PROOF] {
        let kind = Kind::floor_for(calls);
        // It returns no metadata, for which ext_proc would deny the request.
        let floor = door(kind, work.setup(), &[EXT_PROC]).await;
        let echo = door(kind, work.setup().file(floor::ANSWER, &answer), &[]).await;
        let runs = alternate(&[&alone, &gate, &floor, &echo], calls, closed(800, 1)).await;
        let p50 = |door: usize| runs[door].iter().map(|run| run.measured.micros(0.5));
        let added = |door| p50(door).zip(p50(0)).map(|(own, alone)| own - alone);
        println!("| `{}` | toolgate | {:.0} µs | |", calls.name, median(added(1)));
        for (door, note) in [(2, ""), (3, ", with toolgate's answer")] {
            let times = ranged(added(1).zip(added(door)).map(|(own, floor)| own / floor), 2);
            let (name, adds) = (kind.name(), median(added(door)));
            println!("| `{}` | {name}{note} | {adds:.0} µs | {times} |", calls.name);
        }
    }
}

/// The headers and metadata of an allowed call, which take Envoy time whoever sends them.
async fn answer_of(gate: &Server<'_>) -> Vec<u8> {
    let framed = gate.work.bodies(Calls::TOKEN, Kind::Toolgate, 1).remove(0);
    let channel = Endpoint::from_shared(format!("http://{}", gate.address)).unwrap();
    let mut client = AuthorizationClient::new(channel.connect().await.unwrap());
    let answer = client.check(CheckRequest::decode(&framed[5..]).unwrap()).await.unwrap();
    answer.into_inner().encode_to_vec()
}

pub const RESULT: &str = r#"{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"3 open orders"}],"isError":false}}"#;
const ROUTER: &str = "- name: envoy.filters.http.router";
const EXT_PROC: [&str; 2] = ["- name: toolgate.answers", ROUTER];
const BOTH_FILTERS: [&str; 2] = ["- name: envoy.filters.http.ext_authz", ROUTER];
const ACCESS_LOG: [&str; 2] = ["access_log:", "route_config:"];
