//! Keeps a schema's numbers to those that llguidance computes with correctly. It does not check for overflow.

use serde_json::Value;

/// It reads a number as `f64`, which tells integers apart up to here. Near the ends of `i64` it recurses without end.
const MAX_EXACT: f64 = ((1u64 << 53) - 1) as f64;

/// It multiplies the digits of two divisors in 32 bits.
const MAX_DIVISOR_DIGITS: u64 = u16::MAX as u64;

/// It adds a digit, shifted by a divisor's decimals, to ten times a remainder, also in 32 bits.
const MAX_DECIMALS: u32 = 8;

/// Checks every number in the value of a bound, a `const` or an `enum`.
pub(super) fn check_exact(keyword: &str, value: &Value) -> Result<(), String> {
    match value {
        Value::Object(fields) => fields.values().try_for_each(|value| check_exact(keyword, value)),
        Value::Array(items) => items.iter().try_for_each(|item| check_exact(keyword, item)),
        _ if value.as_f64().is_some_and(|number| number.abs() > MAX_EXACT) => {
            Err(format!("{keyword} is limited to ±{MAX_EXACT}, found {value}"))
        }
        _ => Ok(()),
    }
}

/// The value of a `multipleOf`: some digits, of which the last are decimals.
#[derive(Clone, Copy)]
pub(super) struct Divisor {
    digits: u64,
    decimals: u32,
}

impl Divisor {
    pub fn new(value: &Value) -> Result<Self, String> {
        let exact = |decimals| {
            let (number, scale) = (value.as_f64()?, 10u32.pow(decimals) as f64);
            let digits = (number * scale).round();
            (digits / scale == number).then_some(Self { digits: digits as u64, decimals })
        };
        (0..=MAX_DECIMALS).find_map(exact).filter(|it| (1..=MAX_DIVISOR_DIGITS).contains(&it.digits)).ok_or_else(|| {
            format!(
                "multipleOf is limited to digits from 1 to {MAX_DIVISOR_DIGITS} with up to {MAX_DECIMALS} decimals, \
                 found {value}"
            )
        })
    }
}

/// Checks that any of `divisors` can apply to one number together.
pub(super) fn check_together(divisors: &[Divisor]) -> Result<(), String> {
    let decimals = divisors.iter().map(|divisor| divisor.decimals).max().unwrap_or(0);
    let widen = |multiple: u64, divisor: &Divisor| {
        let digits = divisor.digits * 10u64.pow(decimals - divisor.decimals);
        (multiple..=MAX_DIVISOR_DIGITS).step_by(multiple as usize).find(|common| common % digits == 0)
    };
    divisors.iter().try_fold(1, widen).map(drop).ok_or_else(|| {
        format!("the common multiple of values of multipleOf that meet is limited to digits of {MAX_DIVISOR_DIGITS}")
    })
}
