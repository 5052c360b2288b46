//! Runs the emitted module in regorus.

use std::num::{NonZeroU32, NonZeroUsize};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use regorus::utils::limits::ExecutionTimerConfig;
use regorus::{Engine, PolicyLengthConfig, Value};

use super::builtins::{self, PatternCache};
use super::context::{Context, Deadline, SharedState, with_context};
use super::emitter::{
    COMPARE_FUNCTION, CONSTANTS_KEY, DATA_KEY, EmittedModule, FILTER_FUNCTION, INPUT_KEY, PACKAGE,
    RECORD_FUNCTION, SELECT_FUNCTION, emit_module, format_rule_name,
};
use super::ir::{Expr, Operation, Rule, RuleId};
use super::number::NumberSpellings;
use super::type_check::CheckedComparison;
use super::{EvaluationError, Location, LoweredPolicy, value};
use crate::base::json::Json;

pub struct Evaluator {
    template: Mutex<Engine>,
    /// An engine runs one evaluation at a time, so the pool grows to the number of threads.
    idle: Mutex<Vec<Engine>>,
    /// The environment without the input.
    environment: [(Value, Value); 2],
    input_key: Value,
    shared: Arc<SharedState>,
    line_locations: Vec<Location>,
    recorded_branches: Vec<(usize, Location)>,
}

#[derive(Clone, Copy)]
pub enum TimeLimit {
    Elapsed(Duration),
    /// Time during which the thread does not run is not counted.
    Cpu(Duration),
}

/// The input of an evaluation, converted once for all attempts.
#[derive(Clone)]
pub struct PreparedInput {
    environment: Value,
    spellings: NumberSpellings,
}

pub struct Output<'a> {
    pub result: Result<Value, EvaluationError>,
    /// The entry point and the location of each recorded branch that produced a value.
    pub branches: Vec<&'a (usize, Location)>,
    pub printed_lines: Vec<String>,
}

impl Evaluator {
    /// `reachable` are the rules to compile.
    pub fn new(
        policy: LoweredPolicy,
        reachable: &[RuleId],
        comparisons: Vec<CheckedComparison>,
    ) -> Result<Self, EvaluationError> {
        let rules = reachable.iter().filter_map(|id| Some((*id, policy.program.rules.get(id)?)));
        let (patterns, literal_regexes) =
            collect_patterns(rules.clone().map(|(_, rule)| rule), &policy.data);
        let shared = Arc::new(SharedState { patterns, spellings: policy.spellings.clone() });
        Context { shared: Some(Arc::clone(&shared)), ..Context::default() }
            .run(|| literal_regexes.iter().for_each(|pattern| drop(builtins::get_regex(pattern))));

        let mut module = emit_module(rules);
        let mut engine = create_engine();
        engine.set_policy_length_config(EMITTED_LENGTH_LIMITS);
        install_functions(&mut engine, &mut module, comparisons);
        // The first evaluation analyzes the module, and clones share the result.
        let prepared = (engine.add_policy(String::new(), module.text + "ready := true"))
            .and_then(|_| engine.eval_rule(format!("data.{PACKAGE}.ready")));
        if let Err(error) = prepared {
            let error = format!("{error:#}");
            let (line, cause) = split_error(&error);
            return Err(EvaluationError::Failed(locate(cause, line, &module.line_locations)));
        }
        Ok(Self {
            template: Mutex::new(engine),
            idle: Mutex::default(),
            environment: [
                (DATA_KEY.into(), policy.data),
                (CONSTANTS_KEY.into(), module.constants.into()),
            ],
            input_key: INPUT_KEY.into(),
            shared,
            line_locations: module.line_locations,
            recorded_branches: module.recorded_branches,
        })
    }

    pub fn prepare_input(
        &self,
        input: Option<&Json<'_>>,
    ) -> Result<PreparedInput, EvaluationError> {
        let mut spellings = NumberSpellings::default();
        let input = input.map(|input| {
            value::from_json(input, &mut spellings).ok_or_else(|| {
                EvaluationError::Failed(
                    "a number has more digits than policy can compare".to_owned(),
                )
            })
        });
        let input = input.transpose()?.map(|input| (self.input_key.clone(), input));
        let environment = value::create_object(self.environment.iter().cloned().chain(input));
        Ok(PreparedInput { environment, spellings })
    }

