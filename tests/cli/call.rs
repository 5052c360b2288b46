//! `toolgate token` and `toolgate call`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::starter::{BOT, SUPPORT, Starter, assert_has, each, text};
use crate::support::eventually;
use crate::support::process::{BINARY, Output, Process, toolgate};
use crate::support::servers::{Authority, Recorder};

#[test]
fn a_token_has_each_fact_where_its_issuer_keeps_it() {
    let starter = Starter::edited("dev/jwks.json", "dev/jwks.json\n    claims: {tenant: /org/id}");
    let certificate = Authority::new().issue("bot");
    starter.write("bot.pem", &certificate.pem);
    let flags = r#"--scope a,b --ttl 90s --cert bot.pem --dpop-key new.key --claims {"acr":"2"}"#;
    let token = starter.run(&format!("token --json {SUPPORT} {flags}")).json();
    let claims = &token["claims"];
    assert_eq!(token["token_type"], "DPoP");
    assert_eq!(claims["org"], json!({"id": "acme"}));
    assert_eq!([&claims["scope"], &claims["acr"]], ["a b", "2"]);
    assert_eq!(claims["aud"], "http://localhost:8080/mcp");
    assert_eq!(claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap(), 90);
    assert_eq!(claims["cnf"]["x5t#S256"], certificate.thumbprint.to_string());
    let again = starter.run("token --json --dpop-key new.key").json();
    assert_eq!(text(&again["claims"]["cnf"]["jkt"]), claims["cnf"]["jkt"]);
}

#[tokio::test]
async fn a_call_shows_the_result_or_the_refusal() {
    let folder = TempDir::new().unwrap();
    let mut command = Command::new(BINARY);
    let _demo =
        Process::spawn(command.args(["demo", "--json", "--dir", "."]), folder.path(), "demo");
    let report =
        || serde_json::from_slice::<Value>(&fs::read(folder.path().join("demo.out")).unwrap());
    eventually("the demo serves", async || report().is_ok()).await;
    let url = text(&report().unwrap()["url"]);
    let run = |words: String| toolgate(folder.path(), &words, &[]);
    let token = run(format!("token {BOT} --dpop-key dev/agent.key")).succeeded();
    let call = |words: &str| run(format!("call {url} --token {token} {words}"));

    let listed = call("stoa_list_tools --dpop-key dev/agent.key").json();
    assert_eq!(each(&listed["structuredContent"]["tools"], "name").len(), 4);
    let refused = call("acme:crm:send_email --dpop-key dev/agent.key");
    assert_eq!((refused.code, &*refused.out), (1, ""));
    assert_has(&refused.err, "403 not_whitelisted");
    let waiting = call(r#"acme:crm:delete_customer {"id":"9"} --dpop-key dev/agent.key --json"#);
    assert_eq!((waiting.code, &waiting.json()["reason"]), (1, &json!("approval_required")));
    let unproven = call("acme:crm:search_customers --json").json();
    assert_eq!(
        [&unproven["status"], &unproven["reason"]],
        [&json!(401), &json!("token_sent_as_bearer")]
    );
}

async fn call(words: String) -> Output {
    let call = move || toolgate(&std::env::temp_dir(), &format!("call {words}"), &[]);
    tokio::task::spawn_blocking(call).await.unwrap()
}

#[tokio::test]
async fn a_rest_call_can_go_by_another_address() {
    let server = Recorder::start(|_| (201, r#"{"id":7}"#.into())).await;
    let flags = format!("-X POST -d {{}} -H x-a:b --token t --via http://{}", server.address);
    assert_eq!(call(format!("https://api.test/orders?a=1 {flags}")).await.json(), json!({"id": 7}));
    let seen = server.requests.lock().unwrap().pop().unwrap();
    assert_eq!((&*seen.method, &*seen.target, &*seen.body), ("POST", "/orders?a=1", &b"{}"[..]));
    for (name, value) in [("host", "api.test"), ("authorization", "Bearer t"), ("x-a", "b")] {
        assert!(seen.headers.contains(&(name.into(), value.into())), "{name}");
    }
}

#[tokio::test]
async fn an_older_server_gets_a_handshake() {
    let method = |body: &[u8]| text(&serde_json::from_slice::<Value>(body).unwrap()["method"]);
    let server = Recorder::start(move |request| {
        let result =
            |result: Value| json!({"jsonrpc": "2.0", "id": 1, "result": result}).to_string();
        match &*method(&request.body) {
            _ if request.headers.iter().any(|(name, _)| name == "mcp-method") => {
                (400, String::new())
            }
            "initialize" => (200, result(json!({"protocolVersion": "2025-06-18"}))),
            _ => (200, result(json!({"tools": []}))),
        }
    })
    .await;
    assert_eq!(call(format!("http://{}/mcp", server.address)).await.json(), json!({"tools": []}));
    let methods: Vec<_> =
        server.requests.lock().unwrap().iter().map(|seen| method(&seen.body)).collect();
    assert_eq!(methods, ["tools/list", "initialize", "notifications/initialized", "tools/list"]);
}
