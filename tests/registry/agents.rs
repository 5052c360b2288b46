//! Registration at the gate, against an issuer whose faults the test chooses.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering};

use serde_json::{Value, json};
use toolgate::denial::Denial;
use toolgate::dev::signer::merged;
use toolgate::gate::Agent;

use crate::desk::{changes, code, desk};
use crate::support::servers::Recorder;
use crate::support::verdicts::{FORWARDED, expect};
use crate::support::{Draft, Gateway, ISSUER};
use crate::{admin, officer, owner, world};

struct Rig {
    gateway: Gateway,
    issuer: Recorder,
    /// 0, or the status that the issuer fails with.
    fault: Arc<AtomicU16>,
}

impl Rig {
    /// The issuer calls each client `made`, and replaces its token at every answer.
    async fn start() -> Self {
        let (fault, tokens) = (Arc::new(AtomicU16::new(0)), AtomicUsize::new(0));
        let (failing, address) = (Arc::clone(&fault), Arc::new(std::sync::OnceLock::new()));
        let own = Arc::clone(&address);
        let issuer = Recorder::start(move |wire| {
            let current = format!("Bearer {}", tokens.load(Ordering::Relaxed));
            match (failing.load(Ordering::Relaxed), &*wire.method) {
                (0, "POST") => assert_eq!(wire.header("authorization"), "Bearer initial"),
                (0, _) if wire.header("authorization") != current => return (401, String::new()),
                (0, "DELETE") => return (204, String::new()),
                (0, _) => {}
                (status, _) => return (status, json!({"error": "invalid_redirect_uri"}).to_string()),
            }
            let by_hand = json!({"client_name": "Helper", "contacts": ["ops"], "scope": "openid", "client_id_issued_at": 1});
            let described = serde_json::from_slice(&wire.body).unwrap_or(by_hand);
            if described["client_name"] == "refused" {
                return (403, String::new());
            }
            let means = json!({
                "client_id": "made", "client_secret": "s3cret",
                "registration_client_uri": format!("http://{}/reg/made", own.get().unwrap()),
                "registration_access_token": (tokens.fetch_add(1, Ordering::Relaxed) + 1).to_string(),
            });
            (200, merged(described, means).to_string())
        })
        .await;
        address.set(issuer.address).unwrap();
        let mut world = world();
        let registration =
            json!({"endpoint": format!("http://{}/reg", issuer.address), "token_file": "token"});
        world.write("token", "initial\r\n");
        world.set("/issuers/0", json!({"allow_http": true, "registration": registration}));
        let other = json!({"tenant": "acme", "name": "hr", "team": "people", "tools": {"search": {}}, "resources": ["crm://customers/1*/pay"]});
        world.set("/catalog/apis/0", json!({"resources": ["crm://customers/*", "crm://customers/*/*y", "crm://customers/2/report"]}));
        world.write("more.yaml", json!([other]).to_string());
        world.set("/catalog", json!({"include": ["more.yaml"]}));
        Self { gateway: Gateway::new(world), issuer, fault }
    }

    async fn register(&self, by: Draft, changes: Value) -> Result<Agent, Denial> {
        desk(&self.gateway, by).await.register_agent(application(changes)).await
    }

    /// The method and the body of each request to the issuer.
    fn asked(&self) -> Vec<(String, Value)> {
        let requests = self.issuer.requests.lock().unwrap();
        let body = |bytes| serde_json::from_slice(bytes).unwrap_or_default();
        requests.iter().map(|wire| (wire.method.clone(), body(&wire.body))).collect()
    }
}

fn application(changes: Value) -> toolgate::gate::Application {
    serde_json::from_value(merged(json!({"tools": ["acme:crm:search"]}), changes)).unwrap()
}

/// A token by client credentials, which carries no role.
fn made() -> Draft {
    Draft::agent()
        .claims(json!({"client_id": "made", "sub": "made", "roles": null, "tenant": null}))
}

fn refund(draft: Draft) -> Draft {
    draft.tool("acme:crm:refund", json!({}))
}

