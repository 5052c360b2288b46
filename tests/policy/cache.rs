//! The cache never changes an answer.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use toolgate::config::Snapshot;

use crate::generated::{self, Case, DATA, NEGATIONS, TESTS};
use crate::support::World;
use crate::{ask, gateway, judged, refund, start_opa, use_opa, verdict, world};

fn load(world: &mut World, case: &Case) -> Snapshot {
    for (number, text) in case.files.iter().enumerate() {
        world.write(&format!("all/{}/{number}.rego", case.package), text);
    }
    world.write("data.json", DATA);
    let folder = format!("all/{}", case.package);
    world.set("/policy", json!({"rego": [folder], "data": ["data.json"], "package": case.package}));
    world.snapshot()
}

fn cached(snapshot: &Snapshot) -> u64 {
    snapshot.policy.as_ref().unwrap().cached_decisions()
}

#[tokio::test]
async fn generated_policies_answer_as_they_do_on_the_whole_input() {
    let mut world = World::new();
    let (mut distinct, mut evaluated, mut kinds) = (0, 0, BTreeMap::<_, u32>::new());
    for case in generated::cases(200, TESTS) {
        let snapshot = load(&mut world, &case);
        // A rule that takes the whole input makes the policy receive all of it.
        world.write(
            &format!("all/{}/whole.rego", case.package),
            "package whole\ndocument := [input]",
        );
        let uncached = world.set("/policy", json!({"cache": false})).snapshot();
        world.set("/policy", json!({"cache": true}));
        let mut inputs = BTreeSet::new();
        for call in &case.calls {
            let report = ask(&snapshot, &call.question(), call.claims.clone()).await;
            let expected = ask(&uncached, &call.question(), call.claims.clone()).await;
            let input = report.policy_input.as_ref().unwrap();
            assert_eq!(verdict(&report), verdict(&expected), "{}{input}", case.files.concat());
            inputs.insert(input.to_string());
            *kinds.entry(report.reason).or_default() += 1;
        }
        distinct += inputs.len() as u64;
        evaluated += cached(&snapshot);
    }
    assert!(
        evaluated > 0 && evaluated * 3 < distinct * 2,
        "{evaluated} of {distinct} different inputs missed"
    );
    assert!(kinds.len() == 5 && kinds.values().all(|&count| count > 50), "{kinds:?}");
}

/// Gives `check` the gate's own verdict, OPA's, and the case, for each call.
async fn compare_with_opa(cases: &[Case], mut check: impl FnMut(String, String, String)) {
    let mut world = World::new();
    let embedded: Vec<_> = cases.iter().map(|case| load(&mut world, case)).collect();
    let opa = start_opa(&world, &["all", "data.json"]).await;
    use_opa(&mut world, opa.address);
    for (case, embedded) in cases.iter().zip(embedded) {
        let settings = json!({"package": case.package, "opa_reads": [], "cache": false});
        let remote = world.set("/policy", settings).snapshot();
        for call in &case.calls {
            let own = ask(&embedded, &call.question(), call.claims.clone()).await;
            let opas = ask(&remote, &call.question(), call.claims.clone()).await;
            check(verdict(&own), verdict(&opas), format!("{}{call:?}", case.files.concat()));
        }
    }
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn generated_policies_answer_as_they_do_in_opa() {
    let cases = generated::cases(200, TESTS);
    let (mut same_count, mut stricter_count) = (0, 0);
    compare_with_opa(&cases, |own, opas, case| {
        // Unlike OPA, toolgate does not compare values of two types.
        let is_stricter = own != opas && matches!(&*own, "argument_mistyped" | "policy_failed");
        assert!(own == opas || is_stricter, "{own}, and in OPA {opas}: {case}");
        *if is_stricter { &mut stricter_count } else { &mut same_count } += 1;
    })
    .await;
    assert!(stricter_count * 4 < same_count, "{stricter_count} stricter, {same_count} the same");
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn generated_negations_allow_nothing_that_opa_refuses() {
    let mut allowed = 0;
    compare_with_opa(&generated::cases(100, NEGATIONS), |own, opas, case| {
        let rank = |got| ["approval_unavailable", "allow"].iter().position(|known| *known == got);
        assert!(rank(&*own) <= rank(&*opas), "{own}, and in OPA {opas}: {case}");
        allowed += usize::from(own == "allow");
    })
    .await;
    assert!(allowed > 200, "{allowed}");
}

#[tokio::test]
async fn calls_that_differ_in_what_policy_does_not_read_share_a_decision() {
    let mut world = world(r#"deny contains "no" if input.arguments.amount > 100"#);
    for (cache, entries) in [(true, 2), (false, 0)] {
        let snapshot = world.set("/policy", json!({"cache": cache})).snapshot();
        assert_eq!(judged(&snapshot, r#"{"amount": 1, "note": "a"}"#).await, "allow");
        assert_eq!(judged(&snapshot, r#"{"amount": 1, "note": "b"}"#).await, "allow");
        assert_eq!(judged(&snapshot, r#"{"amount": 101, "note": "b"}"#).await, "denied (no)");
        assert_eq!(cached(&snapshot), entries);
    }
}

#[tokio::test]
async fn the_clock_and_randomness_are_asked_on_every_call() {
    for rules in [
        r#"deny contains sprintf("%v", [time.now_ns()])"#,
        r#"deny contains sprintf("%v", [rand.intn("a", 1000000000000)])"#,
        r#"deny contains uuid.rfc4122("a")"#,
    ] {
        let snapshot = world(rules).snapshot();
        assert_ne!(judged(&snapshot, "{}").await, judged(&snapshot, "{}").await, "{rules}");
        assert_eq!(cached(&snapshot), 0, "{rules}");
    }
}

#[tokio::test]
async fn a_reload_drops_the_decisions_of_the_old_policy() {
    let gateway = gateway("");
    assert_eq!(gateway.reason(refund(json!({}))).await, "forwarded");
    gateway.world.write("policy.rego", crate::policy(r#"deny contains "no""#));
    gateway.reload();
    assert_eq!(gateway.reason(refund(json!({}))).await, "policy_denied");
}
