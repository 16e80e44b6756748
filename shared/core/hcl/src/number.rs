//! OpenTofu's numbers: binary floating point, each with a precision of its own, rounded to the nearest even.
//!
//! The precision shows. `1.1 * 3` has 155 digits, and `length(a) / length(b)` has 20.

use std::cmp::Ordering;

use num_bigint::{BigInt, BigUint, Sign};

use crate::{Error, Result};

/// Of a number that was written or parsed.
const PARSED_BITS: u64 = 512;
/// Of a count or an index.
const COUNTED_BITS: u64 = 64;
/// Up to here, OpenTofu reads a decimal exactly before it rounds.
const MAX_DECIMAL_EXPONENT: u64 = 240;
const MAX_BINARY_EXPONENT: u64 = 4096;

/// `mantissa` times 2 to the `exponent`. The mantissa is odd, or 0. Zero has a sign too.
#[derive(Clone, Debug)]
pub struct Number {
    is_negative: bool,
    mantissa: BigUint,
    exponent: i64,
    precision: u64,
}

/// The value 0.`digits` times 10 to the `point`, with no 0 at the end of its digits.
struct Decimal {
    digits: Vec<u8>,
    point: i64,
}

impl Decimal {
    fn of(mantissa: &BigUint, exponent: i64) -> Self {
        let places = (-exponent).max(0);
        let whole = (mantissa << exponent.max(0)) * BigUint::from(5_u8).pow(places as u32);
        let digits = whole.to_string().into_bytes();
        Self { point: digits.len() as i64 - places, digits }.cut(usize::MAX)
    }

    fn digit(&self, index: usize) -> u8 {
        self.digits.get(index).copied().unwrap_or(b'0')
    }

    fn cut(mut self, length: usize) -> Self {
        self.digits.truncate(length);
        while self.digits.pop_if(|digit| *digit == b'0').is_some() {}
        self
    }

    fn rounded_up(mut self, length: usize) -> Self {
        if length >= self.digits.len() {
            return self;
        }
        self.digits.truncate(length);
        while self.digits.pop_if(|digit| *digit == b'9').is_some() {}
        match self.digits.last_mut() {
            Some(last) => *last += 1,
            None => (self.digits, self.point) = (vec![b'1'], self.point + 1),
        }
        self
    }

    fn rounded(self, length: usize) -> Self {
        let is_tie = self.digit(length) == b'5' && length + 1 == self.digits.len();
        let goes_up = if is_tie { self.digit(length - 1) % 2 == 1 } else { self.digit(length) >= b'5' };
        if goes_up { self.rounded_up(length) } else { self.cut(length) }
    }

    fn plain(&self) -> String {
        let whole: String = (0..self.point.max(0)).map(|index| char::from(self.digit(index as usize))).collect();
        let zeros = "0".repeat((-self.point).max(0) as usize);
        let rest = String::from_utf8_lossy(self.digits.get(self.point.max(0) as usize..).unwrap_or_default());
        let whole = if whole.is_empty() { "0" } else { &whole };
        if rest.is_empty() { whole.to_owned() } else { format!("{whole}.{zeros}{rest}") }
    }

    /// With an exponent if that is below -4, or `largest` at least.
    fn general(&self, largest: i64) -> String {
        let exponent = self.point - 1;
        if self.digits.is_empty() || (-4..largest).contains(&exponent) {
            return self.plain();
        }
        format!("{}e{exponent:+03}", Self { digits: self.digits.clone(), point: 1 }.plain())
    }
}

impl Number {
    /// `has_more` says that the true value lies a little above the mantissa, which then has bits to spare.
    fn new(is_negative: bool, mut mantissa: BigUint, mut exponent: i64, precision: u64, has_more: bool) -> Self {
        if let excess @ 1.. = mantissa.bits().saturating_sub(precision) {
            let is_past_half = has_more || mantissa.trailing_zeros() < Some(excess - 1);
            let goes_up = mantissa.bit(excess - 1) && (is_past_half || mantissa.bit(excess));
            mantissa = (mantissa >> excess) + u8::from(goes_up);
            exponent += excess as i64;
        }
        match mantissa.trailing_zeros() {
            Some(zeros) => {
                Self { is_negative, mantissa: mantissa >> zeros, exponent: exponent + zeros as i64, precision }
            }
            None => Self { is_negative, mantissa, exponent: 0, precision },
        }
    }

