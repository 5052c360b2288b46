//! Three times what each door can take, sent on time whatever the answers do.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use memchr::memmem;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::task::{JoinSet, LocalSet};
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use toolgate::dev::load::Measured;

use crate::bare::{self, Peer};
use crate::calls::{Ask, Calls};
use crate::doors::{self, RESULT};
use crate::rounds::{IN_FLIGHT, closed, millis};
use crate::servers::{Kind, Server};
use crate::support::peers::free_address;
use crate::support::servers::get;
use crate::work::Work;
use crate::{sized, table};

pub async fn measure() {
    let head = "Door | Calls | Capacity | Sent | Allowed | Shed | Allowed p50, p99 | Shed p50, p99 | Of a modest caller | Slowest `/readyz`, and through the door | Peak memory";
    table(2, head);
    let (work, upstream) = (Work::new(), bare::upstream(RESULT));
    let mut rows = Vec::new();
    // All start first, so that they wait for the time of their first proofs together.
    for (kind, calls) in [
        (Kind::Toolgate, Calls::TOKEN),
        (Kind::Toolgate, Calls::PROOF),
        (Kind::Proxy, Calls::PROOF),
    ] {
        let admin = free_address();
        let upstream = json!({"upstream": format!("http://{upstream}"), "public": ["POST /ping"]});
        let setup = work.setup().set("/listen", json!({"proxy": "127.0.0.1:0", "admin": admin}));
        let server = Server::toolgate(&work, setup.set("/servers/0", upstream)).await;
        rows.push((server, admin, kind, calls));
    }
    for (server, admin, kind, calls) in rows {
        let door = Rc::new(Door::open(&server, kind).await);
        let capacity = capacity(&server, kind, calls).await;
        let (rate, lasts) = (3.0 * capacity, Duration::from_secs(sized(4, 2)));
        let requests = work.bodies(calls, kind, (rate * lasts.as_secs_f64()) as usize + 1);

        let modest = work.bodies(Calls { ask: Ask::Core, ..Calls::TOKEN }, kind, 1).remove(0);
        assert!(!door.is_shed(modest.clone()).await);
        let were_shed = RefCell::default();

        let (local, slowest) = (LocalSet::new(), <[Cell<Duration>; 2]>::default());
        let [allowed, shed] = tokio::select! {
            answers = local.run_until(flood(&door, &requests, rate, lasts)) => answers,
            never = watch_health(&server, (kind, admin), &slowest) => never,
            never = call_now_and_then(&door, &modest, &were_shed) => never,
        };
        let times =
            |own: &Measured| [0.5, 0.99].map(|share| format!("{:.0}", own.micros(share) / 1e3));
        println!(
            "| {} | `{}` | {capacity:.0} | {:.0} | {:.0} | {:.0} | {} ms | {} ms | {} of {} shed | {} ms | {:.0} MB |",
            if kind == Kind::Proxy { "proxy" } else { "ext_authz" },
            calls.name,
            (allowed.latencies.len() + shed.latencies.len()) as f64 / lasts.as_secs_f64(),
            allowed.per_second(),
            shed.per_second(),
            times(&allowed).join(", "),
            times(&shed).join(", "),
            were_shed.borrow().iter().filter(|&&is_shed| is_shed).count(),
            were_shed.borrow().len(),
            slowest.each_ref().map(|own| format!("{:.0}", millis(own.get()))).join(", "),
            server.megabytes("VmHWM"),
        );
        // It takes no refusal, so the gate must have recovered.
        server.saturate(calls).await;
    }
}

async fn capacity(server: &Server<'_>, kind: Kind, calls: Calls) -> f64 {
    let by_ext_authz = server.capacity(calls).await;
    let Some(proxy) = server.proxy.filter(|_| kind == Kind::Proxy) else { return by_ext_authz };
    let pace = closed(2 * calls.count, IN_FLIGHT);
    let requests = server.work.bodies(calls, kind, pace.count);
    let run = doors::run((proxy, &[]), &requests, pace, |body| body == RESULT.as_bytes()).await;
    run.measured.per_second()
}

