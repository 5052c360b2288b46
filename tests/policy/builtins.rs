//! Expressions mean what they mean in OPA. `builtins.txt` has rows of `expression <- x => answer`.

use serde_json::json;
use toolgate::config::Snapshot;

use crate::support::World;
use crate::{judged, start_opa, use_opa, world};

fn rows() -> impl Iterator<Item = [&'static str; 3]> {
    include_str!("builtins.txt").lines().map(|row| {
        let (expression, rest) = row.split_once(" <- ").unwrap();
        let (argument, answer) = rest.split_once(" => ").unwrap();
        [expression, argument, answer]
    })
}

fn world_of_rows() -> World {
    let rule = |(row, [expression, _, answer]): (usize, [&str; 3])| {
        let answer = if matches!(answer, "error" | "undefined") { "v" } else { answer };
        format!(
            "deny contains json.marshal(v == {answer}) if {{\ninput.arguments.row == {row}\nx := input.arguments.x\nv := ({expression})\n}}\n"
        )
    };
    world(&rows().enumerate().map(rule).collect::<String>())
}

async fn check_rows(snapshot: &Snapshot) {
    let mut wrong = Vec::new();
    for (row, [expression, argument, answer]) in rows().enumerate() {
        let expected = match answer {
            "error" => "policy_failed",
            "undefined" => "allow",
            _ => "denied (true)",
        };
        let got = judged(snapshot, &format!(r#"{{"row": {row}, "x": {argument}}}"#)).await;
        wrong.extend((got != expected).then(|| format!("{expression} <- {argument}: {got}")));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[tokio::test]
async fn the_engine_gives_each_answer() {
    check_rows(&world_of_rows().snapshot()).await;
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn opa_gives_each_answer() {
    let mut world = world_of_rows();
    let opa = start_opa(&world, &["policy.rego"]).await;
    use_opa(&mut world, opa.address);
    check_rows(&world.set("/policy", json!({"opa_reads": []})).snapshot()).await;
}

#[tokio::test]
async fn what_the_engine_cannot_answer_as_opa_does_is_refused() {
    for (condition, valid, changed) in [
        ("x > 100", "100.0", "100.00000000000000000001"),
        ("x < 0", "0e-400", "-1e-400"),
        ("x > 9007199254740992", "9007199254740992.0", "9007199254740992.5"),
        ("to_number(x) > 100", r#""0100""#, r#""100.00000000000000000001""#),
        ("json.unmarshal(x).a == 2", r#""{\"a\":1}""#, r#""{\"a\":2,\"a\":1}""#),
        ("0 in numbers.range(1, x)", "10", "1000000000000"),
        ("0 in numbers.range_step(1, x, 2)", "10", "1000000000000"),
        ("bits.lsh(1, x) == 0", "10", "1000000000000"),
        ("count(net.cidr_expand(x)) == 0", r#""192.0.2.0/30""#, r#""2001:db8::/32""#),
        ("some 9 in x", "[1]", r#""9""#),
    ] {
        let rules = format!("deny contains \"no\" if {{\nx := input.arguments.x\n{condition}\n}}");
        let snapshot = world(&rules).snapshot();
        for (argument, expected) in [(valid, "allow"), (changed, "policy_failed")] {
            let got = judged(&snapshot, &format!(r#"{{"x": {argument}}}"#)).await;
            assert_eq!(got, expected, "{condition} <- {argument}");
        }
    }
}
