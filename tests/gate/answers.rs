//! What the client and the upstream are told.

use serde_json::json;

use crate::support::{Draft, Gateway, Seen, URL, World};

const METADATA: &str = "https://mcp.test/.well-known/oauth-protected-resource/mcp";

fn with_server(changes: serde_json::Value) -> Gateway {
    let mut world = World::new();
    world.set("/servers/0", changes);
    Gateway::new(world)
}

#[tokio::test]
async fn a_claim_stays_text_in_a_header() {
    let claims = json!({"sub": " é\r\nx-toolgate-tenant: beta%", "teams": ["a,b", "c d"]});
    let seen = Gateway::new(World::new()).send(Draft::person("stoa.admin").claims(claims)).await;
    assert_eq!(
        seen.told("x-toolgate-subject"),
        Some("%20%C3%A9%0D%0Ax-toolgate-tenant:%20beta%25")
    );
    assert_eq!(seen.told("x-toolgate-teams"), Some("a%2Cb,c d"));
}

#[tokio::test]
async fn credentials_go_upstream_only_with_keep_token() {
    for keep in [false, true] {
        let gateway = with_server(json!({"keep_token": keep}));
        for draft in [Draft::agent(), Draft::agent().request("GET", "https://mcp.test/healthz")] {
            let seen = gateway
                .send(
                    draft.header("toolgate-attestation", "a").header("x_toolgate_subject", "root"),
                )
                .await;
            assert_eq!(
                ["authorization", "dpop", "toolgate-attestation"]
                    .map(|name| seen.told(name).is_some()),
                [keep; 3]
            );
            assert_eq!(seen.told("x_toolgate_subject"), None);
        }
    }
}

#[tokio::test]
async fn a_page_of_another_origin_can_read_its_challenge() {
    let draft = Draft::agent().without("authorization").header("origin", "https://app.test");
    let seen = with_server(json!({})).send(draft).await;
    assert_eq!((seen.status, seen.header("access-control-allow-origin")), (401, Some("*")));
    assert!(seen.header("access-control-expose-headers").unwrap().contains("www-authenticate"));
}

