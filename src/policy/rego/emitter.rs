//! Writes the core language as one Rego module for regorus.
//!
//! The module uses only assignments to new variables, `some ... in`, `every`, `not`, `==`, `!=`,
//! lookups of constant keys, comprehensions, `with input as`, and calls. Everything else is a call
//! to a builtin of this crate.

use std::collections::BTreeMap;

use regorus::Value;

use super::index::{MIN_INDEXED_DEFINITIONS, RuleIndex};
use super::ir::{
    BlockKind, Body, Definition, EQUAL, Expr, NOT_EQUAL, Operation, Rule, RuleId, Statement,
    StatementKind, Variable,
};
use super::loop_filter::LoopFilter;
use super::{Location, builtins, number, value};
use crate::base::Map;

/// The keys of the environment, which regorus sees as `input`.
pub const INPUT_KEY: &str = "input";
pub const DATA_KEY: &str = "data";
pub const CONSTANTS_KEY: &str = "constants";

pub const PACKAGE: &str = "core";
pub const SELECT_FUNCTION: &str = "select_definitions";
pub const FILTER_FUNCTION: &str = "filter_entries";
pub const RECORD_FUNCTION: &str = "record_branch";
pub const COMPARE_FUNCTION: &str = "compare_argument";

#[derive(Default)]
pub struct EmittedModule {
    pub text: String,
    /// The source location of each line of `text`, after the package line.
    pub line_locations: Vec<Location>,
    /// The values that are not written as literals, by their key in the environment.
    pub constants: BTreeMap<Value, Value>,
    pub indexes: Vec<RuleIndex>,
    pub loop_filters: Vec<LoopFilter>,
    /// The entry point and the location that each `RECORD_FUNCTION` call stands for.
    pub recorded_branches: Vec<(usize, Location)>,
    /// The builtins that the module calls, by the name of their function.
    pub builtins: BTreeMap<String, &'static str>,
}

pub fn emit_module<'r>(rules: impl Iterator<Item = (RuleId, &'r Rule)>) -> EmittedModule {
    let mut emitter = Emitter::default();
    let indexed: Vec<_> = rules.flat_map(|(id, rule)| emitter.emit_rule(id, rule)).collect();
    // regorus finds a rule by a linear search, so those that are seldom evaluated go last.
    for (name, rule, definition) in indexed {
        emitter.emit_definition(&name, rule, definition);
    }
    let Emitter { mut module, lines, .. } = emitter;
    module.text = format!("package {PACKAGE}\n{}\n", lines.join("\n"));
    module
}

pub fn format_rule_name(id: RuleId) -> String {
    format!("r{}", id.0)
}

#[derive(Default)]
struct Emitter {
    module: EmittedModule,
    lines: Vec<String>,
    names: Map<Variable, String>,
    name_count: usize,
    query: QueryState,
    /// The innermost block is an array, so the order of its solutions matters.
    is_in_array: bool,
}

#[derive(Default)]
struct QueryState {
    has_statement: bool,
    last_bound_name: Option<String>,
}

