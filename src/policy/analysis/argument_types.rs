//! Infers the type of each argument from the values that the policy compares it with.

use std::collections::BTreeMap;

use regorus::Value;

use super::guards::are_compatible;
use super::input_usage::to_key_path;
use super::polarity::{Polarity, visit_body};
use crate::base::Map;
use crate::policy::rego::builtins::GET;
use crate::policy::rego::ir::{
    Body, Definition, EQUAL, Expr, Guard, MEMBER, NOT_EQUAL, Operation, Program, Rule, RuleId,
    StatementKind, Variable, visit_bodies_mut,
};
use crate::policy::rego::type_check::{CheckedComparison, find_comparison, is_ordering};
use crate::policy::rego::value::{get_type_name, iterate_fields, iterate_items};

/// Adds a type check to each comparison that an argument of another type could evade, and returns
/// the checks. `order` has each rule after those that it uses.
pub fn add_type_checks(
    program: &mut Program,
    order: &[RuleId],
    polarities: &BTreeMap<RuleId, Polarity>,
) -> Vec<CheckedComparison> {
    let origins = Origins::new(program, order);
    let known_types = collect_known_types(program, order, &origins);
    let mut checks = Vec::new();
    for (id, polarity) in polarities {
        let definitions =
            program.rules.get_mut(id).into_iter().flat_map(|rule| &mut rule.definitions);
        for Definition { branches, guards } in definitions {
            let mut add_check = |expr: &mut Expr, polarity| {
                let check = (origins.find_comparison(expr))
                    .filter(|comparison| comparison.can_be_evaded(polarity))
                    .and_then(|comparison| comparison.create_check(guards, &known_types));
                if let (Some(check), Expr::Apply(operation, _)) = (check, expr) {
                    *operation = Operation::CheckedComparison(checks.len());
                    checks.push(check);
                }
            };
            for body in branches {
                visit_body(body, *polarity, &mut add_check);
                visit_bodies_mut(body, &mut |body| require_collections(body, &origins));
            }
        }
    }
    checks
}

/// Makes `some item in argument` fail for a scalar, which a server may accept as a list of one.
fn require_collections(body: &mut Body, origins: &Origins) {
    for statement in body {
        if let StatementKind::Iterate { expects_collection: true, .. } = statement.kind
            && origins.resolve(&statement.expr).is_some()
        {
            let argument = std::mem::replace(&mut statement.expr, Expr::Input);
            statement.expr = Expr::builtin("internal.require_collection", [argument]);
        }
    }
}

/// The part of the input that a value comes from.
#[derive(Clone)]
struct Origin {
    /// `*` stands for a computed key.
    path: Vec<String>,
    /// The value is always the one at `path`.
    is_exact: bool,
}

impl Origin {
    fn append(mut self, keys: Option<Vec<String>>) -> Self {
        self.is_exact &= keys.is_some();
        self.path.extend(keys.unwrap_or_else(|| vec!["*".to_owned()]));
        self
    }

    fn into_inexact(self) -> Self {
        Self { is_exact: false, ..self }
    }
}

#[derive(Default)]
struct Origins {
    variables: Map<Variable, Origin>,
    rules: Map<RuleId, Origin>,
}

impl Origins {
    fn new(program: &Program, order: &[RuleId]) -> Self {
        let mut origins = Self::default();
        let rules = order.iter().filter_map(|id| Some((*id, program.rules.get(id)?)));
        // Results flow to callers, then arguments to functions, and then their results to callers.
        for (id, rule) in rules.clone().chain(rules.clone().rev()).chain(rules) {
            origins.add_rule(id, rule, program);
        }
        origins
    }

    fn add_rule(&mut self, id: RuleId, rule: &Rule, program: &Program) {
        rule.branches().for_each(|body| self.add_bindings(body));
        rule.visit_exprs(&mut |expr, _| match expr {
            Expr::Block(_, body) => self.add_bindings(body),
            Expr::Apply(Operation::Rule(function), arguments) => {
                let parameters =
                    program.rules.get(function).into_iter().flat_map(|rule| &rule.parameters);
                for (parameter, argument) in parameters.zip(arguments) {
                    let origin = self.resolve(argument).map(Origin::into_inexact);
                    self.variables.extend(origin.map(|origin| (*parameter, origin)));
                }
            }
            _ => {}
        });
        if let Some(origin) = rule.branches().find_map(|body| self.resolve(&body.last()?.expr)) {
            let is_alias = rule.get_only_body().is_some();
            self.rules.insert(id, if is_alias { origin } else { origin.into_inexact() });
        }
    }

    fn add_bindings(&mut self, body: &Body) {
        for statement in body {
            let Some(origin) = self.resolve(&statement.expr) else { continue };
            match statement.kind {
                StatementKind::Bind(variable) => self.variables.insert(variable, origin),
                StatementKind::Iterate { value, .. } => {
                    self.variables.insert(value, origin.append(None))
                }
                StatementKind::Test | StatementKind::Yield => None,
            };
        }
    }

