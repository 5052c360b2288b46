use std::sync::Arc;

use serde_json::{Value, json};
use toolgate::approval::{Decision, Status};
use toolgate::audit::Ending;
use toolgate::catalog::GrantScope;

use crate::desk::{PORTAL, changes, code};
use crate::support::verdicts::FORWARDED;
use crate::support::{Draft, Gateway, World, eventually};
use crate::{ASKED, ONCE, SESSION, alice, ask, delete, in_chat, race, world};

fn call() -> Draft {
    in_chat(delete(json!({"id": 7})), "chat")
}

async fn granted(gateway: &Gateway, draft: Draft, decision: Decision) -> String {
    let id = ask(gateway, draft).await;
    alice(gateway).await.decide(&id, decision).await.unwrap();
    id
}

#[tokio::test]
async fn a_call_waits_is_granted_passes_once_and_each_step_is_audited() {
    let gateway = Gateway::new(world());
    let seen = gateway.send(call()).await;
    let (id, result) = (seen.header("x-toolgate-approval").unwrap(), &seen.json()["result"]);
    assert_eq!((seen.status, &result["isError"]), (200, &json!(true)));
    let text = result["content"][0]["text"].as_str().unwrap();
    assert!(text.contains(&format!("{PORTAL}/approvals/{id}\n")), "{text}");
    assert_eq!(ask(&gateway, call()).await, id);

    alice(&gateway).await.decide(id, ONCE).await.unwrap();
    assert_eq!(gateway.reason(call()).await, FORWARDED);
    let line = gateway.world.audit().pop().unwrap();
    assert_eq!(
        [&line["approval"], &line["approval_id"], &line["approver"]],
        [&json!("consent"), &json!(id), &json!("alice")]
    );
    assert_ne!(ask(&gateway, call()).await, id);
    gateway.clock.step(300);
    gateway.gate.expire_consents().await;

    let told =
        |line: &Value| format!("{} {}", line["status"], line["by"]["subject"]).replace('"', "");
    assert_eq!(
        changes(&gateway, "approval").iter().map(told).collect::<Vec<_>>(),
        ["requested svc", "granted alice", "consumed svc", "requested svc", "expired null"]
    );
}

