//! Determines which parts of the input a policy can read, and which key names it looks up.

use regorus::Value;

use super::input_aliases::InputAliases;
use crate::policy::input::InputFormat;
use crate::policy::reads::Reads;
use crate::policy::rego::builtins::is_deterministic;
use crate::policy::rego::ir::{Body, Expr, Operation, Rule, StatementKind, WithTarget};
use crate::policy::rego::value::{as_str, collect_strings, iterate_fields, iterate_items};
use crate::policy::rego::{CompileError, Location, LoweredPolicy};
use crate::policy::spelling::Spelling;

pub struct InputUsage {
    /// Never less than the policy can read: where the analysis is unsure, a whole subtree counts.
    pub reads: Reads,
    pub spelling: Spelling,
    /// The policy calls neither the clock nor a random number generator.
    pub is_pure: bool,
}

/// Adds an error for each path that an input of `format` never has.
pub fn analyze_input_usage(
    policy: &LoweredPolicy,
    aliases: &InputAliases,
    format: InputFormat,
    errors: &mut Vec<CompileError>,
) -> InputUsage {
    let mut visitor = Visitor {
        aliases,
        format,
        errors,
        reads: Reads::default(),
        keys: Vec::new(),
        constants: Vec::new(),
        has_computed_key: false,
        is_pure: true,
    };
    for import in &policy.imports {
        if let [root, path @ ..] = &import.path[..]
            && root == "input"
        {
            visitor.check_path(path, &import.location);
        }
    }
    policy
        .program
        .rules
        .values()
        .flat_map(Rule::branches)
        .for_each(|body| visitor.visit_body(body));
    let Visitor { reads, mut keys, mut constants, has_computed_key, is_pure, .. } = visitor;
    constants.iter().for_each(|constant| collect_object_keys(constant, &mut keys));
    constants.push(&policy.data);
    // With a computed key, any string of the policy or its data may be looked up.
    let texts = if has_computed_key { collect_strings(constants) } else { Vec::new() };
    let spelling = Spelling::new(keys, texts.iter().map(|text| text.to_string()));
    InputUsage { reads, spelling, is_pure }
}

struct Visitor<'a> {
    aliases: &'a InputAliases,
    format: InputFormat,
    errors: &'a mut Vec<CompileError>,
    reads: Reads,
    /// The constant keys that may be looked up in a value from the caller.
    keys: Vec<String>,
    constants: Vec<&'a Value>,
    has_computed_key: bool,
    is_pure: bool,
}

impl<'a> Visitor<'a> {
    fn visit_body(&mut self, body: &'a Body) {
        for statement in body {
            let (expr, location) = (&statement.expr, &statement.location);
            match statement.kind {
                // The uses of the variable determine what is read below the path.
                StatementKind::Bind(_) if let Some(path) = self.aliases.resolve(expr) => {
                    self.add_path(&path, location);
                    continue;
                }
                StatementKind::Iterate { key: Some(_), .. } => self.add_computed_key(expr),
                _ => {}
            }
            self.visit_expr(expr, location);
        }
    }

    fn visit_expr(&mut self, expr: &'a Expr, location: &Location) {
        if let Some(path) = self.aliases.resolve(expr) {
            self.add_path(&path, location).whole = true;
            return;
        }
        let (operation, operands) = match expr {
            Expr::Constant(value) => return self.constants.push(value),
            Expr::Block(_, body) => return self.visit_body(body),
            Expr::Apply(operation, operands) => (operation, &operands[..]),
            _ => return,
        };
        let remaining = match (operation, operands) {
            (_, [base, key]) if expr.as_lookup().is_some() => {
                match key {
                    Expr::Constant(_) if is_data_reference(base) => {}
                    Expr::Constant(key) => self.keys.extend(as_str(key).map(str::to_owned)),
                    _ => self.add_computed_key(base),
                }
                operands.get(..if key.as_constant().is_some() { 1 } else { 2 })
            }
            (Operation::Builtin("object.get"), [object, Expr::Constant(key), default])
                if let Some(keys) = to_key_path(key) =>
            {
                match self.aliases.resolve(object) {
                    Some(path) => self.add_path(&[path, keys].concat(), location).whole = true,
                    None => {
                        self.keys.extend(keys);
                        self.visit_expr(object, location);
                    }
                }
                Some(std::slice::from_ref(default))
            }
            (Operation::Builtin("internal.has_shape"), _) => operands.get(..1),
            _ => {
                self.visit_operation(operation, operands);
                Some(operands)
            }
        };
        remaining.into_iter().flatten().for_each(|operand| self.visit_expr(operand, location));
    }

    fn visit_operation(&mut self, operation: &Operation, operands: &[Expr]) {
        match operation {
            Operation::Object => {
                self.keys
                    .extend(operands.iter().step_by(2).filter_map(Expr::as_str).map(str::to_owned));
            }
            Operation::Builtin(name) => {
                self.is_pure &= is_deterministic(name);
                let searched = match *name {
                    "object.subset" => operands.get(..2),
                    "internal.member_3" => operands.get(2..),
                    _ if *name == "walk"
                        || name.starts_with("object.")
                        || name.starts_with("json.") =>
                    {
                        operands.get(..1)
                    }
                    _ => None,
                };
                searched.into_iter().flatten().for_each(|operand| self.add_computed_key(operand));
            }
            Operation::With(targets) => targets.iter().for_each(|target| self.visit_target(target)),
            _ => {}
        }
    }

    fn visit_target(&mut self, target: &WithTarget) {
        match target {
            WithTarget::Input(path) => drop(self.reads.at(path)),
            WithTarget::Data(_) => {}
            WithTarget::Function { original, replacement, .. } => {
                // The paths that `object.get` reads were derived from the builtin.
                self.reads.whole |= *original == Operation::Builtin("object.get");
                if let Some(Operation::Builtin(name)) = replacement {
                    self.is_pure &= is_deterministic(name);
                    self.has_computed_key = true;
                }
            }
        }
    }

    fn add_computed_key(&mut self, collection: &Expr) {
        self.has_computed_key |= !is_data_reference(collection);
    }

    fn add_path(&mut self, path: &[String], location: &Location) -> &mut Reads {
        self.check_path(path, location);
        if let [section, keys @ ..] = path
            && !matches!(section.as_str(), "caller" | "tool" | "time")
        {
            self.keys.extend_from_slice(keys);
        }
        self.reads.at(path)
    }

    fn check_path(&mut self, path: &[String], location: &Location) {
        self.errors
            .extend(self.format.check_path(path).err().map(|message| location.error(message)));
    }
}

fn is_data_reference(expr: &Expr) -> bool {
    matches!(expr, Expr::Data) || expr.as_lookup().is_some_and(|(base, _)| is_data_reference(base))
}

/// Converts `"a"` or `["a", "b"]`.
pub fn to_key_path(key: &Value) -> Option<Vec<String>> {
    let keys = key.as_array().map_or(std::slice::from_ref(key), |keys| keys.as_slice());
    keys.iter().map(|key| as_str(key).map(str::to_owned)).collect()
}

fn collect_object_keys(value: &Value, keys: &mut Vec<String>) {
    keys.extend(iterate_fields(value).filter_map(|(key, _)| as_str(key)).map(str::to_owned));
    iterate_items(value).for_each(|item| collect_object_keys(item, keys));
}
