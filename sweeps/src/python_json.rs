//! JSON as Python writes it.

use serde::de::DeserializeOwned;

/// What Python's `json` writes for numbers that JSON does not have.
const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// Parses a line, in which a number that is not finite counts as `null`.
pub fn from_python_json<T: DeserializeOwned>(line: &str) -> serde_json::Result<T> {
    serde_json::from_str(line).or_else(|_| serde_json::from_str(&strict(line)))
}

/// The line with `null` for each of [`NOT_FINITE`] that stands outside a string.
fn strict(mut line: &str) -> String {
    let mut strict = String::with_capacity(line.len());
    let (mut quoted, mut escaped) = (false, false);
    while let Some(next) = line.chars().next() {
        if !quoted && let Some(rest) = NOT_FINITE.iter().find_map(|word| line.strip_prefix(word)) {
            strict.push_str("null");
            line = rest;
            continue;
        }
        quoted ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        strict.push(next);
        line = &line[next.len_utf8()..];
    }
    strict
}
