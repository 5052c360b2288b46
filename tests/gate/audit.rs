//! What the audit log says, and that its chain holds.

use std::fs;

use serde_json::{Value, json};
use toolgate::audit::{ChainKey, Verifier};

use crate::support::{Draft, Gateway, World, eventually};

fn verify(files: &[&str], key: Option<&str>) -> Result<u64, (u64, String)> {
    let mut verifier = Verifier::new(key.map(|key| ChainKey::new(key).unwrap()).as_ref());
    files
        .iter()
        .try_for_each(|file| verifier.read(file.as_bytes()))
        .map_err(|broken| (broken.line, broken.cause))?;
    Ok(verifier.lines)
}

async fn calls(gateway: &Gateway, count: usize) {
    for _ in 0..count {
        assert_eq!(gateway.reason(Draft::person("stoa.consumer")).await, "forwarded");
    }
}

#[tokio::test]
async fn a_line_says_who_did_what_and_holds_no_secret() {
    let gateway = Gateway::new(World::new());
    let trace = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let wire = gateway.sign(
        Draft::agent()
            .tool("acme:crm:refund", json!({"to": "IBAN\n1", "amount": 5.0}))
            .header("traceparent", trace),
    );
    let seen = gateway.send_wire(&wire).await;
    gateway.send_wire(&wire).await;

    let [mut allowed, replayed] = <[Value; 2]>::try_from(gateway.world.audit()).unwrap();
    assert_eq!(replayed["prev"], allowed["hash"]);
    for varying in ["instance", "duration_us", "hash", "arguments_hmac"] {
        allowed.as_object_mut().unwrap().remove(varying).unwrap();
    }
    let expected = json!({
        "v": 1, "time": "2027-01-15T08:00:00.000000Z", "id": seen.told("x-toolgate-decision-id"), "seq": 1, "start": "chain", "prev": "",
        "decision": "allow", "reason": "allowed", "server": "https://mcp.test/mcp", "method": "tools/call", "tool": "acme:crm:refund",
        "caller": {"issuer": "https://idp.test", "subject": "svc", "client": "bot", "tenant": "acme", "persona": "stoa.agent"},
        "binding": "dpop", "policy_rule": format!("{}:2", gateway.world.path("policy.rego").display()),
        "revision": gateway.gate.snapshot().revision, "source_ip": "192.0.2.1", "trace_id": "4bf92f3577b34da6a3ce929d0e0e4736",
    });
    assert_eq!(allowed, expected);
    assert_eq!(
        [&replayed["decision"], &replayed["reason"], &replayed["caller"]["client"]],
        ["deny", "proof_replayed", "bot"]
    );
}

#[tokio::test]
async fn argument_values_are_recorded_on_request_and_stay_text() {
    let mut world = World::new();
    world.set("/audit", json!({"arguments": true}));
    let gateway = Gateway::new(world);
    let arguments = json!({"text": "\n{\"v\":1}", "start": "chain", "z": {"a": 1, "seq": 9, "prev": "", "hash": "x"}});
    gateway.send(Draft::agent().tool("acme:crm:search", arguments.clone())).await;
    gateway.send(Draft::agent().tool("\",\"decision\":\"allow\n", json!({}))).await;
    let lines = gateway.world.audit();
    assert_eq!((&lines[0]["arguments"], &lines[1]["decision"]), (&arguments, &json!("deny")));
    assert_eq!(verify(&[&gateway.world.read("audit.jsonl")], None), Ok(2));
}

