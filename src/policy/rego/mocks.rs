//! Lowers `with` to a replacement of the environment.
//!
//! A rule or function that some `with` replaces is wrapped in one that first checks the
//! environment for a replacement.

use regorus::Value;

use super::Location;
use super::emitter::{DATA_KEY, INPUT_KEY};
use super::ir::{
    BlockKind, Body, EQUAL, Expr, Operation, Program, Rule, RuleId, Statement, WithTarget,
};

/// Returns whether some `with` replaces a part of `data`, which then is not constant.
pub fn lower_with_modifiers(program: &mut Program) -> bool {
    let mut mocks = Mocks::default();
    for statement in program.rules.values_mut().flat_map(Rule::branches_mut).flatten() {
        let location = statement.location.clone();
        statement.expr.visit_mut(&mut |expr| mocks.register(expr, &location));
    }
    let replaced_rules: Vec<(RuleId, Vec<String>)> = (program.rules.iter())
        .filter(|(_, rule)| !rule.path.is_empty() && rule.parameters.is_empty())
        .filter(|(_, rule)| mocks.data_paths.iter().any(|path| rule.path.starts_with(path)))
        .map(|(id, rule)| (*id, rule.path.clone()))
        .collect();
    let builtin_wrappers: Vec<(Operation, RuleId)> = (mocks.functions.iter())
        .filter(|mock| matches!(mock.original, Operation::Builtin(_)))
        .map(|mock| (mock.original.clone(), program.reserve_rule_id()))
        .collect();
    let find_wrapper = |operation: &Operation| {
        builtin_wrappers.iter().find(|(original, _)| original == operation).map(|(_, id)| *id)
    };
    for statement in program.rules.values_mut().flat_map(Rule::branches_mut).flatten() {
        statement.expr.visit_mut(&mut |expr| {
            if let Expr::Apply(operation, _) = expr
                && let Some(wrapper) = find_wrapper(operation)
            {
                *operation = Operation::Rule(wrapper);
            }
        });
    }
    for (id, path) in replaced_rules {
        wrap_rule(id, &path, &mocks.data_paths, program);
    }
    for (index, mock) in mocks.functions.iter().enumerate() {
        let (id, original) = match &mock.original {
            Operation::Rule(id) => (Some(*id), move_rule(*id, program).map(Operation::Rule)),
            builtin => (find_wrapper(builtin), Some(builtin.clone())),
        };
        if let Some((id, original)) = id.zip(original) {
            let wrapper = mock.create_wrapper(index, original, program);
            program.rules.insert(id, wrapper);
        }
    }
    !mocks.data_paths.is_empty()
}

#[derive(Default)]
struct Mocks {
    data_paths: Vec<Vec<String>>,
    functions: Vec<FunctionMock>,
}

struct FunctionMock {
    original: Operation,
    arity: usize,
    replacements: Vec<Operation>,
    location: Location,
}

impl Mocks {
    /// Rewrites `expr` if it is a `With`, and records its targets.
    fn register(&mut self, expr: &mut Expr, location: &Location) {
        let Expr::Apply(Operation::With(targets), operands) = expr else { return };
        let Some(block) = operands.pop() else { return };
        let mut environment = Expr::Environment;
        for (target, value) in targets.drain(..).zip(operands.drain(..)) {
            environment = match target {
                WithTarget::Input(path) => replace(environment, INPUT_KEY, &path, value),
                WithTarget::Data(path) => {
                    let index = find_or_push(&mut self.data_paths, path.clone()).to_string();
                    let marked = replace(environment, DATA_MOCKS, &[index], Expr::constant(true));
                    replace(marked, DATA_KEY, &path, value)
                }
                WithTarget::Function { original, replacement, arity } => {
                    let index = self.register_function(original, arity, location);
                    // The state is the index of a replacement function, or `[result]`.
                    let state = match replacement.zip(self.functions.get_mut(index)) {
                        Some((function, mock)) => {
                            Expr::constant(find_or_push(&mut mock.replacements, function))
                        }
                        None => Expr::collection(Operation::Array, vec![value]),
                    };
                    replace(environment, FUNCTION_MOCKS, &[index.to_string()], state)
                }
            };
        }
        *expr = Expr::Apply(Operation::WithEnvironment, vec![environment, block]);
    }

