//! Later input to a call is authorized and audited as the tool that asked for it.

use serde_json::{Value, json};

use crate::deployment::{Deployment, Frontend, enable_portal};
use crate::support::{Draft, World};
use crate::upstream::{EVENTS, JSON};

const TASK: &str = "task-0123456789abcdef";
const SESSION: &str = "session-0123456789abcdef";
const POLICY: &str = r#"package toolgate
allow if input.arguments.limit < 10
deny contains "too much" if {
    some response in input.responses
    response.content.amount > 100
}
require_approval if {
    some response in input.responses
    response.content.amount == 100
}
"#;

fn build_world() -> World {
    let world = enable_portal(World::new());
    world.write("policy.rego", POLICY);
    world
}

fn build_consumer() -> Draft {
    Draft::person("stoa.consumer")
}

fn build_input(amount: u32) -> Value {
    json!({"action": "accept", "content": {"amount": amount}})
}

fn build_task_request(method: &str) -> Draft {
    build_consumer().rpc(method, json!({"taskId": TASK}))
}

fn build_update(amount: u32) -> Draft {
    let params = json!({"taskId": TASK, "inputResponses": {"q": build_input(amount)}});
    build_consumer().rpc("tasks/update", params)
}

async fn create_task(deployment: &Deployment) {
    let created = json!({"jsonrpc": "2.0", "id": 7, "result": {"task": {"taskId": TASK}}});
    deployment.upstream.will_send(&[("content-type", JSON)], created.to_string());
    let params = json!({"name": "acme:crm:search", "arguments": {"limit": 1}, "task": {}});
    let response = deployment.send(build_consumer().rpc("tools/call", params)).await;
    assert_eq!(response.reason(), "forwarded");
}

fn get_last_decision(deployment: &Deployment) -> Value {
    deployment.world.audit().into_iter().rfind(|line| line.get("decision").is_some()).unwrap()
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn task_update_is_evaluated_as_the_tool_that_created_the_task() {
    for frontend in Frontend::ALL {
        let mut deployment = Deployment::start(build_world(), frontend).await;
        create_task(&deployment).await;
        deployment.restart("TERM").await;
        for (amount, expected) in
            [(99, "forwarded"), (100, "approval_required"), (101, "policy_denied")]
        {
            assert_eq!(deployment.send(build_update(amount)).await.reason(), expected);
            let line = get_last_decision(&deployment);
            assert_eq!([&line["method"], &line["tool"]], ["tasks/update", "acme:crm:search"]);
        }
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn task_of_a_denied_tool_can_only_be_cancelled() {
    for frontend in Frontend::ALL {
        let mut deployment = Deployment::start(World::new(), frontend).await;
        create_task(&deployment).await;
        assert_eq!(deployment.send(build_task_request("tasks/get")).await.reason(), "forwarded");
        deployment.world.write("deny.rego", "package toolgate\ndefault allow := false\n");
        deployment.reconfigure("/policy", json!({"rego": ["deny.rego"]})).await;
        let listen = json!({"notifications": {"taskIds": [TASK]}});
        for (draft, expected) in [
            (build_update(1), "policy_denied"),
            (build_task_request("tasks/get"), "policy_denied"),
            (build_task_request("tasks/result"), "policy_denied"),
            (build_consumer().rpc("subscriptions/listen", listen), "policy_denied"),
            (build_task_request("tasks/cancel"), "forwarded"),
        ] {
            assert_eq!(deployment.send(draft).await.reason(), expected);
        }
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn input_responses_of_a_repeated_call_reach_policy() {
    for frontend in Frontend::ALL {
        let deployment = Deployment::start(build_world(), frontend).await;
        for (amount, expected) in [(99, "forwarded"), (101, "policy_denied")] {
            let responses = json!({"q": build_input(amount)});
            let params = json!({"name": "acme:crm:search", "arguments": {"limit": 1}, "inputResponses": responses});
            assert_eq!(
                deployment.send(build_consumer().rpc("tools/call", params)).await.reason(),
                expected
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn response_to_an_elicitation_is_evaluated_as_the_tool_that_asked() {
    for frontend in Frontend::ALL {
        let deployment = Deployment::start(build_world(), frontend).await;
        deployment.upstream.will_send(&[("content-type", JSON), ("mcp-session-id", SESSION)], "{}");
        deployment.send(build_consumer().rpc("initialize", json!({}))).await;
        let in_session = || build_consumer().header("mcp-session-id", SESSION);
        let writer = deployment.upstream.will_stream(EVENTS);
        writer.write("data: {\"jsonrpc\":\"2.0\",\"id\":0,\"method\":\"elicitation/create\",\"params\":{}}\n\n");
        let mut stream =
            deployment.open(in_session().tool("acme:crm:search", json!({"limit": 1}))).await;
        stream.until("elicitation/create").await;

        for (id, result, expected) in [
            (json!(5), json!({}), "forwarded"),
            (json!("0"), build_input(101), "message_invalid"),
            (json!(0.0), build_input(101), "policy_denied"),
            (json!(0), build_input(101), "policy_denied"),
            (json!(0), build_input(99), "forwarded"),
        ] {
            let body = json!({"jsonrpc": "2.0", "id": id, "result": result}).to_string();
            assert_eq!(deployment.send(in_session().body(body)).await.reason(), expected, "{id}");
        }
        assert_eq!(get_last_decision(&deployment)["tool"], "acme:crm:search");
    }
}
