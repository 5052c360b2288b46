//! Authorizes a request that continues earlier calls, as those calls: a task operation, a response
//! to a server's request, or a resumed stream.

use std::sync::Arc;

use super::call::SavedCall;
use super::reauthorize::{judge_restored, restore_call};
use super::{Call, Context, Gate, Grounds, Judgement, Prompt};
use crate::approval::Approval;
use crate::base::json::Json;
use crate::catalog::Tool;
use crate::denial::Denial;
use crate::identity::Token;
use crate::policy::InputFormat;

/// What is known of the calls that a request continues.
#[derive(Default)]
pub(super) struct FollowUp {
    pub origins: Vec<SavedCall>,
    /// The tool that was evaluated last, for the audit line and the upstream.
    pub tool: Option<Arc<Tool>>,
    /// Set if the new input needed an approval of its own.
    pub approval: Option<Approval>,
}

impl Gate {
    /// Fills `follow_up`, also on a denial. Returns the evaluation of the last continued call.
    pub(super) async fn authorize_follow_up(
        &self,
        context: &Context<'_>,
        token: &Token,
        call: &Call<'_>,
        follow_up: &mut FollowUp,
        prompt: &mut Option<Prompt>,
    ) -> Result<Option<Judgement>, Denial> {
        follow_up.origins =
            self.find_origins(&call.state, context.server, token, context.now).await?;
        let responses = call.state.input_responses.as_ref();
        let mut last_judgement = None;
        for saved in &follow_up.origins {
            // An OPA-Envoy policy reads the HTTP request, which here is not the one that it allowed.
            let has_request = context.snapshot.policy.as_ref().is_none_or(|policy| {
                policy.input_format() == InputFormat::Toolgate
                    || responses.is_some()
                    || !saved.was_allowed_by(policy)
            });
            let mut origin =
                restore_call(context, saved, responses.map(Json::borrowed), has_request)?;
            origin.method = call.method.as_deref().map(Into::into);
            follow_up.tool = origin.first_tool().cloned();
            let mut judgement = judge_restored(context, token, &origin).await?;

            // The call has had its approval. Only a rule on the new input can ask for another.
            if responses.is_some() && requires_approval_by_policy(&judgement) {
                let original = restore_call(context, saved, None, has_request)?;
                if !requires_approval_by_policy(&judge_restored(context, token, &original).await?) {
                    origin.state.session = call.state.session;
                    let asked = (context.request, token, &origin);
                    follow_up.approval =
                        self.approve(context, asked, &mut judgement, prompt).await?;
                }
            }
            last_judgement = Some(judgement);
        }
        Ok(last_judgement)
    }
}

fn requires_approval_by_policy(judgement: &Judgement) -> bool {
    let Ok(Grounds::Uses(uses)) = &judgement.grounds else { return false };
    uses.iter().any(|(_, clearance)| clearance.requires_approval())
}
