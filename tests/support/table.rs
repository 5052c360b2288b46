//! Calls that each differ from a valid one in one thing, with the verdict that every door must give.

use serde_json::{Value, json};
use toolgate::base::crypto::{Digest, base64url};
use toolgate::dev::signer::Signer;
use toolgate::identity::jws::Algorithm;

use super::{Draft, URL};

pub struct Case {
    pub name: &'static str,
    pub draft: Draft,
    pub status: u16,
    pub reason: &'static str,
}

pub fn cases() -> Vec<Case> {
    let all = [tokens(), proofs(), bodies(), mirrors(), routes(), rights()].into_iter().flatten();
    all.map(|(name, draft, status, reason)| Case { name, draft, status, reason }).collect()
}

type Rows = Vec<(&'static str, Draft, u16, &'static str)>;

const FORWARDED: &str = "forwarded";

fn stranger() -> Signer {
    Signer::generate(Algorithm::Es256).unwrap()
}

/// Swaps the claims of a JWT for others, and keeps its signature.
fn tampered(jwt: &str) -> String {
    let parts: Vec<_> = jwt.split('.').collect();
    let mut claims = toolgate::base::crypto::from_base64url(parts[1]).unwrap();
    claims.push(b' ');
    [parts[0], &base64url(claims), parts[2]].join(".")
}

