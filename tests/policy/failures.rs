//! A policy that fails, or is late, refuses.

use serde_json::json;

use crate::support::Gateway;
use crate::support::process::toolgate;
use crate::{gateway, refund, world};

#[tokio::test]
async fn a_builtins_error_refuses_wherever_it_stands() {
    for rules in [
        r#"deny contains "no" if lower(input.arguments.x) == "b""#,
        r#"deny contains "no" if not lower(input.arguments.x) == "a""#,
        "f(x) := lower(x)\ndeny contains \"no\" if f(input.arguments.x) == \"b\"",
        "f(x) if lower(x) == \"b\"\nf(x) if x == 9\ndeny contains \"no\" if f(input.arguments.x)",
        "f(x) := 1 if { lower(x) } else := 1\ndeny contains \"no\" if f(input.arguments.x) == 2",
        "default r := 1\nr := lower(input.arguments.x)\ndeny contains \"no\" if r == 2",
        r#"deny contains "no" if "b" in [y | y := lower(input.arguments.x)]"#,
        r#"deny contains "no" if "b" in {1: lower(y) | y := input.arguments.x}"#,
        r#"deny contains "no" if every y in [input.arguments.x] { lower(y) == "b" }"#,
        "r := lower(data.x)\ndeny contains \"no\" if r == \"b\" with data.x as input.arguments.x",
        r#"require_approval if lower(input.arguments.x) == "b""#,
    ] {
        let gateway = gateway(rules);
        // The last call shows that a failure leaves nothing behind in the engine.
        for (x, reason) in
            [(json!("a"), "forwarded"), (json!(5), "policy_failed"), (json!("A"), "forwarded")]
        {
            assert_eq!(gateway.reason(refund(json!({"x": x}))).await, reason, "{rules}");
        }
    }
}

#[tokio::test]
async fn a_verdict_of_the_wrong_type_refuses() {
    for (rules, valid, changed, reason) in [
        ("require_approval := input.arguments.x", json!(false), json!("true"), "policy_failed"),
        ("require_approval := input.arguments.x", json!(false), json!(null), "policy_failed"),
        (
            "require_approval := input.arguments.x",
            json!(false),
            json!(true),
            "approval_unavailable",
        ),
        ("deny := input.arguments.x.y", json!({}), json!({"y": []}), "policy_failed"),
        ("deny := input.arguments.x.y", json!({}), json!({"y": false}), "policy_failed"),
        ("deny contains input.arguments.x.y", json!({}), json!({"y": false}), "policy_denied"),
        ("allow := input.arguments.x", json!(true), json!("true"), "policy_denied"),
    ] {
        let gateway = gateway(rules);
        assert_eq!(gateway.reason(refund(json!({"x": valid}))).await, "forwarded", "{rules}");
        assert_eq!(gateway.reason(refund(json!({"x": changed}))).await, reason, "{rules}");
    }
}

#[tokio::test]
async fn an_evaluation_past_its_deadline_is_a_503_and_is_not_cached() {
    let mut world = world(
        "r := numbers.range(1, input.arguments.n)\ndeny contains \"no\" if { some a in r; some b in r; some c in r; a + b + c < 0 }",
    );
    world.set("/policy", json!({"timeout": "500ms"}));
    let gateway = Gateway::new(world);
    let seen = gateway.send(refund(json!({"n": 5000}))).await;
    assert_eq!((seen.status, seen.reason()), (503, "policy_unavailable"));
    assert_eq!(gateway.gate.snapshot().policy.as_ref().unwrap().cached_decisions(), 0);
    assert_eq!(gateway.reason(refund(json!({"n": 1}))).await, "forwarded");
}

#[test]
fn the_log_has_the_place_of_a_failure_and_no_argument() {
    for (rules, cause) in [
        (r#"net.cidr_contains("10.0.0.0/8", x)"#, "`net.cidr_contains` failed on (string, string)"),
        ("time.clock([1, x])", "`time.clock` failed on (array)"),
        ("time.parse_duration_ns(x)", "`time.parse_duration_ns` failed on (string)"),
        ("units.parse_bytes(x)", "`units.parse_bytes` failed on (string)"),
        ("x + 1", "arithmetic on what is not a number"),
        ("some 1 in x", "iteration over what is not a collection"),
        ("{x: n | some n in [1, 2]}", "has two values"),
    ] {
        let world =
            world(&format!("deny contains \"no\" if {{ x := input.arguments.x; {rules} }}"));
        let words = "explain --role stoa.admin --tenant acme --tool acme:crm:refund --arguments";
        let output = toolgate(world.dir.path(), words, &[r#"{"x": "hunter2"}"#]);
        let said = output.out + &output.err;
        assert!(said.contains("policy.rego:3: ") && said.contains(cause), "{rules}: {said}");
        assert!(!said.contains("hunter2"), "{rules}: {said}");
    }
}
