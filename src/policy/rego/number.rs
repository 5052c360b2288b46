//! OPA's numbers, stored in regorus values.
//!
//! OPA keeps a number as its decimal text, and compares numbers exactly. Here each number has one
//! of three representations, so that equal numbers are equal values:
//!
//! - An integer is exact. One written with a point or an exponent (`1.0`) is a float, since OPA
//!   does not accept it as an index.
//! - A fraction that is the shortest text of a double is that double.
//! - Any other fraction, such as `1 / 3`, is wide: its text is packed into an integer above the
//!   supported range. Only this module can read it.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::mem::discriminant;

use num_bigint::{BigInt, Sign};
use regorus::Value;

/// The numbers that were written in a form other than that of [`format_number`], such as `1.50`.
/// OPA would reproduce that form, so a builtin that prints one of them fails.
#[derive(Clone, Default)]
pub struct NumberSpellings(BTreeSet<Value>);

impl NumberSpellings {
    pub fn is_irregular(&self, number: &Value) -> bool {
        self.0.contains(number)
    }

    pub fn mark_irregular(&mut self, number: &Value) {
        self.0.insert(number.clone());
    }
}

/// `digits * 10^exponent`, where `digits` does not end in a zero.
#[derive(Clone, PartialEq, Eq)]
pub struct Decimal {
    pub digits: BigInt,
    pub exponent: i32,
}

impl Decimal {
    /// Accepts an optional sign, digits with an optional point, and an optional exponent.
    pub fn parse(text: &str) -> Option<Self> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let digits = [whole, fraction].concat();
        let is_valid = (1..=MAX_DIGITS).contains(&digits.len())
            && digits.bytes().all(|byte| byte.is_ascii_digit());
        let exponent = i32::from(exponent.parse::<i16>().ok().filter(|_| is_valid)?);
        let significant = digits.trim_end_matches('0');
        let Ok(magnitude) = significant.parse::<BigInt>() else {
            return Some(Self { digits: BigInt::ZERO, exponent: 0 });
        };
        let exponent = exponent + whole.len() as i32 - significant.len() as i32;
        let digits = if mantissa.starts_with('-') { -magnitude } else { magnitude };
        (significant.len() + exponent.unsigned_abs() as usize <= MAX_DIGITS)
            .then_some(Self { digits, exponent })
    }

    pub fn from_value(number: &Value) -> Option<Self> {
        Self::parse(&format_number(number)?)
    }

    pub fn to_value(&self) -> Value {
        if self.exponent >= 0 {
            return Value::Number((&self.digits * power_of_ten(self.exponent)).into());
        }
        let text = self.to_string();
        match text.parse::<f64>() {
            Ok(double) if double.to_string() == text => double.into(),
            _ => {
                let packed = BigInt::from_bytes_be(Sign::Plus, text.as_bytes()) << WIDE_SHIFT;
                Value::Number(packed.into())
            }
        }
    }

    /// Returns the numerator and the positive denominator.
    pub fn to_ratio(&self) -> (BigInt, BigInt) {
        (&self.digits * power_of_ten(self.exponent.max(0)), power_of_ten(-self.exponent.min(0)))
    }

    /// The exponent in scientific notation.
    pub fn get_magnitude(&self) -> i32 {
        self.digits.magnitude().to_string().len() as i32 - 1 + self.exponent
    }
}

impl std::fmt::Display for Decimal {
    /// Positional notation.
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let scale = self.exponent.unsigned_abs() as usize;
        if self.exponent >= 0 {
            return write!(formatter, "{}{}", self.digits, "0".repeat(scale));
        }
        let sign = if self.digits.sign() == Sign::Minus { "-" } else { "" };
        let padded = format!("{:0>width$}", self.digits.magnitude().to_string(), width = scale + 1);
        let (whole, fraction) = padded.split_at(padded.len() - scale);
        write!(formatter, "{sign}{whole}.{fraction}")
    }
}

pub fn power_of_ten(exponent: i32) -> BigInt {
    BigInt::from(10).pow(exponent.unsigned_abs())
}

