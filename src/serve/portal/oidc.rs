//! The authorization code flow with PKCE, which gets a browser an access token for the portal.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use url::{Url, form_urlencoded};

use super::Fields;
use super::sign_ins::Marks;
use crate::base::clock::Time;
use crate::base::crypto::{Digest, base64url, from_base64url, random};
use crate::base::http;
use crate::base::json::Json;
use crate::base::log;
use crate::base::names::{cut, excerpt};
use crate::call::{Headers, Request};
use crate::config::{AudienceParameter, ClientAuth, Portal, SignIn};
use crate::denial::{Denial, Reason};
use crate::gate::{Desk, Gate};
use crate::identity::jws::{self, Algorithm, Jws};
use crate::identity::signer::{Signer, merged, proof_claims};

/// A sign-in that has gone to the issuer. It waits in a cookie that is named after its `state`.
#[derive(Serialize, Deserialize)]
pub struct Attempt {
    /// The id of the request to come back to. No URL is kept, so none can be slipped in.
    pub request: Option<String>,
    redirect_uri: String,
    verifier: String,
    nonce: String,
}

/// Someone who has signed in.
#[derive(Serialize, Deserialize)]
pub struct Visitor {
    pub token: String,
    /// The private key that the token is bound to.
    proof_key: Option<String>,
    /// From the ID token, and only to be shown to its owner.
    pub name: Option<String>,
    pub marks: Marks,
}

impl Attempt {
    pub fn new(client: &SignIn, request: Option<String>) -> Self {
        let [verifier, nonce] = [(); 2].map(|()| base64url(random::<32>()));
        Self { request, redirect_uri: client.redirect_uri.clone(), verifier, nonce }
    }

    /// With `afresh`, the issuer is asked not to rely on a session of its own.
    pub async fn start(
        &self,
        (portal, client): (&Portal, &SignIn),
        state: &str,
        afresh: bool,
    ) -> Result<Url, Denial> {
        let mut url = client.endpoints().await.map_err(unavailable)?.authorization;
        let audience = match client.audience_parameter {
            AudienceParameter::Neither => None,
            named => Some((named.as_str(), &portal.url)),
        };
        url.query_pairs_mut()
            .extend_pairs([
                ("response_type", "code"),
                ("client_id", &client.client_id),
                ("redirect_uri", &self.redirect_uri),
                ("state", state),
                ("code_challenge", &Digest::of(self.verifier.as_bytes()).to_string()),
                ("code_challenge_method", "S256"),
            ])
            .extend_pairs((!client.scopes.is_empty()).then(|| ("scope", client.scopes.join(" "))))
            .extend_pairs(is_openid(client).then_some(("nonce", &self.nonce)))
            .extend_pairs(audience)
            .extend_pairs(afresh.then_some(("prompt", "login")));
        Ok(url)
    }

    /// `query` is that of the request with which the issuer sent the browser back.
    pub async fn finish(
        &self,
        (portal, client): (&Portal, &SignIn),
        query: &Fields,
        now: Time,
    ) -> Result<Visitor, Denial> {
        let from_own_issuer = self.redirect_uri == client.redirect_uri
            && query.one("iss")?.is_none_or(|issuer| issuer == client.issuer.name);
        from_own_issuer
            .ok_or_else(|| failed("another issuer answered than the one that was asked"))?;
        if let Some(error) = query.one("error")? {
            return Err(refused(error, query.one("error_description")?));
        }
        let code = query.one("code")?.ok_or_else(|| failed("the issuer sent no `code`"))?;
        let key = client.dpop.then(|| Signer::generate(Algorithm::Es256)).transpose();
        let key = key.map_err(|_| Reason::InternalError)?;
        let answer = self.redeem((portal, client), code, key.as_ref(), now).await?;
        let token = answer.str_at("access_token");
        let is_bound =
            answer.str_at("token_type").is_some_and(|kind| kind.eq_ignore_ascii_case("dpop"));
        Ok(Visitor {
            marks: Marks::default(),
            token: token.ok_or_else(|| unavailable("it gave no `access_token`".into()))?.to_owned(),
            proof_key: key.filter(|_| is_bound).map(|key| base64url(key.der())),
            name: match is_openid(client) {
                true => self.check_id_token(client, answer.str_at("id_token"), now)?,
                false => None,
            },
        })
    }

