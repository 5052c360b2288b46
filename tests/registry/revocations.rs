use futures_util::FutureExt;
use serde_json::{Value, json};
use toolgate::base::crypto::{Digest, hex};
use toolgate::denial::Denial;
use toolgate::identity::Revocation;

use crate::desk::{changes, code, desk, try_desk, visitor};
use crate::support::verdicts::{FORWARDED, expect};
use crate::support::{Draft, Gateway, ISSUER};
use crate::{admin, officer, owner, world};
use toolgate::gate::{Exchange, StreamMonitor};

async fn revoke(gateway: &Gateway, by: Draft, what: Value) -> Result<Revocation, Denial> {
    desk(gateway, by).await.revoke(serde_json::from_value(what).unwrap()).await
}

fn bob() -> Draft {
    Draft::person("stoa.consumer")
}

#[tokio::test]
async fn each_kind_stops_a_cached_token_at_once_and_after_a_restart_until_it_is_lifted() {
    let certificate = Digest::of(b"certificate");
    let bound = bob().claims(json!({"cnf": {"x5t#S256": certificate.to_string()}}));
    for kind in 0..5 {
        let mut gateway = Gateway::new(world());
        gateway.certificate = Some(b"certificate".into());
        let key = gateway.world.client.thumbprint().to_string();
        let (what, stopped, spared, reason) = [
            (json!({"agent": "bot"}), Draft::agent(), bob(), "caller_revoked"),
            (
                json!({"subject": "svc"}),
                Draft::agent(),
                Draft::agent().claims(json!({"sub": "x"})),
                "caller_revoked",
            ),
            (
                json!({"token_id": "1"}),
                bob().claims(json!({"jti": "1"})),
                bob().claims(json!({"jti": "2"})),
                "token_revoked",
            ),
            (json!({"thumbprint": key}), bob().dpop(true), bob(), "token_revoked"),
            (json!({"thumbprint": hex(certificate.0)}), bound.clone(), bob(), "token_revoked"),
        ][kind]
            .clone();
        let token = stopped.token(&gateway.world, gateway.clock.now());
        let verdict = async |gateway: &Gateway| {
            let wire = stopped.wire_with(&token, &gateway.world, gateway.clock.now(), None);
            gateway.send_wire(&wire).await.reason().to_owned()
        };
        assert_eq!(verdict(&gateway).await, FORWARDED);
        let id = revoke(&gateway, officer(), what.clone()).await.unwrap().id();
        assert_eq!(verdict(&gateway).await, reason, "{what}");
        assert_eq!(gateway.reason(spared).await, FORWARDED, "{what}");

        let mut gateway = gateway.restart().await;
        gateway.certificate = Some(b"certificate".into());
        gateway.clock.step(10);
        assert_eq!(verdict(&gateway).await, reason, "{what}");
        assert_eq!(code(desk(&gateway, officer()).await.lift(&id).await), "role_forbids");
        let root = desk(&gateway, admin()).await;
        assert_eq!(root.revocations().unwrap().len(), 1);
        root.lift(&id).await.unwrap();
        assert_eq!(verdict(&gateway).await, FORWARDED);
        assert_eq!(
            (root.revocations().unwrap().len(), code(root.lift(&id).await)),
            (0, "entry_unknown")
        );
        let lines = changes(&gateway, "revocation");
        let told = lines.iter().map(|line| json!([line["status"], line["by"]["subject"]]));
        assert_eq!(Value::from_iter(told), json!([["revoked", "carol"], ["lifted", "root"]]));
    }
}

#[tokio::test]
async fn it_holds_within_the_revokers_tenants_and_in_a_shadowed_one() {
    let mut world = world();
    world.set("", json!({"tenants": {"acme": {"mode": "shadow"}}}));
    let gateway = Gateway::new(world);
    let in_beta = || {
        Draft::person("stoa.admin")
            .claims(json!({"tenant": "beta"}))
            .tool("beta:hr:salaries", json!({}))
    };
    for (by, what, expected) in [
        (owner(), json!({"subject": "bob"}), "role_forbids"),
        (officer(), json!({"subject": "bob", "tenant": "beta"}), "role_forbids"),
        (officer().claims(json!({"tenant": null})), json!({"subject": "bob"}), "role_forbids"),
        (officer(), json!({}), "request_invalid"),
        (officer(), json!({"subject": "bob", "agent": "bot"}), "request_invalid"),
        (officer(), json!({"subject": ""}), "request_invalid"),
        (officer(), json!({"thumbprint": "abc"}), "request_invalid"),
        (officer(), json!({"subject": "bob", "issuer": "https://typo.test"}), "request_invalid"),
        (admin(), json!({"subject": "bob", "tenant": "*"}), "request_invalid"),
        (admin(), json!({"agent": "bot", "tenant": "beta"}), "request_invalid"),
        (officer(), json!({"agent": "portal"}), "request_invalid"),
    ] {
        assert_eq!(code(revoke(&gateway, by, what.clone()).await), expected, "{what}");
    }
    assert_eq!(gateway.reason(bob()).await, FORWARDED);

    revoke(&gateway, officer(), json!({"subject": "bob"})).await.unwrap();
    expect(&gateway, [(bob(), "caller_revoked"), (in_beta(), FORWARDED)]).await;
    assert_eq!(code(try_desk(&gateway, visitor("bob", "stoa.security")).await), "caller_revoked");
    let other = desk(&gateway, officer().claims(json!({"tenant": "beta"}))).await;
    assert_eq!(other.revocations().unwrap(), []);
    revoke(&gateway, admin(), json!({"subject": "bob"})).await.unwrap();
    assert_eq!(gateway.reason(in_beta()).await, "caller_revoked");
}

