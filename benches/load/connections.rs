//! What a call costs at each door with a usual number of busy connections, and ten times as many.

use serde_json::json;
use toolgate::dev::load::{Load, Pace, Progress, Target};

use crate::calls::Calls;
use crate::doors::{self, RESULT};
use crate::rounds::closed;
use crate::servers::{Kind, Server};
use crate::work::Work;
use crate::{bare, sized, table};

pub async fn measure() {
    table(1, "Door | Connections | CPU per call | Peak memory");
    let (work, upstream) = (Work::new(), bare::upstream(RESULT));
    for kind in [Kind::Toolgate, Kind::Proxy] {
        for connections in sized([50, 500], [5, 50]) {
            let setup = work.setup().set("/listen", json!({"proxy": "127.0.0.1:0"}));
            let setup = setup.set("/servers/0", json!({"upstream": format!("http://{upstream}")}));
            let server = Server::toolgate(&work, setup).await;
            let pace = closed(40_000, connections);
            let (micros, megabytes) = (cost(&server, kind, pace).await, server.megabytes("VmHWM"));
            let door = if kind == Kind::Proxy { "proxy" } else { "ext_authz" };
            println!("| {door} | {connections} | {micros:.0} µs | {megabytes:.0} MB |");
        }
    }
}

/// The microseconds of CPU for a call, opening its connection included.
async fn cost(server: &Server<'_>, kind: Kind, pace: Pace) -> f64 {
    let bodies = server.work.bodies(Calls::TOKEN, kind, pace.count);
    if let Some(proxy) = server.proxy.filter(|_| kind == Kind::Proxy) {
        let is_right = |body: &[u8]| body == RESULT.as_bytes();
        return doors::run((proxy, &[&server.process]), &bodies, pace, is_right).await.cpu_micros;
    }
    let (address, before) = (server.address.clone(), server.cpu_micros());
    let target = Target::ExtAuthz { address, connections: pace.in_flight, refusal: None };
    let measured = Load { target: &target, bodies: &bodies, pace }.run(&Progress::default()).await;
    (server.cpu_micros() - before) / measured.unwrap().latencies.len() as f64
}
