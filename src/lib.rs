//! toolgate decides whether an MCP tool call or a REST call may go ahead.
//!
//! [`gate::Gate`] runs the steps in order. Each module imports only those declared above it.

// Nothing that a caller sends may panic the gate.
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::unreachable)]
#![deny(clippy::indexing_slicing, clippy::string_slice)]

pub mod base;

pub mod denial;

pub mod store;

pub mod call;

pub mod catalog;

pub mod identity;

pub mod access;

pub mod policy;

pub mod approval;

pub mod audit;

pub mod config;

pub mod gate;

pub mod serve;

pub mod dev;

pub mod cli;
