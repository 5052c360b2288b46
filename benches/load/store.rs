//! toolgate with Valkey, which shares the load driver's core.

use std::time::{Duration, Instant};

use http::Method;
use serde_json::{Value, json};
use toolgate::base::clock::Clock;

use crate::calls::Calls;
use crate::people::{Admin, with_portal};
use crate::rounds::{IN_FLIGHT, closed, millis, rounds, spread};
use crate::servers::{Kind, Server};
use crate::setup::Setup;
use crate::valkey::Valkey;
use crate::work::{Work, subject, tenant};
use crate::{sized, table};

/// Fresh proofs, on the embedded store and on Valkey.
pub async fn compare() {
    let (valkey, work) = (Valkey::start("").await, Work::new());
    let shared = Server::toolgate(&work, on(&valkey, work.setup())).await;
    let embedded = Server::toolgate(&work, work.setup()).await;
    shared.take_proofs(Calls::PROOF).await;

    table(
        0,
        "In flight | Checks a second, embedded | With Valkey | × embedded (range) | toolgate's CPU per check, embedded | With Valkey | Valkey's CPU per check | Commands per check | Round trips per check",
    );
    // With one in flight no proofs share a call, which is how many quiet replicas load a server.
    for (in_flight, count) in [(IN_FLIGHT, 5000), (1, 1000)] {
        let mut rows = Vec::new();
        for _ in 0..=rounds() {
            let alone = embedded.run(Calls::PROOF, closed(count, in_flight)).await;
            let before = totals(&valkey);
            let run = shared.run(Calls::PROOF, closed(count, in_flight)).await;
            let (after, checks) = (totals(&valkey), run.measured.latencies.len() as f64);
            let [cpu, commands, trips] = [0, 1, 2].map(|at| (after[at] - before[at]) / checks);
            let (own, rate) = (alone.measured.per_second(), run.measured.per_second());
            let costs = [alone.cpu_micros, run.cpu_micros];
            rows.push([own, rate, rate / own, costs[0], costs[1], cpu, commands, trips]);
        }
        // The first round only warms up.
        let column = |at: usize| spread(rows.iter().skip(1).map(|round| round[at]));
        let [own, rate, ratio, own_cpu, cpu, valkey_cpu, commands, trips] =
            std::array::from_fn(|at| column(at)[1]);
        let [least, _, most] = column(2);
        println!(
            "| {in_flight} | {own:.0} | {rate:.0} | {ratio:.2} ({least:.2}–{most:.2}) | {own_cpu:.1} µs | {cpu:.1} µs | {valkey_cpu:.1} µs | {commands:.2} | {trips:.2} |"
        );
    }
}

/// Revokes each agent's subject at one replica, and asks the other without pause until it refuses.
pub async fn revocation() {
    let (valkey, (admin, work)) = (Valkey::start("").await, Admin::with_work());
    let setup = || on(&valkey, with_portal(work.setup()));
    let near = Server::toolgate(&work, setup()).await;
    let far = Server::toolgate(&work, setup()).await;
    let (mut portal, mut link, mut times) = (admin.client(&near), far.link().await, Vec::new());
    for agent in 0..sized(100, 5) {
        let call = work.body(Calls::TOKEN, Kind::Toolgate, agent, Clock::system().now());
        let before = link.ask(call.clone()).await.unwrap();
        assert!(before.allowed, "{before}");
        // Uneven pauses keep this out of step with any timer in the gate.
        tokio::time::sleep(Duration::from_millis(agent as u64 * 37 % 100)).await;
        let (body, sent) =
            (json!({"subject": subject(agent), "tenant": tenant(agent)}), Instant::now());
        let revoke = async {
            portal.send::<Value>(Method::POST, &["revocations"], Some(body)).await.unwrap();
            millis(sent.elapsed())
        };
        let notice = async {
            loop {
                let answer = link.ask(call.clone()).await.unwrap();
                if !answer.allowed {
                    assert_eq!(answer.response.reason(), Some("caller_revoked"));
                    return millis(sent.elapsed());
                }
                assert!(sent.elapsed().as_secs() < 20, "a revocation did not arrive");
            }
        };
        times.push(<[f64; 2]>::from(tokio::join!(revoke, notice)));
    }
    table(1, &format!("From sending each of {} revocations until | Median | Worst", times.len()));
    for (at, what) in ["Its replica answers", "The other replica refuses"].into_iter().enumerate() {
        let [_, median, worst] = spread(times.iter().map(|pair| pair[at]));
        println!("| {what} | {median:.1} ms | {worst:.1} ms |");
    }
}

/// Valkey waits while the load has its core, which must not turn into a refusal.
fn on(valkey: &Valkey, setup: Setup) -> Setup {
    setup.set("", json!({"store": {"url": valkey.url(), "timeout": "10s"}}))
}

/// So far: microseconds of CPU, commands (those inside scripts too), and calls of scripts.
fn totals(valkey: &Valkey) -> [f64; 3] {
    let number = |field: &str| {
        let value = valkey.info(field);
        let first = value.trim_start_matches("calls=").split(',').next().unwrap();
        first.parse::<f64>().unwrap_or_else(|_| panic!("INFO has no {field}"))
    };
    [
        (number("used_cpu_user") + number("used_cpu_sys")) * 1e6,
        number("total_commands_processed"),
        number("cmdstat_evalsha"),
    ]
}
