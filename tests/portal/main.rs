//! The portal: its API, its pages, signing in, the webhook and the command.

#[path = "../support/mod.rs"]
mod support;

#[path = "../support/desk.rs"]
mod desk;

#[path = "../support/valkey.rs"]
mod valkey;

mod api;
mod chromium;
mod command;
mod config;
mod dev_issuer;
mod pages;
mod sign_in;
mod site;
mod tab;
mod webhook;

#[track_caller]
fn assert_has(text: &str, piece: &str) {
    let shown = text.split_once("</style>").map_or(text, |(_, body)| body);
    assert!(text.contains(piece), "no `{piece}` in:\n{shown:.6000}");
}
