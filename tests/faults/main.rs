//! Faults and overload, on the real binary behind real Envoy and its own proxy. See docs/faults.md.

#[path = "../support/mod.rs"]
mod support;
#[path = "../support/valkey.rs"]
mod valkey;

mod audit;
mod clock;
mod fairness;
mod issuer;
mod mock;
mod overload;
mod policy;
mod reckoning;
mod reload;
mod restarts;
mod site;
mod store;
mod traffic;

/// How often each fault is repeated. With more than one round the load is heavier too.
fn rounds() -> usize {
    std::env::var("FAULT_ROUNDS").map_or(1, |rounds| rounds.parse().expect("a number of rounds"))
}

/// The first in the long suite, and the second in the quick one.
fn sized<T>(long: T, quick: T) -> T {
    if rounds() > 1 { long } else { quick }
}
