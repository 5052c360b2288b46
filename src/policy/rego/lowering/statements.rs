//! Lowers the statements of a body: ordering, unification, negation and `with`.

use crate::policy::rego::ast::{Branch, Literal, Modifier, Query, Statement, Term};
use crate::policy::rego::ir::{
    self, BlockKind, Body, EQUAL, Expr, GET_DATA, Operation, Program, StatementKind, Variable,
    WithTarget,
};
use crate::policy::rego::namespace::Namespace;
use crate::policy::rego::resolver::Locals;
use crate::policy::rego::{CompileError, Location};

pub(super) enum LoweringError {
    /// A later statement may still bind the variable.
    Unbound(Variable, Location),
    Invalid(CompileError),
}

pub(super) type Result<T> = std::result::Result<T, LoweringError>;

pub struct BodyLowering<'a> {
    pub(super) namespace: &'a Namespace,
    pub(super) program: &'a mut Program,
    pub(super) locals: Locals,
    pub(super) location: Location,
    /// The statements of the innermost block so far.
    pub(super) body: Body,
    pub(super) bound: Vec<Variable>,
    /// The depth of the variables that may be bound. `None` inside `not`.
    bindable_depth: Option<usize>,
}

impl<'a> BodyLowering<'a> {
    pub fn new(
        namespace: &'a Namespace,
        program: &'a mut Program,
        locals: Locals,
        location: &Location,
    ) -> Self {
        let (location, body, bound) = (location.clone(), Vec::new(), Vec::new());
        Self { namespace, program, locals, location, body, bound, bindable_depth: Some(0) }
    }

    /// `create_result` combines the branch's outputs into the value to yield.
    pub fn lower_branch(
        &mut self,
        branch: &Branch,
        parameters: &[Variable],
        create_result: impl FnOnce(Vec<Expr>) -> Expr,
    ) -> std::result::Result<Body, CompileError> {
        self.bound.extend(parameters);
        let result = self.lower_block(Some(0), |this| {
            for (pattern, parameter) in branch.parameters.iter().zip(parameters) {
                this.match_pattern(pattern, Expr::Variable(*parameter))?;
            }
            this.lower_query(&branch.query, create_result)
        });
        result.map_err(|error| match error {
            LoweringError::Invalid(error) => error,
            LoweringError::Unbound(variable, location) => {
                location.error(match self.locals.get(&variable).map(|local| local.name.as_str()) {
                    Some("_") | None => UNBOUND_WILDCARD.to_owned(),
                    Some(name) => format!(
                        "undefined variable `{name}`; define a rule with this name, or assign it in the rule's body, outside `not`"
                    ),
                })
            }
        })
    }

