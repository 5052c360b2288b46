//! Key sets: what counts as usable, discovery, rotation and outages.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use serde_json::{Value, json};
use toolgate::base::crypto::{base64url, from_base64url};
use toolgate::dev::signer::{Signer, merged};
use toolgate::identity::jws::Algorithm;

use crate::support::servers::{Authority, Recorder};
use crate::support::{Draft, Gateway, World, eventually};

fn key() -> Arc<Signer> {
    Arc::new(Signer::generate(Algorithm::Es256).unwrap())
}

fn signed(key: &Arc<Signer>) -> Draft {
    Draft::person("stoa.consumer").signed_by(Arc::clone(key))
}

fn fetching_from(server: &Recorder) -> Gateway {
    let mut world = World::new();
    world.set("/issuers/0", json!({"jwks_file": null, "jwks_uri": format!("http://{}/keys", server.address), "jwks_max_stale": "8m"}));
    Gateway::new(world)
}

/// A gate whose issuer serves whatever the test publishes.
struct Remote {
    gateway: Gateway,
    server: Recorder,
    answer: Arc<Mutex<(u16, String)>>,
}

impl Remote {
    async fn start(first: &Arc<Signer>) -> Self {
        let answer = Arc::new(Mutex::new((500, String::new())));
        let served = Arc::clone(&answer);
        let server = Recorder::start(move |_| served.lock().unwrap().clone()).await;
        let remote = Self { gateway: fetching_from(&server), server, answer };
        remote.publish(&[first]);
        assert_eq!(remote.gateway.reason(signed(first)).await, "forwarded");
        remote
    }

    fn publish(&self, keys: &[&Arc<Signer>]) {
        self.answer(
            200,
            json!({"keys": keys.iter().map(|key| key.published()).collect::<Value>()}).to_string(),
        );
    }

    fn answer(&self, status: u16, body: impl Into<String>) {
        *self.answer.lock().unwrap() = (status, body.into());
    }

    /// Moves the clock, and lets the background fetch that is then due come and go.
    async fn pass(&self, seconds: i64) {
        self.gateway.clock.step(seconds);
        let fetches = self.server.count();
        self.gateway.gate.maintain();
        eventually("the keys are fetched", async || self.server.count() > fetches).await;
        // A check with an unknown key waits for the fetch under way.
        self.gateway.send(signed(&key())).await;
    }
}

#[tokio::test]
async fn a_key_added_a_moment_ago_works_after_one_fetch() {
    let (old, new, newer) = (key(), key(), key());
    let remote = Remote::start(&old).await;
    for (fetches, added) in [(2, &new), (3, &newer)] {
        remote.publish(&[&old, added]);
        let reasons = join_all((0..20).map(|_| remote.gateway.reason(signed(added)))).await;
        assert_eq!((reasons, remote.server.count()), (vec!["forwarded".to_owned(); 20], fetches));
    }
}

#[tokio::test]
async fn a_key_added_during_a_background_fetch_gets_a_fetch_of_its_own() {
    let (old, new) = (key(), key());
    let (keys, fetches) = ([old.published(), new.published()], AtomicUsize::new(0));
    let server = Recorder::start(move |_| {
        let published = if fetches.fetch_add(1, Ordering::Relaxed) == 0 { 1 } else { 2 };
        (200, json!({"keys": keys[..published]}).to_string())
    })
    .await;
    let gateway = fetching_from(&server);
    gateway.gate.maintain();
    assert_eq!(gateway.reason(signed(&new)).await, "forwarded");
    assert_eq!(server.count(), 2);
}

#[tokio::test]
async fn made_up_key_ids_cause_one_fetch_in_five_seconds() {
    let (real, new) = (key(), key());
    let remote = Remote::start(&real).await;
    for _ in 0..30 {
        assert_eq!(remote.gateway.reason(signed(&key())).await, "token_key_unknown");
    }
    assert_eq!(remote.server.count(), 2);
    remote.publish(&[&real, &new]);
    remote.gateway.clock.step(5);
    assert_eq!(remote.gateway.reason(signed(&new)).await, "forwarded");
}

#[tokio::test]
async fn a_removed_key_stops_its_cached_tokens() {
    let (old, new) = (key(), key());
    let remote = Remote::start(&old).await;
    let cached = remote.gateway.sign(signed(&old));
    assert_eq!(remote.gateway.send_wire(&cached).await.reason(), "forwarded");
    remote.publish(&[&new]);
    remote.pass(300).await;
    assert_eq!(remote.gateway.send_wire(&cached).await.reason(), "token_key_unknown");
    assert_eq!(remote.gateway.reason(signed(&new)).await, "forwarded");
}

