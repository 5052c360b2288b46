//! A shared store that is down, frozen, full or busy.

use futures_util::future::join_all;
use serde_json::json;
use toolgate::denial::Reason::{StoreFull, StoreUnavailable};
use toolgate::store::Spend;

use crate::rig::{FRESH, Replica, Rig, expect, reason};
use crate::support::eventually;
use crate::valkey::Valkey;

async fn refuses_all(replica: &Replica) {
    assert_eq!(replica.spend(&replica.proof("down")).await, Err(StoreUnavailable));
    assert_eq!(replica.take("down", "bob").await, Err(StoreUnavailable));
    assert_eq!(replica.attest(replica.attestation("down")).await, Err(StoreUnavailable));
    assert_eq!(replica.get("down").await, Err(StoreUnavailable));
    assert_eq!(replica.edit(&[replica.put("down", "", &[])]).await, Err(StoreUnavailable));
    assert_eq!(replica.write("down", 1, json!(1)).await, Err(StoreUnavailable));
    assert_eq!(replica.value("down"), None);
    let is_cut_off = async || reason(replica.check_current()) == Err(StoreUnavailable);
    eventually("it is cut off", is_cut_off).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_replica_starts_without_its_store_and_recovers_by_itself() {
    let mut rig = Rig::on(vec![Valkey::new("")]).await;
    let a = rig.open("a");
    assert_eq!(reason(a.check_current()), Err(StoreUnavailable));
    for round in 0..2 {
        refuses_all(&a).await;
        rig.server().run().await;
        a.ready().await;
        assert_eq!(a.spend(&a.with_nonce(a.proof(round))).await, Ok(FRESH));
        rig.server().kill();
    }
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_frozen_store_blocks_no_call() {
    let mut rig = Rig::single().await;
    rig.world.set("/store", json!({"timeout": "300ms"}));
    let [a, _] = rig.pair().await;
    rig.server().signal("STOP");
    let proofs: Vec<_> = (0..5000).map(|n| a.proof(n)).collect();
    let results = join_all(proofs.iter().map(|proof| a.spend(proof))).await;
    assert!(results.iter().all(|result| *result == Err(StoreUnavailable)));
    refuses_all(&a).await;
    rig.server().signal("CONT");
    a.ready().await;
    // Nothing was lost, so no nonce is needed.
    let mut ids = 5000..;
    eventually("proofs pass", async || a.spend(&a.proof(ids.next().unwrap())).await == Ok(FRESH))
        .await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn lost_scripts_and_a_replicas_restart_cost_nothing() {
    let mut rig = Rig::single().await;
    let [a, b] = rig.pair().await;
    let (spent, with_nonce) = (a.proof("spent"), a.with_nonce(a.proof("with a nonce")));
    assert_eq!(a.spend(&spent).await, Ok(FRESH));
    assert_eq!(a.edit(&[a.put("grant", "granted", &[])]).await, Ok(true));
    rig.server().order("SCRIPT FLUSH");
    assert_eq!(b.spend(&spent).await, Ok(Spend::Replayed));
    drop((a, b));
    let a = rig.replica("a").await;
    assert_eq!(a.spend(&spent).await, Ok(Spend::Replayed));
    assert_eq!((a.spend(&a.proof(1)).await, a.spend(&with_nonce).await), (Ok(FRESH), Ok(FRESH)));
    assert_eq!(a.get("grant").await, Ok(Some("granted".into())));
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_store_out_of_memory_takes_revocations_and_frees_what_expires() {
    let mut rig = Rig::single().await;
    let [a, b] = rig.pair().await;
    assert_eq!(a.spend(&a.proof("spent")).await, Ok(FRESH));
    assert_eq!(a.take("session", "bob").await, Ok(true));
    assert_eq!(a.attest(a.attestation("spent")).await, Ok(true));
    assert_eq!(a.edit(&[a.put("grant", "granted", &[("inbox", 1)])]).await, Ok(true));
    rig.server().order("CONFIG SET maxmemory 1");

    assert_eq!(b.spend(&b.proof("new")).await, Err(StoreFull));
    assert_eq!(b.take("new", "bob").await, Err(StoreFull));
    assert_eq!(b.attest(b.attestation("new")).await, Err(StoreFull));
    assert_eq!(b.edit(&[b.put("new", "requested", &[])]).await, Err(StoreFull));
    assert_eq!(b.spend(&b.proof("spent")).await, Ok(Spend::Replayed));
    assert_eq!(b.take("session", "bob").await, Ok(true));
    let revoke = [expect("grant", Some("granted")), b.put("grant", "revoked", &[])];
    assert_eq!(b.edit(&revoke).await, Ok(true));
    assert_eq!(b.write("bot", 1, json!("revoked")).await, Ok(true));
    a.learns("bot", json!("revoked")).await;

    rig.clock.step(2 * 24 * 3600);
    let server = &rig.servers[0];
    let size = |key: &String| {
        let size = server.try_ask(&format!("ZCARD {key}"));
        size.unwrap_or_else(|_| server.ask::<usize>(&format!("HLEN {key}")))
    };
    let mut keys: Vec<String> = server.ask("KEYS *");
    keys.retain(|key| {
        !key.ends_with(":state") && !key.ends_with(":replicas") && !key.contains(":registry:")
    });
    eventually("only the marks remain", async || keys.iter().all(|key| size(key) == 1)).await;
    assert_eq!(server.ask::<i64>("HGET toolgate:{570}:table:state bytes"), 0);
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn concurrent_proofs_share_their_calls() {
    let rig = Rig::single().await;
    let [a, _] = rig.pair().await;
    let calls = || rig.servers[0].ask::<usize>("HGET toolgate:{570}:proofs:state calls");
    let (before, proofs) = (calls(), (0..1000).map(|n| a.proof(n)).collect::<Vec<_>>());
    let results = join_all(proofs.iter().map(|proof| a.spend(proof))).await;
    assert!(results.iter().all(|result| *result == Ok(FRESH)));
    assert!(calls() - before < 50, "{}", calls() - before);
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_newer_format_is_refused_and_left_alone() {
    let mut rig = Rig::single().await;
    let [a, _] = rig.pair().await;
    rig.server().order("HSET toolgate:{570}:proofs:state format 2");
    assert_eq!(a.spend(&a.proof(1)).await, Err(StoreUnavailable));
    rig.server().order("HSET toolgate:{570}:proofs:state format 1");
    assert_eq!(a.spend(&a.proof(1)).await, Ok(FRESH));
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn prefixes_and_databases_keep_fleets_apart() {
    let mut rig = Rig::single().await;
    let url = rig.server().url();
    let mut fleets = Vec::new();
    for store in [json!({}), json!({"prefix": "two"}), json!({"url": format!("{url}/3")})] {
        rig.world.set("/store", store);
        fleets.push(rig.open(&fleets.len().to_string()));
    }
    for fleet in &fleets {
        fleet.ready().await;
        assert_eq!(fleet.spend(&fleet.with_nonce(fleet.proof(1))).await, Ok(FRESH));
        assert_eq!(fleet.write("bot", 1, json!(1)).await, Ok(true));
    }
}
