//! Large catalogs, their reloads, and large bodies.

use std::time::{Duration, Instant};

use toolgate::dev::load::{Measured, Pace, Progress};

use crate::calls::{Ask, Calls};
use crate::rounds::{closed, compare, millis, open, quantiles, ranged};
use crate::servers::{Kind, Server};
use crate::setup::{Setup, Size};
use crate::support::peers::replaced;
use crate::work::{UNLISTED, Work, tool};
use crate::{sized, table};

pub async fn catalogs() {
    let work = Work::new();
    let start = async |size| Server::toolgate(&work, Setup::new(&work, size)).await;
    let row = |size: Size, callers| {
        let name = format!("{}; {callers} call", size.describe()).leak();
        Calls { name, callers, tokens: callers, ..Calls::TOKEN }
    };
    compare(&[
        (&start(Size::Small).await, row(Size::Small, 100)),
        (&start(Size::Large).await, row(Size::Large, 100)),
        (&start(Size::Large).await, row(Size::Large, Size::Large.agents())),
    ])
    .await;
}

/// Each edit puts a tool on a whitelist or takes it off, while other calls come at a steady rate.
pub async fn reloads() {
    let (work, rate) = (Work::new(), sized(2000.0, 200.0));
    let head = format!("Catalog | {rate} calls a second | Edit to effect, ms (range)");
    table(2, &format!("{head} | p50 | p99 | p99.9 | Worst | Peak memory"));
    for size in [Size::Small, Size::Large] {
        let server = Server::toolgate(&work, Setup::new(&work, size)).await;
        let row = |when: &str, effect: String, measured: &Measured| {
            let (name, worst) = (size.describe(), measured.micros(1.0));
            let (cells, peak) = (quantiles(measured), server.megabytes("VmHWM"));
            println!("| {name} | {when} | {effect} | {cells} | {worst:.0} µs | {peak:.0} MB |");
        };
        server.saturate(Calls::TOKEN).await;
        row("at rest", String::new(), &server.run(Calls::TOKEN, open(rate, 2.0)).await.measured);

        let without = server.setup.yaml();
        let first = format!("[\"{}\",", tool(0, 0));
        let with = replaced(&without, &first, &format!("{first}\"{}\",", tool(0, UNLISTED)));
        let probe = work.bodies(Calls { callers: 1, ..Calls::REFUSED }, Kind::Toolgate, 1);
        let (mut link, progress) = (server.link().await, Progress::default());
        let edits = async {
            let mut times = Vec::new();
            for edit in 0..sized(5, 2) {
                // Spread over the interval at which the gate looks.
                tokio::time::sleep(Duration::from_millis(300 + 50 * edit)).await;
                let allows = edit % 2 == 0;
                let (folder, text) =
                    (server.setup.path().to_owned(), if allows { &with } else { &without }.clone());
                let save = move || {
                    std::fs::write(folder.join("next"), text).unwrap();
                    std::fs::rename(folder.join("next"), folder.join("toolgate.yaml")).unwrap();
                    Instant::now()
                };
                let saved = tokio::task::spawn_blocking(save).await.unwrap();
                while link.ask(probe[0].clone()).await.unwrap().allowed != allows {
                    assert!(saved.elapsed().as_secs() < 20, "an edit took no effect");
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                times.push(millis(saved.elapsed()));
            }
            // The old config is freed after the new one is in force.
            tokio::time::sleep(Duration::from_millis(500)).await;
            progress.is_stopped.set(true);
            times
        };
        let bodies = work.bodies(Calls::TOKEN, Kind::Toolgate, usize::MAX);
        let pace = Pace { count: usize::MAX, at_most: Duration::from_mins(2), ..open(rate, 0.0) };
        let (measured, times) =
            tokio::join!(server.load(Calls::TOKEN, &bodies, pace, &progress), edits);
        row("during reloads", ranged(times, 0), &measured);
    }
}

pub async fn bodies() {
    table(2, "Body | Shape | CPU per check | MB a second of CPU");
    let work = Work::new();
    let server = Server::toolgate(&work, work.setup()).await;
    for bytes in [200, 10_000, 100_000, 1_000_000] {
        for records in [false, true].into_iter().filter(|records| !records || bytes > 200) {
            let calls = Calls { ask: Ask::Body { bytes, records }, ..Calls::TOKEN };
            let count = (300_000_000 / bytes).min(20_000);
            server.run(calls, closed(count / 10, 4)).await;
            let cpu = server.run(calls, closed(count, 4)).await.cpu_micros;
            let shape = if records { "small records" } else { "one text" };
            let bytes = bytes as f64;
            println!("| {} kB | {shape} | {cpu:.0} µs | {:.0} |", bytes / 1e3, bytes / cpu);
        }
    }
}
