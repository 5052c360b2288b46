//! The manifests are well formed, safe, and agree with the config that they carry.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::manifests::{Manifests, SETUPS, helm, items, k8s};
use crate::support::node::node;
use crate::support::peers::program;
use crate::support::process::{BINARY, Output, run};
use crate::support::servers::Authority;

/// Sets what the examples leave alone.
const EVERYTHING: &str = r#"
server: https://files.example.com/mcp
image: {repository: example/toolgate, tag: "1", pullSecrets: [{name: pull}]}
volumes: [{name: keys, secret: {secretName: keys}}]
volumeMounts: [{name: keys, mountPath: /run/keys}]
podAnnotations: {a: b}
nodeSelector: {a: b}
tolerations: [{operator: Exists}]
state: {storageClass: fast}
bindAddress: "[::]"
networkPolicy: {envoys: [], metrics: []}
monitoring: {enabled: true, labels: {release: prometheus}}
config: {proof_capacity: 2000000, listen: {drain_delay: 9s}}
"#;

/// Every setup from both tools, a fleet, and the rest of the values.
fn renderings() -> Vec<Manifests> {
    let mut all: Vec<_> = SETUPS.iter().map(|setup| Manifests::helm(&[setup], "")).collect();
    all.extend(SETUPS.map(|setup| Manifests::kustomize(&k8s("kustomize").join(setup))));
    all.push(Manifests::helm(&["istio-gateway", "fleet"], ""));
    all.extend(["shared", "sidecar"].map(|setup| Manifests::helm(&[setup], EVERYTHING)));
    all
}

/// Kubernetes' own kinds, and then Istio's and the Prometheus Operator's. Gateways' kinds have no package of schemas.
fn check_schemas<'a>(resources: impl Iterator<Item = &'a Value>) -> [Output; 2] {
    let group = |resource: &Value| resource["apiVersion"].as_str().unwrap().to_owned();
    let resources = resources.filter(|resource| !group(resource).starts_with("gateway."));
    let (custom, own): (Vec<_>, Vec<_>) = resources
        .partition(|resource| group(resource).contains('.') && !group(resource).contains("k8s.io"));
    let folder = TempDir::new().unwrap();
    let own: BTreeSet<_> = own.iter().map(|resource| format!("---\n{resource}\n")).collect();
    std::fs::write(folder.path().join("own.yaml"), String::from_iter(own)).unwrap();
    std::fs::write(folder.path().join("custom.json"), json!(custom).to_string()).unwrap();
    let mut validate = Command::new(program("venv/bin/kubernetes-validate"));
    validate.args(["--strict", "--kubernetes-version", "1.33", "own.yaml"]);
    [&mut validate, node("k8s_models.ts").arg("custom.json")]
        .map(|command| run(command.current_dir(&folder)))
}

#[test]
#[ignore = "needs helm, kustomize and the schemas: run tests/run"]
fn every_resource_fits_its_schema() {
    let all = renderings();
    for output in check_schemas(all.iter().flat_map(|manifests| &manifests.0)) {
        assert!(!output.succeeded().contains("WARN"));
    }
    let mut spoiled =
        ["StatefulSet", "AuthorizationPolicy"].map(|kind| all[2].all(kind).next().unwrap().clone());
    spoiled.iter_mut().for_each(|resource| resource["spec"]["action"] = json!("MAYBE"));
    assert!(check_schemas(spoiled.iter()).iter().all(|output| output.code != 0));

    let mut lint = Command::new(program("conda/bin/helm"));
    lint.args([
        "lint",
        "--strict",
        "--kube-version",
        "1.33",
        "--values",
        "examples/common.yaml",
        "--values",
        "examples/shared.yaml",
        "chart",
    ]);
    run(lint.current_dir(k8s(""))).succeeded();
}

