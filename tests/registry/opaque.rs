//! Opaque tokens, against an issuer whose answers the test chooses.

use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use serde_json::{Value, json};
use toolgate::dev::signer::merged;

use crate::desk::desk;
use crate::support::servers::Recorder;
use crate::support::verdicts::FORWARDED;
use crate::support::{Draft, Gateway, URL};
use crate::{officer, world};

struct Rig {
    gateway: Gateway,
    issuer: Recorder,
    answer: Arc<Mutex<(u16, String)>>,
}

impl Rig {
    async fn start() -> Self {
        let answer = Arc::new(Mutex::new((200, String::new())));
        let given = Arc::clone(&answer);
        let issuer = Recorder::start(move |_| given.lock().unwrap().clone()).await;
        let mut world = world();
        let endpoint = format!("http://{}/introspect", issuer.address);
        let introspection =
            json!({"endpoint": endpoint, "client_id": "gate", "client_secret": "a:b"});
        world.set("/issuers/0", json!({"allow_http": true, "introspection": introspection}));
        let rig = Self { gateway: Gateway::new(world), issuer, answer };
        rig.say(json!({}));
        rig
    }

    fn say(&self, changes: Value) {
        let now = self.gateway.clock.now().unix();
        let active = json!({
            "active": true, "token_type": "Bearer", "aud": URL, "iat": now, "exp": now + 100,
            "sub": "bob", "client_id": "web", "tenant": "acme", "roles": ["stoa.consumer"], "jti": "1",
        });
        *self.answer.lock().unwrap() = (200, merged(active, changes).to_string());
    }

    async fn verdict(&self, token: &str, dpop: bool) -> String {
        let Gateway { world, clock, .. } = &self.gateway;
        let wire = Draft::person("").dpop(dpop).wire_with(token, world, clock.now(), None);
        self.gateway.send_wire(&wire).await.reason().to_owned()
    }
}

#[tokio::test]
#[rustfmt::skip]
async fn each_change_to_the_issuers_answer_gets_its_own_verdict() {
    let rig = Rig::start().await;
    let key = json!({"jkt": rig.gateway.world.client.thumbprint().to_string()});
    let other = toolgate::base::crypto::Digest::of(b"other").to_string();
    let rows = [
        (json!({}), false, FORWARDED),
        (json!({"token_type": null, "iss": "https://idp.test"}), false, FORWARDED),
        (json!({"token_type": "DPoP", "cnf": key}), true, FORWARDED),
        (json!({"token_type": "DPoP", "cnf": key, "client_id": "bot", "sub": null, "roles": ["stoa.agent"]}), true, FORWARDED),
        (json!({"token_type": "DPoP", "cnf": key}), false, "token_sent_as_bearer"),
        (json!({"token_type": "DPoP", "cnf": {"jkt": other}}), true, "proof_key_mismatch"),
        (json!({"token_type": "DPoP"}), false, "token_claim_missing"),
        (json!({"cnf": {"x5t#S256": other}}), false, "certificate_missing"),
        (json!({"client_id": "bot"}), false, "token_unbound"),
        (json!({"active": false}), false, "token_inactive"),
        (json!({"active": "true"}), false, "issuer_unavailable"),
        (json!({"active": null}), false, "issuer_unavailable"),
        (json!({"iss": "https://other.test"}), false, "issuer_unavailable"),
        (json!({"token_type": "refresh_token"}), false, "token_type_refused"),
        (json!({"token_use": "refresh_token"}), false, "token_type_refused"),
        (json!({"token_use": "access_token"}), false, FORWARDED),
        (json!({"token_type": null, "typ": "Refresh"}), false, "token_type_refused"),
        (json!({"aud": "https://other.test"}), false, "token_audience_mismatch"),
        (json!({"sub": null, "username": "bob"}), false, "token_claim_missing"),
        (json!({"padding": "x".repeat(32_000)}), false, FORWARDED),
        (json!({"padding": "x".repeat(32 << 10)}), false, "issuer_unavailable"),
        (json!({"aud": null}), false, "token_claim_missing"),
        (json!({"exp": null}), false, "token_claim_missing"),
        (json!({"exp": 1}), false, "token_expired"),
    ];
    for (row, (changes, dpop, expected)) in rows.into_iter().enumerate() {
        rig.say(changes.clone());
        assert_eq!(rig.verdict(&format!("token+{row}"), dpop).await, expected, "{changes}");
    }
    let first = rig.issuer.requests.lock().unwrap()[0].clone();
    assert_eq!(first.body, b"token=token%2B0&token_type_hint=access_token");
    assert_eq!(first.header("authorization"), "Basic Z2F0ZTphJTNBYg==");
}

