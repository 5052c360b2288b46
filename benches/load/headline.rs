//! toolgate against OPA and the floors.

use std::sync::Once;
use std::time::Duration;

use toolgate::dev::load::{Pace, Progress};

use crate::calls::Calls;
use crate::rounds::{IN_FLIGHT, alternate, closed, cpu_micros, median, open};
use crate::rounds::{quantiles, ranged, rates};
use crate::servers::{Kind, Server};
use crate::work::Work;
use crate::{sized, table};

pub async fn throughput(calls: Calls) {
    static HEAD: Once = Once::new();
    let mut kinds = vec![Kind::Toolgate];
    kinds.extend(matches!(calls.name, "token" | "proof").then(|| Kind::floor_for(calls)));
    kinds.push(Kind::Opa);
    kinds.extend((!calls.new_token).then_some(Kind::OpaWithTokenCache));
    let work = Work::new();
    let servers = Server::start_all(&kinds, &work).await;
    let runs = alternate(&servers.iter().map(|server| (server, calls)).collect::<Vec<_>>()).await;
    let opas = kinds.iter().zip(&runs).filter(|(kind, _)| kind.is_opa()).map(|(_, runs)| runs);
    let best_opa = opas.max_by_key(|runs| median(rates(runs)) as u64).unwrap();
    HEAD.call_once(|| {
        table(2, "Calls | Server | Checks a second | × OPA (range) | CPU per check | Peak memory");
    });
    for (server, runs) in servers.iter().zip(&runs) {
        let ratios = rates(runs).zip(rates(best_opa)).map(|(own, opa)| own / opa);
        println!(
            "| `{}` | {} | {:.0} | {} | {:.1} µs | {:.0} MB |",
            calls.name,
            server.kind.name(),
            median(rates(runs)),
            if server.kind.is_opa() { String::new() } else { ranged(ratios, 1) },
            cpu_micros(runs),
            server.megabytes("VmHWM"),
        );
    }
}

pub async fn latency() {
    table(3, "Calls | Load | Server | p50 | p99 | p99.9");
    let work = Work::new();
    for calls in [Calls::TOKEN, Calls::PROOF] {
        let kinds = [Kind::Opa, Kind::Toolgate, Kind::floor_for(calls)];
        let servers = Server::start_all(&kinds, &work).await;
        let rate = servers[0].capacity(calls).await * 0.7;
        for (load, pace) in [
            ("1 in flight".to_owned(), closed(5000, 1)),
            (format!("{rate:.0} a second"), open(rate, 5.0)),
        ] {
            for server in &servers {
                server.run(calls, closed(200, 16)).await;
                let cells = quantiles(&server.run(calls, pace).await.measured);
                println!("| `{}` | {load} | {} | {cells} |", calls.name, server.kind.name());
            }
        }
    }
}

/// Proofs at nearly the full rate, for longer than the ledger remembers them.
pub async fn memory() {
    let work = Work::new();
    let server = Server::toolgate(&work, work.setup()).await;
    server.take_proofs(Calls::PROOF).await;
    let idle = server.megabytes("VmRSS");
    let (rate, seconds) = (server.capacity(Calls::PROOF).await * 0.9, sized(70, 1));
    let count = rate as usize * seconds;
    let (start, bodies) = work.scheduled_proofs(rate, count);
    tokio::time::sleep_until(start.into()).await;
    let at_most = Duration::from_secs(seconds as u64 + 5);
    let pace = Pace { count, in_flight: IN_FLIGHT, rate: Some(rate), at_most };
    let measured = server.load(Calls::PROOF, &bodies, pace, &Progress::default()).await;
    println!(
        "\nMemory: {idle:.0} MB idle; {:.0} MB at the peak of {} fresh proofs at {:.0} a second.",
        server.megabytes("VmHWM"),
        measured.latencies.len(),
        measured.per_second(),
    );
}