#[tokio::test]
async fn an_owner_registers_updates_and_removes_an_agent_whose_client_stays_refused() {
    let rig = Rig::start().await;
    let asked = json!({"client_name": "Helper", "roles": ["stoa.admin"], "dpop_bound_access_tokens": false});
    let agent = rig.register(owner(), asked).await.unwrap();
    assert_eq!(agent.described["client_secret"], "s3cret");
    assert!(!agent.described.contains_key("registration_access_token"));
    let expected = json!({
        "client_name": "Helper", "grant_types": ["client_credentials"], "response_types": [],
        "dpop_bound_access_tokens": true,
    });
    assert_eq!(rig.asked(), [("POST".into(), expected)]);
    let Rig { gateway, issuer: _issuer, .. } = rig;
    let token = made().token(&gateway.world, gateway.clock.now());
    let cached = async |gateway: &Gateway, draft: Draft| {
        let wire = draft.wire_with(&token, &gateway.world, gateway.clock.now(), None);
        gateway.send_wire(&wire).await.reason().to_owned()
    };
    assert_eq!(cached(&gateway, made()).await, FORWARDED);
    assert_eq!(cached(&gateway, refund(made())).await, "not_whitelisted");
    assert_eq!(gateway.reason(made().dpop(false)).await, "token_unbound");

    let olga = desk(&gateway, owner()).await;
    assert_eq!(olga.agent("made").await.unwrap().described.get("client_secret"), None);
    olga.update_agent("made", application(json!({"tools": ["acme:crm:refund"]}))).await.unwrap();
    assert_eq!(cached(&gateway, made()).await, "not_whitelisted");
    assert_eq!(cached(&gateway, refund(made())).await, FORWARDED);
    let stranger = desk(&gateway, owner().claims(json!({"teams": ["people"]}))).await;
    assert_eq!((stranger.agents().unwrap().len(), olga.agents().unwrap().len()), (0, 1));
    assert_eq!(code(stranger.remove_agent("made").await), "entry_unknown");
    olga.remove_agent("made").await.unwrap();
    assert_eq!(cached(&gateway, refund(made())).await, "agent_removed");
    assert_eq!(code(olga.release_agent("made", None).await), "role_forbids");
    drop((olga, stranger));

    let gateway = gateway.restart().await;
    let as_person = Draft::person("stoa.consumer").claims(json!({"client_id": "made"})).dpop(true);
    assert_eq!(gateway.reason(as_person.clone()).await, "agent_removed");
    desk(&gateway, admin()).await.release_agent("made", None).await.unwrap();
    assert_eq!(gateway.reason(as_person).await, FORWARDED);
    let statuses = changes(&gateway, "agent").into_iter().map(|line| line["status"].clone());
    assert_eq!(Value::from_iter(statuses), json!(["registered", "updated", "removed", "released"]));
    assert!(
        !(gateway.world.read("audit.jsonl") + &gateway.world.read("state/registry.jsonl"))
            .contains("s3cret")
    );
}

