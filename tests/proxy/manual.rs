//! The manual's way from an ordinary server to a guarded one.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::peers::{free_address, replaced};
use crate::support::process::{BINARY, Process, Sidecar, run};
use crate::support::servers::Recorder;

#[tokio::test(flavor = "multi_thread")]
async fn its_steps_work_as_shown() {
    let upstream = Recorder::start(|request| {
        let asked: Value = serde_json::from_slice(&request.body).unwrap();
        let tools =
            ["read_file", "write_file"].map(|name| json!({"name": name, "inputSchema": {}}));
        let mut answer = json!({"jsonrpc": "2.0", "id": asked["id"]});
        match asked["method"].as_str().unwrap() {
            "tools/list" => answer["result"] = json!({"tools": tools}),
            "tools/call" => answer["result"] = json!({"content": "the file's text"}),
            _ => answer["error"] = json!({"code": -32601, "message": "unknown"}),
        }
        (200, answer.to_string())
    })
    .await;
    let page = include_str!("../../docs/proxy.md")
        .replace("127.0.0.1:3000", &upstream.address.to_string())
        .replace("127.0.0.1:8080", &free_address().to_string());
    let mut blocks =
        page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap().1);
    let programs = Path::new(BINARY).parent().unwrap();
    let shell = |folder: &Path, script| {
        run(Command::new("/bin/sh").args(["-ec", script]).current_dir(folder).env("PATH", programs))
    };

    let home = TempDir::new().unwrap();
    let folder = home.path().join("gate");
    shell(home.path(), blocks.next().unwrap()).succeeded();
    let catalog_file = folder.join("apis/files.yaml");
    let imported = std::fs::read_to_string(&catalog_file).unwrap();
    let edited = replaced(
        &imported,
        "read_file:\n      effect: destructive",
        "read_file:\n      effect: read",
    );
    std::fs::write(catalog_file, edited).unwrap();
    let free = "listen:\n  ext_authz: 127.0.0.1:0\n  admin: 127.0.0.1:0";
    std::fs::write(folder.join("toolgate.yaml"), replaced(blocks.next().unwrap(), "listen:", free))
        .unwrap();
    let serving = Process::spawn(Command::new(BINARY).arg("serve"), &folder, "toolgate");
    let _sidecar = Sidecar::adopt(serving, &folder).await;

    let output = shell(&folder, blocks.next().unwrap());
    let all = format!("{}{}", output.out, output.err);
    assert!(
        ["read_file", "the file's text", "not_whitelisted"].iter().all(|piece| all.contains(piece)),
        "{all}"
    );
    assert!(!output.out.contains("write_file"), "{all}");
}
