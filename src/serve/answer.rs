//! A verdict as HTTP: the changes to a request that goes on, or the response to one that does not.

use core::fmt::NumBuffer;
use std::borrow::Cow;

use http::HeaderName;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::{Value, json};

use crate::approval::PROMPT_KEY;
use crate::audit::DecisionId;
use crate::base::json::push_string;
use crate::call::mcp::REVISIONS;
use crate::call::{Header, Protocol, Request, Server, header_suffix};
use crate::denial::{Class, Denial, HttpChanges, Reason};
use crate::gate::{Form, Forwarded, Outcome, Pass, Prompt, Reply, Verdict};
use crate::identity::Scheme;
use crate::identity::jws::Algorithm;

pub enum Answer<'a> {
    Forward(Forward<'a>),
    Respond(Reply),
}

pub struct Forward<'a> {
    /// Each replaces every copy that the client sent.
    pub set: Vec<(&'static str, Cow<'a, str>)>,
    /// Shares no name with `set`.
    pub remove: Vec<&'a str>,
    /// The policy's headers, which replace the client's likewise.
    pub policy_headers: &'a [(HeaderName, String)],
    /// For the upstream's response.
    pub response_headers: Vec<(&'static str, &'a str)>,
}

impl<'a> Answer<'a> {
    pub fn new(verdict: &'a Verdict, request: &Request<'a>) -> Self {
        let mut reply = match &verdict.outcome {
            Outcome::Permit(_) | Outcome::Pass(_) => return Self::forward(verdict, request),
            Outcome::Reply(reply) => reply.clone(),
            Outcome::Denial(denial) => {
                let refusal = Refusal::new(denial, verdict);
                let mut reply = refusal.reply(Scheme::of(request));
                // A client in a browser could otherwise not read its challenge.
                if request.headers.has(Header::Origin) {
                    reply.headers.push(("access-control-allow-origin", "*".into()));
                }
                match &verdict.prompt {
                    Some(prompt) => prompted(reply, &refusal, prompt),
                    None => reply,
                }
            }
        };
        reply.headers.extend(verdict.nonce.clone().map(|nonce| ("dpop-nonce", nonce)));
        Self::Respond(reply)
    }

    fn forward(verdict: &'a Verdict, request: &Request<'a>) -> Self {
        let forwarded = verdict.forwarded();
        let values = forwarded.map_or([const { None }; IDENTITY_HEADERS.len()], |forwarded| {
            identity(forwarded, verdict)
        });
        let mut forward = Forward {
            set: Vec::with_capacity(values.len()),
            remove: Vec::with_capacity(values.len()),
            policy_headers: &[],
            response_headers: Vec::new(),
        };
        // Ours are removed even when unseen: Envoy can be told to hide headers from the gate.
        for (name, value) in IDENTITY_HEADERS.into_iter().zip(values) {
            match value.filter(|value| !value.is_empty()) {
                Some(value) => forward.set.push((name, value)),
                None => forward.remove.push(name),
            }
        }
        let sent = request.headers.all().iter().map(|&(name, _)| name);
        forward
            .remove
            .extend(sent.filter(|name| is_ours(name) && !IDENTITY_HEADERS.contains(name)));
        let keeps = matches!(verdict.outcome, Outcome::Pass(Pass::Observe))
            || verdict.server.as_ref().is_some_and(|server| server.keep_token);
        if !keeps {
            forward.remove.extend(["authorization", "dpop", "toolgate-attestation"]);
        }
        // A compressed answer could not be read.
        if forwarded.is_some_and(|forwarded| forwarded.followed)
            && verdict.server.as_ref().is_some_and(|server| server.protocol == Protocol::Mcp)
        {
            forward.remove.push("accept-encoding");
        }
        if let Some(changes) = verdict.policy_changes() {
            forward.policy_headers = &changes.set_headers;
            forward.remove.extend(changes.removed_headers.iter().map(HeaderName::as_str));
            let sent = request.headers.all().iter().map(|&(name, _)| name);
            forward.remove.extend(sent.filter(|name| changes.is_header_alias(name)));
        }
        if let Some(nonce) = &verdict.nonce {
            forward.response_headers = vec![("dpop-nonce", nonce), ("cache-control", "no-store")];
        }
        Self::Forward(forward)
    }
}

