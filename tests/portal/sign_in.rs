use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use toolgate::base::clock::Clock;
use toolgate::base::crypto::Digest;

use crate::assert_has;
use crate::desk::{PORTAL, visitor};
use crate::site::{Site, alice, delete, listener, world};
use crate::support::{Draft, Gateway, URL, eventually};
use crate::tab::{Issuer, Tab, fields};
use crate::valkey::Valkey;

async fn start(sign_in: serde_json::Value) -> (Site, Issuer) {
    let (issuer, world) = Issuer::start(sign_in).await;
    (Site::new(world), issuer)
}

#[tokio::test]
async fn a_link_leads_through_the_issuer_and_back_to_its_request() {
    let (site, issuer) = start(json!({})).await;
    let page = format!("/approvals/{}", site.ask(issuer.own(delete(json!({})))).await);
    let mut tab = Tab::new(&site, &issuer);
    // A second tab does not spoil the first.
    let (asked, second) = (tab.begin(&page).await, tab.begin("/").await);
    assert_ne!(asked["state"], second["state"]);
    assert_eq!(issuer.server.count(), 2, "the endpoints are remembered");
    let callback = format!("{PORTAL}/callback");
    for (name, value) in [
        ("realm", "a"),
        ("response_type", "code"),
        ("scope", "openid profile"),
        ("resource", PORTAL),
        ("redirect_uri", &callback),
        ("code_challenge_method", "S256"),
    ] {
        assert_eq!(asked[name], value);
    }

    tab.prepare(&asked, alice(), json!({}));
    let back = tab.come_back(&asked, &format!("code=c&iss={}", issuer.url)).await;
    assert_eq!(back.header("location").unwrap(), format!("{PORTAL}{page}"));
    let cookie = *back.all("set-cookie").last().unwrap();
    assert!(cookie.starts_with("__Host-toolgate-visitor"), "{cookie}");
    assert_has(cookie, "HttpOnly; SameSite=Lax; Secure; Path=/; Max-Age=600");
    let sent = fields(issuer.last_request().body);
    assert_eq!(Digest::of(sent["code_verifier"].as_bytes()).to_string(), asked["code_challenge"]);
    assert_eq!([&sent["client_id"], &sent["resource"]], ["portal", PORTAL]);
    assert_has(&tab.get(&page).await.body, "alice@acme.test");
    assert_eq!(tab.come_back(&asked, "code=c").await.reason(), "sign_in_failed");
    assert_eq!(tab.get("/api/approvals").await.reason(), "token_missing");
}

#[tokio::test]
async fn an_issuers_answer_may_have_256_kib() {
    let (site, issuer) = start(json!({})).await;
    for (kib, status, reason) in [(250, 303, None), (256, 503, Some("issuer_unavailable"))] {
        let mut tab = Tab::new(&site, &issuer);
        let asked = tab.begin("/approvals").await;
        tab.prepare(&asked, alice(), json!({}));
        issuer.answer.lock().unwrap().1["padding"] = "x".repeat(kib << 10).into();
        let seen = tab.come_back(&asked, "code=c").await;
        assert_eq!((seen.status, seen.header("x-toolgate-reason")), (status, reason));
    }
}

