//! The demo's issuer.

use std::sync::Arc;

use http::Method;
use serde_json::{Value, json};
use toolgate::base::clock::Clock;
use toolgate::base::crypto::Digest;
use toolgate::dev::client::{Client, Credentials};
use toolgate::dev::issuer::DevIssuer;
use toolgate::dev::signer::Signer;
use toolgate::identity::jws::Algorithm;

use crate::site::{Site, listener, world};
use crate::support::Gateway;
use crate::tab::fields;

/// A portal on loopback, with the demo's issuer. Returns the claims that make a token that issuer's.
pub fn with_dev_issuer() -> (Site, Value) {
    let (mut world, portal, (door, address)) = (world(), listener(), listener());
    let issuer = DevIssuer {
        url: format!("http://{address}"),
        key: Signer::generate(Algorithm::Es256).unwrap(),
        portal_url: format!("http://{}", portal.1),
        person: json!({"sub": "alice", "client_id": "portal", "tenant": "acme"}),
        codes: <_>::default(),
    };
    let keys = json!({"keys": [world.issuer.published(), issuer.key.published()]});
    world.write("jwks.json", keys.to_string());
    let consent = json!({"sentence": "Removes the customer and all their orders, for good."});
    let tools = json!({"delete_customer": {"effect": "destructive", "consent": consent}});
    let allowed = ["acme:crm:delete_customer", "acme:crm:merge", "crm://customers/*"];
    let policy = r#"require_approval if input.tool.kind == "resource""#;
    world.write("policy.rego", format!("package toolgate\nallow := true\n{policy}\n"));
    world
        .set("/issuers/0", json!({"issuer": issuer.url}))
        .set("/portal", json!({"url": issuer.portal_url, "sign_in": [{"client_id": "portal"}]}))
        .set("/catalog/apis/0/tools", tools)
        .set("/agents/0", json!({"client_id": "support-bot", "tools": allowed}));
    let claims = json!({"iss": issuer.url, "client_id": "support-bot"});
    Arc::new(issuer).spawn(door);
    (Site::on(Gateway::starting(world, Clock::system()), portal), claims)
}

#[tokio::test]
async fn a_code_goes_only_to_the_portal_and_works_once_with_its_verifier() {
    let (site, claims) = with_dev_issuer();
    let post = async |target: String, body: String| {
        let url = format!("{}{target}", claims["iss"].as_str().unwrap()).parse().unwrap();
        let mut client = Client::new(url, Credentials::default()).unwrap();
        client.send(Method::POST, &[], Some(body)).await.unwrap()
    };
    let authorize = async |portal: &str| {
        let query =
            format!("state=s&code_challenge={}&redirect_uri={portal}/callback", Digest::of(b"v"));
        let answer = post(format!("/authorize?{query}"), String::new()).await;
        Some(fields(answer.header("location")?.split_once('?')?.1)["code"].clone())
    };
    let redeem = async |code: &str, verifier: &str| {
        post("/token".into(), format!("code={code}&code_verifier={verifier}")).await.status
    };
    assert_eq!(authorize("https://other.test").await, None);
    assert_eq!(redeem(&authorize(&site.url()).await.unwrap(), "other").await, 400);
    let code = authorize(&site.url()).await.unwrap();
    assert_eq!([redeem(&code, "v").await, redeem(&code, "v").await], [200, 400]);
}
