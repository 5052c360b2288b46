//! A message that the gate lets through is the same call in TypeScript, Python and Go.

use std::process::Command;

use serde_json::{Value, json};
use toolgate::base::crypto::hex;
use toolgate::base::json::Json;
use toolgate::gate::Call;

use crate::support::node::node;
use crate::support::peers::program;
use crate::support::{Draft, Gateway, Wire, World};
use crate::{ask, samples, spellings};

const POLICY: &str = r#"package toolgate
default allow := true
deny contains "amount" if input.arguments.amount > 100
deny contains "kind" if input.arguments.kind == "secret"
deny contains "status" if input.arguments.task.status == "secret"
"#;

#[tokio::test]
#[ignore = "needs Node, Python and Go: run tests/run"]
async fn a_forwarded_message_is_the_same_call_to_every_reader() {
    let world = World::new();
    world.write("policy.rego", POLICY);
    let gateway = Gateway::new(world);
    let (bob, now) = (Draft::person("stoa.consumer"), gateway.clock.now());
    let token = bob.token(&gateway.world, now);

    let messages = samples(4500, spellings::message());
    let lines: Vec<_> = messages.iter().map(|message| hex(message.iter().copied())).collect();
    let [typescript, python, go] = readers().map(|mut reader| ask(&mut reader, &lines));

    let (mut forwarded, mut disputed) = (0, 0);
    for (index, message) in messages.iter().enumerate() {
        let readings = [&typescript[index], &python[index], &go[index]];
        let wire = bob.clone().body(&**message).wire_with(&token, &gateway.world, now, None);
        if gateway.send_wire(&wire).await.reason() != "forwarded" {
            disputed += usize::from(!readings.iter().all(|own| same(own, readings[0], false)));
            continue;
        }
        forwarded += 1;
        for (place, own) in judged(&gateway, &wire) {
            // JavaScript has only doubles.
            for (reading, keeps_integers) in readings.into_iter().zip([false, true, true]) {
                assert!(
                    reading.get(place).is_some_and(|theirs| same(theirs, &own, keeps_integers)),
                    "`{place}` is {own} to the gate, in {}\nbut {readings:#?}",
                    message.escape_ascii()
                );
            }
        }
    }
    println!("{forwarded} were forwarded, and the readers disagree on {disputed} of the rest");
    assert!(forwarded > 1000 && disputed > 300, "the messages show too little");
}

/// What the gate's verdict rests on.
fn judged(gateway: &Gateway, wire: &Wire) -> Vec<(&'static str, Value)> {
    let snapshot = gateway.gate.snapshot();
    let call =
        Call::read(&wire.request(), &snapshot.servers.all()[0], "", &snapshot.access.catalog);
    let value =
        |json: Option<&Json<'_>>| json.map_or(Value::Null, |own| own.verbatim().parse().unwrap());
    let mut judged = vec![("method", json!(call.method)), ("id", value(call.id.as_ref()))];
    judged.extend(call.name.iter().map(|name| ("name", json!(name))));
    judged.extend(call.uris.iter().map(|uri| ("uri", json!(uri))));
    if let Some(arguments) = &call.arguments {
        let paths = [&["amount"][..], &["kind"], &["task", "status"]];
        judged.extend(paths.map(|path| (path[path.len() - 1], value(arguments.at(path)))));
    }
    judged
}

fn same(left: &Value, right: &Value, keeps_integers: bool) -> bool {
    let same = |(left, right)| same(left, right, keeps_integers);
    match (left, right) {
        (Value::Number(left), Value::Number(right)) => match (left.as_i128(), right.as_i128()) {
            (left, right @ Some(_)) if keeps_integers => left == right,
            _ => left.as_f64() == right.as_f64(),
        },
        (Value::Array(left), Value::Array(right)) => {
            left.len() == right.len() && left.iter().zip(right).all(same)
        }
        (Value::Object(left), Value::Object(right)) => {
            left.len() == right.len()
                && left
                    .iter()
                    .all(|(key, own)| right.get(key).is_some_and(|other| same((own, other))))
        }
        _ => left == right,
    }
}

fn readers() -> [Command; 3] {
    let script = |name| format!("{}/tests/peers/{name}", env!("CARGO_MANIFEST_DIR"));
    let mut python = Command::new(program("venv/bin/python"));
    python.arg(script("read_calls.py"));
    let mut go = Command::new(program("go/bin/go"));
    go.args(["run", &script("read_calls.go")]).env("GOCACHE", program("go").join("cache"));
    [node("read_calls.ts"), python, go]
}