#[tokio::test]
#[rustfmt::skip]
async fn nobody_hands_out_more_than_they_hold() {
    let rig = Rig::start().await;
    let (refused, invalid) = ("handout_refused", "invalid_client_metadata");
    let tools = |entry: &str| json!({"tools": ["acme:crm:search", entry]});
    for (by, changes, expected) in [
        (officer(), json!({}), "role_forbids"),
        (owner().claims(json!({"roles": ["stoa.developer"]})), json!({}), "role_forbids"),
        (owner(), json!({"client_id": "web"}), "role_forbids"),
        (owner(), json!({"issuer": "other"}), "role_forbids"),
        (owner(), tools("acme:hr:search"), refused),
        (owner(), tools("acme:*:search"), refused),
        (owner(), tools("acme:c*:search"), refused),
        (owner(), tools("*://customers/*"), refused),
        (owner(), tools("crm://customers/*0/p*y"), refused),
        (owner(), tools("crm://customers/*/report"), refused),
        (owner(), tools("stoa_list_apis"), refused),
        (owner(), tools("acme:crm:export"), refused),
        (owner(), tools("acme:crm:*"), refused),
        (owner(), json!({"tenant": "beta", "tools": ["beta:hr:salaries"]}), refused),
        (owner(), json!({"binding": "optional"}), refused),
        (owner(), json!({"grant_types": ["client_credentials", "password"]}), refused),
        (owner(), json!({"grant_types": "password"}), refused),
        (admin(), json!({"token_endpoint_auth_method": "none"}), invalid),
        (owner(), json!({"scope": "stoa:platform:write"}), refused),
        (owner().claims(json!({"scope": "stoa:platform:write"})), json!({"scope": "stoa:platform:write"}), refused),
        (owner(), tools("beta:hr:salaries"), invalid),
        (admin(), tools("beta:hr:salaries"), invalid),
        (admin(), tools("acme:crm:serach"), invalid),
        (admin(), json!({"tools": null, "tool": ["acme:crm:search"]}), invalid),
        (admin(), json!({"approvers": [" alice"]}), invalid),
        (admin(), json!({"client_id": ""}), invalid),
        (admin(), json!({"client_id": "portal"}), invalid),
        (admin(), json!({"client_name": "x".repeat(16 << 10)}), invalid),
        (admin().claims(json!({"tenant": null})), json!({}), invalid),
        (admin(), json!({"client_id": "bot"}), "agent_configured"),
    ] {
        assert_eq!(code(rig.register(by, changes.clone()).await), expected, "{changes}");
    }
    assert_eq!(rig.asked(), []);
    let holder = owner().claims(json!({"scope": "crm:export"}));
    let all = json!({"tools": ["acme:crm:*", "crm://customers/*"], "scope": "crm:export"});
    assert_eq!(code(rig.register(holder, all).await), "ok");
    let generous = made().claims(json!({"scope": "crm:export stoa:security:write"}));
    assert_eq!(rig.gateway.send(generous).await.told("x-toolgate-scopes"), Some("crm:export"));
    let widened = application(tools("acme:hr:search"));
    assert_eq!(code(desk(&rig.gateway, owner()).await.update_agent("made", widened).await), refused);
}

#[tokio::test]
async fn an_update_keeps_what_was_set_at_the_issuer() {
    let rig = Rig::start().await;
    rig.register(owner(), json!({"client_name": "Helper"})).await.unwrap();
    let olga = desk(&rig.gateway, owner()).await;
    // The read before it replaces the issuer's token, which must outlive the refusal.
    let refused = olga.update_agent("made", application(json!({"client_name": "refused"}))).await;
    assert_eq!(code(refused), "issuer_unavailable");
    olga.update_agent("made", application(json!({}))).await.unwrap();
    let expected = json!({
        "client_id": "made", "contacts": ["ops"], "grant_types": ["client_credentials"],
        "response_types": [], "dpop_bound_access_tokens": true, "scope": "openid",
    });
    assert_eq!(rig.asked().pop(), Some(("PUT".into(), expected)));
    // As a client does that sends back what it read.
    for (scope, verdict) in [("openid", "ok"), ("openid crm:export", "handout_refused")] {
        let updated = olga.update_agent("made", application(json!({"scope": scope}))).await;
        assert_eq!(code(updated), verdict);
    }
}

#[tokio::test]
async fn a_client_that_gets_client_credentials_later_acts_for_itself() {
    let rig = Rig::start().await;
    rig.register(owner(), json!({"redirect_uris": ["https://app.test"]})).await.unwrap();
    assert_eq!(rig.gateway.reason(made()).await, "persona_missing");
    let grants = application(json!({"grant_types": ["client_credentials", "refresh_token"]}));
    desk(&rig.gateway, owner()).await.update_agent("made", grants).await.unwrap();
    assert_eq!(rig.gateway.reason(made()).await, FORWARDED);
}

