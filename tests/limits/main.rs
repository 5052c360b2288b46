//! The limits of docs/limits.md, each from both sides.

#[path = "../support/mod.rs"]
mod support;

mod answers;
mod files;
mod listeners;
mod policy;
mod requests;
mod secrets;

use support::Draft;

fn bob() -> Draft {
    Draft::person("stoa.consumer")
}

/// A call whose arguments are given as text.
fn search(arguments: &str) -> Draft {
    let params = format!(r#"{{"name":"acme:crm:search","arguments":{arguments}}}"#);
    bob().body(format!(r#"{{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{params}}}"#))
}

/// A JSON array of one item, many times.
fn repeated(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}
