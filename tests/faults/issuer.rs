//! The issuer fails, or changes its keys.

use std::net::SocketAddr;
use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::watch;
use toolgate::base::clock::Clock;
use toolgate::dev::signer::Signer;
use toolgate::identity::jws::Algorithm;

use crate::mock::Mock;
use crate::site::{Site, until_unready};
use crate::support::process::Sidecar;
use crate::support::{URL, World};
use crate::traffic::{BEARER, FORWARDED, Traffic, UNKNOWN_KEY, person};
use crate::valkey::own_address;
use crate::{rounds, sized};

const OPAQUE: &str = "an opaque token";

#[derive(Clone)]
enum Mood {
    /// With its key set.
    Well(Value),
    Slow,
    Nonsense(u16, String),
}

struct Issuer {
    address: SocketAddr,
    mood: watch::Sender<Mood>,
}

impl Issuer {
    /// Its keys are fetched each second.
    fn of(world: &mut World) -> Self {
        let address = own_address();
        let uri = format!("http://{address}/keys");
        let keys =
            json!({"jwks_file": null, "jwks_uri": uri, "jwks_refresh": "1s", "allow_http": true});
        world.set("/issuers/0", keys);
        Self { address, mood: watch::Sender::new(well([&world.issuer])) }
    }

    async fn start(&self) -> Mock {
        let mood = self.mood.subscribe();
        Mock::start(self.address, move |asked| {
            let mut mood = mood.clone();
            async move {
                let mood = mood.wait_for(|mood| !matches!(mood, Mood::Slow)).await;
                match mood.as_deref() {
                    Ok(Mood::Well(keys)) if asked.is_empty() => (200, keys.to_string()),
                    Ok(Mood::Well(_)) => {
                        (200, introspect(asked.contains("token=live")).to_string())
                    }
                    Ok(Mood::Nonsense(status, body)) => (*status, body.clone()),
                    Ok(Mood::Slow) | Err(_) => (500, String::new()),
                }
            }
        })
        .await
    }
}

fn well<'k>(keys: impl IntoIterator<Item = &'k Signer>) -> Mood {
    Mood::Well(json!({"keys": Value::from_iter(keys.into_iter().map(Signer::published))}))
}

fn introspect(active: bool) -> Value {
    let now = Clock::system().now().unix();
    json!({
        "active": active, "aud": URL, "iat": now, "exp": now + 600,
        "sub": "bob", "client_id": "web", "tenant": "acme", "roles": ["stoa.consumer"],
    })
}

async fn failed_fetches(gate: &Sidecar) -> f64 {
    gate.metric(r#"toolgate_key_fetches_total{result="failed"}"#).await
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn an_issuer_that_is_down_slow_or_answers_nonsense() {
    let mut world = World::new();
    let issuer = Issuer::of(&mut world);
    let endpoint = format!("http://{}/introspect", issuer.address);
    let asking =
        json!({"endpoint": endpoint, "client_id": "gate", "client_secret": "-", "cache": "1s"});
    world.set("/issuers/0", json!({"introspection": asking}));
    let (mut server, site) = (issuer.start().await, Site::new(world).await);
    let gate = site.start().await;
    let nonsense = [
        (200, "<html>Back soon</html>".into()),
        (200, r#"{"keys": [], "active": "true"}"#.into()),
        (200, r#"{"keys": [{"kty": "EC", "crv""#.into()),
        (200, " ".repeat(8 << 20)),
        (500, introspect(true).to_string()),
    ]
    .map(|(status, body)| Some(Mood::Nonsense(status, body)));
    let traffic = Traffic::during(&site, async |traffic| {
        traffic.allow(OPAQUE, person().header("authorization", "Bearer live"));
        traffic.forbid("an inactive token", person().header("authorization", "Bearer dead"));
        let outages = (0..rounds()).flat_map(|_| [None, Some(Mood::Slow)]);
        for mood in nonsense.into_iter().take(sized(usize::MAX, 1)).chain(outages) {
            traffic.sees(OPAQUE, FORWARDED).await;
            let is_down = mood.map(|mood| issuer.mood.send_replace(mood)).is_none();
            if is_down {
                server.stop().await;
            }
            traffic.sees(OPAQUE, "issuer_unavailable").await;
            if is_down {
                server = issuer.start().await;
            }
            issuer.mood.send_replace(well([&site.world.issuer]));
        }
        traffic.sees(OPAQUE, FORWARDED).await;
        if sized(true, false) {
            traffic.sees(UNKNOWN_KEY, "token_key_unknown").await;
        }
    })
    .await;
    assert!(failed_fetches(&gate).await > 0.0);
    traffic.reckon(gate).await;
    traffic.assert_no_valid_call_was_refused();
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn an_outage_that_outlasts_the_keys() {
    let mut world = World::new();
    let issuer = Issuer::of(&mut world);
    world.set("/issuers/0", json!({"jwks_max_stale": "3s"}));
    let (mut server, site) = (issuer.start().await, Site::new(world).await);
    let gate = site.start().await;
    let traffic = Traffic::during(&site, async |traffic| {
        for _ in 0..rounds() {
            server.stop().await;
            tokio::join!(until_unready(&gate), traffic.sees(BEARER, "keys_unavailable"));
            server = issuer.start().await;
            traffic.recovers().await;
        }
    })
    .await;
    traffic.reckon(gate).await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn key_rotation() {
    const ROTATED: &str = "a token of the rotating key";
    let mut world = World::new();
    let issuer = Issuer::of(&mut world);
    let (_server, site) = (issuer.start().await, Site::new(world).await);
    let gate = site.start().await;
    let traffic = Traffic::during(&site, async |traffic| {
        for _ in 0..rounds() {
            let key = Arc::new(Signer::generate(Algorithm::Es256).unwrap());
            let call = person().signed_by(Arc::clone(&key));
            issuer.mood.send_replace(well([&site.world.issuer, &key]));
            traffic.allow(ROTATED, call.clone());
            traffic.sees(ROTATED, FORWARDED).await;

            // The gate has this very token cached.
            issuer.mood.send_replace(well([&site.world.issuer]));
            traffic.sees(ROTATED, "token_key_unknown").await;
            traffic.forbid("a token of a withdrawn key", call);
        }
    })
    .await;
    traffic.reckon(gate).await;
    traffic.assert_no_valid_call_was_refused();
}