impl Emitter {
    /// Returns the definitions that are in an index, for the caller to emit under their names.
    fn emit_rule<'r>(
        &mut self,
        id: RuleId,
        rule: &'r Rule,
    ) -> Vec<(String, &'r Rule, &'r Definition)> {
        let name = format_rule_name(id);
        if let Some(default) = &rule.default {
            let parameters = format_parameters(rule.parameters.iter().map(|_| "_".to_owned()));
            self.push_line(format!("default {name}{parameters} := {default}"), &rule.location);
        }
        let is_indexed = is_indexed(rule);
        let mut indexed = Vec::new();
        for (position, definition) in rule.definitions.iter().enumerate() {
            if is_indexed && !definition.guards.is_empty() {
                indexed.push((format!("{name}_{position}"), definition));
            } else {
                self.emit_definition(&name, rule, definition);
            }
        }
        if is_indexed {
            // regorus evaluates only the rule that a computed key of the current package names.
            let (index, item) = (self.module.indexes.len(), format!("data.{PACKAGE}[v0]"));
            let selection = format!("some v0 in {SELECT_FUNCTION}({index}, input)");
            let line = match rule.is_set {
                true => format!("{name} contains v1 if {{ {selection}; some v1 in {item} }}"),
                false => format!("{name} := v1 if {{ {selection}; v1 := {item} }}"),
            };
            self.push_line(line, &rule.location);
            self.module.indexes.push(RuleIndex::new(&indexed));
        }
        indexed.into_iter().map(|(name, definition)| (name, rule, definition)).collect()
    }

    fn emit_definition(&mut self, name: &str, rule: &Rule, definition: &Definition) {
        self.names.clear();
        self.name_count = 0;
        let mut results =
            rule.branches().map(|body| body.last().and_then(|last| last.expr.as_constant()));
        let first_result = results.next();
        let is_single_valued = !rule.is_set && results.all(|result| Some(result) == first_result);
        let parameters = rule.parameters.iter().map(|parameter| self.declare(*parameter));
        let parameters = format_parameters(parameters);
        for (position, body) in definition.branches.iter().enumerate() {
            let location = body.last().map_or(&rule.location, |last| &last.location);
            let head_index = self.push_line(String::new(), location);
            let mut result = self.emit_query(body, location);
            // regorus stops at the first solution if the result is a literal. OPA does so only if
            // the rule cannot have another value.
            if !is_single_valued
                && body
                    .iter()
                    .any(|statement| matches!(statement.kind, StatementKind::Iterate { .. }))
                && !result.starts_with(VARIABLE_PREFIX)
            {
                result = format!("[{result}][0]");
            }
            let head = match position {
                0 if rule.is_set => format!("{name} contains {result} if {{"),
                0 => format!("{name}{parameters} := {result} if {{"),
                _ => format!("else := {result} if {{"),
            };
            self.append_to_line(head_index, &head);
            self.append_to_line(self.lines.len() - 1, " }");
        }
    }

    /// Emits `body` as the statements of a new query, and returns the term that it yields.
    fn emit_query(&mut self, body: &[Statement], location: &Location) -> String {
        let outer = std::mem::take(&mut self.query);
        let mut result = "true".to_owned();
        for (position, statement) in body.iter().enumerate() {
            let Statement { kind, expr, location } = statement;
            match *kind {
                StatementKind::Yield => result = self.format_expr(expr, location, 0),
                StatementKind::Test => self.emit_test(expr, location),
                StatementKind::Bind(variable) => {
                    let name = self.emit_binding(expr, location);
                    self.names.insert(variable, name);
                }
                StatementKind::Iterate { key, value, .. } => {
                    let filter =
                        body.get(position + 1).and_then(|next| LoopFilter::find(statement, next));
                    let collection = self.format_iterable(expr, filter, key.is_some(), location);
                    let variables = self.declare_loop_variables(key, value);
                    self.push_statement(format!("some {variables} in {collection}"), location);
                    self.query.last_bound_name = self.names.get(&value).cloned();
                }
            }
        }
        if !self.query.has_statement {
            self.push_statement("true".to_owned(), location);
        }
        self.query = outer;
        result
    }

    /// Emits an assignment of `expr` to a new variable, and returns the variable's name.
    fn emit_binding(&mut self, expr: &Expr, location: &Location) -> String {
        let (kind, body, modifier) = match expr {
            Expr::Block(kind, body) => (*kind, body, String::new()),
            Expr::Apply(Operation::WithEnvironment, operands)
                if let [environment, Expr::Block(kind, body)] = &operands[..] =>
            {
                (
                    *kind,
                    body,
                    format!(" with input as {}", self.emit_binding(environment, location)),
                )
            }
            _ => {
                let value = self.format_expr(expr, location, 0);
                let name = self.create_name();
                self.push_statement(format!("{name} := {value}"), location);
                self.query.last_bound_name = Some(name.clone());
                return name;
            }
        };
        let (open, close) = if kind == BlockKind::Set { ('{', '}') } else { ('[', ']') };
        let name = self.create_name();
        let head_index = self.push_statement(format!("{name} := {open}"), location);
        let was_in_array = std::mem::replace(&mut self.is_in_array, kind == BlockKind::Array);
        let result = self.emit_query(body, location);
        self.is_in_array = was_in_array;
        self.append_to_line(head_index, &format!("{result} |"));
        self.append_to_line(self.lines.len() - 1, &format!(" {close}{modifier}"));
        self.query.last_bound_name = Some(name.clone());
        name
    }

    fn emit_test(&mut self, expr: &Expr, location: &Location) {
        let line = match expr {
            Expr::Block(BlockKind::Every, body) => return self.emit_every(body, location),
            Expr::Block(BlockKind::Not, body) => match &body[..] {
                [Statement { kind: StatementKind::Test, expr, .. }] if fits_one_line(expr, 0) => {
                    let condition = self.format_expr(expr, location, 0);
                    format!("not {}", self.keep_in_order(condition))
                }
                _ => format!("{} == []", self.emit_binding(expr, location)),
            },
            _ => {
                let condition = self.format_expr(expr, location, 0);
                self.keep_in_order(condition)
            }
        };
        self.push_statement(line, location);
    }

    fn emit_every(&mut self, body: &Body, location: &Location) {
        let [Statement { kind: StatementKind::Iterate { key, value, .. }, expr, .. }, rest @ ..] =
            &body[..]
        else {
            self.push_statement("false".to_owned(), location);
            return;
        };
        let domain = self.format_expr(expr, location, 0);
        let domain = self.format_builtin_call("internal.count_iterations", &[domain]);
        let domain = self.keep_in_order(domain);
        let variables = self.declare_loop_variables(*key, *value);
        self.push_statement(format!("every {variables} in {domain} {{"), location);
        self.emit_query(rest, location);
        self.append_to_line(self.lines.len() - 1, " }");
    }

    /// regorus orders assignments by the name of their variable, and evaluates any other statement
    /// as soon as the variables that it reads are bound. So `term` must read the latest variable.
    fn keep_in_order(&self, term: String) -> String {
        match &self.query.last_bound_name {
            Some(name) if !term.contains(name.as_str()) => format!("[{name}, {term}][1]"),
            _ => term,
        }
    }

    fn format_iterable(
        &mut self,
        collection: &Expr,
        filter: Option<(LoopFilter, Vec<Expr>)>,
        has_key: bool,
        location: &Location,
    ) -> String {
        let name = match (self.is_in_array, has_key) {
            (false, _) => "internal.to_iterable",
            (true, false) => "internal.to_ordered_items",
            (true, true) => "internal.to_ordered_entries",
        };
        let mut operand = self.format_expr(collection, location, 1);
        if let Some((filter, invariants)) = filter {
            let invariants =
                self.format_expr(&Expr::Apply(Operation::Array, invariants), location, 1);
            let index = self.module.loop_filters.len().to_string();
            operand = format_call(FILTER_FUNCTION, &[index, operand, invariants]);
            self.module.loop_filters.push(filter);
        }
        self.format_builtin_call(name, &[operand])
    }

    /// May emit assignments for the parts of `expr` that do not fit on one line.
    fn format_expr(&mut self, expr: &Expr, location: &Location, depth: usize) -> String {
        let (operation, operands) = match expr {
            Expr::Constant(value) => return self.format_constant(value),
            Expr::Variable(variable) => {
                return self.names.get(variable).cloned().unwrap_or_default();
            }
            Expr::Input => return format!("input.{INPUT_KEY}"),
            Expr::Data => return format!("input.{DATA_KEY}"),
            Expr::Environment => return "input".to_owned(),
            Expr::Apply(operation, operands) if !needs_own_line(expr, depth) => {
                (operation, operands)
            }
            _ => return self.emit_binding(expr, location),
        };
        if let (Operation::Get, [base, Expr::Constant(key)]) = (operation, &operands[..])
            && is_native_lookup(base, key)
        {
            let base = self.format_expr(base, location, depth);
            return format!("{base}[{}]", self.format_constant(key));
        }
        let operands: Vec<_> =
            operands.iter().map(|operand| self.format_expr(operand, location, depth + 1)).collect();
        self.format_operation(operation, operands)
    }

    fn format_operation(&mut self, operation: &Operation, mut operands: Vec<String>) -> String {
        match operation {
            Operation::Get => self.format_builtin_call(builtins::GET, &operands),
            Operation::Array => format!("[{}]", operands.join(", ")),
            Operation::Set => {
                self.format_builtin_call("internal.to_set", &[format!("[{}]", operands.join(", "))])
            }
            Operation::Object => self
                .format_builtin_call("internal.to_object", &[format!("[{}]", operands.join(", "))]),
            Operation::Builtin(EQUAL) => format!("({})", operands.join(" == ")),
            Operation::Builtin(NOT_EQUAL) => format!("({})", operands.join(" != ")),
            Operation::Builtin(name) => self.format_builtin_call(name, &operands),
            Operation::Rule(id) => format_rule_name(*id) + &format_parameters(operands.into_iter()),
            Operation::RecordBranch(entry_point, location) => {
                self.module.recorded_branches.push((*entry_point, location.clone()));
                format!("{RECORD_FUNCTION}({})", self.module.recorded_branches.len() - 1)
            }
            Operation::CheckedComparison(index) => {
                operands.insert(0, index.to_string());
                format_call(COMPARE_FUNCTION, &operands)
            }
            // Earlier passes remove these. A call of a missing function fails the evaluation.
            Operation::With(_) | Operation::WithEnvironment => "unsupported()".to_owned(),
        }
    }

    fn format_builtin_call(&mut self, name: &'static str, operands: &[String]) -> String {
        let function = format!("b_{}", name.replace('.', "__"));
        let call = format_call(&function, operands);
        self.module.builtins.insert(function, name);
        call
    }

    fn format_constant(&mut self, constant: &Value) -> String {
        match constant {
            Value::Null | Value::Bool(_) => constant.to_string(),
            Value::String(text) if is_literal_text(text) => format!("\"{text}\""),
            _ if let Some(index @ 0..) = number::as_integer(constant) => index.to_string(),
            _ => {
                let key = format!("c{}", self.module.constants.len());
                self.module.constants.insert(key.as_str().into(), constant.clone());
                format!("input.{CONSTANTS_KEY}.{key}")
            }
        }
    }

    fn declare_loop_variables(&mut self, key: Option<Variable>, value: Variable) -> String {
        let variables = key.into_iter().chain([value]);
        variables.map(|variable| self.declare(variable)).collect::<Vec<_>>().join(", ")
    }

    fn declare(&mut self, variable: Variable) -> String {
        let name = self.create_name();
        self.names.insert(variable, name.clone());
        name
    }

    /// Names sort in the order of their creation.
    fn create_name(&mut self) -> String {
        self.name_count += 1;
        format!("{VARIABLE_PREFIX}{:05}", self.name_count)
    }

    fn push_statement(&mut self, text: String, location: &Location) -> usize {
        if std::mem::replace(&mut self.query.has_statement, true) {
            self.append_to_line(self.lines.len() - 1, ";");
        }
        self.push_line(text, location)
    }

    fn push_line(&mut self, text: String, location: &Location) -> usize {
        self.lines.push(text);
        self.module.line_locations.push(location.clone());
        self.lines.len() - 1
    }

    fn append_to_line(&mut self, index: usize, text: &str) {
        self.lines.get_mut(index).into_iter().for_each(|line| line.push_str(text));
    }
}

