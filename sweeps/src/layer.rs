//! Parameters as they are written: single values, axes, and axes of keys that move together.

use std::sync::Arc;

use crate::error::Place;
use crate::syntax::{Body, Node, Result};
use crate::{Diagnostic, Name, Value, Workload, limits};

/// One or more keys and the values that they take together. A plain parameter has one choice.
#[derive(Clone, Debug)]
pub(crate) struct Binding {
    pub keys: Vec<Name>,
    pub key_place: Place,
    /// Shared, since every row starts with a copy of the recipe's matrix.
    pub choices: Arc<Vec<RoundResult>>,
    pub is_axis: bool,
}

/// One value for each key of a binding.
#[derive(Clone, Debug)]
pub(crate) struct RoundResult {
    pub values: Vec<Value>,
    pub place: Place,
}

impl Binding {
    /// Reads `key = value`.
    pub fn single(node: &Node) -> Result<Self> {
        let binding = Self::new(node, std::slice::from_ref(node), false)?;
        match binding.keys.len() {
            1 => Ok(binding),
            _ => Err(node.key_place.error(format!(
                "`{}` links keys, which only an axis can do",
                node.key
            ))),
        }
    }

    /// Reads `key = [values]` or `"a,b" = [[a, b], …]`.
    pub fn axis(node: &Node) -> Result<Self> {
        let items = node.items();
        if items.is_empty() {
            return Err(node.place.error(format!("`{}` is an empty list", node.key)));
        }
        let one_choice = node.key.contains(',')
            && items
                .iter()
                .all(|item| matches!(item.body, Body::Scalar(_)));
        Self::new(
            node,
            if one_choice {
                std::slice::from_ref(node)
            } else {
                items
            },
            true,
        )
    }

    fn new(node: &Node, choices: &[Node], is_axis: bool) -> Result<Self> {
        let keys: Vec<Name> = node.key.split(',').map(|key| key.trim().into()).collect();
        if keys.iter().any(|key| key.is_empty()) {
            return Err(node
                .key_place
                .error(format!("`{}` has an empty key", node.key)));
        }
        let choice = |item: &Node| {
            let values = match (item.value()?, keys.len()) {
                (value, 1) => vec![value],
                (Value::List(values), count) if values.len() == count => values.to_vec(),
                (_, count) => {
                    return Err(
                        item.expected(&format!("lists of {count} values, one for each key"))
                    );
                }
            };
            Ok(RoundResult {
                values,
                place: item.place.clone(),
            })
        };
        Ok(Self {
            choices: Arc::new(choices.iter().map(choice).collect::<Result<_>>()?),
            keys,
            key_place: node.key_place.clone(),
            is_axis,
        })
    }

    /// Where `key` stands among the keys.
    pub fn column(&self, key: &str) -> Option<usize> {
        self.keys.iter().position(|own| **own == *key)
    }

    /// The first choice that gives `key` this value.
    pub fn choice_of(&self, key: &str, value: &Value) -> Option<&RoundResult> {
        let column = self.column(key)?;
        let value = value.normalized();
        self.choices
            .iter()
            .find(|choice| choice.values[column].normalized() == value)
    }

    /// The values that it gives `key`.
    pub fn values_of(&self, key: &str) -> impl Iterator<Item = &Value> + use<'_> {
        let columns = self.column(key).into_iter();
        columns.flat_map(|column| {
            self.choices
                .iter()
                .map(move |choice| &choice.values[column])
        })
    }

    /// Checks the keys and values, and respells each value in its one form. Keys that are `raw`
    /// are left as they are.
    pub fn canonicalise(
        &mut self,
        workload: &dyn Workload,
        raw: &dyn Fn(&str) -> bool,
    ) -> Result<()> {
        for key in self.keys.iter().filter(|key| !raw(key)) {
            workload
                .check_key(key)
                .map_err(|fault| self.key_place.blame(fault))?;
        }
        let is_scalar = |choice: &RoundResult| !matches!(choice.values[0], Value::List(_));
        if matches!(&self.keys[..], [key] if workload.takes_list(key) && !raw(key))
            && self.is_axis
            && self.choices.iter().all(is_scalar)
        {
            let list = Value::List(
                self.choices
                    .iter()
                    .map(|choice| choice.values[0].clone())
                    .collect(),
            );
            let choices = Arc::make_mut(&mut self.choices);
            choices.truncate(1);
            choices[0].values[0] = list;
            self.is_axis = false;
        }
        for RoundResult { values, place } in Arc::make_mut(&mut self.choices) {
            for (key, value) in self.keys.iter().zip(values).filter(|(key, _)| !raw(key)) {
                let canonical = (workload.canonical(key, value, &place.source.folder))
                    .map_err(|fault| place.blame(fault))?;
                // A float stays one here, since a row with a user's program may get this key too.
                if canonical != value.normalized() {
                    *value = canonical;
                }
            }
        }
        Ok(())
    }
}

