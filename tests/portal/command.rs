use serde_json::json;
use toolgate::base::clock::Clock;

use crate::assert_has;
use crate::site::{Site, alice, delete, listener, world};
use crate::support::Gateway;
use crate::support::process::toolgate;

#[tokio::test(flavor = "multi_thread")]
async fn a_person_answers_from_a_terminal_with_a_bound_token() {
    let site = Site::on(Gateway::starting(world(), Clock::system()), listener());
    let world = &site.gateway.world;
    world.write("alice.key", world.client.pem());
    let token = alice().dpop(true).token(world, Clock::system().now());
    let flags = format!("--via http://{} --dpop-key alice.key --token {token}", site.address);
    let run = |words: &str| toolgate(world.dir.path(), &format!("approvals {words} {flags}"), &[]);
    assert_eq!(run("list").succeeded(), "Nothing to list.\n");

    let call = delete(json!({"name": "Ada\u{1b}[2J\u{9b}\u{200b}"}));
    let (id, other) = (site.ask(call.clone()).await, site.ask(delete(json!({}))).await);
    for printed in [run("list").succeeded(), run(&format!("show {id}")).succeeded()] {
        assert_has(&printed, r#"{"name":"Ada\u001b[2J\u009b\u200b"}"#);
        assert_has(&printed, "destructive");
    }
    let cut = run("list --limit 1 --json");
    assert_eq!(cut.json()["approvals"][0]["id"], other);
    assert_has(&cut.err, "There are more");
    assert_has(&run(&format!("deny {other}")).succeeded(), "Denied");
    let repeated = run(&format!("grant {other}"));
    assert_eq!(repeated.code, 1);
    assert_has(&repeated.err, "409 approval_settled");

    // The link's host is never asked.
    let granted =
        run(&format!("grant https://elsewhere.invalid/approvals/{id} --scope session --json"))
            .json();
    assert_eq!(site.gateway.reason(call.clone()).await, "forwarded");
    assert_has(&run(&format!("revoke {id}")).succeeded(), "Revoked");
    let id = site.ask(call.clone()).await;
    assert_has(&run(&format!("grant {id}")).succeeded(), "Approved once");
    let ended = run(&format!("end-session {}", granted["session"]["id"].as_str().unwrap()));
    assert_has(&ended.succeeded(), &format!("{id}  revoked"));
    assert_eq!(run("list --all --json").json()["approvals"].as_array().unwrap().len(), 3);
    assert_eq!(site.gateway.reason(call).await, "approval_required");
}

#[test]
fn what_is_missing_is_named() {
    let world = world();
    for (words, cause) in [
        ("list", "token for the audience `https://gate.test`"),
        ("list --config gone.yaml", "--portal URL"),
        ("list --portal http://gate.invalid --token t", "must be https"),
        ("grant .. --token t", "not a request's id"),
    ] {
        let output = toolgate(world.dir.path(), &format!("approvals {words}"), &[]);
        assert_eq!(output.code, 1);
        assert_has(&output.err, cause);
    }
}
