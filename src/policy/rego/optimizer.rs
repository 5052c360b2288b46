//! Folds constants, inlines functions, and replaces searches of constant collections by lookups.

use std::collections::BTreeMap;

use regorus::Value;

use super::ir::{
    BlockKind, Body, EQUAL, Expr, MEMBER, Operation, Program, Rule, RuleId, Statement,
    StatementKind, Variable, visit_bodies_mut,
};
use super::{Location, builtins, value};
use crate::base::{Map, Set};

/// `order` has each rule after those that it uses. `data` is `None` if `with` replaces a part of it.
pub fn optimize(program: &mut Program, order: &[RuleId], data: Option<&Value>) {
    let mut use_counts = Map::<RuleId, usize>::default();
    for rule in program.rules.values() {
        rule.visit_exprs(&mut |expr, _| {
            if let Expr::Apply(Operation::Rule(id), _) = expr {
                *use_counts.entry(*id).or_default() += 1;
            }
        });
    }
    let mut optimizer = Optimizer { program, data, use_counts, lookup_tables: Vec::new() };
    for id in order {
        let Some(mut rule) = optimizer.program.rules.remove(id) else { continue };
        for body in rule.branches_mut() {
            *body = optimizer.simplify_body(body, &mut Substitutions::default());
            remove_unused_keys(body);
        }
        fold_constant_set(&mut rule);
        optimizer.program.rules.insert(*id, rule);
    }
}

/// The expression that stands for each variable of the original body.
type Substitutions = Map<Variable, Expr>;

struct Optimizer<'a> {
    program: &'a mut Program,
    data: Option<&'a Value>,
    use_counts: Map<RuleId, usize>,
    lookup_tables: Vec<LookupTable>,
}

/// A constant collection regrouped for lookups, shared by all statements that need it.
struct LookupTable {
    collection: Value,
    /// The path of the item's field that is the key. `None` for a set of the items.
    key_path: Option<Vec<String>>,
    table: Value,
}

