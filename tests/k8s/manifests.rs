//! Renders the chart and the Kustomize folders.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::peers::program;
use crate::support::process::{Output, run};

/// Each has a values file in `k8s/examples`, and a folder in `k8s/kustomize`.
pub const SETUPS: [&str; 6] =
    ["shared", "sidecar", "istio-sidecar", "istio-gateway", "istio-waypoint", "envoy-gateway"];

pub fn k8s(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("k8s").join(path)
}

/// `helm template` on `common.yaml`, these examples, and then `more`, which is YAML.
pub fn helm(examples: &[&str], more: &str) -> Output {
    run_helm_template(examples, more, &[])
}

pub fn run_helm_template(examples: &[&str], more: &str, flags: &[String]) -> Output {
    let own = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&own, more).unwrap();
    let mut helm = Command::new(program("conda/bin/helm"));
    helm.args(["template", "gate", "--namespace", "mcp", "--kube-version", "1.33"]).args(flags);
    for example in ["common"].iter().chain(examples) {
        helm.arg("--values").arg(k8s(&format!("examples/{example}.yaml")));
    }
    run(helm.arg("--values").arg(own.path()).arg(k8s("chart")))
}

pub struct Manifests(pub Vec<Value>);

impl Manifests {
    pub fn helm(examples: &[&str], more: &str) -> Self {
        Self::read(helm(examples, more))
    }

    pub fn kustomize(folder: &Path) -> Self {
        Self::read(run(Command::new(program("conda/bin/kustomize")).arg("build").arg(folder)))
    }

    fn read(output: Output) -> Self {
        let documents = output.succeeded();
        let documents =
            documents.split("\n---\n").map(|text| serde_saphyr::from_str(text).unwrap());
        Self(documents.filter(Value::is_object).collect())
    }

    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |resource| resource["kind"] == kind)
    }

    /// The `spec` of the only resource of a kind.
    #[track_caller]
    pub fn spec(&self, kind: &str) -> &Value {
        assert_eq!(self.all(kind).count(), 1, "{kind}");
        &self.all(kind).next().unwrap()["spec"]
    }

    /// The data of the ConfigMap that holds this file.
    pub fn files_with(&self, name: &str) -> &Value {
        self.all("ConfigMap").map(|map| &map["data"]).find(|data| data[name].is_string()).unwrap()
    }

    pub fn file(&self, name: &str) -> Value {
        serde_saphyr::from_str(self.files_with(name)[name].as_str().unwrap()).unwrap()
    }

    /// toolgate's.
    pub fn container(&self) -> &Value {
        let pod = &self.spec("StatefulSet")["template"]["spec"];
        let mut all = items(&pod["containers"]).iter().chain(items(&pod["initContainers"]));
        all.find(|container| container["name"] == "toolgate").unwrap()
    }
}

/// None for a list that is left out.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