#[rustfmt::skip]
fn tokens() -> Rows {
    let (agent, person) = (Draft::agent, || Draft::person("stoa.consumer"));
    let thumbprint = Digest::of(b"other").to_string();
    vec![
        ("an agent with DPoP", agent(), 200, FORWARDED),
        ("a person with a bearer token", person(), 200, FORWARDED),
        ("a person with DPoP", person().dpop(true), 200, FORWARDED),
        ("a scheme in lower case", person().rewrite("authorization", |value| value.replace("Bearer ", "bearer  ")), 200, FORWARDED),
        ("no token", person().without("authorization"), 401, "token_missing"),
        ("another scheme", person().header("authorization", "Basic YTpi"), 401, "token_missing"),
        ("two tokens", person().twice("authorization"), 400, "credentials_ambiguous"),
        ("a token in the query too", person().edit(|wire| wire.target += "?access_token=x"), 400, "credentials_ambiguous"),
        ("an opaque token", person().header("authorization", "Bearer abc"), 401, "token_malformed"),
        ("a padded signature", person().rewrite("authorization", |value| format!("{value}==")), 401, "token_malformed"),
        ("a critical extension", person().token_header(json!({"crit": ["b64"]})), 401, "token_malformed"),
        ("alg none", person().token_header(json!({"alg": "none"})), 401, "token_algorithm_refused"),
        ("a MAC", person().token_header(json!({"alg": "HS256"})), 401, "token_algorithm_refused"),
        ("another algorithm than the key's", person().token_header(json!({"alg": "RS256"})), 401, "token_key_unknown"),
        ("typ JWT", person().token_header(json!({"typ": "JWT"})), 200, FORWARDED),
        ("typ as a media type", person().token_header(json!({"typ": "application/AT+JWT"})), 200, FORWARDED),
        ("no typ and no kid", person().token_header(json!({"typ": null, "kid": null})), 200, FORWARDED),
        ("a proof as a token", person().token_header(json!({"typ": "dpop+jwt"})), 401, "token_type_refused"),
        ("an ID token with a nonce", person().token_header(json!({"typ": "JWT"})).claims(json!({"nonce": "n"})), 401, "token_type_refused"),
        ("an ID token for its client", person().token_header(json!({"typ": "JWT"})).claims(json!({"aud": [URL, "web"]})), 401, "token_type_refused"),
        ("Keycloak's ID token", person().claims(json!({"typ": "ID"})), 401, "token_type_refused"),
        ("Keycloak's access token with a nonce", person().token_header(json!({"typ": "JWT"})).claims(json!({"typ": "Bearer", "nonce": "n"})), 200, FORWARDED),
        ("another issuer", person().claims(json!({"iss": "https://idp.test/"})), 401, "token_issuer_unknown"),
        ("no issuer", person().claims(json!({"iss": null})), 401, "token_claim_missing"),
        ("a list of issuers", person().claims(json!({"iss": ["https://idp.test"]})), 401, "token_claim_invalid"),
        ("an unknown key", person().signed_by(stranger()), 401, "token_key_unknown"),
        ("another key, unnamed", person().signed_by(stranger()).token_header(json!({"kid": null})), 401, "token_signature_invalid"),
        ("changed claims", person().rewrite("authorization", tampered), 401, "token_signature_invalid"),
        ("no subject", person().claims(json!({"sub": null})), 401, "token_claim_missing"),
        ("an empty subject", person().claims(json!({"sub": ""})), 401, "token_claim_missing"),
        ("no audience", person().claims(json!({"aud": null})), 401, "token_claim_missing"),
        ("Keycloak's default audience", person().claims(json!({"aud": "account"})), 401, "token_audience_mismatch"),
        ("an audience below the URL", person().claims(json!({"aud": "https://mcp.test/mcp/x"})), 401, "token_audience_mismatch"),
        ("a list of audiences", person().claims(json!({"aud": ["account", URL]})), 200, FORWARDED),
        ("no expiry", person().claims(json!({"exp": null})), 401, "token_claim_missing"),
        ("an expiry as text", person().claims(json!({"exp": "4000000000"})), 401, "token_claim_invalid"),
        ("an expiry past all time", person().claims(json!({"exp": 1e300})), 401, "token_claim_invalid"),
        ("expired", person().time("exp", 0), 401, "token_expired"),
        ("not yet valid", person().time("nbf", 300), 401, "token_not_yet_valid"),
        ("issued in the future", person().time("iat", 300), 401, "token_not_yet_valid"),
        ("roles as an object", person().claims(json!({"roles": {"stoa.admin": true}})), 401, "token_claim_invalid"),
        ("two tenants", person().claims(json!({"tenant": ["acme", "beta"]})), 401, "token_claim_invalid"),
        ("a person's token of an hour", person().time("exp", 3600), 200, FORWARDED),
        ("an agent's token of 601 s", agent().time("exp", 601), 401, "token_lifetime_too_long"),
        ("an agent's old token near its end", agent().time("iat", -3000).time("exp", 60), 401, "token_lifetime_too_long"),
        ("an agent's token of unknown age", agent().claims(json!({"iat": null})), 401, "token_claim_missing"),
        ("an unbound agent", agent().dpop(false), 401, "token_unbound"),
        ("an unbound agent that is an admin too", agent().dpop(false).claims(json!({"roles": ["stoa.admin"]})), 401, "token_unbound"),
        ("a bound token as Bearer", agent().rewrite("authorization", |value| value.replace("DPoP ", "Bearer ")), 401, "token_sent_as_bearer"),
        ("an unbound token as DPoP", person().dpop(true).claims(json!({"cnf": null})), 401, "token_not_dpop_bound"),
        ("an unknown binding", person().claims(json!({"cnf": {"kid": "k"}})), 401, "token_claim_invalid"),
        ("a binding that is no thumbprint", person().claims(json!({"cnf": {"jkt": "short"}})), 401, "token_claim_invalid"),
        ("no certificate", person().claims(json!({"cnf": {"x5t#S256": thumbprint}})), 401, "certificate_missing"),
    ]
}

