//! A rule on arguments cannot be dodged by spelling or by type.

use serde_json::json;
use toolgate::config::Snapshot;

use crate::support::{Gateway, World};
use crate::{judged, refund, start_opa, use_opa, world};

/// Each refuses an `order.risk` of 9.
const RULES: [&str; 11] = [
    r#"deny contains "no" if input.arguments.order.risk == 9"#,
    "import input.arguments.order as o\ndeny contains \"no\" if o.risk == 9",
    r#"deny contains "no" if { a := input.arguments; a.order.risk == 9 }"#,
    "a := input.arguments\ndeny contains \"no\" if a.order.risk == 9",
    "a := input.arguments\ndeny contains \"no\" if data.toolgate.a.order.risk == 9",
    "f(a) := a.order.risk\ndeny contains \"no\" if f(input.arguments) == 9",
    r#"deny contains "no" if object.get(input.arguments, ["order", "risk"], 0) == 9"#,
    r#"deny contains "no" if { some k in ["risk"]; input.arguments.order[k] == 9 }"#,
    "a := input.arguments.order\ndeny contains \"no\" if { some k in [\"risk\"]; data.toolgate.a[k] == 9 }",
    r#"deny contains "no" if { some k, 9 in input.arguments.order; k == "risk" }"#,
    r#"deny contains "no" if json.filter(input.arguments, ["order/risk"])[_][_] == 9"#,
];

async fn check_spellings(snapshot: &Snapshot, rules: &str) {
    for (arguments, expected) in [
        (r#"{"order": {"risk": 1}}"#, "allow"),
        (r#"{"order": {"risk": 9}}"#, "denied (no)"),
        (r#"{"order": {"Risk": 9}}"#, "argument_ambiguous"),
        (r#"{"ORDER": {"risk": 9}}"#, "argument_ambiguous"),
        (r#"{"order": {"risk": 1, "RISK": 9}}"#, "argument_ambiguous"),
        // The Kelvin sign, a long s and a dotless i, which Go or Java fold into ASCII.
        (r#"{"order": {"ris\u212a": 9}}"#, "argument_ambiguous"),
        (r#"{"order": {"ri\u017fk": 9}}"#, "argument_ambiguous"),
        (r#"{"order": {"r\u0131sk": 9}}"#, "argument_ambiguous"),
        (r#"{"order": {"risk": 1, "note": 1, "Note": 2}, "id": 1, "ID": 2}"#, "allow"),
    ] {
        assert_eq!(judged(snapshot, arguments).await, expected, "{rules}\n{arguments}");
    }
}

#[tokio::test]
async fn a_case_variant_is_refused_however_the_rule_reaches_the_key() {
    for rules in RULES {
        check_spellings(&world(rules).snapshot(), rules).await;
    }
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn a_case_variant_is_refused_for_the_rules_of_a_running_opa() {
    for rules in RULES {
        let mut world = world(rules);
        let opa = start_opa(&world, &["policy.rego"]).await;
        use_opa(&mut world, opa.address);
        check_spellings(&world.snapshot(), rules).await;
    }
}

#[tokio::test]
async fn a_key_that_comes_from_data_is_guarded() {
    let mut world = world(r#"deny contains "no" if input.arguments.order[data.field] == 9"#);
    world.write("data.json", r#"{"field": "risk"}"#);
    check_spellings(&world.set("/policy", json!({"data": ["data.json"]})).snapshot(), "").await;
}

#[tokio::test]
async fn each_of_two_spellings_holds_at_its_own_place() {
    let rules = "deny contains \"no\" if { a := input.arguments; 9 in {a.id, a.user.ID} }";
    let snapshot = world(rules).snapshot();
    for (arguments, expected) in [
        (r#"{"id": 1, "user": {"ID": 1}}"#, "allow"),
        (r#"{"ID": 9, "user": {"ID": 1}}"#, "argument_ambiguous"),
        (r#"{"id": 1, "user": {"id": 9}}"#, "argument_ambiguous"),
    ] {
        assert_eq!(judged(&snapshot, arguments).await, expected, "{arguments}");
    }
}

#[tokio::test]
async fn an_argument_that_policy_reads_has_its_declared_type() {
    let mut world = World::new();
    let schema = json!({"properties": {"amount": {"type": "number"}, "note": {"type": "string"}}});
    world.set("/catalog/apis/0/tools/refund", json!({"input_schema": schema}));
    let gateway = Gateway::new(world);
    assert_eq!(gateway.reason(refund(json!({"amount": 5, "note": 5}))).await, "forwarded");
    assert_eq!(
        gateway.reason(refund(json!({"amount": "5", "note": 5}))).await,
        "argument_mistyped"
    );
}
