//! What the gate hands back to a door.

use std::sync::Arc;

use http::HeaderName;

use super::reauthorize::SavedRequest;
use super::{Exchange, Grounds, Prompt};
use crate::access::{Persona, Restrict};
use crate::approval::Approval;
use crate::audit::{DecisionId, Receipt, Summary};
use crate::base::clock::Time;
use crate::call::Server;
use crate::call::mcp::Awaits;
use crate::catalog::Tool;
use crate::denial::{Denial, HttpChanges, PolicyDetails};
use crate::identity::{AGENT_PERSONA, Caller, Token};

pub struct Verdict {
    pub id: DecisionId,
    pub outcome: Outcome,
    pub summary: Summary,
    pub server: Option<Arc<Server>>,
    /// The request's JSON-RPC id as JSON, for an error to echo.
    pub rpc_id: Option<String>,
    /// A DPoP nonce for the client's next proofs.
    pub nonce: Option<String>,
    /// Goes with the refusal of a call that waits for consent.
    pub prompt: Option<Prompt>,
}

impl Verdict {
    /// Set for an identified call that goes upstream.
    pub fn forwarded(&self) -> Option<&Forwarded> {
        match &self.outcome {
            Outcome::Permit(Permit(forwarded)) | Outcome::Pass(Pass::Shadow(forwarded)) => {
                Some(forwarded)
            }
            Outcome::Pass(_) | Outcome::Reply(_) | Outcome::Denial(_) => None,
        }
    }

    /// What the policy's result object asks for, whether it allowed or denied the call.
    pub fn policy_changes(&self) -> Option<&HttpChanges> {
        let details = match &self.outcome {
            Outcome::Denial(denial) => denial.policy.as_ref(),
            _ => self.forwarded()?.policy.as_ref(),
        };
        details.map(|details| &details.http)
    }

    /// The policy's headers for the response, whether that is a denial or the upstream's.
    pub fn policy_response_headers(&self) -> &[(HeaderName, String)] {
        self.policy_changes().map_or(&[], |changes| &changes.response_headers)
    }

    /// What a door needs in order to follow the answer to such a call.
    pub fn exchange(&self) -> Option<Exchange> {
        let forwarded = self.forwarded()?;
        Some(Exchange {
            id: self.id,
            server: self.server.clone()?,
            token: Arc::clone(&forwarded.token),
            began: forwarded.time,
            http_method: forwarded.http_method.clone(),
            is_subscription: forwarded.is_subscription,
            saved_request: forwarded.saved_request.clone(),
            rpc_id: self.rpc_id.clone(),
            session: forwarded.session.clone(),
            may_list: forwarded.awaits == Awaits::List,
            consent: forwarded.consent.clone(),
        })
    }
}

pub enum Outcome {
    Permit(Permit),
    /// Goes upstream without being enforced.
    Pass(Pass),
    /// The gate answers, and the upstream is not asked.
    Reply(Reply),
    Denial(Denial),
}

/// Leave to go upstream. It can only be made from the evidence of every step.
pub struct Permit(Forwarded);

impl Permit {
    pub(super) fn new(_: Caller, _: (Grounds, Approval), _: Receipt, forwarded: Forwarded) -> Self {
        Self(forwarded)
    }
}

pub enum Pass {
    Public,
    Preflight,
    Shadow(Forwarded),
    Observe,
}

/// What the upstream is told of an identified call.
pub struct Forwarded {
    pub token: Arc<Token>,
    pub persona: Option<Arc<Persona>>,
    /// The effective scopes, joined by spaces.
    pub scopes: String,
    pub tool: Option<Arc<Tool>>,
    pub restrict: Option<Restrict>,
    /// The gate asks to see the answer, even at a door where that costs extra.
    pub followed: bool,
    pub(super) policy: Option<Arc<PolicyDetails>>,
    pub time: Time,
    pub awaits: Awaits,
    pub(super) http_method: http::Method,
    pub(super) is_subscription: bool,
    pub(super) saved_request: Option<Arc<SavedRequest>>,
    pub(super) session: Option<String>,
    pub(super) consent: Option<String>,
}

impl Forwarded {
    /// The persona that allowed the call.
    pub fn persona_name(&self) -> Option<&str> {
        persona_name(&self.token, self.persona.as_deref())
    }
}

pub(super) fn persona_name<'a>(token: &'a Token, persona: Option<&'a Persona>) -> Option<&'a str> {
    match (persona, &token.personas[..]) {
        (Some(persona), _) => Some(&persona.name),
        (None, _) if token.acts_alone => Some(AGENT_PERSONA),
        (None, [only]) => Some(only),
        (None, _) => None,
    }
}

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}