/// In the order of [`IDENTITY_HEADERS`].
fn identity<'a>(
    forwarded: &'a Forwarded,
    verdict: &'a Verdict,
) -> [Option<Cow<'a, str>>; IDENTITY_HEADERS.len()] {
    let token = &forwarded.token;
    let teams: Vec<_> = token.teams.iter().map(|team| encode(team, LIST_ITEM)).collect();
    let text = |text: &'a str| encode(text, TEXT);
    [
        Some(text(&token.issuer.name)),
        Some(text(&token.subject)),
        token.client.as_deref().map(text),
        token.tenant.as_deref().map(text),
        Some(teams.join(",").into()),
        forwarded.persona_name().map(text),
        Some(text(&forwarded.scopes)),
        forwarded.tool.as_ref().map(|tool| text(&tool.name)),
        forwarded.restrict.map(|restrict| restrict.as_str().into()),
        Some(verdict.id.as_str().into()),
    ]
}

fn encode<'a>(text: &'a str, escaped: &'static AsciiSet) -> Cow<'a, str> {
    if text.bytes().fold(true, |plain, byte| plain & (b'-'..=b'~').contains(&byte)) {
        return text.into();
    }
    let encoded = Cow::from(utf8_percent_encode(text, escaped));
    // HTTP drops outer spaces, which would make `alice ` the same as `alice`.
    if text.starts_with(' ') || text.ends_with(' ') {
        encoded.replace(' ', "%20").into()
    } else {
        encoded
    }
}

fn is_ours(name: &str) -> bool {
    header_suffix(name, &["x", "toolgate"]).is_some()
}

/// A denial, and what its response needs to know of the request.
pub struct Refusal<'a> {
    pub denial: &'a Denial,
    pub id: DecisionId,
    pub server: Option<&'a Server>,
    pub rpc_id: Option<&'a str>,
}

impl<'a> Refusal<'a> {
    pub fn new(denial: &'a Denial, verdict: &'a Verdict) -> Self {
        let (server, rpc_id) = (verdict.server.as_deref(), verdict.rpc_id.as_deref());
        Self { denial, id: verdict.id, server, rpc_id }
    }

    /// `used` is the scheme of the client's credentials.
    pub fn reply(&self, used: Option<Scheme>) -> Reply {
        let Self { denial, id, server, rpc_id } = *self;
        let (reason, class) = (denial.reason, denial.reason.class());
        let mut status = class.status();
        let mut headers = Vec::with_capacity(8);
        headers.extend([
            ("x-toolgate-reason", reason.code().to_owned()),
            ("x-toolgate-decision-id", id.as_str().to_owned()),
            ("cache-control", "no-store".to_owned()),
        ]);
        if let Some(server) = server.filter(|_| class.challenges()) {
            headers.extend(
                challenges(denial, Some(server), used)
                    .map(|challenge| ("www-authenticate", challenge)),
            );
            headers.push((
                "access-control-expose-headers",
                "www-authenticate, dpop-nonce, x-toolgate-reason".into(),
            ));
        }
        headers.extend((class == Class::Unavailable).then(|| ("retry-after", "1".to_owned())));

        let (content_type, body) = match server.filter(|server| server.protocol == Protocol::Mcp) {
            Some(server) => {
                if class == Class::Forbidden && rpc_id.is_some() {
                    status = server.refusal_status;
                }
                ("application/json", rpc_error(self))
            }
            None => {
                let title = http::StatusCode::from_u16(status)
                    .ok()
                    .and_then(|status| status.canonical_reason());
                let problem = json!({
                    "type": "about:blank", "title": title, "status": status, "detail": denial.to_string(),
                    "reason": reason.code(), "decision_id": id.as_str(),
                });
                ("application/problem+json", problem.to_string())
            }
        };
        headers.push(("content-type", content_type.to_owned()));
        let reply = Reply { status, headers, body };
        match &denial.policy {
            Some(details) => apply_policy_response(reply, &details.http),
            None => reply,
        }
    }
}

/// Applies the status and body of a policy's result. The frontend appends the result's headers.
fn apply_policy_response(mut reply: Reply, changes: &HttpChanges) -> Reply {
    if let Some(body) = &changes.body {
        // `refusal_status` may be 200, which only a JSON-RPC error can have.
        reply.status = Class::Forbidden.status();
        reply.body.clone_from(&body.text);
        reply.headers.retain(|(name, _)| *name != "content-type");
        reply.headers.push(("content-type", body.content_type.clone()));
        reply.headers.push(("x-content-type-options", "nosniff".into()));
    }
    Reply { status: changes.status.unwrap_or(reply.status), ..reply }
}

