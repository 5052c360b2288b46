//! What one request may hold.

use serde_json::{Value, json};
use toolgate::dev::signer::Signer;
use toolgate::identity::jws::Algorithm;

use crate::support::verdicts::FORWARDED;
use crate::support::{Draft, Gateway, URL, World};
use crate::{bob, repeated, search};

fn of_length(bytes: usize) -> Draft {
    let mut draft = search("{}");
    draft.body.resize(bytes, b' ');
    draft
}

fn listen(key: &str, names: impl Iterator<Item = String>) -> Draft {
    bob().rpc("subscriptions/listen", json!({"notifications": {key: Value::from_iter(names)}}))
}

#[tokio::test]
async fn a_call_passes_at_each_limit_and_is_refused_one_past_it() {
    type Row = (&'static str, usize, fn(usize) -> Draft, &'static str, &'static str);
    let rows: [Row; 10] = [
        ("body", 8 << 20, of_length, "body_too_large", "8 MiB"),
        (
            "nesting",
            64,
            |n| search(&format!(r#"{{"a":{}{}}}"#, "[".repeat(n - 3), "]".repeat(n - 3))),
            "body_too_large",
            "64 levels",
        ),
        (
            "values",
            1_000_000,
            |n| search(&format!(r#"{{"a":{}}}"#, repeated("0", n - 8))),
            "body_too_large",
            "1000000 values",
        ),
        (
            "number",
            128,
            |n| search(&format!(r#"{{"a":{}}}"#, "1".repeat(n))),
            "json_invalid",
            "111",
        ),
        (
            "id",
            1024,
            |n| {
                bob().body(
                    json!({"jsonrpc": "2.0", "id": "x".repeat(n), "method": "ping"}).to_string(),
                )
            },
            "message_invalid",
            "1 KiB",
        ),
        (
            "URI",
            8192,
            |n| bob().rpc("resources/read", json!({"uri": format!("{:1<n$}", "crm://customers/")})),
            "uri_ambiguous",
            "8 KiB",
        ),
        (
            "subscriptions",
            1000,
            |n| listen("resourceSubscriptions", (0..n).map(|at| format!("crm://customers/{at}"))),
            "params_invalid",
            "1000 URIs",
        ),
        (
            "tasks",
            100,
            |n| listen("taskIds", (0..n).map(|at| format!("task-{at}"))),
            "params_invalid",
            "100 tasks",
        ),
        (
            "query",
            1000,
            |n| {
                let mut draft = bob();
                draft.url = format!("{URL}?{}", "a=1&".repeat(n));
                draft
            },
            "query_ambiguous",
            "1000 parameters",
        ),
        (
            "mirrors",
            32,
            |n| {
                bob().edit(move |wire| {
                    wire.headers
                        .extend((0..n).map(|at| (format!("mcp-param-p{at}"), "Ada".into())));
                })
            },
            "header_invalid",
            "more than 32",
        ),
    ];
    // The task ids come from no response.
    let gateway = Gateway::new(World::with("inspect_responses: false"));
    for (name, limit, draft, reason, cause) in rows {
        assert_eq!(gateway.reason(draft(limit)).await, FORWARDED, "{name}");
        let refused = gateway.send(draft(limit + 1)).await;
        assert_eq!(refused.reason(), reason, "{name}");
        assert!(refused.message().contains(cause), "{name}: {}", refused.message());
    }
}

#[tokio::test]
async fn a_token_and_a_proof_may_each_have_32_kib() {
    let gateway = Gateway::new(World::new());
    for (padding, fits) in [(23_900, true), (24_600, false)] {
        let padded = json!({"padding": "x".repeat(padding)});
        for (draft, reason) in [
            (Draft::agent().claims(padded.clone()), "token_malformed"),
            (Draft::agent().proof(padded), "proof_malformed"),
        ] {
            let seen = gateway.send(draft).await;
            assert_eq!(seen.reason(), if fits { FORWARDED } else { reason });
            assert!(fits || seen.message().contains("32 KiB"));
        }
    }
}

#[tokio::test]
async fn a_key_set_may_have_500_keys_and_eight_are_tried_for_a_token_that_names_none() {
    let other = || Signer::generate(Algorithm::Es256).unwrap().published();
    let with_own_at = |place: usize| {
        let world = World::new();
        let keys = (1..place).map(|_| other()).chain([world.issuer.published()]);
        world.write("jwks.json", json!({"keys": Value::from_iter(keys)}).to_string());
        world
    };
    assert_eq!(Gateway::new(with_own_at(500)).reason(bob()).await, FORWARDED);
    assert!(with_own_at(501).problems().contains("more than 500 keys"));
    for (place, verdict) in [(8, FORWARDED), (9, "token_signature_invalid")] {
        let nameless = bob().token_header(json!({"kid": null}));
        assert_eq!(Gateway::new(with_own_at(place)).reason(nameless).await, verdict);
    }
}

#[tokio::test]
async fn a_strangers_large_body_is_not_read() {
    let gateway = Gateway::new(World::new());
    let (small, large) = (|| of_length((128 << 10) - 1), || of_length(128 << 10));
    for (draft, reason, id) in [
        (small().without("authorization"), "token_missing", json!(7)),
        (large().without("authorization"), "token_missing", json!(null)),
        (large().time("exp", -1), "token_expired", json!(7)),
    ] {
        let seen = gateway.send(draft).await;
        assert_eq!((seen.reason(), &seen.json()["id"]), (reason, &id));
    }
}
