//! The file to which a user's program appends its metrics, one JSON object a line.

use std::io::BufRead;

use indexmap::IndexMap;
use serde_json::{Map, Value};

/// Numbers by name, in the order in which they first appeared. `None` is not finite.
pub type Metrics = IndexMap<String, Option<f64>>;

/// The last value of each metric. Nested objects give dotted names, and a number may be in quotes.
/// Other text and lists are no metrics.
///
/// A line that does not parse is an error: passing over it could make an earlier value the result.
pub fn read_metrics(file: impl BufRead) -> Result<Metrics, String> {
    let mut metrics = Metrics::new();
    for (number, line) in (1..).zip(file.lines()) {
        let line = line.map_err(|error| format!("line {number} cannot be read: {error}"))?;
        let line = line.trim_start_matches('\u{feff}').trim();
        if !line.is_empty() {
            let object = sweeps::from_python_json(line);
            let object = object.map_err(|_| {
                let start: String = line.chars().take(80).collect();
                format!("line {number} is not one JSON object: {start}")
            })?;
            collect("", object, &mut metrics);
        }
    }
    Ok(metrics)
}

fn collect(prefix: &str, object: Map<String, Value>, metrics: &mut Metrics) {
    metrics.reserve(object.len().saturating_sub(metrics.len()));
    for (key, value) in object {
        let name = if prefix.is_empty() {
            key
        } else {
            format!("{prefix}{key}")
        };
        match value {
            Value::Number(_) | Value::Null => drop(metrics.insert(name, value.as_f64())),
            Value::Bool(flag) => drop(metrics.insert(name, Some(f64::from(flag)))),
            Value::Object(inner) => collect(&format!("{name}."), inner, metrics),
            Value::String(text) if let Some(number) = crate::quoted_number::parse(&text) => {
                metrics.insert(name, number.is_finite().then_some(number));
            }
            // An earlier number is not this metric's last value.
            Value::String(_) | Value::Array(_) => {
                metrics.entry(name).and_modify(|earlier| *earlier = None);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<(String, Option<f64>)>, String> {
        read_metrics(text.as_bytes()).map(Vec::from_iter)
    }

    #[test]
    fn the_last_value_counts() {
        let text =
            "\u{feff}{\"loss\": 2, \"val\": {\"acc\": 0.5}}\r\n\n{\"loss\": 1, \"note\": \"x\"}";
        assert_eq!(
            read(text),
            Ok(vec![
                ("loss".into(), Some(1.0)),
                ("val.acc".into(), Some(0.5))
            ])
        );
    }

    #[test]
    fn pythons_words_are_numbers_only_outside_strings() {
        let text = r#"{"a": 1}
                      {"a": NaN, "b": -Infinity, "\"NaN\\": 3}"#;
        let expected = vec![
            ("a".into(), None),
            ("b".into(), None),
            ("\"NaN\\".into(), Some(3.0)),
        ];
        assert_eq!(read(text), Ok(expected));
    }

    #[test]
    fn a_number_in_quotes_is_that_number() {
        assert_eq!(
            read(r#"{"a": " 0.75", "b": "nan", "c": "75%", "d": "1e-4"}"#),
            read(r#"{"a": 0.75, "b": NaN, "d": 0.0001}"#)
        );
    }

    #[test]
    fn a_torn_line_is_named() {
        let error = read("{\"a\": 1}\n{\"a\": 0.").unwrap_err();
        assert_eq!(error, "line 2 is not one JSON object: {\"a\": 0.");
    }
}