/// Turns a refusal into the answer that shows a link. On MCP that is a 200, which reaches the model.
fn prompted(mut reply: Reply, refusal: &Refusal<'_>, Prompt { id, url, form }: &Prompt) -> Reply {
    reply.headers.push(("x-toolgate-approval", id.clone()));
    let link = json!({"id": id, "url": url});
    let Some(rpc_id) = refusal.rpc_id else {
        let mut problem: Value = serde_json::from_str(&reply.body).unwrap_or_default();
        problem.as_object_mut().and_then(|members| members.insert("approval".into(), link));
        return Reply { body: problem.to_string(), ..reply };
    };
    let result = match form {
        Form::Error => return Reply { status: 200, ..reply },
        Form::Elicitation => {
            let message = "This call needs a person's approval. Open the link and answer there.";
            let params = json!({"mode": "url", "url": url, "message": message});
            let asked = json!({PROMPT_KEY: {"method": "elicitation/create", "params": params}});
            json!({"resultType": "input_required", "inputRequests": asked})
        }
        Form::ToolResult => {
            let text = format!(
                "The call was not made: it needs a person's approval. Show them this link: {url}\n\
                 Once they have approved it there, repeat the call with exactly the same arguments."
            );
            json!({
                "resultType": "complete", "isError": true, "content": [{"type": "text", "text": text}],
                "_meta": {"toolgate/approval": link},
            })
        }
    };
    let body = format!(r#"{{"jsonrpc":"2.0","id":{rpc_id},"result":{result}}}"#);
    Reply { status: 200, body, ..reply }
}

pub(super) fn rpc_error(&Refusal { denial, id, rpc_id, .. }: &Refusal<'_>) -> String {
    let (mut error, reason) = (String::with_capacity(384), denial.reason);
    error.extend([r#"{"jsonrpc":"2.0","id":"#, rpc_id.unwrap_or("null"), r#","error":{"code":"#]);
    error.extend([reason.rpc_code().format_into(&mut NumBuffer::new()), r#","message":"#]);
    push_string(&mut error, &denial.to_string());
    error.extend([
        r#","data":{"reason":""#,
        reason.code(),
        r#"","decision_id":""#,
        id.as_str(),
        "\"",
    ]);
    if reason == Reason::VersionUnsupported {
        error +=
            &format!(r#","supported":{},"requested":{}"#, json!(REVISIONS), json!(denial.detail));
    }
    error + "}}}"
}

/// `Bearer` comes first and has a parameter, since some MCP clients read no other form.
/// No caller's text goes in: clients take the first `name=` that they find anywhere in the header.
pub(super) fn challenges(
    denial: &Denial,
    server: Option<&Server>,
    used: Option<Scheme>,
) -> [String; 2] {
    let class = denial.reason.class();
    let scope = match (class, &denial.detail) {
        (Class::NeedsScope, Some(needed)) => needed.to_string(),
        _ => server.map(|server| server.scopes.join(" ")).unwrap_or_default(),
    };
    let place = match server {
        Some(server) => format!(r#"resource_metadata="{}""#, server.metadata_url),
        None => r#"realm="toolgate""#.to_owned(),
    };
    let scope = if scope.is_empty() { scope } else { format!(r#", scope="{scope}""#) };
    let algorithms = format!(r#", algs="{}""#, Algorithm::NAMES.join(" "));
    [(Scheme::Bearer, "Bearer", ""), (Scheme::Dpop, "DPoP", &algorithms)].map(
        |(scheme, name, algorithms)| {
            let error = class.oauth_error().filter(|_| used.is_none_or(|used| used == scheme));
            let error = error.map(|error| {
                format!(r#", error="{error}", error_description="{}""#, denial.reason.code())
            });
            format!("{name} {place}{}{scope}{algorithms}", error.unwrap_or_default())
        },
    )
}

const IDENTITY_HEADERS: [&str; 10] = [
    "x-toolgate-issuer",
    "x-toolgate-subject",
    "x-toolgate-client",
    "x-toolgate-tenant",
    "x-toolgate-teams",
    "x-toolgate-persona",
    "x-toolgate-scopes",
    "x-toolgate-tool",
    "x-toolgate-restrict",
    "x-toolgate-decision-id",
];
const TEXT: &AsciiSet = &CONTROLS.add(b'%');
const LIST_ITEM: &AsciiSet = &TEXT.add(b',');
