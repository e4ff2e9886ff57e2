//! Integers as JSON's writers spell them: `2.0` is 2, and one of any length is a number that is out of range.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Beyond these, a float may be an integer that was too long to be read exactly, and no field's range reaches there.
const EXACT: (f64, f64) = (i64::MIN as f64, u64::MAX as f64);

/// Reads an optional field.
pub fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<i128>, D::Error> {
    let Some(value) = Option::<Value>::deserialize(deserializer)? else { return Ok(None) };
    let whole = value.as_f64().filter(|number| number.fract() == 0.0);
    let whole = whole.map(|number| if EXACT.0 < number && number < EXACT.1 { number as i128 } else { i128::MAX });
    let integer = value.as_number().and_then(serde_json::Number::as_i128).or(whole);
    integer.map(Some).ok_or_else(|| D::Error::custom("expected an integer"))
}
