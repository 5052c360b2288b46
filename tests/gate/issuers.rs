//! Several issuers, their claims, and who counts as an agent.

use std::sync::Arc;

use serde_json::json;
use toolgate::dev::signer::Signer;
use toolgate::identity::jws::Algorithm;

use crate::support::{Draft, Gateway, URL, World};

fn with_issuer(changes: serde_json::Value) -> Gateway {
    let mut world = World::new();
    world.set("/issuers/0", changes);
    Gateway::new(world)
}

#[tokio::test]
async fn an_issuer_speaks_only_for_its_own_keys_names_and_tenants() {
    let world = World::with(
        r#"
issuers:
  - {issuer: "https://idp.test", jwks_file: jwks.json, tenants: [acme]}
  - {issuer: "https://partner.test", jwks_file: partner.json, tenants: [acme, beta]}
agents: [{client_id: bot, issuer: "https://idp.test", tenant: acme, tools: ["acme:crm:search"]}]
subscriptions: [{subject: bob, issuer: "https://idp.test", api: "acme:crm"}]
"#,
    );
    let key = Arc::new(Signer::generate(Algorithm::EdDsa).unwrap());
    world.write("partner.json", json!({"keys": [key.published()]}).to_string());
    let gateway = Gateway::new(world);
    let partner = |draft: Draft| {
        draft.claims(json!({"iss": "https://partner.test"})).signed_by(Arc::clone(&key))
    };
    let salaries = || Draft::person("stoa.admin").tool("beta:hr:salaries", json!({}));
    for (draft, reason) in [
        (Draft::agent(), "forwarded"),
        (Draft::agent().signed_by(Arc::clone(&key)), "token_key_unknown"),
        (partner(Draft::agent()), "agent_unregistered"),
        (Draft::person("stoa.consumer"), "forwarded"),
        (partner(Draft::person("stoa.consumer")), "subscription_missing"),
        (partner(salaries()), "forwarded"),
        (salaries(), "tool_unknown"),
        (salaries().claims(json!({"tenant": "beta"})), "tenant_mismatch"),
    ] {
        assert_eq!(gateway.reason(draft).await, reason);
    }
}

#[tokio::test]
async fn the_default_claims_fit_common_issuers() {
    let gateway = Gateway::new(World::new());
    let bare = json!({"roles": null, "tenant": null, "client_id": null});
    for claims in [
        json!({"realm_access": {"roles": ["offline", "stoa.consumer"]}, "tenant_id": "acme", "azp": "web", "scope": "a crm:export"}),
        json!({"roles": "stoa.consumer", "tenant": "acme", "appid": "web", "scp": "a crm:export"}),
        json!({"roles": "stoa.consumer", "tenant": ["acme"], "cid": "web", "scp": ["a", "crm:export"]}),
        json!({"roles": [{"value": "stoa.consumer", "primary": true}], "tenant": "acme", "azp": "web", "scope": "a crm:export"}),
    ] {
        let seen = gateway
            .send(
                Draft::person("")
                    .claims(bare.clone())
                    .claims(claims)
                    .tool("acme:crm:export", json!({})),
            )
            .await;
        let told = ["client", "tenant", "persona", "scopes"]
            .map(|name| seen.told(&format!("x-toolgate-{name}")));
        assert_eq!(told, ["web", "acme", "stoa.consumer", "a crm:export"].map(Some));
    }
}

