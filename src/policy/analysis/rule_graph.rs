//! The dependencies between rules.

use crate::base::{Map, Set};
use crate::policy::rego::CompileError;
use crate::policy::rego::ir::{Expr, Operation, Program, Rule, RuleId, WithTarget};

/// Returns the rules that `rule` evaluates, calls or uses as a replacement function.
pub fn list_dependencies(rule: &Rule) -> Vec<RuleId> {
    let mut dependencies = Vec::new();
    rule.visit_exprs(&mut |expr, _| dependencies.extend(list_rules_used_by(expr)));
    dependencies
}

/// Does not look into the operands of `expr`.
pub fn list_rules_used_by(expr: &Expr) -> Vec<RuleId> {
    let get_replacement = |target: &WithTarget| match target {
        WithTarget::Function { replacement: Some(Operation::Rule(id)), .. } => Some(*id),
        _ => None,
    };
    match expr {
        Expr::Apply(Operation::Rule(id), _) => vec![*id],
        Expr::Apply(Operation::With(targets), _) => {
            targets.iter().filter_map(get_replacement).collect()
        }
        _ => Vec::new(),
    }
}

pub struct RuleOrder {
    /// The rules that the roots need, each after its dependencies.
    pub rules: Vec<RuleId>,
    /// The rules of the first cycle that was found.
    cycle: Vec<RuleId>,
}

impl RuleOrder {
    pub fn new(program: &Program, roots: impl IntoIterator<Item = RuleId>) -> Self {
        let mut order = Self { rules: Vec::new(), cycle: Vec::new() };
        let (mut visited, mut active) = (Set::default(), Set::default());
        // A depth-first search. Each entry is a rule and the dependencies that remain to visit.
        let mut stack: Vec<(Option<RuleId>, Vec<RuleId>)> =
            vec![(None, roots.into_iter().collect())];
        while let Some((current, pending)) = stack.last_mut() {
            let Some(next) = pending.pop() else {
                if let Some(id) = *current {
                    active.remove(&id);
                    order.rules.push(id);
                }
                stack.pop();
                continue;
            };
            if visited.insert(next) {
                active.insert(next);
                stack.push((
                    Some(next),
                    program.rules.get(&next).map(list_dependencies).unwrap_or_default(),
                ));
            } else if active.contains(&next) && order.cycle.is_empty() {
                let path = stack.iter().filter_map(|(id, _)| *id);
                order.cycle = path.skip_while(|id| *id != next).collect();
            }
        }
        order
    }

    pub fn list_recursion_errors(&self, program: &Program) -> Vec<CompileError> {
        let rules = self.cycle.iter().filter_map(|id| program.rules.get(id));
        let describe = |rule: &Rule| {
            let message =
                format!("`data.{}` depends on itself; Rego has no recursion", rule.path.join("."));
            rule.location.error(message)
        };
        rules.filter(|rule| !rule.path.is_empty()).map(describe).collect()
    }

    /// Returns rules, dependencies first, such that no chain of rules between two of them is longer
    /// than `interval`.
    pub fn list_checkpoints(&self, program: &Program, interval: usize) -> Vec<RuleId> {
        let (mut heights, mut checkpoints) = (Map::<RuleId, usize>::default(), Vec::new());
        for (id, rule) in self.rules.iter().filter_map(|id| Some((*id, program.rules.get(id)?))) {
            let dependencies = list_dependencies(rule).into_iter();
            let height = 1 + dependencies.filter_map(|id| heights.get(&id)).max().unwrap_or(&0);
            if height >= interval && rule.parameters.is_empty() {
                checkpoints.push(id);
            } else {
                heights.insert(id, height);
            }
        }
        checkpoints
    }
}
