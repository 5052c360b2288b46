//! Comparisons that reject an argument of an unexpected type.
//!
//! A server may convert `"9999"` to `9999`, so a rule that blocks `9999` must not let it through.

use regorus::Value;

use super::EvaluationError;
use super::builtins::{self, Builtin};
use super::ir::{EQUAL, MEMBER, NOT_EQUAL};
use super::number::{NumberSpellings, format_number, parse_number};
use super::value::{get_type_name, iterate_items};

pub struct CheckedComparison {
    pub builtin: &'static Builtin,
    /// The index of the operand that comes from the call's arguments.
    pub argument_index: usize,
    /// The dotted path of that operand below `input.arguments`.
    pub argument_name: String,
    /// The types that the argument may have, besides null. If empty, it is rejected only if a
    /// conversion of its type would change the result.
    pub expected_types: Vec<&'static str>,
}

impl CheckedComparison {
    pub fn evaluate(&self, operands: &[Value]) -> Result<Value, EvaluationError> {
        if let [left, right] = operands {
            let (argument, other) =
                if self.argument_index == 0 { (left, right) } else { (right, left) };
            if let Some(expected) = self.find_expected_type(argument, other) {
                return Err(EvaluationError::Mistyped(format!(
                    "`{}` has type {}, and the policy compares it with {expected}",
                    self.argument_name,
                    get_type_name(argument)
                )));
            }
        }
        self.builtin.call(operands)
    }

    /// Returns `None` if `argument` can be compared with `other`.
    fn find_expected_type(&self, argument: &Value, other: &Value) -> Option<String> {
        let describe = |value: &Value| format!("type {}", get_type_name(value));
        let argument_type = get_type_name(argument);
        if is_ordering(self.builtin.name) {
            if let (Value::String(argument), Value::String(other)) = (argument, other) {
                // As strings, "0999999" is less than "1000".
                let [left, right] = [argument, other].map(|text| parse_loosely(text));
                let is_misordered = left?.total_cmp(&right?) != argument.cmp(other);
                return is_misordered.then(|| "a number that is written as a string".to_owned());
            }
            return (argument_type != get_type_name(other)).then(|| describe(other));
        }
        let is_expected =
            |name| self.expected_types.is_empty() || self.expected_types.contains(&name);
        if *argument != Value::Null && !is_expected(argument_type) {
            return Some(format!("type {}", self.expected_types.join(" or ")));
        }
        if self.expected_types.len() == 1 {
            return None;
        }
        let matches_other = |value: &Value| match (self.builtin.name, other) {
            (EQUAL | NOT_EQUAL, _) => value == other,
            (MEMBER, Value::Array(_) | Value::Object(_)) => {
                iterate_items(other).any(|item| item == value)
            }
            (_, Value::Array(_)) => false,
            _ => other[value] != Value::Undefined,
        };
        if (self.builtin.name, self.argument_index) == (MEMBER, 1) {
            let converted = list_conversions(other);
            let items = || iterate_items(argument);
            let has_converted = items().any(|item| converted.contains(item))
                || items().any(|item| {
                    get_type_name(item) != get_type_name(other)
                        && list_conversions(item).contains(other)
                });
            return (has_converted && !items().any(|item| item == other))
                .then(|| format!("items of {}", describe(other)));
        }
        let converted = list_conversions(argument).into_iter().find(matches_other)?;
        (!matches_other(argument)).then(|| describe(&converted))
    }
}

pub fn is_ordering(name: &str) -> bool {
    matches!(name, "lt" | "lte" | "gt" | "gte")
}

pub fn find_comparison(name: &str) -> Option<&'static Builtin> {
    let is_comparison =
        is_ordering(name) || matches!(name, EQUAL | NOT_EQUAL | MEMBER | builtins::GET);
    builtins::find(name).filter(|_| is_comparison)
}

/// Parses a number with the spaces and digit separators that some servers and people use.
fn parse_loosely(text: &str) -> Option<f64> {
    let text =
        Some(text.trim()).filter(|text| text.starts_with(|c| "+-.0123456789".contains(c)))?;
    text.replace(['_', ','], "").parse().ok()
}

/// Returns the scalars of other types that a server may convert `value` to.
fn list_conversions(value: &Value) -> Vec<Value> {
    let to_boolean = |text: &str| {
        let is_among = |words: [&str; 6]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
        let is_true = is_among(["1", "true", "yes", "on", "t", "y"]);
        (is_true || is_among(["0", "false", "no", "off", "f", "n"])).then_some(Value::from(is_true))
    };
    let conversions = match value {
        Value::String(text) => {
            let number = parse_loosely(text).and_then(|_| {
                parse_number(&text.trim().replace(['_', ','], ""), &mut NumberSpellings::default())
            });
            [number, to_boolean(text.trim())]
        }
        Value::Number(_) => {
            let text = format_number(value);
            [text.as_deref().and_then(to_boolean), text.map(Value::from)]
        }
        Value::Bool(flag) => [Some(i64::from(*flag).into()), Some(flag.to_string().into())],
        _ => [None, None],
    };
    conversions.into_iter().flatten().collect()
}
