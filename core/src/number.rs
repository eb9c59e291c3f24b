//! Exact arithmetic on the digits of JSON numbers. Nothing here passes through a float.

use bigdecimal::BigDecimal;

/// Bounds both the digits and the exponent, since arithmetic costs as much as the number is long
/// when written out.
const MAX_DIGITS: usize = 1000;

#[derive(Debug, thiserror::Error)]
#[error("a number has over {MAX_DIGITS} digits when it is written out")]
pub(crate) struct TooLong;

/// The value of a well-formed JSON number.
pub(crate) fn exact(digits: &str) -> Result<BigDecimal, TooLong> {
    if digits.len() > MAX_DIGITS {
        return Err(TooLong);
    }
    let number: BigDecimal = digits.parse().map_err(|_| TooLong)?;
    if number.fractional_digit_count().unsigned_abs() > MAX_DIGITS as u64 {
        Err(TooLong)
    } else {
        Ok(number)
    }
}

/// Writes a number as an integer, such as `4` for `4.0`. Returns `None` if it has a fraction.
pub(crate) fn as_integer(digits: &str) -> Option<String> {
    let number = exact(digits).ok().filter(BigDecimal::is_integer)?;
    Some(number.with_scale(0).to_plain_string())
}