    pub fn evaluate(&self, rule: RuleId, input: PreparedInput, limit: TimeLimit) -> Output<'_> {
        let (deadline, elapsed_limit) = match limit {
            TimeLimit::Elapsed(timeout) => (Deadline::after_elapsed(timeout), timeout),
            // The engine's own timer stops what calls no builtin, and so never sees the deadline.
            TimeLimit::Cpu(timeout) => {
                (Deadline::after_cpu_time(timeout), timeout + MAX_DESCHEDULED)
            }
        };
        let idle = self.idle.lock().pop();
        let mut engine = idle.unwrap_or_else(|| self.template.lock().clone());
        engine.set_input(input.environment);
        engine.set_execution_timer_config(ExecutionTimerConfig {
            limit: elapsed_limit,
            check_interval: STEPS_PER_CLOCK_READ,
        });
        let context = Context {
            shared: Some(Arc::clone(&self.shared)),
            deadline: Some(deadline),
            spellings: input.spellings,
            ..Context::default()
        };
        let path = format!("data.{PACKAGE}.{}", format_rule_name(rule));
        // A panic would reach Envoy as an error, which `failure_mode_allow` lets through.
        let (result, context) =
            context.run(|| catch_unwind(AssertUnwindSafe(|| engine.eval_rule(path))));
        let result = match (result, context.error) {
            (Ok(Ok(value)), None) => {
                // After a failure an engine may keep state, and after a large evaluation, values.
                if !context.memory.is_large() {
                    engine.set_input(Value::Undefined);
                    self.idle.lock().push(engine);
                }
                Ok(value)
            }
            (Ok(Err(error)), _) if error.is::<regorus::LimitError>() => {
                Err(EvaluationError::TimedOut)
            }
            (Ok(Err(error)), cause) => Err(self.describe_error(&format!("{error:#}"), cause)),
            _ => Err(EvaluationError::Failed("the engine crashed".to_owned())),
        };
        let branches =
            context.branches.iter().filter_map(|index| self.recorded_branches.get(*index));
        Output { result, branches: branches.collect(), printed_lines: context.printed_lines }
    }

    /// Frees the values that idle engines keep from their last evaluation.
    pub fn release_idle_engines(&self) {
        self.idle.lock().clear();
    }

    /// The engine's messages quote values, which must not be logged, so none is passed on.
    fn describe_error(
        &self,
        error: &str,
        builtin_error: Option<EvaluationError>,
    ) -> EvaluationError {
        let (line, cause) = split_error(error);
        let cause = match &builtin_error {
            Some(EvaluationError::Failed(cause)) => cause,
            Some(other) => return other.clone(),
            None if cause.contains("nesting exceeds") => NESTING_TOO_DEEP,
            None if cause.contains("multiple") || cause.contains("conflict") => {
                "a rule, function or key has two values"
            }
            None => "the engine could not evaluate this expression",
        };
        EvaluationError::Failed(locate(cause, line, &self.line_locations))
    }
}

impl EvaluationError {
    pub fn is_nesting_too_deep(&self) -> bool {
        matches!(self, Self::Failed(cause) if cause.ends_with(NESTING_TOO_DEEP))
    }
}

/// Prefixes `cause` with the source location of `line` of the emitted module.
fn locate(cause: &str, line: Option<u32>, line_locations: &[Location]) -> String {
    match line.and_then(|line| line_locations.get(line.checked_sub(2)? as usize)) {
        Some(location) => format!("{location}: {cause}"),
        None => cause.to_owned(),
    }
}

pub(super) fn create_engine() -> Engine {
    let mut engine = Engine::new();
    // Otherwise a builtin's error is undefined, and a deny rule that meets one does not fire.
    engine.set_strict_builtin_errors(true);
    engine.set_policy_length_config(SOURCE_LENGTH_LIMITS);
    engine
}

/// Returns the line and the cause of an error of regorus, which has the form
/// `--> file:line:column`, an excerpt, and `error: cause`.
pub(super) fn split_error(error: &str) -> (Option<u32>, &str) {
    let position =
        error.lines().filter_map(|line| line.trim_start().strip_prefix("--> ")).next_back();
    let line = position.and_then(|position| position.rsplit(':').nth(1)?.parse().ok());
    let cause = error.lines().filter_map(|line| line.strip_prefix("error: ")).next_back();
    (line, cause.unwrap_or(error).trim())
}