    fn of_integer(integer: BigInt, exponent: i64, precision: u64) -> Self {
        let (sign, mantissa) = integer.into_parts();
        Self::new(sign == Sign::Minus, mantissa, exponent, precision, false)
    }

    fn quotient(is_negative: bool, above: &BigUint, below: &BigUint, exponent: i64, precision: u64) -> Self {
        let shift = precision + 2 + below.bits();
        let above = above << shift;
        Self::new(is_negative, &above / below, exponent - shift as i64, precision, (above % below).bits() > 0)
    }

    fn checked(self) -> Result<Self> {
        if self.exponent.unsigned_abs() > MAX_BINARY_EXPONENT {
            return Err(Error::unsupported("number that is so large or so small"));
        }
        Ok(self)
    }

    pub fn count(count: i64) -> Self {
        Self::of_integer(count.into(), 0, COUNTED_BITS)
    }

    pub fn parse(text: &str) -> Result<Self> {
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (digits, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let digits = [whole, fraction].concat();
        let is_decimal = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        let Some(exponent) = exponent.parse::<i32>().ok().filter(|_| is_decimal) else {
            let may_be_one = matches!(unsigned, "Inf" | "inf")
                || unsigned.starts_with(|first: char| first.is_ascii_digit()) && unsigned.contains(['p', 'P']);
            return Err(if may_be_one {
                Error::unsupported("number of this form")
            } else {
                Error::invalid("a number is needed")
            });
        };
        let exponent = i64::from(exponent) - fraction.len() as i64;
        if exponent.unsigned_abs() > MAX_DECIMAL_EXPONENT || digits.len() as u64 > 2 * MAX_DECIMAL_EXPONENT {
            return Err(Error::unsupported("number that is so large or so small"));
        }
        let ten_to = |power: i64| BigUint::from(10_u8).pow(power.max(0) as u32);
        let above = BigUint::parse_bytes(digits.as_bytes(), 10).unwrap_or_default() * ten_to(exponent);
        Ok(Self::quotient(text.starts_with('-'), &above, &ten_to(-exponent), 0, PARSED_BITS))
    }

    pub fn is_zero(&self) -> bool {
        self.mantissa.bits() == 0
    }

    /// Also for -0.
    pub fn has_minus(&self) -> bool {
        self.is_negative
    }

    /// As a multiple of 2 to this exponent, which is not above its own.
    fn scaled(&self, exponent: i64) -> BigInt {
        let sign = if self.is_negative { Sign::Minus } else { Sign::Plus };
        BigInt::from_biguint(sign, &self.mantissa << (self.exponent - exponent))
    }

    pub fn integer(&self) -> Option<BigInt> {
        (self.exponent >= 0).then(|| self.scaled(0))
    }

    pub fn whole(&self) -> Result<i64> {
        self.integer()
            .and_then(|integer| integer.try_into().ok())
            .ok_or_else(|| Error::invalid("a whole number is needed"))
    }

    pub fn negated(&self) -> Self {
        Self { is_negative: !self.is_negative, ..self.clone() }
    }

    pub fn abs(&self) -> Self {
        Self { is_negative: false, ..self.clone() }
    }

    pub fn floor(&self) -> Self {
        let exponent = self.exponent.min(0);
        Self::of_integer(self.scaled(exponent) >> -exponent, 0, self.precision)
    }

    pub fn ceil(&self) -> Self {
        let below = self.negated().floor();
        if below.is_zero() { below } else { below.negated() }
    }

    fn sum(&self, other: &Self, precision: u64) -> Self {
        let exponent = self.exponent.min(other.exponent);
        let sum = Self::of_integer(self.scaled(exponent) + other.scaled(exponent), exponent, precision);
        Self { is_negative: sum.is_negative || (self.is_negative && other.is_negative), ..sum }
    }

    fn product(&self, other: &Self, precision: u64) -> Self {
        let is_negative = self.is_negative != other.is_negative;
        Self::new(is_negative, &self.mantissa * &other.mantissa, self.exponent + other.exponent, precision, false)
    }

    pub fn plus(&self, other: &Self) -> Result<Self> {
        self.sum(other, self.precision.max(other.precision)).checked()
    }

    pub fn times(&self, other: &Self) -> Result<Self> {
        let product = self.product(other, PARSED_BITS);
        Self { precision: self.precision.max(other.precision).max(product.mantissa.bits()), ..product }.checked()
    }

    pub fn over(&self, other: &Self) -> Result<Self> {
        if other.is_zero() {
            return Err(Error { message: "it divides by zero".into(), ..Error::unsupported("") });
        }
        let (is_negative, precision) = (self.is_negative != other.is_negative, self.precision.max(other.precision));
        Self::quotient(is_negative, &self.mantissa, &other.mantissa, self.exponent - other.exponent, precision)
            .checked()
    }

    pub fn modulo(&self, other: &Self) -> Result<Self> {
        if other.is_zero() {
            return Ok(self.clone());
        }
        let ratio = self.over(other)?;
        let times = if ratio.is_negative { ratio.ceil() } else { ratio.floor() };
        let times = Self::of_integer(times.scaled(0), 0, self.precision);
        self.sum(&other.product(&times, self.precision).negated(), self.precision).checked()
    }

    pub fn compare(&self, other: &Self) -> Ordering {
        let exponent = self.exponent.min(other.exponent);
        self.scaled(exponent).cmp(&other.scaled(exponent))
    }

    /// Two fractions are equal if they are written alike, whatever their precision.
    pub fn equals(&self, other: &Self) -> bool {
        match (self.integer(), other.integer()) {
            (None, None) => self.to_string() == other.to_string(),
            (own, others) => own == others,
        }
    }

    /// The fewest digits that no neighbour of this precision has too.
    fn shortest(&self) -> Decimal {
        if self.is_zero() {
            return Decimal { digits: Vec::new(), point: 0 };
        }
        // Its last bit is then half a step.
        let shift = self.precision + 1 - self.mantissa.bits();
        let (wide, exponent) = (&self.mantissa << shift, self.exponent - shift as i64);
        let [lower, own, upper] = [&wide - 1_u8, wide.clone(), &wide + 1_u8].map(|it| Decimal::of(&it, exponent));
        let takes_ties = !wide.bit(1);
        for index in 0..own.digits.len() {
            let (low, digit, high) = (lower.digit(index), own.digit(index), upper.digit(index));
            let may_go_down = low != digit || (takes_ties && index + 1 == lower.digits.len());
            let may_go_up = digit != high && (takes_ties || digit + 1 < high || index + 1 < upper.digits.len());
            match (may_go_down, may_go_up) {
                (true, true) => return own.rounded(index + 1),
                (true, false) => return own.cut(index + 1),
                (false, true) => return own.rounded_up(index + 1),
                (false, false) => {}
            }
        }
        own
    }

    fn sign(&self) -> &'static str {
        if self.is_negative { "-" } else { "" }
    }

    /// As `%v` writes it.
    pub fn general(&self) -> String {
        format!("{}{}", self.sign(), self.shortest().general(6))
    }
}

impl std::fmt::Display for Number {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}{}", self.sign(), self.shortest().plain())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_decimal_is_written_as_it_was_read(text in "-?(0|[1-9][0-9]{0,30})(\\.[0-9]{0,30}[1-9])?") {
            prop_assert_eq!(Number::parse(&text).unwrap().to_string(), text);
        }

        #[test]
        fn whole_numbers_are_exact(a: i32, b in 1..i32::MAX) {
            let ([x, y], [a, b]) = ([a, b].map(|it| Number::count(it.into())), [a, b].map(i64::from));
            let found = [x.plus(&y), x.times(&y), x.modulo(&y), x.over(&y).map(|it| it.floor())];
            prop_assert_eq!(found.map(|it| it.unwrap().whole().unwrap()), [a + b, a * b, a % b, a.div_euclid(b)]);
        }
    }
}
