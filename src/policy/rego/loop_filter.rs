//! Skips the items of a large constant collection that fail the first test in a loop, without
//! running the interpreter for each.

use regorus::Value;

use super::ir::{Expr, Operation, Statement, StatementKind};
use super::type_check::CheckedComparison;
use super::value::{count_items, create_object, iterate_entries};
use super::{EvaluationError, builtins};

pub struct LoopFilter {
    /// A builtin or a checked comparison.
    operation: Operation,
    /// For each operand, its path in the item. `None` for one that the loop does not change.
    item_paths: Vec<Option<Vec<Value>>>,
}

impl LoopFilter {
    /// Returns the filter for `iteration` followed by `test`, and the operands that are invariant.
    pub fn find(iteration: &Statement, test: &Statement) -> Option<(Self, Vec<Expr>)> {
        let StatementKind::Iterate { key, value: item, .. } = iteration.kind else { return None };
        let (StatementKind::Test, Expr::Apply(operation, operands)) = (test.kind, &test.expr)
        else {
            return None;
        };
        let is_pure = match operation {
            Operation::Builtin(name) => builtins::is_foldable(name),
            operation => matches!(operation, Operation::CheckedComparison(_)),
        };
        let collection = iteration.expr.as_constant()?;
        if !is_pure || count_items(collection) < MIN_FILTERED_ITEMS {
            return None;
        }
        let (mut item_paths, mut invariants) = (Vec::new(), Vec::new());
        for operand in operands {
            match operand.split_path() {
                (Expr::Variable(root), path) if *root == item => {
                    item_paths.push(Some(path.into_iter().map(Value::from).collect()));
                }
                (Expr::Variable(root), _) if Some(*root) == key => return None,
                // These cannot fail, so they can be evaluated before the loop.
                (Expr::Variable(_) | Expr::Constant(_) | Expr::Input, _) => {
                    item_paths.push(None);
                    invariants.push(operand.clone());
                }
                _ => return None,
            }
        }
        Some((Self { operation: operation.clone(), item_paths }, invariants))
    }

    /// Returns an object with the entries of `collection` that the loop must visit. An entry whose
    /// test fails with an error is kept, so that the loop reports the error if it gets that far.
    pub fn apply(
        &self,
        collection: &Value,
        invariants: &[Value],
        comparisons: &[CheckedComparison],
    ) -> Result<Value, EvaluationError> {
        let builtin =
            if let Operation::Builtin(name) = self.operation { builtins::find(name) } else { None };
        let comparison = if let Operation::CheckedComparison(index) = self.operation {
            comparisons.get(index)
        } else {
            None
        };
        let mut invariants = invariants.iter().cloned();
        let mut operands: Vec<Value> = (self.item_paths.iter())
            .map(|path| path.is_none().then(|| invariants.next()).flatten().unwrap_or(Value::Null))
            .collect();
        let mut kept = Vec::new();
        for (key, item) in iterate_entries(collection) {
            for (operand, path) in operands.iter_mut().zip(&self.item_paths) {
                if let Some(path) = path {
                    *operand = path.iter().fold(item, |parent, key| &parent[key]).clone();
                }
            }
            if operands.iter().any(|operand| matches!(operand, Value::Undefined)) {
                continue;
            }
            let result = builtin.map(|builtin| builtin.call(&operands));
            match result.or_else(|| Some(comparison?.evaluate(&operands))) {
                Some(Ok(Value::Bool(false) | Value::Undefined)) => {}
                Some(Err(error @ EvaluationError::TimedOut)) => return Err(error),
                _ => kept.push((key, item.clone())),
            }
        }
        Ok(create_object(kept))
    }
}

const MIN_FILTERED_ITEMS: usize = 8;
