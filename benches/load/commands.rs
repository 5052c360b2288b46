//! How long each command takes, on small input and on large.

use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use toolgate::dev::load::Pace;

use crate::calls::Calls;
use crate::people::{Admin, PORTAL, with_portal};
use crate::rounds::{IN_FLIGHT, median, millis};
use crate::servers::Server;
use crate::setup::{Setup, Size};
use crate::support::URL;
use crate::support::process::toolgate;
use crate::work::ATTESTER;
use crate::{sized, table};

pub async fn time() {
    let (admin, work) = Admin::with_work();
    let starter = tempfile::tempdir().unwrap();
    let here = starter.path();
    toolgate(here, "init . --template all", &[]).succeeded();
    on_configs(here, &Setup::new(&work, Size::Large).save());

    table(2, "Command | On | Time");
    let row = |name: &str, on: &str, rest: &str, says: &str| {
        println!("| `{name}` | {on} | {} |", timed(here, &format!("{name} {rest}"), says));
    };
    row("demo --once", "", "", "");
    row("init", "all templates", "new-RUN --template all", "wrote");
    for operations in [10, sized(10_000, 100)] {
        let text = openapi(operations);
        let on = format!("OpenAPI, {operations} operations, {} kB", text.len() / 1000);
        std::fs::write(here.join("api.json"), text).unwrap();
        row("import", &on, "api.json --api acme:shop", &format!("update_{}", operations - 1));
    }
    toolgate(here, "attest --key change.key --jwks", &[]).succeeded();
    let call = format!("--attester {ATTESTER} --server {URL} --client bot --tool acme:crm:delete");
    row("attest", "", &format!("--key change.key {call}"), "eyJ");

    let (server, lines) = (Server::toolgate(&work, work.setup()).await, sized(1_000_000, 2000));
    let at_most = Duration::from_mins(2);
    server
        .run(Calls::TOKEN, Pace { count: lines, in_flight: IN_FLIGHT, rate: None, at_most })
        .await;
    let log = server.setup.path().join("audit.jsonl");
    let text = std::io::BufReader::new(std::fs::File::open(&log).unwrap());
    let lines = std::io::BufRead::split(text, b'\n').count();
    let on = format!("{lines} lines, {} MB", log.metadata().unwrap().len() / 1_000_000);
    row("audit verify", &on, log.to_str().unwrap(), &format!("intact: {lines} lines"));

    let server = Server::toolgate(&work, with_portal(work.setup())).await;
    admin.grant(&server, 200).await;
    let (address, token) = (server.portal.unwrap(), admin.token());
    let portal = format!("--portal {PORTAL} --via http://{address} --token {token}");
    row("approvals list", "50 of 200 grants", &portal, "granted");
    row("agents list", "100 agents in the config", &portal, "");
    row("revoke", "", &format!("--subject person-RUN {portal}"), "");
}

fn on_configs(starter: &Path, large: &Setup) {
    let tests = "caller: {client: agent-70, roles: [stoa.agent]}\ntests: [{tool: \"tenant7:api0:operation_1\", expect: allow}]";
    std::fs::create_dir(large.path().join("tests")).unwrap();
    std::fs::write(large.path().join("tests/table.yaml"), tests).unwrap();
    let key = starter.join("dev/issuer.key");

    table(1, &format!("Command | Starter | {}", Size::Large.describe()));
    for command in [
        "validate",
        "explain CALLER --tool TOOL",
        "test",
        "tools",
        "tools CALLER",
        "token CALLER --key KEY",
    ] {
        let on = |folder: &Path, client: &str, tool: &str| {
            let line = command
                .replace("CALLER", &format!("--role stoa.agent --client {client}"))
                .replace("TOOL", tool)
                .replace("KEY", key.to_str().unwrap());
            timed(folder, &line, "")
        };
        let small = on(starter, "support-bot", "acme:crm:search_customers");
        let large = on(large.path(), "agent-70", "tenant7:api0:operation_1");
        println!("| `{command}` | {small} | {large} |");
    }
}

/// The median of three runs, each of which must succeed and print `says`. `RUN` becomes its number.
fn timed(folder: &Path, command: &str, says: &str) -> String {
    let times = (0..sized(3, 1)).map(|run| {
        let (line, started) = (command.replace("-RUN ", &format!("-{run} ")), Instant::now());
        let output = toolgate(folder, &line, &[]);
        let time = millis(started.elapsed());
        assert!(output.succeeded().contains(says), "`{says}` was not printed");
        time
    });
    format!("{:.0} ms", median(times))
}

fn openapi(operations: usize) -> String {
    let schema = json!({"$ref": "#/components/schemas/Order"});
    let paths = (0..operations).map(|index| {
        let operation = json!({
            "operationId": format!("update_{index}"), "summary": "Changes an order, and tells its owner.",
            "parameters": [{"name": "id", "in": "path", "required": true, "schema": {"type": "string"}}],
            "requestBody": {"content": {"application/json": {"schema": schema}}},
            "responses": {"200": {"description": "The order as it now is"}},
        });
        (format!("/shop{index}/orders/{{id}}"), json!({"put": operation}))
    });
    let fields = (0..10).map(|index| (format!("field_{index}"), json!({"type": "string"})));
    let order = json!({"type": "object", "properties": Value::from_iter(fields)});
    let (info, paths) = (json!({"title": "Shop", "version": "1"}), Value::from_iter(paths));
    let components = json!({"schemas": {"Order": order}});
    format!(
        "{:#}",
        json!({"openapi": "3.1.0", "info": info, "paths": paths, "components": components})
    )
}
