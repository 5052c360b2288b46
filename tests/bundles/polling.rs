//! A bundle at a URL, on the real binary.

use serde_json::json;

use crate::fixtures::*;
use crate::support::checks::Checks;
use crate::support::process::{Sidecar, toolgate};
use crate::support::{World, eventually};

struct Replica {
    sidecar: Sidecar,
    checks: Checks,
}

impl Replica {
    async fn start(world: &World) -> Self {
        let sidecar = Sidecar::start(world, &[]).await;
        Self { checks: Checks::connect(world, &sidecar).await, sidecar }
    }

    async fn stop(mut self) {
        self.sidecar.process.signal("TERM");
        self.sidecar.process.exit().await;
    }

    async fn check_refund(&self, world: &World, amount: u32) -> String {
        self.checks.send(world, build_refund_of(amount)).await.reason().to_owned()
    }

    async fn has_limit(&self, world: &World, max_amount: u32) -> bool {
        self.check_refund(world, max_amount).await == "forwarded"
            && self.check_refund(world, max_amount + 1).await == "policy_denied"
    }

    async fn wait_for_limit(&self, world: &World, max_amount: u32) {
        eventually("the bundle is active", async || self.has_limit(world, max_amount).await).await;
    }
}

fn create_polling_world(server: &BundleServer) -> World {
    let mut world =
        create_bundle_world(&format!("http://{}/moved?signature=presigned", server.address));
    world.set("/policy", json!({"bundle_poll_interval": "100ms", "bundle_token": "server-token"}));
    world
}

fn pack_revision(revision: &str, max_amount: u32) -> Option<Vec<u8>> {
    Some(pack(&build_entries(revision, max_amount)))
}

async fn wait_for_log(world: &World, text: &str) {
    eventually(text, async || world.read("toolgate.err").contains(text)).await;
}

async fn wait_for_stored_bundle(world: &World, server: &BundleServer) {
    let archive = server.state.lock().unwrap().archive.clone().unwrap();
    eventually("the bundle is stored", async || {
        std::fs::read(world.path("state/policy.bundle"))
            .is_ok_and(|stored| stored.ends_with(&archive))
    })
    .await;
}

