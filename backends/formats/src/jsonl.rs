//! Files with one JSON object a line.

use std::fs::File;
use std::io::read_to_string;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use flate2::read::MultiGzDecoder;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// So much of a bad line is quoted.
const QUOTED: usize = 120;

/// A line that is not blank.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    /// Counted from 1.
    pub number: usize,
    text: &'a str,
}

impl Line<'_> {
    /// Its object. An error names and quotes the line.
    pub fn parse<T: DeserializeOwned>(self) -> Result<T> {
        let Self { number, text } = self;
        let row = match text.trim_start().starts_with('{') {
            true => python_json::from_str(text)
                // The parser has seen this line alone.
                .map_err(|error| {
                    anyhow!(
                        error
                            .to_string()
                            .replace(" at line 1 column ", " at column ")
                    )
                }),
            false => Err(anyhow!(
                "each line must be one JSON object, with no list around them"
            )),
        };
        row.with_context(|| format!("in the row on line {number}, `{text:.QUOTED$}`"))
    }
}

/// Gives a file's lines to `take`. Any error names the file. A name that ends in `.gz` means gzip.
pub fn read_lines<R>(path: &Path, take: impl FnOnce(Vec<Line>) -> Result<R>) -> Result<R> {
    let attempt = || {
        let file = File::open(path)?;
        let text = match path.extension().is_some_and(|extension| extension == "gz") {
            true => read_to_string(MultiGzDecoder::new(file))?,
            false => read_to_string(file)?,
        };
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
        let lines = lines.map(|(number, text)| Line { number, text });
        take(lines.filter(|line| !line.text.trim().is_empty()).collect())
    };
    attempt().with_context(|| format!("cannot read `{}`", path.display()))
}

/// As [`read_lines`], with each line's number and its row.
pub fn read<T: DeserializeOwned, R>(
    path: &Path,
    take: impl FnOnce(Vec<(usize, T)>) -> Result<R>,
) -> Result<R> {
    read_lines(path, |lines| {
        let rows = lines
            .into_iter()
            .map(|line| Ok((line.number, line.parse()?)));
        take(rows.collect::<Result<_>>()?)
    })
}

/// Reads an id. They are compared as text, and often written as numbers.
pub fn id<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    optional_id(deserializer)?.ok_or_else(|| D::Error::custom("null is not an id"))
}

/// Reads an id or none.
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

/// Reads a whole number or none. pandas writes `42.0` once a column has a gap.
pub fn optional_integer<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<i64>, D::Error> {
    let number = optional_number(deserializer, "a whole number", |x| x.fract() == 0.0)?;
    Ok(number.map(|number| number as i64))
}

/// A number that `is` what is `wanted`, or `None` for null, which Python's NaN has become by now.
pub fn optional_number<'de, D: Deserializer<'de>>(
    deserializer: D,
    wanted: &str,
    is: impl Fn(f64) -> bool,
) -> Result<Option<f64>, D::Error> {
    let json = Value::deserialize(deserializer)?;
    let number = json.as_f64().or_else(|| json.as_str()?.trim().parse().ok());
    match number.filter(|&number| is(number)) {
        None if !json.is_null() => Err(D::Error::custom(format!("{json} is not {wanted}"))),
        number => Ok(number),
    }
}

pub fn required_number<T, E: Error>(number: Option<T>) -> Result<T, E> {
    number.ok_or_else(|| E::custom("a number is needed where it has null, NaN or an infinity"))
}
