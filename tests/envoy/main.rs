//! Real Envoy, on the shipped config, between a client and an upstream, asking the real binary.

#[path = "../support/mod.rs"]
mod support;

mod answers;
mod reading;
mod rig;
mod stack;
mod streams;
mod upstream;

use std::cell::Cell;
use std::os::unix::fs::symlink;

use futures_util::future::join_all;
use serde_json::{Value, json};
use stack::{Flavour, Stack};
use support::peers::{self, Envoy, Opa, replaced};
use support::servers::{Certificate, exchange};
use support::{Draft, URL, World, eventually, table};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use toolgate::base::clock::Clock;

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn every_verdict_holds_in_both_configurations_and_no_secret_is_written() {
    for flavour in Flavour::BOTH {
        let stack = Stack::start(World::new(), flavour).await;
        for case in table::cases() {
            let seen = stack.send(case.draft).await;
            assert_eq!(
                (seen.status, seen.reason()),
                (case.status, case.reason),
                "{flavour:?}, {}: {}",
                case.name,
                seen.body
            );
        }
        stack.send(Draft::agent().tool("acme:crm:search", json!({"query": "Lovelace"}))).await;
        // Every token and proof starts with the first. Neither can turn up in a hash by chance.
        let secrets = [toolgate::base::crypto::base64url(r#"{"alg":"E"#), "Lovelace".to_owned()];
        assert!(Draft::agent().token(&stack.world, Clock::system().now()).starts_with(&secrets[0]));
        for written in [
            stack.world.read("toolgate.err"),
            stack.world.read("audit.jsonl"),
            stack.sidecar.get("/metrics").await.1,
        ] {
            assert!(secrets.iter().all(|secret| !written.contains(secret)));
        }
        let audit = stack.world.audit();
        let refusal = audit.iter().find(|line| line["reason"] == "not_whitelisted").unwrap();
        let logged = |line: &str| {
            serde_json::from_str::<Value>(line).is_ok_and(|line| {
                line["decision_id"] == refusal["id"] && line["reason"] == refusal["reason"]
            })
        };
        eventually("Envoy logs the reason", async || {
            stack.world.read("envoy.out").lines().any(logged)
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn the_upstream_gets_the_body_and_only_the_gates_word_on_identity() {
    for flavour in Flavour::BOTH {
        let stack = Stack::start(World::new(), flavour).await;
        let spoofing = |draft: Draft| {
            let names = [
                "x-toolgate-subject",
                "x-toolgate-teams",
                "x-toolgate-restrict",
                "x-toolgate-admin",
            ];
            names.into_iter().fold(draft, |draft, name| draft.header(name, "forged").twice(name))
        };
        let draft = spoofing(
            Draft::agent()
                .claims(json!({"scope": "mcp"}))
                .tool("acme:crm:search", json!({"query": "é"})),
        );
        let seen = stack.send(draft.clone()).await;
        let mut told: Vec<_> = seen
            .upstream
            .iter()
            .flatten()
            .filter(|(name, _)| {
                name.contains("toolgate") || name == "authorization" || name == "dpop"
            })
            .collect();
        told.sort();
        let id = stack.world.audit().last().unwrap()["id"].as_str().unwrap().to_owned();
        let expected = [
            ("client", "bot"),
            ("decision-id", &id),
            ("issuer", "https://idp.test"),
            ("persona", "stoa.agent"),
            ("scopes", "mcp"),
            ("subject", "svc"),
            ("tenant", "acme"),
            ("tool", "acme:crm:search"),
        ];
        assert_eq!(
            told,
            expected
                .map(|(name, value)| (format!("x-toolgate-{name}"), value.to_owned()))
                .each_ref()
        );
        assert_eq!(stack.upstream.requests.lock().unwrap().last().unwrap().body, draft.body);

        let public =
            stack.send(spoofing(Draft::agent().request("GET", "https://mcp.test/healthz"))).await;
        assert!(
            public
                .upstream
                .unwrap()
                .iter()
                .all(|(name, _)| !name.contains("toolgate") && name != "authorization")
        );
        let odd =
            stack.send(Draft::person("stoa.admin").claims(json!({"sub": "a\r\nx-evil: 1"}))).await;
        assert_eq!(
            (odd.told("x-toolgate-subject"), odd.told("x-evil")),
            (Some("a%0D%0Ax-evil: 1"), None)
        );
        let challenged = stack.send(Draft::agent().without("authorization")).await;
        assert_eq!(
            challenged
                .all("www-authenticate")
                .iter()
                .map(|challenge| &challenge[..4])
                .collect::<Vec<_>>(),
            ["Bear", "DPoP"]
        );
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_query_is_not_judged_by_what_envoy_puts_in_place_of_its_bytes() {
    let stack = Stack::start(World::new(), Flavour::Shipped).await;
    for (byte, expected) in [(b'!', "token_missing"), (0xff, "query_ambiguous")] {
        // Envoy takes such a byte only over HTTP/2, and hyper will not send one. So these are the
        // preface, empty settings, and the head of `GET http://mcp.test/mcp?a=` with the byte.
        let start =
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x16\x01\x05\0\0\0\x01";
        let head = b"\x82\x86\x01\x08mcp.test\x04\x08/mcp?a=";
        let mut socket = TcpStream::connect(stack.envoy.address).await.unwrap();
        socket.write_all(&[&start[..], head, &[byte]].concat()).await.unwrap();
        let mut answer = Vec::new();
        let is_refused_so = async || {
            drop(socket.try_read_buf(&mut answer));
            String::from_utf8_lossy(&answer).contains(expected)
        };
        eventually(&format!("the answer says {expected}"), is_refused_so).await;
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn of_100_racing_uses_of_one_proof_one_reaches_the_upstream() {
    let stack = Stack::start(World::new(), Flavour::Shipped).await;
    let challenge = stack.send(Draft::agent().proof_age(999).ignoring_nonces()).await;
    let wire =
        Draft::agent().wire(&stack.world, Clock::system().now(), challenge.header("dpop-nonce"));
    let answers = join_all((0..100).map(|_| stack.send_wire(&wire))).await;
    assert_eq!(answers.iter().filter(|seen| seen.reason() == "proof_replayed").count(), 99);
    assert_eq!(stack.upstream.count(), 1);
}

fn bound_to(certificate: &Certificate) -> Draft {
    Draft::agent()
        .dpop(false)
        .claims(json!({"cnf": {"x5t#S256": certificate.thumbprint.to_string()}}))
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_bound_token_needs_its_real_client_certificate() {
    for (flavour, trust) in [(Flavour::Shipped, "[]"), (Flavour::Mesh, "[envoy]")] {
        let stack = Stack::start_with(
            World::with(&format!("trust_xfcc: {trust}")),
            flavour,
            &["tls"],
            |config| config,
        )
        .await;
        let (own, other) = (stack.authority.issue("agent"), stack.authority.issue("other"));
        let claimed = bound_to(&own).header(
            "x-forwarded-client-cert",
            format!("Hash={}", toolgate::base::crypto::hex(own.thumbprint.0)),
        );
        // One token throughout, so that what is remembered with it is put to the test.
        let token = bound_to(&own).token(&stack.world, Clock::system().now());
        let claimed = claimed.header("authorization", format!("Bearer {token}"));
        for http2 in [false, true] {
            let seen = stack.send_tls(claimed.clone(), Some(&own), http2).await;
            assert_eq!(
                (seen.told("x-toolgate-client"), seen.told("authorization")),
                (Some("bot"), None)
            );
            assert_eq!(
                stack.send_tls(claimed.clone(), Some(&other), http2).await.reason(),
                "certificate_mismatch"
            );
            assert_eq!(
                stack.send_tls(claimed.clone(), None, http2).await.reason(),
                "certificate_missing"
            );
            assert_eq!(stack.send_tls(Draft::agent(), None, http2).await.reason(), "forwarded");
        }
    }
    let untrusting =
        Stack::start_with(World::new(), Flavour::Mesh, &["tls"], |config| config).await;
    let own = untrusting.authority.issue("agent");
    let seen = untrusting.send_tls(bound_to(&own), Some(&own), false).await;
    assert!(seen.status == 401 && seen.message().contains("trust_xfcc"), "{seen:?}");
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn behind_a_sidecar_only_the_named_gateway_forwards_a_certificate() {
    let appending = |config: String| replaced(&config, "SANITIZE_SET", "APPEND_FORWARD");
    let stack = Stack::start_with(
        World::with("trust_xfcc: ['spiffe://test/gateway']"),
        Flavour::Mesh,
        &["tls"],
        appending,
    )
    .await;
    let [client, gateway, workload] =
        ["agent", "gateway", "workload"].map(|name| stack.authority.issue(name));
    let forwarded = bound_to(&client).header(
        "x-forwarded-client-cert",
        format!("Hash={}", toolgate::base::crypto::hex(client.thumbprint.0)),
    );
    assert_eq!(
        stack.send_tls(forwarded.clone(), Some(&gateway), false).await.reason(),
        "forwarded"
    );
    assert_eq!(
        stack.send_tls(forwarded, Some(&workload), false).await.reason(),
        "certificate_missing"
    );
    assert_eq!(
        stack.send_tls(bound_to(&gateway), Some(&gateway), false).await.reason(),
        "certificate_missing"
    );
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_careless_envoy_config_opens_nothing() {
    let valid = Draft::agent().body;
    let careless = |config: String| {
        let config =
            replaced(&config, "allow_partial_message: false", "allow_partial_message: true");
        let config = replaced(
            &config,
            "max_request_bytes: 4194304",
            &format!("max_request_bytes: {}", valid.len()),
        );
        replaced(&config, "failure_mode_allow: false", "failure_mode_allow: true")
    };
    let stack = Stack::start_with(World::new(), Flavour::Mesh, &[], careless).await;
    assert_eq!(stack.send(Draft::agent()).await.reason(), "forwarded");
    // The part that Envoy shows the gate is a whole, allowed message.
    let seen =
        stack.send(Draft::agent().body([&valid[..], br#"{"method":"tools/call"}"#].concat())).await;
    assert_eq!((seen.status, seen.reason()), (413, "body_incomplete"));
    let upgrade = Draft::agent().header("connection", "upgrade").header("upgrade", "websocket");
    assert_eq!(stack.send(upgrade).await.reason(), "upgrade_refused");
    for path in ["/healthz/..%2fmcp", "//mcp"] {
        assert_eq!(
            stack.send(Draft::agent().edit(move |wire| wire.target = path.into())).await.reason(),
            "path_ambiguous"
        );
    }
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn the_shipped_config_fails_closed() {
    let mut stack = Stack::start(World::new(), Flavour::Shipped).await;
    assert_eq!(stack.send(Draft::agent().body(vec![b' '; (4 << 20) + 1])).await.status, 413);
    stack.sidecar.process.signal("TERM");
    assert!(
        stack.sidecar.process.exit().await.success(),
        "it drains though Envoy holds a connection"
    );
    assert_eq!((stack.send(Draft::agent()).await.status, stack.upstream.count()), (503, 0));
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn envoy_pins_a_server_and_asks_over_a_unix_socket() {
    let mut world =
        World::with("servers: [{url: 'https://mcp.test/mcp'}, {url: 'https://other.test/mcp'}]");
    let socket = format!("unix:{}", world.path("gate.sock").display());
    world.set("/listen", json!({"ext_authz": socket}));
    let stack = Stack::start_with(world, Flavour::Shipped, &["pin"], |config| {
        replaced(&config, "http://localhost:8080/mcp", URL)
    })
    .await;
    assert_eq!(stack.send(Draft::agent()).await.reason(), "forwarded");
    assert_eq!(
        stack.send(Draft::agent().to("https://other.test/mcp")).await.reason(),
        "server_unknown"
    );
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn envoy_asks_over_mutual_tls_and_a_new_certificate_takes_effect() {
    let mut world = World::new();
    world.set("/listen", json!({"ext_authz_tls": {"cert": "server.pem", "key": "server.key", "client_ca": "clients.pem"}}));
    let secured = |config: String| {
        let socket = json!({"name": "envoy.transport_sockets.tls", "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
            "common_tls_context": {
                "alpn_protocols": ["h2"], "validation_context": {"trusted_ca": {"filename": "clients.pem"}},
                "tls_certificates": [{"certificate_chain": {"filename": "server.pem"}, "private_key": {"filename": "server.key"}}],
            },
        }});
        replaced(
            &config,
            "connect_timeout: 1s",
            &format!("connect_timeout: 5s\n      transport_socket: {socket}"),
        )
    };
    let stack = Stack::start_with(world, Flavour::Shipped, &[], secured).await;
    assert_eq!(stack.send(Draft::agent()).await.reason(), "forwarded");

    let gate = stack.sidecar.ext_authz.parse().unwrap();
    let probe = Draft::agent().wire(&stack.world, Clock::system().now(), None);
    let answers = async |authority: &support::servers::Authority, client: Option<&Certificate>| {
        match authority.connect(gate, client, "h2").await {
            Ok(connection) => exchange(connection, &probe, true).await.is_ok(),
            Err(_) => false,
        }
    };
    let client = stack.authority.issue("envoy");
    assert!(
        answers(&stack.authority, Some(&client)).await && !answers(&stack.authority, None).await
    );
    let next = support::servers::Authority::new();
    let renewed = next.issue("server");
    stack.world.write("server.pem", renewed.pem);
    stack.world.write("server.key", renewed.key_pem);
    eventually("the new certificate is served", async || answers(&next, Some(&client)).await).await;
}

#[tokio::test]
#[ignore = "needs Envoy and OPA: run tests/run"]
async fn contracts_rest_shadow_and_a_running_opa_work_through_envoy() {
    let mut world = World::with(
        r#"
routing: host
servers: [{url: "https://mcp.test/mcp"}, {url: "https://api.test/billing", api: "acme:billing", protocol: rest}]
tenants: {beta: {mode: shadow}}
agents: [{client_id: bot, tenant: acme, tools: ["acme:shop:*", "acme:billing:pay*"]}]
subscriptions: []
catalog:
  contracts: [shop.json]
  apis: [{tenant: acme, name: billing, openapi: billing.yaml}, {tenant: beta, name: hr, tools: {salaries: {}}}]
"#,
    );
    let endpoints =
        json!([{"path": "/items/{id}", "methods": ["GET"], "backend_url": "https://shop.test"}]);
    world.write("shop.json", json!({"name": "shop", "tenant_id": "acme", "classification": "H", "status": "published", "endpoints": endpoints}).to_string());
    world.write("billing.yaml", "openapi: 3.1.0\npaths:\n  /invoices/{id}:\n    post: {operationId: payInvoice}\n    delete: {operationId: voidInvoice}\n");
    world.write("opa.rego", "package toolgate\nallow := true\ndeny contains \"too much\" if input.arguments.body.amount > 100");
    let opa = Opa::start(peers::opa(), world.dir.path(), &["opa.rego"]).await;
    world.set(
        "",
        json!({"policy": {"opa": format!("http://{}", opa.address), "timeout": "1500ms"}}),
    );
    let stack = Stack::start(world, Flavour::Shipped).await;

    let item = |id: u32| Draft::agent().tool("acme:shop:get_items_id", json!({"id": id}));
    assert_eq!(stack.send(item(1)).await.told("x-toolgate-tool"), Some("acme:shop:get_items_id"));
    let rest = |method| {
        Draft::agent()
            .to("https://api.test/billing")
            .request(method, "https://api.test/billing/invoices/7")
    };
    assert_eq!(
        stack.send(rest("POST").body(r#"{"amount": 5}"#)).await.told("x-toolgate-tool"),
        Some("acme:billing:payInvoice")
    );
    let refused = stack.send(rest("POST").body(r#"{"amount": 500}"#)).await;
    assert_eq!(
        (refused.status, refused.header("content-type")),
        (403, Some("application/problem+json"))
    );
    assert!(refused.message().contains("too much"));
    assert_eq!(stack.send(rest("DELETE")).await.reason(), "not_whitelisted");

    let shadowed = Draft::person("stoa.consumer")
        .claims(json!({"tenant": "beta"}))
        .tool("beta:hr:salaries", json!({}));
    assert_eq!(stack.send(shadowed).await.told("x-toolgate-subject"), Some("bob"));
    assert_eq!(stack.world.audit().last().unwrap()["would_deny"], "subscription_missing");
    assert_eq!(
        stack
            .sidecar
            .metric(r#"toolgate_would_deny_total{mode="shadow",reason="subscription_missing"}"#)
            .await,
        1.0
    );

    drop(opa);
    let down = stack.send(item(2)).await;
    assert_eq!((down.status, down.reason()), (503, "policy_unavailable"));
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn configmap_swaps_under_load_fail_no_call() {
    let mut world = World::new();
    world.set("/policy", json!({"rego": ["policy"]}));
    let (config, jwks) = (world.read("toolgate.yaml"), world.read("jwks.json"));
    // As the kubelet does it: a new folder, then one rename of `..data`, then the old folder goes.
    let swap = |world: &World, version: u32| {
        world.write(&format!("..{version}/toolgate.yaml"), format!("{config}\n# {version}"));
        world.write(&format!("..{version}/jwks.json"), &jwks);
        world.write(
            &format!("..{version}/policy/main.rego"),
            format!(
                "package toolgate\nlate if input.arguments.version > {version}\nallow if not late"
            ),
        );
        symlink(format!("..{version}"), world.path("..next")).unwrap();
        std::fs::rename(world.path("..next"), world.path("..data")).unwrap();
        drop(std::fs::remove_dir_all(world.path(&format!("..{}", version - 1))));
    };
    swap(&world, 1);
    for name in ["toolgate.yaml", "jwks.json", "policy"] {
        drop(std::fs::remove_file(world.path(name)));
        symlink(format!("..data/{name}"), world.path(name)).unwrap();
    }
    let stack = Stack::start(world, Flavour::Shipped).await;

    let (done, passed) = (Cell::new(false), Cell::new(0));
    let load = join_all((0..8).map(async |_| {
        while !done.get() {
            assert_eq!(stack.send(Draft::agent()).await.reason(), "forwarded");
            passed.set(passed.get() + 1);
        }
    }));
    let swaps = async {
        for version in 2..=5 {
            let probe = || Draft::agent().tool("acme:crm:search", json!({"version": version}));
            assert_eq!(stack.send(probe()).await.reason(), "policy_denied");
            swap(&stack.world, version);
            eventually("the swap takes effect", async || {
                stack.send(probe()).await.reason() == "forwarded"
            })
            .await;
        }
        done.set(true);
    };
    tokio::join!(load, swaps);
    assert!(passed.get() >= 8);
    assert_eq!(
        stack.sidecar.metric(r#"toolgate_config_reloads_total{result="failed"}"#).await,
        0.0
    );
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn the_shipped_config_draws_no_warning_from_envoy() {
    let stack =
        Stack::start_with(World::new(), Flavour::Shipped, &["tls", "pin"], |config| config).await;
    let Envoy { process, .. } = stack.envoy;
    drop(process);
    assert_eq!(stack.world.read("envoy.err"), "");
}
