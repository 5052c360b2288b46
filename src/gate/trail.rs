//! What one check has found so far, and step 5, which turns that into a record and a verdict.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::follow_up::FollowUp;
use super::reauthorize::SavedRequest;
use super::verdict::persona_name;
use super::{
    Call, Forwarded, Grounds, Judgement, Outcome, Pass, Permit, Prompt, Refusal, Reply, Verdict,
    tally,
};
use crate::approval::Approval;
use crate::audit::{Approved, Audit, Receipt, Record, Summary};
use crate::base::clock::Time;
use crate::base::json::{MIN_RESERVED_TEXT_BYTES, estimate_request_bytes};
use crate::base::memory_budget::Reservation;
use crate::base::names::cut;
use crate::base::work::{LARGE_BYTES, aside_if_large};
use crate::call::mcp::Awaits;
use crate::call::{Mode, Request, Server};
use crate::catalog::{ApprovalKind, Tool};
use crate::config::Snapshot;
use crate::denial::{Denial, Reason};
use crate::identity::{Caller, Token, Unidentified};
use crate::policy::Policy;

pub(super) struct Trail<'a> {
    pub snapshot: &'a Snapshot,
    pub request: &'a Request<'a>,
    pub now: Time,
    source: Option<IpAddr>,
    pub server: Option<&'a Arc<Server>>,
    pub call: Option<Call<'a>>,
    /// For the memory that `call` takes.
    reservation: Option<Reservation>,
    sender: Sender,
    pub prompt: Option<Prompt>,
    pub follow_up: FollowUp,
    pub saved_request: Option<Arc<SavedRequest>>,
    started: Instant,
}

/// What step 1 learned, whether or not it passed.
#[derive(Default)]
struct Sender {
    identified: bool,
    token: Option<Arc<Token>>,
    nonce: Option<String>,
}

impl Sender {
    fn note(&mut self, result: Result<Caller, Unidentified>) -> Result<Caller, Denial> {
        match result {
            Ok(caller) => {
                *self = Self {
                    identified: true,
                    token: Some(Arc::clone(caller.token())),
                    nonce: caller.nonce().map(str::to_owned),
                };
                Ok(caller)
            }
            Err(Unidentified { denial, token, nonce }) => {
                *self = Self { identified: false, token, nonce };
                Err(denial)
            }
        }
    }
}

/// A result of steps 1 to 4 that is not a refusal. Nothing follows from it until it is recorded.
pub(super) enum Decision {
    /// A shadowed call may lack its approval.
    Judged {
        caller: Caller,
        judgement: Judgement,
        approval: Option<Approval>,
        answer: Option<Reply>,
    },
    Metadata(Reply),
    Pass(Pass),
    Observed(Option<Reason>),
}

impl Decision {
    pub fn observed(enforced: Result<Self, Denial>) -> Self {
        Self::Observed(
            enforced.map_or_else(
                |denial| Some(denial.reason),
                |decision| decision.summary().would_deny,
            ),
        )
    }

    fn summary(&self) -> Summary {
        let (reason, would_deny) = match self {
            Self::Judged { judgement: Judgement { grounds: Err(refusal), .. }, .. } => {
                ("shadow", Some(refusal.denial.reason))
            }
            Self::Judged { answer: Some(_), .. } => ("answered", None),
            Self::Judged { .. } => (tally::ALLOWED, None),
            Self::Metadata(_) => ("metadata", None),
            Self::Pass(Pass::Preflight) => ("preflight", None),
            Self::Pass(_) => ("public", None),
            Self::Observed(would_deny) => ("observe", *would_deny),
        };
        Summary { allowed: true, reason, would_deny }
    }
}

impl<'a> Trail<'a> {
    pub fn new(snapshot: &'a Snapshot, request: &'a Request<'a>, now: Time) -> Self {
        let source = request.source(snapshot.trusted_hops);
        Self {
            snapshot,
            request,
            now,
            source,
            server: None,
            call: None,
            reservation: None,
            sender: Sender::default(),
            prompt: None,
            follow_up: FollowUp::default(),
            saved_request: None,
            started: Instant::now(),
        }
    }