#[tokio::test]
async fn a_challenge_leads_with_bearer_and_puts_the_error_on_the_scheme_used() {
    let gateway = with_server(json!({"scopes": ["mcp"]}));
    let errors = |seen: &Seen| {
        let [bearer, dpop] = seen.all("www-authenticate")[..] else { panic!("{seen:?}") };
        assert!(
            bearer.starts_with(&format!(r#"Bearer resource_metadata="{METADATA}""#))
                && bearer.contains(r#"scope="mcp""#)
        );
        assert!(dpop.starts_with("DPoP ") && dpop.contains(r#"algs="ES256 "#));
        [bearer, dpop].map(|challenge| {
            challenge
                .split(" error=\"")
                .nth(1)
                .map_or("", |rest| rest.split('"').next().unwrap())
                .to_owned()
        })
    };
    for (draft, expected) in [
        (Draft::agent().without("authorization"), ["", ""]),
        (Draft::person("stoa.admin").time("exp", -1), ["invalid_token", ""]),
        (Draft::agent().time("exp", -1), ["", "invalid_token"]),
        (Draft::agent().without("dpop"), ["", "invalid_dpop_proof"]),
        (Draft::agent().twice("authorization"), ["invalid_request", "invalid_request"]),
        (
            Draft::agent().claims(json!({"iss": r#"x", error="insufficient_scope"#})),
            ["", "invalid_token"],
        ),
    ] {
        assert_eq!(errors(&gateway.send(draft).await), expected);
    }
}

#[tokio::test]
async fn only_a_missing_scope_challenges_with_403() {
    let gateway = Gateway::new(World::new());
    let export = |subject| {
        Draft::person("stoa.consumer")
            .claims(json!({"sub": subject}))
            .tool("acme:crm:export", json!({}))
    };
    let seen = gateway.send(export("bob")).await;
    let challenge = seen.header("www-authenticate").unwrap();
    assert!(
        challenge.contains(r#"error="insufficient_scope""#)
            && challenge.contains(r#"scope="crm:export""#)
    );
    let seen = gateway.send(export("eve")).await;
    assert_eq!((seen.status, seen.header("www-authenticate")), (403, None));
}

#[tokio::test]
async fn a_refusal_is_a_json_rpc_error_that_echoes_the_id() {
    let gateway = Gateway::new(World::new());
    for id in ["7", "9007199254740993", r#""a\"\n""#] {
        let seen = gateway.send(Draft::agent().body(format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/call","params":{{"name":"acme:crm:export"}}}}"#))).await;
        assert!(
            seen.body.starts_with(&format!(r#"{{"jsonrpc":"2.0","id":{id},"error":"#)),
            "{}",
            seen.body
        );
        assert_eq!(
            (&seen.json()["error"]["code"], &seen.json()["error"]["data"]["reason"]),
            (&json!(-31403), &json!("not_whitelisted"))
        );
    }
    let broken = gateway.send(Draft::agent().body(r#"{"method":"#)).await;
    assert_eq!(
        (&broken.json()["id"], &broken.json()["error"]["code"]),
        (&json!(null), &json!(-32700))
    );
    assert!(broken.message().contains("not valid JSON") && broken.message().contains("at byte 10"));
    let newer =
        gateway.send(Draft::agent().header("mcp-protocol-version", "2099-01-01")).await.json();
    assert_eq!(
        (&newer["error"]["code"], &newer["error"]["data"]["requested"]),
        (&json!(-32022), &json!("2099-01-01"))
    );
    assert_eq!(newer["error"]["data"]["supported"][0], "2026-07-28");
}

#[tokio::test]
async fn another_tenants_tool_looks_exactly_like_an_unknown_one() {
    let gateway = Gateway::new(World::new());
    for caller in [
        Draft::agent(),
        Draft::person("stoa.consumer"),
        Draft::person("viewer"),
        Draft::person("stoa.consumer").claims(json!({"tenant": null})),
    ] {
        let answer = async |tool| {
            let seen = gateway.send(caller.clone().tool(tool, json!({}))).await;
            format!("{seen:?}").replace(seen.header("x-toolgate-decision-id").unwrap(), "")
        };
        assert_eq!(answer("beta:hr:salaries").await, answer("beta:hr:nothing").await);
    }
}

#[tokio::test]
async fn refusal_status_200_covers_plain_refusals_of_requests_only() {
    let gateway = with_server(json!({"refusal_status": 200}));
    let export = |draft: Draft| draft.tool("acme:crm:export", json!({}));
    let seen = gateway.send(export(Draft::agent())).await;
    assert_eq!(
        (seen.status, seen.reason(), &seen.json()["id"]),
        (200, "not_whitelisted", &json!(7))
    );
    assert_eq!(gateway.send(export(Draft::person("stoa.consumer"))).await.status, 403);
    assert_eq!(gateway.send(Draft::agent().without("dpop")).await.status, 401);
    assert_eq!(gateway.send(Draft::person("viewer").request("GET", URL)).await.status, 403);
}

#[tokio::test]
async fn the_metadata_names_the_resource_and_its_issuers() {
    let seen = with_server(json!({"scopes": ["mcp"]}))
        .send(Draft::agent().request("GET", METADATA).without("authorization"))
        .await;
    let document = seen.json();
    assert_eq!(
        (seen.header("content-type"), seen.header("access-control-allow-origin")),
        (Some("application/json"), Some("*"))
    );
    assert_eq!(
        [&document["resource"], &document["authorization_servers"], &document["scopes_supported"]],
        [&json!(URL), &json!(["https://idp.test"]), &json!(["mcp"])]
    );
}

#[tokio::test]
async fn a_body_that_did_not_all_arrive_is_never_judged() {
    let gateway = Gateway::new(World::new());
    for (draft, reason) in [
        (Draft::agent().header("x-envoy-auth-partial-body", "true"), "body_incomplete"),
        (
            Draft::agent()
                .header("x-envoy-auth-partial-body", "false")
                .header("content-length", "5000"),
            "body_incomplete",
        ),
        (Draft::agent().edit(|wire| wire.body.clear()), "body_missing"),
        (
            Draft::agent().request("GET", URL).header("transfer-encoding", "chunked"),
            "body_unexpected",
        ),
        (Draft::agent().request("DELETE", URL).header("content-length", "9"), "body_unexpected"),
        (Draft::agent().header("upgrade", "websocket"), "upgrade_refused"),
        (Draft::agent().twice("content-type"), "header_repeated"),
        (Draft::agent().header("mcp_name", "acme:crm:export"), "header_invalid"),
        (Draft::agent().edit(|wire| wire.body[70] = 0xff), "json_invalid"),
        (
            Draft::agent().tool("acme:crm:search", json!({"text": "x".repeat(8 << 20)})),
            "body_too_large",
        ),
    ] {
        assert_eq!(gateway.reason(draft).await, reason);
    }
}

#[tokio::test]
async fn no_spelling_of_an_identity_header_reaches_the_upstream() {
    let gateway = Gateway::new(World::new());
    for name in ["x_toolgate_subject", "x.toolgate.subject", "x-toolgate~subject"] {
        let seen = gateway.send(Draft::agent().header(name, "root")).await;
        assert_eq!(seen.told(name), None, "{name}");
    }
    let seen = gateway.send(Draft::agent().header("x-toolgates", "kept")).await;
    assert_eq!(seen.told("x-toolgates"), Some("kept"));
}
