//! Compiles the text of a policy for the embedded engine.

use std::collections::BTreeSet;
use std::time::Duration;

use super::analysis::input_aliases::InputAliases;
use super::analysis::input_usage::{InputUsage, analyze_input_usage};
use super::analysis::polarity::{Polarity, compute_polarities, resolve_negations};
use super::analysis::rule_graph::RuleOrder;
use super::analysis::{argument_types, dead_rules, guards};
use super::embedded::Embedded;
use super::entry_points::EntryPoints;
use super::input::InputFormat;
use super::reads::Reads;
use super::rego::ir::RuleId;
use super::rego::{CompileError, Evaluator, LoweredPolicy};
use super::source::PolicySource;
use super::spelling::Spelling;
use crate::base::Set;
use crate::base::problems::{Located, Problems};

pub struct CompileOptions<'a> {
    pub package: &'a str,
    /// The rule of `package` that allows a call.
    pub rule: &'a str,
    /// The line of the config that names the package.
    pub line: u64,
    pub timeout: Duration,
    pub format: InputFormat,
    /// The full name of each entry of the catalog.
    pub tool_names: &'a BTreeSet<String>,
}

pub struct Compiled {
    pub embedded: Embedded,
    pub reads: Reads,
    pub spelling: Spelling,
    /// The policy calls neither the clock nor a random number generator.
    pub is_pure: bool,
}

/// The result must not be used if `problems` has gained an error.
pub fn compile(
    source: &PolicySource,
    options: &CompileOptions<'_>,
    problems: &mut Problems,
) -> Option<Compiled> {
    let config_line = Located { value: (), line: options.line };
    let mut policy = LoweredPolicy::lower(source, problems)?;
    let order = order_all_rules(&policy, problems)?;
    let mut errors = Vec::new();
    let aliases = InputAliases::new(&policy.program, &order);
    let InputUsage { reads, spelling, is_pure } =
        analyze_input_usage(&policy, &aliases, options.format, &mut errors);
    if reads.keys.get("tool").is_some_and(|tool| tool.keys.contains_key("uri"))
        && let Some(message) = dead_rules::find_escaped_uri(&policy)
    {
        problems.warn(&Located::from(()), message);
    }
    report_errors(errors, problems);
    let entry_points = EntryPoints::find(&mut policy, options, problems)?;
    check_reachable_rules(&policy, &entry_points, options, problems);

    let polarities = entry_points.list_polarities();
    // A policy that was written for OPA keeps OPA's meaning of `not`.
    let has_opa_negation = options.format == InputFormat::Envoy;
    let roots = entry_points.list_rules();
    let order = optimize(&mut policy, &roots, if has_opa_negation { &[] } else { &polarities });
    let aliases = InputAliases::new(&policy.program, &order);
    let rules = order.iter().filter_map(|id| policy.program.rules.get(id));
    report_errors(
        dead_rules::find_impossible_values(rules, &aliases, options.tool_names),
        problems,
    );
    guards::add_guards(&mut policy.program, &order, &aliases);
    let polarities = compute_polarities(&mut policy.program, &polarities);
    let comparisons = argument_types::add_type_checks(&mut policy.program, &order, &polarities);

    let decision = entry_points.create_decision_rule(&mut policy.program);
    let reachable = RuleOrder::new(&policy.program, decision.list_rules()).rules;
    let evaluator =
        Evaluator::new(policy, &reachable, comparisons).map_err(|error| error.to_string());
    let embedded =
        Embedded::new(problems.check(&config_line, evaluator)?, decision, options.timeout);
    Some(Compiled { embedded, reads, spelling, is_pure })
}

/// Returns every rule, each after those that it uses, or `None` if a rule is recursive.
pub(super) fn order_all_rules(
    policy: &LoweredPolicy,
    problems: &mut Problems,
) -> Option<Vec<RuleId>> {
    let order = RuleOrder::new(&policy.program, policy.program.rules.keys().copied());
    let errors = order.list_recursion_errors(&policy.program);
    let is_acyclic = errors.is_empty();
    report_errors(errors, problems);
    is_acyclic.then_some(order.rules)
}

/// Removes the forms that cannot be emitted, and simplifies the rules that `roots` need. Returns
/// those rules, each after the rules that it uses.
pub(super) fn optimize(
    policy: &mut LoweredPolicy,
    roots: &[RuleId],
    polarities: &[(RuleId, Polarity)],
) -> Vec<RuleId> {
    let polarities = compute_polarities(&mut policy.program, polarities);
    resolve_negations(&mut policy.program, &polarities);
    let is_data_constant = policy.lower_with_modifiers();
    policy
        .optimize(&RuleOrder::new(&policy.program, roots.iter().copied()).rules, is_data_constant);
    RuleOrder::new(&policy.program, roots.iter().copied()).rules
}

/// Reports missing data and unread rules: as errors where they can affect a decision.
fn check_reachable_rules(
    policy: &LoweredPolicy,
    entry_points: &EntryPoints,
    options: &CompileOptions<'_>,
    problems: &mut Problems,
) {
    let reachable =
        Set::from_iter(RuleOrder::new(&policy.program, entry_points.list_rules()).rules);
    let replaced_paths = dead_rules::list_replaced_paths(&policy.program);
    let (mut errors, mut warnings) = (Vec::new(), BTreeSet::new());
    for (id, rule) in &policy.program.rules {
        let missing_keys = dead_rules::find_missing_keys(rule, policy, &replaced_paths);
        if reachable.contains(id) {
            errors.extend(missing_keys)
        } else {
            warnings.extend(missing_keys)
        }
    }
    for unread in dead_rules::find_unread_rules(policy, &entry_points.package, &reachable) {
        if unread.is_separate_policy || options.format == InputFormat::Envoy {
            warnings.insert(unread.error);
        } else {
            errors.push(unread.error);
        }
    }
    report_errors(errors, problems);
    warnings.into_iter().for_each(|warning| warning.report_as_warning(problems));
}

/// Reports each distinct error once, in the order of the source.
fn report_errors(errors: Vec<CompileError>, problems: &mut Problems) {
    BTreeSet::from_iter(errors).into_iter().for_each(|error| error.report(problems));
}
