//! A policy that is given only what it can read, and is cached by that, decides as on the whole input.
//!
//! An input is the choices from which `grammar.rs` writes a policy and its calls.

#![no_main]

mod grammar;

use std::sync::LazyLock;

use arbitrary::Unstructured;
use libfuzzer_sys::{Corpus, fuzz_target};
use serde_json::{Value, json};
use toolgate::base::clock::Time;
use toolgate::base::files::Files;
use toolgate::base::json::Json;
use toolgate::base::memory_budget::MemoryLimit;
use toolgate::base::problems::Problems;
use toolgate::config::Snapshot;
use toolgate::identity::Unverified;
use toolgate::policy::{BuildContext, Input, Policy, PolicyConfig};
use toolgate_fuzz::{ISSUER, URL, World, block_on};

fuzz_target!(|input: &[u8]| -> Corpus {
    let (world, snapshot) = &*SETTING;
    let mut choices = Unstructured::new(input);
    let [rules, library] =
        [grammar::POLICY, grammar::LIBRARY].map(|start| grammar::write(start, &mut choices));
    world.write("rules.rego", &rules);
    world.write("library.rego", &library);
    let Some(narrow) = load(world, &["rules.rego", "library.rego"], true) else {
        return Corpus::Reject;
    };
    let whole = load(world, &["rules.rego", "library.rego", "witness.rego"], false).unwrap();

    let server = &*snapshot.servers.all()[0];
    // Each call changes one thing in the call before, which is where a key that is too narrow shows.
    let object = json!({"a": {"a": 1, "b": "a"}, "b": [1, {"a": true}], "c": "a"});
    let mut facts = json!({"arguments": object, "claims": object, "hour": 0, "op": 0});
    for _ in 0..8 {
        let mut claims = facts["claims"].clone();
        for (name, value) in [("iss", ISSUER), ("aud", URL), ("sub", "bob"), ("tenant", "acme")] {
            claims[name] = value.into();
        }
        claims["exp"] = 4_000_000_000_u64.into();
        let (claims, arguments) = (claims.to_string(), facts["arguments"].to_string());
        let now = Time::from_unix(1_800_000_000 + 3600 * i64::from(facts["hour"] != 0));
        let caller = snapshot.identity.suppose(Unverified::Claims(claims.as_bytes()), server, now);
        let caller = caller.unwrap();
        let tool = if facts["op"] == 0 { "acme:crm:search" } else { "acme:crm:refund" };
        let tool = snapshot.access.catalog.tool(tool).unwrap();
        let used = snapshot.access.locate(caller.token(), server, (tool, None), &Json::Null);
        let input = Input {
            access: &snapshot.access,
            token: caller.token(),
            persona: None,
            used: &used.unwrap(),
            arguments: &Json::parse(arguments.as_bytes()).unwrap(),
            path_parameters: &Json::EMPTY_OBJECT,
            schema: None,
            body_unread: false,
            responses: None,
            request: &toolgate::call::Request::default(),
            server,
            source: Some([192, 0, 2, 1].into()),
            now,
        };
        let [narrow, whole] = [&narrow, &whole].map(|policy| block_on(policy.decide(&input)));
        assert_eq!(narrow, whole, "\n{rules}\n{library}\n{facts}");
        change(&mut facts, &mut choices);
    }
    Corpus::Keep
});

fn change(facts: &mut Value, choices: &mut Unstructured<'_>) {
    let path = grammar::write(grammar::FACT, choices);
    let (parents, name) = path.rsplit_once('/').unwrap();
    let parent = parents.split('/').skip(1).fold(facts, |object, key| {
        if !object[key].is_object() {
            object[key] = json!({});
        }
        &mut object[key]
    });
    match serde_json::from_str(&grammar::write(grammar::VALUE_OR_NONE, choices)) {
        Ok(value) => parent[name] = value,
        Err(_) => drop(parent.as_object_mut().unwrap().remove(name)),
    }
}

fn load(world: &World, files: &[&str], cache: bool) -> Option<Policy> {
    let config = json!({"rego": files, "data": ["data.json"], "cache": cache, "timeout": "20s"});
    let config: PolicyConfig = serde_saphyr::from_str(&config.to_string()).unwrap();
    let path = world.path("toolgate.yaml");
    let mut problems = Problems::new(&path);
    let memory_limit = MemoryLimit::from_bytes(1 << 30);
    let context = BuildContext {
        catalog: &SETTING.1.access.catalog,
        state_dir: &world.path("state"),
        memory_limit,
        previous: None,
    };
    let policy = Policy::build(&config.into(), &context, &mut Files::beside(&path), &mut problems);
    policy.filter(|_| !problems.has_errors())
}

static SETTING: LazyLock<(World, Snapshot)> = LazyLock::new(|| {
    let world = World::new();
    world.write("data.json", r#"{"names": {"a": "a", "b": "c"}, "values": [1, "a", true]}"#);
    // No verdict needs this rule, but it makes the gate hand over the whole input.
    world.write("witness.rego", "package witness\nall := [input]\n");
    let snapshot = world.snapshot();
    (world, snapshot)
});
