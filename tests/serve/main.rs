//! The real binary as a process: its listeners, signals, reloads and crashes.

#[path = "../support/mod.rs"]
mod support;

use std::collections::HashSet;
use std::io::Read;
use std::process::{Command, Stdio};

use envoy_types::pb::envoy::service::auth::v3::CheckRequest;
use futures_util::future::join_all;
use serde_json::json;
use support::checks::Checks;
use support::process::{BINARY, Process, Sidecar, run, toolgate};
use support::{Draft, World, eventually};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

fn person() -> Draft {
    Draft::person("stoa.consumer")
}

async fn health(checks: &Checks) -> ServingStatus {
    HealthClient::new(checks.channel.clone())
        .check(HealthCheckRequest::default())
        .await
        .unwrap()
        .into_inner()
        .status()
}

#[tokio::test]
async fn it_serves_checks_health_and_metrics_over_tcp_and_a_unix_socket() {
    for (address, workers) in [("127.0.0.1:0", "1"), ("unix:gate.sock", "2")] {
        let mut world = World::new();
        world.set("/listen", json!({"ext_authz": address}));
        let sidecar = Sidecar::start(&world, &["--workers", workers]).await;
        let checks = Checks::connect(&world, &sidecar).await;
        assert_eq!(checks.send(&world, person()).await.reason(), "forwarded");
        assert_eq!(checks.send(&world, person().without("authorization")).await.status, 401);

        assert_eq!(health(&checks).await, ServingStatus::Serving);
        assert_eq!(
            [
                sidecar.get("/healthz").await.0,
                sidecar.get("/readyz").await.0,
                sidecar.get("/").await.0
            ],
            [200, 200, 404]
        );
        for (series, value) in [
            (r#"toolgate_decisions_total{decision="allow",reason="allowed"}"#, 1.0),
            (r#"toolgate_decisions_total{decision="deny",reason="token_missing"}"#, 1.0),
            ("toolgate_check_duration_seconds_count", 2.0),
        ] {
            assert_eq!(sidecar.metric(series).await, value, "{series}");
        }
    }
}

#[tokio::test]
async fn a_check_that_cannot_be_read_is_a_denial_and_never_a_grpc_error() {
    let world = World::new();
    let sidecar = Sidecar::start(&world, &[]).await;
    let checks = Checks::connect(&world, &sidecar).await;
    assert_eq!(checks.check(CheckRequest::default()).await.unwrap().reason(), "check_invalid");
    assert_eq!(
        checks.send(&world, person().body(vec![b' '; 10 << 20])).await.reason(),
        "body_too_large"
    );

    let garbage = support::Wire {
        method: "POST".into(),
        host: "toolgate".into(),
        target: "/envoy.service.auth.v3.Authorization/Check".into(),
        headers: vec![("content-type".into(), "application/grpc".into())],
        body: vec![0, 0, 0, 0, 2, 0xff, 0xff],
    };
    let connection = tokio::net::TcpStream::connect(&sidecar.ext_authz).await.unwrap();
    assert!(
        support::servers::exchange(Box::new(connection), &garbage, true)
            .await
            .unwrap()
            .body
            .contains("check_invalid")
    );
}

#[tokio::test]
async fn the_server_flag_pins_every_check_and_envoy_may_not_contradict_it() {
    let world =
        World::with("servers: [{url: 'https://mcp.test/mcp'}, {url: 'https://other.test/mcp'}]");
    let sidecar = Sidecar::start(&world, &["--server", support::URL]).await;
    let checks = Checks::connect(&world, &sidecar).await;
    assert_eq!(checks.send(&world, person()).await.reason(), "forwarded");
    assert_eq!(
        checks.send(&world, person().to("https://other.test/mcp")).await.reason(),
        "server_unknown"
    );
    let mut check = toolgate::dev::sample::check_request("GET", ("other.test", "/mcp"), &[], b"");
    check
        .attributes
        .as_mut()
        .unwrap()
        .context_extensions
        .insert("server".into(), "https://other.test/mcp".into());
    assert_eq!(checks.check(check).await.unwrap().reason(), "server_not_pinned");
}

#[tokio::test]
async fn sigterm_drains_and_exits_zero() {
    let mut world = World::new();
    world.set("/listen", json!({"ext_authz": "unix:gate.sock", "drain_delay": "3s"}));
    let mut sidecar = Sidecar::start(&world, &[]).await;
    let checks = Checks::connect(&world, &sidecar).await;
    sidecar.process.signal("TERM");
    eventually("it reports not ready", async || {
        sidecar.get("/readyz").await == (503, "draining\n".into())
    })
    .await;
    eventually("gRPC health follows", async || health(&checks).await == ServingStatus::NotServing)
        .await;

    let answered = join_all((0..8).map(|_| checks.until_gone(&world))).await.concat();
    assert!(sidecar.process.exit().await.success() && !world.path("gate.sock").exists());
    assert!(!answered.is_empty());
    assert_eq!(world.audit().len(), answered.len(), "each check that it took was answered");
}

#[tokio::test]
async fn kill_9_loses_no_allowed_call_and_the_chain_goes_on() {
    let mut world = World::new();
    world.set("/listen", json!({"ext_authz": "unix:gate.sock"}));
    let mut allowed = Vec::new();
    for round in 1..=3 {
        let mut sidecar = Sidecar::start(&world, &[]).await;
        let checks = Checks::connect(&world, &sidecar).await;
        let kill = async {
            eventually("calls pass", async || {
                sidecar.metric("toolgate_check_duration_seconds_count").await
                    > 50.0 * f64::from(round)
            })
            .await;
            sidecar.process.0.kill().unwrap();
            sidecar.process.exit().await;
        };
        allowed.extend(
            tokio::join!(join_all((0..16).map(|_| checks.until_gone(&world))), kill).0.concat(),
        );
    }
    let mut sidecar = Sidecar::start(&world, &[]).await;
    sidecar.process.signal("TERM");
    sidecar.process.exit().await;

    let recorded: HashSet<_> =
        world.audit().iter().filter_map(|line| Some(line["id"].as_str()?.to_owned())).collect();
    assert!(allowed.len() > 200 && allowed.iter().all(|id| recorded.contains(id)));
    assert_eq!(
        toolgate(world.dir.path(), "audit verify audit.jsonl --json", &[]).json()["chains"],
        1
    );
}

#[tokio::test]
async fn a_blocked_pipe_refuses_calls_while_health_checks_answer() {
    let mut world = World::new();
    world.set("/audit", json!({"file": null, "timeout": "1s"}));
    let mut logs = String::new();
    for _ in 0..2 {
        let errors = std::fs::File::create(world.path("toolgate.err")).unwrap();
        let mut child = Command::new(BINARY)
            .args(["serve", "--workers", "1"])
            .current_dir(world.dir.path())
            .stdout(Stdio::piped())
            .stderr(errors)
            .spawn()
            .unwrap();
        let mut pipe = child.stdout.take().unwrap();
        let mut sidecar = Sidecar::adopt(Process(child), world.dir.path()).await;
        let checks = Checks::connect(&world, &sidecar).await;
        let some = || join_all((0..20).map(|_| checks.send(&world, person())));
        eventually("the pipe is full", async || {
            some().await.iter().any(|seen| seen.reason() == "audit_unavailable")
        })
        .await;
        assert_eq!([sidecar.get("/healthz").await.0, sidecar.get("/readyz").await.0], [200, 503]);
        eventually("gRPC health says so", async || {
            health(&checks).await == ServingStatus::NotServing
        })
        .await;

        let reader = std::thread::spawn(move || pipe.read_to_string(&mut logs).map(|_| logs));
        eventually("calls pass again", async || {
            checks.send(&world, person()).await.reason() == "forwarded"
        })
        .await;
        sidecar.process.signal("TERM");
        assert!(sidecar.process.exit().await.success());
        logs = reader.join().unwrap().unwrap();
    }
    let cut = logs.lines().filter(|line| !line.contains(r#""kind":"stop""#));
    for (text, is_cut) in [(cut.collect::<Vec<_>>().join("\n"), true), (logs, false)] {
        world.write("collected.jsonl", text);
        let output = toolgate(world.dir.path(), "audit verify collected.jsonl --json", &[]);
        assert_eq!((output.code, &output.json()["chains"]), (is_cut.into(), &json!(2)));
    }
}

#[tokio::test]
async fn edits_take_effect_while_serving_and_a_bad_one_changes_nothing() {
    let mut world = World::new();
    let sidecar = Sidecar::start(&world, &[]).await;
    let checks = Checks::connect(&world, &sidecar).await;
    let becomes = async |world: &World, reason: &str| {
        eventually(reason, async || checks.send(world, person()).await.reason() == reason).await
    };

    world.write("policy.rego", "package toolgate\nallow := false");
    becomes(&world, "policy_denied").await;
    world.write("policy.rego", "package toolgate\nallow := tru e");
    eventually("the bad edit shows", async || {
        sidecar.metric(r#"toolgate_config_reloads_total{result="failed"}"#).await == 1.0
    })
    .await;
    assert_eq!(sidecar.metric("toolgate_config_last_reload_ok").await, 0.0);
    assert!(world.read("toolgate.err").contains("policy.rego:2"));
    assert_eq!(checks.send(&world, person()).await.reason(), "policy_denied");

    world.write("policy.rego", "package toolgate\nallow := true");
    becomes(&world, "forwarded").await;
    world.set("", json!({"subscriptions": []}));
    becomes(&world, "subscription_missing").await;
    world.write("jwks.json", json!({"keys": [world.client.published()]}).to_string());
    becomes(&world, "token_key_unknown").await;
    assert_eq!(sidecar.metric("toolgate_config_last_reload_ok").await, 1.0);
}

#[tokio::test]
async fn what_stops_a_start_is_named() {
    let mut world = World::new();
    let serve = |world: &World, flags: &[&str]| {
        run(Command::new(BINARY).current_dir(world.dir.path()).arg("serve").args(flags))
    };
    let output = serve(&world, &["--server", "https://other.test/mcp"]);
    assert!(output.code == 1 && output.err.contains("is not in `servers`"), "{}", output.err);

    world.write("taken", "");
    world.set("", json!({"state_dir": "taken/state"}));
    assert!(serve(&world, &[]).err.contains("taken/state"));

    let busy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    world
        .set("", json!({"state_dir": null}))
        .set("/listen", json!({"admin": busy.local_addr().unwrap()}));
    assert!(
        serve(&world, &[])
            .err
            .contains(&format!("cannot listen on {}", busy.local_addr().unwrap()))
    );
}