    /// Returns the statements that `lower` adds. The variables that they bind go out of scope.
    pub(super) fn lower_block(
        &mut self,
        bindable_depth: Option<usize>,
        lower: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Body> {
        let outer_body = std::mem::take(&mut self.body);
        let outer_depth = std::mem::replace(&mut self.bindable_depth, bindable_depth);
        let (outer_location, bound_count) = (self.location.clone(), self.bound.len());
        let result = lower(self);
        self.bound.truncate(bound_count);
        (self.location, self.bindable_depth) = (outer_location, outer_depth);
        let body = std::mem::replace(&mut self.body, outer_body);
        result.map(|()| body)
    }

    pub(super) fn lower_query(
        &mut self,
        query: &Query,
        create_result: impl FnOnce(Vec<Expr>) -> Expr,
    ) -> Result<()> {
        let location = self.location.clone();
        self.lower_in_dependency_order(query.statements.iter().collect(), Self::lower_statement)?;
        self.location = location;
        let mut outputs = query.outputs.clone();
        self.hoist_calls(outputs.iter_mut().collect());
        let result = create_result(self.lower_terms(&outputs)?);
        let result = self.bind_operand(result)?;
        self.push(StatementKind::Yield, result)
    }

    /// Lowers `pending` in order, and defers an item until the variables that it reads are bound.
    fn lower_in_dependency_order<T: Copy>(
        &mut self,
        mut pending: Vec<T>,
        lower: impl Fn(&mut Self, T) -> Result<()>,
    ) -> Result<()> {
        loop {
            let (mut deferred, mut first_error) = (Vec::new(), None);
            for &item in &pending {
                match self.run_with_rollback(|this| lower(this, item)) {
                    Ok(()) => {}
                    Err(error @ LoweringError::Unbound(..)) => {
                        first_error.get_or_insert(error);
                        deferred.push(item);
                    }
                    Err(error) => return Err(error),
                }
            }
            match first_error {
                None => return Ok(()),
                Some(error) if deferred.len() == pending.len() => return Err(error),
                Some(_) => pending = deferred,
            }
        }
    }

    /// Removes the statements and bindings that `lower` added, if it fails.
    pub(super) fn run_with_rollback<T>(
        &mut self,
        lower: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (statement_count, bound_count) = (self.body.len(), self.bound.len());
        lower(self).inspect_err(|_| {
            self.body.truncate(statement_count);
            self.bound.truncate(bound_count);
        })
    }

    /// Adds a statement, after checking that it reads only bound variables.
    pub(super) fn push(&mut self, kind: StatementKind, expr: Expr) -> Result<()> {
        let new_variables = match kind {
            StatementKind::Bind(variable) => [Some(variable), None],
            StatementKind::Iterate { key, value, .. } => [key, Some(value)],
            StatementKind::Test | StatementKind::Yield => [None, None],
        };
        let is_out_of_scope = |variable: &Variable| {
            self.locals.get(variable).is_some_and(|local| Some(local.depth) != self.bindable_depth)
        };
        let unbound = expr.find_variable(&|variable| !self.bound.contains(&variable));
        if let Some(variable) =
            unbound.or(new_variables.into_iter().flatten().find(is_out_of_scope))
        {
            return Err(LoweringError::Unbound(variable, self.location.clone()));
        }
        self.bound.extend(new_variables.into_iter().flatten());
        self.body.push(ir::Statement::new(kind, expr, &self.location));
        Ok(())
    }

    /// Returns a variable or a constant with the value of `expr`.
    pub(super) fn bind_operand(&mut self, expr: Expr) -> Result<Expr> {
        if matches!(expr, Expr::Constant(_) | Expr::Variable(_)) {
            return Ok(expr);
        }
        let variable = self.program.create_variable();
        self.push(StatementKind::Bind(variable), expr)?;
        Ok(Expr::Variable(variable))
    }

    pub(super) const fn is_negated(&self) -> bool {
        self.bindable_depth.is_none()
    }

    pub(super) fn get_bindable_depth(&self) -> usize {
        self.bindable_depth.unwrap_or(usize::MAX)
    }

    pub(super) fn reject<T>(&self, message: impl Into<String>) -> Result<T> {
        Err(LoweringError::Invalid(self.location.error(message)))
    }

    fn lower_statement(&mut self, statement: &Statement) -> Result<()> {
        self.location = statement.location.clone();
        if statement.modifiers.is_empty() {
            return self.lower_literal(statement.literal.clone());
        }
        let modifiers = statement.modifiers.iter().map(|modifier| self.lower_modifier(modifier));
        let (targets, mut operands): (Vec<_>, Vec<_>) = modifiers.collect::<Result<_>>()?;
        // The block yields a row with the variables that the statement binds.
        let (bound_count, mut columns) = (self.bound.len(), Vec::new());
        let rows = self.lower_block(self.bindable_depth, |this| {
            this.lower_literal(statement.literal.clone())?;
            let new_variables = this.bound.iter().skip(bound_count);
            columns.extend(new_variables.filter(|variable| this.locals.contains_key(variable)));
            let row = columns.iter().copied().map(Expr::Variable).collect();
            let row = this.bind_operand(Expr::collection(Operation::Array, row))?;
            this.push(StatementKind::Yield, row)
        })?;
        operands.push(Expr::Block(BlockKind::Array, rows));
        let rows = self.bind_operand(Expr::Apply(Operation::With(targets), operands))?;
        let row = self.iterate(None, rows)?;
        columns.into_iter().enumerate().try_for_each(|(index, variable)| {
            self.push(StatementKind::Bind(variable), row.clone().get(Expr::constant(index)))
        })
    }

    fn lower_modifier(&mut self, modifier: &Modifier) -> Result<(WithTarget, Expr)> {
        let function = self
            .find_function(&modifier.target)
            .filter(|(operation, arity)| *arity > 0 || matches!(operation, Operation::Builtin(_)));
        if let Some((original, arity)) = function {
            let replacement =
                modifier.value_name.as_ref().and_then(|name| self.find_function(name));
            let (replacement, value) = match replacement {
                Some((function, count)) if count == arity => (Some(function), Expr::constant(true)),
                Some((_, 1..)) => {
                    return self.reject(format!("the replacement must take {arity} arguments"));
                }
                // If a rule has no value, OPA continues until the function is called.
                _ if modifier.value_name.as_ref().is_some_and(|name| name.path.is_some()) => {
                    let value = self.lower_term(&modifier.value)?;
                    let value = self.program.create_optional(value, &self.location);
                    (None, Expr::builtin("internal.require_defined", [value]))
                }
                _ => (None, self.lower_term(&modifier.value)?),
            };
            return Ok((WithTarget::Function { original, replacement, arity }, value));
        }
        let target = match modifier.target.path.as_deref() {
            Some([root, keys @ ..]) if root == "input" => WithTarget::Input(keys.to_vec()),
            Some([_, keys @ ..]) => {
                let prefixes = (0..keys.len()).filter_map(|length| keys.get(..length));
                let mut ancestors = prefixes.filter_map(|prefix| self.namespace.find(prefix));
                if ancestors.any(|node| node.declaration.is_some()) {
                    return self.reject("`with` cannot replace a part of a rule; replace the rule");
                }
                WithTarget::Data(keys.to_vec())
            }
            _ => return self.reject("the target of `with` must be `input`, `data` or a function"),
        };
        Ok((target, self.lower_term(&modifier.value)?))
    }

    fn lower_literal(&mut self, mut literal: Literal) -> Result<()> {
        self.convert_output_argument(&mut literal);
        self.hoist_calls(get_operand_terms(&mut literal));
        match literal {
            Literal::Declare(_) => Ok(()),
            Literal::Test(term) => {
                let expr = self.lower_term(&term)?;
                self.push(StatementKind::Test, expr)
            }
            Literal::Unify(left, right) | Literal::Assign(left, right) => self.unify(&left, &right),
            Literal::SomeIn { key, value, collection } => {
                let collection = self.lower_term(&collection)?;
                let item = self.add_loop(Some(&key), collection, true)?;
                self.match_pattern(&value, item)
            }
            Literal::Every { key, value, domain, query } => {
                let domain = self.lower_term(&domain)?;
                let domain = self.bind_operand(domain)?;
                let body = self.lower_block(Some(query.depth), |this| {
                    let item = this.iterate(Some(&key), domain)?;
                    this.match_pattern(&value, item)?;
                    let statements = query.statements.iter().collect();
                    this.lower_in_dependency_order(statements, Self::lower_statement)
                })?;
                self.push(StatementKind::Test, Expr::Block(BlockKind::Every, body))
            }
            Literal::Not { literal, covers_operands } => {
                self.lower_negation(*literal, covers_operands)
            }
        }
    }

    /// Rewrites `f(a, result)` as `result = f(a)`.
    fn convert_output_argument(&self, literal: &mut Literal) {
        if let Literal::Test(Term::Call(name, arguments)) = literal
            && self.find_function(name).is_some_and(|(_, arity)| arity + 1 == arguments.len())
            && let Some(output) = arguments.pop()
        {
            *literal = Literal::Unify(output, Term::Call(name.clone(), std::mem::take(arguments)));
        }
    }

    fn lower_negation(&mut self, mut literal: Literal, covers_operands: bool) -> Result<()> {
        let is_call = matches!(literal, Literal::Test(Term::Call(..)));
        self.convert_output_argument(&mut literal);
        let has_output_argument = is_call && matches!(literal, Literal::Unify(..));
        let mut negated = self.lower_block(None, |this| match literal {
            // Nothing can be bound here, so unification is a comparison.
            Literal::Unify(left, right) => {
                let operands = this.lower_terms(&[left, right])?;
                this.push(StatementKind::Test, Expr::builtin(EQUAL, operands))
            }
            literal => this.lower_literal(literal),
        })?;
        let mut operands = Vec::new();
        if !covers_operands && let Some(first) = negated.first_mut() {
            let mut hoister = OperandHoister { lowering: self, bindings: &mut operands };
            match &mut first.expr {
                Expr::Apply(Operation::Builtin(EQUAL), sides) if has_output_argument => {
                    hoister.hoist_call_with_output(sides);
                }
                expr => hoister.hoist_from_test(expr),
            }
        }
        let negation = Expr::Block(BlockKind::Not, negated);
        if operands.is_empty() {
            return self.push(StatementKind::Test, negation);
        }
        operands.push(ir::Statement::test(negation, &self.location));
        self.push(StatementKind::Test, Expr::Block(BlockKind::NegationOperands, operands))
    }

    fn unify(&mut self, left: &Term, right: &Term) -> Result<()> {
        let (pattern, value) = if self.is_pattern(left) { (left, right) } else { (right, left) };
        if self.is_pattern(pattern)
            && let Some(pairs) = pair_elements(left, right)
        {
            return self
                .lower_in_dependency_order(pairs, |this, (left, right)| this.unify(left, right));
        }
        if self.is_pattern(pattern) {
            let value = self.lower_term(value)?;
            return self.match_pattern(pattern, value);
        }
        let operands = [self.lower_term(left)?, self.lower_term(right)?];
        self.push(StatementKind::Test, Expr::builtin(EQUAL, operands))
    }

    /// Whether matching `term` against a value binds a variable.
    pub(super) fn is_pattern(&self, term: &Term) -> bool {
        match term {
            Term::Variable(variable) => !self.bound.contains(variable),
            Term::Array(items) => items.iter().any(|item| self.is_pattern(item)),
            Term::Object(fields) => fields.iter().any(|(_, value)| self.is_pattern(value)),
            _ => false,
        }
    }

    pub(super) fn match_pattern(&mut self, pattern: &Term, value: Expr) -> Result<()> {
        let (type_name, elements): (_, Vec<_>) = match pattern {
            Term::Variable(variable) if self.is_pattern(pattern) => {
                return self.push(StatementKind::Bind(*variable), value);
            }
            Term::Array(items) if self.is_pattern(pattern) => {
                let indexes = (0..items.len()).map(|index| Term::Constant(index.into()));
                ("array", indexes.zip(items).collect())
            }
            Term::Object(fields) if self.is_pattern(pattern) => {
                ("object", fields.iter().map(|(key, field)| (key.clone(), field)).collect())
            }
            _ => {
                let expected = self.lower_term(pattern)?;
                return self.push(StatementKind::Test, Expr::builtin(EQUAL, [value, expected]));
            }
        };
        let value = self.bind_operand(value)?;
        let shape = [value.clone(), Expr::constant(type_name), Expr::constant(elements.len())];
        self.push(StatementKind::Test, Expr::builtin("internal.has_shape", shape))?;
        elements.into_iter().try_for_each(|(key, element)| {
            let key = self.lower_term(&key)?;
            self.match_pattern(element, value.clone().get(key))
        })
    }
}

/// Returns the terms whose nested calls OPA evaluates before the statement itself.
fn get_operand_terms(literal: &mut Literal) -> Vec<&mut Term> {
    match literal {
        Literal::Test(term) => term.children_mut(),
        Literal::Not { covers_operands: true, .. } => Vec::new(),
        Literal::Not { literal, .. } => get_operand_terms(literal),
        literal => literal.terms_mut(),
    }
}

/// Pairs the elements of two array literals of one length, or of two object literals with the same
/// constant keys.
fn pair_elements<'t>(left: &'t Term, right: &'t Term) -> Option<Vec<(&'t Term, &'t Term)>> {
    match (left, right) {
        (Term::Array(left), Term::Array(right)) if left.len() == right.len() => {
            Some(left.iter().zip(right).collect())
        }
        (Term::Object(left), Term::Object(right)) if left.len() == right.len() => {
            let find_pair = |(key, value): &'t (Term, Term)| {
                let key = key.as_str()?;
                Some((value, &right.iter().find(|(other, _)| other.as_str() == Some(key))?.1))
            };
            left.iter().map(find_pair).collect()
        }
        _ => None,
    }
}

