//! Parses JSON as Python's `json` module writes it, with `NaN`, `Infinity` and `-Infinity`.

use serde::de::DeserializeOwned;

const NON_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// Like [`serde_json::from_str`], but reads a non-finite number as `null`.
pub fn from_str<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&replace_non_finite(text)))
}

/// Replaces each non-finite number outside a string with `null`.
fn replace_non_finite(mut text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    let mut in_string = false;
    let mut escaped = false;
    while let Some(next) = text.chars().next() {
        if !in_string && let Some(rest) = NON_FINITE.iter().find_map(|word| text.strip_prefix(word))
        {
            json.push_str("null");
            text = rest;
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        json.push(next);
        text = &text[next.len_utf8()..];
    }
    json
}
