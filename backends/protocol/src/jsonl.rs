//! Files with one JSON object a line.

use std::fs::File;
use std::io::read_to_string;
use std::path::Path;

use anyhow::{Context, Result};
use flate2::read::MultiGzDecoder;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// So much of a bad line is quoted.
const QUOTED: usize = 120;

/// Gives a file's rows, each with its line's number, to `take`. Any error names the file.
/// A name that ends in `.gz` means gzip.
pub fn read<T: DeserializeOwned, R>(
    path: &Path,
    take: impl FnOnce(Vec<(usize, T)>) -> Result<R>,
) -> Result<R> {
    let attempt = || {
        let file = File::open(path)?;
        let text = match path.extension().is_some_and(|extension| extension == "gz") {
            true => read_to_string(MultiGzDecoder::new(file))?,
            false => read_to_string(file)?,
        };
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
        let row = |(number, line): (usize, &str)| {
            let row = sweeps::from_python_json(line)
                .with_context(|| format!("in the row on line {number}, `{line:.QUOTED$}`"))?;
            Ok((number, row))
        };
        let rows = lines.filter(|(_, line)| !line.trim().is_empty()).map(row);
        take(rows.collect::<Result<_>>()?)
    };
    attempt().with_context(|| format!("cannot read `{}`", path.display()))
}

/// Reads an id. They are compared as text, and often written as numbers.
pub fn id<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(id) => Ok(id),
        Value::Number(id) => Ok(id.to_string()),
        other => Err(D::Error::custom(format!("{other} is not an id"))),
    }
}

/// Reads a whole number, which pandas writes as `42.0` once its column has a gap.
pub fn whole<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<i64>, D::Error> {
    match Option::<f64>::deserialize(deserializer)? {
        Some(number) if number.fract() != 0.0 => {
            Err(D::Error::custom(format!("{number} is not a whole number")))
        }
        number => Ok(number.map(|number| number as i64)),
    }
}
