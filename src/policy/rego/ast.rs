//! The syntax tree of the Rego forms that the embedded engine accepts.

use regorus::Value;

use super::Location;
use super::ir::Variable;

pub struct Module {
    pub package: Vec<String>,
    pub imports: Vec<Import>,
    pub rules: Vec<Rule>,
}

pub struct Import {
    pub alias: String,
    /// Starts with `input` or `data`.
    pub path: Vec<String>,
    pub location: Location,
}

pub struct Rule {
    /// The leading constant string keys of the rule's name, relative to its package.
    pub name: Vec<String>,
    pub kind: RuleKind,
    pub is_default: bool,
    /// The first body, followed by each `else`.
    pub branches: Vec<Branch>,
    pub location: Location,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RuleKind {
    Complete,
    Set,
    /// The name has a computed key. `contains` is true for `name[key] contains value`.
    Object {
        contains: bool,
    },
    Function {
        arity: usize,
    },
}

#[derive(Clone)]
pub struct Branch {
    pub parameters: Vec<Term>,
    pub query: Query,
    pub location: Location,
}

/// A body, and the terms that are evaluated for each of its solutions.
#[derive(Clone)]
pub struct Query {
    pub statements: Vec<Statement>,
    /// The computed keys of a rule's name or of an object comprehension, then the value.
    pub outputs: Vec<Term>,
    /// The nesting depth of the query's scope. Set by the resolver.
    pub depth: usize,
}

#[derive(Clone)]
pub struct Statement {
    pub literal: Literal,
    pub modifiers: Vec<Modifier>,
    pub location: Location,
}

#[derive(Clone)]
pub enum Literal {
    Test(Term),
    Unify(Term, Term),
    Assign(Term, Term),
    Declare(Vec<Term>),
    SomeIn {
        key: Term,
        value: Term,
        collection: Term,
    },
    Every {
        key: Term,
        value: Term,
        domain: Term,
        query: Query,
    },
    Not {
        literal: Box<Self>,
        /// With `import future.keywords.not`, operands are evaluated inside the negation.
        covers_operands: bool,
    },
}

/// `with target as value`.
#[derive(Clone)]
pub struct Modifier {
    pub target: Name,
    pub value: Term,
    /// Set if `value` is a path, which may name a replacement function.
    pub value_name: Option<Name>,
}

/// The dotted name of a function, or of the target of `with`.
#[derive(Clone)]
pub struct Name {
    pub written: Vec<String>,
    /// The path from `input` or `data`, if the name has one. Set by the resolver.
    pub path: Option<Vec<String>>,
}

#[derive(Clone)]
pub enum Term {
    Constant(Value),
    /// Replaced by the resolver with `Variable`, or with a reference to `Input` or `Data`.
    Identifier(String),
    Variable(Variable),
    Input,
    Data,
    Reference(Box<Self>, Vec<Self>),
    Array(Vec<Self>),
    Set(Vec<Self>),
    Object(Vec<(Self, Self)>),
    Call(Name, Vec<Self>),
    /// An infix operator, by the name of its builtin.
    Operator(&'static str, Vec<Self>),
    Comprehension(CollectionKind, Query),
}

#[derive(Clone, Copy)]
pub enum CollectionKind {
    Array,
    Set,
    Object,
}

impl Term {
    /// Returns `self[keys[0]][keys[1]]...`, as one reference.
    pub fn append_keys(self, keys: impl IntoIterator<Item = Self>) -> Self {
        let (base, mut all_keys) = match self {
            Self::Reference(base, keys) => (base, keys),
            base => (Box::new(base), Vec::new()),
        };
        all_keys.extend(keys);
        if all_keys.is_empty() { *base } else { Self::Reference(base, all_keys) }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Constant(Value::String(text)) => Some(text),
            _ => None,
        }
    }

    /// Returns the segments of an unresolved identifier with constant string keys.
    pub fn to_path(&self) -> Option<Vec<String>> {
        match self {
            Self::Identifier(name) => Some(vec![name.clone()]),
            Self::Reference(base, keys) => {
                let keys = keys.iter().map(|key| key.as_str().map(str::to_owned));
                base.to_path()?.into_iter().map(Some).chain(keys).collect()
            }
            _ => None,
        }
    }

    /// Returns the direct subterms, excluding those in a comprehension.
    pub fn children_mut(&mut self) -> Vec<&mut Self> {
        match self {
            Self::Reference(base, keys) => std::iter::once(&mut **base).chain(keys).collect(),
            Self::Array(terms)
            | Self::Set(terms)
            | Self::Call(_, terms)
            | Self::Operator(_, terms) => terms.iter_mut().collect(),
            Self::Object(fields) => {
                fields.iter_mut().flat_map(|(key, value)| [key, value]).collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Literal {
    /// Returns the terms that belong to the enclosing scope.
    pub fn terms_mut(&mut self) -> Vec<&mut Term> {
        match self {
            Self::Test(term) | Self::Every { domain: term, .. } => vec![term],
            Self::Unify(left, right) | Self::Assign(left, right) => vec![left, right],
            Self::Declare(names) => names.iter_mut().collect(),
            Self::SomeIn { key, value, collection } => vec![key, value, collection],
            Self::Not { literal, .. } => literal.terms_mut(),
        }
    }
}
