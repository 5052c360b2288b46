//! An HTTP and MCP client that can prove it holds a token's key or certificate.

use std::time::Duration;

use http::{HeaderMap, Method};
use serde_json::{Value, json};
use url::Url;

use super::signer::{Signer, merged, proof_claims};
use crate::base::clock::Clock;
use crate::base::http as outbound;
use crate::call::mcp::{MODERN, REVISIONS, VERSION_KEY};

#[derive(Default)]
pub struct Credentials {
    pub token: Option<String>,
    pub proof_key: Option<Signer>,
    /// A certificate and its key, as PEM.
    pub identity_pem: Option<String>,
    pub ca_pem: Option<String>,
    /// Where to connect, when the URL's own host is not the way in.
    pub via: Option<Url>,
    pub headers: Vec<(String, String)>,
}

pub struct Client {
    pub url: Url,
    http: reqwest::Client,
    credentials: Credentials,
    nonce: Option<String>,
    /// The headers of a session with a server from before 2026-07-28.
    session: Option<Vec<(String, String)>>,
    requests: u64,
    last: Option<reqwest::Request>,
}

pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Set only on the gate's own refusals.
    pub fn reason(&self) -> Option<&str> {
        self.header("x-toolgate-reason")
    }

    /// The body as JSON; of an event stream, the last event that answers a request.
    pub fn json(&self) -> Option<Value> {
        if !self.header("content-type").is_some_and(|kind| kind.starts_with("text/event-stream")) {
            return serde_json::from_str(&self.body).ok();
        }
        let data = |event: &str| {
            event
                .lines()
                .filter_map(|line| line.strip_prefix("data:"))
                .collect::<Vec<_>>()
                .join("\n")
        };
        let events = self.body.replace("\r\n", "\n");
        let mut messages = events
            .rsplit("\n\n")
            .filter_map(|event| serde_json::from_str::<Value>(&data(event)).ok());
        messages.find(|message| message.get("method").is_none())
    }

    /// The message of a refusal or of a JSON-RPC error.
    pub fn error(&self) -> Option<String> {
        let json = self.json().unwrap_or_default();
        let failed = !(200..300).contains(&self.status)
            || (json.get("jsonrpc").is_some() && json.get("error").is_some());
        let message = json.pointer("/error/message").or(json.get("detail")).and_then(Value::as_str);
        failed.then(|| message.unwrap_or(self.body.trim()).to_owned())
    }
}

impl Client {
    pub fn new(url: Url, credentials: Credentials) -> Result<Self, String> {
        let place = credentials.via.as_ref().unwrap_or(&url);
        let mut builder =
            outbound::client(place, credentials.ca_pem.as_deref(), Duration::from_mins(2))?;
        if let Some(pem) = &credentials.identity_pem {
            builder = builder.identity(
                reqwest::Identity::from_pem(pem.as_bytes())
                    .map_err(|_| "the client certificate or its key is not PEM")?,
            );
        }
        // HTTP/2 would take its authority from the address connected to, not from `Host`.
        let builder = if credentials.via.is_some() { builder.http1_only() } else { builder };
        let http = builder.build().map_err(|error| outbound::causes(&error))?;
        Ok(Self { url, http, credentials, nonce: None, session: None, requests: 0, last: None })
    }

    /// Sends one request, and again if the gate asks for a nonce.
    pub async fn send(
        &mut self,
        method: Method,
        headers: &[(String, String)],
        body: Option<String>,
    ) -> Result<Response, String> {
        let response = self.send_once(method.clone(), headers, body.clone()).await?;
        match response.status == 401 && response.header("dpop-nonce").is_some() {
            true => self.send_once(method, headers, body).await,
            false => Ok(response),
        }
    }

    /// Sends the last request again, byte for byte, as an eavesdropper would.
    pub async fn replay(&mut self) -> Result<Response, String> {
        let request = self.last.take().ok_or("nothing has been sent")?;
        self.execute(request).await
    }

    /// Calls an MCP method in the newest revision, and shakes hands if the server turns out to be older.
    pub async fn rpc(&mut self, method: &str, params: Value) -> Result<Response, String> {
        if self.session.is_none() {
            let response = self.post_modern(method, params.clone()).await?;
            if response.reason().is_some()
                || !matches!(response.status, 400 | 404 | 405 | 406 | 422)
            {
                return Ok(response);
            }
            if self.initialize().await?.error().is_some() {
                return Ok(response);
            }
        }
        self.post(method, params, self.session.clone().unwrap_or_default()).await
    }

    /// Ends the session, if one was opened.
    pub async fn close(&mut self) {
        if let Some(headers) = self.session.take().filter(|headers| headers.len() > 1) {
            drop(self.send(Method::DELETE, &headers, None).await);
        }
    }

