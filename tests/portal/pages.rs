use serde_json::{Value, json};
use toolgate::approval::Outcome;

use crate::assert_has;
use crate::desk::{desk, visitor};
use crate::site::{Site, alice, delete};
use crate::tab::{Issuer, Tab};

async fn start() -> (Site, Issuer) {
    let (issuer, world) = Issuer::start(json!({})).await;
    (Site::new(world), issuer)
}

async fn ask(site: &Site, issuer: &Issuer, arguments: Value) -> String {
    format!("/approvals/{}", site.ask(issuer.own(delete(arguments))).await)
}

/// The part of the page that holds these arguments.
async fn shown(arguments: Value) -> String {
    let (site, issuer) = start().await;
    let page = ask(&site, &issuer, arguments).await;
    let body = Tab::of_alice(&site, &issuer).await.get(&page).await.body;
    body.split_once("<h2>").unwrap().1.split_once("<details").unwrap().0.to_owned()
}

#[tokio::test]
async fn only_the_portals_own_form_answers() {
    let (site, issuer) = start().await;
    let page = ask(&site, &issuer, json!({})).await;
    let (mut tab, mut bob) = (Tab::of_alice(&site, &issuer).await, Tab::new(&site, &issuer));
    bob.sign_in(visitor("bob", "stoa.consumer")).await;
    let (own, bobs) = (tab.form_token().await, bob.form_token().await);
    for (token, origin) in [
        ("", "https://gate.test"),
        (&bobs, "https://gate.test"),
        (&own, "https://other.test"),
        (&own, "null"),
    ] {
        let form = format!("answer=once&form_token={token}");
        assert_eq!(
            tab.send("POST", &page, &[("origin", origin)], &form).await.reason(),
            "request_forged"
        );
    }
    assert_eq!(bob.get(&page).await.reason(), "approval_unknown");
    assert_eq!(bob.submit(&page, "answer=once").await.reason(), "approval_unknown");
    assert_eq!(tab.submit(&page, "answer=always").await.reason(), "scope_not_offered");
    assert_eq!(tab.submit(&page, "answer=deny&answer=once").await.reason(), "request_invalid");

    let seen = tab.get(&format!("{page}?answer=once&form_token={own}")).await;
    assert_has(&seen.body, "Approve once");
    let policy = seen.header("content-security-policy").unwrap();
    assert!(policy.starts_with("default-src 'none'") && policy.contains("frame-ancestors 'none'"));
    assert_eq!(seen.all("cache-control"), ["no-store"]);

    assert_eq!(tab.submit(&page, "answer=deny").await.status, 303);
    let again = tab.submit(&page, "answer=once").await;
    assert_eq!((again.status, again.reason()), (409, "approval_settled"));
    assert_has(&again.body, "Nothing was changed: this request was already denied.");
}

