//! Callers with large pending approvals cannot keep the others from asking.

use serde_json::json;

use crate::deployment::{Deployment, Frontend, enable_portal};
use crate::support::{Draft, World};

const MAX_REQUEST_COUNT: usize = 400;

fn request_approval(subject: &str, argument_bytes: usize) -> Draft {
    Draft::person("stoa.admin")
        .claims(json!({"sub": subject}))
        .tool("acme:crm:merge", json!({"text": "x".repeat(argument_bytes)}))
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn an_ordinary_request_is_admitted_after_heavy_callers_fill_the_table() {
    for frontend in Frontend::ALL {
        let deployment = Deployment::start(enable_portal(World::new()), frontend).await;
        let mut subjects = (0..MAX_REQUEST_COUNT).map(|number| format!("heavy-{number}"));
        for argument_bytes in [3_900_000, 1_000_000, 500_000] {
            loop {
                let subject = subjects.next().expect("the table has no limit");
                let response = deployment.send(request_approval(&subject, argument_bytes)).await;
                if response.reason() != "approval_required" {
                    assert_eq!(response.reason(), "store_full");
                    break;
                }
            }
        }
        for number in 0..50 {
            let response = deployment.send(request_approval(&number.to_string(), 4000)).await;
            assert_eq!(response.reason(), "approval_required");
        }
    }
}
