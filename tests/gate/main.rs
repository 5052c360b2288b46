//! The gate in this process, on a clock that the tests move.

#[path = "../support/mod.rs"]
mod support;

mod answers;
mod audit;
mod certificates;
mod issuers;
mod keys;
mod proofs;
mod routing;

use support::{Gateway, World, table};

#[tokio::test]
async fn each_change_to_a_valid_call_gets_its_own_verdict() {
    let gateway = Gateway::new(World::new());
    let mut wrong = Vec::new();
    // The second round is answered from the token and decision caches.
    for case in [table::cases(), table::cases()].into_iter().flatten() {
        let seen = gateway.send(case.draft).await;
        if (seen.status, seen.reason()) != (case.status, case.reason) {
            wrong.push(format!("{}: {} {} {}", case.name, seen.status, seen.reason(), seen.body));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
