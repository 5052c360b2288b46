//! What must hold after every fault, judged by what the upstream got.

use std::collections::HashSet;

use serde_json::Value;

use crate::site::drain;
use crate::support::process::{Sidecar, toolgate};
use crate::traffic::{FORBIDDEN, FORWARDED, MARK, REPLAY, Traffic};

pub struct Reckoning {
    pub chains: u64,
    pub lines: Vec<Value>,
    /// Refused calls whose last word in the log is `allow`.
    pub uncorrected: usize,
}

impl Traffic<'_> {
    /// Stops the gate, which writes one chain to `audit.jsonl`.
    pub async fn reckon(&self, gate: Sidecar) -> Reckoning {
        drain(gate).await;
        let reckoning = self.reckon_files(&["audit.jsonl".into()]);
        assert_eq!(reckoning.chains, 1);
        reckoning
    }

    /// `files` are the audit log, oldest first.
    pub fn reckon_files(&self, files: &[String]) -> Reckoning {
        let world = &self.site.world;
        let words = format!("audit verify --allow-crashes --json {}", files.join(" "));
        let verified = toolgate(world.dir.path(), &words, &[]).json();
        assert_eq!(verified["intact"], true, "{verified}");

        let log: String = files.iter().map(|file| world.read(file)).collect();
        let lines: Vec<Value> = log.lines().map(|line| line.parse().unwrap()).collect();
        let ids = |key: &str, value: &str| -> HashSet<_> {
            let chosen = lines.iter().filter(|line| line[key] == value);
            chosen.filter_map(|line| line["id"].as_str()).collect()
        };
        let allowed = &ids("decision", "allow") - &ids("kind", "correction");

        let (forwarded, mut marks) = (self.site.upstream.requests.lock().unwrap(), HashSet::new());
        for request in forwarded.iter() {
            let forbidden = request.headers.iter().find(|(name, _)| name == FORBIDDEN);
            assert_eq!(forbidden, None, "a wrong allow");
            assert!(marks.insert(request.header(MARK)), "a replay passed: {request:?}");
            let id = request.header("x-toolgate-decision-id");
            assert!(allowed.contains(id), "the audit log lacks the allowed call {id}");
        }
        let replays = self.count(|call, answer| call == REPLAY && answer != FORWARDED);
        assert!(replays > 0 && !forwarded.is_empty());
        println!(
            "{}, {} calls: {} forwarded, all rightly and on record; {replays} replays refused; {} lines verified",
            std::thread::current().name().unwrap(),
            self.count(|_, _| true),
            forwarded.len(),
            lines.len(),
        );
        let unrecorded = self.unrecorded.borrow();
        let uncorrected = unrecorded.iter().filter(|id| allowed.contains(id.as_str())).count();
        Reckoning { chains: verified["chains"].as_u64().unwrap(), lines, uncorrected }
    }
}