#[rustfmt::skip]
fn proofs() -> Rows {
    let agent = Draft::agent;
    let private = { let mut jwk = stranger().published(); jwk["d"] = json!("AAAA"); jwk };
    vec![
        ("no proof", agent().without("dpop"), 401, "proof_missing"),
        ("two proofs", agent().twice("dpop"), 401, "proof_repeated"),
        ("a proof that is no JWT", agent().header("dpop", "a.b"), 401, "proof_malformed"),
        ("no jti", agent().proof(json!({"jti": null})), 401, "proof_malformed"),
        ("no iat", agent().proof(json!({"iat": null})), 401, "proof_malformed"),
        ("no htm", agent().proof(json!({"htm": null})), 401, "proof_malformed"),
        ("no htu", agent().proof(json!({"htu": null})), 401, "proof_malformed"),
        ("no ath", agent().proof(json!({"ath": null})), 401, "proof_malformed"),
        ("a proof of typ JWT", agent().proof_header(json!({"typ": "JWT"})), 401, "proof_type_refused"),
        ("a proof with alg none", agent().proof_header(json!({"alg": "none"})), 401, "proof_algorithm_refused"),
        ("a proof with a MAC", agent().proof_header(json!({"alg": "HS256"})), 401, "proof_algorithm_refused"),
        ("a key of another curve", agent().proof_header(json!({"alg": "ES384"})), 401, "proof_key_invalid"),
        ("no key", agent().proof_header(json!({"jwk": null})), 401, "proof_key_invalid"),
        ("a private key", agent().proof_header(json!({"jwk": private})), 401, "proof_key_invalid"),
        ("a changed proof", agent().rewrite("dpop", tampered), 401, "proof_signature_invalid"),
        ("a stolen token", agent().proved_by(stranger()), 401, "proof_key_mismatch"),
        ("a proof for GET", agent().proof(json!({"htm": "GET"})), 401, "proof_method_mismatch"),
        ("a proof for another path", agent().proof(json!({"htu": "https://mcp.test/other"})), 401, "proof_url_mismatch"),
        ("a proof for the plain URL behind the balancer", agent().proof(json!({"htu": "http://mcp.test/mcp"})), 401, "proof_url_mismatch"),
        ("the default port written out", agent().proof(json!({"htu": "https://MCP.test:443/mcp"})), 200, FORWARDED),
        ("a query that the proof leaves out", agent().edit(|wire| wire.target += "?a=1"), 200, FORWARDED),
        ("a proof for another token", agent().proof(json!({"ath": Digest::of(b"x").to_string()})), 401, "proof_token_mismatch"),
        ("a stale proof", agent().proof_age(120).ignoring_nonces(), 401, "nonce_required"),
        ("a proof from the future", agent().proof_age(-120).ignoring_nonces(), 401, "nonce_required"),
        ("a client with a wrong clock, after the challenge", agent().proof_age(3600), 200, FORWARDED),
        ("a made-up nonce", agent().proof(json!({"nonce": "AAAA"})), 401, "nonce_required"),
    ]
}