#[tokio::test]
async fn a_sign_in_that_does_not_fit_fails_and_names_the_cause() {
    let (site, issuer) = start(json!({})).await;
    let none = json!({});
    for (who, id_token, answer, cause) in [
        (alice(), json!({"nonce": "other"}), "code=c", "`nonce`"),
        (alice(), json!({"aud": ["other"]}), "code=c", "`aud`"),
        (alice(), json!({"iss": "https://other.test"}), "code=c", "`iss`"),
        (alice(), json!({"exp": 1}), "code=c", "`exp`"),
        (alice(), none.clone(), "code=c&iss=https://other.test", "another issuer"),
        (
            alice(),
            none.clone(),
            "error=access_denied&error_description=%3Cb%3E",
            "`access_denied`: &#60;b",
        ),
        (alice(), none.clone(), "", "no `code`"),
        (alice().claims(json!({"aud": URL})), none.clone(), "code=c", "token_audience_mismatch"),
        (alice().time("exp", 0), none.clone(), "code=c", "token_expired"),
        (alice().claims(json!({"groups": "g".repeat(20_000)})), none, "code=c", "too large"),
    ] {
        let mut tab = Tab::new(&site, &issuer);
        let asked = tab.begin("/approvals").await;
        tab.prepare(&asked, who, id_token);
        let seen = tab.come_back(&asked, answer).await;
        assert_eq!((seen.status, seen.reason()), (403, "sign_in_failed"), "{cause}");
        assert_has(&seen.body, cause);
        assert!(tab.cookies.is_empty());
    }

    let mut tab = Tab::new(&site, &issuer);
    let asked = tab.begin("/approvals").await;
    assert_has(&Tab::new(&site, &issuer).come_back(&asked, "code=c").await.body, "another browser");
    site.gateway.clock.step(600);
    assert_has(&tab.come_back(&asked, "code=c").await.body, "too long ago");
    for (answer, reason) in [
        ((400, json!({"error": "invalid_client"})), "sign_in_failed"),
        ((502, json!("down")), "issuer_unavailable"),
        ((200, json!({})), "issuer_unavailable"),
    ] {
        let asked = tab.begin("/approvals").await;
        *issuer.answer.lock().unwrap() = answer;
        assert_eq!(tab.come_back(&asked, "code=c").await.reason(), reason);
    }
}

#[tokio::test]
async fn nothing_but_a_request_id_is_kept_to_come_back_to() {
    let (site, issuer) = start(json!({})).await;
    let mut tab = Tab::new(&site, &issuer);
    for _ in 0..20 {
        tab.begin("/sign-in").await;
    }
    assert_eq!(tab.cookies.len(), 5);
    let asked = tab.begin("/sign-in?request=..%2F..%2F%2Fother.test").await;
    tab.prepare(&asked, alice(), json!({}));
    let back = tab.come_back(&asked, "code=c").await;
    assert_eq!(back.header("location"), Some("https://gate.test/approvals"));
}

#[tokio::test]
async fn the_client_asks_as_its_issuer_needs() {
    let (site, issuer) =
        start(json!({"client_secret": "a b:c", "audience_parameter": "audience"})).await;
    let asked = Tab::of_alice(&site, &issuer).await.begin("/sign-in").await;
    assert_eq!((&*asked["audience"], asked.get("resource")), (PORTAL, None));
    let basic = format!("Basic {}", BASE64_STANDARD.encode("portal:a+b%3Ac"));
    assert_eq!(issuer.last_request().header("authorization"), basic);

    let entry = json!({"client_secret": "s", "client_auth": "post", "audience_parameter": "none", "scopes": ["approve"]});
    let (site, issuer) = start(entry).await;
    let mut tab = Tab::new(&site, &issuer);
    let asked = tab.begin("/").await;
    assert_eq!(asked["scope"], "approve");
    assert!(["audience", "resource", "nonce"].iter().all(|name| !asked.contains_key(*name)));
    tab.prepare(&asked, alice(), json!({}));
    issuer.answer.lock().unwrap().1["id_token"].take();
    tab.come_back(&asked, "code=c").await;
    assert_eq!(fields(issuer.last_request().body)["client_secret"], "s");
    assert_has(&tab.get("/approvals").await.body, "<bdi>alice</bdi>");
}

#[tokio::test]
async fn a_large_token_takes_several_cookies_and_none_may_change() {
    let (site, issuer) = start(json!({})).await;
    let mut tab = Tab::new(&site, &issuer);
    tab.sign_in(alice().claims(json!({"groups": "g".repeat(15_000)}))).await;
    assert_eq!((tab.cookies.len(), tab.get("/approvals").await.status), (8, 200));
    let mut altered = Tab { cookies: tab.cookies.clone(), ..Tab::new(&site, &issuer) };
    let piece = altered.cookies.values_mut().nth(3).unwrap();
    *piece = piece.chars().rev().collect();
    assert_eq!(altered.get("/approvals").await.status, 303);

    tab.sign_in(alice()).await;
    assert_eq!((tab.cookies.len(), tab.get("/approvals").await.status), (1, 200));
}

