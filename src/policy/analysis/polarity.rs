//! Determines whether a condition that holds more often allows more calls, or fewer.

use std::collections::BTreeMap;

use super::rule_graph::list_rules_used_by;
use crate::policy::rego::ir::{
    BlockKind, Body, Expr, Operation, Program, Rule, RuleId, Statement, StatementKind,
    visit_bodies_mut,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Polarity {
    Allows,
    Denies,
    /// It can do either, or it computes a value.
    Mixed,
}

impl Polarity {
    pub const fn invert(self) -> Self {
        match self {
            Self::Allows => Self::Denies,
            Self::Denies => Self::Allows,
            Self::Mixed => Self::Mixed,
        }
    }
}

/// Returns the polarity of the body of each rule that `entry_points` need.
pub fn compute_polarities(
    program: &mut Program,
    entry_points: &[(RuleId, Polarity)],
) -> BTreeMap<RuleId, Polarity> {
    let (mut polarities, mut pending) = (BTreeMap::new(), entry_points.to_vec());
    while let Some((id, polarity)) = pending.pop() {
        let Some(rule) = program.rules.get_mut(&id) else { continue };
        let known = polarities.get(&id).copied();
        if known == Some(polarity) || known == Some(Polarity::Mixed) {
            continue;
        }
        let polarity =
            if known.is_none() && is_monotonic(rule) { polarity } else { Polarity::Mixed };
        polarities.insert(id, polarity);
        for body in rule.branches_mut() {
            visit_body(body, polarity, &mut |expr, polarity| {
                let is_direct = matches!(expr, Expr::Apply(Operation::Rule(_), _));
                let polarity = if is_direct { polarity } else { Polarity::Mixed };
                pending.extend(list_rules_used_by(expr).into_iter().map(|id| (id, polarity)));
            });
        }
    }
    polarities
}

/// Whether the rule can only become true, or gain members, when a body holds.
fn is_monotonic(rule: &Rule) -> bool {
    let yields_true =
        |body: &Body| body.last().and_then(|last| last.expr.as_constant()) == Some(&true.into());
    rule.is_set
        || rule
            .definitions
            .iter()
            .all(|definition| matches!(&definition.branches[..], [only] if yields_true(only)))
}

/// Calls `visitor` on each expression of `body`, children first, with the effect of its holding.
pub fn visit_body(
    body: &mut Body,
    polarity: Polarity,
    visitor: &mut impl FnMut(&mut Expr, Polarity),
) {
    for Statement { kind, expr, .. } in body {
        let is_condition = match kind {
            StatementKind::Test | StatementKind::Iterate { .. } => {
                !matches!(expr, Expr::Block(BlockKind::Array | BlockKind::Set, _))
            }
            StatementKind::Bind(_) => matches!(
                expr,
                Expr::Apply(Operation::Get | Operation::With(_) | Operation::WithEnvironment, _)
            ),
            StatementKind::Yield => false,
        };
        visit_expr(expr, if is_condition { polarity } else { Polarity::Mixed }, visitor);
    }
}

fn visit_expr(expr: &mut Expr, polarity: Polarity, visitor: &mut impl FnMut(&mut Expr, Polarity)) {
    match expr {
        Expr::Block(BlockKind::Not, body) => visit_body(body, polarity.invert(), visitor),
        Expr::Block(_, body) => visit_body(body, polarity, visitor),
        Expr::Apply(operation, operands) => {
            let has_block = matches!(operation, Operation::With(_) | Operation::WithEnvironment);
            let operand_count = operands.len();
            for (index, operand) in operands.iter_mut().enumerate() {
                let is_block = has_block && index + 1 == operand_count;
                visit_expr(operand, if is_block { polarity } else { Polarity::Mixed }, visitor);
            }
        }
        _ => {}
    }
    visitor(expr, polarity);
}

/// Decides what each `not f(input.a)` means when `a` is missing. In OPA it is undefined.
///
/// Where the statement can only deny, it holds instead, and where its polarity is mixed, the
/// evaluation fails. A rule that is not in `polarities` keeps OPA's meaning.
pub fn resolve_negations(program: &mut Program, polarities: &BTreeMap<RuleId, Polarity>) {
    let mut rules = std::mem::take(&mut program.rules);
    for (id, rule) in &mut rules {
        for body in rule.branches_mut() {
            if let Some(polarity) = polarities.get(id) {
                visit_body(body, *polarity, &mut |expr, polarity| {
                    resolve_negation(expr, polarity, program)
                });
            }
            visit_bodies_mut(body, &mut flatten_negation_operands);
        }
    }
    program.rules = rules;
}

fn resolve_negation(expr: &mut Expr, polarity: Polarity, program: &mut Program) {
    let Expr::Block(kind @ BlockKind::NegationOperands, body) = expr else { return };
    match polarity {
        Polarity::Allows => {}
        Polarity::Denies => {
            if let Some(Statement { expr: Expr::Block(_, negated), .. }) = body.pop() {
                body.extend(negated);
                *kind = BlockKind::Not;
            }
        }
        Polarity::Mixed => {
            for binding in body.iter_mut().rev().skip(1) {
                let operand = std::mem::replace(&mut binding.expr, Expr::Input);
                let optional = program.create_optional(operand, &binding.location);
                binding.expr = Expr::builtin("internal.require_defined", [optional]);
            }
        }
    }
}

fn flatten_negation_operands(body: &mut Body) {
    for statement in std::mem::take(body) {
        match statement.expr {
            Expr::Block(BlockKind::NegationOperands, inner) => body.extend(inner),
            _ => body.push(statement),
        }
    }
}
