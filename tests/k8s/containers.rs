//! The commands and variables of the chart's containers and of the image, run on this host.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::manifests::{Manifests, SETUPS, items, k8s};
use crate::support::peers::Envoy;
use crate::support::process::{BINARY, Output, Process, Sidecar, run};
use crate::support::servers::Recorder;
use crate::support::{URL, World};
use crate::valkey::Valkey;

fn run_container(container: &Value, variables: &[(&str, &str)]) -> Output {
    let words = items(&container["command"]).iter().chain(items(&container["args"]));
    let words: Vec<_> = words.map(|word| word.as_str().unwrap()).collect();
    let path = format!("{}:/bin", Path::new(BINARY).parent().unwrap().display());
    run(Command::new(words[0]).args(&words[1..]).env("PATH", path).envs(variables.iter().copied()))
}

/// Returns the name of the variable that Kubernetes fills from `field_path`.
fn find_variable<'c>(container: &'c Value, field_path: &str) -> &'c str {
    let mut variables = items(&container["env"]).iter();
    let variable =
        variables.find(|variable| variable["valueFrom"]["fieldRef"]["fieldPath"] == field_path);
    variable.unwrap()["name"].as_str().unwrap()
}

async fn start_with_variables(world: &World, variables: &[(&str, &str)]) -> Sidecar {
    let mut command = Command::new(BINARY);
    command.arg("serve").envs(variables.iter().copied());
    let directory = world.dir.path();
    Sidecar::adopt(Process::spawn(&mut command, directory, "toolgate"), directory).await
}

#[tokio::test]
#[ignore = "needs helm, kustomize and Valkey: run tests/run"]
async fn a_second_pod_without_a_store_refuses_to_start() {
    const POD_INDEX: &str = "metadata.labels['apps.kubernetes.io/pod-index']";
    let manifests = Manifests::helm(&["shared"], "");
    let variable = find_variable(manifests.container(), POD_INDEX);
    for setup in SETUPS {
        let manifests = Manifests::kustomize(&k8s("kustomize").join(setup));
        assert_eq!(find_variable(manifests.container(), POD_INDEX), variable);
    }
    start_with_variables(&World::new(), &[(variable, "0")]).await;

    let mut world = World::new();
    let mut command = Command::new(BINARY);
    let mut second =
        Process::spawn(command.arg("serve").env(variable, "1"), world.dir.path(), "second");
    assert_eq!(second.exit().await.code(), Some(1));
    assert!(world.read("second.err").contains("set `store`"));

    let valkey = Valkey::start("").await;
    world.set("", json!({"store": valkey.url()}));
    start_with_variables(&world, &[(variable, "1")]).await;
}

#[tokio::test]
async fn the_image_keeps_state_in_a_volume_unless_state_exists_beside_the_config() {
    let dockerfile = std::fs::read_to_string(k8s("../Dockerfile")).unwrap();
    let volume = dockerfile.lines().find_map(|line| line.strip_prefix("VOLUME ")).unwrap();
    assert!(dockerfile.contains(&format!(" TOOLGATE_STATE_DIR={volume}\n")));
    for (state_dir, has_earlier_state, expected) in
        [(None, false, "volume"), (None, true, "state"), (Some("own"), false, "own")]
    {
        let mut world = World::new();
        world.set("", json!({"state_dir": state_dir}));
        if has_earlier_state {
            world.write("state/registry.jsonl", "");
        }
        let volume = world.path("volume");
        start_with_variables(&world, &[("TOOLGATE_STATE_DIR", volume.to_str().unwrap())]).await;
        assert!(world.path(expected).join("agents.json").exists(), "{expected}");
    }
}

#[test]
#[ignore = "needs helm: run tests/run"]
fn a_server_does_not_start_without_istios_proxy() {
    let manifests = Manifests::helm(&["istio-sidecar"], "");
    let container = &manifests.spec("StatefulSet")["template"]["spec"]["initContainers"][0];
    let variable = find_variable(container, "metadata.annotations['sidecar.istio.io/status']");
    assert_eq!(run_container(container, &[(variable, "")]).code, 1);
    run_container(container, &[(variable, r#"{"containers":["istio-proxy"]}"#)]).succeeded();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs helm and Envoy: run tests/run"]
async fn the_helm_test_passes_only_if_toolgate_denies_a_call_without_a_token() {
    let servers = json!([{"url": URL}, {"url": "https://api.test/crm", "protocol": "rest", "api": "acme:crm"}]);
    let mut world = World::new();
    world.set("", json!({"servers": servers, "routing": "host"}));
    let sidecar = Sidecar::start(&world, &[]).await;
    let open_server = Recorder::start(|_| (200, "{}".into())).await;
    let denying_server = Recorder::start(|_| (401, "{}".into())).await;
    let config = Envoy::config(&sidecar.ext_authz, open_server.address, &[]);
    let envoy =
        Envoy::start(world.dir.path(), "envoy", &config.replace("timeout: 2s", "timeout: 30s"))
            .await;

    for (address, expected_code) in
        [(envoy.address, 0), (open_server.address, 1), (denying_server.address, 1)]
    {
        let values =
            json!({"config": {"servers": servers}, "test": {"via": format!("http://{address}")}});
        let manifests = Manifests::helm(&["shared"], &values.to_string());
        let containers = items(&manifests.spec("Pod")["containers"]);
        assert_eq!(containers.len(), 2);
        for container in containers {
            let output = tokio::task::block_in_place(|| run_container(container, &[]));
            assert_eq!(output.code, expected_code, "{}{}", output.out, output.err);
        }
    }
}

#[test]
#[ignore = "needs helm: run tests/run"]
fn the_grace_period_covers_the_drain() {
    for (listen, expected) in [("{}", 45), ("{drain_delay: 1500ms, drain_timeout: 2m}", 137)] {
        let manifests = Manifests::helm(&["shared"], &format!("config: {{listen: {listen}}}"));
        let pod = &manifests.spec("StatefulSet")["template"]["spec"];
        assert_eq!(pod["terminationGracePeriodSeconds"], expected);
    }
}
