//! What a policy is told of a call.

use serde_json::{Value, json};
use toolgate::dev::rehearsal::Question;

use crate::support::{Gateway, ISSUER, URL, World};
use crate::{ask, question, refund, world};

async fn document(question: Question, claims: Value) -> Value {
    let report = ask(&World::new().snapshot(), &question, claims).await;
    report.policy_input.unwrap_or_else(|| panic!("{:?}", report.message))
}

#[tokio::test]
async fn a_tool_call_has_every_field() {
    let (time, source_ip) = (Some("2027-01-15T08:00:00Z".into()), "192.0.2.7".parse().ok());
    let claims = json!({"client_id": "web", "teams": ["sales"], "level": 3});
    let mut input =
        document(Question { time, source_ip, ..question(r#"{"a": [1]}"#) }, claims).await;
    assert_eq!(input["caller"]["claims"].take()["level"], 3);
    assert!(input["caller"]["scopes"].take().as_array().unwrap().iter().all(Value::is_string));
    assert_eq!(input["request"]["headers"].take()["host"], "mcp.test");
    let expected = json!({
        "caller": {
            "issuer": ISSUER, "subject": "bob", "client": "web", "tenant": "acme",
            "teams": ["sales"], "personas": ["stoa.consumer"], "binding": "none",
            "scopes": null, "claims": null, "actor": null,
        },
        "tool": {
            "kind": "tool", "name": "acme:crm:refund", "tenant": "acme", "api": "crm", "op": "refund",
            "effect": "write", "team": "sales", "environment": "prod", "classification": null,
        },
        "arguments": {"a": [1]},
        "responses": {},
        "request": {
            "server": URL, "source_ip": "192.0.2.7", "path_params": {}, "method": "POST", "path": "/mcp",
            "headers": null, "peer": null,
        },
        "time": {"unix": 1_800_000_000, "hour": 8, "weekday": "Friday"},
    });
    assert_eq!(input, expected);
}

#[tokio::test]
async fn resources_prompts_and_core_tools_come_as_tool() {
    let text = |text: &str| Some(text.to_owned());
    let core = |name, arguments| Question { tool: text(name), ..question(arguments) };
    for (question, kind, api, uri) in [
        (
            Question { resource: text("crm://customers/7"), ..Question::default() },
            "resource",
            Some("crm"),
            Some("crm://customers/7"),
        ),
        (
            Question { prompt: text("acme:crm:summarize"), ..Question::default() },
            "prompt",
            Some("crm"),
            None,
        ),
        (core("stoa_get_api", r#"{"api_id": "crm"}"#), "tool", Some("crm"), None),
        (core("stoa_list_apis", "{}"), "tool", None, None),
    ] {
        let input =
            document(question, json!({"roles": ["stoa.product_owner"], "teams": ["sales"], "scope": "stoa:catalog:read"})).await;
        let fields =
            ["kind", "api", "uri", "effect", "tenant"].map(|key| input["tool"][key].as_str());
        assert_eq!(fields, [Some(kind), api, uri, Some("read"), Some("acme")]);
        assert!(input["arguments"].is_object());
    }
}

#[tokio::test]
async fn the_source_is_the_address_before_the_trusted_hops() {
    for (hops, peer, forwarded_for, expected) in [
        (0, "192.0.2.1", "203.0.113.9", "(192.0.2.1)"),
        (0, "::ffff:192.0.2.1", "", "(192.0.2.1)"),
        (1, "192.0.2.1", "198.51.100.1, 203.0.113.9", "(203.0.113.9)"),
        (1, "192.0.2.1", "198.51.100.1, 203.0.113.9, 192.0.2.1", "(203.0.113.9)"),
        (2, "192.0.2.1", "198.51.100.1, 203.0.113.9", "(198.51.100.1)"),
        (2, "192.0.2.1", "203.0.113.9", "check `trusted_hops`"),
        (1, "192.0.2.1", "unknown", "check `trusted_hops`"),
        (0, "", "203.0.113.9", "check `trusted_hops`"),
    ] {
        let mut world = world("deny contains input.request.source_ip");
        world.set("", json!({"trusted_hops": hops}));
        let gateway = Gateway { address: peer.parse().ok(), ..Gateway::new(world) };
        let message = gateway
            .send(refund(json!({})).header("x-forwarded-for", forwarded_for))
            .await
            .message();
        assert!(message.contains(expected), "{hops} hops, {forwarded_for}: {message}");
    }
}

#[tokio::test]
async fn a_peer_that_names_a_client_is_not_taken_for_it_unless_the_operator_says_so() {
    let gateway = crate::gateway("deny contains input.request.source_ip");
    for (forwarded_for, reason) in [
        ("192.0.2.1", "policy_denied"),
        ("203.0.113.9", "source_unknown"),
        ("unknown", "source_unknown"),
        ("203.0.113.9, 192.0.2.1", "source_unknown"),
    ] {
        let draft = refund(json!({})).header("x-forwarded-for", forwarded_for);
        assert_eq!(gateway.reason(draft).await, reason, "{forwarded_for}");
    }
}

#[tokio::test]
async fn an_unknown_source_matters_only_to_a_policy_that_reads_it() {
    let gateway = Gateway { address: None, ..Gateway::new(World::new()) };
    assert_eq!(gateway.reason(refund(json!({}))).await, "forwarded");
}
