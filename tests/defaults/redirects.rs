//! The proxy does not disclose its upstream's address in a `Location` header.

use serde_json::json;

use crate::deployment::{Deployment, Frontend};
use crate::support::{Draft, World};

#[tokio::test]
async fn a_location_on_the_upstream_becomes_a_public_url() {
    let mut deployment = Deployment::start(World::new(), Frontend::Proxy).await;
    let origin = format!("http://{}", deployment.upstream.address);
    deployment.reconfigure("/servers/0", json!({"upstream": format!("{origin}/v1")})).await;
    for (location, expected) in [
        (&*format!("{origin}/v1/jobs/7?a=b"), "https://mcp.test/mcp/jobs/7?a=b"),
        (&format!("{origin}/v1"), "https://mcp.test/mcp"),
        (&format!("{origin}/v10"), "https://mcp.test/v10"),
        ("/v1/jobs/7", "/mcp/jobs/7"),
        ("jobs/7", "jobs/7"),
        ("https://files.test/v1/a", "https://files.test/v1/a"),
    ] {
        deployment.upstream.will_send(&[("location", location)], "");
        deployment.upstream.set_status(307);
        assert_eq!(deployment.send(Draft::agent()).await.header("location"), Some(expected));
    }
}