    fn register_function(
        &mut self,
        original: Operation,
        arity: usize,
        location: &Location,
    ) -> usize {
        self.functions.iter().position(|mock| mock.original == original).unwrap_or_else(|| {
            let (replacements, location) = (Vec::new(), location.clone());
            self.functions.push(FunctionMock { original, arity, replacements, location });
            self.functions.len() - 1
        })
    }
}

impl FunctionMock {
    fn create_wrapper(&self, index: usize, original: Operation, program: &mut Program) -> Rule {
        let location = &self.location;
        let parameters: Vec<_> = (0..self.arity).map(|_| program.create_variable()).collect();
        let arguments: Vec<_> = parameters.iter().copied().map(Expr::Variable).collect();
        let state = Expr::Environment.get_path([FUNCTION_MOCKS, &index.to_string()]);
        let mut wrapper = Rule { parameters, ..Rule::new(location) };
        let mut add_case = |condition, result, program: &mut Program| {
            wrapper.add_definition(vec![create_case(condition, result, location, program)]);
        };
        add_case(
            negate(state.clone(), location),
            Expr::Apply(original, arguments.clone()),
            program,
        );
        add_case(state.clone(), state.clone().get(Expr::constant(0_usize)), program);
        for (replacement_index, replacement) in self.replacements.iter().enumerate() {
            // As in OPA, a replacement function calls the original functions.
            let no_mocks = Expr::Constant(Value::new_object());
            let environment = replace(Expr::Environment, FUNCTION_MOCKS, &[], no_mocks);
            let call = Expr::Apply(replacement.clone(), arguments.clone());
            let operands = vec![environment, program.create_optional(call, location)];
            let result = Expr::Apply(Operation::WithEnvironment, operands);
            let condition =
                Expr::builtin(EQUAL, [state.clone(), Expr::constant(replacement_index)]);
            add_case(condition, result.get(Expr::constant(0_usize)), program);
        }
        wrapper
    }
}

fn wrap_rule(id: RuleId, path: &[String], data_paths: &[Vec<String>], program: &mut Program) {
    let Some(location) = program.rules.get(&id).map(|rule| rule.location.clone()) else { return };
    let Some(original) = move_rule(id, program) else { return };
    let mut wrapper = Rule::new(&location);
    let mut original_body = Vec::new();
    for (index, _) in data_paths.iter().enumerate().filter(|(_, prefix)| path.starts_with(prefix)) {
        let is_replaced = Expr::Environment.get_path([DATA_MOCKS, &index.to_string()]);
        original_body.push(Statement::test(negate(is_replaced.clone(), &location), &location));
        let replacement = Expr::Data.get_path(path);
        wrapper.add_definition(vec![create_case(is_replaced, replacement, &location, program)]);
    }
    original_body.extend(program.create_yield(Expr::rule(original), &location));
    wrapper.add_definition(vec![original_body]);
    program.rules.insert(id, wrapper);
}

/// Gives the rule a new id, which is returned.
fn move_rule(id: RuleId, program: &mut Program) -> Option<RuleId> {
    let rule = program.rules.remove(&id)?;
    Some(program.add_rule(rule))
}

fn create_case(condition: Expr, result: Expr, location: &Location, program: &mut Program) -> Body {
    let mut body = vec![Statement::test(condition, location)];
    body.extend(program.create_yield(result, location));
    body
}

fn negate(condition: Expr, location: &Location) -> Expr {
    Expr::Block(BlockKind::Not, vec![Statement::test(condition, location)])
}

fn replace(environment: Expr, section: &str, path: &[String], value: Expr) -> Expr {
    let keys = std::iter::once(section).chain(path.iter().map(String::as_str));
    let keys = Expr::constant(keys.map(Value::from).collect::<Vec<_>>());
    Expr::builtin("internal.replace_at", [environment, keys, value])
}

fn find_or_push<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}

const DATA_MOCKS: &str = "data_mocks";
const FUNCTION_MOCKS: &str = "function_mocks";
