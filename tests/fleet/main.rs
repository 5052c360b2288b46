//! Replicas on a shared store, behind real Envoy.

#[path = "../support/mod.rs"]
mod support;
#[path = "../support/valkey.rs"]
mod valkey;

mod fleet;
mod outage;
mod people;
mod sharing;