#[tokio::test]
async fn a_removed_key_stops_tokens_of_which_only_the_signature_is_remembered() {
    let (old, kept) = (key(), key());
    let mut remote = Remote::start(&old).await;
    remote.gateway.world.set("", json!({"token_cache_mib": 1}));
    remote.gateway.reload();
    remote.publish(&[&old, &kept]);
    // Together they are several times what the cache holds.
    let sign = |index: usize| {
        let claims = json!({"jti": index.to_string(), "padding": "x".repeat(8000)});
        remote.gateway.sign(signed([&old, &kept][index % 2]).claims(claims))
    };
    let wires: Vec<_> = (0..200).map(sign).collect();
    for wire in wires.iter().chain(&wires) {
        assert_eq!(remote.gateway.send_wire(wire).await.reason(), "forwarded");
    }
    remote.publish(&[&kept]);
    remote.pass(300).await;
    for (wire, reason) in wires.iter().zip(["token_key_unknown", "forwarded"].into_iter().cycle()) {
        assert_eq!(remote.gateway.send_wire(wire).await.reason(), reason);
    }
}

#[tokio::test]
async fn keys_from_an_earlier_address_do_not_outlive_a_reload() {
    let (old, new) = (key(), key());
    let (mut remote, next) = (Remote::start(&old).await, Remote::start(&new).await);
    let address = format!("http://{}/keys", next.server.address);
    remote.gateway.world.set("/issuers/0", json!({"jwks_uri": address}));
    remote.gateway.reload();
    assert_eq!(remote.gateway.gate.readiness(), Err("no issuer's keys are at hand"));
    assert_eq!(remote.gateway.reason(signed(&old)).await, "token_key_unknown");
    assert_eq!(remote.gateway.reason(signed(&new)).await, "forwarded");
}

#[tokio::test]
async fn keys_that_come_with_an_error_status_are_not_taken() {
    let new = key();
    let remote = Remote::start(&key()).await;
    remote.answer(404, json!({"keys": [new.published()]}).to_string());
    assert_eq!(remote.gateway.reason(signed(&new)).await, "keys_unavailable");
}

#[tokio::test]
async fn a_stream_holds_on_a_replica_that_has_not_yet_seen_its_key() {
    let (old, new) = (key(), key());
    let behind = Remote::start(&old).await;
    behind.publish(&[&old, &new]);
    let ahead = fetching_from(&behind.server);
    let verdict = ahead.gate.check(&ahead.sign(signed(&new)).request()).await;
    let (token, snapshot) = (verdict.exchange().unwrap().token, behind.gateway.gate.snapshot());
    behind.gateway.clock.step(5);
    let (server, now) = (&snapshot.servers.all()[0], behind.gateway.clock.now());
    assert_eq!(snapshot.identity.revalidate(&token, server, now, now).await.err(), None);
}

