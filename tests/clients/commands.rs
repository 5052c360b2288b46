//! toolgate's own client: `token`, `call` and `import`.

use serde_json::json;

use crate::site::{Door, Site, Upstream};
use crate::support::World;
use crate::support::process::toolgate;
use crate::support::servers::{Authority, Recorder};

through_both_doors!(
    call_and_import_reach_a_real_server,
    token_and_call_work_with_dpop_and_with_a_client_certificate,
);

async fn call_and_import_reach_a_real_server(door: Door) {
    let mut world = World::new();
    world.set("/agents/0", json!({"binding": "optional"}));
    let upstream = Upstream::crm(&mut world).await;
    let site = Site::start(door, world, upstream.address, None).await;
    let (url, token) = (&site.url, site.token("bot"));
    let run = |words: String| toolgate(site.world.dir.path(), &words, &["--token", &token]);

    assert!(run(format!(r#"call {url} search {{"query":"Bo"}}"#)).succeeded().contains("found Bo"));
    let imported = run(format!("import {url} --api acme:crm --json")).json();
    let schema = &imported[0]["tools"]["search"]["input_schema"];
    assert_eq!(schema["properties"]["query"]["type"], "string");
}

async fn token_and_call_work_with_dpop_and_with_a_client_certificate(door: Door) {
    let (mut world, authority) = (World::new(), Authority::new());
    world.set("/servers/0", json!({"separator": "__"}));
    let answer = r#"{"jsonrpc":"2.0","id":1,"result":{"from":"upstream"}}"#;
    let upstream = Recorder::start(|_| (200, answer.into())).await;
    let site = Site::start(door, world, upstream.address, Some(&authority)).await;
    let client = authority.issue("agent");
    site.world.write("issuer.key", site.world.issuer.pem());
    site.world.write("client.pem", client.pem);
    site.world.write("client.key", client.key_pem);
    // Off this thread, on which the recording upstream answers.
    let run = async |words: String| {
        let folder = site.world.dir.path().to_owned();
        tokio::task::spawn_blocking(move || toolgate(&folder, &words, &[])).await.unwrap()
    };

    for (bind, prove, without) in [
        ("--dpop-key new.key", "", "token_sent_as_bearer"),
        ("--cert client.pem", "--key client.key", "certificate_missing"),
    ] {
        let token = format!("token --key issuer.key --client bot --role stoa.agent {bind}");
        let token = run(token).await.succeeded();
        let call =
            format!("call {} acme__crm__search --json --ca clients.pem --token {token}", site.url);
        let called = run(format!("{call} {bind} {prove}")).await.json();
        assert_eq!(called["body"]["result"]["from"], "upstream");
        let request = upstream.requests.lock().unwrap().pop().unwrap();
        assert_eq!(request.header("x-toolgate-tool"), "acme:crm:search");
        let refused = run(call).await;
        assert_eq!((refused.code, &refused.json()["reason"]), (1, &json!(without)));
    }
}
