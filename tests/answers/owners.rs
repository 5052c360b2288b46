//! A session or a task belongs to the caller whose response issued its id.

use serde_json::{Value, json};

use crate::cast::*;
use crate::door::{Answer, Door, EVENTS, JSON, items};
use crate::support::{Draft, Gateway, URL};

const ALLOWED: &str = "allowed";
const RELATED: &str = "io.modelcontextprotocol/related-task";

fn eve() -> Draft {
    bob(ADMIN).claims(json!({"sub": "eve"}))
}

fn in_session(caller: Draft, id: &str) -> Draft {
    caller.header("mcp-session-id", id)
}

fn each_use_of_task(caller: Draft, id: &str) -> Vec<Draft> {
    let related = json!({"_meta": {RELATED: {"taskId": id}}});
    let methods = ["tasks/get", "tasks/result", "tasks/update", "tasks/cancel"];
    let mut uses = methods.map(|method| caller.clone().rpc(method, json!({"taskId": id}))).to_vec();
    uses.extend([
        caller.clone().rpc("subscriptions/listen", json!({"notifications": {"taskIds": [id]}})),
        caller.clone().rpc("ping", related.clone()),
        caller.body(json!({"jsonrpc": "2.0", "id": 1, "result": related}).to_string()),
    ]);
    uses
}

/// Up to 2025-11-25, and since.
fn task_results(id: &str) -> [Value; 2] {
    [json!({"task": {"taskId": id}}), json!({"resultType": "task", "taskId": id})]
}

async fn issue_session(door: &Door, caller: Draft, id: &str) {
    let response = Answer::result(JSON, json!({})).header("mcp-session-id", id);
    assert_eq!(door.pass(caller.ask("initialize"), response).await.reason(), "passed");
}

#[tokio::test]
async fn a_session_belongs_to_the_caller_it_was_issued_to() {
    let door = Door::new(world("{}"));
    let handing = || Answer::result(JSON, json!({})).header("mcp-session-id", "handed");
    assert_eq!(door.pass(bob(ADMIN).ask("initialize"), handing()).await.reason(), "passed");
    assert_eq!(door.reason(in_session(bob(ADMIN), "named")).await, "session_unknown");
    issue_session(&door, bob(ADMIN), "second").await;
    for id in ["handed", "second"] {
        for change in
            [json!({"sub": "eve"}), json!({"client_id": "app"}), json!({"tenant": "beta"})]
        {
            let other = in_session(bob(ADMIN).claims(change), id);
            for draft in
                [other.clone(), other.clone().request("GET", URL), other.request("DELETE", URL)]
            {
                assert_eq!(door.reason(draft).await, "session_foreign");
            }
        }
        let renewed = bob(CONSUMER).claims(json!({"jti": "another token"}));
        assert_eq!(door.reason(in_session(renewed, id)).await, ALLOWED);
    }
    assert_eq!(door.pass(eve().ask("initialize"), handing()).await.reason(), "answer_withheld");
}

#[tokio::test]
async fn a_refused_call_claims_nothing() {
    let door = Door::new(world("inspect_responses: false"));
    assert_eq!(door.reason(in_session(eve().call("unknown"), "s")).await, "tool_unknown");
    assert_eq!(door.reason(in_session(bob(ADMIN), "s")).await, ALLOWED);
}

#[tokio::test]
async fn an_id_that_the_upstream_could_read_as_another_is_refused() {
    let door = Door::new(world("{}"));
    let task = |params| eve().rpc("tasks/get", params);
    let many = json!({"notifications": {"taskIds": vec!["t"; 101]}});
    for (draft, reason) in [
        (in_session(eve(), "s").twice("mcp-session-id"), "header_repeated"),
        (in_session(eve(), "s,t"), "header_repeated"),
        (in_session(eve(), "s t"), "header_invalid"),
        (task(json!({"taskId": 1})), "params_invalid"),
        (task(json!({"taskId": ["t"]})), "params_invalid"),
        (task(json!({"taskId": "t", "taskid": "u"})), "json_ambiguous"),
        (task(json!({"_meta": {RELATED: {"TaskId": "u"}}})), "json_ambiguous"),
        (eve().rpc("subscriptions/listen", many), "params_invalid"),
    ] {
        assert_eq!(door.reason(draft).await, reason);
    }
}

#[tokio::test]
async fn a_task_is_the_callers_who_was_handed_it() {
    let door = Door::new(world("{}"));
    let resume = bob(ADMIN).request("GET", URL).header("last-event-id", "1");
    for (row, (draft, kind)) in
        [(bob(ADMIN), JSON), (bob(ADMIN), EVENTS), (resume, EVENTS)].into_iter().enumerate()
    {
        for shape in 0..2 {
            let id = format!("task-{row}-{shape}");
            let answer = Answer::result(kind, task_results(&id)[shape].clone());
            assert_eq!(door.pass(draft.clone(), answer.clone()).await.0.as_bytes(), answer.body);
            for (caller, reason) in [(eve(), "task_foreign"), (bob(ADMIN), ALLOWED)] {
                for draft in each_use_of_task(caller, &id) {
                    assert_eq!(door.reason(draft).await, reason);
                }
            }
            let passed = door.pass(eve(), answer).await;
            assert!(passed.reason() == "answer_withheld" && !passed.0.contains(&id));
        }
    }
}

