//! Lowers terms to expressions. A reference with an unbound key becomes an explicit iteration.

use super::documents::lower_document;
use super::statements::{BodyLowering, Result};
use crate::base::names::suggestion;
use crate::policy::rego::ast::{CollectionKind, Name, Query, RuleKind, Term};
use crate::policy::rego::builtins;
use crate::policy::rego::ir::{BlockKind, Expr, GET_DATA, Operation, StatementKind};

impl BodyLowering<'_> {
    pub(super) fn lower_terms(&mut self, terms: &[Term]) -> Result<Vec<Expr>> {
        let mut operands: Vec<Expr> = Vec::new();
        for term in terms {
            // OPA evaluates the earlier operands first, even if the loop has no items.
            if matches!(term, Term::Reference(_, keys) if keys.iter().any(|key| self.is_pattern(key)))
            {
                for operand in &mut operands {
                    if let Ok(variable) = self.bind_operand(operand.clone()) {
                        *operand = variable;
                    }
                }
            }
            operands.push(self.lower_term(term)?);
        }
        Ok(operands)
    }

    pub(super) fn lower_term(&mut self, term: &Term) -> Result<Expr> {
        Ok(match term {
            Term::Constant(value) => Expr::Constant(value.clone()),
            Term::Identifier(name) => return self.reject(format!("undefined variable `{name}`")),
            Term::Variable(variable) => Expr::Variable(*variable),
            Term::Input => Expr::Input,
            Term::Data => self.lower_data_reference(&[])?,
            Term::Reference(base, keys) if matches!(**base, Term::Data) => {
                self.lower_data_reference(keys)?
            }
            Term::Reference(base, keys) => {
                let base = self.lower_term(base)?;
                keys.iter().try_fold(base, |base, key| self.lower_lookup(base, key))?
            }
            Term::Array(items) => Expr::collection(Operation::Array, self.lower_terms(items)?),
            Term::Set(items) => Expr::collection(Operation::Set, self.lower_terms(items)?),
            Term::Object(fields) => {
                let terms = fields.iter().flat_map(|(key, value)| [key, value]);
                let operands = terms.map(|term| self.lower_term(term)).collect::<Result<_>>()?;
                Expr::collection(Operation::Object, operands)
            }
            Term::Operator(name, operands) => Expr::builtin(name, self.lower_terms(operands)?),
            Term::Call(name, arguments) => self.lower_call(name, arguments)?,
            Term::Comprehension(kind, query) => self.lower_comprehension(*kind, query)?,
        })
    }

    /// Binds the calls in `terms` to variables, if `terms` iterate. OPA evaluates nested calls
    /// first, which determines the nesting of the loops and so the order of their results.
    pub(super) fn hoist_calls(&mut self, mut terms: Vec<&mut Term>) {
        if terms.iter_mut().any(|term| self.has_iteration(term)) {
            terms.into_iter().for_each(|term| self.hoist_nested_calls(term));
        }
    }

    fn has_iteration(&self, term: &mut Term) -> bool {
        matches!(term, Term::Reference(_, keys) if keys.iter().any(|key| self.is_pattern(key)))
            || term.children_mut().into_iter().any(|child| self.has_iteration(child))
    }

    fn hoist_nested_calls(&mut self, term: &mut Term) {
        term.children_mut().into_iter().for_each(|child| self.hoist_nested_calls(child));
        if !matches!(term, Term::Call(..) | Term::Operator(..)) {
            return;
        }
        // A call that reads a variable which the statement itself binds stays in the statement.
        let hoisted = self.run_with_rollback(|this| {
            let call = this.lower_term(term)?;
            this.bind_operand(call)
        });
        if let Ok(Expr::Variable(variable)) = hoisted {
            *term = Term::Variable(variable);
        }
    }

    fn lower_lookup(&mut self, base: Expr, key: &Term) -> Result<Expr> {
        if self.is_pattern(key) {
            return self.iterate(Some(key), base);
        }
        Ok(base.get(self.lower_term(key)?))
    }

    /// Adds a loop over `collection` whose keys are matched against `key_pattern`. Returns the item.
    pub(super) fn iterate(&mut self, key_pattern: Option<&Term>, collection: Expr) -> Result<Expr> {
        self.add_loop(key_pattern, collection, false)
    }

    pub(super) fn add_loop(
        &mut self,
        key_pattern: Option<&Term>,
        collection: Expr,
        expects_collection: bool,
    ) -> Result<Expr> {
        let is_wildcard =
            |variable| self.locals.get(variable).is_some_and(|local| local.name == "_");
        let key_pattern = match key_pattern {
            Some(Term::Variable(variable)) if is_wildcard(variable) && !self.is_negated() => None,
            pattern => pattern,
        };
        let value = self.program.create_variable();
        let key = self.program.create_variable();
        self.push(
            StatementKind::Iterate { key: key_pattern.and(Some(key)), value, expects_collection },
            collection,
        )?;
        if let Some(pattern) = key_pattern {
            self.match_pattern(pattern, Expr::Variable(key))?;
        }
        Ok(Expr::Variable(value))
    }

    fn lower_data_reference(&mut self, keys: &[Term]) -> Result<Expr> {
        let (mut node, mut path, mut remaining) = (self.namespace, Vec::new(), keys);
        while node.declaration.is_none()
            && let [key, rest @ ..] = remaining
            && let Some(key) = key.as_str()
        {
            let Some(child) = node.children.get(key) else {
                return self.lower_base_data_reference(keys);
            };
            path.push(key.to_owned());
            (node, remaining) = (child, rest);
        }
        if let Some(RuleKind::Function { arity }) = node.declaration.as_ref().map(|rule| rule.kind)
        {
            let name = path.join(".");
            return self.reject(format!("`data.{name}` is a function of {arity} arguments"));
        }
        let next_keys: Vec<_> = remaining.iter().map(lower_static_key).collect();
        let document = lower_document(node, &path, &next_keys, &self.location, self.program);
        remaining.iter().try_fold(Expr::rule(document), |base, key| self.lower_lookup(base, key))
    }

    fn lower_base_data_reference(&mut self, keys: &[Term]) -> Result<Expr> {
        let mut expr = Expr::Data;
        for key in keys {
            let is_name = key.as_str().is_some_and(|key| key.parse::<usize>().is_err());
            expr = if is_name || self.is_pattern(key) || matches!(expr, Expr::Variable(_)) {
                self.lower_lookup(expr, key)?
            } else {
                Expr::builtin(GET_DATA, [expr, self.lower_term(key)?])
            };
        }
        Ok(expr)
    }

    /// Returns the rule or builtin with this name, and the number of its parameters.
    pub(super) fn find_function(&self, name: &Name) -> Option<(Operation, usize)> {
        if let Some([root, keys @ ..]) = name.path.as_deref()
            && root == "data"
            && let Some(rule) = self.namespace.find(keys).and_then(|node| node.declaration.as_ref())
        {
            match rule.kind {
                RuleKind::Function { arity } => return Some((Operation::Rule(rule.id), arity)),
                RuleKind::Complete if builtins::find_public(&name.written.join(".")).is_none() => {
                    return Some((Operation::Rule(rule.id), 0));
                }
                _ => {}
            }
        }
        let builtin = builtins::find_public(&name.written.join("."))?;
        Some((Operation::Builtin(builtin.name), builtin.arity))
    }

    fn lower_call(&mut self, name: &Name, arguments: &[Term]) -> Result<Expr> {
        let written = name.written.join(".");
        let Some((function, arity)) = self.find_function(name) else {
            if written == "print" {
                return self.lower_print(arguments);
            }
            let hint = suggestion(&written, builtins::list_public_names());
            return self.reject(format!(
                "the embedded engine has no function `{written}` (for OPA's other builtins, set `policy.opa`){hint}"
            ));
        };
        if arguments.len() != arity {
            let count = arguments.len();
            return self.reject(format!("`{written}` takes {arity} arguments, not {count}"));
        }
        let is_relation = function == Operation::Builtin("walk");
        let call = Expr::Apply(function, self.lower_terms(arguments)?);
        if is_relation { self.iterate(None, call) } else { Ok(call) }
    }

    /// An undefined argument of `print` does not make the statement undefined.
    fn lower_print(&mut self, arguments: &[Term]) -> Result<Expr> {
        let mut operands = Vec::new();
        for argument in arguments {
            let outputs = vec![argument.clone()];
            let query = Query { statements: Vec::new(), outputs, depth: self.get_bindable_depth() };
            operands.push(self.lower_comprehension(CollectionKind::Array, &query)?);
        }
        Ok(Expr::builtin("internal.print", [Expr::collection(Operation::Array, operands)]))
    }

    fn lower_comprehension(&mut self, kind: CollectionKind, query: &Query) -> Result<Expr> {
        let create_result = |outputs: Vec<Expr>| match <[Expr; 1]>::try_from(outputs) {
            Ok([value]) => value,
            Err(key_and_value) => Expr::collection(Operation::Array, key_and_value),
        };
        let body =
            self.lower_block(Some(query.depth), |this| this.lower_query(query, create_result))?;
        Ok(match kind {
            CollectionKind::Array => Expr::Block(BlockKind::Array, body),
            CollectionKind::Set => Expr::Block(BlockKind::Set, body),
            CollectionKind::Object => {
                Expr::builtin("internal.object_from_pairs", [Expr::Block(BlockKind::Array, body)])
            }
        })
    }
}

/// Lowers a key that does not depend on local variables: a string, or a path of `input`.
fn lower_static_key(key: &Term) -> Option<Expr> {
    match key {
        Term::Reference(base, keys) if matches!(**base, Term::Input) => {
            let path = keys.iter().map(Term::as_str).collect::<Option<Vec<_>>>()?;
            Some(Expr::Input.get_path(path))
        }
        _ => key.as_str().map(Expr::constant),
    }
}