#[tokio::test]
async fn an_agent_is_narrowed_and_removed_even_if_its_issuer_refuses_for_good() {
    for status in [401, 403, 405] {
        let rig = Rig::start().await;
        let olga = desk(&rig.gateway, owner()).await;
        assert!(rig.register(owner(), json!({})).await.unwrap().is_managed);
        rig.fault.store(status, Ordering::Relaxed);
        let other = application(json!({"tools": ["acme:crm:refund"]}));
        assert!(!olga.update_agent("made", other).await.unwrap().is_managed);
        assert_eq!(rig.gateway.reason(made()).await, "not_whitelisted");
        olga.remove_agent("made").await.unwrap();
        assert_eq!(rig.gateway.reason(refund(made())).await, "agent_removed");
    }
}

#[tokio::test]
async fn when_either_half_fails_nothing_is_left_half_made() {
    let rig = Rig::start().await;
    let root = desk(&rig.gateway, admin()).await;
    let unavailable = "issuer_unavailable";
    for (status, expected) in
        [(400, "invalid_redirect_uri"), (500, unavailable), (200, unavailable)]
    {
        rig.fault.store(status, Ordering::Relaxed);
        assert_eq!(code(rig.register(admin(), json!({})).await), expected);
    }
    rig.fault.store(0, Ordering::Relaxed);
    // Another process holds the journal.
    let lock = std::fs::File::create(rig.gateway.world.path("state/registry.lock")).unwrap();
    lock.lock().unwrap();
    assert_eq!(code(rig.register(admin(), json!({})).await), "store_unavailable");
    assert_eq!(rig.asked().last().unwrap().0, "DELETE");
    assert_eq!(root.agents().unwrap().len(), 0);
    drop(lock);

    rig.register(admin(), json!({})).await.unwrap();
    rig.fault.store(503, Ordering::Relaxed);
    let widened = application(json!({"tools": ["acme:crm:*"]}));
    let denial = root.update_agent("made", widened).await.err().unwrap();
    assert!(denial.to_string().contains("`https://idp.test`: status 503"), "{denial}");
    assert_eq!(code(root.remove_agent("made").await), "issuer_unavailable");
    expect(&rig.gateway, [(made(), FORWARDED), (refund(made()), "not_whitelisted")]).await;

    // An issuer that hands out a known id must not cost that client its registration.
    rig.fault.store(0, Ordering::Relaxed);
    assert_eq!(
        code(rig.register(owner(), json!({"tools": ["acme:crm:refund"]})).await),
        "agent_exists"
    );
    assert_eq!(rig.asked().last().unwrap().0, "POST");
    assert_eq!(rig.gateway.reason(made()).await, FORWARDED);
}

#[tokio::test]
async fn an_admin_registers_an_existing_client_and_the_config_keeps_its_own() {
    let mut gateway = Gateway::new(world());
    let register = async |gateway: &Gateway, changes| {
        code(desk(gateway, admin()).await.register_agent(application(changes)).await)
    };
    assert_eq!(register(&gateway, json!({})).await, "invalid_client_metadata");
    let existing = json!({"client_id": "made", "subject": "made"});
    assert_eq!(register(&gateway, existing.clone()).await, "ok");
    assert_eq!(register(&gateway, existing).await, "agent_exists");
    assert_eq!(gateway.reason(made()).await, FORWARDED);
    let root = desk(&gateway, admin()).await;
    assert_eq!(code(root.release_agent("made", None).await), "agent_exists");
    assert_eq!(code(root.release_agent("web", None).await), "entry_unknown");
    assert_eq!(code(root.update_agent("bot", application(json!({}))).await), "agent_configured");
    assert_eq!(code(root.remove_agent("bot").await), "agent_configured");
    assert_eq!(code(root.release_agent("bot", None).await), "agent_configured");

    // Once the config has had it, its registration does not come back.
    let agents = ["bot", "made"].map(|client| json!({"client_id": client, "tenant": "acme"}));
    gateway.world.set("", json!({"agents": agents}));
    gateway.reload();
    gateway.world.set("", json!({"agents": []}));
    gateway.reload();
    gateway.gate.publish_agents().await;
    assert_eq!(gateway.reason(made()).await, "agent_removed");

    // A release does not outlive the client's return to the config.
    let as_person = Draft::person("stoa.consumer").claims(json!({"client_id": "bot"})).dpop(true);
    for _ in 0..2 {
        gateway.world.set("", json!({"agents": []}));
        gateway.reload();
        gateway.gate.publish_agents().await;
        assert_eq!(gateway.reason(as_person.clone()).await, "agent_removed");
        desk(&gateway, admin()).await.release_agent("bot", None).await.unwrap();
        assert_eq!(gateway.reason(as_person.clone()).await, FORWARDED);
        gateway.world.set("", json!({"agents": [{"client_id": "bot", "tenant": "acme"}]}));
        gateway.reload();
    }
}

