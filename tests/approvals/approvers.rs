//! Who may answer.

use serde_json::json;
use toolgate::approval::Status;

use crate::desk::{PORTAL, code, desk, try_desk, visitor};
use crate::support::{Draft, Gateway, ISSUER, URL};
use crate::{ONCE, SESSION, alice, ask, delete, in_chat, world};

const PERSON: &str = "stoa.consumer";

/// Those who may not must find no trace of the request, and change nothing.
async fn check(gateway: &Gateway, call: Draft, strangers: Vec<Draft>, approvers: Vec<Draft>) {
    let id = ask(gateway, in_chat(call, "chat")).await;
    let session = desk(gateway, approvers[0].clone()).await.approval(&id).await.unwrap().session;
    for (row, stranger) in strangers.into_iter().enumerate() {
        let desk = desk(gateway, stranger).await;
        assert_eq!(code(desk.approval(&id).await), "approval_unknown", "row {row}");
        assert_eq!(code(desk.decide(&id, ONCE).await), "approval_unknown");
        assert_eq!(code(desk.end_session(&session.as_ref().unwrap().id).await), "approval_unknown");
        assert!(
            desk.approvals(&Status::ALL, None, 10).await.unwrap().iter().all(|own| own.id != id)
        );
    }
    for approver in approvers {
        let waiting = desk(gateway, approver).await.approvals(&[Status::Requested], None, 10).await;
        assert_eq!(waiting.unwrap().iter().filter(|own| own.id == id).count(), 1);
    }
}

#[tokio::test]
async fn only_an_agents_approvers_answer_for_it() {
    let mut world = world();
    let issuer = |name| json!({"issuer": name, "jwks_file": "jwks.json", "tenants": ["acme", "beta"], "require_client": false});
    world.set("/agents/0", json!({"issuer": ISSUER}));
    world.set("", json!({"issuers": [issuer(ISSUER), issuer("other")], "subscriptions": []}));
    let strangers = vec![
        visitor("svc", PERSON),
        visitor("root", "stoa.admin"),
        visitor("carol", "stoa.security"),
        visitor("alice", PERSON).claims(json!({"tenant": "beta"})),
        visitor("alice", PERSON).claims(json!({"tenant": null})),
        visitor("alice", PERSON).claims(json!({"iss": "other"})),
        visitor("alice", PERSON).claims(json!({"client_id": null})),
    ];
    let approvers = vec![
        visitor("alice", PERSON),
        visitor("alice", "stoa.admin").claims(json!({"tenant": "beta"})),
    ];
    check(&Gateway::new(world), delete(json!({})), strangers, approvers).await;
}

#[tokio::test]
async fn a_person_answers_for_their_own_call_but_never_from_the_client_that_made_it() {
    let call = Draft::person(PERSON).tool("acme:crm:merge", json!({}));
    let strangers =
        vec![visitor("bob", PERSON).claims(json!({"client_id": "web"})), visitor("alice", PERSON)];
    check(&Gateway::new(world()), call, strangers, vec![visitor("bob", PERSON)]).await;
}

#[tokio::test]
async fn a_security_officer_needs_another_officer_or_an_admin() {
    let call = Draft::person("stoa.security")
        .claims(json!({"scope": "stoa:security:write"}))
        .tool("stoa_scan_vulnerabilities", json!({}));
    let strangers = vec![
        visitor("bob", "stoa.security"),
        visitor("bob", "stoa.admin"),
        visitor("carol", "stoa.product_owner"),
        visitor("carol", "stoa.security").claims(json!({"tenant": "beta"})),
    ];
    let approvers = vec![
        visitor("carol", "stoa.security"),
        visitor("root", "stoa.admin").claims(json!({"tenant": null})),
    ];
    check(&Gateway::new(world()), call, strangers, approvers).await;
}

