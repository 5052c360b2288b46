use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use toolgate::base::crypto::{Digest, base64url, random};
use toolgate::dev::signer::{Signer, merged};
use toolgate::identity::jws::Algorithm;

use crate::support::servers::Recorder;
use crate::support::verdicts::{FORWARDED, expect};
use crate::support::{Draft, Gateway, ISSUER, URL, World, eventually};
use crate::{ASKED, delete, race, world};

pub const ATTESTER: &str = "https://change.test";
const HEADER: &str = "toolgate-attestation";

pub fn trusting(mut world: World, tools: &[&str]) -> (World, Signer) {
    let signer = Signer::generate(Algorithm::Es256).unwrap();
    world.write("change.json", json!({"keys": [signer.published()]}).to_string());
    let attester = json!({"issuer": ATTESTER, "jwks_file": "change.json", "tools": tools});
    world.set("", json!({"attesters": [attester]}));
    (world, signer)
}

fn setup() -> (Gateway, Signer) {
    let (world, signer) = trusting(world(), &["acme:*:*", "stoa_*"]);
    (Gateway::new(world), signer)
}

/// For the agent's `delete` of the id 7, with changes to the claims and the header.
fn attestation(gateway: &Gateway, signer: &Signer, claims: Value, header: Value) -> String {
    let now = gateway.clock.now().unix();
    let valid = json!({
        "iss": ATTESTER, "aud": URL, "sub": "svc", "client_id": "bot", "tenant": "acme",
        "tool": "acme:crm:delete", "arguments_sha256": Digest::of(br#"{"id":7}"#).to_string(),
        "jti": base64url(random::<12>()), "iat": now, "exp": now + 300,
    });
    let typed = merged(signer.token_header(), json!({"typ": "attestation+jwt"}));
    signer.sign(&merged(typed, header), &merged(valid, claims)).unwrap()
}

fn attested(text: &str) -> Draft {
    delete(json!({"id": 7})).header(HEADER, text)
}

#[tokio::test]
#[rustfmt::skip]
async fn each_change_to_a_valid_attestation_gets_its_own_refusal_and_nobody_is_asked() {
    let (gateway, signer) = setup();
    let now = gateway.clock.now().unix();
    let with = |claims| attested(&attestation(&gateway, &signer, claims, json!({})));
    let headed = |header| attested(&attestation(&gateway, &signer, json!({}), header));
    let by = |signer| attested(&attestation(&gateway, signer, json!({}), json!({"kid": null})));
    let (invalid, mismatch) = ("attestation_invalid", "attestation_mismatch");
    expect(&gateway, [
        (with(json!({})), FORWARDED),
        (with(json!({"aud": ["x", URL], "sub_iss": ISSUER, "approver": "carol"})), FORWARDED),
        (with(json!({"iat": now + 5})), FORWARDED),
        (by(&signer), FORWARDED),
        (by(&gateway.world.issuer), invalid),
        (attested("not.a.jwt"), invalid),
        (attested(""), invalid),
        (headed(json!({"typ": "at+jwt"})), invalid),
        (headed(json!({"typ": null})), invalid),
        (headed(json!({"alg": "none"})), invalid),
        (headed(json!({"crit": ["x"]})), invalid),
        (with(json!({"iat": now + 6})), invalid),
        (with(json!({"nbf": now + 6})), invalid),
        (with(json!({"iat": null})), invalid),
        (with(json!({"exp": null})), invalid),
        (with(json!({"exp": now + 301})), invalid),
        (with(json!({"jti": null})), invalid),
        (with(json!({"jti": ""})), invalid),
        (with(json!({"iat": now - 10, "exp": now})), "attestation_expired"),
        (with(json!({"iss": ISSUER})), "attester_untrusted"),
        (with(json!({"aud": "https://mcp.test/other"})), mismatch),
        (with(json!({"aud": null})), mismatch),
        (with(json!({"sub": "other"})), mismatch),
        (with(json!({"sub": null})), mismatch),
        (with(json!({"sub_iss": "https://other.test"})), mismatch),
        (with(json!({"client_id": "other"})), mismatch),
        (with(json!({"client_id": null})), mismatch),
        (with(json!({"tenant": "beta"})), mismatch),
        (with(json!({"tenant": ["acme"]})), mismatch),
        (with(json!({"tool": "acme:crm:*"})), mismatch),
        (with(json!({"arguments_sha256": null})), mismatch),
        (with(json!({})).tool("acme:crm:delete", json!({"id": 8})), mismatch),
        (with(json!({})).rpc("tools/call", json!({"name": "acme:crm:delete", "arguments": {"id": 7}, "inputResponses": {"all": true}})), mismatch),
        (with(json!({})).twice(HEADER), "header_repeated"),
        (with(json!({})).claims(json!({"client_id": "other"})), "agent_unregistered"),
    ]).await;
    assert_eq!(crate::desk::changes(&gateway, "approval"), [] as [Value; 0]);
}

#[tokio::test]
async fn it_is_spent_only_by_the_call_that_it_allows_and_stays_spent() {
    let (gateway, signer) = setup();
    let text = attestation(&gateway, &signer, json!({"jti": "1", "approver": "carol"}), json!({}));
    let other_call = attested(&text).tool("acme:crm:delete", json!({"id": 8}));
    let needs_none = attested(&text).tool("acme:crm:search", json!({}));
    let refused_earlier = attested(&text).tool("acme:crm:delete", json!({"id": 7, "amount": 101}));
    let rows = [
        (other_call, "attestation_mismatch"),
        (needs_none, FORWARDED),
        (refused_earlier, "policy_denied"),
    ];
    expect(&gateway, rows).await;

    let seen = gateway.send(attested(&text)).await;
    assert_eq!(seen.told(HEADER), None);
    let line = gateway.world.audit().pop().unwrap();
    assert_eq!(
        [&line["approval"], &line["approval_id"], &line["approver"]],
        [&json!("attestation"), &json!("https://change.test 1"), &json!("carol")]
    );
    assert_eq!(gateway.reason(attested(&text)).await, "attestation_spent");
    let gateway = gateway.restart().await;
    assert_eq!(gateway.reason(attested(&text)).await, "attestation_spent");

    // Once it has been forgotten, the clock goes back to a time at which it would hold.
    gateway.clock.step(1000);
    let gateway = gateway.restart().await;
    let later = attestation(&gateway, &signer, json!({}), json!({}));
    assert_eq!(gateway.reason(attested(&later)).await, FORWARDED);
    gateway.clock.step(-1000);
    let gateway = gateway.restart().await;
    assert_eq!(gateway.reason(attested(&text)).await, "attestation_spent");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn of_100_racing_calls_on_one_attestation_one_passes() {
    let (gateway, signer) = setup();
    let text = attestation(&gateway, &signer, json!({}), json!({}));
    let wires = (0..100).map(|_| gateway.sign(attested(&text))).collect();
    let reasons = race(&Arc::new(gateway), wires).await;
    assert_eq!(reasons.iter().filter(|reason| *reason == "attestation_spent").count(), 99);
}

#[tokio::test]
async fn a_tool_takes_only_the_kind_of_approval_that_it_names() {
    let mut world = world();
    let tools =
        ["consent", "attestation", "any", "human"].map(|kind| (kind, json!({"approval": kind})));
    world.set("/catalog/apis/0/tools", Value::from_iter(tools));
    let (world, signer) = trusting(world, &["acme:crm:*", "stoa_*"]);
    let gateway = Gateway::new(world);
    let bob = |tool: &str| {
        match tool.starts_with("stoa_") {
            true => Draft::person("stoa.security").claims(json!({"scope": "stoa:security:write"})),
            false => Draft::person("stoa.consumer"),
        }
        .tool(tool, json!({"id": 7}))
    };
    let with = |tool: &str, approver: Option<&str>| {
        let claims = json!({"sub": "bob", "client_id": "web", "tool": tool, "approver": approver});
        bob(tool).header(HEADER, attestation(&gateway, &signer, claims, json!({})))
    };
    let (scan, unapproved) = ("stoa_scan_vulnerabilities", "attestation_unapproved");
    let rows = [
        (bob("acme:crm:consent"), ASKED),
        (with("acme:crm:consent", Some("carol")), "attester_untrusted"),
        (bob("acme:crm:attestation"), "attestation_required"),
        (with("acme:crm:attestation", None), FORWARDED),
        (bob("acme:crm:any"), ASKED),
        (with("acme:crm:any", None), FORWARDED),
        (with("acme:crm:human", None), unapproved),
        (with("acme:crm:human", Some(" ")), unapproved),
        (with("acme:crm:human", Some("bob")), unapproved),
        (with("acme:crm:human", Some("web")), unapproved),
        (with("acme:crm:human", Some("carol")), FORWARDED),
        (with(scan, Some("bob")), unapproved),
        (with(scan, Some("carol")), FORWARDED),
    ];
    expect(&gateway, rows).await;
    let told = gateway.send(bob("acme:crm:attestation")).await.message();
    assert!(told.contains(&Digest::of(br#"{"id":7}"#).to_string()), "{told}");
}

#[tokio::test]
async fn an_attester_speaks_only_for_its_tools_and_names_the_issuer_where_there_are_several() {
    let (world, signer) = trusting(World::new(), &["acme:crm:refund"]);
    let mut gateway = Gateway::new(world);
    let with =
        |gateway: &Gateway, claims| attested(&attestation(gateway, &signer, claims, json!({})));
    assert_eq!(gateway.reason(with(&gateway, json!({}))).await, "attester_untrusted");
    let seen = gateway.send(delete(json!({}))).await;
    assert_eq!((seen.status, seen.reason()), (403, "approval_unavailable"));
    assert!(seen.message().contains("no `portal` is configured"));

    let issuer = |name| json!({"issuer": name, "jwks_file": "jwks.json", "tenants": ["acme"]});
    gateway.world.set("/attesters/0", json!({"tools": ["*:*:*"]}));
    gateway.world.set("/agents/0", json!({"issuer": ISSUER}));
    gateway.world.set("", json!({"issuers": [issuer(ISSUER), issuer("b")], "subscriptions": []}));
    gateway.reload();
    assert_eq!(gateway.reason(with(&gateway, json!({}))).await, "attestation_mismatch");
    assert_eq!(gateway.reason(with(&gateway, json!({"sub_iss": ISSUER}))).await, FORWARDED);
}

#[tokio::test]
async fn one_that_cannot_be_written_down_does_not_pass() {
    let (gateway, signer) = setup();
    std::fs::create_dir_all(gateway.world.path("state/attestations.jsonl")).unwrap();
    let text = attestation(&gateway, &signer, json!({}), json!({}));
    assert_eq!(gateway.reason(attested(&text)).await, "store_unavailable");
    std::fs::remove_dir(gateway.world.path("state/attestations.jsonl")).unwrap();
    assert_eq!(gateway.reason(attested(&text)).await, FORWARDED);
}

#[tokio::test]
async fn a_key_that_its_attester_has_removed_stops_working() {
    let (mut world, old) = trusting(world(), &["acme:*:*"]);
    let published = Arc::new(Mutex::new(old.published()));
    let served = Arc::clone(&published);
    let server =
        Recorder::start(move |_| (200, json!({"keys": [*served.lock().unwrap()]}).to_string()))
            .await;
    let address = format!("http://{}/keys", server.address);
    world.set("/attesters/0", json!({"jwks_file": null, "jwks_uri": address}));
    let gateway = Gateway::new(world);
    let by_old =
        async || gateway.reason(attested(&attestation(&gateway, &old, json!({}), json!({})))).await;
    assert_eq!(by_old().await, FORWARDED);
    *published.lock().unwrap() = Signer::generate(Algorithm::Es256).unwrap().published();
    gateway.clock.step(300);
    gateway.gate.maintain();
    eventually("the key is refused", async || by_old().await == "attestation_invalid").await;
}
