//! `toolgate bench`.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::starter::{BOT, CONFIG, Starter, assert_has};
use crate::support::World;
use crate::support::process::{BINARY, Output, Sidecar, run, toolgate};
use crate::support::servers::Authority;

const SEARCH: &str = "--tool acme:crm:search_customers";

fn bench(starter: &Starter, words: &str) -> Output {
    starter.run(&format!("bench --duration 300ms {words}"))
}

#[track_caller]
fn report(output: Output) -> Value {
    let report: Value = serde_json::from_str(&output.succeeded()).unwrap();
    let micros = |name: &str| report["latency_micros"][name].as_f64().unwrap();
    assert!(micros("p50") > 0.0 && ["p50", "p90", "p99", "p999", "max"].map(micros).is_sorted());
    report
}

#[test]
fn it_measures_a_config_and_touches_nothing_of_the_operators() {
    // The issuer's keys cannot be had, every proof needs a nonce, and the port and the store are not to be used.
    let starter = Starter::edited("jwks_file: dev/jwks.json", "require_nonce: true");
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    starter.edit("127.0.0.1:9191", &address.to_string());
    starter.edit("https://dev.toolgate.invalid", &format!("http://{address}"));
    starter.edit("", &format!("store: redis://{address}\n"));
    let temporary = tempfile::tempdir().unwrap();
    let files = || fs::read_dir(starter.path()).unwrap().map(|file| file.unwrap().file_name());
    let before: BTreeSet<_> = files().collect();

    let words = format!("bench --json --duration 300ms {BOT} {SEARCH}");
    let mut command = Command::new(BINARY);
    command.current_dir(starter.path()).env("TMPDIR", temporary.path()).args(words.split(' '));
    let output = run(&mut command);
    assert_has(&output.err, "sending checks to 127.0.0.1:");
    let report = report(output);
    assert_eq!((&report["proofs"], &report["target"]), (&json!(true), &Value::Null));
    let steps = report["steps"].as_array().unwrap();
    assert!(steps.len() == 4 && steps.iter().all(|step| step["micros"].as_f64().unwrap() > 0.0));

    assert_eq!(before, files().collect());
    assert_eq!(fs::read_dir(temporary.path()).unwrap().count(), 0);
    taken.set_nonblocking(true).unwrap();
    assert!(taken.accept().is_err(), "the issuer or the store was called");
}

#[test]
fn it_takes_each_binding_a_real_token_and_a_rest_call() {
    let starter = Starter::new();
    starter.write("bot.pem", Authority::new().issue("bot").pem);
    let token = starter.run(&format!("token {BOT} --dpop-key bot.key")).succeeded();
    let person = "--role stoa.consumer --tenant acme --team support";
    for (caller, proofs) in [
        (format!("{BOT} --cert bot.pem --no-cache"), false),
        (format!("{BOT} --cert bot.pem --dpop-key bot.key --in-flight 8"), true),
        (format!("{person} --bearer"), false),
        (format!("--token {token} --dpop-key bot.key"), true),
    ] {
        assert_eq!(report(bench(&starter, &format!("--json {SEARCH} {caller}")))["proofs"], proofs);
    }

    let mut world = World::new();
    world.set("/servers/0", json!({"protocol": "rest", "api": "acme:crm"}));
    world.set("/servers/0", json!({"match": {"path": "/rewritten"}}));
    world.set("/catalog/apis/0/tools/search", json!({"route": "GET /customers"}));
    let words = "bench --duration 300ms --client bot --role stoa.agent --request";
    let text = toolgate(world.dir.path(), words, &["GET /customers?name=a"]).succeeded();
    for piece in ["checks allowed", "p99.9", "entitle and policy"] {
        assert_has(&text, piece);
    }
}

#[tokio::test]
async fn a_running_gate_allows_every_check_that_is_counted() {
    for listen in ["127.0.0.1:0", "unix:gate.sock"] {
        let mut world = World::new();
        world.set("/listen", json!({"ext_authz": listen}));
        world.write("issuer.key", world.issuer.pem());
        let sidecar = Sidecar::start(&world, &[]).await;
        let words = format!(
            "bench --json --duration 500ms --rate 40 --target {} --issuer-key issuer.key \
             --client bot --role stoa.agent --tool acme:crm:search --source-ip 192.0.2.7",
            sidecar.ext_authz
        );
        let report = report(toolgate(world.dir.path(), &words, &[]));
        assert_eq!(report["steps"], json!([]));
        let checks = report["checks"].as_u64().unwrap() as usize;
        let audit = world.read("audit.jsonl");
        let allowed = audit.lines().filter(|line| line.contains(r#""allow""#));
        assert!(allowed.clone().all(|line| line.contains("192.0.2.7")));
        assert!((1..=20).contains(&checks) && allowed.count() > checks, "{report}");
    }
}

#[test]
fn a_call_that_does_not_pass_is_not_measured() {
    let starter = Starter::new();
    let fails = |words: String, code, cause: &str| {
        let output = starter.run(&format!("bench {words}"));
        assert_eq!((output.code, &*output.out), (code, ""), "{words}");
        assert_has(&output.err, cause);
    };
    let export = format!("{BOT} --tool acme:crm:export_customers");
    fails(export.clone(), 1, "refused with not_whitelisted");
    fails(format!("{BOT} --tool stoa_list_tools"), 1, "answered by the gate itself");
    fails(format!("{SEARCH} --token not.a.token"), 1, "refused with token_malformed");
    fails(format!("{BOT} {SEARCH} --time 2027-01-05T09:00:00Z"), 1, "`--time`");
    fails(format!("{BOT} {SEARCH} --target unix:gone.sock"), 1, "cannot reach unix:gone.sock");
    fails(format!("{BOT} {SEARCH} --duration 2m"), 2, "from 1ms to 1m");
    fails(format!("{BOT} {SEARCH} --rate 0"), 2, "--rate");

    let config = starter.read(CONFIG);
    starter.edit("", "tenants: {acme: {mode: shadow}}\n");
    fails(export, 1, "passed only because not_whitelisted is not enforced");

    starter.write(CONFIG, config);
    fs::create_dir(starter.path().join("state")).unwrap();
    let removed = json!({"version": 1, "clients": [{"issuer": "https://dev.toolgate.invalid", "client_id": "old-bot"}]});
    starter.write("state/agents.json", removed.to_string());
    fails(format!("--client old-bot --role stoa.admin {SEARCH}"), 1, "agent_removed");
}
