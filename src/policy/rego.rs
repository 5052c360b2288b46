//! Compiles Rego to a small core language, and evaluates that with regorus.
//!
//! regorus and OPA disagree on many forms of Rego. A policy is therefore parsed (`parser`), its
//! names are resolved (`resolver`), and it is lowered (`lowering`) to a core (`ir`) on which they
//! agree. The core is optimized (`optimizer`, `index`), written as Rego (`emitter`) and run
//! (`engine`), with this crate's own `builtins`.

mod ast;
mod big_float;
pub mod builtins;
mod context;
mod data;
mod desugaring;
mod emitter;
mod engine;
mod index;
pub mod ir;
mod iteration_order;
mod loop_filter;
mod lowering;
mod mocks;
mod namespace;
pub mod number;
mod optimizer;
mod parser;
mod regex_translation;
mod resolver;
mod resource_limits;
pub mod type_check;
pub mod value;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use regorus::Value;

pub use self::ast::{Import, RuleKind};
pub use self::emitter::is_indexed;
pub use self::engine::{Evaluator, Output, PreparedInput, TimeLimit};
use self::ir::{Program, RuleId};
pub use self::namespace::Namespace;
use self::number::NumberSpellings;
use super::source::PolicySource;
use crate::base::problems::Problems;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    pub file: Arc<Path>,
    pub line: u32,
}

impl Location {
    pub fn error(&self, message: impl Into<String>) -> CompileError {
        CompileError { location: self.clone(), message: message.into() }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file.display(), self.line)
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct CompileError {
    location: Location,
    message: String,
}

impl CompileError {
    pub fn report(self, problems: &mut Problems) {
        problems.error_in(&self.location.file, self.location.line.into(), self.message);
    }

    pub fn report_as_warning(self, problems: &mut Problems) {
        problems.warn_in(&self.location.file, self.location.line.into(), self.message);
    }
}

/// No message contains a value of the input.
#[derive(Clone, Debug, thiserror::Error)]
pub enum EvaluationError {
    #[error("{0}")]
    Failed(String),
    /// An argument of the call does not have the type that a rule compares it with.
    #[error("{0}")]
    Mistyped(String),
    #[error("the evaluation exceeded its time limit")]
    TimedOut,
    #[error("the memory budget is exhausted")]
    Overloaded,
}

/// A policy in the core language.
pub struct LoweredPolicy {
    pub program: Program,
    pub namespace: Namespace,
    pub packages: BTreeSet<Vec<String>>,
    pub imports: Vec<Import>,
    pub data: Value,
    spellings: NumberSpellings,
}

impl LoweredPolicy {
    /// Returns `None`, and adds to `problems`, if a file is invalid or uses an unsupported form.
    pub fn lower(source: &PolicySource, problems: &mut Problems) -> Option<Self> {
        let (mut spellings, mut errors) = (NumberSpellings::default(), Vec::new());
        let data = data::read_data_files(&source.data, &mut spellings, problems);
        let mut modules = Vec::new();
        for file in &source.modules {
            errors.extend(
                parser::parse_module(file, &mut spellings).map(|module| modules.push(module)).err(),
            );
        }
        let mut program = Program::default();
        let mut namespace = Namespace::default();
        if let Some(data) = data.as_ref().filter(|_| errors.is_empty()) {
            namespace = Namespace::build(&modules, data, &mut program, &mut errors);
        }
        if data.is_some() && errors.is_empty() {
            lowering::lower_modules(&modules, &namespace, &mut program, &mut errors);
            errors.extend(iteration_order::check_iteration_order(&program));
        }
        let is_valid = errors.is_empty();
        errors.into_iter().for_each(|error| error.report(problems));
        let packages = modules.iter().map(|module| module.package.clone()).collect();
        let imports = modules.into_iter().flat_map(|module| module.imports).collect();
        Some(Self {
            program,
            namespace,
            packages,
            imports,
            data: data.filter(|_| is_valid)?,
            spellings,
        })
    }

    /// Returns a rule with the value of the rule or package at `path` below `data`.
    pub fn find_document(&mut self, path: &[String]) -> Option<RuleId> {
        let node = self.namespace.find(path)?;
        Some(lowering::lower_document(node, path, &[], node.find_location()?, &mut self.program))
    }

    /// Replaces `with` by wrapper rules. Returns whether `data` is constant.
    pub fn lower_with_modifiers(&mut self) -> bool {
        !mocks::lower_with_modifiers(&mut self.program)
    }

    /// `order` has each rule after those that it uses.
    pub fn optimize(&mut self, order: &[RuleId], is_data_constant: bool) {
        let context = context::Context {
            spellings: std::mem::take(&mut self.spellings),
            memory: resource_limits::MemoryLimit::for_constant_folding(),
            ..context::Context::default()
        };
        let data = is_data_constant.then_some(&self.data);
        let ((), context) = context.run(|| optimizer::optimize(&mut self.program, order, data));
        self.spellings = context.spellings;
    }
}
