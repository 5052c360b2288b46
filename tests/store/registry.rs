//! Registered agents and revocations, among the replicas of a shared store.

use std::pin::pin;

use futures_util::FutureExt;
use serde_json::json;
use toolgate::denial::Reason;

use crate::rig::Rig;
use crate::support::eventually;
use crate::valkey::Valkey;

fn line(key: &str, version: u64, value: &str) -> String {
    format!("{}\n", json!({"v": 1, "key": key, "version": version, "value": value}))
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_journal_restores_what_all_lost_and_an_emptied_store_takes_no_old_version() {
    let mut rig = Rig::single().await;
    let [a, b] = rig.pair().await;
    assert_eq!(a.write("bot", 2, json!("revoked")).await, Ok(true));
    let journal = rig.world.path("b/registry.jsonl");
    let is_copied =
        async || std::fs::read_to_string(&journal).is_ok_and(|text| text.contains("bot"));
    eventually("the other replica has it on disk", is_copied).await;
    drop((a, b));
    rig.server().restart().await;

    let newcomer = rig.open("c");
    eventually("it has found the store", async || newcomer.get("any").await.is_ok()).await;
    assert!(newcomer.check_current().is_err());
    let _b = rig.open("b");
    assert_eq!(newcomer.write("bot", 1, json!("active")).await, Ok(false));
    assert_eq!(newcomer.value("bot"), Some(json!("revoked")));
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn the_embedded_stores_entries_move_to_a_shared_one() {
    let mut rig = Rig::embedded().await;
    assert_eq!(rig.open("a").write("bot", 1, json!("revoked")).await, Ok(true));
    let server = Valkey::start("").await;
    rig.world.set("", json!({"store": server.url()}));
    let (b, _a) = (rig.replica("b").await, rig.open("a"));
    b.learns("bot", json!("revoked")).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn two_entries_with_one_version_converge() {
    let rig = Rig::single().await;
    let keys: Vec<_> = (0..20).map(|n| n.to_string()).collect();
    for name in ["a", "b"] {
        let lines = keys.iter().map(|key| line(key, 1, &format!("{key} by {name}")));
        rig.world.write(&format!("{name}/registry.jsonl"), lines.collect::<String>());
    }
    let replicas = [rig.replica("a").await, rig.open("b"), rig.open("c")];
    let agree =
        |key: &String| replicas.iter().all(|replica| replica.value(key) == replicas[0].value(key));
    eventually("all agree", async || keys.iter().all(agree)).await;
    let of_a = |key: &&String| replicas[0].value(key) == Some(json!(format!("{key} by a")));
    assert!((1..20).contains(&keys.iter().filter(of_a).count()), "it goes by the value");
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_journal_that_cannot_be_written_stops_no_revocation() {
    let rig = Rig::single().await;
    let [a, b] = rig.pair().await;
    // A file where each folder should be.
    ["a", "b"].iter().for_each(|name| {
        std::fs::remove_dir_all(rig.world.path(name)).unwrap();
        rig.world.write(name, "");
    });
    assert_eq!(a.write("bot", 1, json!("revoked")).await, Ok(true));
    assert_eq!(a.value("bot"), Some(json!("revoked")));
    b.learns("bot", json!("revoked")).await;

    std::fs::remove_file(rig.world.path("a")).unwrap();
    let journal = rig.world.path("a/registry.jsonl");
    let is_copied =
        async || std::fs::read_to_string(&journal).is_ok_and(|text| text.contains("bot"));
    eventually("the journal catches up", is_copied).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn the_older_secret_wins_over_a_newcomers() {
    let mut rig = Rig::single().await;
    let [a, _] = rig.pair().await;
    let mac = a.mac("purpose", b"text");
    // What a newcomer writes if it is the first at an emptied store.
    rig.server().order("HSET toolgate:{570}:registry:state secret 00001900000000000000.newer");
    let newcomer = rig.replica("c").await;
    eventually("it is the old one", async || newcomer.mac("purpose", b"text") == mac).await;
    assert_eq!(a.mac("purpose", b"text"), mac);
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn an_entry_that_could_not_be_read_back_is_not_written() {
    let rig = Rig::single().await;
    let a = rig.replica("a").await;
    let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    assert_eq!(a.write("deep", 1, deep).await, Err(Reason::StoreUnavailable));
    assert_eq!(rig.replica("b").await.value("deep"), None);
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_large_registry_is_read_once() {
    const ENTRIES: usize = 100_000;
    let mut rig = Rig::single().await;
    let lines = (0..ENTRIES).map(|n| line(&n.to_string(), 1, "revoked"));
    rig.world.write("a/registry.jsonl", lines.collect::<String>());
    let (a, b) = (rig.open("a"), rig.open("b"));
    let polls = async |server: &Valkey| {
        let calls = || server.ask::<usize>("HGET toolgate:{570}:registry:state calls");
        let before = calls();
        eventually("both have polled", async || calls() >= before + 6).await;
    };
    eventually("it is current", async || b.check_current().is_ok()).await;
    assert_eq!(b.registry.all().len(), ENTRIES);
    a.ready().await;

    rig.server().order("CONFIG RESETSTAT");
    polls(rig.server()).await;
    let sent: usize = rig.server().info("total_net_output_bytes").parse().unwrap();
    assert!(sent < ENTRIES, "{sent}");
    assert_eq!(a.write("7", 2, json!("lifted")).await, Ok(true));
    b.learns("7", json!("lifted")).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn an_entry_whose_answer_comes_after_the_loss_is_restored() {
    let rig = Rig::single().await;
    let (a, server) = (rig.replica("a").await, &rig.servers[0]);
    let has =
        |field: &str| server.ask::<bool>(&format!("HEXISTS toolgate:{{570}}:registry:{field}"));
    // It is sent, but its answer is not read until the replica has dealt with the loss.
    let mut writing = pin!(a.write("bot", 1, json!("revoked")));
    assert_eq!(writing.as_mut().now_or_never(), None);
    eventually("the store has it", async || has("entries :bot")).await;
    server.order("FLUSHALL");
    eventually("the replica has restored what it knew", async || has("state secret")).await;
    assert_eq!(writing.await, Ok(true));
    eventually("the store has it again", async || has("entries :bot")).await;
}
