//! More calls come than the gate can check. The rates and times are in `cargo bench --bench load`.

use std::cell::Cell;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::net::{TcpSocket, TcpStream};
use toolgate::base::clock::Clock;
use toolgate::dev::signer::Signer;
use toolgate::identity::jws::Algorithm;

use crate::site::Site;
use crate::sized;
use crate::support::process::Sidecar;
use crate::support::servers::exchange;
use crate::support::{Draft, World, eventually};
use crate::traffic::{Client, FORBIDDEN, Traffic, person};

async fn flood(door: usize, http2: bool) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    // A forgery is never cached. One that is tried with each of these keys costs the gate far more
    // than it costs a client.
    let [forger, keys @ ..] = [(); 4].map(|()| Signer::generate(Algorithm::Es512).unwrap());
    let world = World::new();
    let keys: Vec<_> = keys.iter().chain([&world.issuer]).map(Signer::published).collect();
    world.write("jwks.json", json!({"keys": keys}).to_string());
    let site = Site::new(world).await;
    let gate = site.start_with(site.command().args(["--workers", "1"])).await;
    let sign = |draft: Draft| draft.wire(&site.world, Clock::system().now(), None);
    let forged = person().signed_by(forger).token_header(json!({"kid": null}));
    let forged = sign(forged.header(FORBIDDEN, "a forged token"));
    let metadata = sign(metadata());
    let modest = person().header(FORBIDDEN, "a large refund");
    let modest = sign(modest.tool("acme:crm:refund", json!({"amount": 101})));
    let modest = async || Client::new(site.doors()[door], http2).send(&modest).await.verdict;

    let clients = [(); CONNECTIONS].map(|()| Client::new(site.doors()[door], http2));
    let (shed, checked) = (Cell::new(0), Cell::new(0));
    let traffic = Traffic::during(&site, async |_| {
        assert_eq!(modest().await, "policy_denied");
        let flooding = (0..IN_FLIGHT).map(async |number| {
            for _ in 0..MAX_TURNS {
                match &*clients[number % CONNECTIONS].send(&forged).await.verdict {
                    "overloaded" => shed.update(|count| count + 1),
                    "token_signature_invalid" => checked.update(|count| count + 1),
                    other => panic!("{other}"),
                }
            }
        });
        let watching = async {
            // By the end of the first, the gate has seen enough to know whose flood it is.
            for (count, more, is_known) in [(&shed, 400, false), (&checked, sized(400, 20), true)] {
                let wanted = count.get() + more;
                eventually("checks are shed, and made", async || {
                    assert_eq!(gate.get("/readyz").await.0, 200);
                    let answer = Client::new(site.doors()[door], http2).send(&metadata).await;
                    assert_eq!(answer.status, 200);
                    assert!(
                        !is_known || modest().await == "policy_denied",
                        "a modest call is shed"
                    );
                    count.get() >= wanted
                })
                .await;
            }
        };
        tokio::select! {
            _ = join_all(flooding) => panic!("the flood ran out"),
            () = tokio::time::sleep(Duration::from_mins(2)) => panic!("too little was shed"),
            () = watching => {}
        }
    })
    .await;
    println!("the flood: {} shed, {} checked", shed.get(), checked.get());
    drop(clients);
    traffic.reckon(gate).await;
}

/// The gate answers it with no check, and the upstream does not see it.
fn metadata() -> Draft {
    person().request("GET", "https://mcp.test/.well-known/oauth-protected-resource/mcp")
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_flood_through_envoy_is_shed_and_others_are_not() {
    flood(0, true).await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_flood_at_the_proxy_is_shed_and_others_are_not() {
    flood(1, false).await;
}

async fn connect(host: u8, proxy: SocketAddr) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, host], 0).into()).unwrap();
    socket.connect(proxy).await.unwrap()
}

#[tokio::test]
async fn one_host_cannot_take_all_connections_unless_it_is_a_trusted_hop() {
    for (trusted_hops, most) in [(0, 80.0), (1, 100.0)] {
        let mut world = World::new();
        world.set("", json!({"proxy": {"max_connections": 100, "request_timeout": "5m"}}));
        world.set("", json!({"trusted_hops": trusted_hops}));
        world.set("/listen", json!({"proxy": "127.0.0.1:0"}));
        world.set("/servers/0", json!({"upstream": "http://127.0.0.1:1"}));
        let gate = Sidecar::start(&world, &[]).await;
        let proxy = gate.proxy.unwrap();
        let _held = join_all((0..110).map(|_| connect(2, proxy))).await;
        let refused = async || gate.metric("toolgate_client_connections_refused_total").await;
        eventually("the rest are closed", async || refused().await >= 110.0 - most).await;
        assert_eq!(gate.metric("toolgate_client_connections").await, most);

        let wire = metadata().wire(&world, Clock::system().now(), None);
        let other = exchange(Box::new(connect(3, proxy).await), &wire, false).await;
        assert_eq!(other.ok().map(|seen| seen.status), (trusted_hops == 0).then_some(200));
    }
}

const IN_FLIGHT: usize = 800;
/// On HTTP/2. Envoy takes 100 streams on each.
const CONNECTIONS: usize = 10;
const MAX_TURNS: usize = 1000;
