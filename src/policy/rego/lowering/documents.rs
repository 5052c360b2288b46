//! Lowers references to `data`, where packages, rules and data files form one document.
//!
//! An object that several rules contribute to is a set of entries, which a builtin assembles.

use crate::policy::rego::Location;
use crate::policy::rego::ast::RuleKind;
pub use crate::policy::rego::builtins::EntryKind;
use crate::policy::rego::ir::{EQUAL, Expr, Operation, Program, Rule, RuleId, Statement};
use crate::policy::rego::namespace::Namespace;

pub fn create_entry(keys: Expr, value: Expr, kind: EntryKind) -> Expr {
    Expr::collection(Operation::Array, vec![keys, value, Expr::constant(kind as usize)])
}

pub fn create_object_from_entries(entries: RuleId) -> Expr {
    Expr::builtin("internal.build_object", [Expr::rule(entries)])
}

/// Returns a rule with the value of `node`, which is at `path` below `data`.
///
/// `next_keys` are the keys that will be looked up in the result, `None` where one is not known at
/// load. Rules that those keys cannot select are left out, so they are not evaluated.
pub fn lower_document(
    node: &Namespace,
    path: &[String],
    next_keys: &[Option<Expr>],
    location: &Location,
    program: &mut Program,
) -> RuleId {
    if let Some(declaration) = &node.declaration {
        return declaration.id;
    }
    let mut entries = Rule { is_set: true, ..Rule::new(location) };
    let mut builder = EntryBuilder { entries: &mut entries, program, is_inside_object_rule: false };
    builder.add_entry(&[], &[], Expr::Data.get_path(path), EntryKind::BaseData);
    builder.add_children(node, &[], next_keys);
    let mut document = Rule::new(location);
    let object = create_object_from_entries(program.add_rule(entries));
    document.add_definition(vec![program.create_yield(object, location)]);
    program.add_rule(document)
}

/// Adds the rules below `node` to `entries`, the definitions at `node` that have computed keys.
pub fn add_nested_entries(node: &Namespace, entries: &mut Rule, program: &mut Program) {
    EntryBuilder { entries, program, is_inside_object_rule: true }.add_children(node, &[], &[]);
}

struct EntryBuilder<'a> {
    entries: &'a mut Rule,
    program: &'a mut Program,
    /// There, OPA creates a key only for a rule that has a result.
    is_inside_object_rule: bool,
}

impl EntryBuilder<'_> {
    fn add_children(&mut self, node: &Namespace, prefix: &[&str], next_keys: &[Option<Expr>]) {
        let required_key = next_keys.get(prefix.len()).and_then(|key| key.as_ref()?.as_str());
        for (key, child) in &node.children {
            if required_key.is_some_and(|required| required != key) {
                continue;
            }
            let keys = [prefix, &[key]].concat();
            let Some(declaration) = &child.declaration else {
                if !self.is_inside_object_rule {
                    self.add_entry(&keys, next_keys, Expr::constant(true), EntryKind::Branch);
                }
                self.add_children(child, &keys, next_keys);
                continue;
            };
            let kind = match declaration.kind {
                RuleKind::Function { .. } => continue,
                RuleKind::Set if self.is_inside_object_rule => EntryKind::Members,
                RuleKind::Object { .. } if self.is_inside_object_rule => EntryKind::Fields,
                _ => EntryKind::Value,
            };
            self.add_entry(&keys, next_keys, Expr::rule(declaration.id), kind);
        }
    }

    fn add_entry(
        &mut self,
        keys: &[&str],
        next_keys: &[Option<Expr>],
        value: Expr,
        kind: EntryKind,
    ) {
        let location = &self.entries.location;
        let mut body = Vec::new();
        for (key, next_key) in keys.iter().zip(next_keys) {
            if let Some(computed) = next_key.as_ref().filter(|key| key.as_constant().is_none()) {
                let is_selected = Expr::builtin(EQUAL, [computed.clone(), Expr::constant(*key)]);
                body.push(Statement::test(is_selected, location));
            }
        }
        let keys = keys.iter().map(|key| Expr::constant(*key)).collect();
        let entry = create_entry(Expr::collection(Operation::Array, keys), value, kind);
        body.extend(self.program.create_yield(entry, location));
        self.entries.add_definition(vec![body]);
    }
}
