//! The commands, the portal and the proxy of the real binary, against `oidc-provider`.

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use toolgate::base::clock::Clock;

use crate::support::oauth::{AuthorizationServer, Bound, SECRET};
use crate::support::peers::free_address;
use crate::support::process::{Output, Sidecar, toolgate};
use crate::support::servers::{Recorder, exchange};
use crate::support::{Draft, Seen, URL, Wire, World};

struct Rig {
    world: World,
    issuer: AuthorizationServer,
    sidecar: Sidecar,
    portal: String,
}

impl Rig {
    async fn start(format: &str, upstream: std::net::SocketAddr) -> Self {
        let mut world = World::new();
        let person = |role| json!({"roles": [role], "tenant": "acme", "teams": ["sales"]});
        let config = json!({
            "format": format, "registration": {"initial_access_token": "initial"},
            "clients": [{"client_id": "gate"}, {"client_id": "cli", "redirect_uris": ["http://127.0.0.1/back"]}],
            "accounts": {"olga": person("stoa.product_owner"), "root": person("stoa.admin")},
        });
        let issuer = AuthorizationServer::start(world.dir.path(), config).await;
        let address = free_address();
        let portal = format!("http://{address}");
        world.set("/listen", json!({"portal": address, "proxy": "127.0.0.1:0"}));
        world.set("/servers/0", json!({"upstream": format!("http://{upstream}")}));
        let trusted = json!({
            "issuer": issuer.issuer, "registration": {"token": "initial"},
            "introspection": {"client_id": "gate", "client_secret": SECRET, "cache": "1s"},
        });
        world.set("", json!({"issuers": [trusted], "portal": {"url": portal}}));
        Self { sidecar: Sidecar::start(&world, &[]).await, world, issuer, portal }
    }

    async fn run(&self, account: &str, words: &str) -> Output {
        let token = self.issuer.account_token("cli", account, &self.portal).await;
        toolgate(self.world.dir.path(), words, &[&format!("--token={token}")])
    }

    async fn call(&self, token: &str, draft: Draft) -> Seen {
        let send = async |nonce: Option<&str>| {
            let wire = draft.wire_with(token, &self.world, Clock::system().now(), nonce);
            let connection = TcpStream::connect(self.sidecar.proxy.unwrap()).await.unwrap();
            exchange(Box::new(connection), &wire, false).await.unwrap()
        };
        let seen = send(None).await;
        match seen.header("dpop-nonce").filter(|_| seen.status == 401) {
            Some(nonce) => send(Some(nonce)).await,
            None => seen,
        }
    }

