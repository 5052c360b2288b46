//! Evaluates access rules and policy again for a call that was allowed earlier.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::call::SavedCall;
use super::{Call, Context, Judgement, judge};
use crate::base::clock::Time;
use crate::base::json::Json;
use crate::call::{Headers, Peer, Protocol, Request, Server};
use crate::config::Snapshot;
use crate::denial::{Denial, Reason};
use crate::identity::Token;
use crate::policy::{InputFormat, Policy, is_credential_header};

/// What is needed to authorize an open response stream again.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedRequest {
    /// The request's own call, and the earlier calls that it continues.
    pub calls: Vec<SavedCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<IpAddr>,
    /// Path and query. An MCP server has only one path.
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
    /// Saved only for a policy that reads it.
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<RequestDetails>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct RequestDetails {
    host: String,
    peer: String,
    /// Without credentials.
    headers: Vec<(String, String)>,
}

impl SavedRequest {
    /// Returns `None` if the request neither makes nor continues a call.
    pub(super) fn capture(
        context: &Context<'_>,
        call: &Call<'_>,
        origins: Vec<SavedCall>,
    ) -> Option<Self> {
        let Context { request, server, .. } = *context;
        let policy = context.snapshot.policy.as_ref();
        let calls: Vec<_> = SavedCall::capture(call, policy).into_iter().chain(origins).collect();
        if calls.is_empty() {
            return None;
        }
        Some(Self {
            calls,
            source: context.source,
            target: (server.protocol == Protocol::Rest).then(|| request.target.to_owned()),
            details: policy.is_some_and(reads_details).then(|| RequestDetails::capture(request)),
        })
    }

    pub(super) async fn reauthorize(
        &self,
        snapshot: &Snapshot,
        server: &Server,
        token: &Token,
        http_method: &str,
        now: Time,
    ) -> Result<(), Denial> {
        let no_details = RequestDetails::default();
        let details = self.details.as_ref().unwrap_or(&no_details);
        let headers = details.headers.iter().map(|(name, value)| (&**name, value.as_bytes()));
        let request = Request {
            method: http_method,
            host: &details.host,
            target: self.target.as_deref().unwrap_or(&server.seen_path),
            headers: Headers::new(headers.collect()),
            peer: Peer { principal: &details.peer, ..Peer::default() },
            ..Request::default()
        };
        let context = Context { snapshot, server, request: &request, source: self.source, now };
        let has_request = snapshot.policy.as_ref().is_none_or(|policy| {
            policy.input_format() == InputFormat::Toolgate
                && (self.details.is_some() || !reads_details(policy))
        });
        for saved in &self.calls {
            let call = restore_call(&context, saved, None, has_request)?;
            judge_restored(&context, token, &call).await?;
        }
        Ok(())
    }
}

impl RequestDetails {
    fn capture(request: &Request<'_>) -> Self {
        let headers = request.headers.all().iter().filter(|(name, _)| !is_credential_header(name));
        Self {
            host: request.host.to_owned(),
            peer: request.peer.identity().unwrap_or_default().into_owned(),
            headers: headers
                .map(|(name, value)| ((*name).to_owned(), String::from_utf8_lossy(value).into()))
                .collect(),
        }
    }
}

fn reads_details(policy: &Policy) -> bool {
    policy.reads(&["request", "headers"]) || policy.reads(&["request", "peer"])
}

/// Restores `saved` with the client's `responses`.
///
/// `has_request` says whether `context.request` has every part that the policy reads. If the
/// policy reads something that was not saved, its earlier decision stands as long as its input
/// and its revision are unchanged; otherwise the call is denied.
pub(super) fn restore_call<'a>(
    context: &Context<'a>,
    saved: &'a SavedCall,
    responses: Option<Json<'a>>,
    has_request: bool,
) -> Result<Call<'a>, Denial> {
    let Context { snapshot, server, request, .. } = *context;
    // A saved REST request has no body, whatever its headers announce.
    let request_line =
        Request { method: request.method, target: request.target, ..Request::default() };
    let mut call = saved.restore(&request_line, server, &snapshot.access.catalog);
    if let Some(policy) = &snapshot.policy
        && !(has_request && saved.has_arguments_for(policy))
    {
        let reads_new_input = responses.is_some() && policy.reads(&["responses"]);
        if reads_new_input || !saved.was_allowed_by(policy) {
            return Err(Reason::PolicyFailed
                .because("the policy reads a part of the original call that was not retained"));
        }
        call.skips_policy = true;
    }
    call.state.input_responses = responses;
    Ok(call)
}

pub(super) async fn judge_restored(
    context: &Context<'_>,
    token: &Token,
    call: &Call<'_>,
) -> Result<Judgement, Denial> {
    judge(context, token, call).await.map_err(|refusal| refusal.denial)
}
