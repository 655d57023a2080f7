//! `--set` and `--only`.

use std::sync::Arc;

use crate::error::{Place, SET_FLAG, Source};
use crate::layer::Binding;
use crate::syntax::{Node, Result};
use crate::{Diagnostic, Literal, Name, Value, Workload, paths};

const EXPECTED: &str = "expected KEY=VALUE";

/// What the command line changes in a recipe.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// Each `KEY=VALUE` or `KEY+=[…]`, in order.
    pub set: Vec<String>,
    /// The labels of the rows to keep; empty for all.
    pub only: Vec<String>,
}

/// One `--set`. Its value is read once a recipe says what type the key has.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    /// One key, or several that move together.
    pub keys: Vec<Name>,
    /// Whether it was `+=`.
    pub extends: bool,
    value: Literal,
    key_place: Place,
    value_place: Place,
}

impl Assignment {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start();
        let source = Arc::new(Source::new(SET_FLAG, text, paths::real(".".as_ref())));
        let whole = Place {
            source,
            bytes: 0..text.len(),
        };
        let (left, value) = text.split_once('=').ok_or_else(|| whole.error(EXPECTED))?;
        let key = left.trim_end_matches('+').trim_end();
        // Spaces belong to a text, unless they only mirror those of `key = value`.
        let is_spaced = left.trim_end_matches('+').len() > key.len();
        Ok(Self {
            keys: key.split(',').map(|key| key.trim().into()).collect(),
            extends: left.ends_with('+'),
            value: Literal::parse(if is_spaced { value.trim() } else { value }),
            key_place: whole.moved_to(0..key.len()),
            value_place: whole.moved_to(text.len() - value.trim_start().len()..text.len()),
        })
    }

    /// Reads the value. `examples` gives the values that the recipe has for a key.
    pub fn binding(&self, examples: &dyn Fn(&str) -> Vec<Value>) -> Result<Binding> {
        let examples: Vec<_> = self.keys.iter().map(|key| examples(key)).collect();
        let takes_text = examples[0].iter().any(|example| example.as_str().is_some());
        if self.value.text().trim().is_empty() && !takes_text {
            return Err(self.value_place.error(EXPECTED));
        }
        let items = self.value.items().unwrap_or_default();
        let is_axis = match &examples[..] {
            [own] => self.value.is_axis(own),
            _ => items.iter().any(|item| item.items().is_some()),
        };
        let choices = if is_axis {
            items
        } else {
            std::slice::from_ref(&self.value)
        };
        let values = choices.iter().map(|choice| self.read(choice, &examples));
        let values = values.collect::<std::result::Result<_, _>>();
        let values = Value::List(values.map_err(|why| self.value_place.error(why))?);
        let key = self.key_place.text().into();
        let node = Node::from_value(&key, &self.key_place, &self.value_place, values);
        if is_axis || self.extends || self.keys.len() > 1 {
            Binding::axis(&node)
        } else {
            Binding::single(&node.items()[0])
        }
    }

    /// Reads one value of the key, or a list with one value for each of the linked keys.
    fn read(
        &self,
        choice: &Literal,
        examples: &[Vec<Value>],
    ) -> std::result::Result<Value, String> {
        match (&self.keys[..], choice.items()) {
            ([key], _) => choice.read(key, &examples[0]),
            (keys, Some(items)) if items.len() == keys.len() => {
                let columns = items.iter().zip(keys).zip(examples);
                let values = columns.map(|((item, key), examples)| item.read(key, examples));
                values
                    .collect::<std::result::Result<_, _>>()
                    .map(Value::List)
            }
            (keys, _) => Err(format!(
                "`{}` must be lists of {} values, one for each key",
                keys.join(","),
                keys.len()
            )),
        }
    }
}

/// Reads a `KEY=VALUE` that gives one key one value, for a caller that has no recipe.
pub fn parse_setting(text: &str, workload: &dyn Workload) -> Result<(Name, Value)> {
    let assignment = Assignment::parse(text)?;
    let mut binding = assignment.binding(&|_| Vec::new())?;
    binding.canonicalise(workload, &|_| false)?;
    match (&binding.keys[..], &binding.choices[..]) {
        ([key], [choice]) if !assignment.extends => {
            Ok((key.clone(), choice.values[0].normalized()))
        }
        _ => Err(binding
            .key_place
            .blame(Diagnostic::new("only a single value can be set here"))),
    }
}