    async fn redeem(
        &self,
        (portal, client): (&Portal, &SignIn),
        code: &str,
        key: Option<&Signer>,
        now: Time,
    ) -> Result<Json<'static>, Denial> {
        let url = client.endpoints().await.map_err(unavailable)?.token;
        let mut nonce = None;
        loop {
            let mut request =
                self.token_request((portal, client), &url, code).map_err(unavailable)?;
            if let Some(key) = key {
                let target = url.origin().ascii_serialization() + url.path();
                let claims = proof_claims("POST", &target, "", nonce.as_deref(), now);
                request = request.header("dpop", proof(key, merged(claims, json!({"ath": null})))?);
            }
            let response =
                request.send().await.map_err(|error| unavailable(http::causes(&error)))?;
            let (status, offered) =
                (response.status(), response.headers().get("dpop-nonce").cloned());
            let body = http::body(response, MAX_ANSWER_BYTES).await.map_err(unavailable)?;
            let answer = jws::object(&body).filter(|_| !status.is_server_error());
            let answer = answer.ok_or_else(|| unavailable(format!("{url}: status {status}")))?;
            match (answer.str_at("error"), offered) {
                (None, _) => return Ok(answer.owned()),
                (Some("use_dpop_nonce"), Some(offered)) if nonce.is_none() => {
                    nonce = Some(String::from_utf8_lossy(offered.as_bytes()).into_owned());
                }
                (Some(error), _) => return Err(refused(error, answer.str_at("error_description"))),
            }
        }
    }

    fn token_request(
        &self,
        (portal, client): (&Portal, &SignIn),
        url: &Url,
        code: &str,
    ) -> Result<reqwest::RequestBuilder, String> {
        let mut request = client.link()?.client()?.post(url.clone());
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.extend_pairs([
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", &self.redirect_uri),
            ("code_verifier", &self.verifier),
        ]);
        if client.audience_parameter == AudienceParameter::Resource {
            form.append_pair("resource", &portal.url);
        }
        match &client.secret {
            Some((ClientAuth::Basic, secret)) => {
                request = crate::base::http::as_client(request, &client.client_id, secret);
            }
            secret => {
                form.append_pair("client_id", &client.client_id)
                    .extend_pairs(secret.iter().map(|(_, secret)| ("client_secret", secret)));
            }
        }
        Ok(request
            .header("content-type", "application/x-www-form-urlencoded")
            .header("accept", "application/json")
            .body(form.finish()))
    }

    /// Returns the person's name. The token came straight from the issuer and grants nothing,
    /// so its signature is not checked (OpenID Connect Core, section 3.1.3.7).
    fn check_id_token(
        &self,
        client: &SignIn,
        token: Option<&str>,
        now: Time,
    ) -> Result<Option<String>, Denial> {
        let token = token.and_then(|token| Jws::split(token).ok());
        let claims = token.as_ref().and_then(|token| jws::object(&token.payload));
        let claims = claims.ok_or_else(|| failed("the issuer gave no readable ID token"))?;
        let own = Json::text(&client.client_id);
        let expires = claims.get("exp").and_then(Json::as_f64);
        let checks = [
            ("iss", claims.str_at("iss") == Some(&client.issuer.name)),
            ("aud", claims.get("aud").is_some_and(|aud| *aud == own || aud.items().contains(&own))),
            ("nonce", claims.str_at("nonce") == Some(&self.nonce)),
            ("exp", expires.is_some_and(|expires| expires > now.unix() as f64)),
        ];
        if let Some((claim, _)) = checks.iter().find(|(_, holds)| !holds) {
            return Err(failed(format!("the ID token's `{claim}` does not fit this sign-in")));
        }
        let names = ["preferred_username", "email", "name"];
        Ok(names.iter().find_map(|claim| claims.str_at(claim)).map(|name| cut(name).to_owned()))
    }
}

impl Visitor {
    /// Presents the token as a client of the API would, so that it meets the very same checks.
    pub async fn desk(&self, gate: &Arc<Gate>, portal: &Portal) -> Result<Desk, Denial> {
        let mut headers = Vec::new();
        match &self.proof_key {
            None => headers.push(("authorization", format!("Bearer {}", self.token))),
            Some(key) => {
                let key =
                    from_base64url(key).and_then(|der| Signer::from_der(&der, Algorithm::Es256));
                let (now, key) = (gate.now(), key.ok_or(Reason::InternalError)?);
                let nonce = gate.store().nonce(now);
                let claims =
                    proof_claims("GET", &portal.link(None), &self.token, Some(&nonce), now);
                headers.push(("authorization", format!("DPoP {}", self.token)));
                headers.push(("dpop", proof(&key, claims)?));
            }
        }
        let headers =
            Headers::new(headers.iter().map(|(name, value)| (*name, value.as_bytes())).collect());
        let request = Request { method: "GET", headers, ..Request::default() };
        gate.desk(&request, "/approvals").await.map_err(|unidentified| unidentified.denial)
    }
}

fn is_openid(client: &SignIn) -> bool {
    client.scopes.iter().any(|scope| scope == "openid")
}

fn proof(key: &Signer, claims: serde_json::Value) -> Result<String, Denial> {
    key.sign(&key.proof_header(), &claims).map_err(|_| Reason::InternalError.into())
}

pub fn failed(detail: impl Into<std::borrow::Cow<'static, str>>) -> Denial {
    Reason::SignInFailed.because(detail)
}

fn refused(error: &str, description: Option<&str>) -> Denial {
    let description = description.map(|text| format!(": {}", excerpt(text))).unwrap_or_default();
    failed(format!("the issuer said `{}`{description}", excerpt(error)))
}

/// The cause can name hosts inside the operator's network, so only the log gets it.
fn unavailable(cause: String) -> Denial {
    if log::may_repeat() {
        tracing::warn!(cause, "cannot sign anyone in at the issuer");
    }
    Reason::IssuerUnavailable.into()
}

const MAX_ANSWER_BYTES: usize = 256 << 10;
