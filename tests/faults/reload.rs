//! The config changes all the time.

use std::time::Duration;

use serde_json::json;

use crate::rounds;
use crate::site::Site;
use crate::support::{World, eventually};
use crate::traffic::{FORWARDED, Traffic, person};

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_reload_each_second() {
    const REFUND: &str = "a small refund";
    let site = Site::new(World::new()).await;
    let (gate, policy) = (site.start().await, site.world.read("policy.rego"));
    let traffic = Traffic::during(&site, async |traffic| {
        let mut each_second = tokio::time::interval(Duration::from_secs(1));
        for amount in (0..rounds()).map(|round| round % 100) {
            let refund = person().tool("acme:crm:refund", json!({"amount": amount}));
            let strict =
                format!("{policy}deny contains \"no\" if input.arguments.amount == {amount}");
            traffic.allow(REFUND, refund.clone());
            site.replace("policy.rego", &policy);
            tokio::join!(each_second.tick(), traffic.sees(REFUND, FORWARDED));

            // The gate has the opposite decision cached.
            site.replace("policy.rego", &strict);
            tokio::join!(each_second.tick(), traffic.sees(REFUND, "policy_denied"));
            traffic.forbid(REFUND, refund);

            site.replace("policy.rego", "package toolgate\ndefault allow := true\ndeny contains");
            let is_noticed = async || gate.metric("toolgate_config_last_reload_ok").await == 0.0;
            eventually("the bad edit is noticed", is_noticed).await;
            tokio::join!(each_second.tick(), traffic.sees(REFUND, "policy_denied"));
        }
    })
    .await;
    // `audit verify` loads the config to find `state_dir`.
    site.replace("policy.rego", &policy);
    traffic.reckon(gate).await;
    traffic.assert_no_valid_call_was_refused();
}