#[tokio::test]
async fn an_answer_is_shared_and_believed_only_for_a_while() {
    let rig = Rig::start().await;
    let verdicts = join_all((0..50).map(|_| rig.verdict("token", false))).await;
    assert!(verdicts.iter().all(|verdict| verdict == FORWARDED));
    rig.say(json!({"active": false}));
    rig.gateway.clock.step(29);
    assert_eq!((&*rig.verdict("token", false).await, rig.issuer.count()), (FORWARDED, 1));
    rig.gateway.clock.step(1);
    for _ in 0..3 {
        assert_eq!(
            (&*rig.verdict("token", false).await, rig.issuer.count()),
            ("token_inactive", 2)
        );
    }
    *rig.answer.lock().unwrap() = (500, String::new());
    rig.gateway.clock.step(1);
    assert_eq!(rig.verdict("token", false).await, "issuer_unavailable");

    rig.say(json!({}));
    rig.gateway.clock.step(1);
    assert_eq!(rig.verdict("token", false).await, FORWARDED);
    let what = serde_json::from_value(json!({"token_id": "1"})).unwrap();
    desk(&rig.gateway, officer()).await.revoke(what).await.unwrap();
    assert_eq!((&*rig.verdict("token", false).await, rig.issuer.count()), ("token_revoked", 4));
}

#[tokio::test]
async fn no_token_is_shown_to_an_issuer_that_may_not_be_its_own() {
    let mut rig = Rig::start().await;
    let foreign = Draft::person("stoa.admin").claims(json!({"iss": "https://other.test"}));
    assert_eq!(rig.gateway.reason(foreign).await, "token_issuer_unknown");
    rig.gateway.world.set("/issuers/0/introspection", json!({"prefix": "ours_"}));
    rig.gateway.reload();
    assert_eq!(
        (&*rig.verdict("theirs_1", false).await, rig.issuer.count()),
        ("token_malformed", 0)
    );
    assert_eq!(rig.verdict("ours_1", false).await, FORWARDED);

    let issuer = |name: &str, prefix: &str| {
        let asked = json!({"client_id": "gate", "client_secret": "s", "prefix": prefix});
        json!({"issuer": name, "jwks_file": "jwks.json", "tenants": ["*"], "introspection": asked})
    };
    let issuers = [issuer("https://a.test", "a"), issuer("https://b.test", "ab")];
    rig.gateway.world.set("", json!({"issuers": issuers}));
    assert!(rig.gateway.world.problems().contains("each needs a `prefix`"));
    rig.gateway.world.set("/issuers/0", json!({"introspection": null}));
    rig.gateway.world.set("/issuers/1/introspection", json!({"prefix": null}));
    assert!(rig.gateway.world.problems().contains("would be shown the others' opaque tokens"));
    rig.gateway.world.set("/issuers/1/introspection", json!({"prefix": ""}));
    assert!(!rig.gateway.world.problems().contains("`prefix"));
}

#[tokio::test]
async fn an_answer_with_an_error_status_is_not_believed() {
    let rig = Rig::start().await;
    rig.answer.lock().unwrap().0 = 500;
    assert_eq!(rig.verdict("token", false).await, "issuer_unavailable");
}
