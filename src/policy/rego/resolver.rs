//! Resolves each identifier to a local variable, an import or a rule, by OPA's scoping rules.

use regorus::Value;

use super::ast::{Branch, Import, Literal, Name, Query, Statement, Term};
use super::ir::{Program, Variable};
use super::{CompileError, Location};
use crate::base::{Map, Set};

/// The names that are visible throughout a module.
pub struct Globals<'a> {
    pub package: &'a [String],
    pub imports: &'a [Import],
    /// The first segment of the name of each rule in the package.
    pub rule_names: &'a Set<String>,
}

pub struct LocalVariable {
    pub name: String,
    /// The depth of the query that may bind the variable.
    pub depth: usize,
}

pub type Locals = Map<Variable, LocalVariable>;

/// Resolves `branch` in place, and returns its variables.
pub fn resolve_branch(
    branch: &mut Branch,
    globals: &Globals<'_>,
    program: &mut Program,
) -> Result<Locals, CompileError> {
    let location = branch.location.clone();
    let mut resolver =
        Resolver { globals, program, location, scopes: Vec::new(), locals: Locals::default() };
    resolver.resolve_query(&mut branch.query, branch.parameters.iter_mut().collect())?;
    Ok(resolver.locals)
}

impl Globals<'_> {
    fn find_path(&self, name: &str) -> Option<Vec<String>> {
        if matches!(name, "input" | "data") {
            return Some(vec![name.to_owned()]);
        }
        if let Some(import) = self.imports.iter().find(|import| import.alias == name) {
            return Some(import.path.clone());
        }
        let path = || [&["data".to_owned()], self.package, &[name.to_owned()]].concat();
        self.rule_names.contains(name).then(path)
    }
}

#[derive(Default)]
struct Scope {
    /// The names that `:=`, `some` or a parameter declares anywhere in the query.
    declared_names: Set<String>,
    /// The names that occur in the query, outside nested queries.
    used_names: Set<String>,
    /// The variables that have been declared or used so far.
    variables: Map<String, Variable>,
}

struct Resolver<'a> {
    globals: &'a Globals<'a>,
    program: &'a mut Program,
    location: Location,
    scopes: Vec<Scope>,
    locals: Locals,
}

