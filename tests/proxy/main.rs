//! The real binary as a reverse proxy, between a client and an upstream.

#[path = "../support/mod.rs"]
mod support;

mod answers;
mod config;
mod forwarding;
mod limits;
mod manual;
mod raw;
mod rig;
mod secure;

use rig::{Rig, VERSIONS};
use support::{World, table};

#[tokio::test]
async fn every_verdict_holds_over_both_versions() {
    let (rig, upstream) = Rig::recorded(World::new()).await;
    for http2 in VERSIONS {
        for case in table::cases() {
            let seen = rig.send(case.draft, &upstream, http2).await;
            let (got, wanted) = ((seen.status, seen.reason()), (case.status, case.reason));
            assert_eq!(got, wanted, "HTTP/2 {http2}, {}: {}", case.name, seen.body);
        }
    }
    let start_of_every_jwt = toolgate::base::crypto::base64url(r#"{"alg":"E"#);
    assert!(!rig.world.read("toolgate.err").contains(&start_of_every_jwt));
}
