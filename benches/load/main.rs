//! Loads the real binary, two floors, OPA and Envoy in turn, each on one core. See docs/performance.md.
//!
//! `cargo bench --bench load -- NAME...` runs only the named parts. `quick` among them makes each short.

#[path = "../../tests/support/mod.rs"]
mod support;
#[path = "../../tests/support/valkey.rs"]
mod valkey;

mod answers;
mod approvals;
mod bare;
mod calls;
mod commands;
mod connections;
mod curve;
mod doors;
mod floor;
mod growth;
mod headline;
mod overload;
mod people;
mod rounds;
mod rules;
mod scale;
mod servers;
mod setup;
mod soak;
mod store;
mod wide;
mod work;

use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::Instant;

use futures_util::future::{FutureExt, LocalBoxFuture};

use self::calls::Calls;

// The floors get the allocator that toolgate has.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Part = (&'static str, fn() -> LocalBoxFuture<'static, ()>);

const PARTS: &[Part] = &[
    ("token", || headline::throughput(Calls::TOKEN).boxed_local()),
    ("certificate", || headline::throughput(Calls::CERTIFICATE).boxed_local()),
    ("miss", || headline::throughput(Calls::MISS).boxed_local()),
    ("proof", || headline::throughput(Calls::PROOF).boxed_local()),
    ("new-token", || headline::throughput(Calls::NEW_TOKEN).boxed_local()),
    ("refused", || headline::throughput(Calls::REFUSED).boxed_local()),
    ("latency", || headline::latency().boxed_local()),
    ("curve", || curve::draw().boxed_local()),
    ("envoy", || doors::envoy().boxed_local()),
    ("scale", || scale::catalogs().boxed_local()),
    ("rules", || rules::measure_rule_counts().boxed_local()),
    ("rule-shapes", || rules::measure_shapes().boxed_local()),
    ("reload", || scale::reloads().boxed_local()),
    ("bodies", || scale::bodies().boxed_local()),
    ("growth", || growth::measure().boxed_local()),
    ("connections", || connections::measure().boxed_local()),
    ("features", || wide::features().boxed_local()),
    ("algorithms", || wide::algorithms().boxed_local()),
    ("neighbours", || wide::neighbours().boxed_local()),
    ("approvals", || approvals::measure().boxed_local()),
    ("store", || store::compare().boxed_local()),
    ("revocation", || store::revocation().boxed_local()),
    ("proxy", || doors::proxy().boxed_local()),
    ("lists", || answers::lists().boxed_local()),
    ("streams", || answers::streams().boxed_local()),
    ("commands", || commands::time().boxed_local()),
    ("memory", || headline::memory().boxed_local()),
    ("overload", || overload::measure().boxed_local()),
    ("soak", || soak::run().boxed_local()),
];

fn main() -> ExitCode {
    let mut names: Vec<_> = std::env::args().skip(1).collect();
    names.retain(|name| name != "--bench" && name != "quick");
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    if let [mode, address, verifies] = &names[..]
        && mode == "floor"
    {
        runtime().block_on(floor::serve(address.parse().unwrap(), verifies == "true"));
    }
    let known: Vec<_> = PARTS.iter().map(|(name, _)| *name).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        eprintln!("`{name}` is not `quick` or a part: {}", known.join(", "));
        return ExitCode::from(2);
    }
    servers::prepare();
    let mut failed = Vec::new();
    let is_wanted = |name: &str| names.is_empty() || names.iter().any(|own| own == name);
    for &(name, part) in PARTS.iter().filter(|(name, _)| is_wanted(name)) {
        let started = Instant::now();
        // Each has a runtime of its own, so one that fails leaves nothing running.
        let result = std::panic::catch_unwind(|| runtime().block_on(part()));
        failed.extend(result.is_err().then_some(name));
        eprintln!("`{name}` took {:.0?}", started.elapsed());
    }
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("failed: {}", failed.join(", "));
    ExitCode::FAILURE
}

/// The first in a full run, and the second in a quick one.
fn sized<T>(full: T, quick: T) -> T {
    static QUICK: LazyLock<bool> = LazyLock::new(|| std::env::args().any(|word| word == "quick"));
    if *QUICK { quick } else { full }
}

/// Starts a Markdown table. The columns after the first `labels` hold numbers.
fn table(labels: usize, head: &str) {
    let numbers = head.split('|').count() - labels;
    println!("\n| {head} |\n|{}{}", "---|".repeat(labels), "--:|".repeat(numbers));
}
