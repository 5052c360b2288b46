//! Lowers the syntax tree to the core language of [`ir`](super::ir).

mod documents;
mod statements;
mod terms;

use std::collections::BTreeMap;

use regorus::Value;

use self::documents::{EntryKind, add_nested_entries, create_entry};
use self::statements::BodyLowering;
use super::ast::{self, Module, RuleKind};
use super::ir::{Body, Expr, Operation, Program, Rule, RuleId, Variable};
use super::namespace::Namespace;
use super::resolver::{Globals, resolve_branch};
use super::{CompileError, Location};
use crate::base::{Map, Set};

pub use self::documents::lower_document;

/// Adds the rules of `modules` to `program`.
pub fn lower_modules(
    modules: &[Module],
    namespace: &Namespace,
    program: &mut Program,
    errors: &mut Vec<CompileError>,
) {
    let mut rule_names = Map::<&[String], Set<String>>::default();
    for module in modules {
        let names = module.rules.iter().filter_map(|rule| rule.name.first().cloned());
        rule_names.entry(&module.package).or_default().extend(names);
    }
    let mut groups = BTreeMap::<RuleId, RuleGroup>::new();
    for module in modules {
        let Some(rule_names) = rule_names.get(&module.package[..]) else { continue };
        let globals = Globals { package: &module.package, imports: &module.imports, rule_names };
        for rule in &module.rules {
            let path = [&module.package[..], &rule.name].concat();
            let declaration = namespace.find(&path).and_then(|node| node.declaration.as_ref());
            let Some(declaration) = declaration else { continue };
            let group =
                groups.entry(declaration.id).or_insert_with(|| RuleGroup::new(path, rule, program));
            errors.extend(group.add_rule(rule, &globals, namespace, program).err());
        }
    }
    for (id, group) in groups {
        let rule = group.finish(namespace, program);
        program.rules.insert(id, rule);
    }
}

/// The definitions that share one path.
struct RuleGroup {
    rule: Rule,
    kind: RuleKind,
    default: Option<(Body, Location)>,
}

impl RuleGroup {
    fn new(path: Vec<String>, first: &ast::Rule, program: &mut Program) -> Self {
        let arity = if let RuleKind::Function { arity } = first.kind { arity } else { 0 };
        let rule = Rule {
            path,
            is_set: matches!(first.kind, RuleKind::Set | RuleKind::Object { .. }),
            parameters: (0..arity).map(|_| program.create_variable()).collect(),
            ..Rule::new(&first.location)
        };
        Self { rule, kind: first.kind, default: None }
    }

    fn add_rule(
        &mut self,
        rule: &ast::Rule,
        globals: &Globals<'_>,
        namespace: &Namespace,
        program: &mut Program,
    ) -> Result<(), CompileError> {
        let mut branches = Vec::new();
        for mut branch in rule.branches.iter().cloned() {
            let locals = resolve_branch(&mut branch, globals, program)?;
            let mut lowering = BodyLowering::new(namespace, program, locals, &branch.location);
            let create_result = |mut outputs: Vec<Expr>| {
                let value = outputs.pop().unwrap_or(Expr::constant(true));
                let RuleKind::Object { contains } = rule.kind else { return value };
                let kind = if contains { EntryKind::Member } else { EntryKind::Value };
                create_entry(Expr::collection(Operation::Array, outputs), value, kind)
            };
            branches.push(lowering.lower_branch(&branch, &self.rule.parameters, create_result)?);
        }
        if !rule.is_default {
            self.rule.add_definition(branches);
            return Ok(());
        }
        if self.default.is_some() {
            let message = format!("`{}` has more than one `default`", rule.name.join("."));
            return Err(rule.location.error(message));
        }
        self.default = branches.pop().map(|body| (body, rule.location.clone()));
        Ok(())
    }

    fn finish(self, namespace: &Namespace, program: &mut Program) -> Rule {
        let Self { mut rule, kind, default } = self;
        if let RuleKind::Object { .. } = kind {
            if let Some(node) = namespace.find(&rule.path) {
                add_nested_entries(node, &mut rule, program);
            }
            let mut outer =
                Rule { path: std::mem::take(&mut rule.path), ..Rule::new(&rule.location) };
            let object = documents::create_object_from_entries(program.add_rule(rule));
            outer.add_definition(vec![program.create_yield(object, &outer.location)]);
            return outer;
        }
        let Some((default_body, location)) = default else { return rule };
        rule.location = location;
        if let Some(value @ (Value::Bool(_) | Value::Null)) =
            default_body.last().and_then(|last| last.expr.as_constant())
        {
            rule.default = Some(value.clone());
            return rule;
        }
        if rule.definitions.is_empty() {
            rule.add_definition(vec![default_body]);
            return rule;
        }
        create_default_wrapper(rule, default_body, program)
    }
}

/// Returns a rule that has the value of `inner`, or else that of `default_body`.
fn create_default_wrapper(mut inner: Rule, default_body: Body, program: &mut Program) -> Rule {
    let parameters: Vec<Variable> = inner.parameters.clone();
    let arguments = parameters.iter().copied().map(Expr::Variable).collect();
    let mut outer =
        Rule { path: std::mem::take(&mut inner.path), parameters, ..Rule::new(&inner.location) };
    let value = Expr::Apply(Operation::Rule(program.add_rule(inner)), arguments);
    outer.add_definition(vec![program.create_yield(value, &outer.location), default_body]);
    outer
}
