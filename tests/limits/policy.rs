//! What a caller's arguments can make a policy, or a schema, take.

use serde_json::{Value, json};

use crate::support::verdicts::FORWARDED;
use crate::support::{Gateway, World};
use crate::{repeated, search};

fn world(rules: &str) -> World {
    let mut world = World::new();
    // Memory must be what stops it, however slow the machine.
    world
        .set("/policy", json!({"timeout": "10m"}))
        .write("policy.rego", format!("package toolgate\n{rules}\n"));
    world
}

/// Whether the rule has a value for the small arguments, and is stopped for the large.
async fn assert_stopped(body: &str, [small, large]: [Value; 2]) {
    let gateway = Gateway::new(world(&format!("allow if {{ a := input.arguments; {body} }}")));
    assert_eq!(gateway.reason(search(&small.to_string())).await, FORWARDED, "{body}");
    assert_eq!(gateway.reason(search(&large.to_string())).await, "policy_failed", "{body}");
}

#[tokio::test]
async fn a_builtin_cannot_multiply_a_callers_arguments() {
    let arguments = [1000, 20_000].map(|n| {
        let text = "x".repeat(n);
        json!({"text": text, "list": vec!["y"; n], "query": {text.clone(): vec!["y"; n]}})
    });
    for call in [
        r#"replace(a.text, "x", a.text)"#,
        r#"strings.replace_n({"x": a.text}, a.text)"#,
        r#"regex.replace(a.text, "x", a.text)"#,
        r#"regex.replace(a.text, "x+", replace(a.text, "x", "$0"))"#,
        "concat(a.text, a.list)",
        r#"concat("", [a.text | some _ in a.list])"#,
        "json.marshal([a.text | some _ in a.list])",
        r#"sprintf("%v", [[a.text | some _ in a.list]])"#,
        r#"sprintf(replace(a.text, "x", "%[1]s"), [a.text])"#,
        "urlquery.encode_object(a.query)",
        r#"[concat("", [a.text, "y"]) | some _ in a.list]"#,
    ] {
        assert_stopped(&format!("count({call}) > 0"), arguments.clone()).await;
    }
}

#[tokio::test]
async fn a_builtin_cannot_make_much_of_little() {
    let chain = |length: usize| {
        Value::from_iter(
            (0..length).map(|node| (node.to_string(), json!([(node + 1).to_string()]))),
        )
    };
    let nested = |count| (0..55).fold(json!(vec![0; count]), |inner, _| json!([inner]));
    let spaces = |count| json!(" ".repeat(count));
    for (body, values) in [
        ("units.parse_bytes(a.x) > 0", [json!("1e3KiB"), json!("1e999999999")]),
        ("units.parse(a.x) > 0", [json!("1E"), json!("1e9_999_999_99")]),
        ("product(a.x) > 0", [json!(vec![9; 15]), json!(vec![9; 100_001])]),
        ("count(numbers.range(0, a.x)) > 0", [json!(100_000), json!(100_001)]),
        (r#"count(graph.reachable_paths(a.x, ["0"])) > 0"#, [chain(5), chain(5000)]),
        ("walk(a.x, [_, 0])", [nested(100), nested(200_000)]),
        (r#"count(split(a.x, " ")) > 0"#, [spaces(100_000), spaces(3 << 20)]),
        (r#"count(regex.split(" ", a.x)) > 0"#, [spaces(20_000), spaces((2 << 20) + 1)]),
    ] {
        assert_stopped(body, values.map(|x| json!({"x": x}))).await;
    }
}

#[tokio::test]
async fn a_policy_that_doubles_a_value_is_stopped() {
    for (first, double) in [(r#""x""#, r#"concat("", [V, V])"#), ("[0]", "array.concat(V, V)")] {
        for (times, verdict) in [(15, FORWARDED), (60, "policy_failed")] {
            let step = |n| format!("v{} := {}\n", n + 1, double.replace('V', &format!("v{n}")));
            let steps: String = (0..times).map(step).collect();
            let rule = format!("allow if {{\nv0 := {first}\n{steps}count(v{times}) > 0 }}");
            assert_eq!(Gateway::new(world(&rule)).reason(search("{}")).await, verdict, "{double}");
        }
    }
}

#[tokio::test]
async fn reading_one_large_argument_many_times_takes_nothing() {
    let rule = r#"allow if every _ in numbers.range(1, 1000) { object.get(input.arguments, "x", "") != "" }"#;
    let arguments = json!({"x": "x".repeat(1 << 20)}).to_string();
    assert_eq!(Gateway::new(world(rule)).reason(search(&arguments)).await, FORWARDED);
}

#[tokio::test]
async fn checking_a_schema_takes_steps_in_proportion_to_the_arguments() {
    let mut world = world("allow if count(input.arguments) > 0");
    let node =
        json!({"type": "object", "properties": {"next": {"$ref": "#"}, "n": {"type": "integer"}}});
    let schema =
        json!({"anyOf": [node, node, node], "properties": {"list": {"items": {"$ref": "#"}}}});
    world.set("/catalog/apis/0/tools/search", json!({"input_schema": schema}));
    let gateway = Gateway::new(world);
    let chain = |depth: usize, last: &str| {
        search(&[r#"{"next":"#.repeat(depth), last.into(), "}".repeat(depth)].concat())
    };
    let many = format!(r#"{{"list":{}}}"#, repeated(r#"{"n":1,"next":{}}"#, 100_000));
    for fitting in [chain(50, r#"{"n":1}"#), search(&many)] {
        assert_eq!(gateway.reason(fitting).await, FORWARDED);
    }
    // Each level is tried in three ways, and each try reads every key of the last.
    let keys: String = (0..2000).map(|key| format!(r#""a{key}":0,"#)).collect();
    for last in [r#"{"n":"x"}"#.to_owned(), format!(r#"{{{keys}"n":"x"}}"#)] {
        assert_eq!(gateway.reason(chain(50, &last)).await, "argument_mistyped");
    }
}
