//! Rejects an array comprehension over a set or object literal with computed members or keys.
//!
//! OPA iterates over such a literal before it sorts the members and removes duplicates, so
//! `[x | some x in {a, b}]` can be `[2, 1]` or `[2, 2]` there.

use super::ir::{BlockKind, Body, Expr, Operation, Program, Rule, StatementKind, Variable};
use super::{CompileError, Location};
use crate::base::Set;

pub fn check_iteration_order(program: &Program) -> Vec<CompileError> {
    let mut checker = Checker { program, variables: Set::default(), locations: Vec::new() };
    // Each pass follows the literals into one more level of function calls.
    loop {
        let variable_count = checker.variables.len();
        program
            .rules
            .values()
            .flat_map(Rule::branches)
            .for_each(|body| checker.visit_body(body, false));
        if checker.variables.len() == variable_count || !checker.locations.is_empty() {
            return checker.locations.iter().map(|location| location.error(MESSAGE)).collect();
        }
    }
}

struct Checker<'a> {
    program: &'a Program,
    /// The variables whose value may contain such a literal.
    variables: Set<Variable>,
    locations: Vec<&'a Location>,
}

impl<'a> Checker<'a> {
    fn visit_body(&mut self, body: &'a Body, is_in_array: bool) {
        for statement in body {
            self.visit_expr(&statement.expr, is_in_array);
            if !self.contains_literal(&statement.expr) {
                continue;
            }
            match statement.kind {
                StatementKind::Bind(variable) => self.variables.extend([variable]),
                StatementKind::Iterate { value, .. } => {
                    let is_array = matches!(statement.expr, Expr::Apply(Operation::Array, _));
                    self.locations
                        .extend((is_in_array && !is_array).then_some(&statement.location));
                    self.variables
                        .extend(self.has_nested_literal(&statement.expr).then_some(value));
                }
                StatementKind::Test | StatementKind::Yield => {}
            }
        }
    }

    fn visit_expr(&mut self, expr: &'a Expr, is_in_array: bool) {
        match expr {
            Expr::Block(kind, body) => self.visit_body(body, *kind == BlockKind::Array),
            Expr::Apply(Operation::With(_), operands)
                if let [values @ .., Expr::Block(_, rows)] = &operands[..] =>
            {
                values.iter().for_each(|value| self.visit_expr(value, is_in_array));
                self.visit_body(rows, is_in_array);
            }
            Expr::Apply(operation, operands) => {
                operands.iter().for_each(|operand| self.visit_expr(operand, is_in_array));
                let Operation::Rule(id) = operation else { return };
                let parameters =
                    self.program.rules.get(id).into_iter().flat_map(|rule| &rule.parameters);
                for (parameter, argument) in parameters.zip(operands) {
                    self.variables.extend(self.contains_literal(argument).then_some(*parameter));
                }
            }
            _ => {}
        }
    }

    fn contains_literal(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Apply(Operation::Set, members) if members.len() > 1 => true,
            Expr::Apply(Operation::Object, operands)
                if operands.len() > 2
                    && operands.iter().step_by(2).any(|key| key.as_constant().is_none()) =>
            {
                true
            }
            _ => self.has_nested_literal(expr),
        }
    }

    fn has_nested_literal(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Variable(variable) => self.variables.contains(variable),
            Expr::Apply(Operation::Get, operands) => {
                operands.first().is_some_and(|base| self.has_nested_literal(base))
            }
            Expr::Apply(Operation::Array | Operation::Set | Operation::Object, operands) => {
                operands.iter().any(|operand| self.contains_literal(operand))
            }
            _ => false,
        }
    }
}

const MESSAGE: &str = "in an array comprehension, OPA gives no defined order to a set or object literal with computed members; iterate over `[a, b]` in place of `{a, b}`";
