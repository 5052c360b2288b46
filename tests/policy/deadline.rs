//! `policy.timeout` counts evaluation, and not waiting.

use std::sync::Arc;
use std::time::Instant;

use serde_json::json;

use crate::{judged, world};

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn waiting_for_a_thread_does_not_count_toward_the_timeout() {
    let mut world =
        world("deny contains 1 if { some n in numbers.range(1, input.arguments.n); n < 0 }");
    let arguments = r#"{"n": 2000}"#;
    let snapshot = world.set("/policy", json!({"cache": false, "timeout": "1m"})).snapshot();
    let started = Instant::now();
    assert_eq!(judged(&snapshot, arguments).await, "allow");

    // The timeout is ample for one evaluation, and far less than all of them take together.
    let timeout = format!("{}ms", 8 * (started.elapsed().as_millis() + 1));
    let snapshot = Arc::new(world.set("/policy", json!({"timeout": timeout})).snapshot());
    let calls = (0..96).map(|_| {
        let snapshot = Arc::clone(&snapshot);
        tokio::spawn(async move { judged(&snapshot, arguments).await })
    });
    for call in calls.collect::<Vec<_>>() {
        assert_eq!(call.await.unwrap(), "allow");
    }
}