#[tokio::test]
async fn each_page_checks_the_token_again() {
    let (issuer, world) = Issuer::start(json!({})).await;
    let mut site = Site::new(world);
    let id = site.ask(issuer.own(delete(json!({})))).await;
    let mut tab = Tab::new(&site, &issuer);
    tab.sign_in(alice().time("exp", 60)).await;
    let form = format!("form_token={}&answer=once", tab.form_token().await);
    site.gateway.clock.step(60);
    let late = tab.send("POST", &format!("/approvals/{id}"), &[], &form).await;
    assert_has(&late.body, "Nothing was changed. Sign in");

    tab.sign_in(alice()).await;
    assert_has(&tab.get(&format!("/approvals/{id}")).await.body, "Approve once");
    let cookies = tab.cookies;
    site.gateway.world.set("/issuers/0", json!({"binding": "all"}));
    site.gateway.reload();
    let seen = Tab { cookies, ..Tab::new(&site, &issuer) }.get("/approvals").await;
    assert_eq!(seen.header("location"), Some("https://gate.test/sign-in"));
}

#[tokio::test]
async fn after_signing_out_the_issuer_must_ask_again() {
    let (site, issuer) = start(json!({})).await;
    let mut tab = Tab::of_alice(&site, &issuer).await;
    assert_eq!(tab.send("POST", "/sign-out", &[], "").await.reason(), "request_forged");
    assert_has(&tab.submit("/sign-out", "").await.body, "Signed out");
    assert_eq!(tab.begin("/approvals").await["prompt"], "login");
    tab.sign_in(alice()).await;
    assert_eq!(tab.begin("/sign-in").await.get("prompt"), None);
}

