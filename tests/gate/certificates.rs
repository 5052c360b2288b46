//! RFC 8705, from the handshake and from `x-forwarded-client-cert`.

use serde_json::json;
use toolgate::base::crypto::{Digest, hex};
use toolgate::call::PeerCertificate;
use toolgate::gate::Outcome;

use crate::support::{Draft, Gateway, World};

fn bound() -> Draft {
    Draft::agent()
        .dpop(false)
        .claims(json!({"cnf": {"x5t#S256": Digest::of(b"client").to_string()}}))
}

fn forwarded(certificates: &[&str]) -> Draft {
    let element = |name: &&str| {
        format!(r#"By=spiffe://x;Hash={};Subject="CN={name}""#, hex(Digest::of(name.as_bytes()).0))
    };
    bound().header(
        "x-forwarded-client-cert",
        certificates.iter().map(element).collect::<Vec<_>>().join(","),
    )
}

#[tokio::test]
async fn the_handshake_must_show_the_bound_certificate_on_every_call() {
    let mut gateway = Gateway::new(World::new());
    let wire = gateway.sign(bound());
    for (certificate, reason) in [
        (Some("client"), "forwarded"),
        (Some("other"), "certificate_mismatch"),
        (None, "certificate_missing"),
    ] {
        gateway.certificate = certificate.map(Vec::from);
        assert_eq!(gateway.send_wire(&wire).await.reason(), reason);
    }
}

#[tokio::test]
async fn a_certificate_that_envoy_passed_once_does_not_stand_for_the_next() {
    let gateway = Gateway::new(World::new());
    let wire = gateway.sign(bound());
    // `client` and `other` in base64.
    for (text, refusal) in
        [("Y2xpZW50", None), ("b3RoZXI=", Some("certificate_mismatch")), ("Y2xpZW50", None)]
    {
        let pem = format!("-----BEGIN%20CERTIFICATE-----%0A{text}%0A-----END%20CERTIFICATE-----");
        let mut request = wire.request();
        request.peer.certificate = Some(PeerCertificate::PercentEncodedPem(&pem));
        match gateway.gate.check(&request).await.outcome {
            Outcome::Denial(denial) => assert_eq!(Some(denial.reason.code()), refusal),
            outcome => assert!(matches!(outcome, Outcome::Permit(_)) && refusal.is_none()),
        }
    }
}

#[tokio::test]
async fn a_binding_that_cannot_be_checked_is_not_covered_by_one_that_can() {
    let mut gateway = Gateway::new(World::new());
    gateway.certificate = Some(b"client".into());
    for member in ["jwk", "jwe", "jku", "tbh", "x5t"] {
        let cnf = json!({"x5t#S256": Digest::of(b"client").to_string(), member: "x"});
        assert_eq!(
            gateway.reason(bound().claims(json!({"cnf": cnf}))).await,
            "token_claim_invalid"
        );
    }
}

#[tokio::test]
async fn a_token_with_two_bindings_needs_both() {
    let mut gateway = Gateway::new(World::new());
    let cnf = json!({"x5t#S256": Digest::of(b"client").to_string(), "jkt": gateway.world.client.thumbprint().to_string(), "kc-jkt-type": "DPoP"});
    let both = || Draft::agent().claims(json!({"cnf": cnf}));
    assert_eq!(gateway.reason(both()).await, "certificate_missing");
    gateway.certificate = Some(b"client".into());
    assert_eq!(gateway.reason(both().dpop(false)).await, "token_sent_as_bearer");
    assert_eq!(gateway.reason(both()).await, "forwarded");
}

#[tokio::test]
async fn the_header_counts_for_nothing_by_default() {
    let seen = Gateway::new(World::new()).send(forwarded(&["client"])).await;
    assert_eq!((seen.status, seen.reason()), (401, "certificate_missing"));
    assert!(seen.message().contains("trust_xfcc"));
}

#[tokio::test]
async fn a_trusted_envoy_writes_exactly_one_element() {
    let mut gateway = Gateway::new(World::with("trust_xfcc: [envoy]"));
    assert_eq!(gateway.reason(forwarded(&["client"])).await, "forwarded");
    assert_eq!(gateway.reason(forwarded(&["other"])).await, "certificate_mismatch");
    assert_eq!(gateway.reason(forwarded(&["client", "other"])).await, "certificate_missing");
    assert_eq!(
        gateway.reason(forwarded(&["client"]).twice("x-forwarded-client-cert")).await,
        "certificate_unreadable"
    );
    assert_eq!(
        gateway.reason(bound().header("x-forwarded-client-cert", r#"Subject="open"#)).await,
        "certificate_unreadable"
    );
    gateway.certificate = Some(b"other".into());
    assert_eq!(
        gateway.reason(forwarded(&["client"])).await,
        "certificate_mismatch",
        "the handshake comes first"
    );
}

#[tokio::test]
async fn only_a_named_gateway_may_speak_of_its_client() {
    let mut gateway = Gateway::new(World::with("trust_xfcc: ['spiffe://mesh/gateway']"));
    gateway.principal = "spiffe://mesh/gateway";
    gateway.certificate = Some(b"gateway".into());
    assert_eq!(gateway.reason(forwarded(&["client", "gateway"])).await, "forwarded");
    assert_eq!(gateway.reason(forwarded(&["other", "client"])).await, "certificate_mismatch");
    assert_eq!(gateway.reason(forwarded(&["client"])).await, "certificate_missing");
    assert_eq!(
        gateway.reason(forwarded(&["client", "other", "gateway"])).await,
        "certificate_missing"
    );
    (gateway.principal, gateway.certificate) = ("spiffe://mesh/workload", None);
    assert_eq!(gateway.reason(forwarded(&["client", "workload"])).await, "certificate_missing");
}
