//! Step 4 at the gate: spends an attestation or a grant, or asks a person, and records each change.

use std::sync::{Arc, LazyLock};

use futures_util::future::join_all;
use prometheus::IntCounterVec;
use serde_json::json;

use super::changes::actor;
use super::{Call, Context, Gate, Grounds, Judgement, Step};
use crate::approval::{Approval, Consent, Consents, Found, Need, PROMPT_KEY, link};
use crate::audit::redact_uris;
use crate::base::crypto::Digest;
use crate::base::json::Json;
use crate::base::metrics;
use crate::call::{Header, Mode, Request};
use crate::config::Snapshot;
use crate::denial::{Denial, Reason};
use crate::identity::Token;

/// Tells the caller where a person can approve its call.
pub struct Prompt {
    /// The request's.
    pub id: String,
    pub url: String,
    pub form: Form,
}

/// How the client can best be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// It opens links for its user, and then repeats the call.
    Elicitation,
    /// A failed tool call, which the model reads.
    ToolResult,
    Error,
}

impl Gate {
    /// None where a shadowed tenant lets the call go on without one, as `judgement` then says.
    pub(super) async fn approve(
        &self,
        context: &Context<'_>,
        (request, token, call): (&Request<'_>, &Token, &Call<'_>),
        judgement: &mut Judgement,
        prompt: &mut Option<Prompt>,
    ) -> Result<Option<Approval>, Denial> {
        let need = match Approval::unneeded(judgement.grounds.as_ref().ok().and_then(Grounds::need))
        {
            Ok(approval) => return Ok(Some(approval)),
            Err(need) => need,
        };
        let shadowed = call.first_tool().filter(|_| context.shadows(token, call));
        let prompt = (shadowed.is_none() && context.server.mode == Mode::Enforce).then_some(prompt);
        let found = Box::pin(self.spend_or_ask(context, (request, token, call), &need, prompt));
        match (found.await, shadowed) {
            (Err(denial), Some(tool)) => {
                judgement.shadow(Step::Approve.refuses()(denial), tool);
                Ok(None)
            }
            (approval, _) => approval.map(Some),
        }
    }

    /// Without `prompt` the refusal will not be enforced, so nobody is asked.
    async fn spend_or_ask(
        &self,
        context: &Context<'_>,
        (request, token, call): (&Request<'_>, &Token, &Call<'_>),
        need: &Need,
        prompt: Option<&mut Option<Prompt>>,
    ) -> Result<Approval, Denial> {
        let (approvals, now) = (&context.snapshot.approvals, context.now);
        let mut exact = call.exact(token, context.server);
        let named = request.headers.one(Header::Conversation)?.filter(|name| !name.is_empty());
        exact.conversation = named.or(call.state.session);
        // Nothing is spent on a call that would then be refused for want of a record.
        Reason::AuditUnavailable.unless(self.audit.is_healthy())?;
        if let Some(text) = request.headers.one(Header::Attestation)? {
            return Box::pin(approvals.attesters.redeem(text, (need, &exact), &self.store, now))
                .await;
        }
        let Some(portal) = approvals.portal_url.as_ref().filter(|_| need.takes_consent) else {
            return Err(approvals.lacking(need, &exact));
        };
        let consents = Consents { now, ..self.consents(context.snapshot) };
        let mut found = consents.find(&exact, need, prompt.is_some()).await?;
        if let Found::Withdrawn(consent) = &found {
            self.record_changes([&**consent], None).await;
            found = consents.find(&exact, need, prompt.is_some()).await?;
        }
        let id = match found {
            Found::Granted(approval, consumed) => {
                if let Some(consumed) = consumed {
                    self.record_changes([&*consumed], Some(token)).await;
                }
                return Ok(approval);
            }
            Found::Nothing | Found::Withdrawn(_) => return Err(Reason::ApprovalRequired.into()),
            Found::Waiting(id) => id,
            Found::Opened(consent) => {
                let (id, consent) = (consent.id.clone(), Arc::<Consent>::from(consent));
                drop(self.opened.send(Arc::clone(&consent)));
                self.record_changes([&*consent], Some(token)).await;
                id
            }
        };
        let url = link(portal, &id);
        let denial = Reason::ApprovalRequired.because(url.clone());
        if let Some(prompt) = prompt {
            *prompt = Some(Prompt { id, url, form: form(call, exact.input_responses.is_some()) });
        }
        Err(denial)
    }

    pub(super) fn consents(&self, snapshot: &Snapshot) -> Consents<'_> {
        Consents { store: &self.store, limits: snapshot.approvals.limits, now: self.clock.now() }
    }

    /// Writes down the expiry of requests and grants that have run out.
    pub async fn expire_consents(&self) {
        let snapshot = self.snapshot();
        if let Ok(expired) = self.consents(&snapshot).expire().await {
            self.record_changes(&expired, None).await;
        }
    }

    /// All the lines are queued before this returns.
    pub(super) fn record_changes<'c>(
        &self,
        changed: impl IntoIterator<Item = &'c Consent>,
        by: Option<&Token>,
    ) -> impl Future<Output = Vec<()>> {
        let keep_arguments = self.snapshot().audit_arguments;
        join_all(changed.into_iter().map(move |consent| {
            CHANGES.with_label_values(&[consent.status.as_str()]).inc();
            let asker = &consent.asker;
            let tool =
                if keep_arguments { (&consent.tool).into() } else { redact_uris(&consent.tool) };
            let arguments_hmac = Digest::from_base64url(&consent.arguments_sha256)
                .map(|digest| self.audit.arguments_key().sign_digest(digest).to_string());
            let members = json!({
                "approval_id": consent.id, "status": consent.status, "scope": consent.scope,
                "session": consent.session.as_ref().map(|session| &session.id),
                "server": consent.server, "tool": tool, "arguments_hmac": arguments_hmac,
                "arguments_sha256": keep_arguments.then_some(&consent.arguments_sha256),
                "caller": {
                    "issuer": asker.issuer, "subject": asker.subject, "client": asker.client,
                    "tenant": asker.tenant,
                },
                "by": by.map(actor),
            });
            self.audit.record_change(consent.changed_at, "approval", &members)
        }))
    }
}

fn form(call: &Call<'_>, answers_upstream: bool) -> Form {
    let responses = call.state.input_responses.as_ref();
    let action = responses.and_then(|all| all.at(&[PROMPT_KEY, "action"])).and_then(Json::as_str);
    // A client would repeat the call without its answers to the upstream, which is another call.
    let elicits =
        call.state.takes_links && !answers_upstream && action.is_none_or(|said| said == "accept");
    match call.method.as_deref() {
        Some("tools/call" | "resources/read" | "prompts/get") if elicits => Form::Elicitation,
        Some("tools/call") => Form::ToolResult,
        _ => Form::Error,
    }
}

static CHANGES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counters(
        "toolgate_approvals_total",
        "Requests for consent that reached each status.",
        &["status"],
    )
});
