//! A rule that could never fire is found at load.

use serde_json::json;

use crate::{judged, world};

#[test]
#[rustfmt::skip]
fn each_fault_has_its_place_and_fix() {
    for (rules, place, fix) in [
        (r#"deny contains "no" if http.send({}).ok"#, "3: error", "set `policy.opa`"),
        (r#"deny contains "no" if crypto.x509.parse_certificates("a")"#, "3: error", "`policy.opa`"),
        (r#"deny contains "no" if opa.runtime().env"#, "3: error", "`policy.opa`"),
        (r#"deny contains "no" if regex.template_match("a", "a", "{", "}")"#, "3: error", "`policy.opa`"),
        (r#"deny contains "no" if startwith("a", "a")"#, "3: error", "did you mean `startswith`?"),
        (r#"deny contains "no" if startswith("a")"#, "3: error", "takes 2 arguments, not 1"),
        ("f(x) := x\ndeny contains \"no\" if f(1, 2, 3)", "4: error", "takes 1 arguments, not 3"),
        (r#"deny contains "no" if input.context.request"#, "3: error", "`input` has `caller`"),
        (r#"deny contains "no" if input.argument.a"#, "3: error", "did you mean `arguments`?"),
        (r#"deny contains "no" if input.tool.name.a"#, "3: error", "is not an object"),
        (r#"deny contains "no" if { t := input.tool; t.nmae }"#, "3: error", "did you mean `name`?"),
        (r#"deny contains "no" if { t = input.tool; t.nmae }"#, "3: error", "did you mean `name`?"),
        (r#"deny contains "no" if object.get(input.tool, "nmae", 1)"#, "3: error", "did you mean `name`?"),
        ("t := input.tool\ndeny contains \"no\" if t.nmae", "4: error", "did you mean `name`?"),
        ("import input.tool as t\ndeny contains \"no\" if t.nmae", "4: error", "did you mean `name`?"),
        ("import input.attributes", "2: error", "never sets `input.attributes`"),
        ("limit := {\"most\": 5}\ndeny contains \"no\" if limit.mots", "4: error", "did you mean `most`?"),
        (r#"deny[message] { message := "no" }"#, "3: error", "toolgate reads Rego v1"),
        (r#"deny[message] if { message := "no" }"#, "3: error", "write `deny contains"),
        ("deny if input.arguments.a", "3: error", "write `deny contains"),
        ("deny(x) := x", "3: error", "write `deny contains"),
        (r#"deny.limit contains "no""#, "3: error", "write `deny contains"),
        ("require_approval contains 1", "3: error", "write `require_approval if"),
        (r#"deny contains "no" if not is_admin"#, "3: error", "undefined variable `is_admin`"),
        ("deny contains message if input.arguments.a", "3: error", "assign it in the rule's body"),
        ("a if b\nb if a", "3: error", "`data.toolgate.a` depends on itself"),
        ("f(x) := data.toolgate.f(x)", "3: error", "`data.toolgate.f` depends on itself"),
        ("r if not input.arguments.list[_] == 1", "3: error", "write `not x in list`"),
        ("r := -input.arguments.a", "3: error", "write `0 - x`"),
        ("r := [x | some x in {input.arguments.a, 1}]", "3: error", "iterate over `[a, b]`"),
        ("f(s) := [x | some x in s]\nr := f({input.arguments.a, 1})", "3: error", "iterate over `[a, b]`"),
        ("r := 1\nr contains 1", "4: error", "conflicts with its definition at policy.rego:3"),
        ("r\u{a0}:= 1", "3: error", "a non-breaking space"),
        ("r if { n := 1; some n in [1] }", "3: error", "rename the variable"),
        ("deny contains 1\ndenny contains 2", "4: error", "did you mean `deny`?"),
        ("denny contains 1", "3: error", "did you mean `deny`?"),
        (r#"deny contains "no" if data.limits.a"#, "3: error", "no data file or package has"),
        ("late := true\ndeny contains 1 if data.toolgate.ltae", "4: error", "did you mean `late`?"),
    ] {
        let problems = world(rules).problems();
        let names = |line: &str| line.starts_with(&format!("policy.rego:{place}")) && line.contains(fix);
        assert!(problems.lines().any(names), "{rules}\n{problems}");
    }
}

#[test]
fn a_package_that_the_gate_cannot_ask_is_named() {
    let mut world = world("");
    world.write("policy.rego", "package toolgate\ndeny contains 1");
    assert!(world.problems().contains("add `default allow := true`"));
    world.write("policy.rego", "package authz\nallow := true");
    assert!(world.problems().contains("set `policy.package` to one of: authz"));
    world.set("/policy", json!({"package": "authz"}));
    assert_eq!(world.problems(), "");
    world.write("limits.rego", "package authz.limits\ndeny contains 1");
    world.set("/policy", json!({"rego": ["policy.rego", "limits.rego"]}));
    assert!(world.problems().starts_with("limits.rego:2: error: nothing reads"));
    world.write("policy.rego", "package authz\nallow := true\ndeny := data.authz.limits.deny");
    assert_eq!(world.problems(), "");
}

#[test]
fn a_value_that_a_rule_can_never_meet_is_named() {
    for (condition, warning) in [
        (r#"input.tool.uri == "crm://a%20b""#, "write `crm://a b`"),
        (r#"endswith(input.tool.uri, "a%40b")"#, "write `a@b`"),
    ] {
        let mut world = world(&format!("deny contains 1 if {condition}"));
        world.write("data.json", r#"{"limits": {"max": 5}}"#);
        let problems = world.set("/policy", json!({"data": ["data.json"]})).problems();
        assert!(problems.contains("warning") && problems.contains(warning), "{problems}");
    }
}

#[test]
fn an_opa_elsewhere_needs_tls_unless_the_operator_says_so() {
    let mut world = world("");
    world.set("/policy", json!({"rego": null, "opa": "http://opa.test:8181"}));
    assert!(world.problems().contains("error: anyone on the path to this OPA"));
    assert_eq!(world.set("/policy", json!({"opa_allow_http": true})).problems(), "");
}

#[test]
fn valid_policies_load_in_silence() {
    for rules in [
        "import rego.v1",
        "import future.keywords.in",
        "deny contains input.arguments.list[i]",
        "deny contains message if message = input.arguments.a",
        "deny contains message if concat(\"\", [\"a\"], message)",
        "ones := [1 | y = 1]",
        "tool := input.tool\nf(tool) := tool.anything",
        "tool := input.tool\nr if { tool := input.arguments.tool; tool.anything }",
        "limit := {\"a\": 1}\nr := object.get(limit, \"b\", 0)",
        "limit := {\"a.b\": {\"c\": 1}}\nr := limit[\"a.b\"].c",
        "limit := {\"a\": 1} if { input.arguments.a } else := {\"b\": 1}\nr := limit.b",
        "limit.a := 1\nlimit.b := limit.a\nall := limit",
        "f(x) := x.a if { true } else := 2",
        "n := 1\nr if { some n in [1]; n }",
        "default f(_) := 1\nf(x) := 2 if x\nr if { f(1, y); y }",
        "default deny := set()\ndefault require_approval := false",
        "r if input.caller.claims.any.thing\ns if input.request.path_params.id",
        "r if print(1, 2)",
        "denys := {1}\ndeny := denys",
    ] {
        assert_eq!(world(rules).problems(), "", "{rules}");
    }
}

#[tokio::test]
async fn files_load_as_editors_save_them() {
    let rules = "deny contains `trop\nélevé` if input.arguments.n > data.limits.most";
    let mut world = world(rules);
    let files = [
        ("policy.rego", world.read("policy.rego")),
        ("a.json", "{\n\"limits\": {\"most\": 5}\n}".to_owned()),
        ("b.yaml", "limits:\n  least: 1\n".to_owned()),
    ];
    world.set("/policy", json!({"data": ["a.json", "b.yaml"]}));
    let forms: [fn(&str) -> Vec<u8>; 4] = [
        |text| text.replace('\n', "\r").into(),
        |text| text.into(),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    let mut verdicts = Vec::new();
    for form in forms {
        files.iter().for_each(|(name, text)| world.write(name, form(text)));
        assert_eq!(judged(&world.snapshot(), r#"{"n": 5}"#).await, "allow");
        verdicts.push(judged(&world.snapshot(), r#"{"n": 6}"#).await);
    }
    assert!(
        verdicts.iter().all(|got| *got == verdicts[0] && got.contains("élevé")),
        "{verdicts:?}"
    );
}
