//! The method, path, headers, peer, actor and responses in the default input.

use rcgen::{CertificateParams, KeyPair, SanType};
use serde_json::{Value, json};

use crate::support::process::toolgate;
use crate::support::{Draft, Gateway};
use crate::{build_refund_call, create_world};

const DENY_US: &str = r#"deny contains "region" if input.request.headers["x-region"] == "us""#;

fn count_cached_decisions(gateway: &Gateway) -> u64 {
    gateway.gate.snapshot().policy.as_ref().unwrap().cached_decisions()
}

#[tokio::test]
async fn cache_key_has_only_the_headers_that_the_policy_reads() {
    let gateway = Gateway::new(create_world(DENY_US));
    for (index, (region, expected)) in
        [("eu", "forwarded"), ("us", "policy_denied")].repeat(3).into_iter().enumerate()
    {
        let call = build_refund_call()
            .header("x-region", region)
            .header("x-request-id", index.to_string());
        assert_eq!(gateway.reason(call).await, expected);
    }
    assert_eq!(count_cached_decisions(&gateway), 2);
}

#[tokio::test]
async fn ambiguous_header_is_denied_only_if_the_policy_names_it() {
    let whole = r#"deny contains "region" if { some name, value in input.request.headers; name == "x-region"; value == "us" }
deny contains "region" if { headers := input.request.headers; headers["x-region"] == "us" }"#;
    for rules in [DENY_US, whole] {
        let rules =
            format!("{rules}\ndeny contains \"x\" if input.request.headers.accept == \"x\"");
        let gateway = Gateway::new(create_world(&rules));
        for (call, expected) in [
            (build_refund_call().header("x-region", "us").twice("x-region"), "header_repeated"),
            (build_refund_call().header("x_region", "us"), "header_invalid"),
            (build_refund_call().header("x-other", "a").twice("x-other"), "forwarded"),
            (build_refund_call().header("x_other", "a"), "forwarded"),
            (build_refund_call().header("accept", "*/*").twice("accept"), "forwarded"),
        ] {
            assert_eq!(gateway.reason(call).await, expected, "{rules}");
        }
    }
}

#[tokio::test]
async fn headers_exclude_credentials_and_forgeable_identity() {
    let gateway = Gateway::new(create_world(
        "deny contains name if { some name, _ in input.request.headers }",
    ));
    let names = ["cookie", "x-api-key", "x_api_key", "x-toolgate-subject", "x-region"];
    let call = names.into_iter().fold(build_refund_call(), |call, name| call.header(name, "a"));
    let message = gateway.send(call).await.message();
    assert!(message.ends_with("(content-length; content-type; host; x-region)"), "{message}");
}

#[test]
fn header_that_is_never_set_is_a_load_error() {
    for (reference, expected) in [
        (r#"["X-Region"]"#, "lower case: `x-region`"),
        (".authorization", "`policy.input: envoy`"),
        (r#"["x-toolgate-tenant"]"#, "use `input.caller`"),
        (".origin.host", "a header is a string"),
    ] {
        let rule = format!("deny contains \"no\" if input.request.headers{reference} == \"a\"");
        let problems = create_world(&rule).problems();
        assert!(
            problems.starts_with("policy.rego:3: error") && problems.contains(expected),
            "{problems}"
        );
    }
}

#[tokio::test]
async fn path_is_public_and_decoded() {
    let mut world =
        create_world(r#"deny contains concat(" ", [input.request.method, input.request.path])"#);
    let server = json!({"url": "https://api.test/v1", "protocol": "rest", "api": "acme:crm"});
    world.set("", json!({"servers": [server]}));
    world.set("/catalog/apis/0/tools/refund", json!({"route": "GET /users/{id}"}));
    let call = Draft::person("stoa.consumer")
        .to("https://api.test/v1")
        .request("GET", "https://api.test/v1/users/a%40b?x=1")
        .body("");
    let response = Gateway::new(world).send(call).await;
    assert!(response.body.contains("(GET /v1/users/a@b)"), "{}", response.body);
}

#[tokio::test]
async fn peer_is_the_principal_or_the_name_in_the_verified_certificate() {
    let issue_certificate = |names: Vec<SanType>| {
        let mut parameters = CertificateParams::default();
        parameters.subject_alt_names = names;
        Some(parameters.self_signed(&KeyPair::generate().unwrap()).unwrap().der().to_vec())
    };
    let dns = SanType::DnsName("cart.test".try_into().unwrap());
    let uri = SanType::URI("spiffe://test/cart".try_into().unwrap());
    let mut gateway = Gateway::new(create_world("deny contains input.request.peer"));
    for (principal, certificate, expected) in [
        ("", None, "(null)"),
        ("spiffe://test/shop", None, "(spiffe://test/shop)"),
        ("", issue_certificate(vec![dns.clone(), uri]), "(spiffe://test/cart)"),
        ("", issue_certificate(vec![dns]), "(cart.test)"),
    ] {
        (gateway.principal, gateway.certificate) = (principal, certificate);
        let message = gateway.send(build_refund_call()).await.message();
        assert!(message.ends_with(expected), "{message}");
    }
}

#[tokio::test]
async fn responses_are_evaluated_and_checked_for_case_variants() {
    let rule = r#"deny contains "no" if input.responses.confirm.content.wipe == true"#;
    let gateway = Gateway::new(create_world(rule));
    let build_call = |content: Value| {
        let responses = json!({"confirm": {"action": "accept", "content": content}});
        let params = json!({"name": "acme:crm:refund", "inputResponses": responses});
        Draft::person("stoa.consumer").rpc("tools/call", params)
    };
    for (call, expected) in [
        (build_refund_call(), "forwarded"),
        (build_call(json!({"wipe": false})), "forwarded"),
        (build_call(json!({"wipe": true})), "policy_denied"),
        (build_call(json!({"Wipe": true})), "argument_ambiguous"),
    ] {
        assert_eq!(gateway.reason(call).await, expected);
    }
}

#[test]
fn explain_and_test_supply_headers_peer_actor_and_responses() {
    let world = create_world(
        r#"deny contains "all four" if {
            input.request.headers["x-region"] == "us"
            input.request.peer == "spiffe://test/cart"
            input.caller.actor.sub == "helpdesk"
            input.responses.confirm.action == "accept"
        }"#,
    );
    let command = "explain --tool acme:crm:refund --subject bob --client web --tenant acme --role stoa.consumer \
                   --actor helpdesk --peer spiffe://test/cart --json";
    let flags = ["--header", "X-Region: us", "--responses", r#"{"confirm": {"action": "accept"}}"#];
    assert_eq!(toolgate(world.dir.path(), command, &flags).json()["reason"], "policy_denied");

    world.write(
        "tests/table.yaml",
        "caller: {subject: bob, client: web, tenant: acme, roles: [stoa.consumer], actor: helpdesk}
tests:
  - {tool: 'acme:crm:refund', peer: 'spiffe://test/cart', responses: {confirm: {action: accept}}, headers: {x-region: us}, expect: policy_denied}
  - {tool: 'acme:crm:refund', peer: 'spiffe://test/cart', responses: {confirm: {action: accept}}, headers: {x-region: eu}, expect: allow}
",
    );
    assert_eq!(toolgate(world.dir.path(), "test", &[]).succeeded().trim(), "2 passed, 0 failed");
}
