//! The core language. Every variable is bound exactly once before it is used, only
//! [`StatementKind::Iterate`] has several solutions, and an undefined operand makes any operation
//! undefined.

use std::collections::BTreeMap;

use regorus::Value;

use super::Location;

/// Unique within a [`Program`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Variable(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuleId(pub usize);

#[derive(Default)]
pub struct Program {
    pub rules: BTreeMap<RuleId, Rule>,
    pub variable_count: usize,
    pub rule_count: usize,
}

#[derive(Clone)]
pub struct Rule {
    /// The keys below `data`. Empty for a rule that the compiler generated.
    pub path: Vec<String>,
    pub is_set: bool,
    /// Empty unless the rule is a function.
    pub parameters: Vec<Variable>,
    pub definitions: Vec<Definition>,
    /// A boolean or null. Other defaults are lowered to an `else` branch.
    pub default: Option<Value>,
    pub location: Location,
}

#[derive(Clone)]
pub struct Definition {
    /// The first body, followed by each `else`. Each ends with a `Yield`.
    pub branches: Vec<Body>,
    /// Necessary conditions for the definition to have a value.
    pub guards: Vec<Guard>,
}

/// The condition that the input has one of `values` at `path`.
#[derive(Clone)]
pub struct Guard {
    pub path: Vec<String>,
    /// A set of scalars of one type.
    pub values: Value,
}

pub type Body = Vec<Statement>;

#[derive(Clone)]
pub struct Statement {
    pub kind: StatementKind,
    pub expr: Expr,
    pub location: Location,
}

#[derive(Clone, Copy)]
pub enum StatementKind {
    Bind(Variable),
    /// Succeeds if the expression is defined and not `false`.
    Test,
    Iterate {
        key: Option<Variable>,
        value: Variable,
        /// It is written as `some ... in`, which states that the operand is a collection.
        expects_collection: bool,
    },
    /// The result of a body: a variable or a constant.
    Yield,
}

#[derive(Clone)]
pub enum Expr {
    Constant(Value),
    Variable(Variable),
    Input,
    /// The data files, without the values of rules.
    Data,
    /// The object that holds `Input`, `Data` and the state of `with`.
    Environment,
    Apply(Operation, Vec<Self>),
    Block(BlockKind, Body),
}

#[derive(Clone, PartialEq)]
pub enum Operation {
    /// `operands[0][operands[1]]`.
    Get,
    Array,
    Set,
    /// The operands are alternating keys and values.
    Object,
    Builtin(&'static str),
    /// The value of a rule, or the result of a function.
    Rule(RuleId),
    /// Evaluates the last operand, a block, with each target replaced by the operand at its index.
    With(Vec<WithTarget>),
    /// Evaluates `operands[1]`, a block, with `operands[0]` as the environment.
    WithEnvironment,
    /// Records that the branch at this location produced the value of the entry point at `usize`.
    RecordBranch(usize, Location),
    /// A comparison that checks the type of a call's argument, by its index in the program's list.
    CheckedComparison(usize),
}

#[derive(Clone, PartialEq)]
pub enum WithTarget {
    Input(Vec<String>),
    Data(Vec<String>),
    /// Without a `replacement`, the function returns the operand.
    Function {
        original: Operation,
        replacement: Option<Operation>,
        arity: usize,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BlockKind {
    Array,
    Set,
    /// True if the body has no solution. Only as the expression of a `Test`, like those below.
    Not,
    /// The first statement iterates. True if the rest has a solution for every item.
    Every,
    /// Binds the operands of the `Not` in the last statement. Removed by the polarity analysis.
    NegationOperands,
}

impl Program {
    pub fn create_variable(&mut self) -> Variable {
        self.variable_count += 1;
        Variable(self.variable_count)
    }

    pub fn reserve_rule_id(&mut self) -> RuleId {
        self.rule_count += 1;
        RuleId(self.rule_count)
    }

    pub fn add_rule(&mut self, rule: Rule) -> RuleId {
        let id = self.reserve_rule_id();
        self.rules.insert(id, rule);
        id
    }

    /// Returns the statements that bind `value` and yield it.
    pub fn create_yield(&mut self, value: Expr, location: &Location) -> Body {
        if matches!(value, Expr::Constant(_) | Expr::Variable(_)) {
            return vec![Statement::new(StatementKind::Yield, value, location)];
        }
        let variable = self.create_variable();
        vec![
            Statement::new(StatementKind::Bind(variable), value, location),
            Statement::new(StatementKind::Yield, Expr::Variable(variable), location),
        ]
    }

    /// Returns an expression for `[value]`, which is `[]` if `value` is undefined.
    pub fn create_optional(&mut self, value: Expr, location: &Location) -> Expr {
        Expr::Block(BlockKind::Array, self.create_yield(value, location))
    }
}

impl Rule {
    /// Returns a generated rule with no definitions.
    pub fn new(location: &Location) -> Self {
        Self {
            path: Vec::new(),
            is_set: false,
            parameters: Vec::new(),
            definitions: Vec::new(),
            default: None,
            location: location.clone(),
        }
    }

    pub fn add_definition(&mut self, branches: Vec<Body>) {
        self.definitions.push(Definition { branches, guards: Vec::new() });
    }

    pub fn branches(&self) -> impl Iterator<Item = &Body> {
        self.definitions.iter().flat_map(|definition| &definition.branches)
    }

    pub fn branches_mut(&mut self) -> impl Iterator<Item = &mut Body> {
        self.definitions.iter_mut().flat_map(|definition| &mut definition.branches)
    }

    /// Returns the body of a rule that has one definition, no `else` and no default.
    pub fn get_only_body(&self) -> Option<&Body> {
        let [definition] = &self.definitions[..] else { return None };
        let [body] = &definition.branches[..] else { return None };
        (!self.is_set && self.default.is_none()).then_some(body)
    }

    /// Returns the value of a rule that depends on nothing.
    pub fn get_constant(&self) -> Option<&Value> {
        if self.definitions.is_empty() {
            return self.default.as_ref();
        }
        match &self.get_only_body()?[..] {
            [only] if self.parameters.is_empty() => only.expr.as_constant(),
            _ => None,
        }
    }

    /// Calls `visitor` on every expression, parents first, with the location of its statement.
    pub fn visit_exprs<'r>(&'r self, visitor: &mut impl FnMut(&'r Expr, &'r Location)) {
        for statement in self.branches().flatten() {
            statement.expr.visit(&statement.location, visitor);
        }
    }
}

impl Statement {
    pub fn new(kind: StatementKind, expr: Expr, location: &Location) -> Self {
        Self { kind, expr, location: location.clone() }
    }

