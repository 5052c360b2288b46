//! A list holds what its caller may use, and is otherwise as the upstream wrote it.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::TestRunner;
use serde_json::json;

use crate::cast::*;
use crate::door::{Answer, Door, EVENTS, JSON, items};
use crate::support::{Draft, URL, seeded};

/// Each kind's method, the member that holds it, the member that names an item, and what is listed.
const KINDS: [(&str, &str, &str, &[&str]); 4] = [
    ("tools/list", "tools", "name", &TOOLS),
    (
        "prompts/list",
        "prompts",
        "name",
        &["acme:crm:summarize", "beta:hr:review", "acme:crm:search"],
    ),
    (
        "resources/list",
        "resources",
        "uri",
        &[
            "crm://customers/1",
            "crm://customers/2",
            "hr://staff/1",
            "crm://customers/../x",
            "file:///x",
        ],
    ),
    (
        "resources/templates/list",
        "resourceTemplates",
        "uriTemplate",
        &["crm://customers/{id}", "hr://staff/{id}", "file:///{path}"],
    ),
];
const TOOLS: [&str; 12] = [
    "acme:crm:search",
    "acme:crm:export",
    "acme:crm:refund",
    "acme:crm:dump",
    "acme:crm:merge",
    "acme:lab:run",
    "acme:pay:list",
    "acme:pay:send",
    "beta:hr:salaries",
    "acme:crm:summarize",
    "ACME:crm:search",
    "unknown",
];

#[tokio::test]
async fn each_persona_sees_its_own_part_of_each_list() {
    let door = Door::new(world("{}"));
    let crm = "acme:crm:search acme:crm:refund acme:crm:dump acme:crm:merge";
    let customers = "acme:crm:summarize crm://customers/1 crm://customers/2 crm://customers/{id}";
    let everything = format!(
        "{crm} acme:lab:run acme:pay:list acme:pay:send beta:hr:salaries acme:crm:summarize beta:hr:review \
         crm://customers/1 crm://customers/2 hr://staff/1 crm://customers/{{id}} hr://staff/{{id}}"
    );
    for (caller, expected) in [
        (bob(ADMIN), everything),
        (bob(OWNER), format!("{crm} acme:lab:run {customers}")),
        (bob(DEVELOPER), "acme:lab:run".to_owned()),
        (bob(CONSUMER), format!("{crm} {customers}")),
        (bob(SECURITY), String::new()),
        (Draft::agent(), "acme:crm:search".to_owned()),
    ] {
        for kind in [JSON, EVENTS] {
            let mut seen = Vec::new();
            for (method, list, key, names) in KINDS {
                let answer = Answer::result(kind, json!({list: items(key, names.iter().copied())}));
                seen.extend(door.pass(caller.clone().ask(method), answer).await.names(list, key));
            }
            assert_eq!(seen.join(" "), expected);
        }
    }
}

#[test]
fn a_list_holds_exactly_what_a_call_would_be_entitled_to() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _inside = runtime.enter();
    let agent = "agents: [{client_id: bot, tenant: acme, tools: ['acme:crm:*', 'acme:pay:l*', 'crm://customers/1*']}]";
    let doors = [agent.to_owned(), format!("{agent}\ntenants: {{acme: {{mode: shadow}}}}")];
    let doors = doors.map(|yaml| Door::new(world(&yaml)));
    let caller = (
        subsequence(vec![ADMIN, OWNER, DEVELOPER, CONSUMER, SECURITY, AGENT], 1..3),
        (select(vec!["bob", "eve"]), select(vec!["web", "bot"]), select(vec!["acme", "beta"])),
        subsequence(vec!["sales", "finance"], 0..3),
        select(vec!["", "crm:export", ALL_SCOPES]),
    );
    let counts = std::cell::Cell::new([0, 0]);
    let cases = (caller, 0..2usize, 0..3usize, select(vec![JSON, EVENTS]), 1..200usize);
    let ran = TestRunner::new(seeded(250)).run(&cases, |(caller, door, listed, kind, piece)| {
        let (roles, (sub, client, tenant), teams, scope) = caller;
        let caller = Draft::agent().claims(json!({
            "roles": roles, "sub": sub, "client_id": client, "tenant": tenant, "teams": teams, "scope": scope,
        }));
        let (door, (method, list, key, names)) = (&doors[door], KINDS[listed]);
        runtime.block_on(async {
            let mut allowed = Vec::new();
            for &name in names {
                let call = [Draft::call, Draft::prompt, Draft::read][listed](caller.clone(), name);
                let verdict = door.check(call).await;
                // A tool that waits for a person's yes is still the caller's to ask for.
                if verdict.forwarded().is_some() || verdict.summary.reason.starts_with("approval") {
                    allowed.push(name);
                }
            }
            let [shown, hidden] = counts.get();
            counts.set([shown + allowed.len(), hidden + names.len() - allowed.len()]);
            let ask = caller.ask(method);
            let seen = match door.check(ask.clone()).await.forwarded() {
                None => Vec::new(),
                Some(_) => {
                    let answer = Answer::result(kind, json!({list: items(key, names.iter().copied())}));
                    door.pass(ask, Answer { piece, ..answer }).await.names(list, key)
                }
            };
            prop_assert_eq!(seen, allowed);
            Ok(())
        })
    });
    ran.unwrap();
    assert!(counts.get().iter().all(|&count| count > 100), "{counts:?}");
}

