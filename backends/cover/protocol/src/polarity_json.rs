//! Serde functions that read a polarity (-1, 0 or 1) from a JSONL field.

use formats::jsonl;
use serde::Deserializer;

/// Reads a polarity, or `None` for null.
pub fn optional<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<i8>, D::Error> {
    let is_sign = |x| [-1.0, 0.0, 1.0].contains(&x);
    let sign = jsonl::optional_number(deserializer, "a polarity: -1, 0 or 1", is_sign)?;
    Ok(sign.map(|sign| sign as i8))
}

/// Reads a polarity that must not be null.
pub fn required<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i8, D::Error> {
    jsonl::required_number(optional(deserializer)?)
}
