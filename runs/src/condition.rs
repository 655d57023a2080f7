//! `KEY=VALUE`, as people type it to pick runs.

use std::str::FromStr;

use sweeps::Value;

/// A key, and the value or the values that it should have.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    /// A parameter, or [`crate::LABEL`].
    pub key: String,
    written: String,
    /// What was written, read as a number, a quoted text or a list.
    read: Option<Value>,
}

impl FromStr for Condition {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, written) = text.split_once('=').ok_or("expected KEY=VALUE")?;
        let written = written.trim();
        let number = || written.parse::<f64>().ok().map(Value::from);
        Ok(Self {
            key: key.trim().to_owned(),
            read: serde_json::from_str(written).ok().or_else(number),
            written: written.to_owned(),
        })
    }
}

impl Condition {
    /// Whether the key's value is what was written, or one of a list that was.
    pub fn holds(&self, value: Option<&Value>) -> bool {
        value.is_some_and(|value| {
            let is_read = |read: &Value| read == value || read.items().contains(value);
            self.read.as_ref().is_some_and(is_read) || value.to_string() == self.written
        })
    }

    /// The value as it was typed.
    pub fn written(&self) -> &str {
        &self.written
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_has_many_spellings() {
        for (text, value, expected) in [
            ("lr=1e-4", Value::from(0.0001), true),
            ("lr = .5", Value::from(0.5), true),
            ("rank=16.0", Value::Int(16), true),
            ("rank=[8, 16]", Value::Int(16), true),
            ("rank=1", Value::Int(16), false),
            ("name=\"a\"", "a".into(), true),
            ("name=a=b, c", "a=b, c".into(), true),
            ("name=007", "007".into(), true),
            ("name=007", "7".into(), false),
            ("gate=false", Value::Bool(false), true),
        ] {
            let condition: Condition = text.parse().unwrap();
            assert_eq!(condition.holds(Some(&value)), expected, "{text}");
            assert!(!condition.holds(None));
        }
    }
}
