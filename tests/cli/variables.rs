//! `${VAR}` in the config.

use std::process::Command;

use serde_json::Value;

use crate::starter::{Starter, assert_has};
use crate::support::process::{BINARY, Output, run};

fn with_value(starter: &Starter, value: &str, words: &str) -> Output {
    let mut command = Command::new(BINARY);
    command.current_dir(starter.path()).args(words.split(' '));
    run(command.env("VALUE", value).env_remove("UNSET"))
}

/// The team of an API that is written as `written`, in a block and inside braces.
fn teams(written: &str, value: &str) -> [Value; 2] {
    let starter = Starter::edited("team: sales", &format!("team: {written}"));
    let api = format!("  apis:\n    - {{tenant: t, team: {written}, name: a, tools: {{x: {{}}}}}}");
    starter.edit("  apis:", &api);
    let rows = with_value(&starter, value, "tools --json").json();
    ["acme:crm:send_email", "t:a:x"].map(|name| {
        rows.as_array().unwrap().iter().find(|row| row["name"] == name).unwrap()["team"].clone()
    })
}

#[test]
fn a_value_stays_text_however_it_is_quoted() {
    let values =
        ["sales", "null", "007", "true", "a, b: [c] # d", "x\"'\n  mode: observe", "${UNSET}"];
    for value in values {
        for written in ["${VALUE}", r#""${VALUE}""#, "'${VALUE}'"] {
            assert_eq!(teams(written, value), [value, value], "{written}");
        }
    }
}

#[test]
fn defaults_escapes_and_comments() {
    for (written, value, team) in [
        ("a-${VALUE}-${VALUE}", "b", "a-b-b"),
        ("${UNSET:-other}", "b", "other"),
        ("${VALUE:-other}", "", "other"),
        ("$${UNSET}", "b", "${UNSET}"),
    ] {
        assert_eq!(teams(written, value), [team, team], "{written}");
    }
    let starter = Starter::edited("", "# ${UNSET}\ntrusted_hops: ${VALUE}\n");
    assert_has(&with_value(&starter, "2", "validate").succeeded(), "is valid");
}

#[test]
fn each_unset_or_empty_variable_is_named() {
    let starter = Starter::edited("client_id: support-bot", "client_id: ${VALUE}");
    starter.edit("team: support", "team: ${UNSET}");
    let output = with_value(&starter, "", "validate");
    assert_eq!(output.code, 1);
    for name in ["VALUE", "UNSET"] {
        let line = starter.line_of(name);
        assert_has(&output.out, &format!(":{line}: error: the environment variable `{name}`"));
    }
}

#[test]
fn no_problem_shows_a_value() {
    for (old, new) in [
        ("127.0.0.1:9191", "${VALUE}"),
        ("dev/jwks.json", "keys/${VALUE}.json"),
        ("http://localhost:8080/mcp", "ftp://user:${VALUE}@localhost"),
        ("{effect: destructive}", "{effect: ${VALUE}}"),
        ("{effect: destructive}", "{${VALUE}: read}"),
        ("jwks_file: dev/jwks.json", "jwks_refresh: x${VALUE}"),
        ("acme:billing:refund", "${VALUE}"),
    ] {
        let starter = Starter::edited(old, new);
        for value in ["hunter2hunter2", "hunter2 \"!é"] {
            let output = with_value(&starter, value, "validate --strict");
            assert_eq!(output.code, 1, "{new}");
            assert_has(&output.out, "${VALUE}");
            assert!(!(output.out + &output.err).contains("hunter2"), "{new}");
        }
    }
}
