//! The arithmetic of OPA: Go's `big.Float` with a 64-bit mantissa, rounded to nearest even.

use num_bigint::{BigInt, Sign};

use super::number::{Decimal, power_of_ten};

/// `mantissa * 2^exponent`, where `mantissa` is zero or has exactly `PRECISION` bits.
#[derive(Clone)]
pub struct BigFloat {
    mantissa: BigInt,
    exponent: i64,
}

impl BigFloat {
    pub fn from_decimal(decimal: &Decimal) -> Self {
        let (numerator, denominator) = decimal.to_ratio();
        Self::round_ratio(&numerator, &denominator, 0)
    }

    pub fn from_integer(integer: &BigInt) -> Self {
        Self::round_ratio(integer, &BigInt::from(1), 0)
    }

    /// Rounds `numerator / denominator * 2^exponent`. `denominator` must not be zero.
    fn round_ratio(numerator: &BigInt, denominator: &BigInt, exponent: i64) -> Self {
        if numerator.sign() == Sign::NoSign {
            return Self { mantissa: BigInt::ZERO, exponent: 0 };
        }
        let shift = (PRECISION + 2 + denominator.bits()).saturating_sub(numerator.bits());
        let scaled = numerator.magnitude() << shift;
        let quotient = &scaled / denominator.magnitude();
        let is_inexact = &quotient * denominator.magnitude() != scaled;
        let mut excess_bits = quotient.bits() - PRECISION;
        let is_above_half = is_inexact || quotient.trailing_zeros() < Some(excess_bits - 1);
        let rounds_up =
            quotient.bit(excess_bits - 1) && (is_above_half || quotient.bit(excess_bits));
        let mut magnitude = (quotient >> excess_bits) + u32::from(rounds_up);
        if magnitude.bits() > PRECISION {
            magnitude >>= 1;
            excess_bits += 1;
        }
        let mantissa = BigInt::from_biguint(numerator.sign() * denominator.sign(), magnitude);
        Self { mantissa, exponent: exponent + excess_bits as i64 - shift as i64 }
    }

    pub fn is_negative(&self) -> bool {
        self.mantissa.sign() == Sign::Minus
    }

    pub fn negate(&self) -> Self {
        Self { mantissa: -&self.mantissa, exponent: self.exponent }
    }

    pub fn add(&self, other: &Self) -> Self {
        let exponent = self.exponent.min(other.exponent);
        let align = |float: &Self| &float.mantissa << (float.exponent - exponent);
        Self::round_ratio(&(align(self) + align(other)), &BigInt::from(1), exponent)
    }

    pub fn multiply(&self, other: &Self) -> Self {
        let product = &self.mantissa * &other.mantissa;
        Self::round_ratio(&product, &BigInt::from(1), self.exponent + other.exponent)
    }

    pub fn divide(&self, divisor: &Self) -> Option<Self> {
        (divisor.mantissa.sign() != Sign::NoSign).then(|| {
            Self::round_ratio(&self.mantissa, &divisor.mantissa, self.exponent - divisor.exponent)
        })
    }

    pub fn is_in_range(&self) -> bool {
        self.exponent.abs() <= MAX_EXPONENT
    }

    pub fn is_integer(&self) -> bool {
        self.mantissa.trailing_zeros().is_none_or(|zeros| zeros as i64 + self.exponent >= 0)
    }

    /// Rounds toward zero.
    pub fn truncate(&self) -> BigInt {
        let shift = self.exponent.unsigned_abs();
        let magnitude = self.mantissa.magnitude();
        let magnitude = if self.exponent < 0 { magnitude >> shift } else { magnitude << shift };
        BigInt::from_biguint(self.mantissa.sign(), magnitude)
    }

    /// Returns the shortest decimal within half a unit in the last place, as Go selects it.
    pub fn to_decimal(&self) -> Option<Decimal> {
        if self.mantissa.sign() == Sign::NoSign {
            return Decimal::parse("0");
        }
        let half_unit_exponent =
            i32::try_from(self.exponent - 1).ok().filter(|_| self.is_in_range())?;
        // All three are scaled to integers, by `10^-decimal_exponent`.
        let decimal_exponent = half_unit_exponent.min(0);
        let half_unit = match half_unit_exponent {
            0.. => BigInt::from(1) << half_unit_exponent,
            _ => power_of_ten(half_unit_exponent) >> half_unit_exponent.unsigned_abs(),
        };
        let exact: BigInt = BigInt::from(self.mantissa.magnitude().clone()) * 2 * &half_unit;
        let (lower, upper) = ((&exact - &half_unit).to_string(), (&exact + &half_unit).to_string());
        let exact = exact.to_string();
        let [lower, digits, upper] =
            [&lower, &exact, &upper].map(|text| text.trim_end_matches('0').as_bytes());
        let (length, rounds_up) = find_shortest(lower, digits, upper, !self.mantissa.bit(0));
        let kept: BigInt = exact.get(..length)?.parse::<BigInt>().ok()? + u32::from(rounds_up);
        let sign = if self.is_negative() { "-" } else { "" };
        Decimal::parse(&format!(
            "{sign}{kept}e{}",
            decimal_exponent + (exact.len() - length) as i32
        ))
    }
}

/// Returns how many of `digits` to keep, and whether to increment the last one, so that the result
/// lies between `lower` and `upper`. The bounds themselves are allowed if `is_inclusive`.
fn find_shortest(lower: &[u8], digits: &[u8], upper: &[u8], is_inclusive: bool) -> (usize, bool) {
    for (index, &digit) in digits.iter().enumerate() {
        let length = index + 1;
        let [low, high] = [lower, upper].map(|bound| bound.get(index).copied().unwrap_or(b'0'));
        let can_truncate = low != digit || is_inclusive && length == lower.len();
        let can_increment =
            digit != high && (is_inclusive || digit + 1 < high || length < upper.len());
        let is_nearer_up = match digits.get(length..).unwrap_or_default() {
            [] => false,
            [b'5'] => digit % 2 == 1,
            [next, ..] => *next >= b'5',
        };
        if can_truncate || can_increment {
            return (
                length,
                can_increment && length < digits.len() && (!can_truncate || is_nearer_up),
            );
        }
    }
    (digits.len(), false)
}

const PRECISION: u64 = 64;
const MAX_EXPONENT: i64 = 4000;
