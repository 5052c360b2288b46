//! What the operator's files may hold.

use serde_json::{Value, json};

use crate::support::World;

#[track_caller]
fn assert_loads_only_the_first(problems: [String; 2], cause: &str) {
    let [within, past] = problems;
    assert!(!within.contains("error"), "{within}");
    let errors: Vec<_> = past.lines().filter(|line| line.contains("error")).collect();
    assert!(matches!(errors[..], [only] if only.contains(cause)), "{past}");
}

fn with_data(yaml: String) -> String {
    let mut world = World::new();
    world.set("/policy", json!({"data": ["data.yaml"]})).write("data.yaml", yaml);
    world.problems()
}

fn with_openapi(paths: impl Iterator<Item = Value>, components: Value) -> String {
    let paths = Value::from_iter(paths.enumerate().map(|(at, item)| (format!("/p{at}"), item)));
    let mut world = World::new();
    let document = json!({"openapi": "3.1.0", "paths": paths, "components": components});
    world.set("/catalog/apis/1", json!({"openapi": "api.json"}));
    world.write("api.json", document.to_string());
    world.problems()
}

#[test]
fn aliases_of_aliases_are_stopped() {
    let levels = |count: usize| {
        let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(10));
        with_data(format!("a0: &a0 x\n{}", (1..=count).map(level).collect::<String>()))
    };
    assert_loads_only_the_first([5, 30].map(levels), "once its aliases are written out");
}

#[test]
fn aliases_of_a_long_text_are_stopped() {
    let text = "x".repeat(1 << 20);
    let uses = |count| with_data(format!("a: &a {text}\nb: [{}]", "*a,".repeat(count)));
    assert_loads_only_the_first([100, 100_000].map(uses), "once its aliases are written out");
}

#[test]
fn yaml_nests_128_deep() {
    let nested = |depth: usize| with_data(format!("a:\n{}x", "- ".repeat(depth - 1)));
    // A test's thread has a quarter of the main thread's stack, and this build's frames are large.
    let reading = std::thread::Builder::new().stack_size(32 << 20);
    let problems = reading.spawn(move || [128, 129].map(nested)).unwrap().join().unwrap();
    assert_loads_only_the_first(problems, "more than 128 deep");
}

#[test]
fn a_file_may_have_128_mib_and_folders_nest_16_deep() {
    let world = World::new();
    std::fs::File::create(world.path("jwks.json")).unwrap().set_len((128 << 20) + 1).unwrap();
    assert!(world.problems().contains("larger than 128 MiB"));

    let below = |depth| {
        let mut world = World::new();
        let rule = "package toolgate\nallow := true";
        world
            .set("/policy", json!({"rego": ["p"]}))
            .write(&format!("p/{}a.rego", "d/".repeat(depth)), rule);
        world.problems()
    };
    assert_loads_only_the_first([16, 17].map(below), "nest too deeply");
}

#[test]
fn a_body_that_operations_share_is_not_copied_without_end() {
    let fields =
        Value::from_iter((0..2000).map(|at| (format!("f{at}"), json!({"type": "string"}))));
    let body = |schema| json!({"content": {"application/json": {"schema": schema}}});
    let shared = |(operations, name): (usize, &str)| {
        let bodies = json!({
            "inline": body(json!({"properties": fields})),
            "named": body(json!({"$ref": "#/components/schemas/order"})),
        });
        let item = json!({"post": {"requestBody": {"$ref": format!("#/components/requestBodies/{name}")}}});
        let components =
            json!({"requestBodies": bodies, "schemas": {"order": {"properties": fields}}});
        with_openapi(std::iter::repeat_n(item, operations), components)
    };
    let advice = "move their schemas to `components/schemas`";
    assert_loads_only_the_first([(50, "inline"), (5000, "inline")].map(shared), advice);
    assert!(!shared((5000, "named")).contains("error"));
}

#[test]
fn references_may_double_at_each_step_but_not_go_round() {
    let to = |name: String| json!({"$ref": format!("#/components/{name}")});
    let doubling =
        (0..50).map(|at| (format!("s{at}"), json!({"allOf": vec![to(format!("s{}", at + 1)); 2]})));
    let mut components = Value::from_iter(doubling);
    components["s50"] = to("s0".into());
    components["item"] =
        json!({"get": {"parameters": [{"name": "q", "in": "query", "schema": to("s0".into())}]}});
    components["circle"] = to("circle".into());
    let problems = ["item", "circle"]
        .map(|name| with_openapi(std::iter::once(to(name.into())), components.clone()));
    assert_loads_only_the_first(problems, "go round in a circle");
}

#[test]
fn a_route_may_have_128_segments() {
    let with_route = |segments| {
        let mut world = World::new();
        let route = format!("GET {}", "/a".repeat(segments));
        world.set("/catalog/apis/0/tools/search", json!({"route": route})).problems()
    };
    assert_loads_only_the_first([128, 129].map(with_route), "more than 128 segments");
}

#[test]
fn a_rego_file_may_have_200_000_lines_of_65_536_columns() {
    let with = |rest: String| {
        let world = World::new();
        world.write("policy.rego", format!("package toolgate\nallow := true\n{rest}"));
        world.problems()
    };
    let lines = [199_990, 200_001].map(|count| with("\n".repeat(count)));
    assert_loads_only_the_first(lines, "line count");
    let columns = [65_000, 66_000].map(|count| with(format!("a :={}1", " ".repeat(count))));
    assert_loads_only_the_first(columns, "column");
}
