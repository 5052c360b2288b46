//! The reference server `server-everything` as the upstream.

use serde_json::{Value, json};

use crate::site::{Door, Site, Upstream, each, refusal, said};
use crate::support::node::McpClient;

through_both_doors!(
    each_caller_sees_and_uses_only_its_own_part,
    progress_updates_and_questions_arrive_while_a_stream_is_open,
    a_session_and_its_tasks_belong_to_one_caller,
    a_replayed_list_is_filtered_too,
);

const DOCUMENT: &str = "demo://resource/static/document/features.md";
const WHITELIST: [&str; 4] =
    ["acme:demo:echo", "acme:demo:simple-prompt", DOCUMENT, "demo://resource/dynamic/text/*"];

async fn start(door: Door) -> (Site, Upstream) {
    let (upstream, mut world) = Upstream::imported("everything.ts", &WHITELIST).await;
    // The server offers this tool only to clients that can be asked, so `import` did not see it.
    let mut apis: Value = serde_saphyr::from_str(&world.read("demo.yaml")).unwrap();
    apis[0]["tools"]["trigger-elicitation-request"] = json!({"effect": "read"});
    world.set("/catalog", json!({"include": null, "apis": apis}));
    (Site::start(door, world, upstream.address, None).await, upstream)
}

async fn connect(site: &Site, who: &str) -> McpClient {
    McpClient::connect(json!({"url": site.url, "token": site.token(who)})).await
}

async fn each_caller_sees_and_uses_only_its_own_part(door: Door) {
    let (site, upstream) = start(door).await;
    let mut direct = McpClient::connect(json!({"url": upstream.url()})).await;
    let (mut bob, mut bot) = (connect(&site, "bob").await, connect(&site, "bot").await);

    for (method, list, key, own) in [
        ("tools/list", "tools", "name", "echo"),
        ("prompts/list", "prompts", "name", "simple-prompt"),
        ("resources/list", "resources", "uri", DOCUMENT),
        (
            "resources/templates/list",
            "resourceTemplates",
            "uriTemplate",
            "demo://resource/dynamic/text/{resourceId}",
        ),
    ] {
        let all = direct.request(method, json!({})).await["result"][list].take();
        assert!(each(&all, key).len() > 1);
        assert_eq!(bob.request(method, json!({})).await["result"][list], all);
        assert_eq!(each(&bot.request(method, json!({})).await["result"][list], key), [own]);
    }

    let completion = json!({
        "ref": {"type": "ref/prompt", "name": "completable-prompt"},
        "argument": {"name": "department", "value": "E"},
    });
    let weather = json!({"name": "args-prompt", "arguments": {"city": "Oslo"}});
    for (method, params, for_bot) in [
        ("tools/call", json!({"name": "echo", "arguments": {"message": "hé\n\"✓"}}), true),
        ("tools/call", json!({"name": "get-tiny-image"}), false),
        ("prompts/get", json!({"name": "simple-prompt"}), true),
        ("prompts/get", weather, false),
        ("completion/complete", completion, false),
        ("resources/read", json!({"uri": DOCUMENT}), true),
        ("resources/read", json!({"uri": DOCUMENT.replace("features", "startup")}), false),
    ] {
        let result = direct.request(method, params.clone()).await["result"].take();
        assert!(result.is_object(), "{params}");
        assert_eq!(bob.request(method, params.clone()).await["result"], result);
        let line = bot.request(method, params).await;
        match for_bot {
            true => assert_eq!(line["result"], result),
            false => assert_eq!(refusal(&line), "not_whitelisted"),
        }
    }
    let uri = "demo://resource/dynamic/text/7";
    let read = bot.request("resources/read", json!({"uri": uri})).await;
    assert_eq!(each(&read["result"]["contents"], "uri"), [uri]);
}