#[tokio::test]
async fn an_unknown_task_is_denied_in_every_use() {
    let door = Door::new(world("{}"));
    for draft in each_use_of_task(bob(ADMIN), "unknown") {
        assert_eq!(door.reason(draft).await, "task_unknown");
    }
}

#[tokio::test]
async fn without_response_inspection_a_task_belongs_to_its_first_user() {
    let door = Door::new(world("inspect_responses: false"));
    for way in 0..each_use_of_task(eve(), "").len() {
        let id = way.to_string();
        assert_eq!(door.reason(each_use_of_task(bob(ADMIN), &id).remove(way)).await, ALLOWED);
        assert_eq!(door.reason(each_use_of_task(eve(), &id).remove(0)).await, "task_foreign");
    }
}

#[tokio::test]
async fn a_list_of_tasks_holds_ones_own_and_claims_none() {
    let door = Door::new(world("{}"));
    let get = |caller: Draft, id| caller.rpc("tasks/get", json!({"taskId": id}));
    for (caller, id) in [(bob(ADMIN), "bob's"), (eve(), "eve's")] {
        door.pass(caller, Answer::result(JSON, task_results(id)[0].clone())).await;
    }
    for kind in [JSON, EVENTS] {
        let tasks = json!({"tasks": items("taskId", ["eve's", "nobody's", "bob's"])});
        let passed = door.pass(bob(ADMIN).ask("tasks/list"), Answer::result(kind, tasks)).await;
        assert_eq!(passed.names("tasks", "taskId"), ["bob's"]);
    }
    assert_eq!(door.reason(get(eve(), "nobody's")).await, "task_unknown");
}

#[tokio::test]
async fn an_id_is_forgotten_after_a_day_without_its_owner() {
    let door = Door::new(world("{}"));
    let day = 24 * 3600;
    issue_session(&door, bob(ADMIN), "s").await;
    for (after, caller, reason) in [
        (day - 1, bob(ADMIN), ALLOWED),
        (day - 1, eve(), "session_foreign"),
        (61, eve(), "session_unknown"),
        (0, bob(ADMIN), "session_unknown"),
    ] {
        door.clock.step(after);
        assert_eq!(door.reason(in_session(caller, "s")).await, reason);
    }
}

#[tokio::test]
async fn a_long_id_is_owned_on_every_server_and_a_short_one_on_its_own() {
    let other = "https://other.test/mcp";
    let door = Door::new(world(&format!(
        "routing: host\nservers: [{{url: '{URL}'}}, {{url: '{other}'}}]"
    )));
    for (id, reason) in
        [("123456789012345", "session_unknown"), ("1234567890123456", "session_foreign")]
    {
        issue_session(&door, bob(ADMIN), id).await;
        assert_eq!(door.reason(in_session(eve().to(other), id)).await, reason);
    }
}

#[tokio::test]
async fn an_id_first_used_on_an_observed_server_is_valid_on_that_server_alone() {
    let (observed, id) = ("https://observed.test/mcp", "session-0123456789abcdef");
    let mut gateway = Gateway::new(world(&format!(
        "routing: host\nservers: [{{url: '{URL}'}}, {{url: '{observed}', mode: observe}}]"
    )));
    assert_eq!(gateway.reason(in_session(bob(ADMIN).to(observed), id)).await, "forwarded");
    assert_eq!(gateway.reason(in_session(bob(ADMIN), id)).await, "session_unknown");

    gateway.world.set("/servers/1", json!({"mode": "enforce"}));
    gateway.reload();
    assert_eq!(gateway.reason(in_session(eve().to(observed), id)).await, "session_foreign");
    assert_eq!(gateway.reason(in_session(bob(ADMIN).to(observed), id)).await, "forwarded");
}

#[tokio::test]
async fn a_response_to_a_server_request_whose_record_is_gone_is_denied() {
    let door = Door::new(world("{}"));
    issue_session(&door, bob(ADMIN), "s").await;
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": "elicitation/create", "params": {}});
    door.pass(in_session(bob(ADMIN), "s"), Answer::of(EVENTS, &request.to_string())).await;
    let response = json!({"jsonrpc": "2.0", "id": 1, "result": {"action": "accept"}});
    let respond = || in_session(bob(ADMIN).body(response.to_string()), "s");
    assert_eq!(door.reason(respond()).await, ALLOWED);

    // The session stays in use while the record of the request expires.
    for _ in 0..2 {
        door.clock.step(13 * 3600);
        assert_eq!(door.reason(in_session(bob(ADMIN), "s")).await, ALLOWED);
    }
    assert_eq!(door.reason(respond()).await, "message_invalid");
}

#[tokio::test]
async fn resumption_whose_stream_record_is_gone_is_denied() {
    let door = Door::new(world("{}"));
    issue_session(&door, bob(ADMIN), "s").await;
    door.pass(in_session(bob(ADMIN), "s"), Answer::new(EVENTS, "id: 1\ndata:\n\n")).await;
    let resume = || in_session(bob(ADMIN).request("GET", URL), "s").header("last-event-id", "1");
    assert_eq!(door.reason(resume()).await, ALLOWED);
    for _ in 0..2 {
        door.clock.step(13 * 3600);
        assert_eq!(door.reason(in_session(bob(ADMIN), "s")).await, ALLOWED);
    }
    assert_eq!(door.reason(resume()).await, "session_unknown");
}
