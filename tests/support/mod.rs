//! What the test suites share: a folder of files and keys, a valid call to change, and the doors.

#![allow(dead_code, unused_imports, reason = "each suite uses a part of this")]

pub mod checks;
mod draft;
mod gateway;
pub mod node;
pub mod oauth;
pub mod peers;
pub mod process;
pub mod servers;
pub mod table;
pub mod verdicts;
mod world;

pub use draft::{Draft, Seen, Wire};
pub use gateway::Gateway;
pub use world::{CONFIG, ISSUER, URL, World};

/// Seeded, so that a failure repeats.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(2027);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

/// Waits for a condition that another thread or process brings about.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    for _ in 0..1500 {
        if holds().await {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    panic!("gave up waiting until {what}");
}