#[tokio::test]
async fn an_admin_of_some_tenants_revokes_in_those_and_a_name_is_its_issuers() {
    let mut world = world();
    let issuer = |name| json!({"issuer": name, "jwks_file": "jwks.json", "tenants": ["acme"]});
    world.set("/agents/0", json!({"issuer": ISSUER}));
    world.set("", json!({"issuers": [issuer(ISSUER), issuer("other")], "subscriptions": []}));
    let gateway = Gateway::new(world);
    let beyond = json!({"subject": "bob", "tenant": "beta"});
    assert_eq!(code(revoke(&gateway, admin(), beyond).await), "role_forbids");
    let foreign = json!({"subject": "bob", "issuer": "other"});
    assert_eq!(code(revoke(&gateway, admin(), foreign).await), "role_forbids");
    let key = gateway.world.client.thumbprint().to_string();
    for what in [json!({"subject": "bob"}), json!({"thumbprint": key})] {
        revoke(&gateway, admin(), what).await.unwrap();
    }
    let as_admin = |claims| Draft::person("stoa.admin").claims(claims).dpop(true);
    let rows = [
        (bob(), "caller_revoked"),
        (as_admin(json!({"tenant": null})), "caller_revoked"),
        (as_admin(json!({"sub": "x"})), "token_revoked"),
        (as_admin(json!({"iss": "other"})), "forwarded tenant"),
    ];
    expect(&gateway, rows).await;
}

#[tokio::test]
async fn an_admin_who_is_revoked_in_a_tenant_cannot_reach_into_it_from_outside() {
    let gateway = Gateway::new(world());
    let id = revoke(&gateway, officer(), json!({"subject": "root"})).await.unwrap().id();
    for tenant in [json!("beta"), json!(null)] {
        let root = Draft::person("stoa.admin").claims(json!({"sub": "root", "tenant": tenant}));
        let elsewhere = root.clone().tool("beta:hr:salaries", json!({}));
        expect(&gateway, [(root, "tool_unknown"), (elsewhere, FORWARDED)]).await;
        let own = desk(&gateway, admin().claims(json!({"tenant": tenant}))).await;
        assert_eq!(code(own.lift(&id).await), "entry_unknown");
    }
}

#[tokio::test]
async fn a_lift_from_an_older_history_does_not_outrank_it() {
    let old = Gateway::new(world());
    let id = revoke(&old, officer(), json!({"subject": "bob"})).await.unwrap().id();
    desk(&old, admin()).await.lift(&id).await.unwrap();
    let new = Gateway::new(world());
    new.clock.step(1);
    revoke(&new, officer(), json!({"subject": "bob"})).await.unwrap();
    let both = [&new, &old].map(|gateway| gateway.world.read("state/registry.jsonl")).concat();
    let merged = world();
    merged.write("state/registry.jsonl", both);
    assert_eq!(Gateway::new(merged).reason(bob()).await, "caller_revoked");
}

#[tokio::test]
async fn it_ends_what_a_token_holds_open() {
    let gateway = Gateway::new(world());
    let wire = gateway.sign(bob());
    let exchange = gateway.gate.check(&wire.request()).await.exchange().unwrap();
    let mut lapse = std::pin::pin!(monitor_stream(&gateway, exchange));
    revoke(&gateway, officer(), json!({"subject": "someone else"})).await.unwrap();
    assert!(lapse.as_mut().now_or_never().is_none());
    revoke(&gateway, officer(), json!({"subject": "bob"})).await.unwrap();
    assert_eq!(lapse.now_or_never().unwrap().reason.code(), "caller_revoked");
}

#[tokio::test]
async fn what_a_token_holds_open_ends_at_the_moment_that_it_expires() {
    let gateway = Gateway::new(world());
    let wire = gateway.sign(bob());
    let exchange = gateway.gate.check(&wire.request()).await.exchange().unwrap();
    let mut denial = std::pin::pin!(monitor_stream(&gateway, exchange));
    // Any change of the registry has the stream checked again.
    gateway.clock.step(599);
    revoke(&gateway, officer(), json!({"subject": "first"})).await.unwrap();
    assert!(denial.as_mut().now_or_never().is_none());
    gateway.clock.step(1);
    revoke(&gateway, officer(), json!({"subject": "second"})).await.unwrap();
    assert_eq!(denial.await.reason.code(), "token_expired");
}

/// For a stream that waits for no result.
async fn monitor_stream(gateway: &Gateway, exchange: Exchange) -> Denial {
    StreamMonitor::new(gateway.gate.clone(), exchange, Default::default()).wait_for_denial().await
}

#[tokio::test]
async fn the_first_format_of_the_registry_opens() {
    let world = world();
    world.write("state/registry.jsonl", include_str!("registry-format-1.jsonl"));
    let agent = |client: &str| Draft::agent().claims(json!({"client_id": client}));
    let rows = [
        (bob(), "caller_revoked"),
        (agent("kept"), FORWARDED),
        (agent("kept").tool("acme:crm:refund", json!({})), "not_whitelisted"),
        (agent("gone"), "agent_removed"),
    ];
    expect(&Gateway::new(world), rows).await;
}