    async fn post_modern(&mut self, method: &str, params: Value) -> Result<Response, String> {
        let mut headers = vec![
            ("mcp-protocol-version".into(), MODERN.into()),
            ("mcp-method".into(), method.into()),
        ];
        let name = params.get("name").or(params.get("uri")).and_then(Value::as_str);
        headers.extend(name.map(|name| ("mcp-name".into(), mirrored(name))));
        let meta = json!({VERSION_KEY: MODERN, "io.modelcontextprotocol/clientCapabilities": {}, "io.modelcontextprotocol/clientInfo": client_info()});
        self.post(method, merged(params, json!({"_meta": meta})), headers).await
    }

    async fn initialize(&mut self) -> Result<Response, String> {
        let [_, newest_with_handshake, ..] = REVISIONS;
        let params = json!({"protocolVersion": newest_with_handshake, "capabilities": {}, "clientInfo": client_info()});
        let response = self.post("initialize", params, Vec::new()).await?;
        if let Some(version) = response
            .json()
            .as_ref()
            .and_then(|json| json.pointer("/result/protocolVersion")?.as_str())
        {
            let mut headers = vec![("mcp-protocol-version".to_owned(), version.to_owned())];
            headers.extend(
                response.header("mcp-session-id").map(|id| ("mcp-session-id".into(), id.into())),
            );
            self.post("notifications/initialized", json!({}), headers.clone()).await?;
            self.session = Some(headers);
        }
        Ok(response)
    }

    async fn post(
        &mut self,
        method: &str,
        params: Value,
        mut headers: Vec<(String, String)>,
    ) -> Result<Response, String> {
        self.requests += 1;
        let id = (!method.starts_with("notifications/")).then_some(self.requests);
        let message = merged(
            json!({"jsonrpc": "2.0", "method": method, "params": params}),
            json!({"id": id}),
        );
        headers.push(("accept".into(), "application/json, text/event-stream".into()));
        self.send(Method::POST, &headers, Some(message.to_string())).await
    }

    async fn send_once(
        &mut self,
        method: Method,
        headers: &[(String, String)],
        body: Option<String>,
    ) -> Result<Response, String> {
        let Credentials { token, proof_key, via, headers: extra, .. } = &self.credentials;
        let mut address = via.clone().unwrap_or_else(|| self.url.clone());
        address.set_path(self.url.path());
        address.set_query(self.url.query());
        let mut request = self.http.request(method.clone(), address);
        if via.is_some() {
            request = request.header("host", self.url.authority());
        }
        request = headers
            .iter()
            .chain(extra)
            .fold(request, |request, (name, value)| request.header(name, value));
        request = match (token, proof_key) {
            (Some(token), Some(key)) => {
                let url = self.url.origin().ascii_serialization() + self.url.path();
                let claims = proof_claims(
                    method.as_str(),
                    &url,
                    token,
                    self.nonce.as_deref(),
                    Clock::system().now(),
                );
                request
                    .header("authorization", format!("DPoP {token}"))
                    .header("dpop", key.sign(&key.proof_header(), &claims)?)
            }
            (Some(token), None) => request.bearer_auth(token),
            (None, _) => request,
        };
        if let Some(body) = body {
            let typed = extra.iter().any(|(name, _)| name.eq_ignore_ascii_case("content-type"));
            request =
                if typed { request } else { request.header("content-type", "application/json") }
                    .body(body);
        }
        self.execute(request.build().map_err(|error| outbound::causes(&error))?).await
    }

    async fn execute(&mut self, request: reqwest::Request) -> Result<Response, String> {
        self.last = request.try_clone();
        let response =
            self.http.execute(request).await.map_err(|error| outbound::causes(&error))?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let body =
            String::from_utf8_lossy(&outbound::body(response, MAX_BODY_BYTES).await?).into_owned();
        let response = Response { status, headers, body };
        self.nonce = response.header("dpop-nonce").map(str::to_owned).or(self.nonce.take());
        Ok(response)
    }
}

fn client_info() -> Value {
    json!({"name": "toolgate", "version": env!("CARGO_PKG_VERSION")})
}

/// A name as `Mcp-Name` carries it.
fn mirrored(name: &str) -> String {
    use base64::prelude::{BASE64_STANDARD, Engine};
    match name.bytes().all(|byte| byte.is_ascii_graphic()) && !name.starts_with("=?") {
        true => name.to_owned(),
        false => format!("=?base64?{}?=", BASE64_STANDARD.encode(name)),
    }
}

const MAX_BODY_BYTES: usize = 64 << 20;
