//! The alert rules and the dashboard, against real promtool and the real binary.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::{Value, json};
use toolgate::denial::{Class, Reason};

use crate::manifests::{Manifests, items, k8s};
use crate::support::checks::Checks;
use crate::support::peers::program;
use crate::support::process::{Sidecar, run};
use crate::support::servers::Recorder;
use crate::support::{Draft, World, eventually};
use crate::valkey::Valkey;

/// The rules, and the dashboard's queries, as the chart renders them.
fn rendered() -> (Value, Vec<String>) {
    let manifests = Manifests::helm(&["shared", "fleet"], "");
    let dashboard = manifests.file("toolgate.json");
    let targets = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"]));
    let queries =
        targets.map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "5m"));
    (manifests.spec("PrometheusRule").clone(), queries.collect())
}

fn words(text: &str) -> BTreeSet<&str> {
    text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').collect()
}

fn metrics(text: &str) -> impl Iterator<Item = &str> {
    words(text).into_iter().filter(|word| word.starts_with("toolgate_"))
}

fn promtool(world: &World, words: &str) {
    let mut promtool = Command::new(program("promtool/promtool"));
    run(promtool.args(words.split(' ')).current_dir(world.dir.path())).succeeded();
}

#[test]
#[ignore = "needs helm and promtool: run tests/run"]
fn each_alert_fires_on_its_trouble_and_none_without() {
    let (world, (rules, queries)) = (World::new(), rendered());
    let panels: Value = queries
        .iter()
        .enumerate()
        .map(|(number, query)| json!({"record": format!("q{number}"), "expr": query}))
        .collect();
    world
        .write("panels.yaml", json!({"groups": [{"name": "panels", "rules": panels}]}).to_string());
    world.write("rules.yaml", rules.to_string());
    promtool(&world, "check rules rules.yaml panels.yaml");

    // Each series when all is well, its alert, and the series in trouble: a start, and a step a minute.
    let rows = [
        (r#"up{job="toolgate"}"#, "1+0", "Down", "0+0"),
        (r#"toolgate_decisions_total{reason="allowed"}"#, "0+600", "", ""),
        (r#"toolgate_decisions_total{reason="store_unavailable"}"#, "0+1", "CannotDecide", "0+60"),
        (r#"toolgate_decisions_total{reason="proof_replayed"}"#, "0+1", "ProofsReplayed", "0+60"),
        ("toolgate_audit_stalls_total", "3+0", "AuditStalls", "0+1"),
        ("toolgate_store_up", "1+0", "StoreDown", "0+0"),
        ("toolgate_store_evicts", "0+0", "StoreEvicts", "1+0"),
        ("toolgate_store_journal_ok", "1+0", "StoreJournalFails", "0+0"),
        ("toolgate_config_last_reload_ok", "1+0", "ConfigNotInForce", "0+0"),
        (r#"toolgate_key_fetches_total{result="failed"}"#, "3+0", "KeyFetchesFail", "0+1"),
        (r#"toolgate_check_duration_seconds_bucket{le="0.1"}"#, "0+600", "SlowChecks", "0+500"),
        (r#"toolgate_check_duration_seconds_bucket{le="1"}"#, "0+600", "", ""),
        (r#"toolgate_check_duration_seconds_bucket{le="+Inf"}"#, "0+600", "", ""),
        (r#"toolgate_unenforced{mode="shadow",name="beta"}"#, "0+0", "NotEnforcing", "1+0"),
    ];
    let troubles: Vec<_> = rows.iter().map(|row| row.2).filter(|alert| !alert.is_empty()).collect();
    assert_eq!(troubles.len(), items(&rules["groups"][0]["rules"]).len());
    let test = |trouble: &str| {
        let minutes = if trouble == "NotEnforcing" { 7 * 24 * 60 + 5 } else { 45 };
        let series = rows.map(|(series, well, alert, ill)| {
            json!({"series": series, "values": format!("{}x{minutes}", if alert == trouble { ill } else { well })})
        });
        let firing = troubles.contains(&trouble).then(
            || json!({"labels": format!(r#"{{alertname="Toolgate{trouble}"}}"#), "value": 1}),
        );
        json!({"interval": "1m", "input_series": series, "promql_expr_test": [{
            "expr": r#"count by (alertname) (ALERTS{alertstate="firing"})"#,
            "eval_time": format!("{minutes}m"), "exp_samples": Vec::from_iter(firing),
        }]})
    };
    let tests: Value = troubles.iter().copied().chain(["none"]).map(test).collect();
    let file = json!({"rule_files": ["rules.yaml"], "evaluation_interval": "5m", "tests": tests});
    world.write("tests.yaml", file.to_string());
    promtool(&world, "test rules tests.yaml");
}

#[tokio::test]
#[ignore = "needs helm and Valkey: run tests/run"]
async fn each_metric_and_reason_that_they_name_exists() {
    let (rules, queries) = rendered();
    let (rules, queries) = (rules.to_string(), queries.join(" "));
    // One caller's share of the ledger is that caller's trouble.
    let failures = Reason::ALL.iter().filter(|reason| reason.class() == Class::Unavailable);
    let failures =
        failures.map(|reason| reason.code()).filter(|&code| code != "proof_share_exceeded");
    let (_, named) = rules.split_once(r#"reason=~\""#).unwrap();
    assert_eq!(words(named.split_once('\\').unwrap().0), failures.collect());

    let (valkey, no_keys) =
        (Valkey::start("").await, Recorder::start(|_| (500, String::new())).await);
    let mut world = World::with("tenants: {beta: {mode: shadow}}");
    world.set("", json!({"store": valkey.url()}));
    world.set(
        "/issuers/0",
        json!({"jwks_file": null, "jwks_uri": format!("http://{}", no_keys.address)}),
    );
    let sidecar = Sidecar::start(&world, &[]).await;
    Checks::connect(&world, &sidecar).await.send(&world, Draft::agent()).await;
    eventually("each alert's metric is served", async || {
        let served = sidecar.get("/metrics").await.1;
        let missing: Vec<_> =
            metrics(&rules).filter(|name| !words(&served).contains(name)).collect();
        println!("missing: {missing:?}");
        missing.is_empty()
    })
    .await;

    // Some of the dashboard's appear only with their first event.
    let mut grep = Command::new("grep");
    let declared =
        run(grep.args(["-rhoE", r#""toolgate_[a-z_]+","#]).arg(k8s("../src"))).succeeded();
    for name in metrics(&queries) {
        assert!(words(&declared).contains(name.trim_end_matches("_bucket")), "{name}");
    }
}
