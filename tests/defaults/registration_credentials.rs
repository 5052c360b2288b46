//! A retried write of RFC 7592 credentials never replaces newer ones.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::json;
use tokio::net::TcpStream;
use toolgate::base::clock::Clock;

use crate::deployment::{Deployment, Frontend, enable_portal};
use crate::support::servers::{Recorder, exchange};
use crate::support::{Draft, World, eventually};

async fn read_agent(deployment: &Deployment) {
    let admin = Draft::person("stoa.admin")
        .claims(json!({"sub": "root", "client_id": "portal", "aud": "https://gate.test"}))
        .request("GET", "https://gate.test/api/agents/helper");
    let wire = admin.wire(&deployment.world, Clock::system().now(), None);
    let connection = TcpStream::connect(deployment.sidecar.portal.unwrap()).await.unwrap();
    assert_eq!(exchange(Box::new(connection), &wire, false).await.unwrap().status, 200);
}

#[tokio::test]
async fn the_newest_token_is_stored_after_failed_writes() {
    // Issues a new token in each response: `token-0`, `token-1` and so on.
    let response_count = AtomicUsize::new(0);
    let issuer = Recorder::start(move |wire| {
        let number = response_count.fetch_add(1, Ordering::Relaxed);
        let client = json!({
            "client_id": "helper",
            "registration_client_uri": format!("http://{}/register/helper", wire.header("host")),
            "registration_access_token": format!("token-{number}"),
        });
        (200, client.to_string())
    })
    .await;
    let mut world = enable_portal(World::new());
    let registration = json!({"endpoint": format!("http://{}/register", issuer.address)});
    world.set("/issuers/0", json!({"allow_http": true, "registration": registration}));
    let mut deployment = Deployment::start(world, Frontend::Proxy).await;
    let application = json!({"tools": ["acme:crm:search"]});
    assert_eq!(deployment.post_as_admin("agents", application).await.status, 201);

    // The newest token is written directly in the first case, and by a retry in the second.
    for (failed_read_count, successful_read_count) in [(1, 1), (2, 0)] {
        // A new process opens the journal at its first write, which a directory then prevents.
        deployment.restart("TERM").await;
        let journal_lock = deployment.world.path("state/registry.lock");
        fs::remove_file(&journal_lock).unwrap();
        fs::create_dir(&journal_lock).unwrap();
        for _ in 0..failed_read_count {
            read_agent(&deployment).await;
        }
        // The retry that immediately follows a failure must fail too.
        tokio::time::sleep(Duration::from_millis(200)).await;
        fs::remove_dir(&journal_lock).unwrap();
        for _ in 0..successful_read_count {
            read_agent(&deployment).await;
        }
        let newest_token = format!("token-{}", issuer.count() - 1);
        let read_last_entry =
            || deployment.world.read("state/registry.jsonl").lines().last().unwrap().to_owned();
        eventually("the token is stored", async || read_last_entry().contains(&newest_token)).await;
        // Longer than the retry interval.
        tokio::time::sleep(Duration::from_millis(1500)).await;
        assert!(read_last_entry().contains(&newest_token), "{}", read_last_entry());
    }
}
