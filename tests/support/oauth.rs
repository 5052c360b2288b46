//! A real authorization server, `oidc-provider`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use reqwest::{Client, Identity, RequestBuilder};
use serde_json::{Value, json};
use toolgate::base::clock::Clock;
use toolgate::base::crypto::Digest;
use toolgate::base::http;
use toolgate::dev::signer::{Signer, merged, proof_claims};
use url::{Url, form_urlencoded};

use super::node::{node, serve};
use super::process::Process;
use super::servers::{Authority, Certificate};

/// Of every configured client that names none.
pub const SECRET: &str = "secret";

/// What a token is bound to. A certificate needs `start_tls`, and a client with
/// `tls_client_certificate_bound_access_tokens`.
#[derive(Clone, Copy)]
pub enum Bound<'a> {
    No,
    Key(&'a Signer),
    Certificate(&'a Certificate),
}

/// Its endpoints are in its discovery document: `/auth`, `/token`, `/token/introspection`,
/// `/token/revocation`, `/reg` and `/jwks`. The sign-in form has a field `login` and a button.
pub struct AuthorizationServer {
    pub process: Process,
    pub issuer: String,
    ca_pem: Option<String>,
}

impl AuthorizationServer {
    /// `config` is the `Config` of `tests/peers/authorization_server.ts`.
    pub async fn start(folder: &Path, config: Value) -> Self {
        let mut command = node("authorization_server.ts");
        let (process, issuer) = serve(command.arg(config.to_string()), folder, "issuer").await;
        Self { process, issuer, ca_pem: None }
    }

    pub async fn start_tls(folder: &Path, config: Value, authority: &Authority) -> Self {
        let own = authority.issue("issuer");
        let config = merged(config, json!({"tls": {"cert": own.pem, "key": own.key_pem}}));
        Self { ca_pem: Some(authority.pem()), ..Self::start(folder, config).await }
    }

    /// A client's own token, by client credentials.
    pub async fn token(&self, client: &str, resource: &str, bound: Bound<'_>) -> String {
        let fields = [("grant_type", "client_credentials"), ("resource", resource)];
        self.redeem((client, SECRET), &fields, bound).await
    }

    /// An account's token, by the code flow. The client has exactly one of `redirect_uris`.
    pub async fn account_token(&self, client: &str, account: &str, resource: &str) -> String {
        let verifier = "v".repeat(43);
        let query = [
            ("client_id", client),
            ("response_type", "code"),
            ("scope", "openid"),
            ("resource", resource),
            ("code_challenge_method", "S256"),
            ("code_challenge", &Digest::of(verifier.as_bytes()).to_string()),
        ];
        let start = Url::parse_with_params(&format!("{}/auth", self.issuer), query).unwrap();
        let back = self.sign_in(start, account).await;
        let code = back.query_pairs().find(|(name, _)| name == "code");
        let (_, code) = code.unwrap_or_else(|| panic!("no code in {back}"));
        let fields =
            [("grant_type", "authorization_code"), ("code", &code), ("code_verifier", &verifier)];
        self.redeem((client, SECRET), &fields, Bound::No).await
    }

    /// Follows an authorization request as a browser would, and gives the URL that leads back.
    pub async fn sign_in(&self, mut url: Url, account: &str) -> Url {
        let (client, mut cookies) = (self.client(Bound::No), BTreeMap::<String, String>::new());
        while url.origin().ascii_serialization() == self.issuer {
            let request = match url.path().starts_with("/interaction/") {
                true => form(client.post(url.clone()), &[("login", account)]),
                false => client.get(url.clone()),
            };
            let jar = cookies.values().map(String::as_str).collect::<Vec<_>>().join("; ");
            let response = request.header("cookie", jar).send().await.unwrap();
            for line in response.headers().get_all("set-cookie") {
                let cookie = cookie::Cookie::parse(line.to_str().unwrap()).unwrap();
                cookies.insert(cookie.name().into(), cookie.stripped().to_string());
            }
            let Some(next) = response.headers().get("location") else {
                panic!("signing in stopped at {url}: {}", response.text().await.unwrap())
            };
            url = url.join(next.to_str().unwrap()).unwrap();
        }
        url
    }

    /// The access token that a token request gets. `client` is an id and a secret.
    pub async fn redeem(
        &self,
        client: (&str, &str),
        fields: &[(&str, &str)],
        bound: Bound<'_>,
    ) -> String {
        let answer = self.post("/token", client, fields, bound).await;
        answer["access_token"].as_str().unwrap_or_else(|| panic!("no token: {answer}")).to_owned()
    }

    /// Posts a form as a client, and gives the JSON of the answer, or null if it has no body.
    pub async fn post(
        &self,
        path: &str,
        (client, secret): (&str, &str),
        fields: &[(&str, &str)],
        bound: Bound<'_>,
    ) -> Value {
        let url = format!("{}{path}", self.issuer);
        let mut request = self.client(bound).post(&url).basic_auth(client, Some(secret));
        if let Bound::Key(key) = bound {
            let claims = proof_claims("POST", &url, "", None, Clock::system().now());
            let claims = merged(claims, json!({"ath": null}));
            request = request.header("dpop", key.sign(&key.proof_header(), &claims).unwrap());
        }
        let body = form(request, fields).send().await.unwrap().bytes().await.unwrap();
        serde_json::from_slice(&body).unwrap_or_default()
    }

    /// Trusts this server, and follows no redirect.
    pub fn client(&self, bound: Bound<'_>) -> Client {
        let (url, patience) = (self.issuer.parse().unwrap(), Duration::from_mins(1));
        let mut builder = http::client(&url, self.ca_pem.as_deref(), patience).unwrap();
        if let Bound::Certificate(Certificate { pem, key_pem, .. }) = bound {
            builder =
                builder.identity(Identity::from_pem(format!("{pem}{key_pem}").as_bytes()).unwrap());
        }
        builder.build().unwrap()
    }
}

fn form(request: RequestBuilder, fields: &[(&str, &str)]) -> RequestBuilder {
    let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
    request.header("content-type", "application/x-www-form-urlencoded").body(body)
}