/// Moves the operands that OPA evaluates before a `not` out of the negated expression.
struct OperandHoister<'h, 'a> {
    lowering: &'h mut BodyLowering<'a>,
    bindings: &'h mut Body,
}

impl OperandHoister<'_, '_> {
    fn hoist_from_test(&mut self, expr: &mut Expr) {
        match expr {
            Expr::Apply(Operation::Builtin(EQUAL), sides) => {
                sides.iter_mut().for_each(|side| self.hoist_from_lookup(side));
            }
            Expr::Apply(Operation::Get | Operation::Builtin(GET_DATA), _) => {
                self.hoist_from_lookup(expr);
            }
            Expr::Apply(_, operands) => operands.iter_mut().for_each(|operand| self.hoist(operand)),
            _ => {}
        }
    }

    /// `sides` are the output argument and the call.
    fn hoist_call_with_output(&mut self, sides: &mut [Expr]) {
        if let [output, Expr::Apply(_, arguments)] = sides {
            arguments.iter_mut().chain([output]).for_each(|operand| self.hoist(operand));
        }
    }

    /// A lookup stays inside the negation, but its keys do not, nor a call that it starts from.
    fn hoist_from_lookup(&mut self, expr: &mut Expr) {
        match expr {
            Expr::Apply(Operation::Get | Operation::Builtin(GET_DATA), operands) => {
                if let [base, key] = &mut operands[..] {
                    self.hoist_from_lookup(base);
                    self.hoist(key);
                }
            }
            Expr::Apply(Operation::Rule(_), arguments) if arguments.is_empty() => {}
            _ => self.hoist(expr),
        }
    }

    fn hoist(&mut self, operand: &mut Expr) {
        if !may_be_undefined(operand) {
            return;
        }
        let variable = self.lowering.program.create_variable();
        let value = std::mem::replace(operand, Expr::Variable(variable));
        let kind = StatementKind::Bind(variable);
        self.bindings.push(ir::Statement::new(kind, value, &self.lowering.location));
    }
}

fn may_be_undefined(expr: &Expr) -> bool {
    match expr {
        Expr::Apply(Operation::Array | Operation::Set | Operation::Object, operands) => {
            operands.iter().any(may_be_undefined)
        }
        Expr::Apply(..) | Expr::Input => true,
        _ => false,
    }
}

const UNBOUND_WILDCARD: &str =
    "`_` has no value here; for `not list[_] == x`, write `not x in list`";
