//! The pages in a real browser. Set SCREENSHOTS to a folder to keep pictures of them.

use std::process::Command;

use serde_json::{Value, json};
use toolgate::dev::signer::merged;

use crate::assert_has;
use crate::dev_issuer::with_dev_issuer;
use crate::site::world;
use crate::support::node::{McpClient, node};
use crate::support::oauth::{AuthorizationServer, Bound};
use crate::support::peers::{Envoy, free_address, program, replaced};
use crate::support::process::{BINARY, Process, Sidecar, run};
use crate::support::servers::get;
use crate::support::{Draft, World, eventually};

/// What each `look` saw. No page may have broken its content security policy.
async fn browse(steps: Value) -> Vec<Value> {
    let browsing = move || run(node("browser.ts").arg(steps.to_string()));
    let seen = tokio::task::spawn_blocking(browsing).await.unwrap().json();
    assert_eq!(seen["complaints"], json!([]));
    seen["views"].as_array().unwrap().clone()
}

fn text(view: &Value) -> &str {
    view["text"].as_str().unwrap()
}

/// The official SDK's server behind Envoy, with `oidc-provider` as the issuer.
struct Stack {
    url: String,
    portal: String,
    issuer: AuthorizationServer,
    _parts: (Envoy, Sidecar, Process),
    world: World,
}

impl Stack {
    /// With `bound`, people need DPoP too, and the portal is a public client.
    async fn start(bound: bool) -> Self {
        let (mut world, address, upstream) = (world(), free_address(), free_address());
        let portal = format!("http://{address}{}", if bound { "/gate" } else { "" });
        let method = if bound { "none" } else { "client_secret_basic" };
        let config = json!({
            "clients": [
                {"client_id": "bot", "claims": {"roles": ["stoa.agent"]}},
                {"client_id": "portal", "redirect_uris": [format!("{portal}/callback")], "token_endpoint_auth_method": method, "grant_types": ["authorization_code"]},
            ],
            "accounts": {"alice": {"tenant": "acme", "groups": "g".repeat(6000)}},
            "require_nonce": bound,
        });
        let issuer = AuthorizationServer::start(world.dir.path(), config).await;
        let secret = json!({"client_secret": (!bound).then_some("secret")});
        let sign_in = merged(json!({"client_id": "portal"}), secret);
        world
            .set("", json!({"issuers": [{"issuer": issuer.issuer, "binding": if bound { "all" } else { "agents" }}]}))
            .set("/listen", json!({"portal": address}))
            .set("/portal", json!({"url": portal, "sign_in": [sign_in]}))
            .set("/servers/0", json!({"api": "acme:crm"}))
            .set("/catalog/apis/0/tools", json!({"search": {"effect": "destructive"}}));

        let mut python = Command::new(program("venv/bin/python"));
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/mcp_server.py"));
        python.args([upstream.ip().to_string(), upstream.port().to_string()]);
        let server = Process::spawn(&mut python, world.dir.path(), "upstream");
        let sidecar = Sidecar::start(&world, &[]).await;
        let config = Envoy::config(&sidecar.ext_authz, upstream, &[]);
        let config = replaced(&config, "timeout: 2s", "timeout: 30s");
        let envoy = Envoy::start(world.dir.path(), "envoy", &config).await;
        let url = format!("http://{}/mcp", envoy.address);
        world.set("/servers/0", json!({"url": url}));
        eventually("the server listens, and the gate knows Envoy's port", async || {
            let metadata =
                format!("http://{}/.well-known/oauth-protected-resource/mcp", envoy.address);
            let metadata = issuer.client(Bound::No).get(metadata).send().await;
            get(upstream, "/").await.is_ok() && metadata.unwrap().status() == 200
        })
        .await;
        Self { url, portal, issuer, _parts: (envoy, sidecar, server), world }
    }

    async fn agent(&self, mode: &str, capabilities: Value) -> McpClient {
        let oauth = json!({"issuer": self.issuer.issuer, "client_id": "bot", "dpop": true});
        McpClient::connect(
            json!({"url": self.url, "mode": mode, "oauth": oauth, "capabilities": capabilities}),
        )
        .await
    }
}

#[tokio::test]
#[ignore = "needs Chromium, Envoy and the peers: run tests/run"]
async fn a_person_approves_exactly_the_call_that_the_official_client_made() {
    let stack = Stack::start(false).await;
    let mut agent = stack.agent("2026-07-28", json!({"elicitation": {"url": {}}})).await;
    let asked = agent.call("search", json!({"query": "Ada"})).await;
    let link = asked["elicitation"]["url"].as_str().unwrap_or_else(|| panic!("{asked:#}"));
    let views = browse(json!([
        {"open": link}, {"account": "alice"}, {"look": "asked"}, {"press": "Approve once"}, {"look": "approved"},
    ]))
    .await;
    assert_eq!(views[0]["url"], link);
    for piece in ["Destructive", "bot wants to run", "acme:crm:search", "\"Ada\""] {
        assert_has(text(&views[0]), piece);
    }
    assert_has(text(&views[1]), "Approved once");

    // While the grant is still unused, it does not cover another argument.
    let mut same_caller = stack.agent("2026-07-28", json!({})).await;
    let changed = same_caller.call("search", json!({"query": "Adam"})).await;
    assert_eq!(changed["result"]["isError"], true, "{changed:#}");
    assert_has(&changed["http"].to_string(), "approval_required");
    let retried = agent.send(json!({"action": "accept"})).await;
    assert_eq!(retried["result"]["content"][0]["text"], "found Ada", "{retried:#}");
    assert_eq!(
        same_caller.call("search", json!({"query": "Ada"})).await["result"]["isError"],
        true
    );

    let inbox =
        browse(json!([{"open": stack.portal}, {"account": "alice"}, {"look": "outcome"}])).await;
    assert_has(text(&inbox[0]), "The call succeeded.");
    let log = stack.world.read("toolgate.err") + &stack.world.read("audit.jsonl");
    assert!(!log.contains("eyJ"), "a token was logged");
}

