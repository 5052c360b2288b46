//! `sprintf` and `json.marshal`, with the text that Go produces.

use std::fmt::Write;

use regorus::Value;

use super::{Builtin, TEMPLATE_STRING, builtin, delegated};
use crate::base::crypto::hex;
use crate::policy::rego::context::with_context;
use crate::policy::rego::number::{
    Decimal, as_big_integer, format_number, format_spelled, is_float, is_wide,
};
use crate::policy::rego::value::{as_str, iterate_fields, sort_fields, sort_items};

pub const BUILTINS: &[Builtin] = &[
    builtin("sprintf", 2, sprintf),
    builtin(TEMPLATE_STRING, 1, interpolate),
    builtin("json.marshal", 1, |arguments| Some(marshal(arguments.first()?)?.into())),
    builtin("json.marshal_with_options", 2, marshal_with_options),
];

/// Returns `None` if the text that OPA holds for `number` is not known.
fn get_number_text(number: &Value) -> Option<String> {
    format_spelled(number).filter(|_| !with_context(|context| context.is_irregular(number)))
}

fn list_in_order(collection: &Value) -> Vec<&Value> {
    match collection {
        Value::Array(items) => items.iter().collect(),
        _ => sort_items(collection),
    }
}

pub fn marshal(value: &Value) -> Option<String> {
    let mut output = String::new();
    write_json(value, None, 0, &mut output)?;
    Some(output)
}

fn marshal_with_options(arguments: &[Value]) -> Option<Value> {
    let [value, options @ Value::Object(fields)] = arguments else { return None };
    let (mut prefix, mut indent, mut is_pretty) = ("", "\t", !fields.is_empty());
    for (key, option) in iterate_fields(options) {
        match as_str(key)? {
            "prefix" => prefix = as_str(option)?,
            "indent" => indent = as_str(option)?,
            "pretty" => is_pretty = *option.as_bool().ok()?,
            _ => return None,
        }
    }
    let mut output = if is_pretty { prefix.to_owned() } else { String::new() };
    write_json(value, is_pretty.then_some((prefix, indent)), 0, &mut output)?;
    Some(output.into())
}

/// `layout` is the prefix and the indentation of each line, or `None` for compact text.
fn write_json(
    value: &Value,
    layout: Option<(&str, &str)>,
    depth: usize,
    output: &mut String,
) -> Option<()> {
    let (brackets, members): (_, Vec<_>) = match value {
        Value::Number(_) => return output.write_str(&get_number_text(value)?).ok(),
        Value::String(text) => return write_json_string(text, output),
        Value::Array(_) | Value::Set(_) => {
            (['[', ']'], list_in_order(value).into_iter().map(|item| (None, item)).collect())
        }
        Value::Object(_) => {
            let fields =
                iterate_fields(value).map(|(key, field)| Some((Some(as_str(key)?), field)));
            (['{', '}'], fields.collect::<Option<_>>()?)
        }
        _ => return write!(output, "{value}").ok(),
    };
    let start_line = |depth, output: &mut String| {
        output.extend(layout.map(|(prefix, indent)| format!("\n{prefix}{}", indent.repeat(depth))));
    };
    output.push(brackets[0]);
    for (index, (key, member)) in members.iter().enumerate() {
        output.extend((index > 0).then_some(','));
        start_line(depth + 1, output);
        if let Some(key) = key {
            write_json_string(key, output)?;
            output.push_str(if layout.is_some() { ": " } else { ":" });
        }
        write_json(member, layout, depth + 1, output)?;
    }
    if !members.is_empty() {
        start_line(depth, output);
    }
    output.write_char(brackets[1]).ok()
}

/// Go also escapes the characters that are special in HTML and JavaScript.
fn write_json_string(text: &str, output: &mut String) -> Option<()> {
    for character in serde_json::to_string(text).ok()?.chars() {
        match character {
            '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => {
                write!(output, "\\u{:04x}", u32::from(character)).ok()?;
            }
            _ => output.push(character),
        }
    }
    Some(())
}