#[rustfmt::skip]
fn bodies() -> Rows {
    let agent = Draft::agent;
    let call = |params: &str| agent().body(format!(r#"{{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{params}}}"#));
    let message = |json: Value| agent().body(json.to_string());
    let valid = String::from_utf8(agent().body).unwrap();
    vec![
        ("a batch", agent().body(format!("[{valid}]")), 400, "batch_unsupported"),
        ("a batch after white space", agent().body(format!(" \n\t[{valid}]")), 400, "batch_unsupported"),
        ("broken JSON", agent().body(r#"{"method":"#), 400, "json_invalid"),
        ("two messages", agent().body(valid.repeat(2)), 400, "json_invalid"),
        ("a byte order mark", agent().body(format!("\u{feff}{valid}")), 400, "json_invalid"),
        ("a name twice", call(r#"{"name":"acme:crm:search","name":"acme:crm:export"}"#), 400, "json_ambiguous"),
        ("a name twice, once escaped", call(r#"{"name":"acme:crm:search","n\u0061me":"acme:crm:export"}"#), 400, "json_ambiguous"),
        ("a name in two cases", call(r#"{"name":"acme:crm:search","Name":"acme:crm:export"}"#), 400, "json_ambiguous"),
        ("arguments with a long s", call(r#"{"name":"acme:crm:refund","argumentſ":{"amount":900}}"#), 400, "json_ambiguous"),
        ("a method in two cases", agent().body(r#"{"jsonrpc":"2.0","id":7,"method":"ping","METHOD":"tools/call"}"#), 400, "json_ambiguous"),
        ("an escaped name", call(r#"{"name":"acme:crm:\u0073earch"}"#), 200, FORWARDED),
        ("arguments that are null", call(r#"{"name":"acme:crm:search","arguments":null}"#), 200, FORWARDED),
        ("arguments as text", call(r#"{"name":"acme:crm:refund","arguments":"{\"amount\":900}"}"#), 400, "params_invalid"),
        ("params by position", call(r#"["acme:crm:search"]"#), 400, "params_invalid"),
        ("no name", call("{}"), 400, "params_invalid"),
        ("deep nesting", call(&format!(r#"{{"name":"acme:crm:search","arguments":{{"a":{}{}}}}}"#, "[".repeat(70), "]".repeat(70))), 413, "body_too_large"),
        ("a body of 1 MB", agent().tool("acme:crm:search", json!({"text": "x".repeat(1 << 20)})), 200, FORWARDED),
        ("a call with no id", message(json!({"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "acme:crm:search"}})), 400, "message_invalid"),
        ("a null id", message(json!({"jsonrpc": "2.0", "id": null, "method": "ping"})), 400, "message_invalid"),
        ("no jsonrpc", message(json!({"id": 1, "method": "ping"})), 400, "message_invalid"),
        ("a method beside a result", message(json!({"jsonrpc": "2.0", "id": 1, "method": "ping", "result": {}})), 400, "message_invalid"),
        ("a client's response", message(json!({"jsonrpc": "2.0", "id": "a", "result": {}})), 200, FORWARDED),
        ("a notification", message(json!({"jsonrpc": "2.0", "method": "notifications/initialized"})), 200, FORWARDED),
        ("an unknown notification", message(json!({"jsonrpc": "2.0", "method": "notifications/x"})), 403, "method_unknown"),
        ("an unknown method", agent().rpc("Tools/Call", json!({})), 403, "method_unknown"),
        ("a content type in another case", agent().header("content-type", "Application/json; Charset=UTF-8"), 200, FORWARDED),
        ("a forbidden call in that case", agent().tool("acme:crm:export", json!({})).header("content-type", "Application/json"), 403, "not_whitelisted"),
        ("a form", agent().header("content-type", "application/x-www-form-urlencoded"), 415, "content_type_unsupported"),
        ("no content type", agent().without("content-type"), 415, "content_type_unsupported"),
        ("another charset", agent().header("content-type", "application/json; charset=utf-7"), 415, "content_type_unsupported"),
        ("a compressed body", agent().header("content-encoding", "gzip"), 415, "encoding_unsupported"),
        ("a POST with no body", agent().body(""), 400, "body_missing"),
        ("the event stream", agent().request("GET", URL), 200, FORWARDED),
        ("the end of a session", agent().request("DELETE", URL), 200, FORWARDED),
        ("a GET with a body", agent().request("GET", URL).body(valid.clone()), 400, "body_unexpected"),
        ("a PUT", agent().request("PUT", URL).body(valid), 403, "http_method_refused"),
        ("a method override", agent().request("GET", URL).header("x-http-method-override", "POST"), 400, "method_override"),
    ]
}

#[rustfmt::skip]
fn mirrors() -> Rows {
    let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}});
    let modern = || {
        let params = json!({"name": "acme:crm:search", "arguments": {"region": "eu", "page": 2, "query": "us"}, "_meta": meta});
        Draft::agent().rpc("tools/call", params).header("mcp-protocol-version", "2026-07-28").header("mcp-method", "tools/call").header("mcp-name", "acme:crm:search")
    };
    vec![
        ("2026-07-28", modern(), 200, FORWARDED),
        ("2025-11-25", Draft::agent().header("mcp-protocol-version", "2025-11-25"), 200, FORWARDED),
        ("2025-06-18", Draft::agent().header("mcp-protocol-version", "2025-06-18"), 200, FORWARDED),
        ("2025-03-26", Draft::agent().header("mcp-protocol-version", "2025-03-26"), 200, FORWARDED),
        ("a revision to come", Draft::agent().header("mcp-protocol-version", "2099-01-01"), 400, "version_unsupported"),
        ("another version than the body's", modern().header("mcp-protocol-version", "2025-11-25"), 400, "header_mismatch"),
        ("no Mcp-Method", modern().without("mcp-method"), 400, "header_mismatch"),
        ("no Mcp-Name", modern().without("mcp-name"), 400, "header_mismatch"),
        ("another Mcp-Method", modern().header("mcp-method", "tools/list"), 400, "header_mismatch"),
        ("another Mcp-Name", modern().header("mcp-name", "acme:crm:export"), 400, "header_mismatch"),
        ("another Mcp-Name in an old revision", Draft::agent().header("mcp-name", "acme:crm:export"), 400, "header_mismatch"),
        ("an Mcp-Name on a ping", Draft::agent().rpc("ping", json!({})).header("mcp-name", "acme:crm:export"), 400, "header_mismatch"),
        ("an encoded Mcp-Name", modern().header("mcp-name", "=?base64?YWNtZTpjcm06c2VhcmNo?="), 200, FORWARDED),
        ("mirrored parameters", modern().header("mcp-param-region", "eu").header("mcp-param-page", "2"), 200, FORWARDED),
        ("a parameter under a name of its own", modern().header("mcp-param-zone", "eu"), 200, FORWARDED),
        ("a parameter with another argument's value", modern().header("mcp-param-region", "us"), 400, "header_mismatch"),
        ("a parameter spelled with dots", modern().header("mcp.param.region", "us"), 400, "header_mismatch"),
        ("a number in another form", modern().header("mcp-param-page", "2.0"), 200, FORWARDED),
        ("another number", modern().header("mcp-param-page", "3"), 400, "header_mismatch"),
        ("a parameter that the body lacks", modern().header("mcp-param-zone", "asia"), 400, "header_mismatch"),
    ]
}

#[rustfmt::skip]
fn routes() -> Rows {
    let anonymous = |method, path: &str| Draft::person("").request(method, &format!("https://mcp.test{path}")).without("authorization");
    let preflight = |path| anonymous("OPTIONS", path).header("origin", "https://app.test").header("access-control-request-method", "POST");
    vec![
        ("a host with its port, in capitals", Draft::agent().edit(|wire| wire.host = "MCP.test:443".into()), 200, FORWARDED),
        ("another host", Draft::agent().edit(|wire| wire.host = "other.test".into()), 403, "server_unknown"),
        ("another port", Draft::agent().edit(|wire| wire.host = "mcp.test:8443".into()), 403, "server_unknown"),
        ("a path below", Draft::agent().edit(|wire| wire.target = "/mcp/x".into()), 403, "server_unknown"),
        ("a path parameter", Draft::agent().edit(|wire| wire.target = "/mcp;x".into()), 400, "path_ambiguous"),
        ("a public route", anonymous("GET", "/healthz"), 200, FORWARDED),
        ("a public route with another method", anonymous("POST", "/healthz"), 403, "server_unknown"),
        ("below a public route", anonymous("GET", "/healthz/x"), 403, "server_unknown"),
        ("a public route that overrides its URL", anonymous("GET", "/healthz").header("x-original-url", "/mcp"), 400, "method_override"),
        ("a public route with a query", anonymous("GET", "/healthz?a=1;b=100%"), 200, FORWARDED),
        ("a public route that overrides its method in the query", anonymous("GET", "/healthz?a=1;_method=DELETE"), 400, "method_override"),
        ("a balancer's copy of the URL", Draft::agent().header("x-original-url", "/mcp"), 200, FORWARDED),
        ("a copy that names another URL", Draft::agent().header("x-original-url", "/mcp?x"), 400, "method_override"),
        ("an override spelled with dots", Draft::agent().header("x.http.method.override", "PUT"), 400, "header_invalid"),
        ("a preflight", preflight("/mcp"), 200, FORWARDED),
        ("a preflight that overrides its method in the query", preflight("/mcp?_method=DELETE"), 400, "method_override"),
        ("a preflight with a body", preflight("/mcp").body("{}"), 401, "token_missing"),
        ("an OPTIONS that is no preflight", anonymous("OPTIONS", "/mcp"), 401, "token_missing"),
        ("the metadata", anonymous("GET", "/.well-known/oauth-protected-resource/mcp"), 200, "answered"),
        ("the metadata at the root", anonymous("GET", "/.well-known/oauth-protected-resource"), 200, "answered"),
        ("a preflight of the metadata", preflight("/.well-known/oauth-protected-resource/mcp"), 204, "answered"),
    ]
}

#[rustfmt::skip]
fn rights() -> Rows {
    let (agent, person) = (Draft::agent, || Draft::person("stoa.consumer"));
    let tool = |name| agent().tool(name, json!({}));
    let refund = |arguments| agent().tool("acme:crm:refund", arguments);
    let read = |uri: &str| agent().rpc("resources/read", json!({"uri": uri}));
    let listen = |uris: Value| agent().rpc("subscriptions/listen", json!({"notifications": {"resourceSubscriptions": uris}}));
    let export = || person().tool("acme:crm:export", json!({}));
    vec![
        ("a tool off the whitelist", tool("acme:crm:export"), 403, "not_whitelisted"),
        ("an unknown tool", tool("acme:crm:remove"), 403, "tool_unknown"),
        ("a tool in another case", tool("acme:crm:Search"), 403, "tool_unknown"),
        ("another tenant's tool", tool("beta:hr:salaries"), 403, "tool_unknown"),
        ("an agent that is an admin too", tool("beta:hr:salaries").claims(json!({"roles": ["stoa.agent", "stoa.admin"]})), 403, "tool_unknown"),
        ("an agent in another tenant", agent().claims(json!({"tenant": "beta"})), 403, "tenant_mismatch"),
        ("an agent whose token names no tenant", agent().claims(json!({"tenant": null})), 200, FORWARDED),
        ("an unregistered agent", agent().claims(json!({"client_id": "new"})), 403, "agent_unregistered"),
        ("its housekeeping", agent().claims(json!({"client_id": "new"})).rpc("initialize", json!({})), 403, "agent_unregistered"),
        ("an agent's destructive call", tool("acme:crm:delete"), 403, "approval_unavailable"),
        ("a person's destructive call", person().tool("acme:crm:delete", json!({})), 200, FORWARDED),
        ("a tool that asks for consent", person().tool("acme:crm:merge", json!({})), 403, "approval_unavailable"),
        ("no tenant", person().claims(json!({"tenant": null})), 403, "tenant_missing"),
        ("no persona", Draft::person("viewer"), 403, "persona_missing"),
        ("no subscription", person().claims(json!({"sub": "eve"})), 403, "subscription_missing"),
        ("a token with the tool's scope", export().claims(json!({"scope": "openid crm:export"})), 200, FORWARDED),
        ("the same call without it", export(), 403, "scope_missing"),
        ("within policy", refund(json!({"amount": 99})), 200, FORWARDED),
        ("against policy", refund(json!({"amount": 101})), 403, "policy_denied"),
        ("a policy that asks for approval", refund(json!({"amount": 100})), 403, "approval_unavailable"),
        ("an argument in another case", refund(json!({"Amount": 900})), 400, "argument_ambiguous"),
        ("unread arguments in two cases", refund(json!({"note": "a", "Note": "b"})), 200, FORWARDED),
        ("a resource", read("crm://customers/12"), 200, FORWARDED),
        ("a resource off the whitelist", read("crm://customers/2"), 403, "not_whitelisted"),
        ("a resource below", read("crm://customers/1/cards"), 403, "tool_unknown"),
        ("a dot segment", read("crm://customers/1/../2"), 400, "uri_ambiguous"),
        ("an encoded slash", read("crm://customers/1%2f..%2f2"), 400, "uri_ambiguous"),
        ("listening to allowed resources", listen(json!(["crm://customers/1", "crm://customers/10"])), 200, FORWARDED),
        ("listening to one more", listen(json!(["crm://customers/1", "crm://customers/2"])), 403, "not_whitelisted"),
        ("a prompt", agent().rpc("prompts/get", json!({"name": "acme:crm:summarize"})), 200, FORWARDED),
        ("a prompt called as a tool", tool("acme:crm:summarize"), 403, "tool_unknown"),
        ("completing an unknown prompt", agent().rpc("completion/complete", json!({"ref": {"type": "ref/prompt", "name": "x"}})), 403, "tool_unknown"),
        ("a list that the gate answers", person().tool("stoa_list_tools", json!({})), 200, "answered"),
    ]
}
