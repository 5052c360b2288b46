//! The audit log reveals no argument, shows lost lines, and survives a power cut.

use serde_json::{Value, json};
use toolgate::base::crypto::Digest;

use crate::deployment::{Deployment, Frontend, enable_portal};
use crate::support::process::{Output, Sidecar, toolgate};
use crate::support::{Draft, World};

const LOG: &str = "audit.jsonl";

fn search_by_pin() -> Draft {
    Draft::agent().tool("acme:crm:search", json!({"pin": 123_456}))
}

fn read_secret_uri() -> Draft {
    Draft::agent().rpc("resources/read", json!({"uri": "crm://customers/1?key=s3cret"}))
}

fn compute_plain_digest() -> String {
    Digest::of(br#"{"pin":123456}"#).to_string()
}

fn run_command(world: &World, words: &str) -> Output {
    toolgate(world.dir.path(), words, &[])
}

fn list_keyed_digests(world: &World) -> Vec<String> {
    let lines = world.audit();
    lines.iter().filter_map(|line| Some(line["arguments_hmac"].as_str()?.to_owned())).collect()
}

async fn stop_sidecar(mut sidecar: Sidecar, signal: &str) {
    sidecar.process.signal(signal);
    sidecar.process.exit().await;
}

/// Returns the directory of a stopped process whose log has at least three lines.
async fn write_log() -> World {
    let deployment = Deployment::start(World::new(), Frontend::Proxy).await;
    for _ in 0..3 {
        assert_eq!(deployment.send(search_by_pin()).await.reason(), "forwarded");
    }
    stop_sidecar(deployment.sidecar, "TERM").await;
    deployment.world
}

fn remove_last_line(log: &str) -> &str {
    &log[..=log.trim_end().rfind('\n').unwrap()]
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn no_log_reveals_an_argument_or_a_query() {
    for frontend in Frontend::ALL {
        let mut world = enable_portal(World::new());
        world.set("/catalog/apis/0", json!({"resources": ["crm://customers/*?key=*"]}));
        world.set("/agents/0", json!({"tools": ["acme:crm:*", "crm://customers/*?key=*"]}));
        world.write(
            "policy.rego",
            "package toolgate\nallow := true\nrequire_approval if input.arguments.pin\nrequire_approval if not input.arguments.pin",
        );
        let deployment = Deployment::start(world, frontend).await;
        for draft in [search_by_pin(), read_secret_uri()] {
            let response = deployment.send(draft.clone()).await;
            assert_eq!(response.reason(), "approval_required");
            deployment.send(draft.without("authorization")).await;
        }
        let world = &deployment.world;
        assert_eq!(world.audit().iter().filter(|line| line["kind"] == "approval").count(), 2);
        let logs = world.read(LOG) + &deployment.read_log();
        for secret in ["s3cret", ":123456", &compute_plain_digest()] {
            assert!(!logs.contains(secret), "{secret} in {logs}");
        }
        assert!(logs.contains(r#""uris":["crm://customers/1"]"#));
        let expected = run_command(world, r#"audit digest {"pin":123456}"#).succeeded();
        let approval = world.audit().into_iter().find(|line| line["kind"] == "approval");
        assert_eq!(approval.unwrap()["arguments_hmac"], expected.trim());
    }
}

#[tokio::test]
async fn the_arguments_key_survives_a_restart_and_is_shared_only_through_the_key_file() {
    for key_file in [Value::Null, json!("audit.key")] {
        let mut digests = Vec::new();
        for _ in 0..2 {
            let mut world = World::new();
            world.set("/audit", json!({"key_file": key_file})).write("audit.key", "k".repeat(32));
            let mut deployment = Deployment::start(world, Frontend::Proxy).await;
            deployment.send(search_by_pin()).await;
            deployment.restart("KILL").await;
            deployment.send(search_by_pin()).await;
            let mut distinct = list_keyed_digests(&deployment.world);
            distinct.dedup();
            assert_eq!(distinct.len(), 1);
            digests.extend(distinct);
        }
        assert_eq!(digests[0] == digests[1], key_file.is_string());
    }
}

#[tokio::test]
async fn audit_arguments_records_the_plain_digest_and_the_query() {
    let mut world = World::new();
    world.set("/audit", json!({"arguments": true}));
    let deployment = Deployment::start(world, Frontend::Proxy).await;
    deployment.send(search_by_pin()).await;
    deployment.send(read_secret_uri()).await;
    let log = deployment.world.read(LOG);
    assert!(log.contains(&compute_plain_digest()) && log.contains("?key=s3cret"), "{log}");
}

#[test]
fn a_damaged_arguments_key_is_an_error() {
    let world = World::new();
    for contents in ["", r#"{"version":2,"key":"AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"}"#] {
        world.write("state/audit-arguments.key", contents);
        let output = run_command(&world, "audit digest {}");
        assert!(output.err.contains("is not a key file of version 1"), "{}", output.err);
    }
}

#[tokio::test]
async fn verify_fails_on_an_emptied_truncated_or_replaced_log() {
    let world = write_log().await;
    let log = world.read(LOG);
    assert!(
        !run_command(&world, "audit verify audit.jsonl").succeeded().contains("no head record")
    );
    let other_log = write_log().await.read(LOG);
    let absolute_path = world.path(LOG).display().to_string();
    for (contents, cause) in [
        ("", "no lines"),
        ("\r\n", "no lines"),
        (remove_last_line(&log), "cut from the end"),
        (&other_log, "was replaced"),
    ] {
        world.write(LOG, contents);
        for output in [
            run_command(&world, "audit verify audit.jsonl --allow-crashes"),
            toolgate(&world.path("state"), "audit verify", &[&absolute_path]),
        ] {
            assert!(output.code == 1 && output.out.contains(cause), "{cause}: {}", output.out);
        }
    }
    assert_eq!(run_command(&world, "audit verify -").code, 1);

    world.write("copy.jsonl", remove_last_line(&log));
    assert!(run_command(&world, "audit verify copy.jsonl").succeeded().contains("no head record"));
    let state_files = std::fs::read_dir(world.path("state")).unwrap();
    let mut names = state_files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let head_file = names.find(|name| name.ends_with(".head")).unwrap();
    let words = format!("audit verify copy.jsonl --head-file state/{head_file}");
    assert_eq!(run_command(&world, &words).code, 1);
}

#[tokio::test]
async fn verify_fails_on_an_unclosed_earlier_chain() {
    for (signal, expected_code) in [("TERM", 0), ("KILL", 1)] {
        let mut world = World::new();
        world.set("/audit", json!({"file": null}));
        let mut deployment = Deployment::start(world, Frontend::Proxy).await;
        deployment.send(search_by_pin()).await;
        deployment.sidecar.process.signal(signal);
        deployment.sidecar.process.exit().await;
        let first_chain = deployment.world.read("toolgate.out");
        deployment.sidecar = Sidecar::start(&deployment.world, &[]).await;
        deployment.send(search_by_pin()).await;
        let world = &deployment.world;
        world.write("collected.jsonl", first_chain + &world.read("toolgate.out"));
        assert_eq!(run_command(world, "audit verify collected.jsonl").code, expected_code);
        run_command(world, "audit verify collected.jsonl --allow-crashes").succeeded();
    }
}

#[tokio::test]
async fn nul_bytes_after_a_power_cut_are_recorded_and_do_not_prevent_a_start() {
    let nul_bytes = "\0".repeat(5000);
    for (before, after, loses_a_line) in [
        ("", "", false),
        (r#"{"v"#, "", false),
        ("", "\n", false),
        (r#"{"v":1,"ti"#, "end of a line\"}\n", true),
    ] {
        let world = write_log().await;
        let log = world.read(LOG);
        let kept = if loses_a_line { remove_last_line(&log) } else { &log };
        world.write(LOG, [kept, before, &nul_bytes, after].concat());
        let deployment = Deployment::start(world, Frontend::Proxy).await;
        assert_eq!(deployment.send(search_by_pin()).await.reason(), "forwarded");

        let world = &deployment.world;
        let torn = &world.audit()[kept.lines().count()];
        assert_eq!([&torn["kind"], &torn["text"]], ["torn", &[before, after].concat()]);
        assert_eq!(torn["nul_bytes"], 5000);
        assert_eq!(torn["lost_lines"].as_u64(), loses_a_line.then_some(1));
        assert_eq!(run_command(world, "audit verify audit.jsonl").code, i32::from(loses_a_line));
        run_command(world, "audit verify audit.jsonl --allow-crashes").succeeded();
    }
}

#[tokio::test]
async fn a_log_of_nul_bytes_alone_starts_but_another_binary_file_is_left_unchanged() {
    let world = World::new();
    world.write(LOG, "\0\0\0 ftypisom");
    assert!(run_command(&world, "serve").err.contains("does not end with a line of toolgate's"));
    assert_eq!(world.read(LOG), "\0\0\0 ftypisom");

    world.write(LOG, "\0".repeat(100));
    stop_sidecar(Sidecar::start(&world, &[]).await, "TERM").await;
    crate::support::eventually("the damage is recorded", async || !world.read(LOG).is_empty())
        .await;
    assert_eq!(world.audit()[0]["nul_bytes"], 100);
}
