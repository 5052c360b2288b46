//! Evaluates any rule of a policy with OPA's semantics, as `opa eval` and `opa test` do.

use std::path::PathBuf;
use std::time::Duration;

use regorus::Value;

use super::analysis::guards::add_guards;
use super::analysis::input_aliases::InputAliases;
use super::compile::{optimize, order_all_rules};
use super::rego::ir::{Rule, RuleId};
use super::rego::value::to_json;
use super::rego::{EvaluationError, Evaluator, LoweredPolicy, TimeLimit};
use super::source::PolicySource;
use crate::base::json::Json;
use crate::base::problems::{Located, Problems};

/// A rule or a package of a policy, without the checks that apply to decision rules.
pub struct Query {
    evaluator: Evaluator,
    rule: RuleId,
}

impl Query {
    /// `path` is dotted, and relative to `data`.
    pub fn compile(source: &PolicySource, path: &str, problems: &mut Problems) -> Option<Self> {
        let mut policy = LoweredPolicy::lower(source, problems)?;
        order_all_rules(&policy, problems)?;
        let rule = policy.find_document(&path.split('.').map(str::to_owned).collect::<Vec<_>>());
        let rule = problems.check(
            &Located::from(()),
            rule.ok_or_else(|| format!("no rule defines `data.{path}`")),
        )?;
        Some(Self { evaluator: create_evaluator(policy, &[rule], problems)?, rule })
    }

    /// Returns `None` if the value is undefined. A set is returned as an array.
    pub fn evaluate(
        &self,
        input: Option<&Json<'_>>,
    ) -> Result<Option<Json<'static>>, EvaluationError> {
        let value = evaluate_rule(&self.evaluator, self.rule, input)?;
        Ok((value != Value::Undefined).then(|| to_json(&value)))
    }
}

pub struct RegoTestResult {
    pub file: PathBuf,
    pub line: u64,
    /// The full path of the rule, such as `data.authz.test_admin`.
    pub name: String,
    /// `None` if the test passed.
    pub failure: Option<String>,
}

/// Evaluates each definition of each `test_` rule. Returns nothing if `problems` gains an error.
pub fn run_tests(source: &PolicySource, problems: &mut Problems) -> Vec<RegoTestResult> {
    let Some(mut policy) = LoweredPolicy::lower(source, problems) else { return Vec::new() };
    if order_all_rules(&policy, problems).is_none() {
        return Vec::new();
    }
    // As in OPA, two tests with the same name are separate tests.
    let mut tests = Vec::new();
    for rule in policy.program.rules.values() {
        if rule.parameters.is_empty()
            && rule.path.last().is_some_and(|name| name.starts_with("test_"))
        {
            tests.extend(rule.definitions.iter().map(|definition| {
                let result = definition.branches.first().and_then(|body| body.last());
                let location = result.map_or(&rule.location, |result| &result.location).clone();
                Rule { definitions: vec![definition.clone()], location, ..rule.clone() }
            }));
        }
    }
    tests.sort_by(|left, right| left.location.cmp(&right.location));
    let descriptions: Vec<_> =
        tests.iter().map(|test| (test.path.join("."), test.location.clone())).collect();
    let ids: Vec<_> = tests.into_iter().map(|test| policy.program.add_rule(test)).collect();
    let Some(evaluator) = create_evaluator(policy, &ids, problems) else { return Vec::new() };
    let results = ids.into_iter().zip(descriptions).map(|(id, (path, location))| {
        let failure = match evaluate_rule(&evaluator, id, None) {
            Ok(value) if is_passing(&value) => None,
            Ok(Value::Undefined) => Some("the rule is undefined".to_owned()),
            Ok(value) => Some(format!("the rule is {}", to_json(&value).verbatim())),
            Err(error) => Some(error.to_string()),
        };
        RegoTestResult {
            file: location.file.to_path_buf(),
            line: location.line.into(),
            name: format!("data.{path}"),
            failure,
        }
    });
    results.collect()
}

/// A parameterized test is an object with a result for each case.
fn is_passing(result: &Value) -> bool {
    match result {
        Value::Object(cases) => !cases.is_empty() && cases.values().all(is_passing),
        _ => *result == Value::Bool(true),
    }
}

fn create_evaluator(
    mut policy: LoweredPolicy,
    roots: &[RuleId],
    problems: &mut Problems,
) -> Option<Evaluator> {
    let order = optimize(&mut policy, roots, &[]);
    let aliases = InputAliases::new(&policy.program, &order);
    add_guards(&mut policy.program, &order, &aliases);
    let evaluator = Evaluator::new(policy, &order, Vec::new());
    problems.check(&Located::from(()), evaluator.map_err(|error| error.to_string()))
}

fn evaluate_rule(
    evaluator: &Evaluator,
    rule: RuleId,
    input: Option<&Json<'_>>,
) -> Result<Value, EvaluationError> {
    evaluator.evaluate(rule, evaluator.prepare_input(input)?, TimeLimit::Cpu(TIMEOUT)).result
}

/// The default of `opa test`.
const TIMEOUT: Duration = Duration::from_secs(5);
