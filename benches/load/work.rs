//! Makes the requests, and holds the keys that sign them.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use toolgate::approval::ATTESTATION_TYPE;
use toolgate::base::clock::{Clock, Time};
use toolgate::base::crypto::Digest;
use toolgate::base::json::Json;
use toolgate::dev::load::frame;
use toolgate::dev::sample::check_request;
use toolgate::dev::signer::{Signer, merged, proof_claims};
use toolgate::identity::jws::Algorithm;

use crate::calls::{Ask, Bound, Calls};
use crate::servers::Kind;
use crate::setup::{Setup, Size};
use crate::support::servers::{Authority, Certificate};
use crate::support::{ISSUER, URL};

type KeyKind = (Algorithm, Option<usize>);
/// Whose it is, and all that sets it apart from that caller's other tokens.
type TokenKind = (usize, Option<Algorithm>, Bound, usize, bool);

pub struct Work {
    pub issuer: String,
    keys: RefCell<HashMap<KeyKind, Rc<Signer>>>,
    certificates: Vec<Certificate>,
    /// Numbers every call that is made, so that none repeats an earlier one by accident.
    serial: Cell<usize>,
    /// They last ten minutes, which is longer than any part but the soak.
    tokens: RefCell<HashMap<TokenKind, String>>,
}

impl Work {
    pub fn new() -> Self {
        let authority = Authority::new();
        let certificates = (0..100).map(|agent| authority.issue(&format!("agent-{agent}")));
        Self {
            issuer: ISSUER.into(),
            keys: RefCell::default(),
            certificates: certificates.collect(),
            serial: Cell::new(0),
            tokens: RefCell::default(),
        }
    }

    pub fn setup(&self) -> Setup {
        Setup::new(self, Size::Small)
    }

    pub fn forget_tokens(&self) {
        self.tokens.take();
    }

    /// An agent's key, or without one the issuer's.
    pub fn key(&self, algorithm: Algorithm, agent: Option<usize>) -> Rc<Signer> {
        // RSA keys are slow to make, so with the rarer algorithms all agents share a key.
        let owner = agent.map(|agent| if algorithm == Algorithm::Es256 { agent % 100 } else { 0 });
        let generate = || Rc::new(Signer::generate(algorithm).unwrap());
        Rc::clone(self.keys.borrow_mut().entry((algorithm, owner)).or_insert_with(generate))
    }

    pub fn key_set(&self, algorithms: impl IntoIterator<Item = Algorithm>) -> String {
        let keys = algorithms.into_iter().map(|algorithm| self.key(algorithm, None).published());
        json!({"keys": Value::from_iter(keys)}).to_string()
    }

    /// Made ahead of the run. Those that must be fresh are all different; the rest repeat.
    pub fn bodies(&self, calls: Calls, kind: Kind, count: usize) -> Vec<Bytes> {
        let now = Clock::system().now();
        (0..calls.distinct(count)).map(|_| self.body(calls, kind, self.next(calls), now)).collect()
    }

    /// Proofs for a run that begins at the returned instant, each dated when it will be sent.
    pub fn scheduled_proofs(&self, rate: f64, count: usize) -> (Instant, Vec<Bytes>) {
        let (calls, sample) = (Calls::PROOF, count / 100 + 1);
        let (trial, now) = (Instant::now(), Clock::system().now());
        self.bodies(calls, Kind::Toolgate, sample);
        let lead = trial.elapsed().as_secs_f64() / sample as f64 * count as f64 * 1.2;
        let due = |index: usize| Time::from_unix(now.unix() + (lead + index as f64 / rate) as i64);
        let body = |index| self.body(calls, Kind::Toolgate, self.next(calls), due(index));
        (trial + Duration::from_secs_f64(lead), (0..count).map(body).collect())
    }

    fn next(&self, calls: Calls) -> usize {
        let serial = self.serial.replace(self.serial.get() + 1);
        // A prime stride visits all, and not in the order in which they were made.
        if let Ask::OneOf { calls, .. } = calls.ask { serial * 7919 % calls } else { serial }
    }