/// Parses a number of a policy. Returns `None` if it is malformed or out of range.
pub fn parse_number(text: &str, spellings: &mut NumberSpellings) -> Option<Value> {
    if let Ok(integer) = text.parse::<i64>() {
        let value = Value::from(integer);
        if text.starts_with(['+', '0']) && text != "0" || text.starts_with("-0") {
            spellings.mark_irregular(&value);
        }
        return Some(value);
    }
    if let Ok(double) = text.parse::<f64>()
        && double.fract() != 0.0
        && double.is_finite()
        && double.to_string() == text
    {
        return Some(double.into());
    }
    let mut value = Decimal::parse(text)?.to_value();
    let is_irregular = if let Ok(double) = value.as_f64() {
        value = double.into();
        format_spelled(&value)? != text
    } else {
        format_number(&value)? != text
    };
    // OPA compares two fractions with trailing zeros as doubles.
    if is_wide(&value) && text.ends_with('0') {
        return None;
    }
    if is_irregular {
        spellings.mark_irregular(&value);
    }
    Some(value)
}

/// Parses a number that a caller may have sent. It also rejects a fraction that a server would
/// round to another number: `100.00000000000000001` must not differ from a blocked `100`.
pub fn parse_input_number(text: &str, spellings: &mut NumberSpellings) -> Option<Value> {
    let value = parse_number(text, spellings)?;
    if !is_wide(&value) {
        return Some(value);
    }
    let digit_count = Decimal::from_value(&value)?.digits.magnitude().to_string().len();
    (digit_count <= DOUBLE_DIGITS && text.parse::<f64>().ok()?.fract() != 0.0).then_some(value)
}

/// Returns the number in positional notation, with no trailing zeros.
pub fn format_number(number: &Value) -> Option<String> {
    if let Ok(double) = number.as_f64() {
        return Some((double + 0.0).to_string());
    }
    let integer = number.as_number().ok()?.as_big()?;
    if integer.bits() <= WIDE_SHIFT {
        return Some(integer.to_string());
    }
    String::from_utf8((&*integer >> WIDE_SHIFT).to_bytes_be().1).ok()
}

/// Like [`format_number`], but an integer that is a float ends in `.0`.
pub fn format_spelled(number: &Value) -> Option<String> {
    let text = format_number(number)?;
    Some(if is_float(number) && !text.contains('.') { text + ".0" } else { text })
}

pub fn is_float(value: &Value) -> bool {
    match (value, &Value::from(0.5)) {
        (Value::Number(number), Value::Number(float)) => {
            discriminant(number) == discriminant(float)
        }
        _ => false,
    }
}

pub fn is_wide(value: &Value) -> bool {
    let Value::Number(number) = value else { return false };
    !is_float(value)
        && number.as_i64().is_none()
        && number.as_big().is_some_and(|integer| integer.bits() > WIDE_SHIFT)
}

/// Returns a number that OPA accepts as an index or a count.
pub fn as_integer(value: &Value) -> Option<i64> {
    let Value::Number(number) = value else { return None };
    number.as_i64().filter(|_| !is_float(value))
}

/// Returns any number without a fractional part.
pub fn as_big_integer(value: &Value) -> Option<BigInt> {
    Some((*value.as_number().ok().filter(|_| !is_wide(value))?.as_big()?).clone())
}

/// Returns `None` if `integer` is out of range.
pub fn from_big_integer(integer: BigInt) -> Option<Value> {
    (integer.bits() <= 3 * MAX_DIGITS as u64).then(|| Value::Number(integer.into()))
}

pub fn compare(left: &Value, right: &Value) -> Ordering {
    let to_ratio = |number| Some(Decimal::from_value(number)?.to_ratio());
    if (is_wide(left) || is_wide(right))
        && let Some((left, right)) = to_ratio(left).zip(to_ratio(right))
    {
        return (left.0 * right.1).cmp(&(right.0 * left.1));
    }
    left.cmp(right)
}

/// The most digits of a number in positional notation.
const MAX_DIGITS: usize = 1200;
/// More bits than any integer of `MAX_DIGITS` digits has.
const WIDE_SHIFT: u64 = 4096;
const DOUBLE_DIGITS: usize = 17;