    /// Returns `None` unless the value comes from `input.arguments`, or is all of `input`.
    fn resolve(&self, expr: &Expr) -> Option<Origin> {
        let origin = match expr {
            Expr::Input => Origin { path: Vec::new(), is_exact: true },
            Expr::Variable(variable) => self.variables.get(variable)?.clone(),
            Expr::Apply(Operation::Rule(id), _) => self.rules.get(id)?.clone(),
            Expr::Apply(Operation::Get, operands) if let [base, key] = &operands[..] => {
                self.resolve(base)?.append(key.as_str().map(|key| vec![key.to_owned()]))
            }
            Expr::Apply(Operation::Builtin("object.get"), operands)
                if let [base, key, _] = &operands[..] =>
            {
                self.resolve(base)?.append(key.as_constant().and_then(to_key_path)).into_inexact()
            }
            // Each item is derived from the operands.
            Expr::Apply(
                Operation::Array | Operation::Set | Operation::Builtin("walk"),
                operands,
            ) => operands.iter().find_map(|operand| self.resolve(operand))?.into_inexact(),
            _ => return None,
        };
        origin.path.first().is_none_or(|section| section == "arguments").then_some(origin)
    }

    fn find_comparison<'e>(&self, expr: &'e Expr) -> Option<Comparison<'e>> {
        let (name, operands) = match expr {
            Expr::Apply(Operation::Get, operands) => (GET, operands),
            Expr::Apply(Operation::Builtin(name), operands) => (*name, operands),
            _ => return None,
        };
        let [left, right] = &operands[..] else { return None };
        find_comparison(name)?;
        let sides = [(0, left, right), (1, right, left)];
        // Only the key of a lookup is compared.
        sides.into_iter().skip(usize::from(name == GET)).find_map(
            |(argument_index, argument, other)| {
                let origin = self.resolve(argument).filter(|origin| origin.path.len() > 1)?;
                Some(Comparison { name, argument_index, origin, constant: other.as_constant() })
            },
        )
    }
}

struct Comparison<'e> {
    name: &'static str,
    argument_index: usize,
    origin: Origin,
    /// The other operand, if it is a constant.
    constant: Option<&'e Value>,
}

/// For each argument and type, the guards of the definitions that expect that type.
type KnownTypes = Map<Vec<String>, BTreeMap<&'static str, Vec<Vec<Guard>>>>;

impl Comparison<'_> {
    /// Whether a mismatch of types has the result that allows the call.
    fn can_be_evaded(&self, polarity: Polarity) -> bool {
        let polarity_of_match = if self.name == NOT_EQUAL { polarity.invert() } else { polarity };
        is_ordering(self.name) || polarity_of_match != Polarity::Allows
    }

    /// Returns the types of the constants that the argument is compared with, or none if one of
    /// them says nothing about its type.
    fn list_types(&self) -> Vec<&'static str> {
        let values: Vec<&Value> = match (self.name, self.argument_index, self.constant) {
            (MEMBER, 0, Some(collection)) | (GET, _, Some(collection @ Value::Set(_))) => {
                iterate_items(collection).take(MAX_SAMPLED_VALUES).collect()
            }
            (GET, _, Some(object)) => {
                iterate_fields(object).map(|(key, _)| key).take(MAX_SAMPLED_VALUES).collect()
            }
            // Policies compare with these to test whether a value of any type is set.
            (EQUAL | NOT_EQUAL, _, Some(value))
                if *value == "".into() || *value == false.into() =>
            {
                Vec::new()
            }
            (MEMBER, ..) | (.., None) => Vec::new(),
            (.., Some(value)) => vec![value],
        };
        let mut types: Vec<_> =
            values.into_iter().map(get_type_name).filter(|name| *name != "null").collect();
        types.sort_unstable();
        types.dedup();
        let are_scalars = types.iter().all(|name| matches!(*name, "string" | "number" | "boolean"));
        if are_scalars && self.origin.is_exact { types } else { Vec::new() }
    }

    fn create_check(
        &self,
        guards: &[Guard],
        known_types: &KnownTypes,
    ) -> Option<CheckedComparison> {
        let mut expected_types = self.list_types();
        let other_types = known_types.get(&self.origin.path).filter(|_| !expected_types.is_empty());
        for (type_name, guard_lists) in other_types.into_iter().flatten() {
            if !expected_types.contains(type_name)
                && guard_lists.iter().any(|other| are_compatible(guards, other))
            {
                expected_types.push(type_name);
            }
        }
        Some(CheckedComparison {
            builtin: find_comparison(self.name)?,
            argument_index: self.argument_index,
            argument_name: self.origin.path.get(1..)?.join("."),
            expected_types,
        })
    }
}

/// A policy that compares an argument with several types, or tests its type, accepts those types.
fn collect_known_types(program: &Program, order: &[RuleId], origins: &Origins) -> KnownTypes {
    let mut known_types = KnownTypes::default();
    for definition in
        order.iter().filter_map(|id| program.rules.get(id)).flat_map(|rule| &rule.definitions)
    {
        let mut add = |path: Vec<String>, type_name| {
            let guard_lists = known_types.entry(path).or_default().entry(type_name).or_default();
            guard_lists.push(definition.guards.clone());
        };
        for statement in definition.branches.iter().flatten() {
            statement.expr.visit(&statement.location, &mut |expr, _| {
                if let Some(comparison) = origins.find_comparison(expr) {
                    comparison
                        .list_types()
                        .into_iter()
                        .for_each(|name| add(comparison.origin.path.clone(), name));
                } else if let Expr::Apply(Operation::Builtin(name), operands) = expr
                    && let Some(type_name) = name.strip_prefix("is_")
                    && let Some(origin) =
                        operands.first().and_then(|operand| origins.resolve(operand))
                {
                    add(origin.path, type_name);
                }
            });
        }
    }
    known_types
}

const MAX_SAMPLED_VALUES: usize = 10_000;
