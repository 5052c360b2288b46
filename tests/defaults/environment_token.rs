//! `TOOLGATE_TOKEN` goes only to its audience, in every command.

use std::process::Command;

use serde_json::{Value, json};
use toolgate::base::clock::Clock;

use crate::support::process::{BINARY, Output, run};
use crate::support::servers::Recorder;
use crate::support::{Draft, World};

fn mint_token(world: &World, audience: Value) -> String {
    Draft::person("stoa.admin").claims(json!({"aud": audience})).token(world, Clock::system().now())
}

fn run_with_environment(world: &World, words: &str, variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new(BINARY);
    command.args(words.split_whitespace()).envs(variables.iter().copied());
    tokio::task::block_in_place(|| run(command.current_dir(world.dir.path())))
}

/// Whether a request since the last call had a token.
fn take_has_token(server: &Recorder) -> bool {
    let requests = std::mem::take(&mut *server.requests.lock().unwrap());
    requests.iter().flat_map(|request| &request.headers).any(|(name, _)| name == "authorization")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_from_the_environment_goes_only_to_its_audience() {
    let (world, server) = (World::new(), Recorder::start(|_| (200, "{}".into())).await);
    let origin = format!("http://{}", server.address);
    let url = format!("{origin}/a");
    for words in [
        format!("import {url} --api acme:files"),
        format!("call {url}"),
        format!("call {url}/orders?x=1 -X GET"),
        format!("approvals list --portal {url}"),
        format!("agents list --portal {url}"),
        format!("revoke --subject ada --portal {url}"),
    ] {
        let is_rest = words.contains("-X");
        for (token, stated_audience, is_expected) in [
            (mint_token(&world, json!(url)), "", true),
            (mint_token(&world, json!(["account", format!("{url}/")])), "", true),
            (mint_token(&world, json!("https://gate.test")), "", false),
            (mint_token(&world, json!(format!("{url}b"))), "", false),
            (mint_token(&world, json!(format!("{url}/ord"))), "", false),
            (mint_token(&world, json!(origin)), "", is_rest),
            (mint_token(&world, json!("api://files")), "", false),
            (mint_token(&world, json!("api://files")), &url, true),
            ("opaque".into(), "https://gate.test", false),
            ("opaque".into(), &url, true),
        ] {
            let variables =
                [("TOOLGATE_TOKEN", &*token), ("TOOLGATE_TOKEN_AUDIENCE", stated_audience)];
            let output = run_with_environment(&world, &words, &variables);
            assert_eq!(take_has_token(&server), is_expected, "{words}: {}", output.err);
            assert_eq!(output.err.contains("TOOLGATE_TOKEN is not sent"), !is_expected, "{words}");
        }
        run_with_environment(&world, &format!("{words} --token opaque"), &[]);
        assert!(take_has_token(&server), "{words}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn via_on_loopback_gets_the_token_and_bench_withholds_another_audiences() {
    let (world, server) = (World::new(), Recorder::start(|_| (200, "{}".into())).await);
    let token = mint_token(&world, json!("https://gate.test"));
    let variables = [("TOOLGATE_TOKEN", &*token)];
    let words = format!("call https://gate.test --via http://{}", server.address);
    run_with_environment(&world, &words, &variables);
    assert!(take_has_token(&server));

    let words = format!("bench --target {} --tool acme:crm:search", server.address);
    let output = run_with_environment(&world, &words, &variables);
    assert!(output.err.contains("TOOLGATE_TOKEN is not sent"), "{}", output.err);
}
