//! The policies that `toolgate init` writes.

use std::fs;
use std::path::Path;

use tempfile::TempDir;
use toolgate::dev::starter::TEMPLATES;

use crate::support::peers::{self, Opa, replaced};
use crate::support::process::{run, toolgate};

pub fn starter(template: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    toolgate(folder.path(), "init . --template", &[template]).succeeded();
    folder
}

fn edit(file: &Path, from: &str, to: &str) {
    fs::write(file, replaced(&fs::read_to_string(file).unwrap(), from, to)).unwrap();
}

#[test]
fn each_passes_its_table_alone_and_with_the_others() {
    for name in TEMPLATES.iter().map(|template| template.name).chain(["all"]) {
        let folder = starter(name);
        edit(
            &folder.path().join("toolgate.yaml"),
            "rego: [policy]",
            "rego: [policy]\n  timeout: 20s",
        );
        assert!(toolgate(folder.path(), "test", &[]).succeeded().contains(" 0 failed"));
        let validated = toolgate(folder.path(), "validate", &[]);
        assert!(!(validated.out + &validated.err).contains(".rego"), "{name}");
    }
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn they_pass_opas_strict_check_and_their_tables_in_opa() {
    let folder = starter("all");
    run(peers::opa().args(["check", "--strict"]).arg(folder.path().join("policy"))).succeeded();
    let opa = Opa::start(peers::opa(), folder.path(), &["policy"]).await;
    let remote = format!("opa: http://{}\n  timeout: 20s", opa.address);
    edit(&folder.path().join("toolgate.yaml"), "rego: [policy]", &remote);
    assert!(toolgate(folder.path(), "test", &[]).succeeded().contains(" 0 failed"));
}

#[test]
fn a_mistyped_setting_lets_no_refused_call_through() {
    for (name, from, to) in [
        ("amount-limit", "500}", r#""500"}"#),
        ("amount-limit", r#""most""#, r#""max""#),
        ("amount-limit", r#"{"tools""#, r#"{"tool""#),
        ("amount-limit", r#"["acme:billing:refund"]"#, r#""acme:billing:refund""#),
        ("argument-allow-list", r#""values""#, r#""value""#),
        ("argument-allow-list", r#"["eu-west", "eu-north"]"#, r#""eu-west""#),
        ("working-hours", r#""until": 18"#, r#""until": "18""#),
        ("working-hours", r#""until": 18"#, r#""until": 1800"#),
        ("working-hours", r#""from": 9"#, r#""from": null"#),
        ("working-hours", "Europe/Paris", "Europe/Pariss"),
        ("data-sensitivity", r#""confidential": ["#, r#""confidental": ["#),
        ("data-sensitivity", r#""internal": 1"#, r#""internal": "1""#),
        ("production-freeze", r#""until""#, r#""to""#),
        ("production-freeze", "2027-01-04", "2026-01-04"),
        ("production-freeze", "2026-12-21T00:00:00Z", "2026-12-21"),
        ("source-networks", "192.0.2.0/24", "192.0.2.0"),
        ("source-networks", r#"{"tools""#, r#"{"tool""#),
    ] {
        let folder = starter(name);
        edit(&folder.path().join(format!("policy/{name}.rego")), from, to);
        let output = toolgate(folder.path(), "test --json", &[&format!("tests/{name}.yaml")]);
        assert_ne!(output.code, 0, "{name} with {to}");
        if !output.err.contains(&format!("{name}.rego:")) {
            for test in output.json()["tests"].as_array().unwrap() {
                assert!(test["got"] != "allow" || test["passed"] == true, "{to}: {test}");
            }
        }
    }
}
