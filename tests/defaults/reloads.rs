//! Reloads that fail, and files that are still being written.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;

use crate::deployment::{Deployment, Frontend};
use crate::support::process::{BINARY, Process, Sidecar};
use crate::support::{Draft, World, eventually};

const POLICY: &str = r#"package toolgate
default allow := true
deny contains "blocked" if input.arguments.query in data.blocked
"#;
const FIRST_PART: &str = "blocked:\n  - first\n";
const SECOND_PART: &str = "  - second\n";
const RELOAD_OK: &str = "toolgate_config_last_reload_ok";

fn create_world() -> World {
    let mut world = World::new();
    world.write("policy.rego", POLICY);
    world.write("data.yaml", [FIRST_PART, SECOND_PART].concat());
    world.set("/policy", json!({"data": ["data.yaml"]}));
    world
}

async fn send_query(deployment: &Deployment, query: &str) -> String {
    let draft = Draft::agent().tool("acme:crm:search", json!({"query": query}));
    deployment.send(draft).await.reason().to_owned()
}

async fn wait_for_reload_status(deployment: &Deployment, expected: f64) {
    let has_status = async || deployment.sidecar.metric(RELOAD_OK).await == expected;
    eventually("the reload status changes", has_status).await;
}

#[tokio::test]
async fn a_failed_install_is_retried() {
    for frontend in Frontend::ALL {
        let mut deployment = Deployment::start(World::new(), frontend).await;
        // The agent history cannot replace a directory.
        let history_path = deployment.world.path("state/agents.json");
        fs::remove_file(&history_path).unwrap();
        fs::create_dir(&history_path).unwrap();
        deployment.world.set("/agents/0", json!({"client_id": "successor"}));
        wait_for_reload_status(&deployment, 0.0).await;
        assert_eq!(deployment.send(Draft::agent()).await.reason(), "forwarded");

        fs::remove_dir(&history_path).unwrap();
        wait_for_reload_status(&deployment, 1.0).await;
        assert_eq!(deployment.send(Draft::agent()).await.reason(), "agent_removed");
    }
}

#[tokio::test]
async fn a_failed_read_is_retried() {
    for frontend in Frontend::ALL {
        let deployment = Deployment::start(create_world(), frontend).await;
        let pid = Some(Pid::from_child(&deployment.sidecar.process.0));
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        let limit = prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), maximum }).unwrap();
        deployment.world.write("data.yaml", "blocked: [third]\n");
        eventually("the reload fails", async || deployment.read_log().contains("not reloaded"))
            .await;

        prlimit(pid, Resource::Nofile, limit).unwrap();
        wait_for_reload_status(&deployment, 1.0).await;
        assert_eq!(send_query(&deployment, "third").await, "policy_denied");
    }
}

#[tokio::test]
async fn a_file_that_is_open_for_writing_is_not_reloaded() {
    for frontend in Frontend::ALL {
        let deployment = Deployment::start(create_world(), frontend).await;
        let mut file = File::create(deployment.world.path("data.yaml")).unwrap();
        file.write_all(FIRST_PART.as_bytes()).unwrap();
        eventually("the pending write is reported", async || {
            assert_eq!(send_query(&deployment, "second").await, "policy_denied");
            deployment.sidecar.metric(RELOAD_OK).await == 0.0
        })
        .await;
        assert!(deployment.read_log().contains("data.yaml` is open for writing"));

        file.write_all([SECOND_PART, "  - third\n"].concat().as_bytes()).unwrap();
        drop(file);
        wait_for_reload_status(&deployment, 1.0).await;
        assert_eq!(send_query(&deployment, "third").await, "policy_denied");
    }
}

#[tokio::test]
async fn startup_waits_for_a_file_that_is_open_for_writing() {
    let world = create_world();
    let mut file = File::create(world.path("data.yaml")).unwrap();
    file.write_all(FIRST_PART.as_bytes()).unwrap();
    let process = Process::spawn(Command::new(BINARY).arg("serve"), world.dir.path(), "toolgate");
    eventually("it logs", async || !world.read("toolgate.err").is_empty()).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let log = world.read("toolgate.err");
    assert!(log.contains("data.yaml` is open for writing") && !log.contains("listening"), "{log}");

    file.write_all(SECOND_PART.as_bytes()).unwrap();
    drop(file);
    let sidecar = Sidecar::adopt(process, world.dir.path()).await;
    let revision = world.snapshot().revision;
    assert!(world.read("toolgate.err").contains(&revision));
    assert_eq!(sidecar.get("/readyz").await.0, 200);
}