/// Returns `value` as Rego source text.
fn format_term(value: &Value) -> Option<String> {
    let format_items = || {
        let items = list_in_order(value).into_iter().map(format_term);
        Some(items.collect::<Option<Vec<_>>>()?.join(", "))
    };
    Some(match value {
        Value::Number(_) => get_number_text(value)?,
        Value::String(_) => quote(value)?,
        Value::Array(_) => format!("[{}]", format_items()?),
        Value::Set(members) if members.is_empty() => "set()".to_owned(),
        Value::Set(_) => format!("{{{}}}", format_items()?),
        Value::Object(_) => {
            let fields = sort_fields(value).into_iter().map(|(key, field)| {
                Some(format!("{}: {}", format_term(key)?, format_term(field)?))
            });
            format!("{{{}}}", fields.collect::<Option<Vec<_>>>()?.join(", "))
        }
        _ => value.to_string(),
    })
}

/// Go's `strconv.Quote`.
fn quote(operand: &Value) -> Option<String> {
    let result = delegated::call("sprintf", &["%q".into(), vec![operand.clone()].into()])?;
    as_str(&result).map(str::to_owned)
}

/// The argument has the literal parts of a template string, and a set for each expression.
fn interpolate(arguments: &[Value]) -> Option<Value> {
    let format_part = |part: &Value| {
        let value = match part {
            Value::Set(values) if values.len() > 1 => return None,
            Value::Set(values) => values.first(),
            literal => Some(literal),
        };
        match value {
            None => Some("<undefined>".to_owned()),
            Some(Value::String(text)) => Some(text.to_string()),
            Some(other) => format_term(other),
        }
    };
    Some(
        arguments
            .first()?
            .as_array()
            .ok()?
            .iter()
            .map(format_part)
            .collect::<Option<String>>()?
            .into(),
    )
}

/// A value as OPA passes it to Go's `fmt`.
struct Operand {
    go_type: &'static str,
    value: Value,
    /// The result of `%v`.
    text: String,
}

impl Operand {
    fn new(value: &Value) -> Option<Self> {
        let (go_type, text) = match value {
            Value::String(text) => ("string", text.to_string()),
            Value::Number(_) if is_float(value) || is_wide(value) => {
                let double: f64 = format_number(value)?.parse().ok()?;
                // The sign of a zero is not kept.
                if double == 0.0 {
                    get_number_text(value)?;
                }
                let text = format_double(double)?;
                return Some(Self { go_type: "float64", value: double.into(), text });
            }
            // Written with a point or an exponent, a larger integer would be a double.
            Value::Number(_) if value.as_f64().is_err() => {
                let go_type = if value.as_i64().is_ok() { "int" } else { "big.Int" };
                (go_type, get_number_text(value)?)
            }
            Value::Number(_) => ("int", format_number(value)?),
            _ => ("string", format_term(value)?),
        };
        let value = if go_type == "string" { text.as_str().into() } else { value.clone() };
        Some(Self { go_type, value, text })
    }

