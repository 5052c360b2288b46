//! What one replica has seen holds on the other.

use futures_util::future::join_all;
use serde_json::json;

use crate::fleet::Fleet;
use crate::support::{Draft, World};
use crate::valkey::Valkey;

#[tokio::test]
#[ignore = "needs Envoy and Valkey: run tests/run"]
async fn a_proof_spent_on_one_is_refused_on_the_other_and_after_a_restart() {
    let valkey = Valkey::start("").await;
    let mut fleet = Fleet::start(World::new(), &valkey).await;
    let spent = fleet.sign(1, &Draft::agent()).await;
    assert_eq!(fleet.send_wire(0, &spent).await.reason(), "forwarded");
    assert_eq!(fleet.send_wire(1, &spent).await.reason(), "proof_replayed");

    let raced = fleet.sign(0, &Draft::agent()).await;
    let answers = join_all((0..40).map(|n| fleet.send_wire(n % 2, &raced))).await;
    let count = |reason| answers.iter().filter(|seen| seen.reason() == reason).count();
    assert_eq!((count("forwarded"), count("proof_replayed")), (1, 39));

    let unspent = fleet.sign(0, &Draft::agent()).await;
    fleet.restart(0).await;
    fleet.ready().await;
    assert_eq!(fleet.send_wire(0, &spent).await.reason(), "proof_replayed");
    assert_eq!(fleet.send_wire(0, &unspent).await.reason(), "forwarded");
}

#[tokio::test]
#[ignore = "needs Envoy and Valkey: run tests/run"]
async fn a_session_is_its_owners_on_both() {
    let valkey = Valkey::start("").await;
    // The session id comes from no response.
    let fleet = Fleet::start(World::with("inspect_responses: false"), &valkey).await;
    let owner = Draft::agent().header("mcp-session-id", "session-0123456789abcdef");
    let other = owner.clone().claims(json!({"sub": "another"}));
    assert_eq!(fleet.send(0, owner.clone()).await.reason(), "forwarded");
    for index in [1, 0] {
        assert_eq!(fleet.send(index, other.clone()).await.reason(), "session_foreign");
        assert_eq!(fleet.send(index, owner.clone()).await.reason(), "forwarded");
    }
    assert_eq!(fleet.send(1, other.without("mcp-session-id")).await.reason(), "forwarded");
}
