//! Tokens of a real authorization server, as the gate reads them.

use serde_json::{Value, json};

use crate::support::oauth::{AuthorizationServer, Bound, SECRET};
use crate::support::servers::Authority;
use crate::support::{URL, World};

#[tokio::test]
#[ignore = "needs Node: run tests/run"]
async fn smoke() {
    let (world, authority) = (World::new(), Authority::new());
    let config = json!({
        "clients": [{"client_id": "bot", "claims": {"roles": ["stoa.agent"]}}, {"client_id": "m", "tls_client_certificate_bound_access_tokens": true},
            {"client_id": "web", "redirect_uris": ["http://127.0.0.1:1/cb"]}],
        "accounts": {"bob": {"tenant": "acme", "teams": ["sales"]}},
        "resources": {"https://opaque.test/": {"format": "opaque"}},
        "registration": {"initial_access_token": "first", "claims": {"tenant": "acme"}},
    });
    let server = AuthorizationServer::start_tls(world.dir.path(), config, &authority).await;
    println!("T {}", server.token("bot", URL, Bound::Key(&world.client)).await);
    println!("T {}", server.token("m", URL, Bound::Certificate(&authority.issue("m"))).await);
    println!("T {}", server.account_token("web", "bob", URL).await);
    let opaque = server.token("bot", "https://opaque.test/", Bound::Key(&world.client)).await;
    println!("{}", server.post("/token/introspection", ("web", SECRET), &[("token", &opaque)], Bound::No).await);
    let made = server.client(Bound::No).post(format!("{}/reg", server.issuer)).bearer_auth("first").header("content-type", "application/json")
        .body(json!({"grant_types": ["client_credentials"], "response_types": []}).to_string()).send().await.unwrap().text().await.unwrap();
    println!("{made}");
    let made: Value = serde_json::from_str(&made).unwrap();
    println!("T {}", server.redeem((made["client_id"].as_str().unwrap(), made["client_secret"].as_str().unwrap()), &[("grant_type", "client_credentials"), ("resource", URL)], Bound::No).await);
    println!("{}{}", world.read("issuer.out"), world.read("issuer.err"));
}
