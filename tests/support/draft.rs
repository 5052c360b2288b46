use std::sync::Arc;

use serde_json::{Value, json};
use toolgate::base::clock::Time;
use toolgate::call::{Headers, Request};
use toolgate::dev::signer::{Signer, merged, proof_claims};

use super::{ISSUER, URL, World};

/// A valid call, before it is signed. A test changes one thing. In changes, null removes a member.
#[derive(Clone)]
pub struct Draft {
    pub method: String,
    pub url: String,
    pub body: Vec<u8>,
    claims: Value,
    /// Seconds from now, by claim.
    times: Vec<(&'static str, i64)>,
    token_header: Value,
    proof_claims: Value,
    proof_header: Value,
    proof_age: i64,
    dpop: bool,
    token_signer: Option<Arc<Signer>>,
    proof_signer: Option<Arc<Signer>>,
    edits: Vec<Edit>,
    /// Whether to retry after a nonce challenge, as clients do.
    pub follows_nonce: bool,
}

type Edit = Arc<dyn Fn(&mut Wire) + Send + Sync>;

impl Draft {
    /// The agent `bot` calls acme:crm:search, with a DPoP-bound token.
    pub fn agent() -> Self {
        let claims = json!({"sub": "svc", "client_id": "bot", "roles": ["stoa.agent"]});
        Self { dpop: true, ..Self::person("").claims(claims) }
    }

    /// `bob` of acme makes the same call with a bearer token.
    pub fn person(role: &str) -> Self {
        let draft = Self {
            method: "POST".into(),
            url: URL.into(),
            body: Vec::new(),
            claims: json!({"iss": ISSUER, "aud": URL, "sub": "bob", "client_id": "web", "tenant": "acme", "roles": [role]}),
            times: vec![("iat", 0), ("exp", 600)],
            token_header: json!({}),
            proof_claims: json!({}),
            proof_header: json!({}),
            proof_age: 0,
            dpop: false,
            token_signer: None,
            proof_signer: None,
            edits: Vec::new(),
            follows_nonce: true,
        };
        draft.tool("acme:crm:search", json!({"query": "Ada"}))
    }

    pub fn tool(self, name: &str, arguments: Value) -> Self {
        self.rpc("tools/call", json!({"name": name, "arguments": arguments}))
    }