#[tokio::test]
async fn all_else_is_kept_as_written_and_the_list_is_marked_private() {
    let door = Door::new(world("{}"));
    let kept = r#"{ "x":[1.10, 123456789012345678901234567890], "name":"acme:crm:\u0073earch" }"#;
    let dropped = r#"{"name":"beta:hr:salaries"},{"title":"no name"},7,{"name":"acme:crm:search","name":"beta:hr:salaries"}"#;
    let message = |tools: &str, caching: &str| {
        format!(
            r#"{{"x":"é","id":7,"result":{{"nextCursor":"a\nb","tools":[{tools}],"_meta":{{"a": 1e400}},{caching}}}}}"#
        )
    };
    for kind in [JSON, EVENTS] {
        for (sent, kept, caching, private) in [
            (
                format!("{dropped},{kept}"),
                kept,
                r#""cacheScope":"public","ttlMs":86400000"#,
                r#""ttlMs":60000"#,
            ),
            (dropped.to_owned(), "", r#""ttlMs":5"#, r#""ttlMs":5"#),
        ] {
            let answer = Answer { piece: 1, ..Answer::of(kind, &message(&sent, caching)) };
            let expected = message(kept, &format!(r#"{private},"cacheScope":"private""#));
            let passed = door.pass(bob(CONSUMER).ask("tools/list"), answer).await;
            assert_eq!(passed.0.as_bytes(), Answer::of(kind, &expected).body);
        }
    }
}

#[tokio::test]
async fn a_resumed_stream_has_each_list_filtered_and_all_else_untouched() {
    let door = Door::new(world("{}"));
    let before = concat!(
        "id: 1\r\nretry: 5\r\ndata:\r\n\r\n: ping\r\n",
        "data: {\"method\":\"notifications/progress\",\"params\":{\"tools\":[]}}\r\n\r\n",
        "data: {\"id\":1,\"result\":{\"content\":[],\"tools\":[{\"name\":\"a tool's own word\"}]}}\r\n\r\n",
    );
    let list = "data: {\"id\":2,\"result\":\r\ndata:{\"prompts\":[{\"name\":\"beta:hr:review\"}]}}\r\nid: 2\r\n\r\n";
    let resume = bob(CONSUMER).request("GET", URL).header("last-event-id", "0");
    let passed = door.pass(resume, Answer::new(EVENTS, [before, list, ": bye\n"].concat())).await;
    let filtered =
        "id: 2\ndata: {\"id\":2,\"result\":{\"prompts\":[],\"cacheScope\":\"private\"}}\n\n";
    assert_eq!(passed.0, [before, filtered, ": bye\n"].concat());
}

#[tokio::test]
async fn a_server_of_one_api_is_filtered_by_its_own_names() {
    let mut world = world("{}");
    world.set("/servers/0", json!({"api": "acme:crm"}));
    let door = Door::new(world);
    let answer =
        Answer::result(JSON, json!({"tools": items("name", ["search", "refund", "list"])}));
    let passed = door.pass(Draft::agent().ask("tools/list"), answer).await;
    assert_eq!(passed.names("tools", "name"), ["search"]);
}

#[tokio::test]
async fn the_gate_asks_for_only_the_answers_that_it_needs() {
    let door = Door::new(world("{}"));
    let initialize_response = Answer::result(JSON, json!({})).header("mcp-session-id", "s");
    door.pass(bob(CONSUMER).ask("initialize"), initialize_response).await;
    let call = |more: serde_json::Value| {
        let params = toolgate::dev::signer::merged(json!({"name": "acme:crm:search"}), more);
        bob(CONSUMER).rpc("tools/call", params)
    };
    let tasks = json!({"extensions": {"io.modelcontextprotocol/tasks": {}}});
    let lists = KINDS.iter().map(|kind| kind.0).chain(["tasks/list", "initialize"]);
    let rows = lists.map(|method| (bob(CONSUMER).ask(method), true)).chain([
        (call(json!({"task": {}})), true),
        (call(json!({"_meta": {"io.modelcontextprotocol/clientCapabilities": tasks}})), true),
        (bob(CONSUMER).request("GET", URL).header("last-event-id", "0"), true),
        (bob(CONSUMER).request("GET", URL), true),
        (bob(CONSUMER).ask("subscriptions/listen"), true),
        (bob(CONSUMER).request("DELETE", URL), true),
        (call(json!({})), false),
        (call(json!({})).header("mcp-session-id", "s"), true),
        (bob(CONSUMER).ping(), false),
    ]);
    for (row, (draft, followed)) in rows.enumerate() {
        assert_eq!(door.check(draft).await.forwarded().unwrap().followed, followed, "row {row}");
    }
}
