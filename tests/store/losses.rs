//! However a shared store loses data, nothing that was spent or revoked comes back.

use serde_json::json;
use toolgate::base::metrics;
use toolgate::denial::Reason;
use toolgate::store::{AttestationUse, Spend};

use crate::rig::{FAILOVER_SECONDS, FRESH, Proof, Replica, Rig, WARM_UP, expect};
use crate::support::eventually;
use crate::valkey::Valkey;

/// What a replica spends after the store's snapshot.
struct Spent {
    proofs: Vec<Proof>,
    attestation: AttestationUse,
}

impl Spent {
    /// Grants an approval, lets `snapshot` run, and then spends and revokes.
    async fn after(rig: &Rig, snapshot: impl FnOnce()) -> ([Replica; 2], Self) {
        let [a, b] = rig.pair().await;
        assert_eq!(a.edit(&[a.put("grant", "granted", &[("inbox", 1)])]).await, Ok(true));
        assert_eq!(a.write("bot", 1, json!("active")).await, Ok(true));
        snapshot();
        rig.clock.step(20);
        // As far ahead as is allowed.
        let made = a.now().unix() + 5;
        let proofs = (0..8).flat_map(|key| {
            [Proof { key, made, ..a.proof(1) }, a.with_nonce(Proof { key, ..a.proof(2) })]
        });
        let attestation = AttestationUse { issued_at: made, ..a.attestation("1") };
        let spent = Self { proofs: proofs.collect(), attestation };
        for proof in &spent.proofs {
            assert_eq!(a.spend(proof).await, Ok(FRESH));
        }
        assert_eq!(a.attest(attestation).await, Ok(true));
        assert_eq!(a.edit(&[a.put("grant", "consumed", &[])]).await, Ok(true));
        assert_eq!(a.write("bot", 2, json!("revoked")).await, Ok(true));
        ([a, b], spent)
    }

