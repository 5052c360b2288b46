//! The gate as a person at the portal uses it.

use std::sync::Arc;

use serde_json::json;
use tokio::sync::broadcast;

use super::Gate;
use super::changes::actor;
use crate::approval::{Approvers, Consent, Consents, Decision, Status};
use crate::audit::DecisionId;
use crate::base::clock::Time;
use crate::call::Request;
use crate::config::Snapshot;
use crate::denial::{Denial, Reason};
use crate::identity::{Audience, Caller, Token, Unidentified};

/// Evidence that a person, with a token for the portal, made a request.
pub struct Desk {
    pub(super) gate: Arc<Gate>,
    pub snapshot: Arc<Snapshot>,
    caller: Caller,
}

impl Gate {
    /// `below` is the request's path below the portal's URL.
    pub async fn desk(
        self: &Arc<Self>,
        request: &Request<'_>,
        below: &str,
    ) -> Result<Desk, Unidentified> {
        let snapshot = self.snapshot();
        let url =
            snapshot.approvals.portal_url.as_deref().ok_or(Denial::from(Reason::ServerUnknown))?;
        let audience = Audience { url, below, is_portal: true };
        let caller =
            snapshot.identity.identify(request, audience, &self.store, self.clock.now()).await?;
        // With an actor, registered or not, it is not the subject who approves or revokes.
        if caller.token().standing.is_agent() || caller.token().has_actor() {
            return Err(Denial::from(Reason::PortalForbidsAgents).into());
        }
        Ok(Desk { gate: Arc::clone(self), snapshot, caller })
    }

    /// Names a refusal by the portal, in its answer and in the log.
    pub fn next_id(&self) -> DecisionId {
        self.audit.next_id()
    }

    /// Each request for consent that this replica opens from now on.
    pub fn requests_opened(&self) -> broadcast::Receiver<Arc<Consent>> {
        self.opened.subscribe()
    }
}

impl Desk {
    pub fn token(&self) -> &Token {
        self.caller.token()
    }

    /// A newer DPoP nonce, to send with the answer.
    pub fn nonce(&self) -> Option<&str> {
        self.caller.nonce()
    }

    /// For the details and the outcome of a request that this desk has given.
    pub fn consents(&self) -> Consents<'_> {
        self.gate.consents(&self.snapshot)
    }

    /// The latest that changed before `before`, latest first.
    pub async fn approvals(
        &self,
        statuses: &[Status],
        before: Option<Time>,
        limit: usize,
    ) -> Result<Vec<Consent>, Denial> {
        let approver = (self.token(), &self.snapshot.access);
        let shown = |consent: &Consent| self.may_see(consent);
        self.consents().inbox(approver, statuses, (before, limit), shown).await
    }

    /// To anyone but its approvers, a request does not exist.
    pub async fn approval(&self, id: &str) -> Result<Consent, Denial> {
        let consent = self.consents().get(id).await?;
        Ok(consent.filter(|consent| self.may_see(consent)).ok_or(Reason::ApprovalUnknown)?)
    }

    pub async fn decide(&self, id: &str, decision: Decision) -> Result<Consent, Denial> {
        let request = self.approval(id).await?;
        if let Decision::Grant(_) = decision {
            self.may_grant(&request).ok_or_else(|| {
                Reason::ApprovalUnknown
                    .because("its approvers have changed, so you can only deny it")
            })?;
            // Taking rights away need not wait for the log, but giving them must.
            Reason::AuditUnavailable.unless(self.gate.audit.is_healthy())?;
        }
        let decided = self.consents().decide(id, decision, self.token()).await;
        if let Err(denial) = &decided {
            let status = match decision {
                Decision::Grant(_) => Status::Granted,
                Decision::Deny => Status::Denied,
                Decision::Revoke => Status::Revoked,
            };
            let members = json!({"approval_id": id, "status": status, "by": actor(self.token())});
            self.gate.record_attempt("approval", members, Some(denial)).await;
        }
        let consent = decided?;
        self.gate.record_changes([&consent], Some(self.token())).await;
        Ok(consent)
    }

    /// Returns the grants that this revoked, and the requests that it let expire.
    pub async fn end_session(&self, id: &str) -> Result<Vec<Consent>, Denial> {
        let requests = self.consents().of_session(id).await?;
        let own = requests.iter().find(|consent| self.may_see(consent));
        let own = own.ok_or(Reason::ApprovalUnknown)?;
        let ended = self.consents().end_session(own, self.token()).await;
        let members = json!({"session": id, "status": "ended", "by": actor(self.token())});
        self.gate.record_attempt("session", members, ended.as_ref().err()).await;
        let mut changed = ended?;
        self.gate.record_changes(&changed, Some(self.token())).await;
        changed.retain(|consent| self.may_see(consent));
        Ok(changed)
    }

    /// Whoever could have given a right, or is now in charge of it, may take it away.
    fn may_see(&self, consent: &Consent) -> bool {
        self.was_approver(consent) || self.is_approver_now(consent) == Some(true)
    }

    /// The agent's `approvers` may have changed since the request.
    fn may_grant(&self, consent: &Consent) -> bool {
        self.was_approver(consent) && self.is_approver_now(consent) != Some(false)
    }

    fn was_approver(&self, consent: &Consent) -> bool {
        consent.approvers.include(self.token(), &consent.asker, &self.snapshot.access)
    }

    /// None if the caller is not a registered agent.
    fn is_approver_now(&self, consent: &Consent) -> Option<bool> {
        let (Snapshot { identity, access, .. }, asker) = (&*self.snapshot, &consent.asker);
        let issuer = identity.issuers.named(&asker.issuer)?;
        let standing =
            identity.agents.standing(issuer, asker.client.as_deref().unwrap_or_default());
        let (listed, peer) = (&standing.registration()?.approvers, consent.approvers.peer.clone());
        Some(Approvers::new(listed, &asker.subject, peer).include(self.token(), asker, access))
    }
}