#[tokio::test]
async fn a_grant_is_for_exactly_its_call() {
    let mut world = world();
    world.set("/catalog/apis/0/tools", json!({"delete_all": {"effect": "destructive"}}));
    let servers = json!([{"url": "https://mcp.test/mcp"}, {"url": "https://mcp.test/two"}]);
    world.set("", json!({"routing": "host", "servers": servers, "inspect_responses": false}));
    let gateway = Gateway::new(world);
    let raw = |params: &str| {
        let body =
            format!(r#"{{"params":{params},"jsonrpc":"2.0","id":"x","method":"tools/call"}}"#);
        call().body(body)
    };
    let with = |arguments: &str, more: &str| {
        raw(&format!(r#"{{"name":"acme:crm:delete","arguments":{arguments}{more}}}"#))
    };
    let arguments = r#"{"id":9007199254740993,"why":"old"}"#;
    granted(&gateway, with(arguments, ""), SESSION).await;
    let same = [
        with(r#"{ "why": "\u006fld", "id": 9007199254740993 }"#, r#","_meta":{"progressToken":1}"#),
        with(arguments, r#","inputResponses":{"toolgate-approval":{"action":"accept"}}"#),
        with(arguments, "").without("toolgate-conversation").header("mcp-session-id", "chat"),
        with(arguments, "").header("mcp-session-id", "another").time("exp", 500),
    ];
    for draft in same {
        assert_eq!(gateway.reason(draft).await, FORWARDED);
    }
    let others = [
        with(r#"{"id":9007199254740992,"why":"old"}"#, ""),
        with(r#"{"id":9007199254740993}"#, ""),
        with(arguments, r#","inputResponses":{"cascade":{"action":"accept"}}"#),
        raw(&format!(r#"{{"name":"acme:crm:delete_all","arguments":{arguments}}}"#)),
        with(arguments, "").claims(json!({"sub": "other"})),
        with(arguments, "").to("https://mcp.test/two"),
        in_chat(with(arguments, ""), "another"),
        with(arguments, "").without("toolgate-conversation"),
    ];
    for (row, draft) in others.into_iter().enumerate() {
        assert_eq!(gateway.reason(draft).await, ASKED, "row {row}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn of_100_racing_calls_on_one_grant_one_passes_and_the_rest_share_one_request() {
    let gateway = Arc::new(Gateway::new(world()));
    granted(&gateway, call(), ONCE).await;
    let reasons = race(&gateway, (0..100).map(|_| gateway.sign(call())).collect()).await;
    assert_eq!(reasons.iter().filter(|reason| *reason == ASKED).count(), 99);
    let waiting = alice(&gateway).await.approvals(&[Status::Requested], None, 100).await.unwrap();
    assert_eq!(waiting.len(), 1);
}

#[tokio::test]
async fn a_grant_overrides_no_earlier_step_and_is_not_spent_by_its_refusal() {
    let gateway = Gateway::new(world());
    granted(&gateway, call(), ONCE).await;
    let policy = gateway.world.read("policy.rego");
    gateway.world.write("policy.rego", "package toolgate\ndefault allow := false");
    gateway.reload();
    assert_eq!(gateway.reason(call()).await, "policy_denied");
    assert_eq!(gateway.reason(call().without("dpop")).await, "proof_missing");
    gateway.world.write("policy.rego", policy);
    gateway.reload();
    assert_eq!(gateway.reason(call()).await, FORWARDED);
}

#[tokio::test]
async fn answers_that_do_not_fit_change_nothing_and_say_why() {
    let mut world = world();
    let consent = json!({"scopes": ["once"], "title": "Refund"});
    world.set("/catalog/apis/0/tools/refund", json!({"approval": "consent", "consent": consent}));
    let gateway = Gateway::new(world);
    let desk = alice(&gateway).await;
    let outside = ask(&gateway, delete(json!({}))).await;
    let once_only = ask(&gateway, call().tool("acme:crm:refund", json!({}))).await;
    assert_eq!(desk.approval(&once_only).await.unwrap().title.as_deref(), Some("Refund"));
    for id in [&outside, &once_only] {
        assert_eq!(desk.approval(id).await.unwrap().offered, [GrantScope::Once]);
        assert_eq!(code(desk.decide(id, SESSION).await), "scope_not_offered");
        assert_eq!(code(desk.decide(id, Decision::Revoke).await), "approval_settled");
    }
    assert_eq!(code(desk.decide("0", ONCE).await), "approval_unknown");
    desk.decide(&outside, ONCE).await.unwrap();
    for again in [ONCE, Decision::Deny] {
        let denial = desk.decide(&outside, again).await.unwrap_err();
        assert!(denial.to_string().ends_with("(its status is `granted`)"), "{denial}");
    }
    gateway.clock.step(300);
    let denial = desk.decide(&once_only, ONCE).await.unwrap_err();
    assert!(denial.to_string().ends_with("(its status is `expired`)"), "{denial}");
    assert_eq!(changes(&gateway, "approval").len(), 3);
}

#[tokio::test]
async fn a_caller_cannot_nag() {
    let gateway = Gateway::new(world());
    let denied = granted(&gateway, call(), Decision::Deny).await;
    for draft in [call(), in_chat(call(), "another"), call().without("toolgate-conversation")] {
        let seen = gateway.send(draft).await;
        assert_eq!((seen.status, seen.reason()), (403, "approval_denied"));
    }
    let numbered = |id: usize| in_chat(delete(json!({"n": id})), &id.to_string());
    let mut ids = Vec::new();
    for id in 0..20 {
        ids.push(ask(&gateway, numbered(id)).await);
    }
    assert_eq!(gateway.reason(numbered(20)).await, "approvals_pending");
    assert_eq!(ask(&gateway, numbered(0)).await, ids[0]);
    ask(&gateway, numbered(20).claims(json!({"sub": "another caller"}))).await;
    alice(&gateway).await.decide(&ids[0], ONCE).await.unwrap();
    ask(&gateway, numbered(20)).await;

    gateway.clock.step(599);
    assert_eq!(gateway.reason(call()).await, "approval_denied");
    gateway.clock.step(1);
    assert_ne!(ask(&gateway, call()).await, denied);
}

#[tokio::test]
async fn large_arguments_are_kept_whole_while_they_wait_and_are_bounded() {
    let gateway = Gateway::new(world());
    let large = |id: usize| delete(json!({"id": id, "text": "x".repeat(3 << 20)}));
    let id = ask(&gateway, large(0)).await;
    ask(&gateway, large(1)).await;
    assert_eq!(gateway.reason(large(2)).await, "approvals_pending");
    let answers = json!({"name": "acme:crm:delete", "inputResponses": {"a": "x".repeat(3 << 20)}});
    assert_eq!(
        gateway.reason(Draft::agent().rpc("tools/call", answers)).await,
        "approvals_pending"
    );
    let desk = alice(&gateway).await;
    let request = desk.decide(&id, ONCE).await.unwrap();
    let details = desk.consents().details(&request).await.unwrap().unwrap();
    assert_eq!(details.arguments.len(), (3 << 20) + 18);
    assert_eq!(gateway.reason(large(0)).await, FORWARDED);
    assert_eq!(gateway.reason(large(2)).await, "approvals_pending");
    ask(&gateway, delete(json!({}))).await;
    gateway.clock.step(300);
    assert_eq!(desk.consents().details(&request).await.unwrap(), None);
}

#[tokio::test]
async fn unanswered_requests_count_against_32_mib_only_while_they_are_stored() {
    let mut world = world();
    world.set("", json!({"approvals": {"max_pending": 1000}, "memory_limit_mib": 8192}));
    let gateway = Gateway::new(world);
    // With its record and its tool's name, it counts as 10 KiB.
    let merge = Draft::person("stoa.consumer").time("exp", 24 * 3600);
    let merge = merge.tool("acme:crm:merge", json!({"text": "x".repeat(8167)}));
    let mut wire = gateway.sign(in_chat(merge.clone(), ""));
    for chat in 0..(32 << 10) / 10 {
        wire.headers.last_mut().unwrap().1 = chat.to_string();
        assert_eq!(gateway.send_wire(&wire).await.reason(), ASKED);
        gateway.clock.step(1);
    }
    gateway.clock.step(300);
    assert_eq!(gateway.send_wire(&wire).await.reason(), "approvals_pending");
    ask(&gateway, merge.claims(json!({"client_id": "another caller"}))).await;
    gateway.clock.step(1200);
    assert_eq!(gateway.send_wire(&wire).await.reason(), ASKED);
}

#[tokio::test]
async fn each_client_is_told_in_the_form_that_it_understands() {
    let mut world = world();
    world.set("/catalog/apis/0/tools/delete", json!({"route": "DELETE /customers/{id}"}));
    let rest = json!({"url": "https://api.test/crm", "api": "acme:crm", "protocol": "rest"});
    world.set("", json!({"routing": "host", "servers": [{"url": "https://mcp.test/mcp"}, rest]}));
    world.write("policy.rego", "package toolgate\nallow := true\nrequire_approval := true");
    let gateway = Gateway::new(world);
    let declaring = |elicitation: Value, action: Option<&str>| {
        let meta =
            json!({"io.modelcontextprotocol/clientCapabilities": {"elicitation": elicitation}});
        let responses = action.map(|action| json!({"toolgate-approval": {"action": action}}));
        let params = json!({"name": "acme:crm:delete", "_meta": meta, "inputResponses": responses});
        Draft::agent().rpc("tools/call", params)
    };
    for action in [None, Some("accept")] {
        let seen = gateway.send(declaring(json!({"url": {}}), action)).await;
        let result = &seen.json()["result"];
        let asked = &result["inputRequests"]["toolgate-approval"];
        let link = format!("{PORTAL}/approvals/{}", seen.header("x-toolgate-approval").unwrap());
        assert_eq!((seen.status, &result["resultType"]), (200, &json!("input_required")));
        assert_eq!(
            [&asked["params"]["mode"], &asked["params"]["url"]],
            [&json!("url"), &json!(link)]
        );
    }
    for draft in [declaring(json!({}), None), declaring(json!({"url": {}}), Some("decline"))] {
        assert_eq!(gateway.send(draft).await.json()["result"]["isError"], true);
    }

    let read = |uri: &str| Draft::agent().rpc("resources/read", json!({"uri": uri}));
    let seen = gateway.send(read("crm://customers/1")).await;
    let id = seen.header("x-toolgate-approval").unwrap();
    assert!(seen.status == 200 && seen.message().contains(id), "{seen:?}");
    alice(&gateway).await.decide(id, ONCE).await.unwrap();
    assert_eq!(gateway.reason(read("crm://customers/10")).await, ASKED);
    assert_eq!(gateway.reason(read("crm://customers/1")).await, FORWARDED);

    let rest = |path: &str| {
        Draft::agent()
            .to("https://api.test/crm")
            .request("DELETE", &format!("https://api.test/crm{path}"))
    };
    let seen = gateway.send(rest("/customers/7")).await;
    let id = seen.header("x-toolgate-approval").unwrap();
    let link = json!({"id": id, "url": format!("{PORTAL}/approvals/{id}")});
    assert_eq!((seen.status, &seen.json()["approval"]), (403, &link));
    alice(&gateway).await.decide(id, ONCE).await.unwrap();
    for (path, verdict) in
        [("/customers/8", ASKED), ("/customers/7?all=1", ASKED), ("/customers/7", FORWARDED)]
    {
        assert_eq!(gateway.reason(rest(path)).await, verdict, "{path}");
    }
}

#[tokio::test]
async fn nobody_is_asked_about_a_call_that_goes_through_anyway() {
    let shadowed = ("", json!({"tenants": {"acme": {"mode": "shadow"}}}));
    let observed = ("/servers/0", json!({"mode": "observe"}));
    for (place, changes) in [shadowed, observed] {
        let mut world = world();
        world.set(place, changes);
        let gateway = Gateway::new(world);
        assert_eq!(gateway.reason(call()).await, FORWARDED);
        let lines = gateway.world.audit();
        assert_eq!((lines.len(), &lines[0]["would_deny"]), (1, &json!(ASKED)));
    }
}

#[tokio::test]
async fn a_consumed_grant_has_an_outcome_only_where_a_door_saw_one() {
    let gateway = Gateway::new(world());
    let id = granted(&gateway, call(), ONCE).await;
    let wire = gateway.sign(call());
    let verdict = gateway.gate.check(&wire.request()).await;
    assert!(verdict.forwarded().unwrap().followed);
    let desk = alice(&gateway).await;
    let request = desk.approval(&id).await.unwrap();
    let outcome = async || desk.consents().outcome(&request).await.unwrap();
    assert_eq!((request.status, outcome().await), (Status::Consumed, None));

    let ending = Ending { status: Some(200), tool_error: Some(true), ..Ending::default() };
    gateway.gate.conclude(&verdict.exchange().unwrap(), ending);
    eventually("the outcome is noted", async || outcome().await.is_some()).await;
    let seen = outcome().await.unwrap();
    assert_eq!((seen.tool_error, seen.decision_id.as_str()), (Some(true), verdict.id.as_str()));
}

#[tokio::test]
async fn what_has_expired_is_freed_after_a_restart_too() {
    let gateway = Gateway::new(world());
    let id = granted(&gateway, call(), SESSION).await;
    let gateway = gateway.restart().await;
    assert_eq!(gateway.reason(call()).await, FORWARDED);
    let asked_at = gateway.clock.now();
    gateway.clock.step(1800);
    gateway.gate.expire_consents().await;
    assert_eq!(alice(&gateway).await.approval(&id).await.unwrap().status, Status::Expired);
    gateway.clock.step(24 * 3600);
    gateway.gate.store().maintain(gateway.clock.now());
    // Had the record only been hidden by its age, it would be back.
    gateway.clock.step(asked_at.unix() - gateway.clock.now().unix());
    assert_eq!(code(alice(&gateway).await.approval(&id).await), "approval_unknown");
}

#[test]
fn calls_that_nobody_can_approve_draw_a_warning() {
    let mut world = World::new();
    assert!(
        world
            .problems()
            .contains("`bot` needs an approval for `acme:crm:delete` that nobody can give")
    );
    world = crate::world();
    assert!(!world.problems().contains("nobody"), "{}", world.problems());
    world.set("/agents/0", json!({"approvers": null, "subject": "svc"}));
    assert!(world.problems().contains("list people under `approvers`"));
    world.set("", json!({"approvals": {"session": "3h"}, "portal": {"url": "http://gate.test"}}));
    let problems = world.problems();
    assert!(problems.contains("from 1s to 2h") && problems.contains("must be https"), "{problems}");
}