async fn progress_updates_and_questions_arrive_while_a_stream_is_open(door: Door) {
    let (site, _upstream) = start(door).await;
    let capabilities = json!({"elicitation": {"form": {}}});
    let options =
        json!({"url": site.url, "token": site.token("bob"), "capabilities": capabilities});
    let mut client = McpClient::connect(options).await;

    let asked = client.call("trigger-elicitation-request", json!({})).await;
    assert!(asked["elicitation"]["requestedSchema"].is_object(), "{asked:#}");
    let answered = client.send(json!({"action": "accept", "content": {"name": "Grace"}})).await;
    assert!(each(&answered["result"]["content"], "text").concat().contains("Grace"));

    // Updates come on the GET stream.
    let subscribed = client.request("resources/subscribe", json!({"uri": DOCUMENT})).await;
    assert_eq!(subscribed["result"], json!({}));
    said(&client.call("toggle-subscriber-updates", json!({})).await);
    let update = client.send(json!({"notification": "notifications/resources/updated"})).await;
    assert_eq!(update["result"]["params"]["uri"], DOCUMENT);

    // This call would take an hour, so a door that held the answer back would show no progress.
    let arguments = json!({"duration": 3600, "steps": 36_000});
    let params = json!({"name": "trigger-long-running-operation", "arguments": arguments});
    let first = client.send(json!({"method": "tools/call", "params": params, "progress": true}));
    assert_eq!(first.await["progress"], json!({"progress": 1, "total": 36_000}));
    assert_eq!(client.receive().await["progress"]["progress"], 2);
}

async fn a_session_and_its_tasks_belong_to_one_caller(door: Door) {
    let (site, _upstream) = start(door).await;
    let (mut bob, mut alice) = (connect(&site, "bob").await, connect(&site, "alice").await);
    let session = bob.connected["result"]["session"].clone();
    let join = async |who| {
        let options = json!({"url": site.url, "token": site.token(who), "session": session});
        McpClient::connect(options).await
    };

    let mut intruder = join("alice").await;
    assert_eq!(refusal(&intruder.request("ping", json!({})).await), "session_foreign");
    assert_eq!(refusal(&intruder.send(json!({"end": true})).await), "session_foreign");
    // The owner may go on with a new token.
    assert_eq!(join("bob").await.request("ping", json!({})).await["result"], json!({}));

    let call =
        json!({"name": "simulate-research-query", "arguments": {"topic": "owls"}, "task": {}});
    let id = bob.request("tools/call", call).await["result"]["task"]["taskId"].take();
    let task = json!({"taskId": id.as_str().unwrap()});
    // She asks before he does, so only the server's answer can have told the gate whose it is.
    for method in ["tasks/get", "tasks/result", "tasks/cancel"] {
        assert_eq!(refusal(&alice.request(method, task.clone()).await), "task_foreign");
    }
    assert_eq!(alice.request("tasks/list", json!({})).await["result"]["tasks"], json!([]));
    let listed = bob.request("tasks/list", json!({})).await;
    assert_eq!(each(&listed["result"]["tasks"], "taskId"), [&id]);
    assert!(said(&bob.request("tasks/result", task).await).contains("owls"));
    assert_eq!(bob.send(json!({"end": true})).await["result"], json!({}));
}

/// A server that can resume streams sends an answer again on a GET, where no list was asked for.
async fn a_replayed_list_is_filtered_too(door: Door) {
    let (site, _upstream) = start(door).await;
    let client = connect(&site, "bot").await;
    let session = client.connected["result"]["session"].as_str().unwrap();
    let request = |method| {
        let request = site.http.request(method, &site.url).bearer_auth(site.token("bot"));
        request
            .header("accept", "application/json, text/event-stream")
            .header("mcp-protocol-version", "2025-11-25")
            .header("mcp-session-id", session)
    };

    let list = request(http::Method::POST).header("content-type", "application/json");
    let list = list.body(r#"{"jsonrpc":"2.0","id":"list","method":"tools/list"}"#);
    let events = list.send().await.unwrap().text().await.unwrap();
    let first = events.lines().find_map(|line| line.strip_prefix("id:")).unwrap().trim();

    let again = request(http::Method::GET).header("last-event-id", first);
    let (mut again, mut events) = (again.send().await.unwrap(), Vec::new());
    let answer = loop {
        events.extend(again.chunk().await.unwrap().expect("the list is replayed"));
        let text = String::from_utf8_lossy(&events);
        let mut data = text.lines().filter_map(|line| line.strip_prefix("data:"));
        if let Some(answer) = data.find_map(|data| serde_json::from_str::<Value>(data).ok()) {
            break answer;
        }
    };
    assert_eq!(each(&answer["result"]["tools"], "name"), ["echo"]);
}
