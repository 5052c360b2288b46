//! The three rules that make a decision, and the generated rule that evaluates them together.

use std::sync::Arc;

use regorus::Value;

use super::analysis::polarity::Polarity;
use super::analysis::rule_graph::RuleOrder;
use super::compile::CompileOptions;
use super::input::InputFormat;
use super::rego::ir::{Expr, Operation, Program, Rule, RuleId, Statement, StatementKind};
use super::rego::{Location, LoweredPolicy, Namespace, RuleKind};
use crate::base::problems::{Located, Problems};

pub const NOT_A_SET: &str = "`deny` must be a set; write `deny contains \"message\" if ...`";

pub struct EntryPoints {
    pub package: Vec<String>,
    /// `allow`, `deny` and `require_approval`.
    rules: [Option<RuleId>; 3],
    location: Location,
}

pub struct DecisionRule {
    /// Its value has an array for each entry point, which holds its value or is empty. If only one
    /// entry point depends on the input, it is that entry point, which saves a rule evaluation.
    pub id: RuleId,
    /// The index of that only entry point.
    only_entry_point: Option<usize>,
    /// The value of each entry point that does not depend on the input.
    constants: [Option<Value>; 3],
    /// Has the same value, but first evaluates the rules of long chains, dependencies first.
    pub bottom_up_id: RuleId,
    /// For each entry point, where its value comes from if no branch is recorded.
    pub default_locations: [Option<Location>; 3],
}

impl EntryPoints {
    /// Returns `None`, and adds to `problems`, if `allow` is missing or a rule has the wrong form.
    pub fn find(
        policy: &mut LoweredPolicy,
        options: &CompileOptions<'_>,
        problems: &mut Problems,
    ) -> Option<Self> {
        let package: Vec<String> = options.package.split('.').map(str::to_owned).collect();
        let find_node = |name: &str| policy.namespace.find(&package)?.children.get(name);
        let Some(location) = find_node(options.rule).and_then(Namespace::find_location).cloned()
        else {
            let message = describe_missing_rule(policy, options, &package);
            problems.error(&Located { value: (), line: options.line }, message);
            return None;
        };
        let names = [options.rule, "deny", "require_approval"];
        let mut is_valid = true;
        for (index, name) in names.into_iter().enumerate() {
            if let Some(node) = find_node(name)
                && let Some(location) = node.find_location()
                && !has_valid_form(node, index, &policy.program, options.format)
            {
                let message = match index {
                    DENY => NOT_A_SET.to_owned(),
                    _ => format!("`{name}` must be true or false; write `{name} if ...`"),
                };
                location.error(message).report(problems);
                is_valid = false;
            }
        }
        let rules =
            names.map(|name| policy.find_document(&[&package[..], &[name.to_owned()]].concat()));
        is_valid.then_some(Self { package, rules, location })
    }

    pub fn list_rules(&self) -> Vec<RuleId> {
        self.rules.into_iter().flatten().collect()
    }

    pub fn list_polarities(&self) -> Vec<(RuleId, Polarity)> {
        let polarities = [Polarity::Allows, Polarity::Denies, Polarity::Denies];
        self.rules
            .into_iter()
            .zip(polarities)
            .filter_map(|(id, polarity)| Some((id?, polarity)))
            .collect()
    }

    pub fn create_decision_rule(&self, program: &mut Program) -> DecisionRule {
        let location = &self.location;
        let default_locations =
            self.rules.map(|id| Some(program.rules.get(&id?)?.location.clone()));
        let constants = self.rules.map(|id| match id.and_then(|id| program.rules.get(&id)) {
            Some(rule) => rule.get_constant().cloned(),
            None => Some(Value::Undefined),
        });
        let computed: Vec<(usize, RuleId)> = (self.rules.iter().zip(&constants).enumerate())
            .filter_map(|(index, (id, constant))| Some((index, id.filter(|_| constant.is_none())?)))
            .collect();
        computed.iter().for_each(|(index, id)| record_branches(*id, *index, program));
        let (id, only_entry_point) = match computed[..] {
            [(index, id)] => (id, Some(index)),
            _ => (self.create_combined_rule(program), None),
        };

        let checkpoints =
            RuleOrder::new(program, [id]).list_checkpoints(program, CHECKPOINT_INTERVAL);
        let mut body: Vec<_> = (checkpoints.into_iter())
            .map(|checkpoint| {
                Statement::test(program.create_optional(Expr::rule(checkpoint), location), location)
            })
            .collect();
        body.extend(program.create_yield(Expr::rule(id), location));
        let mut bottom_up = Rule::new(location);
        bottom_up.add_definition(vec![body]);
        DecisionRule {
            id,
            bottom_up_id: program.add_rule(bottom_up),
            default_locations,
            only_entry_point,
            constants,
        }
    }

