//! The official conformance suite sees the same server with toolgate in between.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use crate::site::{Door, Site, Upstream, said};
use crate::support::eventually;
use crate::support::node::{McpClient, node};
use crate::support::process::run;

through_both_doors!(every_check_ends_as_it_does_without_the_gate, a_broken_off_stream_resumes);

const SERVER: &str = "conformance_server.ts";

/// Their details hold addresses, session ids, or which side refused.
const VARYING: [&str; 4] = [
    "server-initialize",
    "server-sse-streams-functional",
    "localhost-host-valid-accepted",
    "localhost-host-rebinding-rejected",
];

/// The status and the details of every check of every server scenario.
fn checks(url: &str, token: &str, results: &Path) -> BTreeMap<String, Value> {
    let mut suite = node("conformance.ts");
    suite.args(["server", "--suite", "all", "--url", url, "--output-dir"]).arg(results);
    run(suite.env("TOKEN", token)).succeeded();

    let mut checks = BTreeMap::new();
    for scenario in results.read_dir().unwrap() {
        let file = std::fs::read(scenario.unwrap().path().join("checks.json")).unwrap();
        let all: Vec<Value> = serde_json::from_slice(&file).unwrap();
        for check in all.iter().filter(|check| check["status"] != "INFO") {
            let id = check["id"].as_str().unwrap();
            let details = (!VARYING.contains(&id)).then_some(&check["details"]);
            checks.insert(id.to_owned(), json!([check["status"], details]));
        }
    }
    checks
}

async fn every_check_ends_as_it_does_without_the_gate(door: Door) {
    let (upstream, world) = Upstream::imported(SERVER, &[]).await;
    let site = Site::start(door, world, upstream.address, None).await;

    let direct = checks(&upstream.url(), "", &site.world.path("direct"));
    assert_eq!(direct.values().filter(|check| check[0] == "SUCCESS").count(), 44);
    let before = site.audited("deny", "reason").len();
    let guarded = checks(&site.url, &site.token("bob"), &site.world.path("guarded"));
    assert_eq!(guarded, direct);
    // The rebinding check's foreign `Host` is refused by the gate before the server can do it.
    assert_eq!(site.audited("deny", "reason")[before..], ["server_unknown"]);

    // Envoy does not show the gate the answer to an ordinary call.
    if door == Door::Envoy {
        return;
    }
    eventually("the one tool that failed has that outcome", async || {
        let log = site.world.audit();
        let call = log.iter().find(|line| line["tool"] == "acme:demo:test_error_handling");
        let failed = log.iter().filter(|line| line["tool_error"] == true);
        failed.map(|line| &line["id"]).eq([&call.unwrap()["id"]])
    })
    .await;
}

/// The suite's own scenario for this announces a revision in which servers keep the stream open.
async fn a_broken_off_stream_resumes(door: Door) {
    let (upstream, world) = Upstream::imported(SERVER, &[]).await;
    let site = Site::start(door, world, upstream.address, None).await;
    let mut client = McpClient::connect(json!({"url": site.url, "token": site.token("bob")})).await;
    assert_eq!(said(&client.call("test_reconnection", json!({})).await), r#""resumed""#);
    eventually("a second GET, beside the standing one, shows that it was resumed", async || {
        site.audited("allow", "method").iter().filter(|method| *method == "GET").count() >= 2
    })
    .await;
}
