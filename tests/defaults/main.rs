//! Default settings on the real binary, through the shipped Envoy file and through the proxy.

#[path = "../support/mod.rs"]
mod support;

#[path = "../envoy/reading.rs"]
mod reading;
#[path = "../envoy/upstream.rs"]
mod upstream;
#[path = "../support/valkey.rs"]
mod valkey;

mod deployment;

mod audit_log;
mod catalog_files;
mod connection_age;
mod consent_reserve;
mod drains;
mod environment_token;
mod envoy_filters;
mod import;
mod later_input;
mod listeners;
mod open_streams;
mod ownership;
mod redirects;
mod registration_credentials;
mod reloads;
mod rest_routes;
mod row_restrictions;
mod state_directory;
mod store_failover;
mod token_kinds;