    /// The same number gives the same call.
    pub fn body(&self, calls: Calls, kind: Kind, number: usize, sent: Time) -> Bytes {
        let agent = number % calls.callers;
        // OPA's policy has no certificate check, so it is spared one.
        let is_spared = calls.bound == Bound::Certificate && kind.is_opa();
        let calls = if is_spared { Calls::TOKEN } else { calls };
        let token = self.token(calls, number);
        let (path, message) = message(calls.ask, agent, number);
        let text = message.to_string();

        let scheme = if calls.has_proof() { "DPoP" } else { "Bearer" };
        let or_events = if calls.ask == Ask::Rest { "" } else { ", text/event-stream" };
        let mut headers = vec![
            ("authorization", format!("{scheme} {token}")),
            ("content-type", "application/json".into()),
            ("content-length", text.len().to_string()),
            ("accept", format!("application/json{or_events}")),
            ("user-agent", "agent/1.0".into()),
            ("mcp-protocol-version", "2025-11-25".into()),
        ];
        if let Bound::Proof(algorithm) = calls.bound {
            let key = self.key(algorithm, Some(agent));
            let claims = proof_claims("POST", URL, &token, None, sent);
            headers.push(("dpop", key.sign(&key.proof_header(), &claims).unwrap()));
        }
        // Each agent has a hundred.
        let session = format!("{agent:016}{:016}", number / calls.callers % 100);
        headers.extend(calls.session.map(|name| (name, session)));
        if calls.ask == Ask::Attested {
            headers.push(("toolgate-attestation", self.attestation(agent, &message, sent)));
        }
        let names: Vec<_> = (0..calls.more_headers).map(|at| format!("x-context-{at}")).collect();
        headers.extend(names.iter().map(|name| (&**name, format!("{number:040}"))));
        if kind == Kind::Proxy {
            return crate::bare::request(headers, text.as_bytes());
        }
        headers.extend([
            ("x-forwarded-proto", "https".into()),
            ("x-request-id", format!("{number:036}")),
            ("x-envoy-auth-partial-body", "false".into()),
        ]);
        if kind.is_opa() {
            let http = json!({"method": "POST", "scheme": "https", "host": "mcp.test", "path": path, "headers": Value::from_iter(headers)});
            return json!({"input": {"attributes": {"request": {"http": http}}, "parsed_body": message}}).to_string().into();
        }
        let headers: Vec<_> =
            headers.iter().map(|(name, value)| (*name, value.as_bytes())).collect();
        let mut check = check_request("POST", ("mcp.test", &path), &headers, text.as_bytes());
        if calls.bound == Bound::Certificate {
            const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
            let pem = utf8_percent_encode(&self.certificates[agent % 100].pem, ESCAPED).to_string();
            check.attributes.get_or_insert_default().source.get_or_insert_default().certificate =
                pem;
        }
        frame(&check)
    }

    fn token(&self, calls: Calls, number: usize) -> String {
        let agent = number % calls.callers;
        let mint = || {
            let Some(algorithm) = calls.signed else {
                return format!("opaque-{agent}-{number:032}");
            };
            let cnf = match calls.bound {
                Bound::No => Value::Null,
                Bound::Certificate => {
                    json!({"x5t#S256": self.certificates[agent % 100].thumbprint.to_string()})
                }
                Bound::Proof(algorithm) => {
                    json!({"jkt": self.key(algorithm, Some(agent)).thumbprint().to_string()})
                }
            };
            let groups = (0..calls.groups).map(|group| format!("{group:036}"));
            let groups = (calls.groups > 0).then(|| Value::from_iter(groups));
            let own = json!({"cnf": cnf, "groups": groups, "jti": format!("{number:032}")});
            let mut claims = merged(claims(&self.issuer, agent), own);
            if calls.ask == Ask::Core {
                let person = json!({"client_id": "console", "roles": ["stoa.consumer"], "scope": "openid stoa:catalog:read"});
                claims = merged(claims, person);
            }
            let key = self.key(algorithm, None);
            key.sign(&key.token_header(), &claims).unwrap()
        };
        if calls.new_token {
            return mint();
        }
        // With fewer callers, a token of the same number is another agent's.
        let whose = number % calls.tokens * 1_000_000 + agent;
        let kind = (whose, calls.signed, calls.bound, calls.groups, calls.ask == Ask::Core);
        self.tokens.borrow_mut().entry(kind).or_insert_with(mint).clone()
    }