#[tokio::test]
async fn signing_out_voids_a_copy_of_the_cookies() {
    let (site, issuer) = start(json!({})).await;
    let (mut tab, mut copy) = (Tab::new(&site, &issuer), Tab::new(&site, &issuer));
    for _ in 0..2 {
        tab.sign_in(alice()).await;
        copy.cookies = tab.cookies.clone();
        assert_eq!(copy.get("/approvals").await.status, 200);
        tab.submit("/sign-out", "").await;
        assert_has(copy.get("/approvals").await.header("location").unwrap(), "/sign-in");
    }
    // Nor does her next sign-in revive it, and a second browser ends no other.
    let mut other = Tab::new(&site, &issuer);
    tab.sign_in(alice()).await;
    other.sign_in(alice()).await;
    assert_has(copy.get("/approvals").await.header("location").unwrap(), "/sign-in");
    assert_eq!(tab.get("/approvals").await.status, 200);
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn a_store_that_forgets_a_sign_out_revives_no_cookie() {
    let (valkey, (issuer, mut world)) = (Valkey::start("").await, Issuer::start(json!({})).await);
    world.set("", json!({"store": {"url": valkey.url(), "timeout": "10s"}}));
    let site = Site::new(world);
    eventually("the gate is ready", async || site.gateway.gate.readiness().is_ok()).await;
    let (mut tab, mut copy) = (Tab::new(&site, &issuer), Tab::new(&site, &issuer));
    tab.sign_in(alice()).await;
    copy.cookies = tab.cookies.clone();
    tab.submit("/sign-out", "").await;
    valkey.order("DEL toolgate:{570}:table:records");
    tab.sign_in(alice()).await;
    assert_eq!(tab.get("/approvals").await.status, 200);
    assert_has(copy.get("/approvals").await.header("location").unwrap(), "/sign-in");
}

#[tokio::test]
async fn several_issuers_under_a_prefix_each_have_their_own_way_back() {
    let ((staff, mut world), (partners, _)) =
        (Issuer::start(json!({})).await, Issuer::start(json!({})).await);
    let (both, url) =
        ([("staff", &staff.url), ("partners", &partners.url)], "https://gate.test/gate");
    let issuers =
        both.map(|(_, url)| json!({"issuer": url, "jwks_file": "jwks.json", "tenants": ["acme"]}));
    let sign_in =
        both.map(|(name, url)| json!({"name": name, "issuer": url, "client_id": "portal"}));
    let portal = json!({"url": url, "sign_in": sign_in});
    world.set(
        "",
        json!({"issuers": issuers, "agents": null, "subscriptions": null, "portal": portal}),
    );
    let (site, who) = (Site::new(world), alice().claims(json!({"aud": url})));
    let mut tab = Tab::new(&site, &partners);
    assert_has(&tab.get("/sign-in").await.body, r#"/gate/sign-in?with=partners">partners"#);

    let mut asked = tab.begin("/sign-in?with=staff").await;
    asked.insert("redirect_uri".into(), format!("{url}/callback/partners"));
    assert_has(&tab.come_back(&asked, "code=c").await.body, "another issuer");
    let asked = tab.begin("/sign-in?with=partners").await;
    tab.prepare(&asked, who, json!({}));
    let back = tab.come_back(&asked, "code=c").await;
    let cookie = *back.all("set-cookie").last().unwrap();
    assert!(cookie.starts_with("__Secure-") && cookie.contains("Path=/gate;"), "{cookie}");
    assert_eq!(tab.get("/approvals").await.status, 200);
}

#[tokio::test]
async fn without_sign_in_the_page_names_the_command() {
    let (site, (issuer, _)) = (Site::new(world()), Issuer::start(json!({})).await);
    let page = Tab::new(&site, &issuer).get("/sign-in").await;
    assert_has(&page.body, "toolgate approvals list --portal https://gate.test");
}

#[tokio::test]
#[ignore = "needs Valkey: run tests/run"]
async fn each_step_can_go_to_another_replica() {
    let (valkey, (issuer, mut one)) = (Valkey::start("").await, Issuer::start(json!({})).await);
    one.set("", json!({"store": {"url": valkey.url(), "timeout": "5s"}}));
    let other = world();
    for name in ["toolgate.yaml", "jwks.json"] {
        other.write(name, one.read(name));
    }
    let [one, other] =
        [one, other].map(|world| Site::on(Gateway::starting(world, Clock::system()), listener()));
    let is_ready = |site: &Site| site.gateway.gate.readiness().is_ok();
    eventually("both are ready", async || is_ready(&one) && is_ready(&other)).await;
    let merge = issuer.own(Draft::person("stoa.consumer")).tool("acme:crm:merge", json!({}));
    let page = format!("/approvals/{}", one.ask(merge.clone()).await);

    let mut tab = Tab::new(&one, &issuer);
    let asked = tab.begin(&page).await;
    tab.prepare(&asked, visitor("bob", "stoa.consumer"), json!({}));
    tab.site = &other;
    assert_eq!(tab.come_back(&asked, "code=c").await.status, 303);
    let form = format!("answer=once&form_token={}", tab.form_token().await);
    tab.site = &one;
    assert_eq!(tab.send("POST", &page, &[], &form).await.status, 303);
    assert_eq!(one.gateway.reason(merge).await, "forwarded");
}

#[tokio::test]
async fn a_revocation_ends_a_sign_in_at_once() {
    let (site, issuer) = start(json!({})).await;
    let revoke = async |what: &str| {
        let officer = issuer.own(visitor("sam", "stoa.security"));
        assert_eq!(site.api(officer, &format!("POST /revocations {what}")).await.status, 201);
    };
    let (mut first, mut second) = (Tab::new(&site, &issuer), Tab::of_alice(&site, &issuer).await);
    first.sign_in(alice().claims(json!({"jti": "first"}))).await;
    revoke(r#"{"token_id": "first"}"#).await;
    assert_eq!(first.get("/approvals").await.header("location"), Some("https://gate.test/sign-in"));
    assert_eq!(second.get("/approvals").await.status, 200);
    revoke(r#"{"subject": "alice"}"#).await;
    assert_eq!(second.get("/approvals").await.reason(), "caller_revoked");
}