    pub fn test(expr: Expr, location: &Location) -> Self {
        Self::new(StatementKind::Test, expr, location)
    }
}

impl Expr {
    pub fn constant(value: impl Into<Value>) -> Self {
        Self::Constant(value.into())
    }

    pub fn builtin(name: &'static str, operands: impl Into<Vec<Self>>) -> Self {
        Self::Apply(Operation::Builtin(name), operands.into())
    }

    pub const fn rule(id: RuleId) -> Self {
        Self::Apply(Operation::Rule(id), Vec::new())
    }

    pub fn get(self, key: Self) -> Self {
        Self::Apply(Operation::Get, vec![self, key])
    }

    pub fn get_path<S: AsRef<str>>(self, path: impl IntoIterator<Item = S>) -> Self {
        path.into_iter().fold(self, |base, key| base.get(Self::constant(key.as_ref())))
    }

    /// Returns a collection literal, as a constant if every operand is one.
    pub fn collection(operation: Operation, operands: Vec<Self>) -> Self {
        let values = operands.iter().map(|operand| operand.as_constant().cloned());
        let Some(values) = values.collect::<Option<Vec<_>>>() else {
            return Self::Apply(operation, operands);
        };
        Self::Constant(match operation {
            Operation::Set => super::value::create_set(values),
            Operation::Object => super::value::create_object(
                values.as_chunks().0.iter().map(|[key, value]| (key.clone(), value.clone())),
            ),
            _ => values.into(),
        })
    }

    pub const fn as_constant(&self) -> Option<&Value> {
        if let Self::Constant(value) = self { Some(value) } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        super::value::as_str(self.as_constant()?)
    }

    /// Returns the base and the key of a lookup.
    pub fn as_lookup(&self) -> Option<(&Self, &Self)> {
        match self {
            Self::Apply(Operation::Get | Operation::Builtin(GET_DATA), operands)
                if let [base, key] = &operands[..] =>
            {
                Some((base, key))
            }
            _ => None,
        }
    }

    /// Splits `base.a.b` into `base` and its constant string keys.
    pub fn split_path(&self) -> (&Self, Vec<String>) {
        match self.as_lookup() {
            Some((base, key)) if let Some(key) = key.as_str() => {
                let (root, mut path) = base.split_path();
                path.push(key.to_owned());
                (root, path)
            }
            _ => (self, Vec::new()),
        }
    }

    /// Calls `visitor` on this expression and on all that it contains, parents first.
    pub fn visit<'e>(
        &'e self,
        location: &'e Location,
        visitor: &mut impl FnMut(&'e Self, &'e Location),
    ) {
        visitor(self, location);
        match self {
            Self::Apply(_, operands) => {
                operands.iter().for_each(|operand| operand.visit(location, visitor));
            }
            Self::Block(_, body) => {
                body.iter().for_each(|inner| inner.expr.visit(&inner.location, visitor));
            }
            _ => {}
        }
    }

    /// Calls `visitor` on this expression and on all that it contains, children first.
    pub fn visit_mut(&mut self, visitor: &mut impl FnMut(&mut Self)) {
        match self {
            Self::Apply(_, operands) => {
                operands.iter_mut().for_each(|operand| operand.visit_mut(visitor));
            }
            Self::Block(_, body) => body.iter_mut().for_each(|inner| inner.expr.visit_mut(visitor)),
            _ => {}
        }
        visitor(self);
    }

    /// Returns the first variable outside any block for which `predicate` is true.
    pub fn find_variable(&self, predicate: &impl Fn(Variable) -> bool) -> Option<Variable> {
        match self {
            Self::Variable(variable) => Some(*variable).filter(|variable| predicate(*variable)),
            Self::Apply(_, operands) => {
                operands.iter().find_map(|operand| operand.find_variable(predicate))
            }
            _ => None,
        }
    }
}

/// Calls `visitor` on `body` and on the body of each block in it, inner ones first.
pub fn visit_bodies_mut(body: &mut Body, visitor: &mut impl FnMut(&mut Body)) {
    for statement in body.iter_mut() {
        statement.expr.visit_mut(&mut |expr| {
            if let Expr::Block(_, inner) = expr {
                visitor(inner);
            }
        });
    }
    visitor(body);
}

pub const EQUAL: &str = "equal";
pub const NOT_EQUAL: &str = "neq";
pub const MEMBER: &str = "internal.member_2";
/// A lookup in the data files, where OPA converts between numeric and string keys.
pub const GET_DATA: &str = "internal.get_data";
