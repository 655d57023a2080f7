//! The `KEY=VALUE` conditions of `--where` and `--against`.

use std::str::FromStr;

use sweeps::{KeyValue, Literal, Value};

/// A key, and the value or list of values that it must have.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    /// A parameter, or [`crate::LABEL`].
    pub key: String,
    wanted: Literal,
}

impl FromStr for Condition {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = KeyValue::parse(text).filter(|parsed| !parsed.appends);
        let KeyValue { key, value, .. } = parsed.ok_or(KeyValue::EXPECTED)?;
        Ok(Self {
            key: key.to_owned(),
            wanted: Literal::parse(value.trim()),
        })
    }
}

impl Condition {
    /// Whether a value equals the condition's value, or an item of the condition's list.
    pub fn matches(&self, value: Option<&Value>) -> bool {
        let items = self.wanted.items().unwrap_or_default();
        value.is_some_and(|value| {
            self.wanted.matches(value) || items.iter().any(|item| item.matches(value))
        })
    }

    /// The value as it was typed.
    pub fn written(&self) -> &str {
        self.wanted.text()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_matches_any_spelling_of_its_value() {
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
            ("share=1", Value::Float(1.0), true),
            ("name=[flip,1.10]", "1.10".into(), true),
            ("name=1.10", "1.1".into(), false),
            (
                "sizes=[1, 2]",
                Value::List([Value::Float(1.0), Value::Int(2)].into()),
                true,
            ),
            ("gate=False", Value::Bool(false), true),
            ("gate=false", Value::Bool(false), true),
        ] {
            let condition: Condition = text.parse().unwrap();
            assert_eq!(condition.matches(Some(&value)), expected, "{text}");
            assert!(!condition.matches(None));
        }
    }
}