#[tokio::test]
async fn new_bundle_replaces_the_policy_without_a_config_reload() {
    let server = BundleServer::start(pack_revision("r1", 50)).await;
    let world = create_polling_world(&server);
    let replica = Replica::start(&world).await;
    replica.wait_for_limit(&world, 50).await;
    eventually("the ETag is sent", async || server.count_responses(304) >= 2).await;
    assert_eq!(server.count_responses(200), 1);
    assert_eq!(server.state.lock().unwrap().authorization.as_deref(), Some("Bearer server-token"));
    assert_eq!(server.state.lock().unwrap().referer, None);

    server.publish(pack_revision("r2", 20));
    replica.wait_for_limit(&world, 20).await;
    assert_eq!(replica.check_refund(&world, 50).await, "policy_denied");
    assert_eq!(replica.sidecar.metric(r#"toolgate_config_reloads_total{result="ok"}"#).await, 0.0);
    replica.stop().await;

    let mut revisions: Vec<_> = world
        .audit()
        .iter()
        .filter_map(|line| Some(line["bundle_revision"].as_str()?.to_owned()))
        .collect();
    revisions.dedup();
    assert_eq!(revisions, ["r1", "r2"]);
    let output = world.read("toolgate.err")
        + &String::from_utf8_lossy(&std::fs::read(world.path("state/policy.bundle")).unwrap());
    assert!(!output.contains("presigned") && !output.contains("server-token"));
}

#[tokio::test]
async fn invalid_bundle_is_logged_and_the_last_good_one_stays_across_a_restart() {
    let server = BundleServer::start(pack_revision("r1", 50)).await;
    let world = create_polling_world(&server);
    let replica = Replica::start(&world).await;
    replica.wait_for_limit(&world, 50).await;

    let pack_entry =
        |name, contents: &str| Some(pack(&set_entry(build_entries("r2", 99), name, contents)));
    for (archive, cause) in [
        (
            pack_revision("r2", 99).map(|archive| archive[..archive.len() - 4].to_vec()),
            "truncated or corrupt",
        ),
        (pack_entry("../a.rego", "package toolgate"), "outside the bundle's root"),
        (
            pack_entry("/a.rego", "package toolgate\ndeny contains 1 if input.typo"),
            "never sets `input.typo`",
        ),
        (None, "status 503"),
    ] {
        server.publish(archive);
        wait_for_log(&world, cause).await;
        assert!(replica.has_limit(&world, 50).await, "{cause}");
        assert_eq!(replica.sidecar.metric("toolgate_policy_bundle_last_poll_ok").await, 0.0);
    }
    replica.stop().await;

    let replica = Replica::start(&world).await;
    assert!(replica.has_limit(&world, 50).await);
    assert_eq!(replica.sidecar.get("/readyz").await.0, 200);
}

#[tokio::test]
async fn replica_without_a_copy_denies_and_is_not_ready_until_the_first_download() {
    let server = BundleServer::start(None).await;
    let world = create_polling_world(&server);
    let replica = Replica::start(&world).await;
    assert_eq!(replica.check_refund(&world, 1).await, "policy_unavailable");
    let (status, body) = replica.sidecar.get("/readyz").await;
    assert!(status == 503 && body.contains("bundle"), "{status} {body}");

    // A file that is still being written can have the `ETag` of the finished one.
    server.state.lock().unwrap().etag = Some("same");
    server.publish(pack_revision("r1", 50).map(|archive| archive[..100].to_vec()));
    wait_for_log(&world, "truncated or corrupt").await;
    server.publish(pack_revision("r1", 50));
    replica.wait_for_limit(&world, 50).await;
    assert_eq!(replica.sidecar.get("/readyz").await.0, 200);
}

#[tokio::test]
async fn config_reload_keeps_the_active_policy_while_the_server_is_down() {
    let server = BundleServer::start(pack_revision("r1", 50)).await;
    let mut world = create_polling_world(&server);
    let replica = Replica::start(&world).await;
    replica.wait_for_limit(&world, 50).await;
    server.publish(None);

    let other_url = format!("http://{}/other.tar.gz", server.address);
    for (index, changes) in
        [json!({"cache": false}), json!({"bundle": other_url})].into_iter().enumerate()
    {
        world.set("/policy", changes);
        eventually("the reload is active", async || {
            replica.sidecar.metric(r#"toolgate_config_reloads_total{result="ok"}"#).await
                > index as f64
        })
        .await;
        assert!(replica.has_limit(&world, 50).await);
    }
    server.publish(pack_revision("r2", 20));
    replica.wait_for_limit(&world, 20).await;
}

#[tokio::test]
async fn stored_bundle_is_verified_again_at_start() {
    let server = BundleServer::start(pack_revision("r1", 50)).await;
    let mut world = create_polling_world(&server);
    let replica = Replica::start(&world).await;
    wait_for_stored_bundle(&world, &server).await;
    replica.stop().await;
    let is_loaded = |world: &World| world.snapshot().policy.unwrap().is_loaded();
    assert!(is_loaded(&world));

    let stored = std::fs::read(world.path("state/policy.bundle")).unwrap();
    assert!(stored.starts_with(br#"{"format":1,"url_sha256":""#));
    for (contents, expected) in [
        (stored[..stored.len() - 1].to_vec(), "truncated or corrupt"),
        (Vec::new(), "its header is corrupt"),
        ([br#"{"format":2"#, &stored[11..]].concat(), "it has format 2"),
    ] {
        world.write("state/policy.bundle", contents);
        assert!(!is_loaded(&world) && world.problems().contains(expected), "{}", world.problems());
    }

    world.write("state/policy.bundle", stored);
    write_key_pair(&world, "signer", &rcgen::PKCS_ECDSA_P256_SHA256);
    world.set("/policy", json!({"bundle_key_file": "signer.pem"}));
    assert!(!is_loaded(&world) && world.problems().contains("has no `.signatures.json`"));
    world.set("/policy", json!({"bundle_key_file": null, "bundle": "http://127.0.0.1:1/other"}));
    assert!(!is_loaded(&world));
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn unsigned_download_does_not_replace_a_signed_one() {
    let server = BundleServer::start(None).await;
    let mut world = create_polling_world(&server);
    world.set("/policy", json!({"bundle_key_file": "signer.pem"}));
    write_key_pair(&world, "signer", &rcgen::PKCS_RSA_SHA256);
    write_sources(&world, "r1", 50);
    run_opa(&world, "build -b src --signing-key signer.key");
    server.publish(std::fs::read(world.path("bundle.tar.gz")).ok());
    let replica = Replica::start(&world).await;
    replica.wait_for_limit(&world, 50).await;

    server.publish(pack_revision("r2", 99));
    wait_for_log(&world, "has no `.signatures.json`").await;
    assert!(replica.has_limit(&world, 50).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn explain_downloads_the_bundle_and_stores_nothing() {
    let server = BundleServer::start(pack_revision("r1", 50)).await;
    let world = create_polling_world(&server);
    let command = r#"explain --tool acme:crm:refund --subject bob --client web --tenant acme
                     --role stoa.consumer --arguments {"amount":51} --json"#;
    assert_eq!(toolgate(world.dir.path(), command, &[]).json()["reason"], "policy_denied");
    assert!(!world.path("state").exists());

    server.publish(None);
    let output = toolgate(world.dir.path(), command, &[]);
    assert!(output.code != 0 && output.err.contains("status 503"), "{}", output.err);
}
