//! Arithmetic, rounding, bitwise operations and units.

use num_bigint::{BigInt, Sign};
use regorus::Value;

use super::{Builtin, as_strings, builtin, delegated, memoize};
use crate::policy::rego::big_float::BigFloat;
use crate::policy::rego::context::with_context;
use crate::policy::rego::number::{
    Decimal, as_big_integer, as_integer, from_big_integer, is_float, parse_input_number,
    parse_number, power_of_ten,
};
use crate::policy::rego::value::{as_sequence, as_str, sort_items};

pub const BUILTINS: &[Builtin] = &[
    builtin("plus", 2, |arguments| {
        let sum = calculate(arguments, i64::checked_add, |a, b| Some(a.add(b)))?;
        check_integer_result(sum, arguments.iter(), |a, b| a + b)
    }),
    builtin("minus", 2, |arguments| {
        if let [Value::Set(left), Value::Set(right)] = arguments {
            return Some(left.difference(right).into_value());
        }
        let difference = calculate(arguments, i64::checked_sub, |a, b| Some(a.add(&b.negate())))?;
        check_integer_result(difference, arguments.iter(), |a, b| a - b)
    }),
    builtin("mul", 2, |arguments| {
        let product = calculate(arguments, i64::checked_mul, |a, b| Some(a.multiply(b)))?;
        check_integer_result(product, arguments.iter(), |a, b| a * b)
    }),
    builtin("div", 2, |arguments| {
        let divide_exactly = |a: i64, b| a.checked_div(b).filter(|_| a % b == 0);
        calculate(arguments, divide_exactly, BigFloat::divide)
    }),
    builtin("rem", 2, |arguments| {
        combine_integers(arguments, |a, b| (b.sign() != Sign::NoSign).then(|| a % b))
    }),
    builtin("abs", 1, |arguments| {
        let float = to_float(arguments.first()?)?;
        from_float(&if float.is_negative() { float.negate() } else { float })
    }),
    builtin("round", 1, |arguments| {
        round(arguments, |float| {
            let half = BigFloat::from_decimal(&Decimal::parse("0.5")?);
            Some(float.add(&if float.is_negative() { half.negate() } else { half }).truncate())
        })
    }),
    builtin("ceil", 1, |arguments| {
        round(arguments, |x| Some(x.truncate() + u8::from(!x.is_negative() && !x.is_integer())))
    }),
    builtin("floor", 1, |arguments| {
        round(arguments, |x| Some(x.truncate() - u8::from(x.is_negative() && !x.is_integer())))
    }),
    builtin("sum", 1, |arguments| {
        // OPA 1.17 lets a sum of 64-bit integers overflow.
        let integers = as_sequence(arguments.first()?)?.map(as_integer).collect::<Option<Vec<_>>>();
        if let Some(integers) = integers {
            return Some(integers.into_iter().try_fold(0, i64::checked_add)?.into());
        }
        let sum = accumulate(arguments, 0, BigFloat::add)?;
        check_integer_result(sum, arguments.first().map(sort_items)?.into_iter(), |a, b| a + b)
    }),
    builtin("product", 1, |arguments| {
        let product = accumulate(arguments, 1, BigFloat::multiply)?;
        check_integer_result(product, arguments.first().map(sort_items)?.into_iter(), |a, b| a * b)
    }),
    builtin("to_number", 1, to_number),
    builtin("format_int", 2, format_integer),
    builtin("bits.and", 2, |arguments| combine_integers(arguments, |a, b| Some(a & b))),
    builtin("bits.or", 2, |arguments| combine_integers(arguments, |a, b| Some(a | b))),
    builtin("bits.xor", 2, |arguments| combine_integers(arguments, |a, b| Some(a ^ b))),
    builtin("bits.negate", 1, |arguments| from_big_integer(!to_integer(arguments.first()?)?)),
    builtin("bits.lsh", 2, |arguments| {
        combine_integers(arguments, |a, b| Some(a << u16::try_from(b).ok()?))
    }),
    builtin("bits.rsh", 2, |arguments| {
        combine_integers(arguments, |a, b| Some(a >> u16::try_from(b).ok()?))
    }),
    builtin("numbers.range", 2, |arguments| create_range(arguments, 1)),
    builtin("numbers.range_step", 3, |arguments| {
        create_range(arguments, as_integer(arguments.get(2)?).filter(|step| *step > 0)?)
    }),
    builtin("rand.intn", 2, |arguments| {
        let limit = as_integer(arguments.get(1)?)?.checked_abs()?;
        let arguments = [arguments.first()?.clone(), limit.into()];
        memoize("rand.intn", &arguments, || delegated::call("rand.intn", &arguments))
    }),
    builtin("units.parse", 1, parse_unit),
    builtin("units.parse_bytes", 1, parse_bytes),
];

