use serde_json::{Value, json};

use crate::assert_has;
use crate::site::world;

fn problems(place: &str, changes: Value) -> String {
    world().set(place, changes).problems()
}

#[test]
fn the_portal_and_its_listener_go_together() {
    assert_eq!(world().problems(), "");
    assert_has(&problems("/listen", json!({"portal": null})), "warning: nothing serves the portal");
    assert_has(&problems("", json!({"portal": null})), "error: `listen.portal` needs");
}

#[test]
fn a_caller_may_be_given_1000_pending_requests() {
    let with = |count| problems("", json!({"approvals": {"max_pending": count}}));
    assert_eq!(with(1000), "");
    assert_has(&with(1001), "error: `max_pending` is 1000 at most");
}

#[test]
fn a_bad_sign_in_is_named() {
    for (entries, cause) in [
        (
            json!([{"client_id": "a", "issuer": "https://idp.tset"}]),
            "did you mean `https://idp.test`",
        ),
        (json!([{"client_id": "a"}, {"client_id": "b"}]), "a `name` of its own"),
        (json!([{"client_id": "a", "name": "a/b"}]), "only letters"),
        (json!([{"client_id": "a", "client_secret": ""}]), "is empty"),
        (json!([{"client_id": "a", "client_secret_file": "gone"}]), "cannot read"),
        (json!([{"client_id": "a", "token_endpoint": "http://idp.test/token"}]), "use https"),
    ] {
        assert_has(&problems("/portal", json!({"sign_in": entries})), cause);
    }
    let mut world = world();
    world.set("/issuers/0", json!({"binding": "all"}));
    world.set("/portal", json!({"sign_in": [{"client_id": "a", "dpop": false}]}));
    assert_has(&world.problems(), "nobody could sign in");
}

#[test]
fn a_bad_webhook_is_named_without_its_secrets() {
    let (url, secret) = ("https://hooks.test/private", "private".repeat(4));
    for (webhook, cause) in [
        (json!({"url": url}), "give the webhook a `secret`"),
        (json!({"url": url, "secret": "private"}), "shorter than 24 bytes"),
        (json!({"url": url, "secret": "whsec_private!"}), "not base64"),
        (json!({"url": "http://hooks.test/private", "secret": secret}), "must be https"),
        (json!({"url": "hooks.test/private", "secret": secret}), "is not a URL"),
    ] {
        let problems = problems("/portal", json!({"webhook": webhook}));
        assert_has(&problems, cause);
        assert!(!problems.contains("private"), "{problems}");
    }
}