#[tokio::test]
async fn the_inbox_tells_what_became_of_each_call() {
    let (site, issuer) = start().await;
    let mut tab = Tab::of_alice(&site, &issuer).await;
    assert_has(&tab.get("/approvals").await.body, "Nothing is waiting.");
    let page = ask(&site, &issuer, json!({"id": 1})).await;
    assert_has(&tab.get("/approvals?show=waiting").await.body, &format!(r#"{page}">Review"#));
    tab.submit(&page, "answer=once").await;
    assert_has(&tab.get("/approvals?show=granted").await.body, "has not been made yet");
    assert_eq!(site.gateway.reason(issuer.own(delete(json!({"id": 1})))).await, "forwarded");
    assert_has(&tab.get("/approvals?show=earlier").await.body, "Its outcome was not seen.");

    let (time, decision_id) = (site.gateway.clock.now(), "d".to_owned());
    let seen = Outcome {
        time,
        decision_id,
        status: Some(200),
        tool_error: Some(false),
        rpc_error: None,
        failure: None,
    };
    let desk = desk(&site.gateway, issuer.own(alice())).await;
    for (outcome, words) in [
        (seen.clone(), "The call succeeded."),
        (Outcome { tool_error: Some(true), ..seen.clone() }, "an error from the tool"),
        (Outcome { rpc_error: Some(-32602), ..seen.clone() }, "JSON-RPC error -32602"),
        (Outcome { status: Some(500), ..seen.clone() }, "failed with HTTP 500"),
        (Outcome { failure: Some("upstream_timeout".into()), ..seen }, "no whole answer"),
    ] {
        desk.consents().note_outcome(page.rsplit('/').next().unwrap(), &outcome).await.unwrap();
        assert_has(&tab.get("/approvals").await.body, words);
    }

    let page = ask(&site, &issuer, json!({"id": 2})).await;
    tab.submit(&page, "answer=session").await;
    let inbox = tab.get("/approvals").await.body;
    assert_has(&inbox, "No outcome has been seen.");
    let end =
        inbox.split_once(r#"formaction="https://gate.test"#).unwrap().1.split('"').next().unwrap();
    assert_eq!(tab.send("POST", end, &[], "").await.reason(), "request_forged");
    assert_eq!(tab.submit(end, "").await.status, 303);
    assert_has(&tab.get(&page).await.body, "<b>Revoked</b> No outcome was seen. The call may have");
}

#[tokio::test]
async fn a_long_inbox_goes_on_in_pages() {
    let (issuer, mut world) = Issuer::start(json!({})).await;
    world.set("", json!({"approvals": {"max_pending": 30}}));
    let site = Site::new(world);
    for id in 0..27 {
        ask(&site, &issuer, json!({"id": id})).await;
    }
    let mut tab = Tab::of_alice(&site, &issuer).await;
    let first = tab.get("/approvals").await.body;
    let older = first.split_once(r#"">Show older"#).unwrap().0.rsplit("gate.test").next().unwrap();
    let rest = tab.get(&older.replace("&amp;", "&")).await.body;
    assert_eq!([&first, &rest].map(|page| page.matches("<article>").count()), [25, 2]);
}

#[tokio::test]
async fn markup_and_hidden_characters_are_shown_as_text() {
    let html = shown(json!({
        "<i>": "</dd><script>&amp;", "file": "a\u{202e}gpj.exe", "tag": "x\u{e0041}\u{a0}",
        "bell": "\u{7}\u{7f}\n\"\\u0007", "pile": "e\u{301}\u{301}\u{301}\u{301}", "to ": ["א", 1], "n": "1",
    }))
    .await;
    for piece in [
        r#"<dt>&lt;i&gt;</dt><dd>"&lt;/dd&gt;&lt;script&gt;&amp;amp;"</dd>"#,
        r"a<mark>\u202e</mark>gpj.exe",
        r"x<mark>\udb40\udc41\u00a0</mark>",
        r#""<mark>\u0007\u007f</mark>\n\"\\u0007""#,
        "e\u{301}\u{301}\u{301}<mark>\\u0301</mark>",
        "<dt>\"to \"</dt><dd>[\"<bdi dir=\"ltr\">א</bdi>\", 1]",
        r#"<dt>n</dt><dd>"1"</dd>"#,
        "Contains hidden characters",
    ] {
        assert_has(&html, piece);
    }
    assert!(!shown(json!({"text": "Zoë, 東京\n"})).await.contains("hidden"));
}

#[tokio::test]
async fn a_megabyte_is_shown_whole_after_the_short_arguments() {
    let html = shown(json!({"a": "x".repeat(1 << 20), "z": "everyone"})).await;
    assert!(html.find("everyone").unwrap() < html.find(&"x".repeat(1 << 20)).unwrap());
    assert_has(&html, "1048 kB; scroll to read it all");

    let html = shown(json!({"a": "x\u{200b}".repeat(100_000), "b": "é"})).await;
    assert_eq!(html.matches(r"\u200b").count(), 100_000);
    assert!(html.matches("<mark>").count() <= 5001);
    assert_has(&html, r#""\u00e9""#);
}