#[tokio::test]
async fn a_configured_agent_is_not_taken_over_and_is_hidden_from_other_tenants() {
    let mut rig = Rig::start().await;
    rig.gateway.world.set("", json!({"agents": [{"client_id": "made", "tenant": "beta"}]}));
    rig.gateway.reload();
    assert_eq!(code(rig.register(owner(), json!({})).await), "agent_exists");
    assert_eq!(code(desk(&rig.gateway, owner()).await.remove_agent("made").await), "entry_unknown");
}

#[tokio::test]
async fn an_update_cannot_name_another_client_or_issuer() {
    let rig = Rig::start().await;
    rig.register(admin(), json!({})).await.unwrap();
    let root = desk(&rig.gateway, admin()).await;
    for (changes, expected) in [
        (json!({"client_id": "made", "issuer": ISSUER}), "ok"),
        (json!({"client_id": "other"}), "invalid_client_metadata"),
        (json!({"issuer": "other"}), "invalid_client_metadata"),
    ] {
        assert_eq!(code(root.update_agent("made", application(changes)).await), expected);
    }
}

#[tokio::test]
async fn an_admin_who_is_revoked_in_a_tenant_registers_no_agent_there() {
    let rig = Rig::start().await;
    let what = serde_json::from_value(json!({"subject": "root"})).unwrap();
    let of_beta = desk(&rig.gateway, officer().claims(json!({"tenant": "beta"}))).await;
    of_beta.revoke(what).await.unwrap();
    let in_beta = json!({"tenant": "beta", "tools": ["beta:hr:salaries"]});
    assert_eq!(code(rig.register(admin(), in_beta).await), "handout_refused");
    assert_eq!(code(rig.register(admin(), json!({})).await), "ok");
}

#[tokio::test]
async fn the_config_outranks_a_registration_and_ends_it_even_after_a_failed_write() {
    let gateway = Gateway::new(world());
    let existing = application(json!({"client_id": "made", "subject": "made"}));
    desk(&gateway, admin()).await.register_agent(existing).await.unwrap();
    let mut gateway = gateway.restart().await;
    let configured = json!({"client_id": "made", "subject": "made", "tenant": "acme"});
    gateway.world.set("", json!({"agents": [configured]}));
    gateway.reload();
    assert_eq!(gateway.reason(made()).await, "not_whitelisted");

    // Another process holds the journal.
    let lock = std::fs::File::create(gateway.world.path("state/registry.lock")).unwrap();
    lock.try_lock().unwrap();
    gateway.gate.publish_agents().await;
    drop(lock);
    gateway.world.set("", json!({"agents": []}));
    gateway.reload();
    gateway.gate.publish_agents().await;
    assert_eq!(gateway.reason(made()).await, "agent_removed");
}

#[tokio::test]
async fn an_update_that_names_no_tenant_leaves_the_agent_in_its_own() {
    let rig = Rig::start().await;
    let in_beta = json!({"tenant": "beta", "tools": ["stoa_list_apis"]});
    rig.register(admin(), in_beta).await.unwrap();
    let root = desk(&rig.gateway, admin()).await;
    root.update_agent("made", application(json!({"tools": ["stoa_*"]}))).await.unwrap();
    let list = |tenant| made().tool("stoa_list_apis", json!({"tenant_id": tenant}));
    expect(&rig.gateway, [(list("beta"), FORWARDED), (list("acme"), "target_unknown")]).await;
}