#[test]
#[ignore = "needs helm and kustomize: run tests/run"]
fn every_pod_is_confined_and_has_a_valid_config_that_matches_its_ports() {
    for manifests in renderings() {
        let folder = TempDir::new().unwrap();
        let certificate = Authority::new().issue("toolgate");
        std::fs::write(folder.path().join("tls.crt"), certificate.pem).unwrap();
        std::fs::write(folder.path().join("tls.key"), certificate.key_pem).unwrap();
        for (name, text) in manifests.files_with("toolgate.yaml").as_object().unwrap() {
            let text = text.as_str().unwrap().replace("/etc/toolgate-tls/", "");
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let mut validate = Command::new(BINARY);
        validate.args(["validate", "--strict"]).env("STORE_URL", "rediss://valkey:6379");
        run(validate.current_dir(&folder)).succeeded();

        let (config, container) = (manifests.file("toolgate.yaml"), manifests.container());
        let listens = config["listen"].as_object().unwrap().values().filter_map(Value::as_str);
        let open = listens.filter(|address| !address.starts_with("127."));
        let open: BTreeSet<u64> =
            open.filter_map(|address| address.rsplit_once(':')?.1.parse().ok()).collect();
        let declared =
            items(&container["ports"]).iter().map(|port| port["containerPort"].as_u64().unwrap());
        assert_eq!(open, declared.collect());

        let is_shared = config["listen"]["ext_authz"] != "127.0.0.1:9191";
        let mut mounts = items(&container["volumeMounts"]).iter();
        assert_eq!(mounts.any(|mount| mount["mountPath"] == "/etc/toolgate-tls"), is_shared);
        assert_eq!(config["listen"]["ext_authz_tls"].is_object(), is_shared);

        let security = &container["securityContext"];
        let confined = ["runAsNonRoot", "readOnlyRootFilesystem", "allowPrivilegeEscalation"];
        assert_eq!(confined.map(|key| security[key].as_bool()), [true, true, false].map(Some));
        let probes =
            ["livenessProbe", "readinessProbe"].map(|key| &container[key]["httpGet"]["path"]);
        assert_eq!(probes, ["/healthz", "/readyz"]);

        let pods = manifests.spec("StatefulSet");
        let state = items(&container["volumeMounts"])
            .iter()
            .find(|mount| mount["mountPath"] == config["state_dir"]);
        assert_eq!(state.unwrap()["name"], pods["volumeClaimTemplates"][0]["metadata"]["name"]);
        assert_eq!(manifests.spec("PodDisruptionBudget")["selector"], pods["selector"]);
        for policy in manifests.all("NetworkPolicy").map(|policy| &policy["spec"]) {
            assert_eq!(policy["podSelector"], pods["selector"]);
            for rule in items(&policy["ingress"]) {
                let is_guarded =
                    [3000, 8443].iter().any(|port| rule["ports"] == json!([{"port": port}]));
                assert!(is_guarded || !items(&rule["from"]).is_empty(), "open to all: {rule}");
            }
        }
    }
}

#[test]
#[ignore = "needs helm: run tests/run"]
fn the_config_arrives_as_written_and_only_a_startup_setting_restarts_pods() {
    let tools =
        "config: {catalog: {apis: [{tenant: acme, name: files, tools: {read_file: , list: {}}}]}}";
    let (plain, changed) =
        (Manifests::helm(&["sidecar"], ""), Manifests::helm(&["sidecar"], tools));
    let config = changed.file("toolgate.yaml");
    assert_eq!(config["catalog"]["apis"][0]["tools"], json!({"read_file": null, "list": {}}));
    assert_eq!(config["servers"][0]["upstream"], "http://127.0.0.1:3000");
    assert_eq!(plain.spec("StatefulSet"), changed.spec("StatefulSet"));
    let stored = Manifests::helm(&["sidecar"], "config: {store: 'redis://valkey'}");
    assert_ne!(plain.spec("StatefulSet"), stored.spec("StatefulSet"));
    // The server's own port stays shut, or the proxy could be passed by.
    assert_eq!(plain.spec("NetworkPolicy")["ingress"][0], json!({"ports": [{"port": 8443}]}));
}

#[test]
#[ignore = "needs helm: run tests/run"]
fn values_that_would_be_unsafe_or_could_not_work_are_refused() {
    for setup in SETUPS {
        assert!(helm(&[setup], "replicas: 2").err.contains("several pods need a shared store"));
        let stored = Manifests::helm(&[setup], "{replicas: 2, config: {store: 'redis://valkey'}}");
        assert_eq!(stored.spec("StatefulSet")["replicas"], 2);
    }
    let two = "config: {servers: [{url: 'https://a.test/'}, {url: 'https://b.test/'}]}";
    for (setup, values, cause) in [
        ("shared", "config: {issuers: []}", "needs `issuers`"),
        ("shared", "config: {state_dir: /tmp}", "the chart sets `state_dir`"),
        ("shared", "config: {listen: {admin: '0.0.0.0:1'}}", "addresses under `listen`"),
        ("shared", "mode: sidecar", "needs `workload.container`"),
        ("shared", "mesh: istio-sidecar", "needs `mode: sidecar`"),
        ("shared", "mesh: linkerd", "mesh"),
        ("shared", "replica: 2", "replica"),
        ("shared", "extAuthzTls: {secretName: ''}", "`config.listen.ext_authz_allow_http: true`"),
        (
            "shared",
            "config: {listen: {ext_authz_allow_http: true}}",
            "`extAuthzTls.secretName` needs",
        ),
        ("shared", "config: {listen: {drain_timeout: long}}", "like `30s`"),
        ("shared", "gateway: mcp", "set `mesh` too"),
        ("envoy-gateway", "gatewayPodLabels: {a: b}", "is for `mesh: istio-gateway`"),
        ("sidecar", "workload: {port: 9191}", "port"),
        ("sidecar", "config: {portal: {url: 'https://gate.test'}}", "serves no portal"),
        ("sidecar", "{mesh: envoy-gateway, gateway: mcp}", "needs `mode: shared`"),
        ("istio-gateway", "gateway: ''", "the Gateway's name"),
        ("istio-sidecar", two, "pin one"),
    ] {
        let refusal = helm(&[setup], values);
        assert!(refusal.code != 0 && refusal.err.contains(cause), "{values}: {}", refusal.err);
    }
}

#[test]
#[ignore = "needs helm: run tests/run"]
fn checks_are_in_plain_text_only_on_request() {
    for setup in ["istio-gateway", "istio-waypoint", "envoy-gateway"] {
        let manifests = Manifests::helm(&[setup], "config: {listen: {ext_authz_allow_http: true}}");
        assert!(manifests.file("toolgate.yaml")["listen"]["ext_authz_tls"].is_null());
        let kinds = ["Secret", "DestinationRule", "BackendTLSPolicy"];
        assert_eq!(kinds.map(|kind| manifests.all(kind).count()), [0; 3]);
    }
}

#[test]
#[ignore = "needs helm and kustomize: run tests/run"]
fn the_kustomize_folders_are_what_the_chart_renders() {
    let folder = TempDir::new().unwrap();
    let path = format!("{}:{}", program("conda/bin").display(), std::env::var("PATH").unwrap());
    run(Command::new(k8s("render")).arg(folder.path()).env("PATH", path)).succeeded();
    let differences = run(Command::new("diff").arg("-r").arg(k8s("kustomize")).arg(folder.path()));
    assert_eq!(differences.code, 0, "run k8s/render\n{}", differences.out);

    let overlay = folder.path().join("overlay");
    std::fs::create_dir(&overlay).unwrap();
    let parts = "{resources: [../istio-gateway], components: [../monitoring]}";
    std::fs::write(overlay.join("kustomization.yaml"), parts).unwrap();
    let built = Manifests::kustomize(&overlay);
    assert_eq!(built.spec("ServiceMonitor")["selector"], built.spec("StatefulSet")["selector"]);
}

#[test]
fn the_chart_and_the_image_are_of_this_version() {
    let read = |path| std::fs::read_to_string(k8s(path)).unwrap();
    let chart: Value = serde_saphyr::from_str(&read("chart/Chart.yaml")).unwrap();
    assert_eq!(chart["appVersion"], env!("CARGO_PKG_VERSION"));
    assert!(read("../Dockerfile").starts_with(concat!(
        "FROM rust:",
        env!("CARGO_PKG_RUST_VERSION"),
        "-"
    )));
}
