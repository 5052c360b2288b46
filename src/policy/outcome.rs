//! Turns the values of the decision rules into a decision.

use std::sync::Arc;

use super::input::InputFormat;
use super::{entry_points, envoy};
use crate::base::json::Json;
use crate::base::names::excerpt;
use crate::denial::{HttpChanges, PolicyDetails};

/// What an evaluator returns for one input.
pub enum Evaluation {
    Values(RuleValues),
    /// With the cause, for the operator.
    Failed(Arc<str>),
}

/// The values of the three decision rules. `None` is undefined, and a set is an array.
pub struct RuleValues {
    pub allow: Option<Json<'static>>,
    pub deny: Option<Json<'static>>,
    pub require_approval: Option<Json<'static>>,
    /// `file:line` of the rule that decided, if it is known.
    pub location: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Allow {
        requires_approval: bool,
        details: Option<Arc<PolicyDetails>>,
    },
    Deny {
        /// For the caller.
        message: Arc<str>,
        details: Option<Arc<PolicyDetails>>,
    },
    /// With the cause, for the operator.
    Failed(Arc<str>),
}

/// What the outcome depends on, besides the values of the rules.
pub(super) struct OutcomeContext<'a> {
    pub format: InputFormat,
    pub bundle_revision: Option<&'a Arc<str>>,
    /// The input that was evaluated, whose credentials are redacted from messages.
    pub document: &'a Json<'a>,
}

impl Outcome {
    pub(super) fn from_evaluation(evaluation: Evaluation, context: &OutcomeContext<'_>) -> Self {
        match evaluation {
            Evaluation::Values(values) => {
                Self::from_values(&values, context).unwrap_or_else(|cause| {
                    Self::Failed(envoy::redact_credentials(&cause, context.document).into())
                })
            }
            Evaluation::Failed(cause) => Self::Failed(cause),
        }
    }

    fn from_values(values: &RuleValues, context: &OutcomeContext<'_>) -> Result<Self, String> {
        let is_envoy = context.format == InputFormat::Envoy;
        let messages = match &values.deny {
            None => &[][..],
            Some(Json::Array(messages)) => messages,
            Some(Json::Bool(false)) if is_envoy => &[],
            Some(Json::Bool(true)) if is_envoy => &[Json::text("`deny` is true")],
            Some(_) => return Err(entry_points::NOT_A_SET.into()),
        };
        let requires_approval = match values.require_approval {
            None => false,
            Some(Json::Bool(flag)) => flag,
            Some(_) => return Err("`require_approval` must be true or false".into()),
        };
        let (is_allowed, http) = match &values.allow {
            Some(Json::Bool(flag)) => (*flag, HttpChanges::default()),
            Some(result) if is_envoy => {
                envoy::parse_result(result).map_err(|error| error.to_string())?
            }
            _ => (false, HttpChanges::default()),
        };
        if is_allowed && messages.is_empty() {
            return Ok(Self::Allow {
                requires_approval,
                details: context.build_details(values, http),
            });
        }
        // The headers of an allowing result do not apply to a call that `deny` rejects.
        let http = if is_allowed { HttpChanges::default() } else { http };
        let message = match (messages, &http.body) {
            ([], None) => "no rule allows it".to_owned(),
            ([], Some(body)) => context.format_message(&Json::text(&body.text)),
            _ => {
                let texts = messages.iter().take(MAX_MESSAGES);
                texts.map(|message| context.format_message(message)).collect::<Vec<_>>().join("; ")
            }
        };
        Ok(Self::Deny { message: message.into(), details: context.build_details(values, http) })
    }

    /// Returns `file:line` of the rule that decided, if it is known.
    pub fn get_rule_location(&self) -> Option<&str> {
        let (Self::Allow { details, .. } | Self::Deny { details, .. }) = self else { return None };
        details.as_ref()?.rule_location.as_deref()
    }

    /// Approximates the heap memory in use, in bytes.
    pub(super) fn estimate_size(&self) -> usize {
        let (text, details) = match self {
            Self::Allow { details, .. } => ("", details.as_ref()),
            Self::Deny { message, details } => (&**message, details.as_ref()),
            Self::Failed(cause) => (&**cause, None),
        };
        text.len()
            + details.map_or(0, |details| {
                size_of::<PolicyDetails>()
                    + details.rule_location.as_deref().map_or(0, str::len)
                    + details.http.estimate_size()
            })
    }
}

impl OutcomeContext<'_> {
    fn build_details(&self, values: &RuleValues, http: HttpChanges) -> Option<Arc<PolicyDetails>> {
        let details = PolicyDetails {
            bundle_revision: self.bundle_revision.cloned(),
            rule_location: values.location.clone(),
            http,
        };
        (details != PolicyDetails::default()).then(|| Arc::new(details))
    }

    fn format_message(&self, message: &Json<'_>) -> String {
        let text = message.as_str().map_or_else(|| message.verbatim(), str::to_owned);
        excerpt(&envoy::redact_credentials(&text, self.document))
    }
}

const MAX_MESSAGES: usize = 10;
