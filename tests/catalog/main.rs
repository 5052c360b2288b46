//! The catalog: contracts, OpenAPI documents, REST servers and `toolgate import`.

#[path = "../support/mod.rs"]
mod support;

mod billing;
mod contracts;
mod import;
mod openapi;
mod parameters;
mod rest;