    async fn verdict(&self, token: &str, tool: &str) -> String {
        let seen = self.call(token, Draft::agent().tool(tool, json!({}))).await;
        seen.header("x-toolgate-reason").map_or(seen.status.to_string(), str::to_owned)
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs oidc-provider: run tests/run"]
async fn an_agent_lives_its_whole_life_with_jwts_and_with_opaque_tokens() {
    let upstream =
        Recorder::start(|_| (200, r#"{"jsonrpc":"2.0","id":7,"result":{}}"#.into())).await;
    for format in ["jwt", "opaque"] {
        let rig = Rig::start(format, upstream.address).await;
        let made = rig
            .run("olga", "agents register --name Helper --tool acme:crm:search --json")
            .await
            .json();
        let text = |key: &str| made[key].as_str().unwrap_or_else(|| panic!("no {key} in {made}"));
        let (id, client) = (text("client_id"), (text("client_id"), text("client_secret")));
        assert!(text("registration_client_uri").starts_with(&rig.portal));
        assert_eq!(made.get("registration_access_token"), None);
        let fields = [("grant_type", "client_credentials"), ("resource", URL)];
        let unbound = rig.issuer.post("/token", client, &fields, Bound::No).await;
        assert_eq!(unbound.get("access_token"), None, "the issuer was asked for bound tokens");
        let key = Bound::Key(&rig.world.client);
        let token = rig.issuer.redeem(client, &fields, key).await;
        assert_eq!(rig.verdict(&token, "acme:crm:search").await, "200");
        assert_eq!(rig.verdict(&token, "acme:crm:refund").await, "not_whitelisted");
        let as_bearer = rig.call(&token, Draft::agent().dpop(false)).await;
        assert_eq!(as_bearer.reason(), "token_sent_as_bearer");

        rig.run("olga", &format!("agents update {id} --tool acme:crm:refund --name Other"))
            .await
            .succeeded();
        assert_eq!(rig.verdict(&token, "acme:crm:refund").await, "200");
        let shown = rig.run("olga", &format!("agents show {id} --json")).await.json();
        assert_eq!(
            [&shown["client_name"], &shown["tools"]],
            [&json!("Other"), &json!(["acme:crm:refund"])]
        );
        assert!(rig.run("olga", "agents list").await.succeeded().contains(id));

        assert!(
            rig.run("olga", &format!("revoke --agent={id}")).await.err.contains("403 role_forbids")
        );
        let revoked =
            rig.run("root", &format!("revoke --agent={id} --note rogue --json")).await.json();
        assert_eq!(rig.verdict(&token, "acme:crm:refund").await, "caller_revoked");
        assert!(rig.run("root", "revoke --list").await.succeeded().contains("rogue"));
        rig.run("root", &format!("revoke --lift {}", revoked["id"].as_str().unwrap()))
            .await
            .succeeded();
        assert_eq!(rig.verdict(&token, "acme:crm:refund").await, "200");

        rig.run("olga", &format!("agents remove {id}")).await.succeeded();
        let after = rig.verdict(&token, "acme:crm:refund").await;
        assert!(
            after == "agent_removed" || (format == "opaque" && after == "token_inactive"),
            "{after}"
        );
        assert_eq!(
            rig.issuer.post("/token", client, &fields, key).await["error"],
            "invalid_client"
        );
        rig.run("root", &format!("agents release {id}")).await.succeeded();
        assert!(!rig.run("root", "agents list").await.succeeded().contains(id));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs oidc-provider: run tests/run"]
async fn registration_answers_with_the_error_codes_of_rfc_7591() {
    let mut rig = Rig::start("jwt", free_address()).await;
    let token = rig.issuer.account_token("cli", "root", &rig.portal).await;
    let address = rig.sidecar.portal.unwrap();
    let post = async |body: &str| {
        let headers = vec![("authorization".into(), format!("Bearer {token}"))];
        let (method, host, target) = ("POST".into(), address.to_string(), "/api/agents".into());
        let wire = Wire { method, host, target, headers, body: body.into() };
        let seen = exchange(Box::new(TcpStream::connect(address).await.unwrap()), &wire, false)
            .await
            .unwrap();
        assert_eq!(seen.header("content-type"), Some("application/json"));
        (seen.status, seen.json())
    };
    let with = |more: &str| format!(r#"{{"tools": ["acme:crm:search"], {more}}}"#);
    for (body, error) in [
        ("{".to_owned(), "invalid_client_metadata"),
        (r#"{"tools": "acme:crm:search"}"#.to_owned(), "invalid_client_metadata"),
        (with(r#""attest": "never""#), "invalid_client_metadata"),
        (with(r#""grant_types": ["nonsense"]"#), "invalid_client_metadata"),
        (with(r#""redirect_uris": ["nowhere"]"#), "invalid_redirect_uri"),
    ] {
        let (status, answer): (_, Value) = post(&body).await;
        assert_eq!((status, &answer["error"]), (400, &json!(error)), "{body}: {answer}");
    }
    rig.issuer.process.0.kill().unwrap();
    rig.issuer.process.exit().await;
    let (status, answer) = post(&with(r#""client_name": "x""#)).await;
    assert_eq!(status, 503);
    assert!(answer["error_description"].as_str().unwrap().contains(&rig.issuer.issuer));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs oidc-provider: run tests/run"]
async fn a_revocation_ends_the_stream_that_the_proxy_holds() {
    let upstream = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let rig = Rig::start("jwt", upstream.local_addr().unwrap()).await;
    let token = rig.issuer.account_token("cli", "olga", URL).await;
    let listening = rig.call(&token, Draft::person("").request("GET", URL));
    let revoking = async {
        let (mut stream, _) = upstream.accept().await.unwrap();
        let head = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n: open\n\n";
        assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
        stream.write_all(head.as_bytes()).await.unwrap();
        rig.run("root", "revoke --subject olga").await.succeeded();
        // It never ends the stream itself.
        drop(stream.read_to_end(&mut Vec::new()).await);
    };
    let (seen, ()) = tokio::join!(listening, revoking);
    assert_eq!(seen.status, 200);
    crate::support::eventually("the outcome names the cause", async || {
        rig.world.read("audit.jsonl").contains(r#""failure":"caller_revoked""#)
    })
    .await;
}
