//! Finds the variables and rules that are other names for a path of `input`.

use regorus::Value;

use crate::base::Map;
use crate::policy::rego::ir::{
    Body, EQUAL, Expr, MEMBER, NOT_EQUAL, Operation, Program, RuleId, StatementKind, Variable,
};
use crate::policy::rego::value::{create_set, iterate_fields, iterate_items};

#[derive(Default)]
pub struct InputAliases {
    variables: Map<Variable, Vec<String>>,
    rules: Map<RuleId, Vec<String>>,
    /// The loop variables that range over a constant collection.
    loop_collections: Map<Variable, Value>,
}

/// A comparison of the input at `path` with constants.
pub struct InputComparison<'e> {
    pub path: Vec<String>,
    pub constant: &'e Value,
    pub kind: ComparisonKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ComparisonKind {
    Equal,
    NotEqual,
    /// The input is an item of the constant.
    Item,
    /// The input is a key of the constant.
    Key,
}

impl InputAliases {
    /// `order` has each rule after those that it uses.
    pub fn new(program: &Program, order: &[RuleId]) -> Self {
        let mut aliases = Self::default();
        for (id, rule) in order.iter().filter_map(|id| Some((*id, program.rules.get(id)?))) {
            rule.branches().for_each(|body| aliases.add_bindings(body));
            rule.visit_exprs(&mut |expr, _| {
                if let Expr::Block(_, body) = expr {
                    aliases.add_bindings(body);
                }
            });
            let result = rule.get_only_body().and_then(|body| body.last());
            if let Some(path) = result.and_then(|result| aliases.resolve(&result.expr)) {
                aliases.rules.insert(id, path);
            }
        }
        aliases
    }

    fn add_bindings(&mut self, body: &Body) {
        for statement in body {
            match (statement.kind, &statement.expr) {
                (StatementKind::Bind(variable), expr) if let Some(path) = self.resolve(expr) => {
                    self.variables.insert(variable, path);
                }
                (StatementKind::Iterate { value, .. }, Expr::Constant(collection)) => {
                    self.loop_collections.insert(value, collection.clone());
                }
                _ => {}
            }
        }
    }

    /// Returns the path below `input` whose value `expr` has, if it is defined.
    pub fn resolve(&self, expr: &Expr) -> Option<Vec<String>> {
        let (root, keys) = expr.split_path();
        let prefix = match root {
            Expr::Input => return Some(keys),
            Expr::Variable(variable) => self.variables.get(variable)?,
            Expr::Apply(Operation::Rule(id), arguments) if arguments.is_empty() => {
                self.rules.get(id)?
            }
            _ => return None,
        };
        Some([&prefix[..], &keys].concat())
    }

    pub fn find_comparison<'e>(&'e self, expr: &'e Expr) -> Option<InputComparison<'e>> {
        let Expr::Apply(operation, operands) = expr else { return None };
        let [left, right] = &operands[..] else { return None };
        let compare = |input, constant: &'e Expr, kind| {
            let (constant, kind) = match constant {
                Expr::Variable(item) if kind == ComparisonKind::Equal => {
                    (self.loop_collections.get(item)?, ComparisonKind::Item)
                }
                _ => (constant.as_constant()?, kind),
            };
            Some(InputComparison { path: self.resolve(input)?, constant, kind })
        };
        let compare_either =
            |kind| compare(left, right, kind).or_else(|| compare(right, left, kind));
        match operation {
            Operation::Builtin(EQUAL) => compare_either(ComparisonKind::Equal),
            Operation::Builtin(NOT_EQUAL) => compare_either(ComparisonKind::NotEqual),
            Operation::Builtin(MEMBER) => compare(left, right, ComparisonKind::Item),
            _ if expr.as_lookup().is_some() && !matches!(left, Expr::Constant(Value::Array(_))) => {
                compare(right, left, ComparisonKind::Key)
            }
            _ => None,
        }
    }
}

impl InputComparison<'_> {
    /// Returns the set of the values that the input is compared with.
    pub fn to_value_set(&self) -> Value {
        match (self.kind, self.constant) {
            (ComparisonKind::Equal | ComparisonKind::NotEqual, value) => {
                create_set([value.clone()])
            }
            (_, set @ Value::Set(_)) => set.clone(),
            (ComparisonKind::Item, collection) => create_set(iterate_items(collection).cloned()),
            (ComparisonKind::Key, object) => {
                create_set(iterate_fields(object).map(|(key, _)| key.clone()))
            }
        }
    }
}