fn to_float(number: &Value) -> Option<BigFloat> {
    Some(BigFloat::from_decimal(&Decimal::from_value(number)?))
}

fn from_float(float: &BigFloat) -> Option<Value> {
    let decimal = float.to_decimal()?;
    let result = decimal.to_value();
    // OPA writes these with an exponent.
    if decimal.exponent < 0 && !(-4..6).contains(&decimal.get_magnitude()) {
        with_context(|context| context.spellings.mark_irregular(&result));
    }
    Some(result)
}

/// Beyond 64 bits, the result depends on the version of OPA and on how the number is written.
fn to_integer(number: &Value) -> Option<BigInt> {
    as_big_integer(number).filter(|integer| integer.bits() <= 64)
}

fn calculate(
    arguments: &[Value],
    on_integers: fn(i64, i64) -> Option<i64>,
    on_floats: fn(&BigFloat, &BigFloat) -> Option<BigFloat>,
) -> Option<Value> {
    let [left, right] = arguments else { return None };
    // A product or a quotient of these is `-0` in OPA.
    let zero = Value::from(0_i64);
    if *left.max(right) == zero && left != right {
        with_context(|context| context.spellings.mark_irregular(&zero));
    }
    if let Some((left, right)) = as_integer(left).zip(as_integer(right))
        && let Some(result) = on_integers(left, right)
    {
        return Some(result.into());
    }
    from_float(&on_floats(&to_float(left)?, &to_float(right)?)?)
}

/// OPA 1.17 rounds integer arithmetic to 64 bits, and later versions do not. Returns `None` if
/// that matters for `result`, unless an operand is itself written with an exponent.
fn check_integer_result<'v>(
    result: Value,
    operands: impl Iterator<Item = &'v Value> + Clone,
    combine: fn(BigInt, BigInt) -> BigInt,
) -> Option<Value> {
    let is_small = |number: &Value| number.as_i64().is_ok() || is_float(number);
    if is_small(&result) && operands.clone().all(is_small) {
        return Some(result);
    }
    let to_plain_integer = |number| {
        as_big_integer(number).filter(|_| !with_context(|context| context.is_irregular(number)))
    };
    let exact = operands
        .map(to_plain_integer)
        .collect::<Option<Vec<_>>>()
        .and_then(|integers| integers.into_iter().reduce(combine));
    (exact.is_none() || exact == as_big_integer(&result)).then_some(result)
}

fn accumulate(
    arguments: &[Value],
    identity: i64,
    on_floats: fn(&BigFloat, &BigFloat) -> BigFloat,
) -> Option<Value> {
    let collection = arguments.first()?;
    as_sequence(collection).map(drop)?;
    let items = match collection {
        Value::Array(items) => items.iter().collect(),
        _ => sort_items(collection),
    };
    let add_float =
        |total, item| Some(on_floats(&total, &to_float(item)?)).filter(BigFloat::is_in_range);
    from_float(&items.into_iter().try_fold(BigFloat::from_integer(&identity.into()), add_float)?)
}

fn round(arguments: &[Value], to_integer: fn(&BigFloat) -> Option<BigInt>) -> Option<Value> {
    let number = arguments.first()?;
    if as_integer(number).is_some() {
        return Some(number.clone());
    }
    // OPA prints a larger result with another precision.
    from_big_integer(to_integer(&to_float(number)?).filter(|integer| integer.bits() < 64)?)
}