/// Bindings with no key in common. Their product gives the runs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layer(pub Vec<Binding>);

impl Layer {
    /// Reads the entries of a table, each with `bind`.
    pub fn read<'a>(
        entries: impl IntoIterator<Item = &'a Node>,
        bind: fn(&Node) -> Result<Binding>,
    ) -> Result<Self> {
        let mut seen = std::collections::HashSet::new();
        let mut bindings = Vec::new();
        for leaf in entries.into_iter().flat_map(Node::leaves) {
            let binding = bind(&leaf)?;
            if let Some(key) = binding.keys.iter().find(|&key| !seen.insert(key.clone())) {
                return Err(leaf.key_place.error(format!("`{key}` is given twice")));
            }
            if seen.len() > limits::KEYS {
                return Err(leaf
                    .key_place
                    .error(format!("a table may have up to {} keys", limits::KEYS)));
            }
            bindings.push(binding);
        }
        Ok(Self(bindings))
    }

    /// Reads the table that `parent` has under `key`, if it has one.
    pub fn under(parent: &Node, key: &str, bind: fn(&Node) -> Result<Binding>) -> Result<Self> {
        Self::read(parent.get(key).map_or(Ok(&[][..]), Node::fields)?, bind)
    }

    pub fn keys(&self) -> impl Iterator<Item = &Name> {
        self.0.iter().flat_map(|binding| &binding.keys)
    }

    /// Takes a key out. The keys that moved with it go on moving together.
    pub fn remove(&mut self, key: &str) {
        self.0
            .retain(|binding| binding.keys.iter().any(|own| **own != *key));
        for binding in &mut self.0 {
            if let Some(column) = binding.column(key) {
                binding.keys.remove(column);
                for choice in Arc::make_mut(&mut binding.choices) {
                    choice.values.remove(column);
                }
            }
        }
    }

    /// Lets `later` win. A binding takes the place of the one that it replaces, to keep the
    /// table's order.
    pub fn apply(&mut self, later: &[Binding]) {
        for binding in later {
            let replaced = |old: &Binding| binding.keys.iter().any(|key| old.keys.contains(key));
            let Some(position) = self.0.iter().position(replaced) else {
                self.0.push(binding.clone());
                continue;
            };
            binding.keys.iter().for_each(|key| self.remove(key));
            self.0.insert(position, binding.clone());
        }
    }

    /// Adds choices to the binding of the same keys, and says whether there was one.
    pub fn extend(&mut self, more: &Binding) -> Result<bool> {
        let touched =
            |binding: &&mut Binding| more.keys.iter().any(|key| binding.keys.contains(key));
        let Some(binding) = self.0.iter_mut().find(touched) else {
            return Ok(false);
        };
        if binding.keys != more.keys {
            let keys = binding.keys.join(",");
            let fault = Diagnostic::new(format!(
                "`{}` does not match the axis `{keys}`",
                more.keys.join(",")
            ));
            return Err(more
                .key_place
                .blame(fault.hint(format!("extend it as a whole: `{keys}+=[…]`"))));
        }
        Arc::make_mut(&mut binding.choices).extend_from_slice(&more.choices);
        binding.is_axis = true;
        Ok(true)
    }

    pub fn canonicalise(
        &mut self,
        workload: &dyn Workload,
        raw: &dyn Fn(&str) -> bool,
    ) -> Result<()> {
        self.0
            .iter_mut()
            .try_for_each(|binding| binding.canonicalise(workload, raw))
    }

    /// The size of the product.
    pub fn combinations(&self) -> usize {
        (self.0.iter()).fold(1, |count, binding| {
            count.saturating_mul(binding.choices.len())
        })
    }

    /// The keys and values of one element of the product. The last binding turns fastest.
    pub fn combination(&self, mut index: usize) -> impl Iterator<Item = (Name, Value)> {
        self.0.iter().rev().flat_map(move |binding| {
            let choice = &binding.choices[index % binding.choices.len()];
            index /= binding.choices.len();
            binding
                .keys
                .iter()
                .cloned()
                .zip(choice.values.iter().cloned())
        })
    }
}
