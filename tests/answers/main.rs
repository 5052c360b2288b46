//! What becomes of an upstream's answer, at either door: lists, sessions and tasks, and outcomes.

#[path = "../support/mod.rs"]
mod support;

#[path = "../model/cast.rs"]
#[expect(dead_code, reason = "it is the cast of another suite")]
mod cast;
mod door;
mod lists;
mod outcomes;
mod owners;
mod unreadable;
