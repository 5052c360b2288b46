//! Finds the conditions on the input without which a definition has no value.

use regorus::Value;

use super::input_aliases::{ComparisonKind, InputAliases};
use crate::base::Map;
use crate::policy::rego::ir::{
    Body, Definition, Expr, Guard, MEMBER, Operation, Program, Rule, RuleId, Statement,
    StatementKind,
};
use crate::policy::rego::is_indexed;
use crate::policy::rego::value::{count_items, create_set, get_type_name, iterate_items};

/// Sets the guards of each definition. `order` has each rule after those that it uses.
pub fn add_guards(program: &mut Program, order: &[RuleId], aliases: &InputAliases) {
    let mut finder = GuardFinder { aliases, helper_guards: Map::default() };
    for id in order {
        let Some(rule) = program.rules.get_mut(id) else { continue };
        for definition in &mut rule.definitions {
            let guards_by_branch: Vec<_> =
                definition.branches.iter().map(|body| finder.find_in_body(body)).collect();
            definition.guards = find_common_guards(guards_by_branch.iter().map(Vec::as_slice));
        }
        if rule.default.as_ref().is_none_or(|default| *default == false.into()) {
            let guards = rule.definitions.iter().map(|definition| &definition.guards[..]);
            finder.helper_guards.insert(*id, (rule.is_set, find_common_guards(guards)));
        }
        if !is_indexed(rule) {
            finder.move_guards_first(rule);
        }
    }
}

struct GuardFinder<'a> {
    aliases: &'a InputAliases,
    /// For each rule, whether it is a set, and the conditions for it to be true or to have members.
    helper_guards: Map<RuleId, (bool, Vec<Guard>)>,
}

impl GuardFinder<'_> {
    fn find_in_body(&self, body: &Body) -> Vec<Guard> {
        body.iter().flat_map(|statement| self.find_in_statement(statement)).collect()
    }

    fn find_in_statement(&self, statement: &Statement) -> Vec<Guard> {
        let is_test = matches!(statement.kind, StatementKind::Test);
        if let Expr::Apply(Operation::Rule(id), _) = &statement.expr {
            return match (self.helper_guards.get(id), statement.kind) {
                (Some((false, guards)), StatementKind::Test)
                | (Some((_, guards)), StatementKind::Iterate { .. }) => guards.clone(),
                _ => Vec::new(),
            };
        }
        // `table[input.tool.name].limit` needs the key as much as `table[input.tool.name]` does.
        let (expr, keys) = statement.expr.split_path();
        let comparison =
            self.aliases.find_comparison(expr).filter(|comparison| match comparison.kind {
                ComparisonKind::Equal | ComparisonKind::Item => is_test && keys.is_empty(),
                ComparisonKind::Key => count_items(comparison.constant) <= MAX_COPIED_VALUES,
                ComparisonKind::NotEqual => false,
            });
        let guard = comparison
            .and_then(|comparison| create_guard(comparison.to_value_set(), comparison.path));
        Vec::from_iter(guard)
    }

    /// Tests the guards on the tool and the caller first, so that a definition for another tool
    /// evaluates nothing else, as in an indexed rule.
    fn move_guards_first(&self, rule: &mut Rule) {
        for Definition { branches, guards } in &mut rule.definitions {
            let [body] = &mut branches[..] else { continue };
            let leading = body.iter().map(|statement| self.find_in_statement(statement));
            let leading =
                leading.take_while(|found| !found.is_empty() && found.iter().all(is_fixed_type));
            let leading_count: usize = leading.map(|found| found.len()).sum();
            let Some(location) = body.first().map(|first| first.location.clone()) else { continue };
            let late_guards =
                guards.iter().skip(leading_count).filter(|guard| is_fixed_type(guard));
            let tests = late_guards.map(|guard| {
                let operands =
                    [Expr::Input.get_path(&guard.path), Expr::Constant(guard.values.clone())];
                Statement::test(Expr::builtin(MEMBER, operands), &location)
            });
            body.splice(..0, tests);
        }
    }
}

/// Whether the guard is on a field whose type toolgate determines.
fn is_fixed_type(guard: &Guard) -> bool {
    matches!(&guard.path[..], [section, _] if section == "tool" || section == "caller")
}

/// Returns `None` unless `values` are scalars of one type.
fn create_guard(values: Value, path: Vec<String>) -> Option<Guard> {
    let members = values.as_set().ok()?;
    let types = [members.first()?, members.last()?].map(get_type_name);
    matches!(types, ["string", "string"] | ["number", "number"] | ["boolean", "boolean"])
        .then_some(Guard { path, values })
}

/// Returns the guards that hold if those of any one of `alternatives` hold.
fn find_common_guards<'g>(
    alternatives: impl ExactSizeIterator<Item = &'g [Guard]> + Clone,
) -> Vec<Guard> {
    let first = alternatives.clone().next().unwrap_or_default();
    if alternatives.len() == 1 {
        return first.to_vec();
    }
    let merge = |guard: &Guard| {
        let same_path = alternatives.clone().map(|guards| {
            guards.iter().find(|other| {
                other.path == guard.path && count_items(&other.values) <= MAX_COPIED_VALUES
            })
        });
        let same_path = same_path.collect::<Option<Vec<_>>>()?;
        let values = same_path.iter().flat_map(|guard| iterate_items(&guard.values)).cloned();
        create_guard(create_set(values), guard.path.clone())
    };
    first.iter().filter_map(merge).collect()
}

/// Whether some input may satisfy both lists of guards, whatever its arguments are.
pub fn are_compatible(left: &[Guard], right: &[Guard]) -> bool {
    let are_disjoint = |left: &Guard, right: &Guard| {
        left.path == right.path
            && !iterate_items(&left.values).any(|value| right.values[value] != Value::Undefined)
    };
    let mut fixed = left.iter().filter(|guard| is_fixed_type(guard));
    !fixed.any(|left| right.iter().any(|right| are_disjoint(left, right)))
}

const MAX_COPIED_VALUES: usize = 1000;
