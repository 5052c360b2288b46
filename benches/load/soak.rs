//! Ten million checks of every common kind, to show that memory stays flat.

use std::time::{Duration, Instant};

use toolgate::dev::load::Pace;
use toolgate::identity::jws::Algorithm;

use crate::calls::Calls;
use crate::rounds::IN_FLIGHT;
use crate::servers::Server;
use crate::work::Work;
use crate::{sized, table};

/// A batch of 100,000.
const MIX: [(Calls, usize); 7] = [
    (Calls::TOKEN, 63_000),
    (Calls { session: Some("mcp-session-id"), ..Calls::TOKEN }, 10_000),
    (Calls::MISS, 10_000),
    (Calls::REFUSED, 7000),
    (Calls::PROOF, 2500),
    (Calls::NEW_TOKEN, 500),
    // Quicker to mint, so that the cache of signatures fills early and then turns over.
    (Calls { new_token: true, signed: Some(Algorithm::Es256), ..Calls::TOKEN }, 7000),
];
const STAGES: usize = 10;
/// By then the caches are full, and the ledger forgets as fast as it learns.
const WARM_STAGES: usize = 3;

pub async fn run() {
    let work = Work::new();
    let keys = work.key_set([Algorithm::Rs256, Algorithm::Es256]);
    // The load has checks alone, so no response issues its session ids.
    let setup = work.setup().set("", serde_json::json!({"inspect_responses": false}));
    let server = Server::toolgate(&work, setup.file("jwks.json", keys)).await;
    server.take_proofs(Calls::PROOF).await;
    table(0, "Checks | Seconds | Memory | Descriptors");
    let (started, mut checks, mut memory) = (Instant::now(), 0, Vec::new());
    for _ in 0..STAGES {
        work.forget_tokens();
        for _ in 0..sized(10, 1) {
            for (calls, count) in MIX {
                let (count, at_most) = (sized(count, count / 100), Duration::from_mins(1));
                let pace = Pace { count, in_flight: IN_FLIGHT, rate: None, at_most };
                checks += server.run(calls, pace).await.measured.latencies.len();
            }
            // The whole log would take 6 GB.
            std::fs::remove_file(server.setup.path().join("audit.jsonl")).unwrap();
        }
        let megabytes = server.megabytes("VmRSS");
        let open = std::fs::read_dir(format!("/proc/{}/fd", server.process.0.id())).unwrap();
        let seconds = started.elapsed().as_secs();
        println!("| {checks} | {seconds} | {megabytes:.1} MB | {} |", open.count());
        memory.push(megabytes);
    }
    let (warm, last) = (memory[WARM_STAGES - 1], memory[STAGES - 1]);
    // A quick run ends before the caches are full.
    assert!(last < warm * sized(1.1, 2.0), "memory grew from {warm:.1} to {last:.1} MB");
}
