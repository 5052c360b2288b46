//! A token must positively be an access token, and a person's, to escape an agent's limits.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::net::TcpStream;
use toolgate::base::clock::Clock;

use crate::deployment::{Deployment, Frontend, enable_portal};
use crate::support::process::toolgate;
use crate::support::servers::{Recorder, exchange};
use crate::support::{Draft, URL, World, eventually};

/// A person's call to a tool that is not on the whitelist of the agent `bot`.
fn build_export_call(claims: Value) -> Draft {
    let claims = toolgate::dev::signer::merged(json!({"scope": "crm:export"}), claims);
    Draft::person("stoa.consumer").tool("acme:crm:export", json!({})).claims(claims)
}

async fn assert_reason(deployment: &Deployment, draft: Draft, expected: &str) {
    let response = deployment.send(draft).await;
    assert_eq!(response.reason(), expected, "{response:?}");
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn id_token_without_marks_is_denied() {
    for frontend in Frontend::ALL {
        let mut world = World::new();
        let audiences = ["bot", "web", "api://crm"];
        world.set("/issuers/0", json!({"audiences": audiences, "require_client": false}));
        let deployment = Deployment::start(world, frontend).await;
        let build_token = |claims| {
            let draft = Draft::person("stoa.consumer").token_header(json!({"typ": "JWT"}));
            draft.claims(json!({"client_id": null})).claims(claims)
        };
        for (claims, expected) in [
            (json!({"aud": "bot"}), "token_type_refused"),
            (json!({"aud": "bot", "scope": "openid"}), "token_type_refused"),
            (json!({"aud": ["bot", URL]}), "token_type_refused"),
            (json!({"aud": "web"}), "token_type_refused"),
            (json!({"aud": "web", "scope": "openid"}), "forwarded"),
            (json!({"aud": "web", "azp": "other"}), "forwarded"),
            (json!({"aud": "api://crm"}), "forwarded"),
        ] {
            assert_reason(&deployment, build_token(claims), expected).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn agents_id_token_is_denied_under_default_settings() {
    for frontend in Frontend::ALL {
        let mut world = World::new();
        world.set("/issuers/0", json!({"audiences": ["bot"]}));
        let deployment = Deployment::start(world, frontend).await;
        let claims = json!({"aud": "bot", "client_id": null, "groups": ["staff"]});
        let id_token = Draft::person("stoa.consumer").token_header(json!({"typ": "JWT"}));
        let response = deployment.send(id_token.claims(claims)).await;
        assert_eq!((response.status, response.reason()), (401, "token_type_refused"));
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn token_without_client_is_denied_where_the_issuer_has_agents() {
    for frontend in Frontend::ALL {
        let mut deployment = Deployment::start(World::new(), frontend).await;
        let unmapped =
            || build_export_call(json!({"app_id": "bot"})).claims(json!({"client_id": null}));
        assert_reason(&deployment, build_export_call(json!({})), "forwarded").await;
        let response = deployment.send(unmapped()).await;
        assert_eq!((response.status, response.reason()), (401, "token_claim_missing"));
        assert!(response.message().contains("require_client"), "{response:?}");

        deployment.reconfigure("/issuers/0", json!({"claims": {"client": "/app_id"}})).await;
        assert_reason(&deployment, unmapped().dpop(true), "not_whitelisted").await;
        deployment
            .reconfigure("/issuers/0", json!({"claims": null, "require_client": false}))
            .await;
        assert_reason(&deployment, unmapped(), "forwarded").await;
    }
}

#[tokio::test]
async fn first_registered_agent_makes_the_client_required() {
    let world = enable_portal(World::with("agents: null"));
    let deployment = Deployment::start(world, Frontend::Proxy).await;
    let without_client = || Draft::person("stoa.consumer").claims(json!({"client_id": null}));
    assert_reason(&deployment, without_client(), "forwarded").await;
    let agent = json!({"client_id": "late-bot", "tenant": "acme", "tools": ["acme:crm:search"]});
    let response = deployment.post_as_admin("agents", agent).await;
    assert_eq!(response.status, 201, "{response:?}");
    assert_reason(&deployment, without_client(), "token_claim_missing").await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn actor_claim_makes_it_the_agents_call() {
    for frontend in Frontend::ALL {
        let mut world = enable_portal(World::new());
        let bot = json!({"client_id": "bot", "tenant": "acme", "subject": "svc", "tools": ["acme:crm:search"]});
        let exporter = json!({"client_id": "exporter", "tenant": "acme", "tools": ["acme:crm:*"]});
        world.set("", json!({"agents": [bot, exporter]}));
        let deployment = Deployment::start(world, frontend).await;
        for (claims, expected) in [
            (json!({"act": {"sub": "bot"}}), "not_whitelisted"),
            (json!({"act": {"client_id": "bot", "sub": "x"}}), "not_whitelisted"),
            (json!({"act": {"sub": "svc"}}), "not_whitelisted"),
            (json!({"act": {"sub": "gateway", "act": {"sub": "bot"}}}), "not_whitelisted"),
            (json!({"azp": "bot"}), "not_whitelisted"),
            (json!({"client_id": "exporter", "act": {"sub": "bot"}}), "not_whitelisted"),
            (json!({"client_id": "bot", "act": {"sub": "exporter"}}), "not_whitelisted"),
            (json!({"act": {"sub": "new", "roles": ["stoa.agent"]}}), "agent_unregistered"),
            (json!({"act": "bot"}), "token_claim_invalid"),
            (json!({"act": {"sub": "exporter", "act": {"sub": "bot"}}}), "forwarded"),
            (json!({"act": {"sub": "gateway"}}), "forwarded"),
        ] {
            assert_reason(&deployment, build_export_call(claims).dpop(true), expected).await;
        }

        let search = || Draft::person("stoa.consumer").claims(json!({"act": {"sub": "bot"}}));
        assert_reason(&deployment, search(), "token_unbound").await;
        assert_reason(&deployment, search().dpop(true), "forwarded").await;
        let audit = deployment.world.audit();
        let allowed = audit.iter().rfind(|line| line["decision"] == "allow").unwrap();
        assert_eq!(allowed["caller"]["client"], "bot");
        deployment.post_as_admin("revocations", json!({"agent": "bot"})).await;
        assert_reason(&deployment, search().dpop(true), "caller_revoked").await;
    }
}

#[tokio::test]
async fn portal_denies_a_token_with_any_actor() {
    let deployment = Deployment::start(enable_portal(World::new()), Frontend::Proxy).await;
    for (actor, expected) in [(json!(null), 200), (json!({"sub": "gateway"}), 403)] {
        let claims = json!({"aud": "https://gate.test", "act": actor});
        let draft = Draft::person("stoa.admin")
            .claims(claims)
            .request("GET", "https://gate.test/api/agents");
        let wire = draft.wire(&deployment.world, Clock::system().now(), None);
        let connection = TcpStream::connect(deployment.sidecar.portal.unwrap()).await.unwrap();
        assert_eq!(exchange(Box::new(connection), &wire, false).await.unwrap().status, expected);
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn empty_jwks_withdraws_every_key() {
    for frontend in Frontend::ALL {
        let mut world = World::new();
        let jwks = Arc::new(Mutex::new(world.read("jwks.json")));
        let served = Arc::clone(&jwks);
        let issuer = Recorder::start(move |_| (200, served.lock().unwrap().clone())).await;
        let jwks_uri = format!("http://{}/keys", issuer.address);
        world.set(
            "/issuers/0",
            json!({"jwks_file": null, "jwks_uri": jwks_uri, "jwks_refresh": "1s"}),
        );
        let deployment = Deployment::start(world, frontend).await;
        assert_reason(&deployment, Draft::person("stoa.consumer"), "forwarded").await;
        *jwks.lock().unwrap() = r#"{"keys": []}"#.into();
        wait_for_reason(&deployment, Draft::person("stoa.consumer"), "token_key_unknown").await;
    }
}

#[tokio::test]
async fn empty_jwks_file_withdraws_every_key() {
    let deployment = Deployment::start(World::new(), Frontend::Proxy).await;
    assert_reason(&deployment, Draft::person("stoa.consumer"), "forwarded").await;
    deployment.world.write("jwks.json", r#"{"keys": []}"#);
    wait_for_reason(&deployment, Draft::person("stoa.consumer"), "token_key_unknown").await;
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn opaque_tokens_changed_claims_end_its_server_access() {
    for frontend in Frontend::ALL {
        let is_subscriber = Arc::new(AtomicBool::new(true));
        let served = Arc::clone(&is_subscriber);
        let issuer = Recorder::start(move |_| {
            let teams = if served.load(Ordering::Relaxed) { ["sales"] } else { ["other"] };
            let claims = json!({
                "active": true, "token_type": "bearer", "sub": "dan", "client_id": "web", "aud": URL,
                "exp": 4_000_000_000_u64, "tenant": "acme", "roles": ["stoa.product_owner"], "teams": teams,
            });
            (200, claims.to_string())
        })
        .await;
        let mut world = World::new();
        let endpoint = format!("http://{}/introspect", issuer.address);
        let introspection =
            json!({"client_id": "gate", "client_secret": "s", "endpoint": endpoint, "cache": "1s"});
        world.set("/issuers/0", json!({"introspection": introspection, "allow_http": true}));
        world.set("/servers/0", json!({"api": "acme:crm"}));
        let deployment = Deployment::start(world, frontend).await;
        let ping =
            Draft::person("").rpc("ping", json!({})).header("authorization", "Bearer opaque");
        assert_reason(&deployment, ping.clone(), "forwarded").await;
        is_subscriber.store(false, Ordering::Relaxed);
        wait_for_reason(&deployment, ping, "nothing_allowed").await;
    }
}

#[test]
fn development_issuer_requires_loopback_urls() {
    let directory = tempfile::tempdir().unwrap();
    toolgate(directory.path(), "init .", &[]).succeeded();
    let path = directory.path().join("toolgate.yaml");
    let config = std::fs::read_to_string(&path).unwrap();
    let with_server = |url| config.replace("http://localhost:8080/mcp", url);
    let portal = "portal: {url: \"https://gate.example.com\"}\n";
    for (config, is_valid) in [
        (with_server("http://127.0.0.1:8080/mcp"), true),
        (with_server("http://[::1]:8080/mcp"), true),
        (with_server("https://mcp.example.com/mcp"), false),
        (with_server("http://localhost.example.com/mcp"), false),
        (config.replace("# portal: 127", "portal: 127") + portal, false),
    ] {
        std::fs::write(&path, config).unwrap();
        let output = toolgate(directory.path(), "validate", &[]);
        let text = output.out + &output.err;
        assert_eq!(output.code == 0, is_valid, "{text}");
        assert_eq!(text.contains("development issuer is only for loopback"), !is_valid, "{text}");
    }
}

async fn wait_for_reason(deployment: &Deployment, draft: Draft, expected: &str) {
    eventually(expected, async || deployment.send(draft.clone()).await.reason() == expected).await;
}