/// The allowed and the shed. Each latency counts from when its request was due.
async fn flood(door: &Rc<Door>, requests: &[Bytes], rate: f64, lasts: Duration) -> [Measured; 2] {
    let (started, mut under_way) = (Instant::now(), JoinSet::new());
    let (mut next, mut latencies) = (0, [Vec::new(), Vec::new()]);
    while started.elapsed() < lasts || !under_way.is_empty() {
        tokio::time::sleep(Duration::from_millis(1)).await;
        while let Some(answered) = under_way.try_join_next() {
            let (is_shed, latency): (bool, _) = answered.unwrap();
            latencies[usize::from(is_shed)].push(latency);
        }
        let due = (started.elapsed().min(lasts).as_secs_f64() * rate) as usize;
        // The rest go unsent, which shows in the rate that was sent.
        for index in (next..due).take(MOST_UNDER_WAY - under_way.len()) {
            let (door, request) = (Rc::clone(door), requests[index % requests.len()].clone());
            let due = started + Duration::from_secs_f64(index as f64 / rate);
            under_way.spawn_local(async move { (door.is_shed(request).await, due.elapsed()) });
        }
        next = due;
        assert!(started.elapsed() < lasts + Duration::from_secs(30), "answers have stopped");
    }
    latencies.map(|mut latencies| {
        latencies.sort_unstable();
        Measured { elapsed: started.elapsed(), latencies }
    })
}

async fn call_now_and_then(door: &Door, request: &Bytes, were_shed: &RefCell<Vec<bool>>) -> ! {
    loop {
        let is_shed = door.is_shed(request.clone()).await;
        were_shed.borrow_mut().push(is_shed);
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// Asks `/readyz`, and through the door gRPC health or a public route, each on a new connection.
async fn watch_health(
    server: &Server<'_>,
    (kind, admin): (Kind, SocketAddr),
    [of_admin, of_door]: &[Cell<Duration>; 2],
) -> ! {
    let timed = |slowest: &Cell<Duration>, asked: Instant| {
        slowest.update(|slowest| slowest.max(asked.elapsed()))
    };
    loop {
        let asked = Instant::now();
        assert_eq!(get(admin, "/readyz").await.unwrap().status, 200);
        timed(of_admin, asked);
        let asked = Instant::now();
        if let Some(proxy) = server.proxy.filter(|_| kind == Kind::Proxy) {
            let ping = b"POST /ping HTTP/1.1\r\nhost: mcp.test\r\ncontent-length: 0\r\n\r\n";
            assert!(Peer::connect(proxy).await.ask(ping).await.0.starts_with(b"HTTP/1.1 200 "));
        } else {
            let endpoint = Endpoint::from_shared(format!("http://{}", server.address)).unwrap();
            let mut health = HealthClient::new(endpoint.connect().await.unwrap());
            let answer = health.check(HealthCheckRequest::default()).await.unwrap();
            assert_eq!(answer.into_inner().status(), ServingStatus::Serving);
        }
        timed(of_door, asked);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

enum Door {
    ExtAuthz(http2::SendRequest<Full<Bytes>>),
    /// With its idle connections. A request that finds none opens one.
    Proxy(SocketAddr, RefCell<Vec<Peer>>),
}

impl Door {
    async fn open(server: &Server<'_>, kind: Kind) -> Self {
        if let Some(proxy) = server.proxy.filter(|_| kind == Kind::Proxy) {
            return Self::Proxy(proxy, RefCell::default());
        }
        let stream = TcpStream::connect(server.address.to_string()).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (sender, driver) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
        tokio::spawn(driver);
        Self::ExtAuthz(sender)
    }

    /// Any answer but an allow or `overloaded` is a failure.
    async fn is_shed(&self, request: Bytes) -> bool {
        let (answer, allow) = match self {
            Self::ExtAuthz(sender) => {
                let check = http::Request::post(http::Uri::from_static(CHECK_URL));
                let answer = sender.clone().send_request(check.body(request.into()).unwrap()).await;
                (answer.unwrap().collect().await.unwrap().to_bytes(), "x-toolgate-subject")
            }
            Self::Proxy(address, idle) => {
                let found = idle.borrow_mut().pop();
                let mut peer = match found {
                    Some(peer) => peer,
                    None => Peer::connect(*address).await,
                };
                let (_, body) = peer.ask(&request).await;
                idle.borrow_mut().push(peer);
                (body.freeze(), RESULT)
            }
        };
        let holds = |text: &str| memmem::find(&answer, text.as_bytes()).is_some();
        let is_shed = holds("overloaded");
        assert!(is_shed || holds(allow), "{answer:?}");
        is_shed
    }
}

/// Within the 8,000 connections that the proxy gives one host by default.
const MOST_UNDER_WAY: usize = 7000;
const CHECK_URL: &str = "http://toolgate/envoy.service.auth.v3.Authorization/Check";