#[tokio::test]
async fn claims_roles_audiences_and_defaults_can_be_set() {
    let gateway = with_issuer(json!({
        "claims": {"tenant": "/https:~1~1x.test~1org", "subject": "/user/name", "roles": "/groups"},
        "roles": {"owner": "stoa.admin"}, "audiences": ["api://default"],
        "default_tenant": "acme", "default_persona": "stoa.consumer",
    }));
    let bob = || {
        Draft::person("stoa.admin")
            .claims(json!({"sub": "123", "user": {"name": "bob"}, "aud": "api://default"}))
    };
    let seen = gateway.send(bob()).await;
    assert_eq!(
        [seen.told("x-toolgate-subject"), seen.told("x-toolgate-persona")],
        [Some("bob"), Some("stoa.consumer")]
    );
    assert_eq!(
        gateway.reason(bob().claims(json!({"https://x.test/org": "beta"}))).await,
        "tool_unknown"
    );
    assert_eq!(
        gateway.send(bob().claims(json!({"groups": ["owner"]}))).await.told("x-toolgate-persona"),
        Some("stoa.admin")
    );
    assert!(
        gateway.send(bob().claims(json!({"user": null}))).await.message().contains("`user/name`")
    );
}

#[tokio::test]
async fn a_refusal_names_the_claim_at_fault() {
    let gateway = Gateway::new(World::new());
    for (change, claim) in [
        (json!({"sub": null}), "`sub`"),
        (json!({"aud": "account"}), "`aud`"),
        (json!({"exp": null}), "`exp`"),
    ] {
        assert!(gateway.send(Draft::agent().claims(change)).await.message().contains(claim));
    }
}

#[tokio::test]
async fn a_cached_token_still_expires_and_still_has_one_audience() {
    let gateway = Gateway::new(World::with(
        "{routing: host, servers: [{url: 'https://mcp.test/mcp'}, {url: 'https://other.test/mcp'}]}",
    ));
    let mut wire = gateway.sign(Draft::person("stoa.consumer"));
    for (step, host, reason) in [
        (0, "mcp.test", "forwarded"),
        (0, "other.test", "token_audience_mismatch"),
        (599, "mcp.test", "forwarded"),
        (1, "mcp.test", "token_expired"),
    ] {
        gateway.clock.step(step);
        wire.host = host.into();
        assert_eq!(gateway.send_wire(&wire).await.reason(), reason);
    }
}

#[tokio::test]
async fn the_binding_rule_says_who_needs_a_bound_token() {
    let (unbound, ok) = ("token_unbound", "forwarded");
    for (issuer, agent, expected) in [
        ("all", None, [unbound, unbound]),
        ("all", Some("optional"), [unbound, ok]),
        ("agents", None, [ok, unbound]),
        ("optional", None, [ok, ok]),
        ("optional", Some("required"), [ok, unbound]),
    ] {
        let mut world = World::new();
        world
            .set("/issuers/0", json!({"binding": issuer}))
            .set("/agents/0", json!({"binding": agent}));
        let gateway = Gateway::new(world);
        assert_eq!(
            [
                gateway.reason(Draft::person("stoa.consumer")).await,
                gateway.reason(Draft::agent().dpop(false)).await
            ],
            expected
        );
        assert_eq!(
            gateway.reason(Draft::agent().without("dpop")).await,
            "proof_missing",
            "a binding that is there is enforced"
        );
    }
}

#[tokio::test]
async fn the_life_of_an_agents_token_can_be_raised() {
    let gateway = with_issuer(json!({"agent_token_ttl": "1h"}));
    assert_eq!(gateway.reason(Draft::agent().time("exp", 3600)).await, "forwarded");
    assert_eq!(gateway.reason(Draft::agent().time("exp", 3601)).await, "token_lifetime_too_long");
}

#[tokio::test]
async fn a_removed_agent_stays_refused_until_it_is_released() {
    let for_admin = || {
        Draft::agent().claims(json!({"roles": ["stoa.admin"]})).tool("acme:crm:refund", json!({}))
    };
    let mut gateway = Gateway::new(World::new());
    assert_eq!(gateway.reason(for_admin()).await, "forwarded");
    gateway.world.set("", json!({"agents": []}));
    gateway.reload();
    assert_eq!(gateway.reason(for_admin()).await, "agent_removed");
    let mut gateway = gateway.restart().await;
    assert_eq!(gateway.reason(for_admin()).await, "agent_removed");
    gateway.world.set("", json!({"released_agents": [{"client_id": "bot"}]}));
    gateway.reload();
    assert_eq!(gateway.reason(for_admin().dpop(false)).await, "forwarded");
}

