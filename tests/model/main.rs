//! The access model: who may use what, through the gate in this process.

#[path = "../support/mod.rs"]
mod support;

mod agents;
mod approvals;
mod cast;
mod limits;
mod lists;
mod names;
mod overrides;
mod personas;
mod rollout;
mod subscriptions;
mod tenants;
