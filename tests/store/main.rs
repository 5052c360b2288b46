//! The stores: one contract for all of them, and what each does when things go wrong.

#[path = "../support/mod.rs"]
mod support;
#[path = "../support/valkey.rs"]
mod valkey;

mod access;
mod config;
mod contract;
mod journals;
mod losses;
mod outages;
mod ownership;
mod registry;
mod released_formats;
mod resends;
mod rig;
