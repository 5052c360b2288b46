//! What can be checked of `k8s/` without a cluster: real helm, kustomize, schemas, promtool and Envoy.

#[path = "../support/mod.rs"]
mod support;
#[path = "../support/valkey.rs"]
mod valkey;

mod attachment;
mod chart;
mod containers;
mod manifests;
mod meshes;
mod monitoring;
