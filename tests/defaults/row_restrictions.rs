//! A core call that depends on `x-toolgate-restrict` passes only to a server that honours it.

use serde_json::json;

use crate::deployment::{Deployment, Frontend};
use crate::support::{Draft, World};
use crate::upstream::JSON;

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn restricted_core_calls_need_upstream_restricts() {
    let scope = "stoa:subscriptions:read stoa:metrics:read stoa:catalog:read";
    let consumer = || Draft::person("stoa.consumer").claims(json!({"scope": scope}));
    let admin = Draft::person("stoa.admin").claims(json!({"scope": scope}));
    let restricted_calls = [
        consumer().tool("stoa_list_subscriptions", json!({})),
        consumer().rpc("resources/read", json!({"uri": "stoa://subscriptions"})),
        consumer().tool("stoa_get_metrics", json!({"api_id": "crm"})),
        consumer().tool("stoa_get_api", json!({"api_id": "unlisted"})),
        admin.tool("stoa_list_apis", json!({})),
    ];
    let tools = json!([{"name": "stoa_list_subscriptions"}, {"name": "stoa_get_subscription"}]);
    let list = json!({"jsonrpc": "2.0", "id": 7, "result": {"tools": tools}}).to_string();

    for frontend in Frontend::ALL {
        let mut world = World::new();
        world.set("/issuers/0", json!({"tenants": ["acme"]}));
        let mut deployment = Deployment::start(world, frontend).await;
        for (expected, tool_count) in [("restriction_unsupported", 1), ("forwarded", 2)] {
            for call in &restricted_calls {
                assert_eq!(deployment.send(call.clone()).await.reason(), expected);
            }
            let checked_call =
                consumer().tool("stoa_get_subscription", json!({"subscription_id": "sub-1"}));
            assert_eq!(deployment.send(checked_call).await.reason(), "forwarded");

            deployment.upstream.will_send(&[("content-type", JSON)], list.clone());
            let response = deployment.open(consumer().rpc("tools/list", json!({}))).await;
            assert_eq!(response.end().await.tools().len(), tool_count);
            deployment.reconfigure("/servers/0", json!({"upstream_restricts": true})).await;
        }
    }
}
