use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::starter::{assert_has, each, text};
use crate::support::eventually;
use crate::support::process::{BINARY, Process, run, toolgate};

#[test]
fn once_shows_two_lists_and_nine_verdicts_and_leaves_nothing() {
    let folder = TempDir::new().unwrap();
    let output = toolgate(folder.path(), "demo --once --json", &[]);
    let report = output.json();
    assert_eq!(output.code, 0, "{report}");
    let reasons = [
        "allowed",
        "proof_key_mismatch",
        "proof_replayed",
        "not_whitelisted",
        "tool_unknown",
        "policy_denied",
        "approval_required",
        "approval_required",
        "allowed",
    ];
    assert_eq!(each(&report["calls"], "reason"), reasons);
    let search = "acme:crm:search_customers";
    let lists = [0, 1].map(|caller| report["lists"][caller]["tools"].clone());
    assert_eq!(
        lists,
        [
            json!([search, "acme:crm:delete_customer", "acme:billing:refund"]),
            json!([search, "acme:crm:export_customers"])
        ]
    );
    assert!(!Path::new(&text(&report["dir"])).exists());
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn it_keeps_serving_and_its_printed_commands_work() {
    let folder = TempDir::new().unwrap();
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let mut command = Command::new(BINARY);
    let mut demo =
        Process::spawn(command.args(["demo", "--dir", "Ada's demo"]), folder.path(), "demo");
    eventually("the demo invites", async || read("demo.out").contains("at once")).await;

    let printed = read("demo.out");
    let (_, commands) = printed.split_once("In another terminal:").unwrap();
    let script: Vec<_> = commands.lines().filter(|line| line.starts_with("  ")).collect();
    let output = run(Command::new("sh").current_dir("/").args(["-c", &script.join("\n")]));
    assert_eq!(output.err, "");
    for piece in [r#""amount": 20"#, "verdict: deny, with not_whitelisted", "intact: "] {
        assert_has(&output.out, piece);
    }

    fs::write(folder.path().join("Ada's demo/toolgate.yaml"), "agnets: []").unwrap();
    eventually("a bad edit shows", async || read("demo.err").contains("did you mean")).await;
    demo.signal("TERM");
    assert!(demo.exit().await.success());
}
