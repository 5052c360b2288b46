//! TLS on both sides.

use serde_json::json;

use crate::rig::{Rig, bob};
use crate::support::servers::{Authority, Certificate, exchange};
use crate::support::{Draft, World, eventually};

/// It takes TLS, and asks for a certificate.
fn secured(authority: &Authority) -> World {
    let world =
        World::with("tls: {cert: own.pem, key: own.key, client_ca: ca.pem}\ntrust_xfcc: [envoy]");
    keep(&world, authority, &authority.issue("server"));
    world
}

fn keep(world: &World, authority: &Authority, own: &Certificate) {
    world.write("own.pem", &own.pem);
    world.write("own.key", &own.key_pem);
    world.write("ca.pem", authority.pem());
}

fn bound_to(certificate: &Certificate) -> Draft {
    bob().claims(json!({"cnf": {"x5t#S256": certificate.thumbprint.to_string()}}))
}

#[tokio::test]
async fn a_bound_token_needs_its_certificate_in_the_handshake() {
    let authority = Authority::new();
    let (rig, upstream) = Rig::recorded(secured(&authority)).await;
    let (own, other) = (authority.issue("own"), authority.issue("other"));
    let foreign = Authority::new().issue("own");
    let hash: String = own.thumbprint.0.iter().map(|byte| format!("{byte:02x}")).collect();
    let claimed = bound_to(&own).header("x-forwarded-client-cert", format!("Hash={hash}"));
    for protocol in ["http/1.1", "h2"] {
        let send = async |draft: Draft, client| {
            let connection = authority.connect(rig.address, client, protocol).await?;
            exchange(connection, &rig.sign(draft), protocol == "h2").await
        };
        for (draft, client, refusal) in [
            (bob(), None, None),
            (bound_to(&own), Some(&own), None),
            (bound_to(&own), Some(&other), Some("certificate_mismatch")),
            (bound_to(&own), None, Some("certificate_missing")),
            (claimed.clone(), None, Some("certificate_missing")),
        ] {
            assert_eq!(send(draft, client).await.unwrap().header("x-toolgate-reason"), refusal);
        }
        assert!(send(bound_to(&foreign), Some(&foreign)).await.is_err());
    }
    assert_eq!(upstream.count(), 4);
}

#[tokio::test]
async fn a_new_certificate_is_served_after_a_reload() {
    let (rig, _upstream) = Rig::recorded(secured(&Authority::new())).await;
    let next = Authority::new();
    let connects = async || next.connect(rig.address, None, "h2").await.is_ok();
    assert!(!connects().await);
    keep(&rig.world, &next, &next.issue("server"));
    eventually("the new certificate is served", connects).await;
}

/// The upstream is a second proxy, which takes the token only with the first one's certificate.
#[tokio::test]
async fn an_upstream_is_verified_and_shown_the_proxys_certificate() {
    let authority = Authority::new();
    let inner = secured(&authority);
    let own = authority.issue("proxy");
    let (inner, upstream) = Rig::recorded(inner).await;
    let mutual = json!({"ca_file": "ca.pem", "cert": "own.pem", "key": "own.key"});
    for (tls, refusal) in [
        (mutual, None),
        (json!({"ca_file": "ca.pem"}), Some("certificate_missing")),
        (json!({"ca_file": "ca.pem", "server_name": "other.test"}), Some("upstream_unavailable")),
        (json!({"ca_file": "foreign.pem"}), Some("upstream_unavailable")),
    ] {
        let mut outer = World::new();
        keep(&outer, &authority, &own);
        outer.write("foreign.pem", Authority::new().pem());
        let address = format!("https://{}", inner.address);
        outer.set("/servers/0", json!({"upstream": address, "upstream_host": "mcp.test", "upstream_tls": tls, "mode": "observe"}));
        let seen = Rig::start(outer).await.exchange(&inner.sign(bound_to(&own)), false).await;
        assert_eq!(seen.header("x-toolgate-reason"), refusal, "{tls}");
    }
    assert_eq!(upstream.count(), 1);
}
