//! Other people's readers agree with the gate on generated messages and proofs.

#[path = "../support/mod.rs"]
mod support;

mod messages;
mod proofs;
mod spellings;

use std::io::{Seek, Write};
use std::process::Command;

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use serde_json::Value;

fn samples<S: Strategy>(count: usize, strategy: S) -> Vec<S::Value> {
    let mut runner = TestRunner::new(support::seeded(0));
    (0..count).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect()
}

/// Gives a peer one line for each question, and takes one line of JSON for each.
fn ask(peer: &mut Command, questions: &[String]) -> Vec<Value> {
    let mut input = tempfile::tempfile().unwrap();
    writeln!(input, "{}", questions.join("\n")).unwrap();
    input.rewind().unwrap();
    let output = peer.stdin(input).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let lines = output.stdout.trim_ascii().split(|&byte| byte == b'\n');
    // What serde_json refuses, such as half a surrogate pair, is kept as text.
    let answer =
        |line| serde_json::from_slice(line).unwrap_or(String::from_utf8_lossy(line).into());
    let answers: Vec<_> = lines.map(answer).collect();
    assert_eq!(answers.len(), questions.len());
    answers
}