impl Optimizer<'_> {
    fn simplify_body(&mut self, body: &Body, substitutions: &mut Substitutions) -> Body {
        let mut output = Vec::new();
        body.iter()
            .for_each(|statement| self.simplify_statement(statement, substitutions, &mut output));
        output
    }

    fn simplify_statement(
        &mut self,
        statement: &Statement,
        substitutions: &mut Substitutions,
        output: &mut Body,
    ) {
        let location = &statement.location;
        let expr = self.simplify_expr(&statement.expr, location, substitutions, output);
        let mut rename = |variable| {
            let renamed = self.program.create_variable();
            substitutions.insert(variable, Expr::Variable(renamed));
            renamed
        };
        let kind = match statement.kind {
            StatementKind::Bind(variable)
                if matches!(expr, Expr::Constant(_) | Expr::Variable(_)) =>
            {
                substitutions.insert(variable, expr);
                return;
            }
            StatementKind::Bind(variable) => StatementKind::Bind(rename(variable)),
            StatementKind::Iterate { key, value, expects_collection } => StatementKind::Iterate {
                key: key.map(&mut rename),
                value: rename(value),
                expects_collection,
            },
            StatementKind::Test
                if expr.as_constant().is_some_and(|value| *value != false.into()) =>
            {
                return;
            }
            kind => kind,
        };
        output.push(Statement::new(kind, expr, location));
        self.replace_search(output);
    }

    fn simplify_expr(
        &mut self,
        expr: &Expr,
        location: &Location,
        substitutions: &mut Substitutions,
        output: &mut Body,
    ) -> Expr {
        match expr {
            Expr::Variable(variable) => substitutions.get(variable).unwrap_or(expr).clone(),
            Expr::Data => self.data.cloned().map_or(Expr::Data, Expr::Constant),
            Expr::Block(BlockKind::Every, body) if let [domain, rest @ ..] = &body[..] => {
                // The condition of `every` must not be merged into its domain.
                let mut simplified = self.simplify_body(&vec![domain.clone()], substitutions);
                simplified.extend(self.simplify_body(&rest.to_vec(), substitutions));
                Expr::Block(BlockKind::Every, simplified)
            }
            Expr::Block(kind, body) => Expr::Block(*kind, self.simplify_body(body, substitutions)),
            Expr::Apply(operation, operands) => {
                let operands = (operands.iter())
                    .map(|operand| self.simplify_expr(operand, location, substitutions, output))
                    .collect();
                self.simplify_operation(operation, operands, location, output)
            }
            _ => expr.clone(),
        }
    }

    fn simplify_operation(
        &mut self,
        operation: &Operation,
        mut operands: Vec<Expr>,
        location: &Location,
        output: &mut Body,
    ) -> Expr {
        let name = match operation {
            Operation::Array | Operation::Set | Operation::Object => {
                return Expr::collection(operation.clone(), operands);
            }
            Operation::Rule(id) => return self.inline_rule(*id, operands, location, output),
            Operation::Get => builtins::GET,
            Operation::Builtin(name) => name,
            _ => return Expr::Apply(operation.clone(), operands),
        };
        let constants = operands.iter().map(|operand| operand.as_constant().cloned());
        if let Some(arguments) = constants.collect::<Option<Vec<_>>>()
            && let Some(result) = builtins::fold_call(name, &arguments)
        {
            return Expr::Constant(result);
        }
        if let (MEMBER, [_, Expr::Constant(collection @ Value::Array(_))]) =
            (name, &mut operands[..])
        {
            *collection = self.get_lookup_table(collection, None);
        }
        Expr::Apply(operation.clone(), operands)
    }

    fn inline_rule(
        &mut self,
        id: RuleId,
        arguments: Vec<Expr>,
        location: &Location,
        output: &mut Body,
    ) -> Expr {
        let rule = self.program.rules.get(&id);
        if let Some(constant) = rule.and_then(Rule::get_constant).filter(|_| arguments.is_empty()) {
            return Expr::Constant(constant.clone());
        }
        let has_one_use = self.use_counts.get(&id) == Some(&1);
        let max_size = if has_one_use { MAX_INLINED_ONCE } else { MAX_INLINED };
        let inlinable = rule.filter(|rule| is_inlinable(rule, max_size));
        let Some((rule, [statements @ .., result])) =
            inlinable.and_then(|rule| Some((rule, &rule.get_only_body()?[..])))
        else {
            return Expr::Apply(Operation::Rule(id), arguments);
        };
        let (parameters, statements, result) =
            (rule.parameters.clone(), statements.to_vec(), result.expr.clone());
        let mut substitutions = Substitutions::default();
        for (parameter, mut argument) in parameters.into_iter().zip(arguments) {
            if !matches!(argument, Expr::Constant(_) | Expr::Variable(_)) {
                let variable = self.program.create_variable();
                output.push(Statement::new(StatementKind::Bind(variable), argument, location));
                argument = Expr::Variable(variable);
            }
            substitutions.insert(parameter, argument);
        }
        for statement in &statements {
            self.simplify_statement(statement, &mut substitutions, output);
        }
        self.simplify_expr(&result, location, &mut substitutions, output)
    }

    /// If `body` ends with `some item in CONSTANT; item.path == key`, makes the loop visit only the
    /// items that have that key.
    fn replace_search(&mut self, body: &mut Body) {
        let Some(loop_index) = body.iter().rposition(|statement| !is_path_comparison(statement))
        else {
            return;
        };
        let Some([iteration, tests @ ..]) = body.get_mut(loop_index..) else { return };
        let (StatementKind::Iterate { key, value: item, .. }, Expr::Constant(collection)) =
            (iteration.kind, &iteration.expr)
        else {
            return;
        };
        let Some(Expr::Apply(_, sides)) = tests.last().map(|test| &test.expr) else { return };
        let [left, right] = &sides[..] else { return };
        let is_loop_variable = |variable| variable == item || Some(variable) == key;
        for (field, searched) in [(left, right), (right, left)] {
            if let (Expr::Variable(root), path) = field.split_path()
                && *root == item
                && value::count_items(collection) >= MIN_SEARCHED_ITEMS
                && searched.as_constant().is_none()
                && searched.find_variable(&is_loop_variable).is_none()
            {
                let table = self.get_lookup_table(collection, Some(path));
                iteration.expr = Expr::Constant(table).get(searched.clone());
                return;
            }
        }
    }

    fn get_lookup_table(&mut self, collection: &Value, key_path: Option<Vec<String>>) -> Value {
        let is_cached = |cached: &&LookupTable| {
            value::get_address(&cached.collection) == value::get_address(collection)
                && cached.key_path == key_path
        };
        if let Some(cached) = self.lookup_tables.iter().find(is_cached) {
            return cached.table.clone();
        }
        let table = match &key_path {
            Some(path) => group_by_field(collection, path),
            None => value::create_set(value::iterate_items(collection).cloned()),
        };
        if value::count_items(collection) >= MIN_SEARCHED_ITEMS {
            let (collection, table) = (collection.clone(), table.clone());
            self.lookup_tables.push(LookupTable { collection, key_path, table });
        }
        table
    }
}