fn combine_integers(
    arguments: &[Value],
    combine: fn(BigInt, BigInt) -> Option<BigInt>,
) -> Option<Value> {
    let [left, right] = arguments else { return None };
    from_big_integer(combine(to_integer(left)?, to_integer(right)?)?)
}

fn to_number(arguments: &[Value]) -> Option<Value> {
    match arguments.first()? {
        Value::Null => Some(0_i64.into()),
        Value::Bool(flag) => Some(i64::from(*flag).into()),
        number @ Value::Number(_) => Some(number.clone()),
        Value::String(text) if text.parse().is_ok_and(f64::is_finite) => {
            with_context(|context| parse_input_number(text, &mut context.spellings))
        }
        _ => None,
    }
}

fn format_integer(arguments: &[Value]) -> Option<Value> {
    let [number, base] = arguments else { return None };
    let base = as_integer(base).filter(|base| matches!(base, 2 | 8 | 10 | 16))?;
    let integer = Some(to_float(number)?.truncate()).filter(|integer| integer.bits() <= 64)?;
    Some(integer.to_str_radix(base as u32).into())
}

fn create_range(arguments: &[Value], step: i64) -> Option<Value> {
    let [first, last] = [arguments.first()?, arguments.get(1)?].map(|bound| bound.as_i64().ok());
    let (first, last, step) = (first?, last?, usize::try_from(step).ok()?);
    let numbers: Vec<_> = match first <= last {
        true => (first..=last).step_by(step).map(Value::from).collect(),
        false => (last..=first).rev().step_by(step).map(Value::from).collect(),
    };
    Some(numbers.into())
}

/// Splits `1.5e3KiB` into its number and its unit. Quotes are ignored, as in OPA.
fn split_unit(text: &str) -> Option<(Decimal, String)> {
    let text = text.replace('"', "");
    let number = text.trim_end_matches(|character: char| character.is_ascii_alphabetic());
    Some((Decimal::parse(number)?, text.strip_prefix(number)?.to_owned()))
}

/// Returns the factor of a lowercase prefix such as `k` or `ki`.
fn get_unit_factor(unit: &str) -> Option<BigInt> {
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000), |prefix| (prefix, 1024));
    let power = ["", "k", "m", "g", "t", "p", "e"].iter().position(|known| *known == prefix)?;
    (unit != "i").then(|| BigInt::from(base).pow(power as u32))
}

fn parse_bytes(arguments: &[Value]) -> Option<Value> {
    let [text] = as_strings(arguments)?;
    let (amount, unit) = split_unit(&text.to_ascii_lowercase())?;
    let prefix = unit.strip_suffix('b').filter(|prefix| !prefix.is_empty()).unwrap_or(&unit);
    let factor = BigFloat::from_integer(&get_unit_factor(prefix)?);
    from_big_integer(BigFloat::from_decimal(&amount).multiply(&factor).truncate())
}

fn parse_unit(arguments: &[Value]) -> Option<Value> {
    const SCALE: i32 = 10;
    let (amount, unit) = split_unit(as_str(arguments.first()?)?)?;
    let (mut numerator, mut denominator) = amount.to_ratio();
    if unit == "m" {
        // The double that is nearest to 0.001.
        numerator *= 1_152_921_504_606_847_u64;
        denominator <<= 60;
    } else {
        numerator *= get_unit_factor(&unit.to_ascii_lowercase())?;
    }
    if (&numerator % &denominator).sign() == Sign::NoSign {
        return from_big_integer(numerator / denominator);
    }
    let sign = if numerator.sign() == Sign::Minus { "-" } else { "" };
    let doubled = numerator.magnitude() * power_of_ten(SCALE).magnitude() * 2_u8;
    let rounded = (doubled / denominator.magnitude() + 1_u8) / 2_u8;
    with_context(|context| {
        parse_number(&format!("{sign}{rounded}e-{SCALE}"), &mut context.spellings)
    })
}