#[tokio::test]
async fn verify_names_the_first_bad_line() {
    let gateway = Gateway::new(World::new());
    calls(&gateway, 5).await;
    let other = Gateway::new(World::new());
    calls(&other, 5).await;
    let (log, other) = (gateway.world.read("audit.jsonl"), other.world.read("audit.jsonl"));
    let (lines, other): (Vec<_>, Vec<_>) = (log.lines().collect(), other.lines().collect());
    let changed = lines[2].replace("bob", "eve");
    for (damaged, line, cause) in [
        (vec![lines[0], lines[1], &changed, lines[3]], 3, "it was changed"),
        (vec![lines[0], lines[2]], 2, "missing or out of order"),
        (vec![lines[0], lines[1], lines[1]], 3, "missing or out of order"),
        (vec![lines[1], lines[2]], 1, "lines before it are missing"),
        (vec![lines[0], other[1]], 2, "replaced"),
        (vec![lines[0], "{}", lines[1]], 2, "not an audit line"),
        (vec![lines[0], &lines[1][..99]], 2, "cut short"),
        (vec![lines[0], r#"{"v":2,"x":1}"#], 2, "needs a newer toolgate"),
    ] {
        let (found, message) = verify(&[&damaged.join("\n")], None).unwrap_err();
        assert!(found == line && message.contains(cause), "{found}: {message}");
    }
    assert_eq!(verify(&[&format!("\u{feff}{}\r\n", log.replace('\n', "\r\n"))], None), Ok(5));
}

#[tokio::test]
async fn a_keyed_chain_verifies_only_with_its_key() {
    let (mut world, key) = (World::new(), "k".repeat(32));
    world.write("audit.key", format!("{key}\r\n"));
    world.set("/audit", json!({"key_file": "audit.key"}));
    let gateway = Gateway::new(world);
    calls(&gateway, 2).await;
    let log = gateway.world.read("audit.jsonl");
    assert_eq!(verify(&[&log], Some(&key)), Ok(2));
    assert!(verify(&[&log], None).unwrap_err().1.contains("--key-file"));
    assert!(verify(&[&log], Some(&"x".repeat(32))).unwrap_err().1.contains("not its key"));
}

#[tokio::test]
async fn the_chain_runs_across_restarts_and_every_kind_of_rotation() {
    let rotate = |world: &World, name: &str| {
        fs::rename(world.path("audit.jsonl"), world.path(name)).unwrap()
    };
    let gateway = Gateway::new(World::new());
    calls(&gateway, 2).await;
    let gateway = gateway.restart().await;
    calls(&gateway, 2).await;
    rotate(&gateway.world, "1");
    calls(&gateway, 2).await;
    gateway.world.write("2", gateway.world.read("audit.jsonl"));
    gateway.world.write("audit.jsonl", "");
    calls(&gateway, 2).await;
    let (world, clock) = gateway.stop().await;
    rotate(&world, "3");
    let gateway = Gateway::starting(world, clock);
    calls(&gateway, 2).await;

    let files = ["1", "2", "3", "audit.jsonl"].map(|name| gateway.world.read(name));
    let [first, second, third, last] = files.each_ref().map(String::as_str);
    assert_eq!(verify(&[first, second, third, last], None), Ok(10));
    assert_eq!(gateway.world.audit()[1]["seq"], 10);
    assert_eq!(verify(&[third], None), Ok(2));
    assert!(verify(&[first, third], None).unwrap_err().1.contains("missing"));
}

#[tokio::test]
async fn a_line_torn_by_a_crash_is_kept_inside_the_chain() {
    let gateway = Gateway::new(World::new());
    calls(&gateway, 2).await;
    let (world, clock) = gateway.stop().await;
    world.write("audit.jsonl", world.read("audit.jsonl") + r#"{"v":1,"time":"20"#);
    let gateway = Gateway::starting(world, clock);
    calls(&gateway, 1).await;
    assert_eq!(verify(&[&gateway.world.read("audit.jsonl")], None), Ok(4));
    assert_eq!(
        [&gateway.world.audit()[2]["kind"], &gateway.world.audit()[2]["text"]],
        ["torn", r#"{"v":1,"time":"20"#]
    );
}

#[tokio::test]
async fn lines_cut_from_the_end_show_after_the_next_start() {
    let gateway = Gateway::new(World::new());
    calls(&gateway, 3).await;
    let (world, clock) = gateway.stop().await;
    world.write("audit.jsonl", world.read("audit.jsonl").split_inclusive('\n').next().unwrap());
    let gateway = Gateway::starting(world, clock);
    calls(&gateway, 1).await;
    assert_eq!(verify(&[&gateway.world.read("audit.jsonl")], None).unwrap_err().0, 2);
}

#[tokio::test]
async fn a_file_that_is_in_use_or_not_a_log_is_left_alone() {
    let open = |world: &World| {
        toolgate::gate::Gate::open(world.snapshot().into(), Default::default()).err().unwrap()
    };
    let mut gateway = Gateway::new(World::new());
    assert!(
        open(gateway.world.set("", json!({"state_dir": "other-state"})))
            .contains("another toolgate is writing")
    );
    for text in ["notes\n", "notes"] {
        let world = World::new();
        world.write("audit.jsonl", text);
        assert!(open(&world).contains("does not end with a line of toolgate's"));
        assert_eq!(world.read("audit.jsonl"), text);
    }
}

#[tokio::test]
async fn strangers_past_the_rate_become_counts_and_callers_never_do() {
    let mut world = World::new();
    world.set("/audit", json!({"stranger_rate": 3}));
    let gateway = Gateway::new(world);
    for round in 0..10 {
        // Checks on either side of a second's end come in any order.
        gateway.clock.step(if round % 2 == 0 { 1 } else { -1 });
        assert_eq!(gateway.reason(Draft::agent().without("authorization")).await, "token_missing");
        assert_eq!(
            gateway.reason(Draft::agent().tool("acme:crm:export", json!({}))).await,
            "not_whitelisted"
        );
    }
    let (world, _) = gateway.stop().await;
    let lines = world.audit();
    let own_lines = |reason: &str| {
        lines.iter().filter(|line| line["reason"] == reason && line["kind"].is_null()).count()
    };
    let counted: u64 = lines
        .iter()
        .filter(|line| line["kind"] == "count")
        .map(|line| line["count"].as_u64().unwrap())
        .sum();
    assert_eq!((own_lines("token_missing"), counted, own_lines("not_whitelisted")), (3, 7, 10));
}

#[tokio::test]
async fn strangers_cannot_hide_the_use_of_a_stolen_token() {
    let mut world = World::new();
    world.set("/audit", json!({"stranger_rate": null}));
    let gateway = Gateway::new(world);
    for _ in 0..30 {
        assert_eq!(gateway.reason(Draft::agent().without("authorization")).await, "token_missing");
    }
    for _ in 0..30 {
        assert_eq!(gateway.reason(Draft::agent().without("dpop")).await, "proof_missing");
    }
    let lines = gateway.stop().await.0.audit();
    let named = lines.iter().filter(|line| line["caller"]["client"] == "bot");
    assert_eq!(named.count(), 20);
}

#[tokio::test]
async fn a_log_that_cannot_be_written_refuses_calls_and_then_tells_the_truth() {
    let mut world = World::new();
    world.set("/audit", json!({"file": "logs/audit.jsonl", "timeout": "1s"}));
    let gateway = Gateway::new(world);
    let world = &gateway.world;
    calls(&gateway, 1).await;
    fs::rename(world.path("logs"), world.path("earlier")).unwrap();
    world.write("logs", "a file where the folder was");

    let late = gateway.send(Draft::person("stoa.consumer")).await;
    assert_eq!((late.status, late.reason()), (503, "audit_unavailable"));
    assert_eq!(gateway.reason(Draft::person("stoa.consumer")).await, "audit_unavailable");
    assert_eq!(
        gateway.reason(Draft::agent().request("GET", "https://mcp.test/healthz")).await,
        "forwarded"
    );
    assert_eq!(gateway.gate.readiness(), Err("the audit log cannot be written"));

    fs::remove_file(world.path("logs")).unwrap();
    eventually("the log is written again", async || gateway.gate.readiness().is_ok()).await;
    calls(&gateway, 1).await;
    gateway.gate.close().await;
    let log = world.read("logs/audit.jsonl");
    assert!(verify(&[&world.read("earlier/audit.jsonl"), &log], None).is_ok());
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let last_word = lines
        .iter()
        .rfind(|line| line["id"] == late.header("x-toolgate-decision-id").unwrap())
        .unwrap();
    assert_eq!([&last_word["kind"], &last_word["decision"]], ["correction", "deny"]);
    assert!(lines.iter().any(|line| line["kind"] == "count"
        && line["reason"] == "audit_unavailable"
        && line["count"] == 1));
}

#[test]
fn a_log_of_format_1_verifies() {
    assert_eq!(verify(&[include_str!("audit-format-1.jsonl")], None), Ok(7));
}
