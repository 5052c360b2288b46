//! A throwaway OpenID Connect issuer, at which anyone can sign in as one person with no password.

use std::convert::Infallible;
use std::sync::Arc;

use http::Method;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::signer::{Signer, merged};
use crate::base::clock::Clock;
use crate::base::crypto::{Digest, hex, random};
use crate::gate::Reply;
use crate::serve::front::respond;
use crate::serve::listener::Listener;
use crate::serve::portal::Fields;

pub struct DevIssuer {
    pub url: String,
    pub key: Signer,
    /// The one resource that it serves, and the only place that it sends codes to.
    pub portal_url: String,
    /// The person's `sub`, `client_id` and other claims.
    pub person: Value,
    pub codes: Mutex<Vec<Code>>,
}

pub struct Code {
    text: String,
    challenge: String,
    nonce: Option<String>,
}

impl DevIssuer {
    /// Serves until the runtime ends.
    pub fn spawn(self: Arc<Self>, listener: Listener) {
        tokio::spawn(listener.accept_until(std::future::pending::<()>(), move |connection| {
            let issuer = Arc::clone(&self);
            let service = service_fn(move |request| {
                let issuer = Arc::clone(&issuer);
                async move {
                    let reply = issuer.answer(request).await;
                    let refusal = || reply_with(400, json!({"error": "invalid_request"}));
                    Ok::<_, Infallible>(respond(reply.unwrap_or_else(refusal)))
                }
            });
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(connection), service));
        }));
    }

    /// The person's token for the portal.
    pub fn access_token(&self) -> Result<String, String> {
        self.token(self.person.clone(), &self.portal_url)
    }

    /// An access token that lives as long as an agent's may.
    pub fn token(&self, claims: Value, audience: &str) -> Result<String, String> {
        self.key.sign(&self.key.token_header(), &merged(claims, self.terms(audience.into())))
    }

    async fn answer(&self, request: http::Request<Incoming>) -> Option<Reply> {
        let (head, body) = request.into_parts();
        let body = Limited::new(body, 16 << 10).collect().await.ok()?.to_bytes();
        let query = Fields::parse(head.uri.query().unwrap_or_default().as_bytes());
        let url = &self.url;
        match (head.method, head.uri.path()) {
            (Method::GET, "/.well-known/openid-configuration") => {
                let (authorize, token) = (format!("{url}/authorize"), format!("{url}/token"));
                let metadata = json!({"issuer": url, "authorization_endpoint": authorize, "token_endpoint": token});
                Some(reply_with(200, metadata))
            }
            (Method::GET, "/authorize") => {
                let name = self.person.get("sub")?.as_str()?;
                let Ok(name) = askama::filters::escape(name, askama::filters::Html);
                let body = include_str!("issuer.html").replace("NAME", &name.to_string());
                let headers = vec![("content-type", "text/html; charset=utf-8".into())];
                Some(Reply { status: 200, headers, body })
            }
            (Method::POST, "/authorize") => self.authorize(&query),
            (Method::POST, "/token") => self.redeem(&Fields::parse(&body)),
            _ => None,
        }
    }

    fn authorize(&self, query: &Fields) -> Option<Reply> {
        let field = |name| query.all(name).next();
        let back = field("redirect_uri")
            .filter(|uri| uri.strip_suffix("/callback") == Some(&self.portal_url))?;
        let code = Code {
            text: hex(random::<16>()),
            challenge: field("code_challenge")?.to_owned(),
            nonce: field("nonce").map(str::to_owned),
        };
        let answer = [("code", &*code.text), ("state", field("state")?), ("iss", &self.url)];
        let back = url::Url::parse_with_params(back, answer).ok()?;
        let mut codes = self.codes.lock();
        codes.insert(0, code);
        codes.truncate(100);
        Some(Reply { status: 303, headers: vec![("location", back.into())], body: String::new() })
    }

    fn redeem(&self, form: &Fields) -> Option<Reply> {
        let (text, verifier) = (form.all("code").next()?, form.all("code_verifier").next()?);
        let code = self.codes.lock().extract_if(.., |code| code.text == text).next()?;
        (code.challenge == Digest::of(verifier.as_bytes()).to_string()).then_some(())?;
        let terms = self.terms(self.person.get("client_id")?.clone());
        let identity = merged(terms, json!({"sub": self.person.get("sub"), "nonce": code.nonce}));
        let header = merged(self.key.token_header(), json!({"typ": "JWT"}));
        let tokens = json!({
            "token_type": "Bearer",
            "access_token": self.access_token().ok()?,
            "id_token": self.key.sign(&header, &identity).ok()?,
        });
        Some(reply_with(200, tokens))
    }

    fn terms(&self, audience: Value) -> Value {
        let now = Clock::system().now().unix();
        json!({"iss": self.url, "aud": audience, "iat": now, "exp": now + 600})
    }
}

fn reply_with(status: u16, body: Value) -> Reply {
    let headers = vec![("content-type", "application/json".into())];
    Reply { status, headers, body: body.to_string() }
}
