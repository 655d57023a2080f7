//! Reads JSONL files as Python scripts write them: NaN is accepted, and ids and numbers may or may
//! not be quoted.

use std::fs::File;
use std::io::read_to_string;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use flate2::read::MultiGzDecoder;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// An error quotes at most this much of the line.
const MAX_QUOTED_CHARS: usize = 120;

/// A line that is not blank.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    /// The line number, starting at 1.
    pub number: usize,
    text: &'a str,
}

impl Line<'_> {
    /// Parses the line's object. An error gives the line's number and text.
    pub fn parse<T: DeserializeOwned>(self) -> Result<T> {
        let Self { number, text } = self;
        let row = if text.trim_start().starts_with('{') {
            python_json::from_str(text).map_err(|error| {
                // The parser saw only this line, so its line number is always 1.
                anyhow!(
                    error
                        .to_string()
                        .replace(" at line 1 column ", " at column ")
                )
            })
        } else {
            Err(anyhow!(
                "each line must be one JSON object, with no list around them"
            ))
        };
        row.with_context(|| format!("in the row on line {number}, `{text:.MAX_QUOTED_CHARS$}`"))
    }
}

/// Passes a file's non-blank lines to `process`. Any error names the file. A file whose name ends
/// in `.gz` is decompressed.
pub fn read_lines<R>(path: &Path, process: impl FnOnce(Vec<Line>) -> Result<R>) -> Result<R> {
    let attempt = || {
        let file = File::open(path)?;
        let text = if path.extension().is_some_and(|extension| extension == "gz") {
            read_to_string(MultiGzDecoder::new(file))?
        } else {
            read_to_string(file)?
        };
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
        let lines = lines.map(|(number, text)| Line { number, text });
        process(lines.filter(|line| !line.text.trim().is_empty()).collect())
    };
    attempt().with_context(|| format!("cannot read `{}`", path.display()))
}

/// Like [`read_lines`], but parses each line, and passes the rows with their line numbers.
pub fn read<T: DeserializeOwned, R>(
    path: &Path,
    process: impl FnOnce(Vec<(usize, T)>) -> Result<R>,
) -> Result<R> {
    read_lines(path, |lines| {
        let rows = lines
            .into_iter()
            .map(|line| Ok((line.number, line.parse()?)));
        process(rows.collect::<Result<_>>()?)
    })
}

/// Deserialises an id that is a string or a number, as a string.
pub fn id<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    optional_id(deserializer)?.ok_or_else(|| D::Error::custom("null is not an id"))
}

/// Like [`id`], with `None` for null.
pub fn optional_id<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Null => Ok(None),
        Value::String(id) => Ok(Some(id)),
        Value::Number(id) => Ok(Some(id.to_string().trim_end_matches(".0").into())),
        other => Err(D::Error::custom(format!("{other} is not an id"))),
    }
}

/// A number that is finite as a float32. It may be in quotes.
#[derive(Clone, Copy)]
pub struct Number(pub f64);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = optional_number(deserializer, "a finite number", |x| (x as f32).is_finite())?;
        required_number(number).map(Self)
    }
}

/// Deserialises an integer, or `None` for null. `42.0` is accepted, because pandas writes that once
/// a column has a missing value.
pub fn optional_integer<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<i64>, D::Error> {
    let number = optional_number(deserializer, "a whole number", |x| x.fract() == 0.0)?;
    Ok(number.map(|number| number as i64))
}

/// Deserialises a number, quoted or not, that passes `is_valid`. Null and Python's NaN give `None`.
/// `expected` describes a valid number in the error.
pub fn optional_number<'de, D: Deserializer<'de>>(
    deserializer: D,
    expected: &str,
    is_valid: impl Fn(f64) -> bool,
) -> Result<Option<f64>, D::Error> {
    let json = Value::deserialize(deserializer)?;
    let number = json.as_f64().or_else(|| json.as_str()?.trim().parse().ok());
    match number.filter(|&number| is_valid(number)) {
        None if !json.is_null() => Err(D::Error::custom(format!("{json} is not {expected}"))),
        number => Ok(number),
    }
}

/// Turns the `None` of [`optional_number`] into an error.
pub fn required_number<T, E: Error>(number: Option<T>) -> Result<T, E> {
    number.ok_or_else(|| E::custom("a number is needed where it has null, NaN or an infinity"))
}