    fn attestation(&self, agent: usize, message: &Value, now: Time) -> String {
        let arguments = message["params"]["arguments"].to_string();
        let digest = Digest::of(Json::parse(arguments.as_bytes()).unwrap().canonical().as_bytes());
        let claims = json!({
            "iss": ATTESTER, "aud": URL, "sub": subject(agent), "client_id": format!("agent-{agent}"),
            "tenant": tenant(agent), "tool": message["params"]["name"], "arguments_sha256": digest.to_string(),
            "jti": message["id"].to_string(), "iat": now.unix(), "exp": now.unix() + 300,
        });
        let key = self.key(Algorithm::Es256, None);
        key.sign(&merged(key.token_header(), json!({"typ": ATTESTATION_TYPE})), &claims).unwrap()
    }
}

/// A request's path and body.
fn message(ask: Ask, agent: usize, number: usize) -> (String, Value) {
    let operation = match ask {
        Ask::Refused => UNLISTED,
        Ask::OneOf { needs_approval: true, .. } | Ask::Attested => DESTRUCTIVE,
        _ => number / 100 % 5,
    };
    let amount = match ask {
        Ask::Miss => number as i64,
        Ask::Slow => -1 - number as i64,
        _ => 250,
    };
    let query = format!("open orders of customer {number}");
    let mut arguments = json!({"query": query, "amount": amount, "limit": 25});
    let mut name = tool(agent, operation);
    match ask {
        Ask::Rest => return (format!("/mcp/orders/{number}/operation_{operation}"), arguments),
        Ask::Core => name = "stoa_search_apis".into(),
        Ask::Body { bytes, records } => {
            let record = json!({"id": 1_234_567, "name": "Order for delivery", "paid": true});
            let line =
                "A line of a document, as an agent might send it to be saved, with a break.\n";
            // The rest of the message is about this long.
            let room = bytes.saturating_sub(180);
            arguments["data"] = match records {
                true => vec![record.clone(); room / (record.to_string().len() + 1)].into(),
                false => line.chars().cycle().take(room * 75 / 76).collect::<String>().into(),
            };
        }
        _ => {}
    }
    let params = json!({"name": name, "arguments": arguments});
    (
        "/mcp".into(),
        json!({"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}),
    )
}

pub fn claims(issuer: &str, agent: usize) -> Value {
    let now = Clock::system().now().unix();
    json!({
        "iss": issuer, "aud": URL, "sub": subject(agent), "client_id": format!("agent-{agent}"),
        "tenant": tenant(agent), "roles": ["stoa.agent"], "scope": "openid mcp", "iat": now, "exp": now + 600,
    })
}

pub fn subject(agent: usize) -> String {
    format!("service-account-{agent}")
}

pub fn tenant(agent: usize) -> String {
    format!("tenant{}", agent / AGENTS_A_TENANT)
}

pub fn tool(agent: usize, operation: usize) -> String {
    format!("{}:api0:operation_{operation}", tenant(agent))
}

pub const AGENTS_A_TENANT: usize = 10;
pub const ATTESTER: &str = "https://change.test";
/// The operation that needs an approval, where there is a portal.
pub const DESTRUCTIVE: usize = 5;
/// An operation on no whitelist.
pub const UNLISTED: usize = 9;
