//! What the embedded store keeps under `state_dir`.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use serde_json::json;
use toolgate::denial::Reason::StoreUnavailable;
use toolgate::store::{AttestationUse, Registry, Store};

use crate::rig::Rig;

const REGISTRY: &str = include_str!("registry-format-1.jsonl");
const ATTESTATIONS: &str = include_str!("attestations-format-1.jsonl");

#[tokio::test]
async fn entries_and_attestations_outlive_a_restart() {
    let rig = Rig::embedded().await;
    let a = rig.open("a");
    let used = a.attestation("1");
    assert_eq!((a.attest(used).await, a.write("bot", 1, json!(1)).await), (Ok(true), Ok(true)));
    drop(a);
    let a = rig.open("a");
    assert_eq!(a.value("bot"), Some(json!(1)));
    assert_eq!((a.attest(used).await, a.write("bot", 1, json!(2)).await), (Ok(false), Ok(false)));
    for file in ["a/registry.jsonl", "a/attestations.jsonl"] {
        assert_eq!(rig.world.path(file).metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    drop(a);

    rig.clock.step(1000);
    let a = rig.open("a");
    assert_eq!(a.attest(a.attestation("2")).await, Ok(true));
    assert!(!rig.world.read("a/attestations.jsonl").contains(&used.id.to_string()));
    rig.clock.step(-1000);
    assert_eq!(a.attest(used).await, Ok(false));
}

#[tokio::test]
async fn format_1_is_read_with_its_last_line_cut_anywhere() {
    let rig = Rig::embedded().await;
    let torn = r#"{"v":1,"key":"torn","version":1,"value":"é","id":"torn","expires":1800000300}"#;
    for length in (0..torn.len()).step_by(7).chain([42]) {
        for (file, fixture) in [("registry", REGISTRY), ("attestations", ATTESTATIONS)] {
            let bytes = [fixture.as_bytes(), &torn.as_bytes()[..length]].concat();
            rig.world.write(&format!("a/{file}.jsonl"), bytes);
        }
        for is_first in [true, false] {
            let a = rig.open("a");
            assert_eq!(a.value("agent"), Some(json!({"tools": ["b"]})));
            assert_eq!((a.value("revoked"), a.value("torn")), (Some(json!(true)), None));
            assert_eq!(a.attest(a.attestation("spent")).await, Ok(false));
            let forgotten = AttestationUse { expires: 1_799_999_000, ..a.attestation("old") };
            assert_eq!(a.attest(forgotten).await, Ok(false));
            assert_eq!(a.attest(a.attestation("new")).await, Ok(is_first));
            assert_eq!(a.write("new", 1, json!(1)).await, Ok(is_first));
        }
    }
}

#[tokio::test]
async fn a_damaged_or_newer_journal_is_refused_and_left_alone() {
    let rig = Rig::embedded().await;
    for (line, cause) in [("{\"v\":1,\n", "restore it"), ("{\"v\":2}\n", "needs a newer toolgate")]
    {
        rig.world.write("a/registry.jsonl", [REGISTRY, line].concat());
        let error = Registry::open(&rig.world.path("a")).err().unwrap();
        assert!(error.contains("line 4") && error.contains(cause), "{error}");

        rig.world.write("b/attestations.jsonl", [line, ATTESTATIONS].concat());
        let b = rig.open("b");
        assert_eq!(b.attest(b.attestation("new")).await, Err(StoreUnavailable));
        assert_eq!(rig.world.read("b/attestations.jsonl"), [line, ATTESTATIONS].concat());
    }
}

#[tokio::test]
async fn a_last_line_with_unwritten_blocks_is_ignored() {
    let rig = Rig::embedded().await;
    for tail in ["\0\0\0", "\0\0\0true}\n"] {
        rig.world.write("a/registry.jsonl", [REGISTRY, tail].concat());
        rig.world.write("a/attestations.jsonl", [ATTESTATIONS, tail].concat());
        let a = rig.open("a");
        assert_eq!(a.value("revoked"), Some(json!(true)));
        assert_eq!(a.attest(a.attestation("spent")).await, Ok(false));
    }
    rig.world.write("a/registry.jsonl", ["\0\0\0true}\n", REGISTRY].concat());
    assert!(Registry::open(&rig.world.path("a")).is_err());
}

#[tokio::test]
async fn a_write_between_config_load_and_lock_is_not_missed() {
    let rig = Rig::embedded().await;
    let first = rig.open("a");
    let mut settings = rig.world.snapshot().settings.store;
    settings.state_dir = rig.world.path("a");
    let registry = Arc::new(Registry::open(&settings.state_dir).unwrap());
    let error = Store::open(&settings, Arc::clone(&registry), &rig.clock).err().unwrap();
    assert!(error.contains("in use by another toolgate process"), "{error}");

    assert_eq!(first.write("bot", 1, json!("revoked")).await, Ok(true));
    drop(first);
    let second = Store::open(&settings, registry, &rig.clock).unwrap();
    assert_eq!(second.registry.get("bot").unwrap().value, "revoked");
}

#[tokio::test]
async fn replaced_entries_do_not_grow_the_journal_without_end() {
    let rig = Rig::embedded().await;
    let a = rig.open("a");
    for version in 1..=1100 {
        assert_eq!(a.write("bot", version, json!(version)).await, Ok(true));
    }
    assert!(rig.world.read("a/registry.jsonl").lines().count() < 200);
    drop(a);
    assert_eq!(rig.open("a").value("bot"), Some(json!(1100)));
}
