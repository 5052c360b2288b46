//! `toolgate test` on `*_test.rego` files.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::create_world;
use crate::fixtures::*;
use crate::support::process::{run, toolgate};
use crate::support::{World, peers};

const TESTS: &str = r#"package toolgate_test

import data.toolgate

test_small_refund if count(toolgate.deny) == 0 with input as {"arguments": {"amount": 50}}

test_large_refund if "over the limit" in toolgate.deny with input.arguments.amount as 51

test_mocked_data if {
	count(toolgate.deny) == 1 with input.arguments.amount as 2 with data.limits.refund.max as 1
}

test_wrong_expectation if count(toolgate.deny) == 1 with input.arguments.amount as 1

todo_test_skipped if false
"#;

/// Returns whether each test passed, by the last part of its name.
fn run_tests(world: &World, paths: &[&str]) -> BTreeMap<String, bool> {
    let report = toolgate(world.dir.path(), "test --json", paths).json();
    let results = report["tests"].as_array().unwrap();
    let to_entry = |test: &Value| {
        (
            test["name"].as_str().unwrap().rsplit('.').next().unwrap().to_owned(),
            test["passed"] == true,
        )
    };
    let by_name: BTreeMap<_, _> = results.iter().map(to_entry).collect();
    assert_eq!(by_name.len(), results.len(), "{report}");
    by_name
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs OPA: run tests/run"]
async fn results_agree_with_opa_test_for_every_kind_of_source() {
    let mut world = create_bundle_world("src");
    write_sources(&world, "r1", 50);
    world.write("src/.manifest", "{}");
    world.write("src/toolgate/main_test.rego", TESTS);
    let report =
        run(peers::opa().current_dir(world.dir.path()).args(["test", "-b", "src", "-f", "json"]))
            .json();
    let executed = report.as_array().unwrap().iter().filter(|test| test["skip"] != true);
    let expected: BTreeMap<_, _> = executed
        .map(|test| (test["name"].as_str().unwrap().to_owned(), test["fail"] != true))
        .collect();
    assert_eq!(expected.len(), 4);

    run_opa(&world, "build -b src");
    world.write("limits.json", r#"{"limits": {"refund": {"max": 50}}}"#);
    let server = BundleServer::start(std::fs::read(world.path("bundle.tar.gz")).ok()).await;
    for changes in [
        json!({"bundle": "src"}),
        json!({"bundle": "bundle.tar.gz"}),
        json!({"bundle": format!("http://{}/bundle.tar.gz", server.address)}),
        json!({"bundle": null, "rego": ["src"], "data": ["limits.json"]}),
    ] {
        world.set("/policy", changes.clone());
        assert_eq!(run_tests(&world, &[]), expected, "{changes}");
    }
    assert_eq!(run_tests(&world, &["src/toolgate"]), expected);

    let output = toolgate(world.dir.path(), "test", &[]);
    assert_eq!(output.code, 1);
    assert!(
        output.out.contains("main_test.rego:13: ") && output.out.ends_with("3 passed, 1 failed\n"),
        "{}",
        output.out
    );
}

#[test]
fn named_paths_select_the_tests_and_run_beside_tables() {
    let mut world = create_world("");
    world.set("/policy", json!({"rego": ["policy.rego", "more"]}));
    world.write("more/library.rego", "package library\nanswer := 42\n");
    world.write("more/library_test.rego", "package library\ntest_in_policy if answer == 42\n");
    world.write("tests/main_test.rego", "package toolgate\ntest_in_tests if allow\n");
    world.write(
        "tests/table.yaml",
        "caller: {subject: bob, client: web, tenant: acme, roles: [stoa.consumer]}
tests: [{name: in_table, tool: 'acme:crm:refund', expect: allow}]",
    );
    let list_names = |paths| run_tests(&world, paths).into_keys().collect::<Vec<_>>();
    assert_eq!(list_names(&[]), ["in_table", "test_in_policy", "test_in_tests"]);
    assert_eq!(list_names(&["tests/main_test.rego"]), ["test_in_tests"]);
    assert_eq!(list_names(&["tests/table.yaml"]), ["in_table"]);
}

#[test]
fn empty_or_invalid_test_file_fails_the_run() {
    for (name, contents) in [
        ("tests/a_test.rego", "package toolgate\ntest_a if {"),
        ("tests/a_test.rego", "# Nothing yet.\n"),
        ("tests/a.yaml", "# Nothing yet.\n"),
    ] {
        let world = create_world("");
        world.write("tests/b_test.rego", "package toolgate\ntest_b if allow\n");
        world.write(name, contents);
        let output = toolgate(world.dir.path(), "test", &[]);
        assert!(
            output.code == 1 && output.out.contains(name),
            "{contents}: {}{}",
            output.out,
            output.err
        );
    }
}