    fn create_combined_rule(&self, program: &mut Program) -> RuleId {
        let values = self.rules.map(|id| {
            let rule = id.and_then(|id| Some((id, program.rules.get(&id)?)));
            match rule.filter(|(_, rule)| rule.get_constant().is_none()) {
                None => Expr::collection(Operation::Array, Vec::new()),
                Some((id, rule)) if rule.is_set || rule.default.is_some() => {
                    Expr::collection(Operation::Array, vec![Expr::rule(id)])
                }
                Some((id, _)) => program.create_optional(Expr::rule(id), &self.location),
            }
        });
        let values = Expr::collection(Operation::Array, values.into());
        let mut combined = Rule::new(&self.location);
        combined.add_definition(vec![vec![Statement::new(
            StatementKind::Yield,
            values,
            &self.location,
        )]]);
        program.add_rule(combined)
    }
}

impl DecisionRule {
    /// Returns the value of an entry point, given `result`, the value of the decision rule.
    pub fn get_value<'v>(&'v self, entry_point: usize, result: &'v Value) -> Option<&'v Value> {
        let value = match self.constants.get(entry_point)? {
            Some(constant) => constant,
            None if self.only_entry_point.is_some() => result,
            None => &result[entry_point][0],
        };
        Some(value).filter(|value| **value != Value::Undefined)
    }

    pub const fn list_rules(&self) -> [RuleId; 2] {
        [self.id, self.bottom_up_id]
    }

    /// Returns `file:line` of the first definition of the entry point that produced a value.
    pub fn find_location(
        &self,
        entry_point: usize,
        branches: &[&(usize, Location)],
    ) -> Option<Arc<str>> {
        let recorded = branches
            .iter()
            .filter(|(index, _)| *index == entry_point)
            .map(|(_, location)| location);
        let location = recorded.min().or(self.default_locations.get(entry_point)?.as_ref())?;
        Some(location.to_string().into())
    }
}

/// Makes each branch of the rule record that it produced a value.
fn record_branches(id: RuleId, entry_point: usize, program: &mut Program) {
    let Some(mut rule) = program.rules.remove(&id) else { return };
    for body in rule.branches_mut() {
        // A default that is not a boolean wraps the definitions in a generated rule.
        if let [Statement { expr: Expr::Apply(Operation::Rule(inner), _), .. }, _] = &body[..]
            && program.rules.get(inner).is_some_and(|inner| inner.path.is_empty())
        {
            record_branches(*inner, entry_point, program);
        } else if let Some(result) = body.pop() {
            let record = Operation::RecordBranch(entry_point, result.location.clone());
            body.extend([
                Statement::test(Expr::Apply(record, Vec::new()), &result.location),
                result,
            ]);
        }
    }
    program.rules.insert(id, rule);
}

fn has_valid_form(
    node: &Namespace,
    entry_point: usize,
    program: &Program,
    format: InputFormat,
) -> bool {
    let is_envoy = format == InputFormat::Envoy;
    let Some(declaration) = &node.declaration else { return is_envoy && entry_point == ALLOW };
    let is_boolean = |rule: &Rule| {
        rule.branches()
            .any(|body| body.last().and_then(|last| last.expr.as_constant()) == Some(&true.into()))
    };
    match declaration.kind {
        RuleKind::Set => entry_point == DENY,
        RuleKind::Complete => {
            entry_point != DENY
                || is_envoy
                || !program.rules.get(&declaration.id).is_some_and(is_boolean)
        }
        RuleKind::Object { .. } => is_envoy && entry_point == ALLOW,
        RuleKind::Function { .. } => false,
    }
}

fn describe_missing_rule(
    policy: &LoweredPolicy,
    options: &CompileOptions<'_>,
    path: &[String],
) -> String {
    let CompileOptions { package, rule, .. } = options;
    if policy.packages.iter().any(|known| known == path) {
        return format!(
            "the package `{package}` defines no `{rule}`; for a policy of `deny` rules alone, add `default {rule} := true`"
        );
    }
    let packages: Vec<_> = policy.packages.iter().map(|known| known.join(".")).collect();
    format!(
        "no file has `package {package}`, so nothing defines `{rule}`; set `policy.package` to one of: {}",
        packages.join(", ")
    )
}

pub const ALLOW: usize = 0;
pub const DENY: usize = 1;
pub const REQUIRE_APPROVAL: usize = 2;
/// regorus evaluates at most 64 nested steps, which is about twelve rules.
const CHECKPOINT_INTERVAL: usize = 4;
