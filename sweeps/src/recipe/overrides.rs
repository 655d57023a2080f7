//! The flags `--set` and `--only`, which change a recipe from the command line.

use std::sync::Arc;

use super::error::{Result, SET_FLAG, Source};
use super::params::{Binding, split_keys};
use crate::{Diagnostic, Literal, Name, Node, Span, Value, WithSpan, Workload, paths};

/// What the command line changes in a recipe.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// Each `KEY=VALUE` or `KEY+=[…]`, in order.
    pub set: Vec<String>,
    /// The labels of the variants to keep; empty for all.
    pub only: Vec<String>,
}

/// `KEY=VALUE` or `KEY+=VALUE` on the command line, split into its parts. Every flag of this form
/// uses this grammar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyValue<'a> {
    pub key: &'a str,
    /// Whether the operator is `+=`.
    pub appends: bool,
    /// Surrounding spaces are part of the value, unless the key is followed by a space too, as in
    /// `key = value`.
    pub value: &'a str,
}

impl<'a> KeyValue<'a> {
    /// The error message for a text that [`Self::parse`] rejects.
    pub const EXPECTED: &'static str = "expected KEY=VALUE";

    /// Splits `text` at its first `=`. Returns `None` if there is none.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (left, value) = text.trim_start().split_once('=')?;
        let key = left.trim_end_matches('+');
        let is_spaced = key.ends_with(char::is_whitespace);
        Some(Self {
            key: key.trim_end(),
            appends: left.ends_with('+'),
            value: if is_spaced { value.trim() } else { value },
        })
    }
}

/// One `--set`. Its value stays text until a recipe shows what type the key has.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    /// One key, or several linked ones.
    pub keys: Vec<Name>,
    /// Whether the operator is `+=`.
    pub appends: bool,
    value: Literal,
    key_span: Span,
    value_span: Span,
}

impl Assignment {
    /// Parses the `KEY=VALUE` or `KEY+=VALUE` of one `--set`.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start();
        let source = Source::new(SET_FLAG, text, paths::canonical(".".as_ref()));
        let span = Span {
            source: Arc::new(source),
            bytes: 0..text.len(),
        };
        let parts = KeyValue::parse(text).ok_or_else(|| span.error(KeyValue::EXPECTED))?;
        let value_end = text.trim_end().len();
        Ok(Self {
            keys: split_keys(parts.key),
            appends: parts.appends,
            value: Literal::parse(parts.value),
            key_span: span.with_range(0..parts.key.len()),
            value_span: span.with_range(value_end - parts.value.trim().len()..value_end),
        })
    }

    /// Converts the value. `examples` returns values of a key, whose type the result should have.
    pub fn to_binding(&self, examples: impl Fn(&str) -> Vec<Value>) -> Result<Binding> {
        let examples: Vec<_> = self.keys.iter().map(|key| examples(key)).collect();
        let takes_text = examples[0].iter().any(|example| example.as_str().is_some());
        if self.value.text().trim().is_empty() && !takes_text {
            return Err(self.value_span.error(KeyValue::EXPECTED));
        }
        let items = self.value.items().unwrap_or_default();
        let is_axis = match &examples[..] {
            [of_only_key] => self.value.is_axis(of_only_key),
            _ => items.iter().any(|item| item.items().is_some()),
        };
        let choices = if is_axis {
            items
        } else {
            std::slice::from_ref(&self.value)
        };
        let values = choices
            .iter()
            .map(|choice| self.convert_choice(choice, &examples));
        let values = values
            .collect::<Result<_, _>>()
            .with_span(&self.value_span)?;
        let key = self.key_span.text().into();
        let node = Node::from_value(&key, &self.key_span, &self.value_span, Value::List(values));
        if is_axis || self.appends || self.keys.len() > 1 {
            Binding::axis(&node)
        } else {
            Binding::single(&node.items()[0])
        }
    }

    /// Converts one value of the key, or a list with one value for each of the linked keys.
    fn convert_choice(
        &self,
        choice: &Literal,
        examples: &[Vec<Value>],
    ) -> Result<Value, Diagnostic> {
        match (&self.keys[..], choice.items()) {
            ([key], _) => choice.to_value(key, &examples[0]),
            (keys, Some(items)) if items.len() == keys.len() => {
                let values = (0..keys.len()).map(|i| items[i].to_value(&keys[i], &examples[i]));
                values.collect::<Result<_, _>>().map(Value::List)
            }
            (keys, _) => Err(Diagnostic::new(format!(
                "`{}` must be lists of {} values, one for each key",
                keys.join(","),
                keys.len()
            ))),
        }
    }
}

/// Parses and checks a `KEY=VALUE` that gives one key one value, for a caller that has no recipe.
pub fn parse_setting(text: &str, workload: &dyn Workload) -> Result<(Name, Value)> {
    let assignment = Assignment::parse(text)?;
    let mut binding = assignment.to_binding(|_| Vec::new())?;
    binding.canonicalize(workload, None)?;
    match (&binding.keys[..], &binding.choices[..]) {
        ([key], [choice]) if !assignment.appends => {
            Ok((key.clone(), choice.values[0].normalized()))
        }
        _ => Err(binding
            .key_span
            .error("only a single value can be set here")),
    }
}
