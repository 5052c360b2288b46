//! The allowlist of builtins. Each returns OPA's result, or fails on an input where it could differ.

mod arithmetic;
mod collections;
mod crypto;
mod delegated;
mod encoding;
mod formatting;
mod json_paths;
mod jwt;
mod network;
mod operators;
mod patterns;
mod strings;
mod time;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regorus::Value;

pub use self::network::parse_network;
pub use self::operators::EntryKind;
pub use self::patterns::{PatternCache, find_pattern_argument, get_regex};
use super::context::with_context;
use super::value::get_type_name;
use super::{EvaluationError, resource_limits};

pub const GET: &str = "internal.get";
pub const TEMPLATE_STRING: &str = "internal.template_string";

/// Returns `None` to fail the evaluation, and `Value::Undefined` for no result.
type Function = fn(&[Value]) -> Option<Value>;

pub struct Builtin {
    pub name: &'static str,
    pub arity: usize,
    function: Function,
}

const fn builtin(name: &'static str, arity: usize, function: Function) -> Builtin {
    Builtin { name, arity, function }
}

static BUILTINS: LazyLock<BTreeMap<&str, &Builtin>> = LazyLock::new(|| {
    let tables = [
        arithmetic::BUILTINS,
        collections::BUILTINS,
        crypto::BUILTINS,
        encoding::BUILTINS,
        formatting::BUILTINS,
        json_paths::BUILTINS,
        jwt::BUILTINS,
        network::BUILTINS,
        operators::BUILTINS,
        patterns::BUILTINS,
        strings::BUILTINS,
        time::BUILTINS,
    ];
    tables.into_iter().flatten().map(|builtin| (builtin.name, builtin)).collect()
});

pub fn find(name: &str) -> Option<&'static Builtin> {
    BUILTINS.get(name).copied()
}

/// Returns a builtin that a policy may call by name.
pub fn find_public(name: &str) -> Option<&'static Builtin> {
    find(name).filter(|_| {
        !name.starts_with("internal.")
            || name.starts_with("internal.member_")
            || name == TEMPLATE_STRING
    })
}

/// Returns the name of each builtin that a policy may call.
pub fn list_public_names<'a>() -> impl Iterator<Item = &'a str> {
    BUILTINS.keys().copied().filter(|name| !name.starts_with("internal."))
}

/// Whether two calls with the same arguments have the same result.
pub fn is_deterministic(name: &str) -> bool {
    !matches!(name, "time.now_ns" | "rand.intn" | "uuid.rfc4122" | "io.jwt.decode_verify")
}

/// Whether a call can be evaluated early or repeated, with no observable effect.
pub fn is_foldable(name: &str) -> bool {
    is_deterministic(name) && name != "internal.print"
}

/// Evaluates a call at load. Returns `None` if it must be left to each evaluation.
pub fn fold_call(name: &str, arguments: &[Value]) -> Option<Value> {
    let builtin = find(name).filter(|_| is_foldable(name))?;
    builtin.call(arguments).ok().filter(|result| *result != Value::Undefined)
}

impl Builtin {
    pub fn call(&self, arguments: &[Value]) -> Result<Value, EvaluationError> {
        let reserved_bytes = resource_limits::reserve(self.name, arguments)?;
        let result = (self.function)(arguments).ok_or_else(|| self.describe_failure(arguments))?;
        with_context(|context| context.memory.commit(self.name, reserved_bytes, &result))?;
        Ok(result)
    }

    /// The message names the types of the arguments and not their values, since it is logged.
    fn describe_failure(&self, arguments: &[Value]) -> EvaluationError {
        let types = arguments.iter().map(get_type_name).collect::<Vec<_>>().join(", ");
        EvaluationError::Failed(match self.name {
            "internal.require_defined" => {
                "an operand under `not` is undefined, or the value of a `with`; move the test to a rule of its own".to_owned()
            }
            "internal.build_object" | "internal.object_from_pairs" | "internal.to_object" => {
                "a rule, function or key has two values".to_owned()
            }
            "internal.require_collection" => {
                format!("iteration over what is not a collection ({types})")
            }
            GET => "the key is found only after a conversion between number and string".to_owned(),
            "internal.to_ordered_entries" => {
                "the order of this collection would differ from OPA's".to_owned()
            }
            "lt" | "lte" | "gt" | "gte" => format!("values of two types have no order ({types})"),
            "plus" | "minus" | "mul" | "div" | "rem" if types != "number, number" => {
                format!("arithmetic on what is not a number ({types})")
            }
            name => format!("the builtin `{name}` failed on ({types})"),
        })
    }
}

/// Returns the arguments, if there are `N` and all are strings.
fn as_strings<const N: usize>(arguments: &[Value]) -> Option<[&str; N]> {
    let mut strings = [""; N];
    for (string, argument) in strings.iter_mut().zip(<&[Value; N]>::try_from(arguments).ok()?) {
        *string = super::value::as_str(argument)?;
    }
    Some(strings)
}

/// Returns the result of `compute`, which runs once for each `name` and `arguments` in an evaluation.
fn memoize(
    name: &'static str,
    arguments: &[Value],
    compute: impl FnOnce() -> Option<Value>,
) -> Option<Value> {
    let key = (name, arguments.to_vec());
    if let Some(known) = with_context(|context| context.memoized.get(&key).cloned()) {
        return Some(known);
    }
    let result = compute()?;
    with_context(|context| context.memoized.insert(key, result.clone()));
    Some(result)
}
