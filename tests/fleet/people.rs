//! Approvals, registration and revocation, made on one replica and honoured on the other.

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use toolgate::base::clock::Clock;
use toolgate::base::crypto::Digest;
use toolgate::dev::signer::merged;

use crate::fleet::Fleet;
use crate::support::oauth::{AuthorizationServer, Bound};
use crate::support::servers::exchange;
use crate::support::{Draft, ISSUER, Seen, URL, Wire, World, eventually};
use crate::valkey::Valkey;

const PORTAL: &str = "https://gate.test";

fn world() -> World {
    let mut world = World::new();
    world.set("", json!({"portal": {"url": PORTAL}}));
    world.set("/listen", json!({"portal": "127.0.0.1:0"}));
    world.set("/agents/0", json!({"approvers": ["root"]}));
    world
}

fn admin(fleet: &Fleet) -> String {
    let claims = json!({"sub": "root", "client_id": "portal", "aud": PORTAL});
    Draft::person("stoa.admin").claims(claims).token(&fleet.world, Clock::system().now())
}

async fn post(fleet: &Fleet, index: usize, token: &str, path: &str, body: Value) -> Seen {
    let wire = Wire {
        method: "POST".into(),
        host: "gate.test".into(),
        target: format!("/api/{path}"),
        headers: vec![("authorization".into(), format!("Bearer {token}"))],
        body: body.to_string().into(),
    };
    let connection = TcpStream::connect(fleet.replicas[index].sidecar.portal.unwrap()).await;
    exchange(Box::new(connection.unwrap()), &wire, false).await.unwrap()
}

async fn until_both_say(fleet: &Fleet, verdict: &str, call: impl AsyncFn(usize) -> Seen) {
    for index in 0..fleet.replicas.len() {
        eventually(verdict, async || call(index).await.reason() == verdict).await;
    }
}

fn delete() -> Draft {
    Draft::agent().tool("acme:crm:delete", json!({"id": 7})).header("toolgate-conversation", "chat")
}

