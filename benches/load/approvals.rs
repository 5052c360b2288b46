//! Granted and attested calls, and the inbox, with many grants in force.

use std::time::Instant;

use serde_json::{Value, json};
use toolgate::identity::jws::Algorithm;

use crate::calls::{Ask, Calls};
use crate::people::{Admin, one_of, with_portal};
use crate::rounds::{compare, millis, ranged};
use crate::servers::Server;
use crate::setup::Setup;
use crate::work::{ATTESTER, Work};
use crate::{sized, table};

pub async fn measure() {
    let (admin, work) = Admin::with_work();
    let start = async |setup| Server::toolgate(&work, setup).await;
    let (plain, empty) = (start(work.setup()).await, start(with_attester(&work)).await);
    let (full, grants) = (start(with_attester(&work)).await, sized(100_000, 500));

    let (before, started) = (full.megabytes("VmRSS"), Instant::now());
    admin.grant(&full, grants).await;
    let added = full.megabytes("VmRSS") - before;
    println!(
        "\n{grants} session grants took {:.1} s to ask for and give, and {added:.0} MB: {:.1} kB each.",
        started.elapsed().as_secs_f64(),
        added * 1e3 / grants as f64
    );

    let ordinary = one_of(grants, false);
    compare(&[
        (&full, ordinary.named("Ordinary, with the grants in force")),
        (&full, one_of(grants, true).named("Granted, spread over all grants")),
        (&empty, ordinary.named("Ordinary, with a portal and no grants")),
        (&plain, ordinary.named("Ordinary, without a portal")),
        (&empty, Calls { name: "Attested, ES256", ask: Ask::Attested, count: 2000, ..ordinary }),
    ])
    .await;

    table(1, "The inbox | ms to open (range)");
    let mut client = admin.client(&full);
    time("`GET /api/approvals`, 50 entries", async || {
        let page: Value =
            client.get(&["approvals"], &[("status", "requested,granted")]).await.unwrap();
        assert_eq!(page["approvals"].as_array().unwrap().len(), 50);
    })
    .await;
    time("The same for `status=requested`, of which there are none", async || {
        let page: Value = client.get(&["approvals"], &[("status", "requested")]).await.unwrap();
        assert_eq!(page["approvals"], json!([]));
    })
    .await;
    let mut tab = admin.sign_in(&full).await;
    time("The page", async || {
        let page = tab.get("/approvals").await;
        assert!(page.status == 200 && page.body.contains("agent-"), "{page:?}");
    })
    .await;
}

async fn time(name: &str, mut open: impl AsyncFnMut()) {
    let mut times = Vec::new();
    for _ in 0..sized(21, 3) {
        let started = Instant::now();
        open().await;
        times.push(millis(started.elapsed()));
    }
    println!("| {name} | {} |", ranged(times, 1));
}

fn with_attester(work: &Work) -> Setup {
    let tools = Value::from_iter((0..10).map(|tenant| format!("tenant{tenant}:*:*")));
    let attester = json!({"issuer": ATTESTER, "jwks_file": "attester.json", "tools": tools});
    with_portal(work.setup())
        .set("", json!({"attesters": [attester]}))
        .file("attester.json", work.key_set([Algorithm::Es256]))
}
