//! Evaluates the decision rules in the embedded engine.

use std::time::Duration;

use regorus::Value;

use super::entry_points::{ALLOW, DENY, DecisionRule, REQUIRE_APPROVAL};
use super::envoy::redact_credentials;
use super::rego::value::to_json;
use super::rego::{EvaluationError, Evaluator, Output, PreparedInput, TimeLimit};
use super::{Evaluation, RuleValues};
use crate::base::json::Json;
use crate::base::log;
use crate::base::memory_budget::{Pool, Reservation};
use crate::base::work::{aside, can_step_aside};
use crate::denial::{Denial, Reason};

pub struct Embedded {
    evaluator: Evaluator,
    decision: DecisionRule,
    /// The CPU time that one evaluation may use.
    timeout: Duration,
}

impl Embedded {
    pub const fn new(evaluator: Evaluator, decision: DecisionRule, timeout: Duration) -> Self {
        Self { evaluator, decision, timeout }
    }

    pub async fn evaluate(&self, document: &Json<'_>) -> Result<Evaluation, Denial> {
        let input_bytes = estimate_value_bytes(document);
        let reservation = (input_bytes > LARGE_INPUT_BYTES)
            .then(|| Reservation::try_new(Pool::Evaluation, input_bytes));
        let reservation = reservation.transpose()?;
        let result = match self.evaluator.prepare_input(Some(document)) {
            Ok(input) => {
                self.schedule(input).await.and_then(|output| self.read_output(output, document))
            }
            Err(error) => Err(error),
        };
        if reservation.is_some() {
            self.evaluator.release_idle_engines();
        }
        match result {
            Ok(values) => Ok(Evaluation::Values(values)),
            Err(EvaluationError::Failed(cause)) => Ok(Evaluation::Failed(cause.into())),
            Err(EvaluationError::Mistyped(cause)) => Err(Reason::ArgumentMistyped.because(cause)),
            Err(EvaluationError::Overloaded) => Err(Reason::Overloaded.into()),
            Err(EvaluationError::TimedOut) => {
                if log::may_repeat() {
                    tracing::warn!(
                        "policy ran past its deadline; simplify it, or raise `policy.timeout`"
                    );
                }
                Err(Reason::PolicyUnavailable.into())
            }
        }
    }

    /// An evaluation that turns out to be slow restarts off the worker, so that it delays no other
    /// check. The wait for a thread does not count toward its timeout.
    async fn schedule(&self, input: PreparedInput) -> Result<Output<'_>, EvaluationError> {
        if can_step_aside() {
            let output = self.run(&input, TimeLimit::Elapsed(self.timeout.min(MAX_TIME_ON_WORKER)));
            if !matches!(output.result, Err(EvaluationError::TimedOut)) {
                return Ok(output);
            }
        }
        let evaluation = aside(|| self.run(&input, TimeLimit::Cpu(self.timeout)));
        Box::pin(tokio::time::timeout(MAX_QUEUE_TIME, evaluation))
            .await
            .map_err(|_| EvaluationError::Overloaded)
    }

    fn run(&self, input: &PreparedInput, limit: TimeLimit) -> Output<'_> {
        let output = self.evaluator.evaluate(self.decision.id, input.clone(), limit);
        if output.result.as_ref().is_err_and(EvaluationError::is_nesting_too_deep) {
            return self.evaluator.evaluate(self.decision.bottom_up_id, input.clone(), limit);
        }
        output
    }

    fn read_output(
        &self,
        output: Output<'_>,
        document: &Json<'_>,
    ) -> Result<RuleValues, EvaluationError> {
        for line in &output.printed_lines {
            tracing::debug!(line = &*redact_credentials(line, document), "policy printed");
        }
        let values = output.result?;
        let [allow, deny, require_approval] =
            [ALLOW, DENY, REQUIRE_APPROVAL].map(|index| self.decision.get_value(index, &values));
        let is_true = |value: Option<&Value>| value == Some(&Value::Bool(true));
        let has_messages =
            deny.is_some_and(|deny| deny.as_set().is_ok_and(|messages| !messages.is_empty()));
        let deciding_rule = if has_messages || is_true(deny) {
            Some(DENY)
        } else if is_true(allow) && is_true(require_approval) {
            Some(REQUIRE_APPROVAL)
        } else {
            allow.and(Some(ALLOW))
        };
        Ok(RuleValues {
            allow: allow.map(to_json),
            // An array must not pass for a set.
            deny: deny.map(|deny| if deny.as_array().is_ok() { Json::Null } else { to_json(deny) }),
            require_approval: require_approval.map(to_json),
            location: deciding_rule
                .and_then(|rule| self.decision.find_location(rule, &output.branches)),
        })
    }
}

/// Estimates the memory that `json` takes as a value of the engine.
fn estimate_value_bytes(json: &Json<'_>) -> usize {
    const VALUE_BYTES: usize = 32;
    const ALLOCATION_BYTES: usize = 64;
    let heap_bytes = match json {
        Json::String(text) => text.len(),
        Json::Array(items) => {
            ALLOCATION_BYTES + items.iter().map(estimate_value_bytes).sum::<usize>()
        }
        Json::Object(members) => {
            let sizes = members
                .iter()
                .map(|(key, member)| ALLOCATION_BYTES + key.len() + estimate_value_bytes(member));
            ALLOCATION_BYTES + sizes.sum::<usize>()
        }
        _ => 0,
    };
    VALUE_BYTES + heap_bytes
}

const LARGE_INPUT_BYTES: usize = 64 << 10;
const MAX_TIME_ON_WORKER: Duration = Duration::from_millis(2);
const MAX_QUEUE_TIME: Duration = Duration::from_secs(10);
