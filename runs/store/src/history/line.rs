//! Parses one line of the file to which a user's program appends its metrics.

use serde_json::{Map, Value};

use super::{Metrics, quoted_number};

/// One JSON object of a metrics file, with nested objects flattened to dotted names.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct FlatObject {
    /// The numeric fields, including booleans and numbers in quotes.
    pub metrics: Metrics,
    /// The strings and lists, which are not metrics.
    pub non_numeric: Vec<(String, Value)>,
}

/// Parses the JSON objects of a line. Returns an empty list for a blank line, and `None` for a
/// malformed one.
///
/// A line can hold several objects, because Python's `print` writes a long text and its newline
/// separately, and another process may append between the two writes.
pub(crate) fn parse_line(line: &[u8]) -> Option<Vec<FlatObject>> {
    let line = str::from_utf8(line).ok()?;
    let line = line.trim_start_matches('\u{feff}').trim();
    if line.is_empty() {
        return Some(Vec::new());
    }
    let maps: Vec<Map<String, Value>> = match python_json::from_str(line) {
        Ok(map) => vec![map],
        Err(_) => {
            let array = format!("[{}]", line.replace("}{\"", "},{\""));
            python_json::from_str(&array).ok()?
        }
    };
    let flatten = |map| {
        let mut object = FlatObject::default();
        object.add("", map);
        object
    };
    Some(maps.into_iter().map(flatten).collect())
}

impl FlatObject {
    /// Adds the fields of `map`, with `prefix` before their names.
    fn add(&mut self, prefix: &str, map: Map<String, Value>) {
        self.metrics.reserve(map.len());
        for (key, value) in map {
            let name = if prefix.is_empty() {
                key
            } else {
                format!("{prefix}{key}")
            };
            let number = match value {
                Value::Number(_) | Value::Null => value.as_f64(),
                Value::Bool(flag) => Some(f64::from(flag)),
                Value::String(ref text) if let Some(number) = quoted_number::parse(text) => {
                    number.is_finite().then_some(number)
                }
                Value::Object(inner) => {
                    self.add(&format!("{name}."), inner);
                    continue;
                }
                Value::String(_) | Value::Array(_) => {
                    self.non_numeric.push((name, value));
                    continue;
                }
            };
            self.metrics.insert(name, number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers(line: &str) -> Vec<(String, Option<f64>)> {
        let objects = parse_line(line.as_bytes()).unwrap();
        objects
            .into_iter()
            .flat_map(|object| object.metrics)
            .collect()
    }

    #[test]
    fn nested_objects_give_dotted_names() {
        assert_eq!(
            numbers("\u{feff}{\"loss\": 2, \"val\": {\"acc\": 0.5}, \"note\": \"x\"}\r\n"),
            [("loss".into(), Some(2.0)), ("val.acc".into(), Some(0.5))]
        );
    }

    #[test]
    fn pythons_words_are_numbers_only_outside_strings() {
        let expected = [
            ("a".into(), None),
            ("b".into(), None),
            ("\"NaN\\".into(), Some(3.0)),
        ];
        assert_eq!(
            numbers(r#"{"a": NaN, "b": -Infinity, "\"NaN\\": 3}"#),
            expected
        );
    }

    #[test]
    fn a_number_in_quotes_is_that_number() {
        assert_eq!(
            numbers(r#"{"a": " 0.75", "b": "nan", "c": "75%", "d": "1e-4"}"#),
            numbers(r#"{"a": 0.75, "b": NaN, "d": 0.0001}"#)
        );
    }

    #[test]
    fn whole_objects_may_share_a_line() {
        assert_eq!(
            numbers(r#"{"a": 1}{"a": NaN}"#),
            [("a".into(), Some(1.0)), ("a".into(), None)]
        );
        for line in [
            r#"{"a": 0."#,
            r#"{"a": 1}{"a": 0."#,
            r#"{"a": 0.{"a": 1}"#,
            "[1]",
            "1",
        ] {
            assert_eq!(parse_line(line.as_bytes()), None, "{line}");
        }
    }
}