    /// It asks before it waits, so that no background task has had a turn.
    async fn stays_spent(&self, rig: &Rig, replica: &Replica) {
        for _ in 0..2 {
            for proof in &self.proofs {
                assert_ne!(replica.spend(proof).await, Ok(FRESH), "{proof:?}");
            }
            assert_ne!(replica.attest(self.attestation).await, Ok(true));
            assert_ne!(replica.edit(&[expect("grant", Some("granted"))]).await, Ok(true));
            replica.ready().await;
        }
        assert_ne!(replica.get("grant").await.unwrap(), Some("granted".into()));
        assert_eq!(replica.listed("inbox", 2, 10).await, "");
        let newcomer = rig.open(&format!("new at {}", rig.clock.now().unix()));
        eventually("it is current", async || newcomer.check_current().is_ok()).await;
        assert_eq!(newcomer.value("bot"), Some(json!("revoked")));

        // Clients recover with a nonce at once, and without one after a few seconds.
        newcomer.ready().await;
        for key in 0..8 {
            let proof = replica.with_nonce(Proof { key, ..replica.proof(rig.clock.now().unix()) });
            assert_eq!(newcomer.spend(&proof).await, Ok(FRESH));
        }
        // Replicas that have stopped are awaited for a minute.
        rig.clock.step(FAILOVER_SECONDS + WARM_UP);
        let id = format!("at {}", rig.clock.now().unix());
        assert_eq!(replica.spend(&replica.proof(&id)).await, Ok(FRESH));
        assert_eq!(replica.attest(replica.attestation(&id)).await, Ok(true));
    }
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn an_emptied_store() {
    let rig = Rig::single().await;
    let ([a, b], spent) = Spent::after(&rig, || {}).await;
    let mac = a.mac("purpose", b"text");
    rig.servers[0].order("FLUSHALL");
    assert_eq!(b.spend(&spent.proofs[0]).await, Ok(Spend::NeedsNonce));
    spent.stays_spent(&rig, &b).await;
    assert_eq!(rig.replica("c").await.mac("purpose", b"text"), mac);
    let metrics = metrics::render().unwrap();
    let resets = metrics.split("toolgate_store_resets_total{ledger=\"proofs\"} ").nth(1).unwrap();
    assert!(!resets.starts_with('0'));
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn any_one_key_that_goes() {
    let rig = Rig::single().await;
    let ([a, _], spent) = Spent::after(&rig, || {}).await;
    let keys: Vec<String> = rig.servers[0].ask("KEYS *");
    let keys: Vec<_> = keys.into_iter().filter(|key| !key.ends_with(":replicas")).collect();
    assert_eq!(keys.len(), 20);
    for key in keys.iter().filter(|key| !key.contains(":registry:") || key.ends_with("entries")) {
        assert_eq!(rig.servers[0].ask::<i64>(&format!("TTL {key}")), -1, "volatile-* spares it");
        rig.servers[0].order(&format!("DEL {key}"));
        assert_ne!(a.spend(&spent.proofs[0]).await, Ok(FRESH), "{key}");
        assert_eq!(a.attest(spent.attestation).await, Ok(false), "{key}");
    }
    spent.stays_spent(&rig, &a).await;
}

/// No replica lives through it, so the store alone must tell.
#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_restart_from_an_older_snapshot() {
    let mut rig = Rig::single().await;
    let (replicas, spent) = Spent::after(&rig, || rig.servers[0].order("SAVE")).await;
    drop(replicas);
    rig.server().restart().await;
    assert!(rig.server().ask::<usize>("DBSIZE") > 0);
    spent.stays_spent(&rig, &rig.replica("a").await).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_restart_from_a_log_that_lost_its_end() {
    let mut rig = Rig::on(vec![Valkey::start("--appendonly yes --appendfsync always").await]).await;
    let log = rig.servers[0].dir.path().join("appendonlydir/appendonly.aof.1.incr.aof");
    let mut older = Vec::new();
    let (replicas, spent) = Spent::after(&rig, || older = std::fs::read(&log).unwrap()).await;
    drop(replicas);
    rig.server().kill();
    std::fs::write(&log, older).unwrap();
    rig.server().run().await;
    assert!(rig.server().ask::<usize>("DBSIZE") > 0);
    spent.stays_spent(&rig, &rig.replica("a").await).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_rollback_within_one_process() {
    let rig = Rig::on(vec![Valkey::start("--enable-debug-command yes").await]).await;
    let ([a, b], spent) = Spent::after(&rig, || rig.servers[0].order("SAVE")).await;
    drop(b);
    rig.servers[0].order("DEBUG RELOAD NOSAVE");
    // Only a replica that saw the later state can tell, so it calls before a newcomer does.
    assert_eq!(a.write("another", 1, json!(1)).await, Ok(true));
    spent.stays_spent(&rig, &a).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_rollback_to_before_an_earlier_loss() {
    let rig = Rig::on(vec![Valkey::start("--enable-debug-command yes").await]).await;
    let ([a, b], spent) = Spent::after(&rig, || rig.servers[0].order("SAVE")).await;
    drop(b);
    rig.servers[0].order("FLUSHDB");
    assert_eq!(a.write("another", 1, json!(1)).await, Ok(true));
    a.ready().await;
    rig.servers[0].order("DEBUG RELOAD NOSAVE");
    assert!(rig.servers[0].ask::<bool>("HEXISTS toolgate:{570}:table:records :grant"));
    assert_eq!(a.write("a third", 1, json!(1)).await, Ok(true));
    spent.stays_spent(&rig, &a).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_former_primary_that_still_takes_writes() {
    let rig = Rig::on(vec![Valkey::start("--replica-read-only no").await]).await;
    let ([a, _], primary) = (rig.pair().await, Valkey::start("").await);
    follow(&rig.servers[0], &primary).await;
    assert_eq!(a.spend(&a.with_nonce(a.proof(1))).await, Err(Reason::StoreUnavailable));
    eventually("it is cut off", async || a.check_current().is_err()).await;
}

async fn follow(follower: &Valkey, leader: &Valkey) {
    follower.order(&format!("REPLICAOF {} {}", leader.address.ip(), leader.address.port()));
    eventually("it follows", async || follower.info("master_link_status") == "up").await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_promoted_standby_waits_for_the_replicas_of_the_former_primary() {
    for does_straggler_arrive in [true, false] {
        let (mut rig, standby) = (Rig::single().await, Valkey::start("").await);
        follow(&standby, &rig.servers[0]).await;
        let [a, straggler] = rig.pair().await;
        let count_heartbeats =
            |ledger| standby.ask::<usize>(&format!("ZCARD toolgate:{{570}}:{ledger}:replicas"));
        let is_replicated = async || ["proofs", "attestations"].map(count_heartbeats) == [2; 2];
        eventually("both replicas are known", is_replicated).await;
        standby.order("REPLICAOF NO ONE");
        rig.world.set("/store", json!({"url": standby.url()}));
        drop(a);
        let a = rig.replica("a").await;

        rig.clock.step(30);
        let (proof, attestation) = (a.proof(1), a.attestation("1"));
        assert_eq!(straggler.spend(&proof).await, Ok(FRESH));
        assert_eq!(straggler.attest(attestation).await, Ok(true));
        assert_eq!(a.spend(&proof).await, Ok(Spend::NeedsNonce));
        assert_eq!(a.attest(attestation).await, Ok(false));
        let with_nonce = a.with_nonce(a.proof(2));
        assert_eq!(a.spend(&with_nonce).await, Ok(FRESH));
        assert_eq!(straggler.spend(&with_nonce).await, Ok(Spend::NeedsNonce));

        drop(straggler);
        let mut replicas = vec![a];
        if does_straggler_arrive {
            replicas.push(rig.replica("b").await);
        } else {
            rig.clock.step(FAILOVER_SECONDS - 30);
        }
        let is_waiting = |ledger| {
            standby.ask::<bool>(&format!("HEXISTS toolgate:{{570}}:{ledger}:state wait_deadline"))
        };
        eventually("the wait ends", async || !is_waiting("proofs") && !is_waiting("attestations"))
            .await;
        let a = &replicas[0];
        assert_eq!(a.spend(&proof).await, Ok(Spend::NeedsNonce));
        rig.clock.step(WARM_UP);
        assert_eq!(a.spend(&a.proof(3)).await, Ok(FRESH));
        assert_eq!(a.attest(a.attestation("3")).await, Ok(true));
    }
}

/// The first process is the primary again in the end, with its scripts and its run id.
#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_failover_to_a_lagging_server_and_back() {
    let (rig, standby) = (Rig::single().await, Valkey::start("").await);
    let primary = &rig.servers[0];
    follow(&standby, primary).await;
    let (replicas, spent) = Spent::after(&rig, || standby.order("REPLICAOF NO ONE")).await;
    drop(replicas);
    follow(primary, &standby).await;
    primary.order("REPLICAOF NO ONE");
    assert!(primary.ask::<usize>("DBSIZE") > 0);
    spent.stays_spent(&rig, &rig.replica("a").await).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_store_that_evicts_and_forbids_config() {
    let options = "--maxmemory 8mb --maxmemory-policy allkeys-random";
    let rig = Rig::on(vec![Valkey::start(options).await]).await;
    let server = &rig.servers[0];
    server.order("ACL SETUSER default -config");
    let ([a, _], spent) = Spent::after(&rig, || {}).await;
    let filler = "x".repeat(200_000);
    for n in (0..2000).take_while(|_| server.ask("EXISTS toolgate:{570}:proofs:spent")) {
        server.order(&format!("SET {n} {filler}"));
    }
    assert!(!server.ask::<bool>("EXISTS toolgate:{570}:proofs:spent"));
    let fillers: Vec<String> = server.ask("KEYS [0-9]*");
    server.order(&format!("DEL {}", fillers.join(" ")));
    spent.stays_spent(&rig, &a).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn each_node_of_a_cluster() {
    let mut rig = Rig::cluster().await;
    let save = || rig.servers.iter().for_each(|node| node.order("SAVE"));
    let ([a, _], spent) = Spent::after(&rig, save).await;
    rig.servers[2].order("FLUSHALL");
    let mut answers = Vec::new();
    for proof in spent.proofs.iter().step_by(2) {
        answers.push(a.spend(proof).await.unwrap());
    }
    assert_eq!(answers, [[Spend::Replayed; 5].as_slice(), &[Spend::NeedsNonce; 3]].concat());
    for node in [1, 0] {
        rig.servers[node].restart().await;
        spent.stays_spent(&rig, &a).await;
    }
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_cluster_that_fails_over_from_the_node_in_the_url() {
    let mut rig = Rig::cluster().await;
    let mut standby = Valkey::node();
    standby.run().await;
    rig.servers.iter().for_each(|node| standby.meet(node));
    let id: String = rig.servers[0].ask("CLUSTER MYID");
    let replicate = format!("CLUSTER REPLICATE {id}");
    eventually("it replicates", async || standby.try_ask::<()>(&replicate).is_ok()).await;
    eventually("it follows", async || standby.info("master_link_status") == "up").await;
    let ([a, _], spent) = Spent::after(&rig, || {}).await;
    rig.servers[0].kill();
    standby.order("CLUSTER FAILOVER TAKEOVER");
    // For the replica that joins later.
    rig.world.set("/store", json!({"url": standby.url()}));
    spent.stays_spent(&rig, &a).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_switch_between_the_backends_reopens_nothing() {
    let mut rig = Rig::single().await;
    let [mut replica, _other] = rig.pair().await;
    let shared = json!({"url": rig.servers[0].url(), "timeout": "10s"});
    for (round, store) in [json!(null), shared, json!(null)].into_iter().enumerate() {
        let (proof, attestation) = (replica.proof(round), replica.attestation(&round.to_string()));
        assert_eq!(replica.spend(&proof).await, Ok(FRESH));
        assert_eq!(replica.attest(attestation).await, Ok(true));
        rig.world.set("", json!({"store": store}));
        for _restart in 0..2 {
            replica.close().await;
            replica = rig.replica("a").await;
            assert_eq!(replica.spend(&proof).await, Ok(Spend::NeedsNonce));
            assert_eq!(replica.attest(attestation).await, Ok(false));
        }
        rig.clock.step(WARM_UP);
    }
}
