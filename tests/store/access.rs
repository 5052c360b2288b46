//! TLS, passwords and permissions, and what the real binary logs when they are wrong.

use std::net::{SocketAddr, TcpListener};

use serde_json::{Value, json};

use crate::rig::{FRESH, Rig};
use crate::support::process::Sidecar;
use crate::support::servers::Authority;
use crate::support::{World, eventually};
use crate::valkey::Valkey;

/// The sidecar runs, is not ready, and logs the store's address and the cause.
async fn fails(world: &World, cause: &str) {
    let sidecar = Sidecar::start(world, &[]).await;
    let names_it = |line: &str| line.contains(cause) && line.contains(r#""store":"127."#);
    let mut log = String::new();
    eventually(cause, async || {
        log = world.read("toolgate.err");
        log.lines().any(names_it)
    })
    .await;
    assert!(!log.contains("hunter2"), "{log}");
    assert_eq!(sidecar.get("/readyz").await.0, 503);
    assert!(sidecar.get("/metrics").await.1.contains("toolgate_store_up 0"));
}

/// Uses each operation of each script.
async fn works(rig: &Rig) {
    let [a, b] = rig.pair().await;
    assert_eq!(a.spend(&a.proof(1)).await, Ok(FRESH));
    assert_eq!(a.take("session", "bob").await, Ok(true));
    assert_eq!(a.attest(a.attestation("1")).await, Ok(true));
    for text in ["requested", "granted"] {
        assert_eq!(a.edit(&[a.put("grant", text, &[("inbox", 1)])]).await, Ok(true));
    }
    assert_eq!(b.listed("inbox", 2, 1).await, "granted");
    assert_eq!(a.write("bot", 1, json!(1)).await, Ok(true));
    b.learns("bot", json!(1)).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_password_comes_from_the_url_or_a_file_that_may_change() {
    let mut rig = Rig::on(vec![Valkey::start("--requirepass hunter2/@%").await]).await;
    let address = rig.server().address;
    fails(&rig.world, "needs a password").await;
    rig.world.set("/store", json!({"url": format!("redis://:hunter2@{address}")}));
    fails(&rig.world, "invalid username-password").await;
    rig.world.set("/store", json!({"url": format!("redis://:hunter2%2F%40%25@{address}")}));
    works(&rig).await;

    rig.world.write("password", "outdated\n");
    let url = rig.server().url();
    rig.world.set("/store", json!({"url": url, "password_file": "password"}));
    let c = rig.open("c");
    rig.world.write("password", "hunter2/@%\r\n");
    c.learns("bot", json!(1)).await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn the_manuals_permissions_are_enough() {
    let mut rig = Rig::cluster().await;
    let manual = include_str!("../../docs/store.md");
    let rule = manual.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    rig.servers.iter().for_each(|node| node.order(&rule.replace("PASSWORD", "hunter2")));
    let url = format!("redis://toolgate:hunter2@{}", rig.server().address);
    rig.world.set("/store", json!({"url": url}));
    works(&rig).await;
    let _sweeping = rig.open("a");
    rig.clock.step(1000);
    let proofs = async || rig.servers[0].ask::<usize>("ZCARD toolgate:{570}:proofs:spent") == 1;
    eventually("the proof is swept", proofs).await;

    rig.server().order("ACL SETUSER toolgate -info");
    fails(&rig.world, "info").await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_server_that_is_down_or_of_the_other_kind_is_named() {
    let mut rig = Rig::on(vec![Valkey::new("")]).await;
    fails(&rig.world, "refused").await;
    rig.server().run().await;
    fails(rig.world.set("/store", json!({"cluster": true})), "cluster support disabled").await;

    let mut rig = Rig::cluster().await;
    fails(
        rig.world.set("/store", json!({"url": rig.servers[1].url(), "cluster": false})),
        "set `cluster: true`",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_store_that_may_evict_is_reported() {
    let mut rig = Rig::single().await;
    let sidecar = Sidecar::start(&rig.world, &[]).await;
    eventually("it is up", async || sidecar.metric("toolgate_store_up").await == 1.0).await;
    assert!(sidecar.metric("toolgate_store_call_seconds_count").await > 0.0);
    assert_eq!(sidecar.metric("toolgate_store_evicts").await, 0.0);
    rig.server().order("CONFIG SET maxmemory 1gb maxmemory-policy allkeys-lru");
    rig.server().order("ACL SETUSER default -config");
    eventually("it shows", async || sidecar.metric("toolgate_store_evicts").await == 1.0).await;
    eventually("it warns", async || rig.world.read("toolgate.err").contains("noeviction")).await;
}

/// A server that demands a client certificate on a second port, and that port's address.
fn tls_server(authority: &Authority, cluster: bool) -> (Valkey, SocketAddr) {
    let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [plain, tls, bus] = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
    let files = "--tls-cert-file own.pem --tls-key-file own.key --tls-ca-cert-file ca.pem";
    let mut options = format!("--tls-port {} {files}", tls.port());
    if cluster {
        options += " --cluster-enabled yes --cluster-announce-ip 127.0.0.1";
        options += &format!(" --cluster-port {}", bus.port());
    }
    let (server, own) = (Valkey::at(plain, &options), authority.issue("valkey"));
    for (name, pem) in [("own.pem", own.pem), ("own.key", own.key_pem), ("ca.pem", authority.pem())]
    {
        std::fs::write(server.dir.path().join(name), pem).unwrap();
    }
    (server, tls)
}

fn tls_settings(world: &World, authority: &Authority, address: SocketAddr) -> Value {
    let client = authority.issue("client");
    world.write("ca.pem", authority.pem());
    world.write("client.pem", client.pem);
    world.write("client.key", client.key_pem);
    let url = format!("rediss://{address}");
    json!({"url": url, "ca_file": "ca.pem", "cert": "client.pem", "key": "client.key"})
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn tls_checks_both_sides() {
    let authority = Authority::new();
    let (mut server, address) = tls_server(&authority, false);
    server.run().await;
    let mut rig = Rig::on(vec![server]).await;
    let settings = tls_settings(&rig.world, &authority, address);
    rig.world.set("/store", settings.clone());
    works(&rig).await;

    rig.world.write("other.pem", Authority::new().pem());
    fails(rig.world.set("/store", json!({"ca_file": "other.pem"})), "invalid peer certificate")
        .await;
    rig.world.set("/store", settings);
    fails(rig.world.set("/store", json!({"cert": null, "key": null})), "cannot").await;
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_cluster_is_reached_over_tls() {
    let authority = Authority::new();
    let (nodes, addresses): (Vec<_>, Vec<_>) = (0..3).map(|_| tls_server(&authority, true)).unzip();
    let mut rig = Rig::on(Valkey::join(nodes).await).await;
    let settings = tls_settings(&rig.world, &authority, addresses[2]);
    rig.world.set("/store", settings);
    works(&rig).await;
}