#[test]
fn a_release_cannot_wait_for_a_later_removal() {
    let problems = World::with("released_agents: [{client_id: bot}]").problems();
    assert!(problems.contains("`bot` is in `released_agents` too"), "{problems}");
}

#[tokio::test]
async fn format_1_of_the_agent_history_opens_and_no_other_does() {
    let world = World::new();
    world.write("state/agents.json", r#"{"version": 2, "clients": []}"#);
    assert!(world.problems().contains("format 2 needs a newer toolgate"));
    world.write("state/agents.json", "{");
    assert!(world.problems().contains("restore it from a backup"));
    world.write(
        "state/agents.json",
        r#"{"version": 1, "clients": [{"issuer": "https://idp.test", "client_id": "web"}]}"#,
    );
    assert_eq!(
        Gateway::new(world).reason(Draft::person("stoa.admin").dpop(true)).await,
        "agent_removed"
    );
}

#[tokio::test]
async fn another_librarys_tokens_verify() {
    use jsonwebtoken::{EncodingKey, Header, jwk::Jwk};
    use rustls::pki_types::{PrivateKeyDer, pem::PemObject};

    let der =
        PrivateKeyDer::from_pem_slice(Signer::generate(Algorithm::Es384).unwrap().pem().as_bytes())
            .unwrap();
    let (key, algorithm) =
        (EncodingKey::from_ec_der(der.secret_der()), jsonwebtoken::Algorithm::ES384);
    let world = World::new();
    world.write(
        "jwks.json",
        json!({"keys": [Jwk::from_encoding_key(&key, algorithm).unwrap()]}).to_string(),
    );
    let claims = json!({"iss": "https://idp.test", "aud": [URL], "sub": "a", "azp": "web", "roles": ["stoa.admin"], "exp": 1_800_000_100.5});
    let token = jsonwebtoken::encode(&Header::new(algorithm), &claims, &key).unwrap();
    assert_eq!(
        Gateway::new(world)
            .reason(Draft::person("").header("authorization", format!("Bearer {token}")))
            .await,
        "forwarded"
    );
}

#[test]
fn settings_that_would_trust_too_much_do_not_load() {
    let issuer = |name| json!({"issuer": name, "jwks_file": "jwks.json"});
    let plain =
        json!({"endpoint": "http://127.0.0.1/ask", "client_id": "gate", "client_secret": "s"});
    let refresh = |every| json!({"jwks_file": null, "jwks_uri": "https://idp.test/keys", "jwks_refresh": every, "jwks_max_stale": "1h"});
    for (place, changes, said) in [
        ("", json!({"issuers": [issuer("a"), issuer("b")]}), "each lists the `tenants`"),
        ("/issuers/0", json!({"claims": {"tenant": "org"}}), "did you mean `/org`?"),
        ("/issuers/0", json!({"introspection": plain}), "use https"),
        ("/issuers/0", refresh("1h"), "`jwks_max_stale`"),
        ("/issuers/0", refresh("500ms"), "`jwks_refresh`"),
        ("/agents/0", json!({"client_id": "bot "}), "would confine nobody"),
        ("/agents/0", json!({"client_id": ""}), "would confine nobody"),
    ] {
        let problems = World::new().set(place, changes).problems();
        assert!(problems.contains(said), "{said}: {problems}");
    }
}

#[tokio::test]
async fn policy_knows_a_registered_client_as_an_agent_whatever_its_roles() {
    let world = World::new();
    world.write(
        "policy.rego",
        "package toolgate\nallow if not \"stoa.agent\" in input.caller.personas",
    );
    let gateway = Gateway::new(world);
    for (client, reason) in [("web", "forwarded"), ("bot", "policy_denied")] {
        let draft = Draft::person("stoa.consumer").dpop(true).claims(json!({"client_id": client}));
        assert_eq!(gateway.reason(draft).await, reason);
    }
}