fn install_functions(
    engine: &mut Engine,
    module: &mut EmittedModule,
    comparisons: Vec<CheckedComparison>,
) {
    for (function_name, name) in &module.builtins {
        if let Some(builtin) = builtins::find(name) {
            install(engine, function_name, builtin.arity, |arguments| builtin.call(arguments));
        }
    }
    let get_index = |value: Option<&Value>| {
        value.and_then(|index| index.as_u64().ok()).map_or(usize::MAX, |index| index as usize)
    };
    let invalid_call =
        || EvaluationError::Failed("an index of the compiled policy is missing".to_owned());
    let indexes = Arc::new(std::mem::take(&mut module.indexes));
    let input_key = Value::from(INPUT_KEY);
    install(engine, SELECT_FUNCTION, 2, move |arguments| {
        let index = indexes.get(get_index(arguments.first()));
        let (index, environment) = index.zip(arguments.get(1)).ok_or_else(invalid_call)?;
        Ok(index.select(&environment[&input_key]).into())
    });
    install(engine, RECORD_FUNCTION, 1, move |arguments| {
        let index = get_index(arguments.first());
        with_context(|context| {
            if context.branches.last() != Some(&index) {
                context.branches.push(index);
            }
        });
        Ok(true.into())
    });
    let comparisons = Arc::new(comparisons);
    let (filters, checked) =
        (Arc::new(std::mem::take(&mut module.loop_filters)), Arc::clone(&comparisons));
    install(engine, FILTER_FUNCTION, 3, move |arguments| {
        let (Some(filter), [_, collection, Value::Array(invariants)]) =
            (filters.get(get_index(arguments.first())), arguments)
        else {
            return Err(invalid_call());
        };
        filter.apply(collection, invariants.as_slice(), &checked)
    });
    install(engine, COMPARE_FUNCTION, 3, move |arguments| {
        let comparison = comparisons.get(get_index(arguments.first())).ok_or_else(invalid_call)?;
        comparison.evaluate(arguments.get(1..).unwrap_or_default())
    });
}

fn install(
    engine: &mut Engine,
    name: &str,
    arity: usize,
    function: impl Fn(&[Value]) -> Result<Value, EvaluationError> + Clone + Send + Sync + 'static,
) {
    let extension = move |arguments: Vec<Value>| {
        function(&arguments).map_err(|error| {
            with_context(|context| context.error.get_or_insert(error).clone()).into()
        })
    };
    // It fails only for a name that was added before.
    drop(engine.add_extension(name.to_owned(), arity as u8, Box::new(extension)));
}

/// Returns a cache with a slot for each string that may be a pattern, and the regular expressions
/// that are written as a builtin's argument.
fn collect_patterns<'r>(
    rules: impl Iterator<Item = &'r Rule>,
    data: &'r Value,
) -> (PatternCache, Vec<Arc<str>>) {
    let (mut constants, mut literals, mut regexes) = (Vec::new(), Vec::new(), Vec::new());
    let mut has_computed_pattern = false;
    for rule in rules {
        rule.visit_exprs(&mut |expr, _| match expr {
            Expr::Constant(constant) => constants.push(constant),
            Expr::Data => constants.push(data),
            Expr::Apply(Operation::Builtin(name), operands) => {
                match builtins::find_pattern_argument(name).and_then(|index| operands.get(index)) {
                    Some(Expr::Constant(literal @ Value::String(pattern))) => {
                        literals.push(literal);
                        regexes.extend(name.starts_with("regex.").then(|| Arc::clone(pattern)));
                    }
                    Some(_) => has_computed_pattern = true,
                    None => {}
                }
            }
            _ => {}
        });
    }
    let candidates =
        value::collect_strings(if has_computed_pattern { constants } else { literals });
    (PatternCache::new(candidates), regexes)
}

const NESTING_TOO_DEEP: &str = "functions and comprehensions are nested too deeply";
const MAX_DESCHEDULED: Duration = Duration::from_secs(5);
const STEPS_PER_CLOCK_READ: NonZeroU32 = NonZeroU32::new(64).unwrap();
const SOURCE_LENGTH_LIMITS: PolicyLengthConfig = PolicyLengthConfig {
    max_col: NonZeroU32::new(1 << 16).unwrap(),
    max_file_bytes: NonZeroUsize::new(8 << 20).unwrap(),
    max_lines: NonZeroUsize::new(200_000).unwrap(),
};
const EMITTED_LENGTH_LIMITS: PolicyLengthConfig = PolicyLengthConfig {
    max_col: NonZeroU32::new(1 << 24).unwrap(),
    max_file_bytes: NonZeroUsize::new(1 << 30).unwrap(),
    max_lines: NonZeroUsize::new(1 << 24).unwrap(),
};