/// Sends the call 50 times through each replica at once, and counts those that pass.
async fn race(fleet: &Fleet, draft: Draft) -> usize {
    let seen = join_all((0..100).map(|turn| fleet.send(turn % 2, draft.clone()))).await;
    seen.iter().filter(|seen| seen.upstream.is_some()).count()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Envoy and Valkey: run tests/run"]
async fn a_request_made_on_one_replica_and_approved_on_the_other_passes_once() {
    let mut valkey = Valkey::start("").await;
    let mut fleet = Fleet::start(world(), &valkey).await;
    let ask = async |fleet: &Fleet, index| {
        fleet.send(index, delete()).await.header("x-toolgate-approval").unwrap().to_owned()
    };
    let grant = async |fleet: &Fleet, id: &str, scope| {
        let path = format!("approvals/{id}/grant");
        post(fleet, 1, &admin(fleet), &path, json!({"scope": scope})).await.status
    };
    let id = ask(&fleet, 0).await;
    assert_eq!(ask(&fleet, 1).await, id);
    assert_eq!(grant(&fleet, &id, "once").await, 200);
    valkey.order("SAVE");
    fleet.restart(0).await;
    fleet.ready().await;
    assert_eq!(race(&fleet, delete()).await, 1);

    // The store comes back from a snapshot in which the grant is unspent.
    valkey.restart().await;
    until_both_say(&fleet, "approval_required", async |index| {
        let seen = fleet.send(index, delete()).await;
        assert!(seen.upstream.is_none());
        seen
    })
    .await;

    let id = ask(&fleet, 0).await;
    assert_eq!(grant(&fleet, &id, "session").await, 200);
    assert_eq!(race(&fleet, delete()).await, 100);
    let revoked =
        post(&fleet, 0, &admin(&fleet), &format!("approvals/{id}/revoke"), json!({})).await;
    assert_eq!((revoked.status, race(&fleet, delete()).await), (200, 0));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Envoy and Valkey: run tests/run"]
async fn an_attestation_passes_once_across_replicas() {
    let (valkey, mut world) = (Valkey::start("").await, world());
    let attester = json!({"issuer": "change", "jwks_file": "jwks.json", "tools": ["acme:*:*"]});
    world.set("", json!({"attesters": [attester]}));
    let fleet = Fleet::start(world, &valkey).await;
    let attested = |id: usize| {
        let (signer, now) = (&fleet.world.issuer, Clock::system().now().unix());
        let claims = json!({
            "iss": "change", "aud": URL, "sub": "svc", "client_id": "bot", "tenant": "acme",
            "tool": "acme:crm:delete", "arguments_sha256": Digest::of(br#"{"id":7}"#).to_string(),
            "jti": id.to_string(), "iat": now, "exp": now + 300,
        });
        let header = merged(signer.token_header(), json!({"typ": "attestation+jwt"}));
        delete().header("toolgate-attestation", signer.sign(&header, &claims).unwrap())
    };
    let mut ids = 1..;
    eventually("the new store takes attestations", async || {
        fleet.send(0, attested(ids.next().unwrap())).await.upstream.is_some()
    })
    .await;
    assert_eq!(race(&fleet, attested(0)).await, 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Envoy, Valkey and oidc-provider: run tests/run"]
async fn an_agent_registered_at_a_real_issuer_is_revoked_on_both_and_stays_so() {
    let (mut valkey, mut world) = (Valkey::start("").await, world());
    let config = json!({
        "registration": {"initial_access_token": "initial"},
        "clients": [{"client_id": "cli", "redirect_uris": ["http://127.0.0.1/back"]}],
        "accounts": {"root": {"roles": ["stoa.admin"], "tenant": "acme"}},
    });
    let issuer = AuthorizationServer::start(world.dir.path(), config).await;
    let trusted = json!({"issuer": issuer.issuer, "registration": {"token": "initial"}});
    world.set("", json!({"issuers": [trusted]}));
    let mut fleet = Fleet::start(world, &valkey).await;
    let root = issuer.account_token("cli", "root", PORTAL).await;
    let made = post(&fleet, 0, &root, "agents", json!({"tools": ["acme:crm:search"]})).await.json();
    let client = (made["client_id"].as_str().unwrap(), made["client_secret"].as_str().unwrap());
    let fields = [("grant_type", "client_credentials"), ("resource", URL)];
    let token = issuer.redeem(client, &fields, Bound::Key(&fleet.world.client)).await;
    let call = async |fleet: &Fleet, index| {
        let send = async |nonce: Option<&str>| {
            let wire = Draft::agent().wire_with(&token, &fleet.world, Clock::system().now(), nonce);
            fleet.send_wire(index, &wire).await
        };
        let seen = send(None).await;
        if seen.status == 401 { send(seen.header("dpop-nonce")).await } else { seen }
    };
    until_both_say(&fleet, "forwarded", async |index| call(&fleet, index).await).await;

    assert_eq!(post(&fleet, 1, &root, "revocations", json!({"agent": client.0})).await.status, 201);
    assert_eq!(call(&fleet, 1).await.reason(), "caller_revoked");
    until_both_say(&fleet, "caller_revoked", async |index| call(&fleet, index).await).await;

    // The store loses everything, and so does one of the replicas.
    let forwarded = fleet.upstream.count();
    valkey.restart().await;
    std::fs::remove_dir_all(fleet.world.path("replica-0/state")).unwrap();
    fleet.restart(0).await;
    until_both_say(&fleet, "caller_revoked", async |index| call(&fleet, index).await).await;
    assert_eq!(fleet.upstream.count(), forwarded);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Envoy and Valkey: run tests/run"]
async fn an_agent_taken_out_of_the_config_is_no_person_on_a_new_replica() {
    let valkey = Valkey::start("").await;
    let mut fleet = Fleet::start(world(), &valkey).await;
    eventually("the config's agent is published", async || {
        std::fs::read_to_string(fleet.world.path("replica-1/state/registry.jsonl"))
            .is_ok_and(|journal| journal.contains(ISSUER))
    })
    .await;
    fleet.world.set("", json!({"agents": []}));
    std::fs::remove_dir_all(fleet.world.path("replica-0/state")).unwrap();
    fleet.restart(0).await;
    fleet.ready().await;
    let as_person = Draft::person("stoa.admin").claims(json!({"client_id": "bot"})).dpop(true);
    assert_eq!(fleet.send(0, as_person).await.reason(), "agent_removed");
}
