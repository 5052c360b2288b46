//! The official TypeScript client, which knows only the server's URL and its own credentials.

use serde_json::{Value, json};
use toolgate::base::clock::Clock;
use toolgate::dev::signer::merged;

use crate::site::{Door, Site, Upstream, each, refusal, said};
use crate::support::node::McpClient;
use crate::support::oauth::{AuthorizationServer, Bound};
use crate::support::{World, eventually};

through_both_doors!(
    with_dpop_it_finds_its_way_and_outlives_a_refusal,
    it_recovers_from_nonce_challenges_and_an_expired_token,
    without_dpop_it_needs_an_optional_binding,
    it_asks_for_a_scope_that_it_lacks,
);

struct Scene {
    site: Site,
    issuer: AuthorizationServer,
    _upstream: Upstream,
}

impl Scene {
    /// `changes` are to the authorization server's config.
    async fn start(door: Door, mut world: World, changes: Value) -> Self {
        let client =
            |id, role| json!({"client_id": id, "claims": {"tenant": "acme", "roles": [role]}});
        let config = json!({
            "clients": [
                client("bot", "stoa.agent"),
                client("old-bot", "stoa.agent"),
                client("reports", "stoa.consumer"),
                {"client_id": "desktop", "redirect_uris": ["http://127.0.0.1/back"]},
            ],
            "accounts": {"bob": {"tenant": "acme", "roles": ["stoa.consumer"]}},
            "scopes": ["crm:export"],
        });
        let issuer = AuthorizationServer::start(world.dir.path(), merged(config, changes)).await;
        world.set("/issuers/0", json!({"issuer": issuer.issuer, "jwks_file": null}));
        let upstream = Upstream::crm(&mut world).await;
        let site = Site::start(door, world, upstream.address, None).await;
        Self { site, issuer, _upstream: upstream }
    }

    fn options(&self, client: &str, dpop: bool, mode: &str) -> Value {
        let oauth = json!({"issuer": self.issuer.issuer, "client_id": client, "dpop": dpop});
        json!({"url": self.site.url, "mode": mode, "oauth": oauth})
    }
}

async fn search(client: &mut McpClient) -> Value {
    client.call("search", json!({"query": "Ada"})).await
}

async fn with_dpop_it_finds_its_way_and_outlives_a_refusal(door: Door) {
    let scene = Scene::start(door, World::new(), json!({})).await;
    let (url, issuer) = (&scene.site.url, &scene.issuer.issuer);

    for (mode, version) in [("legacy", "2025-11-25"), ("auto", "2026-07-28")] {
        let mut client = McpClient::connect(scene.options("bot", true, mode)).await;
        assert_eq!(client.connected["result"]["version"], version);
        let exchanges = &client.connected["http"];
        assert_eq!(exchanges[0]["reason"], "token_missing");
        assert_eq!(
            each(exchanges, "url")[..5],
            [
                url,
                &url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp"),
                &format!("{issuer}/.well-known/oauth-authorization-server"),
                &format!("{issuer}/token"),
                url,
            ]
        );

        let listed = client.request("tools/list", json!({})).await;
        assert_eq!(each(&listed["result"]["tools"], "name"), ["search"]);
        assert_eq!(said(&search(&mut client).await), "found Ada");
        let refused = client.call("export", json!({})).await;
        assert_eq!(refusal(&refused), "not_whitelisted");
        assert_eq!(refused["error"]["status"], 403);
        assert!(refused["error"]["message"].as_str().unwrap().contains("ask an operator"));
        assert_eq!(said(&search(&mut client).await), "found Ada");
    }
    assert_eq!(scene.site.refusals(), ["not_whitelisted"; 2]);
    let mut bindings = scene.site.audited("allow", "binding");
    bindings.retain(Value::is_string);
    bindings.dedup();
    assert_eq!(bindings, ["dpop"]);

    // A token that leaks is useless without the key.
    let key = Bound::Key(&scene.site.world.client);
    let leaked = scene.issuer.token("bot", url, key).await;
    let thief = McpClient::start(json!({"url": url, "token": leaked})).await;
    assert_eq!(refusal(&thief.connected), "token_sent_as_bearer");
}

async fn it_recovers_from_nonce_challenges_and_an_expired_token(door: Door) {
    let mut world = World::new();
    world.set("/issuers/0", json!({"require_nonce": true}));
    let ttl = 10;
    let scene = Scene::start(door, world, json!({"require_nonce": true, "ttl": ttl})).await;
    let mut client = McpClient::connect(scene.options("bot", true, "legacy")).await;
    assert!(each(&client.connected["http"], "reason").contains(&"nonce_required"));

    // No call is under way as the token ends, since the proxy would cut its stream.
    let issued = Clock::system().now();
    eventually("the token expires", async || Clock::system().now().since(issued).as_secs() >= ttl)
        .await;
    let line = search(&mut client).await;
    assert_eq!(said(&line), "found Ada");
    assert!(each(&line["http"], "url").contains(&&*format!("{}/token", scene.issuer.issuer)));
    assert!(scene.site.refusals().contains(&json!("token_expired")));
}

async fn without_dpop_it_needs_an_optional_binding(door: Door) {
    let mut world = World::with(
        r#"
        agents:
          - {client_id: bot, tenant: acme, tools: ["acme:crm:search"]}
          - {client_id: old-bot, tenant: acme, tools: ["acme:crm:search"], binding: optional}
        "#,
    );
    world.set("/servers/0", json!({"refusal_status": 200}));
    let scene = Scene::start(door, world, json!({})).await;

    let unbound = McpClient::start(scene.options("bot", false, "auto")).await;
    assert_eq!(refusal(&unbound.connected), "token_unbound");

    for mode in ["legacy", "2026-07-28"] {
        let mut client = McpClient::connect(scene.options("old-bot", false, mode)).await;
        // With the status 200 the client reads the JSON-RPC error, not just a failed POST.
        let error = &client.call("export", json!({})).await["error"];
        assert_eq!(
            (&error["code"], &error["data"]["reason"]),
            (&json!(-31403), &json!("not_whitelisted"))
        );
        assert_eq!(said(&search(&mut client).await), "found Ada");
    }

    // A person needs no binding.
    let token = scene.issuer.account_token("desktop", "bob", &scene.site.url).await;
    let mut client = McpClient::connect(json!({"url": scene.site.url, "token": token})).await;
    assert_eq!(said(&search(&mut client).await), "found Ada");
    assert!(each(&scene.site.audited("allow", "caller").into(), "subject").contains(&"bob"));
}

async fn it_asks_for_a_scope_that_it_lacks(door: Door) {
    let world = World::with(r#"subscriptions: [{client: reports, api: "acme:crm"}]"#);
    let scene = Scene::start(door, world, json!({})).await;
    let mut client = McpClient::connect(scene.options("reports", true, "auto")).await;
    let exported = client.call("export", json!({})).await;
    assert_eq!(said(&exported), "everything");
    assert_eq!(scene.site.refusals(), ["scope_missing"]);
}
