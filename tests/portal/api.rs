use serde_json::{Value, json};

use crate::assert_has;
use crate::desk::{PORTAL, changes, visitor};
use crate::site::{Site, alice, delete, world};
use crate::support::{Draft, ISSUER, Seen, URL};

const ONCE: &str = r#"grant {"scope": "once"}"#;
const SESSION: &str = r#"grant {"scope": "session"}"#;

async fn answer(site: &Site, who: Draft, id: &str, answer: &str) -> Seen {
    site.api(who, &format!("POST /approvals/{id}/{answer}")).await
}

fn ids(listed: &Value) -> Vec<&str> {
    listed["approvals"].as_array().unwrap().iter().map(|own| own["id"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn a_grant_lets_the_call_through_once_and_is_audited() {
    let (site, call) = (Site::new(world()), delete(json!({"id": 7})));
    let id = site.ask(call.clone()).await;
    let listed = site.api(alice(), "GET /approvals").await.json();
    let shown = &listed["approvals"][0];
    let expected = json!({
        "id": id, "url": format!("{PORTAL}/approvals/{id}"), "status": "requested",
        "caller": {"issuer": ISSUER, "subject": "svc", "client": "bot", "tenant": "acme", "agent": true, "acts_alone": true},
        "server": URL, "method": "tools/call", "tool": "acme:crm:delete", "effect": "destructive",
        "title": null, "sentence": null, "arguments": {"id": 7}, "input_responses": null,
        "arguments_sha256": toolgate::base::crypto::Digest::of(br#"{"id":7}"#).to_string(),
        "offered": ["once", "session"], "scope": null,
        "session": {"id": shown["session"]["id"], "name": "bot since 2027-01-15T08:00:01Z", "expires_at": "2027-01-15T08:30:01Z"},
        "requested_at": "2027-01-15T08:00:01Z", "changed_at": "2027-01-15T08:00:01Z",
        "expires_at": "2027-01-15T08:05:01Z", "answered_by": null, "outcome": null,
    });
    assert_eq!(listed, json!({"approvals": [expected], "next": null}));

    // Nothing in an answer counts but its scope.
    let other = r#"grant {"scope": "once", "arguments": {"id": 8}, "tool": "acme:crm:merge"}"#;
    let granted = answer(&site, alice(), &id, other).await.json();
    assert_eq!([&granted["status"], &granted["answered_by"]], ["granted", "alice"]);
    assert_eq!(site.gateway.reason(delete(json!({"id": 8}))).await, "approval_required");
    assert_eq!(site.gateway.reason(call.clone()).await, "forwarded");
    assert_eq!(site.status(&id).await, "consumed");
    assert_ne!(site.ask(call).await, id);
    assert_eq!(changes(&site.gateway, "approval")[1]["by"]["subject"], "alice");
}

#[tokio::test]
async fn denying_revoking_and_ending_a_session_stop_the_call() {
    let site = Site::new(world());
    let [denied, revoked, ended] = [1, 2, 3].map(|id| delete(json!({"id": id})));
    let id = site.ask(denied.clone()).await;
    assert_eq!(answer(&site, alice(), &id, "deny").await.json()["status"], "denied");
    assert_eq!(site.gateway.reason(denied).await, "approval_denied");

    let id = site.ask(revoked.clone()).await;
    answer(&site, alice(), &id, SESSION).await;
    assert_eq!(site.gateway.reason(revoked.clone()).await, "forwarded");
    assert_eq!(answer(&site, alice(), &id, "revoke").await.json()["status"], "revoked");

    let id = site.ask(ended.clone()).await;
    let granted = answer(&site, alice(), &id, SESSION).await.json();
    let end = format!("DELETE /sessions/{}", granted["session"]["id"].as_str().unwrap());
    assert_eq!(site.api(visitor("bob", "stoa.consumer"), &end).await.reason(), "approval_unknown");
    assert_eq!(site.gateway.reason(ended.clone()).await, "forwarded");
    assert_eq!(ids(&site.api(alice(), &end).await.json()), [&id]);
    assert_eq!(site.api(alice(), &end).await.reason(), "approval_unknown");
    for call in [revoked, ended] {
        assert_eq!(site.gateway.reason(call).await, "approval_required");
    }
}

#[tokio::test]
async fn a_bad_answer_changes_nothing_and_says_why() {
    let site = Site::new(world());
    let id = site.ask(delete(json!({})).without("toolgate-conversation")).await;
    let huge = format!(r#"grant {{"scope": "{}"}}"#, "o".repeat(300_000));
    for (line, status, reason, cause) in [
        (r#"grant {"scope": "always"}"#, 400, "scope_not_offered", "`always`"),
        (SESSION, 400, "scope_not_offered", "`session`"),
        ("grant", 400, "request_invalid", "the body"),
        ("grant {}", 400, "request_invalid", "missing field `scope`"),
        (r#"grant ["once"]"#, 400, "request_invalid", "JSON object"),
        (r#"grant {"scope": "once", "scope": "once"}"#, 400, "request_invalid", "twice"),
        (&huge, 413, "body_too_large", "256 KiB"),
        ("revoke", 409, "approval_settled", "`requested`"),
        ("approve", 404, "route_unknown", "nothing at"),
    ] {
        let seen = answer(&site, alice(), &id, line).await;
        assert_eq!((seen.status, seen.reason()), (status, reason), "{line:.80}");
        assert_eq!(seen.header("content-type"), Some("application/problem+json"));
        assert_has(&seen.message(), cause);
    }
    for (who, reason) in [
        (visitor("bob", "stoa.consumer"), "approval_unknown"),
        (alice().claims(json!({"tenant": "beta"})), "approval_unknown"),
        (alice().claims(json!({"client_id": "bot"})).dpop(true), "portal_forbids_agents"),
        (alice().claims(json!({"aud": URL})), "token_audience_mismatch"),
        (alice().time("exp", -1), "token_expired"),
        (alice().without("authorization"), "token_missing"),
        (alice().dpop(true).proof(json!({"htm": "GET"})), "proof_method_mismatch"),
    ] {
        let seen = answer(&site, who, &id, ONCE).await;
        assert_eq!(seen.reason(), reason);
        assert_eq!(seen.all("www-authenticate").len(), if seen.status == 401 { 2 } else { 0 });
    }
    assert_eq!(site.status(&id).await, "requested");

    assert_eq!(answer(&site, alice().dpop(true), &id, ONCE).await.status, 200);
    for repeated in [ONCE, "deny"] {
        assert_has(&answer(&site, alice(), &id, repeated).await.message(), "`granted`");
    }
    let late = site.ask(delete(json!({"id": 2}))).await;
    site.gateway.clock.step(300);
    assert_has(&answer(&site, alice(), &late, ONCE).await.message(), "`expired`");
    assert_eq!(changes(&site.gateway, "approval").len(), 3);
}

#[tokio::test]
async fn lists_are_filtered_and_paged() {
    let (site, mut asked) = (Site::new(world()), Vec::new());
    for id in 0..5 {
        asked.insert(0, site.ask(delete(json!({"id": id}))).await);
    }
    let list = async |query: &str| site.api(alice(), &format!("GET /approvals?{query}")).await;
    let first = list("limit=3").await.json();
    let rest = list(&format!("limit=2&before={}", first["next"].as_str().unwrap())).await.json();
    assert_eq!([ids(&first), ids(&rest)].concat(), asked);
    assert_eq!(rest["next"], Value::Null);

    answer(&site, alice(), &asked[2], "deny").await;
    assert_eq!(ids(&list("status=granted,denied&status=denied").await.json()), [&asked[2]]);
    let others = site.api(visitor("bob", "stoa.consumer"), "GET /approvals").await.json();
    assert_eq!(others["approvals"], json!([]));
    for query in ["status=pending", "state=denied", "limit=0", "limit=201", "before=noon"] {
        assert_eq!(list(query).await.reason(), "request_invalid", "{query}");
    }
}

#[tokio::test]
async fn arguments_keep_their_digits_and_large_ones_come_singly() {
    let site = Site::new(world());
    let body = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"acme:crm:delete","arguments":{"id":123456789012345678901234567}}}"#;
    let id = site.ask(Draft::agent().body(body)).await;
    let shown = site.api(alice(), &format!("GET /approvals/{id}")).await;
    assert_has(&shown.body, r#"{"id":123456789012345678901234567}"#);

    let large = json!({"note": "n".repeat(100_000)});
    let id = site.ask(delete(large.clone())).await;
    assert_eq!(
        site.api(alice(), "GET /approvals").await.json()["approvals"][0]["arguments"],
        Value::Null
    );
    assert_eq!(site.api(alice(), &format!("GET /approvals/{id}")).await.json()["arguments"], large);
}

#[tokio::test]
async fn a_path_prefix_may_be_passed_on_or_taken_off() {
    let (mut world, url) = (world(), "https://gate.test/tool/gate");
    world.set("/portal", json!({"url": format!("{url}/")}));
    let (site, who) = (Site::new(world), alice().claims(json!({"aud": url})).dpop(true));
    let id = site.ask(delete(json!({}))).await;
    let stripped = who.clone().edit(|wire| wire.target = wire.target.replace("/tool/gate", ""));
    for who in [who, stripped] {
        let listed = site.api(who, "GET /approvals").await.json();
        assert_eq!(listed["approvals"][0]["url"], format!("{url}/approvals/{id}"));
    }
}

#[tokio::test]
async fn after_the_approvers_change_both_old_and_new_can_take_away_but_not_give() {
    let (mut site, carol) = (Site::new(world()), visitor("carol", "stoa.consumer"));
    let mut asked = Vec::new();
    for id in 0..4 {
        asked.push(site.ask(delete(json!({"id": id}))).await);
    }
    for id in &asked[..2] {
        assert_eq!(answer(&site, alice(), id, SESSION).await.status, 200);
    }
    assert_eq!(
        answer(&site, carol.clone(), &asked[0], "revoke").await.reason(),
        "approval_unknown"
    );
    site.gateway.world.set("/agents/0", json!({"approvers": ["carol"]}));
    site.gateway.reload();
    for (index, who) in [alice(), carol].into_iter().enumerate() {
        let (granted, waiting) = (&asked[index], &asked[index + 2]);
        assert_eq!(answer(&site, who.clone(), granted, "revoke").await.json()["status"], "revoked");
        assert_has(&answer(&site, who.clone(), waiting, ONCE).await.message(), "have changed");
        assert_eq!(answer(&site, who, waiting, "deny").await.json()["status"], "denied");
    }
}