    /// A peer that names another client may be a load balancer, whose address is not the caller's.
    pub fn source_for_policy(&self) -> Option<IpAddr> {
        self.source.filter(|_| {
            self.snapshot.hops_are_stated || self.request.behind_peer().next().is_none()
        })
    }

    /// Notes what step 1 found. The call is read even if that failed, for the refusal to name it.
    pub async fn read_call(
        &mut self,
        identified: Result<Caller, Unidentified>,
        (server, below): (&Server, &'a str),
    ) -> Result<Caller, Denial> {
        let Self { snapshot, request, .. } = *self;
        let (caller, length) = (self.sender.note(identified), request.body.len());
        // A large body with no token is not worth reading.
        if self.sender.token.is_none() && server.mode == Mode::Enforce && length >= LARGE_BYTES {
            return caller;
        }
        if length >= MIN_RESERVED_TEXT_BYTES {
            let bytes = aside_if_large(length, || estimate_request_bytes(request.body)).await;
            match Box::pin(Reservation::for_evaluation(bytes)).await {
                Ok(reservation) => self.reservation = Some(reservation),
                Err(error) => return caller.and(Err(error.into())),
            }
        }
        let read = || Call::read(request, server, below, &snapshot.access.catalog);
        let call = &*self.call.insert(aside_if_large(length, read).await);
        let caller = caller?;
        aside_if_large(length, || call.digested_arguments()).await;
        Ok(caller)
    }

    pub async fn record(&mut self, decision: Result<Decision, Denial>, audit: &Audit) -> Verdict {
        let id = audit.next_id();
        let mut summary = decision
            .as_ref()
            .map_or_else(|denial| Summary::refusal(denial.reason), Decision::summary);
        let receipt = self.write(id, summary, decision.as_ref(), audit).await;
        let outcome = decision
            .and_then(|decision| self.outcome(decision, receipt))
            .unwrap_or_else(Outcome::Denial);
        let rpc_id = self.call.as_ref().and_then(|call| Some(call.id.as_ref()?.verbatim()));
        if let Outcome::Denial(denial) = &outcome {
            summary = Summary::refusal(denial.reason);
        }
        tally::count(
            summary,
            self.call.as_ref().filter(|_| self.sender.identified),
            self.started.elapsed(),
        );
        let nonce =
            self.sender.nonce.take().filter(|_| !matches!(outcome, Outcome::Pass(Pass::Observe)));
        Verdict {
            id,
            outcome,
            summary,
            server: self.server.cloned(),
            rpc_id,
            nonce,
            prompt: self.prompt.take(),
        }
    }

    /// The tool that the request calls, or whose call it continues.
    fn tool(&self) -> Option<&Arc<Tool>> {
        self.call.as_ref().and_then(Call::first_tool).or(self.follow_up.tool.as_ref())
    }

    fn write(
        &self,
        id: crate::audit::DecisionId,
        summary: Summary,
        decision: Result<&Decision, &Denial>,
        audit: &Audit,
    ) -> impl Future<Output = Result<Receipt, Denial>> + use<> {
        let (call, token) = (self.call.as_ref(), self.sender.token.as_deref());
        let (judgement, given) = match decision {
            Ok(Decision::Judged { judgement, approval, .. }) => {
                (Some(judgement), approval.as_ref().and_then(Approval::given))
            }
            _ => (None, None),
        };
        // What a stranger sends is kept short, since it costs them nothing.
        let uris = call.iter().flat_map(|call| &call.uris).take(if self.sender.identified {
            usize::MAX
        } else {
            1
        });
        let uris: Vec<_> =
            uris.map(|uri| if self.sender.identified { uri } else { cut(uri) }).collect();
        let refusal = summary.would_deny.map_or(summary.reason, Reason::code);
        let approval = match given {
            Some(given) => Some(Approved {
                by_way_of: given.kind.as_str(),
                id: Some(&given.id),
                approver: given.approver.as_deref(),
            }),
            None => (refusal.starts_with("approval") || refusal.starts_with("attest")).then(|| {
                let id = self.prompt.as_ref().map(|prompt| prompt.id.as_str());
                Approved { by_way_of: "required", id, approver: None }
            }),
        };
        let policy_details = match (judgement.map(|judgement| &judgement.grounds), decision) {
            (Some(Ok(grounds)), _) => grounds.policy_details(),
            (Some(Err(Refusal { denial, .. })), _) | (None, Err(denial)) => denial.policy.as_ref(),
            (None, Ok(_)) => None,
        };
        // A new bundle may have become active since the policy decided.
        let bundle_revision = match policy_details {
            Some(details) => details.bundle_revision.clone(),
            None => self.snapshot.policy.as_ref().and_then(Policy::bundle_revision),
        };
        audit.record(&Record {
            time: self.now,
            id,
            summary,
            needs_receipt: judgement.is_some(),
            from_stranger: !self.sender.identified,
            server: self.server.map(|server| server.url.as_str()),
            method: cut(call
                .and_then(|call| call.method.as_deref())
                .unwrap_or(self.request.method)),
            tool: self
                .tool()
                .map(|tool| tool.name.as_str())
                .or_else(|| call?.name.as_deref().map(cut)),
            uris: &uris,
            token,
            persona: token
                .zip(judgement)
                .and_then(|(token, judgement)| persona_name(token, judgement.persona.as_deref())),
            arguments: call.filter(|_| token.is_some()).and_then(Call::digested_arguments),
            keep_arguments: self.snapshot.audit_arguments && self.sender.identified,
            revision: &self.snapshot.revision,
            bundle_revision: bundle_revision.as_deref(),
            policy_rule: policy_details.and_then(|details| details.rule_location.as_deref()),
            approval,
            source: self.source,
            trace_id: self.request.trace_id(),
            duration: self.started.elapsed(),
        })
    }

    fn outcome(
        &self,
        decision: Decision,
        receipt: Result<Receipt, Denial>,
    ) -> Result<Outcome, Denial> {
        let (caller, judgement, approval, receipt) = match decision {
            Decision::Metadata(reply) => return Ok(Outcome::Reply(reply)),
            Decision::Pass(pass) => return Ok(Outcome::Pass(pass)),
            Decision::Observed(_) => return Ok(Outcome::Pass(Pass::Observe)),
            Decision::Judged { answer: Some(reply), .. } => {
                return receipt.map(|_| Outcome::Reply(reply));
            }
            Decision::Judged { caller, judgement, approval, answer: None } => {
                (caller, judgement, approval, receipt?)
            }
        };
        let token = Arc::clone(caller.token());
        let state = self.call.as_ref().map(|call| &call.state);
        let awaits = state.map(|state| state.awaits).unwrap_or_default();
        let given = approval.as_ref().and_then(Approval::given);
        let consent = given.filter(|given| given.kind == ApprovalKind::Consent);
        let forwarded = Forwarded {
            followed: awaits != Awaits::Nothing
                || given.is_some_and(|given| given.is_spent)
                || self.snapshot.all_outcomes,
            policy: judgement.grounds.as_ref().ok().and_then(Grounds::policy_details).cloned(),
            time: self.now,
            http_method: self.request.method.parse().unwrap_or_default(),
            is_subscription: awaits == Awaits::Stream && self.request.method == "POST",
            saved_request: self.saved_request.clone(),
            awaits,
            session: state.and_then(|state| state.session).map(str::to_owned),
            consent: consent.map(|given| given.id.clone()),
            scopes: self
                .snapshot
                .access
                .effective_scopes(&token, judgement.persona.as_deref())
                .join(" "),
            token,
            persona: judgement.persona,
            tool: self.tool().cloned(),
            restrict: judgement.restrict,
        };
        Ok(match judgement.grounds.ok().zip(approval) {
            Some(grounds) => Outcome::Permit(Permit::new(caller, grounds, receipt, forwarded)),
            None => Outcome::Pass(Pass::Shadow(forwarded)),
        })
    }
}