#[tokio::test]
async fn the_last_good_set_outlives_an_outage_for_a_bounded_time() {
    let good = key();
    let remote = Remote::start(&good).await;
    let cached = remote.gateway.sign(signed(&good));
    let unusable = json!({"keys": [{"kty": "oct", "k": "AAAA"}]}).to_string();
    for (wait, status, body) in [
        (300, 500, ""),
        (5, 200, "<html>"),
        (5, 200, r#"{"keys": null}"#),
        (5, 200, &unusable),
        (5, 302, ""),
    ] {
        remote.answer(status, body);
        remote.pass(wait).await;
        assert_eq!(remote.gateway.send_wire(&cached).await.reason(), "forwarded", "{body}");
    }
    assert_eq!(
        remote.gateway.reason(signed(&key())).await,
        "keys_unavailable",
        "an unknown key could be real"
    );
    remote.gateway.reload();
    assert_eq!(
        remote.gateway.send_wire(&cached).await.reason(),
        "forwarded",
        "a reload keeps the keys"
    );

    remote.pass(160).await;
    let stale = remote.gateway.send_wire(&cached).await;
    assert_eq!((stale.status, stale.reason()), (503, "keys_unavailable"));
    assert_eq!(remote.gateway.gate.readiness(), Err("no issuer's keys are at hand"));
    remote.publish(&[&good]);
    remote.pass(5).await;
    assert_eq!(remote.gateway.send_wire(&cached).await.reason(), "forwarded");
}

#[tokio::test]
async fn discovery_tries_each_form_and_checks_the_issuer_and_its_certificate() {
    let (signer, authority) = (key(), Authority::new());
    for (place, named, trusted, reason) in [
        ("/realm/.well-known/openid-configuration", "/realm", true, "forwarded"),
        ("/.well-known/oauth-authorization-server/realm", "/realm", true, "forwarded"),
        ("/.well-known/openid-configuration/realm", "/realm", true, "forwarded"),
        ("/realm/.well-known/openid-configuration", "/other", true, "keys_unavailable"),
        ("/realm/.well-known/openid-configuration", "/realm", false, "keys_unavailable"),
    ] {
        let keys = json!({"keys": [signer.published()]}).to_string();
        let origin = Arc::new(std::sync::OnceLock::<String>::new());
        let own = Arc::clone(&origin);
        let server = Recorder::start_with(Some(&authority.issue("idp")), move |request| match (request.target.as_str(), own.get().unwrap()) {
            ("/keys", _) => (200, keys.clone()),
            (path, origin) if path == place => (200, json!({"issuer": format!("{origin}{named}"), "jwks_uri": format!("{origin}/keys")}).to_string()),
            _ => (404, String::new()),
        })
        .await;
        let issuer =
            format!("{}/realm", origin.get_or_init(|| format!("https://{}", server.address)));
        let mut world = World::new();
        world.write("ca.pem", if trusted { authority.pem() } else { Authority::new().pem() });
        world.set("/issuers/0", json!({"issuer": issuer, "jwks_file": null, "ca_file": "ca.pem"}));
        assert_eq!(
            Gateway::new(world).reason(signed(&signer).claims(json!({"iss": issuer}))).await,
            reason,
            "{place}"
        );
    }
}

#[test]
fn keys_do_not_come_over_plain_http_unless_the_operator_says_so() {
    let mut world = World::new();
    world.set("/issuers/0", json!({"jwks_file": null, "jwks_uri": "http://idp.test/keys"}));
    assert!(world.problems().contains("use https, or set `allow_http: true`"));
    world.set("/issuers/0", json!({"allow_http": true}));
    world.set("/catalog/apis/0/tools", json!({"merge": null, "delete": {"effect": "write"}}));
    assert_eq!(world.problems(), "");
}

#[tokio::test]
async fn each_key_of_a_set_is_judged_alone() {
    let rsa = Arc::new(Signer::generate(Algorithm::Ps384).unwrap());
    let modulus = from_base64url(rsa.published()["n"].as_str().unwrap()).unwrap();
    let (works, skipped) = ("forwarded", "token_key_unknown");
    for (change, reason) in [
        (json!({"alg": null, "use": null}), works),
        (json!({"n": base64url([&[0][..], &modulus].concat()), "x5c": ["+/=="]}), works),
        (json!({"key_ops": ["verify"], "issuer": "https://{tenantid}.test"}), works),
        (json!({"use": "enc"}), skipped),
        (json!({"alg": "RSA-OAEP"}), skipped),
        (json!({"alg": "RS384"}), skipped),
        (json!({"key_ops": ["encrypt"]}), skipped),
        (json!({"issuer": "https://other.test"}), skipped),
        (json!({"n": base64url(&modulus[..128])}), skipped),
        (json!({"n": base64url([&[0x7f][..], &modulus[1..]].concat())}), skipped),
    ] {
        let world = World::new();
        let odd = [
            json!({"kty": "AKP", "alg": "ML-DSA-44"}),
            json!({"kty": "oct", "k": "AA"}),
            json!({"kty": "EC", "crv": "P-256"}),
            json!(7),
        ];
        let keys: Value = odd
            .into_iter()
            .chain([merged(rsa.published(), change.clone()), world.issuer.published()])
            .collect();
        world.write("jwks.json", json!({"keys": keys}).to_string());
        let gateway = Gateway::new(world);
        assert_eq!(gateway.reason(signed(&rsa)).await, reason, "{change}");
        assert_eq!(gateway.reason(Draft::agent()).await, works);
    }
}

#[tokio::test]
async fn a_key_serves_only_the_curve_that_it_names() {
    let (world, signer) = (World::new(), key());
    let renamed = merged(signer.published(), json!({"crv": "secp256k1"}));
    world.write("jwks.json", json!({"keys": [renamed, world.issuer.published()]}).to_string());
    assert_eq!(Gateway::new(world).reason(signed(&signer)).await, "token_key_unknown");
}