impl Resolver<'_> {
    fn resolve_query(
        &mut self,
        query: &mut Query,
        mut parameters: Vec<&mut Term>,
    ) -> Result<(), CompileError> {
        let mut scope = Scope::default();
        for statement in &mut query.statements {
            for pattern in get_declared_patterns(&mut statement.literal) {
                collect_pattern_names(pattern, &mut scope.declared_names);
            }
            let values = statement.modifiers.iter_mut().map(|modifier| &mut modifier.value);
            for term in statement.literal.terms_mut().into_iter().chain(values) {
                collect_names(term, &mut scope.used_names);
            }
        }
        query.depth = self.scopes.len();
        self.scopes.push(scope);
        let outer_location = self.location.clone();
        self.declare_patterns(&mut parameters)?;
        for statement in &mut query.statements {
            self.location = statement.location.clone();
            self.resolve_statement(statement)?;
        }
        self.location = outer_location;
        query.outputs.iter_mut().try_for_each(|term| self.resolve_term(term))?;
        self.scopes.pop();
        Ok(())
    }

    fn resolve_statement(&mut self, statement: &mut Statement) -> Result<(), CompileError> {
        for modifier in &mut statement.modifiers {
            self.resolve_name(&mut modifier.target);
            let is_local = |name: &Name| {
                let root = name.written.first();
                root.is_some_and(|root| {
                    self.scopes.iter().any(|scope| scope.declared_names.contains(root))
                })
            };
            modifier.value_name.take_if(|name| is_local(name));
            modifier.value_name.iter_mut().for_each(|name| self.resolve_name(name));
            self.resolve_term(&mut modifier.value)?;
        }
        match &mut statement.literal {
            Literal::Assign(_, source) | Literal::SomeIn { collection: source, .. } => {
                self.resolve_term(source)?;
            }
            Literal::Every { key, value, domain, query } => {
                self.resolve_term(domain)?;
                return self.resolve_query(query, vec![key, value]);
            }
            Literal::Declare(_) => {}
            literal => {
                return literal
                    .terms_mut()
                    .into_iter()
                    .try_for_each(|term| self.resolve_term(term));
            }
        }
        if let Literal::Assign(Term::Reference(..) | Term::Call(..) | Term::Constant(_), _) =
            statement.literal
        {
            return Err(self.location.error("`:=` needs a variable or a pattern on its left"));
        }
        self.declare_patterns(&mut get_declared_patterns(&mut statement.literal))
    }

    fn declare_patterns(&mut self, patterns: &mut [&mut Term]) -> Result<(), CompileError> {
        let mut names = Set::default();
        patterns.iter_mut().for_each(|pattern| collect_pattern_names(pattern, &mut names));
        let mut names = Vec::from_iter(names);
        names.sort_unstable();
        for name in names {
            if self.scopes.last().is_some_and(|scope| scope.variables.contains_key(&name)) {
                return Err(self.location.error(format!(
                    "`{name}` is used or assigned above this declaration; rename the variable, or compare with `==`"
                )));
            }
            self.create_variable(&name, self.scopes.len() - 1);
            self.scopes.iter_mut().rev().take(1).for_each(|scope| {
                scope.declared_names.insert(name.clone());
            });
        }
        patterns.iter_mut().try_for_each(|pattern| self.resolve_term(pattern))
    }

    fn create_variable(&mut self, name: &str, depth: usize) -> Variable {
        let variable = self.program.create_variable();
        self.locals.insert(variable, LocalVariable { name: name.to_owned(), depth });
        if let Some(scope) = self.scopes.get_mut(depth).filter(|_| name != "_") {
            scope.variables.insert(name.to_owned(), variable);
        }
        variable
    }

    fn resolve_name(&self, name: &mut Name) {
        let Some((root, keys)) = name.written.split_first() else { return };
        name.path = self.globals.find_path(root).map(|path| [&path[..], keys].concat());
    }

    fn resolve_term(&mut self, term: &mut Term) -> Result<(), CompileError> {
        match term {
            Term::Identifier(name) => {
                *term = self.resolve_identifier(name);
                return Ok(());
            }
            Term::Comprehension(_, query) => return self.resolve_query(query, Vec::new()),
            Term::Call(name, _) => self.resolve_name(name),
            _ => {}
        }
        term.children_mut().into_iter().try_for_each(|child| self.resolve_term(child))?;
        // The base may have become a reference itself.
        if let Term::Reference(base, keys) = term {
            *term = std::mem::replace(&mut **base, Term::Input).append_keys(std::mem::take(keys));
        }
        Ok(())
    }

    fn resolve_identifier(&mut self, name: &str) -> Term {
        let current_depth = self.scopes.len() - 1;
        if name == "_" {
            return Term::Variable(self.create_variable(name, current_depth));
        }
        if let Some(variable) = self.scopes.iter().rev().find_map(|scope| scope.variables.get(name))
        {
            return Term::Variable(*variable);
        }
        let is_shadowed = self.scopes.iter().any(|scope| scope.declared_names.contains(name));
        if !is_shadowed && let Some(path) = self.globals.find_path(name) {
            let is_input = path.first().is_some_and(|root| root == "input");
            let keys = path.iter().skip(1).map(|key| Term::Constant(Value::from(key.as_str())));
            return if is_input { Term::Input } else { Term::Data }.append_keys(keys);
        }
        // An undeclared variable belongs to the outermost query that uses it.
        let depth = self.scopes.iter().position(|scope| {
            scope.used_names.contains(name) && !scope.declared_names.contains(name)
        });
        Term::Variable(self.create_variable(name, depth.unwrap_or(current_depth)))
    }
}

fn get_declared_patterns(literal: &mut Literal) -> Vec<&mut Term> {
    match literal {
        Literal::Assign(pattern, _) => vec![pattern],
        Literal::SomeIn { key, value, .. } => vec![key, value],
        Literal::Declare(names) => names.iter_mut().collect(),
        _ => Vec::new(),
    }
}

fn collect_pattern_names(pattern: &Term, names: &mut Set<String>) {
    match pattern {
        Term::Identifier(name) if name != "_" => drop(names.insert(name.clone())),
        Term::Array(items) => items.iter().for_each(|item| collect_pattern_names(item, names)),
        Term::Object(fields) => {
            fields.iter().for_each(|(_, value)| collect_pattern_names(value, names));
        }
        _ => {}
    }
}

fn collect_names(term: &mut Term, names: &mut Set<String>) {
    if let Term::Identifier(name) = term {
        names.insert(name.clone());
    }
    term.children_mut().into_iter().for_each(|child| collect_names(child, names));
}
