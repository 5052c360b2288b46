//! Policies and calls made at random.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};
use toolgate::dev::rehearsal::Question;

use crate::support::seeded;

pub const DATA: &str = r#"{"names": {"a": "a", "b": "b"}, "values": [1, "a", true]}"#;

#[derive(Debug)]
pub struct Case {
    pub package: String,
    /// Two files of the package, and one of its library.
    pub files: [String; 3],
    pub calls: Vec<Call>,
}

#[derive(Clone, Debug)]
pub struct Call {
    arguments: Value,
    pub claims: Value,
    time: &'static str,
    tool: &'static str,
}

impl Call {
    pub fn question(&self) -> Question {
        let (tool, time) = (Some(self.tool.into()), Some(self.time.into()));
        Question { tool, time, ..crate::question(&self.arguments.to_string()) }
    }
}

pub fn cases(count: usize, tests: &'static [&'static str]) -> Vec<Case> {
    let mut runner = TestRunner::new(seeded(0));
    let rule = (select(PLACES), select(WAYS), select(tests), select(HEADS));
    // Looking inside a field that is no object is an error at load.
    let rule = rule.prop_filter("a key of a scalar", |((_, key), [.., body], test, _)| {
        !matches!(*key, "hour" | "op")
            || (!test.contains("v.b") && !body.contains(r#"["KEY", "a"]"#))
    });
    // OPA stops at the first body that makes a boolean true, and so misses a later error.
    let rule = rule.prop_filter("an error after a success", |(_, _, test, head)| {
        head.starts_with("deny")
            || !(test.starts_with("count(v)") || test.starts_with("startswith"))
    });
    let case = (prop::collection::vec(rule, 1..4), calls());
    let numbered = |number| {
        let (rules, calls) = case.new_tree(&mut runner).unwrap().current();
        let package = format!("p{number}");
        Case { files: files(&package, &rules), package, calls }
    };
    (0..count).map(numbered).collect()
}

type Rule = ((&'static str, &'static str), Way, &'static str, &'static str);

fn files(package: &str, rules: &[Rule]) -> [String; 3] {
    let (mut imports, mut main, mut second, mut library) =
        <(String, String, String, String)>::default();
    for (number, ((parent, key), [import, helper, shared, body], test, head)) in
        rules.iter().enumerate()
    {
        let fill = |text: &str| {
            let names = [
                ("PARENT", *parent),
                ("KEY", key),
                ("LIB", &format!("data.{package}_lib")),
                ("#", &number.to_string()),
            ];
            names.iter().fold(format!("{text}\n"), |text, (name, value)| text.replace(name, value))
        };
        imports += &fill(import);
        main += &fill(&format!("{head} if {{\n{body}\n{test}\n}}"));
        second += &fill(helper);
        library += &fill(shared);
    }
    let default = !main.contains("allow if");
    [
        format!("package {package}\n{imports}default allow := {default}\n{main}"),
        format!("package {package}\n{second}"),
        format!("package {package}_lib\n{library}"),
    ]
}

/// Each call changes one thing in the call before, which is where a key that is too narrow shows.
fn calls() -> impl Strategy<Value = Vec<Call>> {
    let first = (object(value()), object(value()));
    let change = (0..7_u8, select(&["a", "b", "c"][..]), select(&["a", "b"][..]), value());
    (first, prop::collection::vec(change, 24)).prop_map(|((arguments, claims), changes)| {
        let mut call = Call { arguments, claims, time: TIMES[0], tool: TOOLS[0] };
        let next = |(what, key, inner, value): (u8, &str, &str, Value)| {
            match what {
                0 | 1 => call.arguments[key] = value,
                2 if call.arguments["a"].is_object() => call.arguments["a"][inner] = value,
                2 => call.arguments["a"] = json!({inner: value}),
                3 => drop(call.arguments.as_object_mut().unwrap().remove(key)),
                4 => call.claims[key] = value,
                5 => call.time = TIMES[usize::from(call.time == TIMES[0])],
                _ => call.tool = TOOLS[usize::from(call.tool == TOOLS[0])],
            }
            call.clone()
        };
        changes.into_iter().map(next).collect()
    })
}

fn value() -> impl Strategy<Value = Value> {
    let leaves = json!([null, true, false, 0, 1, 9, 1.5, "", "a", "b", "é", [], {}]);
    select(leaves.as_array().unwrap().clone()).prop_recursive(2, 6, 3, |inner| {
        prop_oneof![prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from), object(inner)]
    })
}

fn object(member: impl Strategy<Value = Value>) -> impl Strategy<Value = Value> {
    prop::collection::vec((select(&["a", "b", "c"][..]), member), 0..4).prop_map(Value::from_iter)
}

const TIMES: [&str; 2] = ["2027-01-05T00:30:00Z", "2027-01-09T09:00:00Z"];
const TOOLS: [&str; 2] = ["acme:crm:refund", "acme:crm:search"];

const PLACES: &[(&str, &str)] = &[
    ("input.arguments", "a"),
    ("input.arguments", "b"),
    ("input.arguments.a", "a"),
    ("input.arguments.a", "b"),
    ("input.caller.claims", "a"),
    ("input.caller.claims.b", "a"),
    ("input.time", "hour"),
    ("input.tool", "op"),
    ("input", "arguments"),
];

/// An import, a rule for the second file, one for the library, and a body that binds `v`.
/// `max([x])` hides the type of `x`, so that OPA compiles every test of it.
type Way = [&'static str; 4];

#[rustfmt::skip]
const WAYS: &[Way] = &[
    ["", "", "", "v := PARENT.KEY"],
    ["", "", "", r#"v = PARENT["KEY"]"#],
    ["", "", "", "v := PARENT[`KEY`]"],
    ["import PARENT as i#", "", "", "v := i#.KEY"],
    ["import PARENT.KEY as i#", "", "", "v := i#"],
    ["import input.arguments.c", "", "", "v := [c, PARENT.KEY][1]"],
    ["", "", "", "p := PARENT\nq := p\nv := q.KEY"],
    ["", "h# := PARENT", "", "v := h#.KEY"],
    ["", "h#.inner := PARENT", "", "v := h#.inner.KEY"],
    ["", "h#[k] := x if { x := PARENT[k] }", "", "v := h#.KEY"],
    ["", "h# contains x if { x := PARENT.KEY }", "", "some v in h#"],
    ["", "default h# := 9\nh# := PARENT.KEY", "", "v := h#"],
    ["", "h# := 1 if PARENT.KEY == true\nelse := input.arguments.c if input.arguments.b\nelse := 9", "", "v := h#"],
    ["", "f#(x) := x.KEY", "", "v := f#(PARENT)"],
    ["", "f#(x) := y if { y := PARENT[x] } else := 9", "", r#"v := f#("KEY")"#],
    ["", "", "s# := PARENT", "v := LIB.s#.KEY"],
    ["import LIB as l#", "", "g#(x) := x.KEY", "v := l#.g#(PARENT)"],
    ["import LIB.s#", "", "s# := PARENT.KEY", "v := s#"],
    ["", "", "", "v := max([[x | x := PARENT.KEY]])"],
    ["", "", "", "v := max([{k: x | x := PARENT[k]}])"],
    ["", "", "", "is_object(PARENT)\nsome k, v in PARENT\nk == \"KEY\""],
    ["", "", "", "v := PARENT.KEY[_]"],
    ["", "", "", "v := PARENT.KEY[0]"],
    ["", "", "", "v := PARENT.KEY[input.arguments.c]"],
    ["", "", "", "v := PARENT.KEY[data.names.b]"],
    ["", "", "", "v := data.names[PARENT.KEY]"],
    ["", "", "", r#"v := object.get(PARENT, "KEY", 9)"#],
    ["", "", "", r#"v := object.get(PARENT, ["KEY", "a"], 9)"#],
    ["", "", "", r#"v := object.get(PARENT, data.names.a, 9)"#],
    ["", "", "", r#"v := object.get(object.get(PARENT, "KEY", {}), "b", 9)"#],
    ["", "h#(_) := object.get(PARENT, \"KEY\", 0)\nf#(x, _, _) := x", "", "v := h#(1) with object.get as f#"],
    ["", "h# := PARENT.KEY", "", "v := h# with PARENT.KEY as input.arguments.c"],
    ["", "h# := max([[input.arguments.a, input.arguments.b]])", "", "v := h# with input.arguments.a as PARENT.KEY"],
    ["", "h# := input.arguments.b", "", r#"v := h# with input as {"arguments": PARENT}"#],
    ["", "", "", "[v, _] := PARENT.KEY"],
    ["", "", "", r#"{"x": [v]} := {"x": [PARENT.KEY]}"#],
    ["", "", "", "v := max([count([1 | not PARENT.KEY])])"],
    ["", "", "", "walk(PARENT.KEY, [_, v])"],
];

/// With `v.b` missing, the engine by itself and OPA disagree on these.
pub const NEGATIONS: &[&str] = &[
    "not v.b > 1",
    "not is_string(v.b)",
    "not v.b in data.values",
    "not [v.b] == [1]",
    "not data.names[v.b]",
    "count([1 | not v.b != 1]) == 1",
    "every item in [v.b] { not item.a < 1 }",
];

/// The engine and OPA give these one meaning. Some fail on some types, which is an answer too.
pub const TESTS: &[&str] = &[
    "v == 1",
    "v != 9",
    "v > 1",
    "v",
    "not v",
    "v in data.values",
    "is_object(v)",
    "v.b",
    "count(v) > 1",
    r#"startswith(v, "a")"#,
    "is_array(v)\nevery item in v { item != 1 }",
    "count(json.marshal(v)) % 2 == 0",
];

const HEADS: &[&str] = &[
    r#"deny contains "rule #""#,
    "deny contains concat(\"\", [\"#\", type_name(v)])",
    "allow",
    "require_approval",
];