    pub fn rpc(self, method: &str, params: Value) -> Self {
        self.body(
            json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}).to_string(),
        )
    }

    pub fn body(self, body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// A request to another URL, with no body. The token's audience stays as it is.
    pub fn request(self, method: &str, url: &str) -> Self {
        Self { method: method.into(), url: url.into(), body: Vec::new(), ..self }
    }

    /// The same message to another server, with a token for it.
    pub fn to(self, url: &str) -> Self {
        Self { url: url.into(), ..self.claims(json!({"aud": url})) }
    }

    pub fn claims(mut self, changes: Value) -> Self {
        self.claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self
    }

    pub fn time(mut self, claim: &'static str, from_now: i64) -> Self {
        self.times.push((claim, from_now));
        self
    }

    pub fn token_header(self, token_header: Value) -> Self {
        Self { token_header, ..self }
    }

    pub fn proof(self, proof_claims: Value) -> Self {
        Self { proof_claims, ..self }
    }

    pub fn proof_header(self, proof_header: Value) -> Self {
        Self { proof_header, ..self }
    }

    pub fn proof_age(self, proof_age: i64) -> Self {
        Self { proof_age, ..self }
    }

    pub fn dpop(self, dpop: bool) -> Self {
        Self { dpop, ..self }
    }

    pub fn signed_by(self, signer: impl Into<Arc<Signer>>) -> Self {
        Self { token_signer: Some(signer.into()), ..self }
    }

    pub fn proved_by(self, signer: impl Into<Arc<Signer>>) -> Self {
        Self { proof_signer: Some(signer.into()), ..self }
    }

    pub fn ignoring_nonces(self) -> Self {
        Self { follows_nonce: false, ..self }
    }

    /// Changes the request after it is signed.
    pub fn edit(mut self, edit: impl Fn(&mut Wire) + Send + Sync + 'static) -> Self {
        self.edits.push(Arc::new(edit));
        self
    }

    /// Sets a header, in place of any of that name.
    pub fn header(self, name: &'static str, value: impl Into<String>) -> Self {
        let value = value.into();
        self.without(name).edit(move |wire| wire.headers.push((name.into(), value.clone())))
    }

    pub fn without(self, name: &'static str) -> Self {
        self.edit(move |wire| wire.headers.retain(|(own, _)| own != name))
    }

    pub fn twice(self, name: &'static str) -> Self {
        self.edit(move |wire| wire.headers.push((name.into(), wire.header(name).to_owned())))
    }

    pub fn rewrite(
        self,
        name: &'static str,
        change: impl Fn(&str) -> String + Send + Sync + 'static,
    ) -> Self {
        self.edit(move |wire| {
            wire.headers
                .iter_mut()
                .filter(|(own, _)| own == name)
                .for_each(|(_, value)| *value = change(value))
        })
    }

    pub fn token(&self, world: &World, now: Time) -> String {
        let times = Value::from_iter(
            self.times.iter().map(|&(claim, offset)| (claim, now.unix() + offset)),
        );
        let bound = json!({"cnf": self.dpop.then(|| json!({"jkt": world.client.thumbprint().to_string()}))});
        let signer = self.token_signer.as_deref().unwrap_or(&world.issuer);
        signer
            .sign(
                &merged(signer.token_header(), self.token_header.clone()),
                &merged(merged(times, bound), self.claims.clone()),
            )
            .unwrap()
    }

    pub fn wire(&self, world: &World, now: Time, nonce: Option<&str>) -> Wire {
        self.wire_with(&self.token(world, now), world, now, nonce)
    }

    pub fn wire_with(&self, token: &str, world: &World, now: Time, nonce: Option<&str>) -> Wire {
        let (_, rest) = self.url.split_once("://").unwrap();
        let (host, target) = rest.split_at(rest.find('/').unwrap());
        let scheme = if self.dpop { "DPoP" } else { "Bearer" };
        let mut headers = vec![("authorization".to_owned(), format!("{scheme} {token}"))];
        if self.dpop {
            let signer = self.proof_signer.as_deref().unwrap_or(&world.client);
            let made = Time::from_unix(now.unix() - self.proof_age);
            let claims =
                proof_claims(&self.method, self.url.split('?').next().unwrap(), token, nonce, made);
            let header = merged(signer.proof_header(), self.proof_header.clone());
            headers.push((
                "dpop".into(),
                signer.sign(&header, &merged(claims, self.proof_claims.clone())).unwrap(),
            ));
        }
        if !self.body.is_empty() {
            headers.push(("content-type".into(), "application/json".into()));
            headers.push(("content-length".into(), self.body.len().to_string()));
        }
        let mut wire = Wire {
            method: self.method.clone(),
            host: host.into(),
            target: target.into(),
            headers,
            body: self.body.clone(),
        };
        self.edits.iter().for_each(|edit| edit(&mut wire));
        wire
    }

    /// Sends the call through a door, and again with the nonce if it is challenged for one.
    pub async fn send(&self, world: &World, now: Time, door: impl AsyncFn(&Wire) -> Seen) -> Seen {
        let seen = door(&self.wire(world, now, None)).await;
        match seen.header("dpop-nonce").filter(|_| self.follows_nonce && seen.status == 401) {
            Some(nonce) => door(&self.wire(world, now, Some(nonce))).await,
            None => seen,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Wire {
    pub method: String,
    pub host: String,
    pub target: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Wire {
    pub fn request(&self) -> Request<'_> {
        let headers = Headers::new(
            self.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect(),
        );
        Request {
            method: &self.method,
            host: &self.host,
            target: &self.target,
            headers,
            body: &self.body,
            ..Request::default()
        }
    }

    pub fn header(&self, name: &str) -> &str {
        find(&self.headers, name).unwrap()
    }
}

/// What the client got, and what the upstream did.
#[derive(Debug, Default)]
pub struct Seen {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: String,
    /// The headers of the forwarded request, if there was one.
    pub upstream: Option<Vec<(String, String)>>,
}

impl Seen {
    /// `forwarded`, a refusal's code, or `answered` for a response that is neither.
    pub fn reason(&self) -> &str {
        let refusal = self.header("x-toolgate-reason");
        assert!(refusal.is_none() || self.upstream.is_none(), "a refused call was forwarded");
        refusal.unwrap_or(if self.upstream.is_some() { "forwarded" } else { "answered" })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        find(&self.headers, name)
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        self.headers
            .iter()
            .filter(|(own, _)| own == name)
            .map(|(_, value)| value.as_str())
            .collect()
    }

    /// A header that the upstream got, which it must have got no more than once.
    pub fn told(&self, name: &str) -> Option<&str> {
        let headers = self.upstream.as_ref().unwrap_or_else(|| panic!("not forwarded: {self:?}"));
        assert!(headers.iter().filter(|(own, _)| own == name).count() <= 1, "{name} came twice");
        find(headers, name)
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// The refusal's message.
    pub fn message(&self) -> String {
        let json = self.json();
        json.pointer("/error/message")
            .or(json.get("detail"))
            .and_then(Value::as_str)
            .unwrap()
            .to_owned()
    }
}

fn find<'a>(headers: &'a [(String, String)], name: &str) -> Option<&'a str> {
    headers.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
}