/// Whether the guarded definitions of `rule` are selected through a [`RuleIndex`].
pub fn is_indexed(rule: &Rule) -> bool {
    let guarded = rule.definitions.iter().filter(|definition| !definition.guards.is_empty());
    rule.parameters.is_empty() && guarded.count() >= MIN_INDEXED_DEFINITIONS
}

fn format_call(function: &str, operands: &[String]) -> String {
    format!("{function}({})", operands.join(", "))
}

fn format_parameters(names: impl Iterator<Item = String>) -> String {
    let names: Vec<_> = names.collect();
    if names.is_empty() { String::new() } else { format_call("", &names) }
}

/// Whether `text` needs no escapes, and cannot be mistaken for a variable by `keep_in_order`.
fn is_literal_text(text: &str) -> bool {
    let is_plain = |byte: u8| matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\');
    text.len() <= MAX_LITERAL_BYTES && text.bytes().all(is_plain) && !text.contains(VARIABLE_PREFIX)
}

fn is_native_lookup(base: &Expr, key: &Value) -> bool {
    let is_reference =
        !matches!(base, Expr::Constant(_) | Expr::Apply(Operation::Builtin(EQUAL | NOT_EQUAL), _));
    let is_index = matches!(base, Expr::Variable(_)) && number::as_integer(key) >= Some(0);
    is_reference && (is_index || value::as_str(key).is_some_and(is_literal_text))
}

/// regorus limits the nesting of expressions, both in its parser and during evaluation.
fn needs_own_line(expr: &Expr, depth: usize) -> bool {
    match expr {
        Expr::Block(..) | Expr::Apply(Operation::WithEnvironment, _) => true,
        Expr::Apply(..) => depth > MAX_OPERAND_DEPTH,
        _ => false,
    }
}

fn fits_one_line(expr: &Expr, depth: usize) -> bool {
    let operands = if let Expr::Apply(_, operands) = expr { &operands[..] } else { &[] };
    let step = usize::from(!matches!(
        expr.as_lookup(),
        Some((base, Expr::Constant(key)))
            if matches!(expr, Expr::Apply(Operation::Get, _)) && is_native_lookup(base, key)
    ));
    !needs_own_line(expr, depth)
        && operands.iter().all(|operand| fits_one_line(operand, depth + step))
}

const VARIABLE_PREFIX: &str = "local_";
const MAX_OPERAND_DEPTH: usize = 3;
const MAX_LITERAL_BYTES: usize = 200;
