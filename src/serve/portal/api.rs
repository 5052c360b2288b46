//! The JSON API: its routes, and the form of its answers. It never reads a cookie.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Fields, agents, approvals, invalid, note_refusal, revocations};
use crate::approval::Decision;
use crate::base::json::Json;
use crate::base::names::excerpt;
use crate::call::Request;
use crate::denial::{Denial, Reason};
use crate::gate::{Desk, Gate, Reply};
use crate::identity::{Scheme, Token, Unidentified};
use crate::serve::answer::{Refusal, challenges};

/// `path` holds the segments after `/api`.
async fn route(desk: &Desk, request: &Request<'_>, path: &[&str]) -> Result<Reply, Denial> {
    match (request.method, path) {
        ("GET", ["approvals"]) => approvals::list(desk, Fields::of_query(request)).await,
        ("GET", ["approvals", id]) => approvals::show(desk, id).await,
        ("POST", ["approvals", id, "grant"]) => approvals::grant(desk, id, request.body).await,
        ("POST", ["approvals", id, "deny"]) => approvals::decide(desk, id, Decision::Deny).await,
        ("POST", ["approvals", id, "revoke"]) => {
            approvals::decide(desk, id, Decision::Revoke).await
        }
        ("DELETE", ["sessions", id]) => approvals::end_session(desk, id).await,
        (_, ["agents", rest @ ..]) => agents::route(desk, request, rest).await,
        (_, ["revocations", rest @ ..]) => revocations::route(desk, request, rest).await,
        _ => Err(Reason::RouteUnknown.into()),
    }
}

pub async fn answer(gate: &Arc<Gate>, request: &Request<'_>, below: &str, path: &[&str]) -> Reply {
    let (mut reply, nonce) = match gate.desk(request, below).await {
        Ok(desk) => {
            let reply = route(&desk, request, path).await;
            let reply = reply.unwrap_or_else(|denial| {
                match (problem(gate, &denial, Some(desk.token())), path) {
                    (problem, ["agents", ..]) => agents::as_registration_error(problem, &denial),
                    (problem, _) => problem,
                }
            });
            (reply, desk.nonce().map(str::to_owned))
        }
        Err(Unidentified { denial, token, nonce }) => {
            let mut reply = problem(gate, &denial, token.as_deref());
            if denial.reason.class().challenges() {
                let challenges = challenges(&denial, None, Scheme::of(request));
                reply.headers.extend(challenges.map(|challenge| ("www-authenticate", challenge)));
            }
            (reply, nonce)
        }
    };
    reply.headers.extend(nonce.map(|nonce| ("dpop-nonce", nonce)));
    reply
}

pub fn json(status: u16, value: &impl Serialize) -> Result<Reply, Denial> {
    let body = serde_json::to_string(value).map_err(|_| Reason::InternalError)?;
    Ok(Reply { status, headers: vec![("content-type", "application/json".into())], body })
}

/// A request's body, which must be a JSON object with distinct keys.
pub fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T, Denial> {
    let strict = Json::parse(body).map_err(|error| invalid(format!("the body: {error}")))?;
    strict.is_object().ok_or_else(|| invalid("the body must be a JSON object"))?;
    serde_json::from_slice(body).map_err(|error| invalid(excerpt(&error.to_string())))
}

/// An RFC 9457 problem.
pub fn problem(gate: &Gate, denial: &Denial, token: Option<&Token>) -> Reply {
    let id = note_refusal(gate, denial, token.map(|token| token.subject.as_str()));
    Refusal { denial, id, server: None, rpc_id: None }.reply(None)
}
