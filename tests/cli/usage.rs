//! What all commands share: exit codes, streams and completions.

use crate::starter::{Starter, assert_has};
use crate::support::process::toolgate;

#[test]
fn a_wrong_command_line_exits_2() {
    let starter = Starter::new();
    for words in [
        "",
        "vaildate",
        "explain --binding tls",
        "init . --template x",
        "call nowhere",
        "token --ttl 5",
        "explain --token a --client b",
    ] {
        let output = starter.run(words);
        assert_eq!((output.code, &*output.out), (2, ""), "{words}");
    }
}

#[test]
fn a_bad_config_exits_1_with_its_errors_on_standard_error() {
    let starter = Starter::edited("agents:", "agnets:");
    for words in ["serve", "explain --json --tool x", "test --json", "tools --json", "token --json"]
    {
        let output = starter.run(words);
        assert_eq!((output.code, &*output.out), (1, ""), "{words}");
        assert_has(&output.err, &format!("toolgate.yaml:{}: error: ", starter.line_of("agnets")));
    }
    assert_has(&starter.run("validate -c gone.yaml").out, "cannot read `gone.yaml`");
}

#[test]
fn paths_are_relative_to_the_config() {
    let starter = Starter::new();
    for command in ["validate", "test", "token"] {
        let output = toolgate(
            &starter.path().join("policy"),
            command,
            &["-c", "../toolgate.yaml", "--json"],
        );
        assert_eq!(output.code, 0, "{}", output.err);
        assert!(output.json().is_object());
    }
}

#[test]
fn completions_know_the_commands_and_flags() {
    let starter = Starter::new();
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        let script = starter.run(&format!("completions {shell}")).succeeded();
        ["explain", "dpop-key"].iter().for_each(|word| assert_has(&script, word));
    }
}
