//! What a remote OPA's policy reads of the input.

use serde_json::json;

use crate::envoy_input::switch_to_opa;
use crate::support::Gateway;
use crate::support::peers::{self, Opa};
use crate::support::process::toolgate;
use crate::{build_refund_call, create_world};

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn field_that_is_never_set_denies_with_the_cause() {
    let hint = "set `policy.input: envoy`";
    for (rules, declared_keys, expected) in [
        (r#"blocked if input.attributes.request.http.method == "POST""#, json!(null), hint),
        (r#"blocked if input.attributes.request.http.method == "POST""#, json!(["amount"]), hint),
        ("import input.parsed_body as body\nblocked if body.wipe", json!(null), hint),
        (r#"blocked if object.get(input, ["attributes", "request"], false)"#, json!(null), hint),
        ("blocked if is_bad(input)\nis_bad(document) if document.parsed_path", json!(null), hint),
        ("blocked if input.user.banned", json!(null), "never sets `input.user.banned`"),
    ] {
        let mut world = create_world("");
        world.write("policy.rego", format!("package toolgate\n{rules}\nallow if not blocked\n"));
        let _opa = switch_to_opa(&mut world).await;
        world.set("/policy", json!({"opa_reads": declared_keys}));
        let command = "explain --tool acme:crm:refund --subject bob --client web --tenant acme --role stoa.consumer";
        let output = toolgate(world.dir.path(), command, &[]).out;
        assert!(output.contains("policy_failed") && output.contains(expected), "{rules}: {output}");
    }
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn rules_that_no_decision_reaches_may_read_any_field() {
    let mut world = create_world(
        r#"deny contains "no" if data.library.is_large
deny contains "no" if data.library.is_banned with input as {"user": {"banned": false}}
test_banned if data.library.is_banned with input.user.banned as true"#,
    );
    world.write(
        "library.rego",
        "package library\nis_large if input.arguments.amount > 9\nis_banned if input.user.banned",
    );
    world.write("other.rego", "package envoy.authz\nallow if input.attributes.request");
    let opa =
        Opa::start(peers::opa(), world.dir.path(), &["policy.rego", "library.rego", "other.rego"])
            .await;
    world.set("/policy", json!({"rego": null, "opa": format!("http://{}", opa.address)}));
    assert_eq!(Gateway::new(world).reason(build_refund_call()).await, "forwarded");
}

#[tokio::test]
#[ignore = "needs OPA: run tests/run"]
async fn cache_key_has_only_the_headers_that_the_policy_reads() {
    for (rules, expected_count) in [
        (r#"deny contains "no" if input.request.headers["x-region"] == "us""#, 2),
        (r#"deny contains "no" if input.request.headers[_] == "us""#, 4),
    ] {
        let mut world = create_world(rules);
        let _opa = switch_to_opa(&mut world).await;
        let gateway = Gateway::new(world);
        for (index, (region, expected)) in
            [("eu", "forwarded"), ("us", "policy_denied")].repeat(2).into_iter().enumerate()
        {
            let call = build_refund_call()
                .header("x-region", region)
                .header("x-request-id", index.to_string());
            assert_eq!(gateway.reason(call).await, expected);
        }
        assert_eq!(
            gateway.gate.snapshot().policy.as_ref().unwrap().cached_decisions(),
            expected_count
        );
    }
}
