//! What the real binary decides for policies that an engine could evaluate differently from OPA,
//! for mistyped arguments and data, and which rule it names.

use serde_json::{Value, json};

use crate::support::process::toolgate;
use crate::support::{Gateway, World};
use crate::{refund, world};

const ALLOWED: &str = "allowed";
const DENIED: &str = "policy_denied";
const FAILED: &str = "policy_failed";
const MISTYPED: &str = "argument_mistyped";

/// In `rules`, `args` is `input.arguments`. They start on line 4.
fn create_world(rules: &str) -> World {
    world(&format!("import input.arguments as args\n{rules}"))
}

fn add_data(world: &mut World, file_name: &str, text: &str) {
    world.write(file_name, text);
    world.set("/policy", json!({"data": [file_name]}));
}

fn explain(world: &World, arguments: &str) -> Value {
    let command =
        "explain --json --role stoa.admin --tenant acme --tool acme:crm:refund --arguments";
    let output = toolgate(world.dir.path(), command, &[arguments]);
    serde_json::from_str(&output.out).unwrap_or_else(|_| panic!("{}{}", output.out, output.err))
}

/// Each row is the rules, arguments that are allowed, other arguments, and the reason for those.
fn assert_decisions(rows: &[(&str, &str, &str, &str)]) {
    let mut mismatches = Vec::new();
    for (rules, allowed_arguments, other_arguments, reason) in rows {
        let world = create_world(rules);
        for (arguments, expected) in [(allowed_arguments, ALLOWED), (other_arguments, reason)] {
            let report = explain(&world, arguments);
            let actual = report["reason"].as_str().unwrap_or(ALLOWED);
            mismatches
                .extend((actual != expected).then(|| format!("{rules}\n{arguments}: {actual}")));
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n\n"));
}

#[test]
#[rustfmt::skip]
fn calls_that_opa_denies_are_denied() {
    assert_decisions(&[
        (r#"deny contains 1 if { [path, _] := walk(args); "password" in path }"#, r#"{"user": {"name": "x"}}"#, r#"{"user": {"password": "x"}}"#, DENIED),
        ("import future.keywords.not\ndeny contains 1 if not { args.region == \"eu\" }", r#"{"region": "eu"}"#, r#"{"region": "us"}"#, DENIED),
        ("default require_approval := true\nrequire_approval := args.env in {\"prod\"}", r#"{"env": "dev"}"#, "{}", "approval_unavailable"),
        ("import future.keywords.not\ndeny contains 1 if not { some r in args.regions; r == \"eu\" }", r#"{"regions": ["eu"]}"#, r#"{"regions": ["us"]}"#, DENIED),
        ("same(x, x) := true\ndeny contains 1 if not same(args.owner, args.me)", r#"{"owner": "a", "me": "a"}"#, r#"{"owner": "a", "me": "b"}"#, DENIED),
        (
            "blocked[env].ops contains \"drop\" if some env in [\"prod\"]\nblocked.prod.ops contains \"truncate\"\ndeny contains 1 if args.op in blocked.prod.ops",
            r#"{"op": "select"}"#, r#"{"op": "drop"}"#, DENIED,
        ),
        ("deny contains 1 if args.a + args.b >= 0.8", r#"{"a": 0.1, "b": 0.6}"#, r#"{"a": 0.1, "b": 0.7}"#, DENIED),
        ("deny contains 1 if args.a / 3 > 1", r#"{"a": 2}"#, r#"{"a": 4}"#, DENIED),
        (
            "deny contains 1 if { json.is_valid(args.body); json.unmarshal(args.body).admin }",
            r#"{"body": "{\"n\": 1}"}"#, r#"{"body": "{\"admin\": true, \"n\": 1e999}"}"#, DENIED,
        ),
        (r#"deny contains 1 if count(json.filter(args, ["/user/admin"])) > 0"#, r#"{"team": 1}"#, r#"{"user": {"admin": true}}"#, DENIED),
    ]);
}

#[test]
#[rustfmt::skip]
fn an_argument_has_the_type_that_it_is_compared_with() {
    assert_decisions(&[
        ("deny contains 1 if args.account == 9999", r#"{"account": 1}"#, r#"{"account": "9999"}"#, MISTYPED),
        ("deny contains 1 if args.account == 9999", r#"{"account": null}"#, r#"{"account": [9999]}"#, MISTYPED),
        ("deny contains 1 if 9999 = args.account", "{}", r#"{"account": "0x270f"}"#, MISTYPED),
        ("deny contains 1 if args.account in {9999, 7}", r#"{"account": 1}"#, r#"{"account": "7"}"#, MISTYPED),
        ("blocked := {9999}\ndeny contains 1 if blocked[args.account]", r#"{"account": 1}"#, r#"{"account": "9999"}"#, MISTYPED),
        ("ok if args.account != 9999\ndeny contains 1 if not ok", r#"{"account": 1}"#, r#"{"account": "9999"}"#, MISTYPED),
        ("deny contains 1 if args.force == true", r#"{"force": false}"#, r#"{"force": "true"}"#, MISTYPED),
        ("deny contains 1 if args.backup == false", r#"{"backup": "daily"}"#, r#"{"backup": "no"}"#, MISTYPED),
        (r#"deny contains 1 if args.id == "7""#, r#"{"id": "8"}"#, r#"{"id": 7}"#, MISTYPED),
        ("account := args.account\ndeny contains 1 if account == 9999", r#"{"account": 1}"#, r#"{"account": "9999"}"#, MISTYPED),
        ("is_bad(x) if x == 9999\nis_bad(x) if x == 7\ndeny contains 1 if is_bad(args.account)", r#"{"account": 1}"#, r#"{"account": "9999"}"#, MISTYPED),
        (r#"deny contains 1 if object.get(args, "account", "none") == 9999"#, "{}", r#"{"account": " 9999.0"}"#, MISTYPED),
        ("deny contains 1 if args.rows[_].id == 9999", r#"{"rows": [{"id": "a"}]}"#, r#"{"rows": [{"id": "9999"}]}"#, MISTYPED),
        ("deny contains 1 if 9999 in args.ids", r#"{"ids": [1, "a"]}"#, r#"{"ids": [1, "9999"]}"#, MISTYPED),
        ("deny contains 1 if args.amount > 100", r#"{"amount": 5}"#, r#"{"amount": null}"#, MISTYPED),
        ("deny contains 1 if args.amount > 100", r#"{"amount": 5.5}"#, r#"{"amount": "5"}"#, MISTYPED),
        ("deny contains 1 if { args.on; input.caller.tenant > 1 }", "{}", r#"{"on": true}"#, FAILED),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_type_that_cannot_evade_a_rule_is_not_rejected() {
    assert_decisions(&[
        // The policy handles both types.
        ("deny contains 1 if args.limit == 0\ndeny contains 2 if args.limit == \"all\"", r#"{"limit": "some"}"#, r#"{"limit": "0"}"#, MISTYPED),
        ("deny contains 1 if { is_number(args.n); args.n > 5 }", r#"{"n": "auto"}"#, r#"{"n": 6}"#, DENIED),
        // The comparison is for another tool, wherever that condition stands.
        ("deny contains 1 if { args.id == 7; input.tool.name == \"acme:crm:search\" }\ndeny contains 2 if args.id == \"x\"", r#"{"id": "7"}"#, r#"{"id": "x"}"#, DENIED),
        // A mismatch denies by itself.
        ("ok if args.region == \"eu\"\ndeny contains 1 if not ok", r#"{"region": "eu"}"#, r#"{"region": 5}"#, DENIED),
        (r#"deny contains 1 if args.note == """#, r#"{"note": 5}"#, r#"{"note": ""}"#, DENIED),
        (r#"deny contains 1 if args[_] == "secret""#, r#"{"a": 5, "b": [], "c": "x"}"#, r#"{"a": 5, "c": "secret"}"#, DENIED),
    ]);
}

#[test]
fn a_limit_that_is_a_string_in_data_denies() {
    for (limit, amount) in [(r#""1000""#, "5000"), ("1,000", "5000"), (r#""1000""#, r#""05000""#)] {
        let mut world = create_world("deny contains 1 if args.amount > data.limit");
        add_data(&mut world, "data.yaml", &format!("limit: {limit}"));
        let report = explain(&world, &format!(r#"{{"amount": {amount}}}"#));
        assert_eq!(report["reason"], MISTYPED, "{limit} {amount}");
    }
}

#[test]
fn yaml_data_that_opa_reads_differently_is_rejected_with_the_line() {
    for value in [
        "no",
        "Off",
        "y",
        "[FR, NO]",
        "010",
        "08",
        "0b11",
        ".5",
        "1.",
        "tRue",
        ".inf",
        "123456789012345678901",
        "!!str 1",
        "{on: 1}",
    ] {
        let mut world = create_world("deny contains 1 if not data.open");
        add_data(&mut world, "data.yaml", &format!("name: a\nopen: {value}\n"));
        let output = toolgate(world.dir.path(), "validate", &[]);
        let text = output.out + &output.err;
        assert!(text.contains("data.yaml:2: error"), "{value}: {text}");
    }
}

/// The values are those that `opa eval` prints for the same YAML.
#[test]
fn yaml_data_has_the_value_that_it_has_in_opa() {
    for (yaml, expected) in [
        (
            "['no', False, ~, 12:30, 2027-01-01, 1.2.3]",
            r#"["no",false,null,"12:30","2027-01-01","1.2.3"]"#,
        ),
        (
            "[0x1f, 0o10, 1_000, +1, 1e3, 1.0, 1.50, 9007199254740993]",
            "[31,8,1000,1,1000,1,1.5,9007199254740993]",
        ),
        ("[&base {a: 1}, {<<: *base, 2: b}]", r#"[{"a":1},{"2":"b","a":1}]"#),
    ] {
        let mut world = create_world("deny contains json.marshal(data.value)");
        add_data(&mut world, "data.yaml", &format!("value: {yaml}"));
        let report = explain(&world, "{}");
        assert!(report["message"].as_str().unwrap().contains(expected), "{report}");
    }
}

#[test]
fn a_rule_that_can_never_fire_is_a_load_error() {
    for (rules, expected) in [
        ("deny contains 1 if args.n > data.limits.mx", "did you mean `max`?"),
        (
            "deny contains 1 if args.n > data.caps[input.tool.name]",
            "no data file or package has `data.caps`",
        ),
        ("denny contains 1", "did you mean `deny`?"),
        ("require_aproval if args.n", "did you mean `require_approval`?"),
        (
            r#"deny contains 1 if input.tool.name == "acme:crm:refnud""#,
            "did you mean `acme:crm:refund`?",
        ),
        (
            r#"deny contains 1 if input.tool.name in {"acme:crm:refund", "refund"}"#,
            "the catalog has no tool `refund`",
        ),
        (
            "deny contains 1 if input.tool.name == data.tools[_]",
            "the catalog has no tool `acme:crm:gone`",
        ),
        (
            r#"deny contains 1 if input.tool.environment == "production""#,
            "one of: dev, staging, prod",
        ),
    ] {
        let mut world = create_world(rules);
        add_data(&mut world, "data.json", r#"{"limits": {"max": 5}, "tools": ["acme:crm:gone"]}"#);
        let output = toolgate(world.dir.path(), "validate", &[]);
        let text = output.out + &output.err;
        assert!(
            text.contains("policy.rego:4: error") && text.contains(expected),
            "{rules}: {text}"
        );
    }
}

#[test]
fn an_index_selects_the_same_rules_as_evaluating_all() {
    let conditions = [
        r#"input.tool.name == "acme:crm:TOOL"; args.on"#,
        r#"args.on; "acme:crm:TOOL" = input.tool.name"#,
        r#"args.on; input.tool.op in {"TOOL", "other"}"#,
        r#"args.on; tool := input.tool; {"TOOL": 1}[tool.op]"#,
        r#"args.on; some name in ["TOOL"]; name == input.tool.op"#,
        "args.on; is_TOOL",
        r#"args.on; is_op("TOOL")"#,
    ];
    let mut rules = "is_op(x) if input.tool.op == x\nis_refund if is_op(\"refund\")\nis_search if is_op(\"search\")\n".to_owned();
    for (index, condition) in conditions.iter().enumerate() {
        rules += &format!(
            "deny contains \"{index}\" if {{ {} }}\n",
            condition.replace("TOOL", "refund")
        );
        // If a rule for another tool were evaluated, `lower` would fail.
        rules += &format!(
            "deny contains \"x\" if {{ lower(args.on); {} }}\n",
            condition.replace("TOOL", "search")
        );
    }
    let report = explain(&create_world(&rules), r#"{"on": true}"#);
    assert!(report["message"].as_str().unwrap().contains("(0; 1; 2; 3; 4; 5; 6)"), "{report}");
}

#[test]
fn a_long_chain_of_helpers_is_evaluated() {
    let create_chain = |link: &str| {
        let format_link = |index: usize| {
            link.replace('N', &(index + 1).to_string()).replace('M', &index.to_string())
        };
        (0..100).map(format_link).collect::<String>()
    };
    let rules = create_chain("rN := rM + 1\n") + "r0 := args.n\ndeny contains 1 if r100 > 100";
    let functions =
        create_chain("fN(x) := fM(x) + 1\n") + "f0(x) := x\ndeny contains 1 if f100(args.n) > 100";
    assert_decisions(
        &[&rules, &functions].map(|chain| (&**chain, r#"{"n": 0}"#, r#"{"n": 1}"#, DENIED)),
    );
}

#[test]
fn explain_names_the_rule_that_decided() {
    let world = create_world(
        "deny contains 1 if args.a\ndeny contains 2 if args.b\nrequire_approval if args.c",
    );
    for (arguments, line) in
        [("{}", 3), (r#"{"b": 1}"#, 5), (r#"{"a": 1, "b": 1}"#, 4), (r#"{"c": 1}"#, 6)]
    {
        let report = explain(&world, arguments);
        let expected = format!("policy.rego:{line}");
        assert!(
            report["policy_rule"].as_str().is_some_and(|rule| rule.ends_with(&expected)),
            "{arguments}: {report}"
        );
        assert!(
            report["steps"][2]["detail"].as_str().unwrap().contains(&expected),
            "{arguments}: {report}"
        );
    }
}

#[tokio::test]
async fn the_audit_line_names_the_rule_that_decided() {
    let gateway = Gateway::new(create_world("deny contains 1 if args.a"));
    // The last decision comes from the cache.
    for arguments in [json!({}), json!({"a": 1}), json!({"a": 1})] {
        gateway.send(refund(arguments)).await;
    }
    let (world, _) = gateway.stop().await;
    let lines = world.audit();
    let rules = lines.iter().filter_map(|line| line["policy_rule"].as_str()?.rsplit('/').next());
    assert_eq!(rules.collect::<Vec<_>>(), ["policy.rego:3", "policy.rego:4", "policy.rego:4"]);
}