/// Returns an object from each value at `path` to the entries of `collection` that have it.
fn group_by_field(collection: &Value, path: &[String]) -> Value {
    let path: Vec<Value> = path.iter().map(|key| key.as_str().into()).collect();
    let mut groups = BTreeMap::<&Value, Vec<(Value, Value)>>::new();
    for (key, item) in value::iterate_entries(collection) {
        let field = path.iter().fold(item, |parent, key| &parent[key]);
        if *field != Value::Undefined {
            groups.entry(field).or_default().push((key, item.clone()));
        }
    }
    let groups = groups.into_iter();
    value::create_object(groups.map(|(field, group)| (field.clone(), value::create_object(group))))
}

/// Whether the statement compares two expressions that contain no block.
fn is_path_comparison(statement: &Statement) -> bool {
    let mut has_block = false;
    statement.expr.visit(&statement.location, &mut |expr, _| {
        has_block |= matches!(expr, Expr::Block(..));
    });
    matches!(statement.kind, StatementKind::Test)
        && matches!(statement.expr, Expr::Apply(Operation::Builtin(EQUAL), _))
        && !has_block
}

/// Whether `rule` is a function with at most one solution and at most `max_size` expressions.
fn is_inlinable(rule: &Rule, max_size: usize) -> bool {
    let Some(body) = rule.get_only_body().filter(|_| !rule.parameters.is_empty()) else {
        return false;
    };
    let mut size = 0;
    rule.visit_exprs(&mut |_, _| size += 1);
    size <= max_size
        && !body.iter().any(|statement| matches!(statement.kind, StatementKind::Iterate { .. }))
}

/// Replaces `name contains CONSTANT` definitions by one constant set, if there are no others.
fn fold_constant_set(rule: &mut Rule) {
    let get_constant = |body: &Body| match &body[..] {
        [only] => only.expr.as_constant().cloned(),
        _ => None,
    };
    if !rule.is_set {
        return;
    }
    let Some(members) = rule.branches().map(get_constant).collect::<Option<Vec<_>>>() else {
        return;
    };
    let set = Expr::Constant(value::create_set(members));
    (rule.is_set, rule.definitions) = (false, Vec::new());
    rule.add_definition(vec![vec![Statement::new(StatementKind::Yield, set, &rule.location)]]);
}

fn remove_unused_keys(body: &mut Body) {
    let mut used = Set::default();
    for statement in body.iter() {
        statement.expr.visit(&statement.location, &mut |expr, _| {
            if let Expr::Variable(variable) = expr {
                used.insert(*variable);
            }
        });
    }
    visit_bodies_mut(body, &mut |body| {
        for statement in body {
            if let StatementKind::Iterate { key, .. } = &mut statement.kind {
                key.take_if(|key| !used.contains(key));
            }
        }
    });
}

/// In expressions, for a function with several callers.
const MAX_INLINED: usize = 32;
const MAX_INLINED_ONCE: usize = 1000;
const MIN_SEARCHED_ITEMS: usize = 8;