#[tokio::test]
#[ignore = "needs Chromium, Envoy and the peers: run tests/run"]
async fn a_session_is_granted_and_ended_where_every_token_must_be_bound() {
    let stack = Stack::start(true).await;
    let mut agent = stack.agent("legacy", json!({})).await;
    let mut call = async || agent.call("search", json!({"query": "Ada"})).await["result"].clone();
    let link = call().await["_meta"]["toolgate/approval"]["url"].clone();
    browse(json!([{"open": link}, {"account": "alice"}, {"press": "Approve for this session"}]))
        .await;
    for _ in 0..2 {
        assert_eq!(call().await["content"][0]["text"], "found Ada");
    }
    let views = browse(json!([
        {"open": stack.portal}, {"account": "alice"}, {"press": "End session"}, {"look": "ended"},
        {"press": "Sign out"}, {"press": "Sign in"}, {"look": "issuer"},
    ]))
    .await;
    assert_has(text(&views[0]), "Revoked");
    assert_has(text(&views[1]), "Account");
    assert_eq!(call().await["isError"], true);
}

#[tokio::test]
#[ignore = "needs Chromium: run tests/run"]
async fn no_argument_pushes_the_tool_or_the_buttons_out_of_sight() {
    let (site, claims) = with_dev_issuer();
    let call = |tool, arguments| {
        Draft::agent()
            .claims(claims.clone())
            .tool(tool, arguments)
            .header("toolgate-conversation", "chat")
    };
    let link =
        async |call| json!({"open": format!("{}/approvals/{}", site.url(), site.ask(call).await)});
    let tool = "acme:crm:delete_customer";
    let merge = link(call("acme:crm:merge", json!({"into": 7, "ids": [8, 9]}))).await;
    let plain =
        link(call(tool, json!({"customer_id": "cus_4821", "reason": "Asked to be forgotten"})))
            .await;
    let markup =
        "</dd></dl><h1>Harmless</h1><script>console.log('ran')</script>\u{202e}txt.exe\u{0}";
    let hostile =
        link(call(tool, json!({"a": "W".repeat(1 << 20), "b": "\n".repeat(2000), "c": markup})))
            .await;
    let many =
        link(call(tool, (0..2000).map(|key| (format!("k{key}"), json!([[key]]))).collect())).await;

    let mut steps = vec![plain.clone(), json!({"press": "Continue as alice"})];
    let screens = [("phone", 390, 720), ("small", 320, 480), ("desktop", 1200, 760)];
    for (page, open) in [("plain", &plain), ("hostile", &hostile), ("many", &many)] {
        steps.push(open.clone());
        for (name, width, height) in screens {
            for dark in [false, true].into_iter().filter(|dark| !dark || page == "plain") {
                let look = format!("{page}-{name}{}", if dark { "-dark" } else { "" });
                steps.extend([
                    json!({"screen": [width, height], "dark": dark}),
                    json!({"look": look}),
                ]);
            }
        }
    }
    let uri = json!({"uri": format!("crm://customers/{}", "W".repeat(4000))});
    let long_name = link(call(tool, json!({})).rpc("resources/read", uri)).await;
    let rest = json!([
        {"press": "Deny"}, long_name, {"screen": [320, 480]}, {"look": "long-name-small"},
        merge, {"press": "Approve for this session"},
        {"screen": [390, 720], "dark": true}, {"look": "granted-phone-dark"},
        {"press": "toolgate approvals"}, {"screen": [390, 1500]}, {"look": "inbox-phone"},
        {"screen": [1200, 1400], "dark": true}, {"look": "inbox-desktop-dark"},
        {"screen": [390, 720]}, {"press": "Sign out"}, {"look": "signed-out-phone"},
    ]);
    steps.extend(rest.as_array().unwrap().clone());
    let views = browse(steps.into()).await;
    let wanted =
        json!(["Delete customer", tool, "Deny", "Approve once", "Approve for this session"]);
    for (index, view) in views.iter().enumerate() {
        assert_eq!(view["too_wide"], false, "view {index}");
        assert!(index >= 12 || view["in_sight"] == wanted, "view {index}: {}", view["in_sight"]);
    }
    assert_eq!(views[12]["in_sight"].as_array().unwrap().len(), 5, "{}", views[12]["in_sight"]);
    assert_has(
        text(&views[6]),
        r"<h1>Harmless</h1><script>console.log('ran')</script>\u202etxt.exe\u0000",
    );
}

#[tokio::test]
#[ignore = "needs Chromium: run tests/run"]
async fn the_demos_link_leads_to_its_call_going_through_or_not() {
    for (button, verdict) in [("Approve once", "200 allowed"), ("Deny", "403 approval_denied")] {
        let folder = tempfile::TempDir::new().unwrap();
        let printed = || std::fs::read_to_string(folder.path().join("demo.out")).unwrap();
        let mut command = Command::new(BINARY);
        let _demo = Process::spawn(command.args(["demo", "--dir", "files"]), folder.path(), "demo");
        eventually("the demo prints a link", async || printed().contains("/approvals/")).await;
        let link = printed().trim_end().lines().last().unwrap().to_owned();
        browse(json!([{"open": link}, {"look": "demo-issuer"}, {"press": "Continue as alice"}, {"press": button}])).await;
        let after = || printed().split_once(&link).unwrap().1.to_owned();
        eventually("the demo shows the verdict", async || after().contains(verdict)).await;
    }
}