    /// `options` are the flags, width and precision.
    fn format(&self, options: &str, verb: char) -> Option<String> {
        let Self { go_type, value, text } = self;
        let (flags, sizes) =
            options.split_at(options.find(|c| !"+- 0".contains(c)).unwrap_or(options.len()));
        let parse_size = |digits: &str| format!("0{digits}").parse::<u16>().ok().map(usize::from);
        let (width, precision) = match sizes.split_once('.') {
            Some((width, precision)) => (parse_size(width)?, Some(parse_size(precision)?)),
            None => (parse_size(sizes)?, None),
        };
        let format_radix = |radix| Some(as_big_integer(value)?.to_str_radix(radix));
        let has_sign_flag = flags.contains(['+', ' ']);
        let body = match (*go_type, verb, precision) {
            ("string", 'd' | 'f' | 't', _)
            | ("int", 's' | 'f' | 't', _)
            | ("float64", 's' | 'd' | 't', _) => {
                return Some(format!("%!{verb}({go_type}={})", self.format(options, 'v')?));
            }
            (_, 'v' | 's' | 'q', _) if has_sign_flag => return None,
            ("string", 's' | 'v', _) => {
                text.chars().take(precision.unwrap_or(usize::MAX)).collect()
            }
            ("string", 'q', None) => quote(value)?,
            ("string", 'x', None) if !has_sign_flag => hex(text.bytes()),
            ("float64", 'v' | 'g', None) | ("int" | "big.Int", 'v' | 'd', None) => text.clone(),
            ("float64", 'f', _) => format!("{:.*}", precision.unwrap_or(6), value.as_f64().ok()?),
            ("float64", 'e', _) => {
                pad_exponent(&format!("{:.*e}", precision.unwrap_or(6), value.as_f64().ok()?))?
            }
            ("int", 'v' | 'd', Some(digit_count @ 1..))
                if !text.starts_with('-') && !flags.contains('0') =>
            {
                format!("{text:0>digit_count$}")
            }
            ("int" | "big.Int", 'b', None) => format_radix(2)?,
            ("int" | "big.Int", 'o', None) => format_radix(8)?,
            ("int" | "big.Int", 'x', None) => format_radix(16)?,
            ("int" | "big.Int", 'X', None) => format_radix(16)?.to_uppercase(),
            _ => return None,
        };
        let (sign, digits) = match body.strip_prefix('-') {
            Some(digits) if *go_type != "string" => ("-", digits),
            _ if flags.contains('+') => ("+", &*body),
            _ => (if has_sign_flag { " " } else { "" }, &*body),
        };
        let width = width.saturating_sub(sign.len());
        Some(if flags.contains('-') {
            format!("{sign}{digits:<width$}")
        } else if flags.contains('0') {
            format!("{sign}{digits:0>width$}")
        } else {
            format!("{:>1$}", [sign, digits].concat(), width + sign.len())
        })
    }
}

/// Go writes an exponent with a sign and at least two digits.
fn pad_exponent(scientific: &str) -> Option<String> {
    let (mantissa, exponent) = scientific.split_once('e')?;
    Some(format!("{mantissa}e{:+03}", exponent.parse::<i32>().ok()?))
}

/// Go's `%v`: the shortest digits, with an exponent outside `1e-4..1e6`.
fn format_double(double: f64) -> Option<String> {
    let exponent = Decimal::parse(&double.to_string())?.get_magnitude();
    if (-4..MAX_POSITIONAL_EXPONENT).contains(&exponent) {
        return Some(double.to_string());
    }
    pad_exponent(&format!("{double:e}"))
}

fn sprintf(arguments: &[Value]) -> Option<Value> {
    let [Value::String(template), Value::Array(operands)] = arguments else { return None };
    let (mut output, mut rest) = (String::new(), &**template);
    let (mut next_index, mut has_explicit_index) = (0, false);
    while let Some((literal, directive)) = rest.split_once('%') {
        output += literal;
        let (options, mut tail) =
            directive.split_at(directive.find(|c| !"+- .0123456789".contains(c))?);
        if let Some((index, after)) = tail.strip_prefix('[').and_then(|tail| tail.split_once(']')) {
            let index = index.parse::<usize>().ok().filter(|index| *index <= operands.len())?;
            (next_index, has_explicit_index, tail) = (index.checked_sub(1)?, true, after);
        }
        let mut characters = tail.chars();
        match (characters.next()?, operands.get(next_index)) {
            ('%', _) if options.is_empty() => output.push('%'),
            (verb @ ('a'..='z' | 'A'..='Z'), None) if options.is_empty() => {
                write!(output, "%!{verb}(MISSING)").ok()?;
            }
            (verb, operand) => {
                output += &Operand::new(operand?)?.format(options, verb)?;
                next_index += 1;
            }
        }
        rest = characters.as_str();
    }
    output += rest;
    if next_index < operands.len() && !has_explicit_index {
        let unused = operands.iter().skip(next_index).map(|operand| {
            let operand = Operand::new(operand).filter(|operand| operand.go_type != "big.Int")?;
            Some(format!("{}={}", operand.go_type, operand.text))
        });
        write!(output, "%!(EXTRA {})", unused.collect::<Option<Vec<_>>>()?.join(", ")).ok()?;
    }
    Some(output.into())
}

const MAX_POSITIONAL_EXPONENT: i32 = 6;