#[tokio::test]
async fn the_portal_takes_only_a_persons_token_for_itself() {
    let mut world = world();
    world.set("/issuers/0", json!({"audiences": ["api://shared"], "tenants": ["acme"]}));
    let gateway = Gateway::new(world);
    let with = |claims| visitor("alice", PERSON).claims(claims);
    let rows = [
        (with(json!({"aud": format!("{PORTAL}/")})), "ok"),
        (with(json!({})).dpop(true), "ok"),
        (with(json!({})).dpop(true).without("dpop"), "proof_missing"),
        (with(json!({"aud": URL})), "token_audience_mismatch"),
        (with(json!({"aud": "api://shared"})), "token_audience_mismatch"),
        (with(json!({"tenant": "beta"})), "tenant_mismatch"),
        (with(json!({"client_id": "bot"})).dpop(true), "portal_forbids_agents"),
        (with(json!({"roles": ["stoa.admin", "stoa.agent"]})).dpop(true), "portal_forbids_agents"),
    ];
    for (row, (visitor, expected)) in rows.into_iter().enumerate() {
        assert_eq!(code(try_desk(&gateway, visitor).await), expected, "row {row}");
    }
}

#[tokio::test]
async fn someone_taken_off_the_approvers_can_no_longer_answer() {
    let mut gateway = Gateway::new(world());
    let id = ask(&gateway, in_chat(delete(json!({})), "chat")).await;
    gateway.world.set("/agents/0", json!({"approvers": ["carol"]}));
    gateway.reload();
    assert_eq!(code(alice(&gateway).await.decide(&id, SESSION).await), "approval_unknown");
}

#[tokio::test]
async fn a_grant_falls_with_its_approver() {
    let call = || in_chat(delete(json!({})), "chat");
    for is_revoked in [false, true] {
        let mut gateway = Gateway::new(world());
        let id = ask(&gateway, call()).await;
        alice(&gateway).await.decide(&id, SESSION).await.unwrap();
        gateway.world.set("/agents/0", json!({"approvers": ["carol", "alice"]}));
        gateway.reload();
        assert_eq!(gateway.reason(call()).await, "forwarded");
        if is_revoked {
            let what = serde_json::from_value(json!({"subject": "alice"})).unwrap();
            desk(&gateway, visitor("root", "stoa.admin")).await.revoke(what).await.unwrap();
        } else {
            gateway.world.set("/agents/0", json!({"approvers": ["carol"]}));
            gateway.reload();
        }
        assert_ne!(ask(&gateway, call()).await, id);
        let line = &crate::desk::changes(&gateway, "approval")[2];
        assert_eq!([&line["approval_id"], &line["status"]], [&json!(id), &json!("revoked")]);
    }
}

#[tokio::test]
async fn a_listed_approvers_yes_to_their_own_call_falls_once_it_takes_anothers() {
    let mut gateway = Gateway::new(world());
    let for_alice = json!({"sub": "alice", "roles": ["stoa.product_owner"], "teams": ["sales"]});
    let call = || in_chat(delete(json!({})), "chat").claims(for_alice.clone());
    let id = ask(&gateway, call()).await;
    alice(&gateway).await.decide(&id, SESSION).await.unwrap();
    assert_eq!(gateway.reason(call()).await, "forwarded");
    gateway.world.set("", json!({"personas": {"stoa.product_owner": {"approve_changes": true}}}));
    gateway.reload();
    assert_ne!(ask(&gateway, call()).await, id);
}

#[tokio::test]
async fn a_grant_does_not_pass_to_a_namesake_at_another_issuer() {
    let mut world = world();
    let issuer = |name| json!({"issuer": name, "jwks_file": "jwks.json", "tenants": ["acme"]});
    world.set("/agents/0", json!({"issuer": ISSUER, "approvers": null}));
    world.set("", json!({"issuers": [issuer(ISSUER), issuer("other")], "subscriptions": []}));
    world.set("", json!({"personas": {"stoa.product_owner": {"approve_changes": true}}}));
    let mut gateway = Gateway::new(world);
    let for_bob = json!({"sub": "bob", "roles": ["stoa.product_owner"], "teams": ["sales"]});
    let call = || in_chat(delete(json!({})), "chat").claims(for_bob.clone());
    let id = ask(&gateway, call()).await;
    let namesake = visitor("alice", "stoa.product_owner").claims(json!({"iss": "other"}));
    desk(&gateway, namesake).await.decide(&id, SESSION).await.unwrap();
    assert_eq!(gateway.reason(call()).await, "forwarded");
    gateway.world.set("/agents/0", json!({"approvers": ["alice"]}));
    gateway.reload();
    assert_ne!(ask(&gateway, call()).await, id);
}
