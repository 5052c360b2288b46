//! Where the engine by itself and OPA disagree, the gate allows nothing that OPA refuses.

use serde_json::json;

use crate::support::World;
use crate::support::process::toolgate;
use crate::{judged, start_opa, use_opa, world};

const ALLOW: &str = "allow";
const UNALLOWED: &str = "denied (no rule allows it)";
const DENIED: &str = "denied (no)";
const FAILED: &str = "policy_failed";

/// All hold where `a` is 1. With it missing, OPA finds those marked `true` to hold as well.
const NEGATIONS: &[(&str, bool)] = &[
    ("not A > 1", false),
    ("not A != 1", false),
    ("not (A + 1) * 2 == 0", false),
    ("not -1 == 0 - A - 1", false),
    ("not(A) in [2, 3]", false),
    ("not 2 in {A}", false),
    ("not 0, 2 in [A]", false),
    ("not is_string(A)", false),
    ("not is_two(A)", false),
    ("not is_two(alias)", false),
    ("not is_two(same(A))", false),
    ("not is_two( # é\n A\n)", false),
    ("not is_two(A) with input.arguments.b as 2", false),
    ("not [A] in [\"\", `b`]", false),
    ("not type_name(A) == \"\"", false),
    ("not (2 < A) == true", false),
    ("not (A < 2) == false", false),
    ("not is_two(A + 5 * count([1 | not is_two(count(input.arguments))]))", false),
    ("not input.arguments[A]", false),
    ("not same([A])[1]", false),
    ("not {\"k\": A} == {}", false),
    ("every n in [2, 3] { not n < A }", false),
    ("not A == 2", true),
    ("not 2 = A", true),
    ("not alias == 2", true),
    ("not A.b", true),
];

/// Where a condition stands, the verdict if it holds, the verdict in OPA if it is undefined, and
/// the gate's verdict then.
const PLACES: &[(&str, [&str; 3])] = &[
    ("allow if HERE", [ALLOW, UNALLOWED, UNALLOWED]),
    ("ok if HERE\nallow if ok", [ALLOW, UNALLOWED, UNALLOWED]),
    ("ok(_) if HERE\nallow := true\ndeny contains \"no\" if not ok(1)", [ALLOW, DENIED, DENIED]),
    ("allow := true\ndeny contains \"no\" if HERE", [DENIED, ALLOW, DENIED]),
    ("bad if HERE\nallow if not bad", [UNALLOWED, ALLOW, UNALLOWED]),
    (
        "all contains \"no\" if HERE\nallow := true\ndeny contains m if some m in all",
        [DENIED, ALLOW, DENIED],
    ),
    ("allow if count([1 | HERE]) == 1", [ALLOW, UNALLOWED, FAILED]),
    ("default allow := true\nallow := false if HERE", [UNALLOWED, ALLOW, FAILED]),
    ("ok if HERE\nallow if ok\nallow if not ok", [ALLOW, ALLOW, FAILED]),
];

/// Writes a package for each negation in each place. Gives it with its verdicts where `a` is 1,
/// and where `a` is missing: OPA's, then the gate's.
fn packages(world: &World) -> Vec<(String, [&'static str; 3])> {
    let mut packages = Vec::new();
    for &(place, verdicts) in PLACES {
        for &(negation, holds) in NEGATIONS {
            let name = format!("p{}", packages.len());
            let rules = place.replace("HERE", negation).replace('A', "input.arguments.a");
            let helpers = "alias := input.arguments.a\nis_two(x) if x == 2\nsame(x) := x";
            world.write(
                &format!("all/{name}.rego"),
                format!("package {name}\n{helpers}\n{rules}\n"),
            );
            packages.push((name, if holds { [verdicts[0]; 3] } else { verdicts }));
        }
    }
    packages
}

async fn check(world: &World, package: &str, present: &str, missing: &str) {
    let (snapshot, text) = (world.snapshot(), world.read(&format!("all/{package}.rego")));
    assert_eq!(judged(&snapshot, r#"{"a": 1}"#).await, present, "{text}");
    assert_eq!(judged(&snapshot, "{}").await, missing, "{text}");
}

#[tokio::test]
async fn a_missing_operand_of_not_never_opens_a_door() {
    let mut world = World::new();
    for (package, [present, _, missing]) in packages(&world) {
        world.set("/policy", json!({"rego": [format!("all/{package}.rego")], "package": package}));
        check(&world, &package, present, missing).await;
    }
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn opa_reads_each_negation_as_the_table_says() {
    let mut world = World::new();
    let packages = packages(&world);
    let opa = start_opa(&world, &["all"]).await;
    use_opa(&mut world, opa.address);
    for (package, [present, missing, _]) in packages {
        world.set("/policy", json!({"package": package, "opa_reads": []}));
        check(&world, &package, present, missing).await;
    }
}

#[test]
fn a_rewritten_policy_keeps_its_lines_and_its_data() {
    let mut world = world(
        "ok if not data.limit < count(\n[1]\n)\ndeny contains 1 if { ok; [1 | not input.arguments.a > 1] }\ndeny contains 2 if not ok",
    );
    world.write("data.json", r#"{"limit": 5}"#);
    world.set("/policy", json!({"data": ["data.json"]}));
    let words = "explain --role stoa.admin --tenant acme --tool acme:crm:refund";
    let said = toolgate(world.dir.path(), words, &[]).out;
    assert!(said.contains("policy.rego:6: an operand under `not` is undefined"), "{said}");
}

#[tokio::test]
async fn an_object_pattern_does_not_match_an_object_with_more_keys() {
    for condition in [
        r#"{"a": x} := V"#,
        r#"[{"a": x}] := [V]"#,
        r#"{"a": _} = V"#,
        r#"some x; V = {"a": x}"#,
        r#"some {"a": x} in [V]"#,
        r#"object.union(V, {}, {"a": x})"#,
        "has_a(V)",
        r#"s := {V}; s[{"a": x}]"#,
        r#"count([x | {"a": x} := V]) == 1"#,
    ] {
        let rules = format!(
            "has_a({{\"a\": _}}) if true\nok if {{ {condition} }}\ndeny contains \"no\" if not ok"
        );
        let snapshot = world(&rules.replace('V', "input.arguments")).snapshot();
        assert_eq!(judged(&snapshot, r#"{"a": 1}"#).await, ALLOW, "{condition}");
        assert_eq!(judged(&snapshot, r#"{"a": 1, "b": 2}"#).await, DENIED, "{condition}");
    }
}
