//! Tables of parameters as a recipe writes them: single values, axes, and axes of linked keys.

use std::collections::HashSet;
use std::sync::Arc;

use super::error::Result;
use super::node::check_key_count;
use crate::{Diagnostic, Name, Node, Span, Value, WithSpan, Workload};

/// One entry of a [`ParamTable`]: `key = value`, the axis `key = [a, b]`, or the axis of linked
/// keys `"key1,key2" = [[a1, a2], [b1, b2]]`.
#[derive(Clone, Debug)]
pub(crate) struct Binding {
    pub keys: Vec<Name>,
    pub key_span: Span,
    /// The alternatives; exactly one for `key = value`. Shared, since every row starts with a copy
    /// of the recipe's matrix.
    pub choices: Arc<Vec<Choice>>,
    pub is_axis: bool,
}

/// One alternative of a [`Binding`]: a value for each of its keys.
#[derive(Clone, Debug)]
pub(crate) struct Choice {
    pub values: Vec<Value>,
    pub span: Span,
}

impl Binding {
    /// Reads `key = value`.
    pub fn single(node: &Node) -> Result<Self> {
        let binding = Self::new(node, std::slice::from_ref(node), false)?;
        if binding.keys.len() > 1 {
            let message = format!("`{}` links keys, which only an axis can do", node.key);
            return Err(node.key_span.error(message));
        }
        Ok(binding)
    }

    /// Reads `key = [values]` or `"a,b" = [[a, b], …]`.
    pub fn axis(node: &Node) -> Result<Self> {
        let items = node.items();
        if items.is_empty() {
            return Err(node.span.error(format!("`{}` is an empty list", node.key)));
        }
        // `"a,b" = [1, 2]` is short for `[[1, 2]]`.
        if node.key.contains(',') && items.iter().all(Node::is_scalar) {
            return Self::new(node, std::slice::from_ref(node), true);
        }
        Self::new(node, items, true)
    }

    fn new(node: &Node, choices: &[Node], is_axis: bool) -> Result<Self> {
        let keys = split_keys(&node.key);
        if keys.iter().any(|key| key.is_empty()) {
            return Err(node
                .key_span
                .error(format!("`{}` has an empty key", node.key)));
        }
        let count = keys.len();
        let read_choice = |item: &Node| {
            let values = match item.value()? {
                value if count == 1 => vec![value],
                Value::List(values) if values.len() == count => values.to_vec(),
                _ => {
                    return Err(
                        item.expected(&format!("lists of {count} values, one for each key"))
                    );
                }
            };
            Ok(Choice {
                values,
                span: item.span.clone(),
            })
        };
        Ok(Self {
            choices: Arc::new(choices.iter().map(read_choice).collect::<Result<_>>()?),
            keys,
            key_span: node.key_span.clone(),
            is_axis,
        })
    }

    /// The position of `key` among the binding's keys.
    pub fn position(&self, key: &str) -> Option<usize> {
        self.keys.iter().position(|own| own.as_ref() == key)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.keys.iter().any(|key| other.keys.contains(key))
    }

    /// The first choice that gives `key` this value.
    pub fn find_choice(&self, key: &str, value: &Value) -> Option<&Choice> {
        let position = self.position(key)?;
        let value = value.normalized();
        let mut choices = self.choices.iter();
        choices.find(|choice| choice.values[position].normalized() == value)
    }

    /// The value of `key` in each choice. Empty if the binding lacks the key.
    pub fn values_of(&self, key: &str) -> impl Iterator<Item = &Value> + use<'_> {
        let values_at = move |position| {
            self.choices
                .iter()
                .map(move |choice: &Choice| &choice.values[position])
        };
        self.position(key).into_iter().flat_map(values_at)
    }

    /// Checks the keys and values, and replaces each value by its canonical form. Keys that are
    /// [untyped](Workload::is_untyped) in `variant` are left alone.
    pub fn canonicalize(&mut self, workload: &dyn Workload, variant: Option<usize>) -> Result<()> {
        let typed: Vec<usize> = (0..self.keys.len())
            .filter(|&position| !workload.is_untyped(variant, &self.keys[position]))
            .collect();
        if typed.is_empty() {
            return Ok(());
        }
        for &position in &typed {
            workload
                .check_key(&self.keys[position])
                .with_span(&self.key_span)?;
        }
        if self.is_axis && self.keys.len() == 1 && workload.takes_list(&self.keys[0]) {
            self.join_scalars_into_list();
        }
        for Choice { values, span } in Arc::make_mut(&mut self.choices) {
            for &position in &typed {
                let value = &mut values[position];
                let canonical = workload
                    .canonical(&self.keys[position], value, span.folder())
                    .with_span(span)?;
                // `30.0` stays a float here, since the key may be untyped in another variant.
                if canonical != value.normalized() {
                    *value = canonical;
                }
            }
        }
        Ok(())
    }

    /// Reinterprets an axis of scalars as a single value that is a list.
    fn join_scalars_into_list(&mut self) {
        let values = self.choices.iter().map(|choice| &choice.values[0]);
        if values.clone().any(|value| matches!(value, Value::List(_))) {
            return;
        }
        self.choices = Arc::new(vec![Choice {
            values: vec![Value::List(values.cloned().collect())],
            span: self.choices[0].span.clone(),
        }]);
        self.is_axis = false;
    }
}

/// Splits the linked keys `a, b`.
pub(crate) fn split_keys(text: &str) -> Vec<Name> {
    text.split(',').map(|key| key.trim().into()).collect()
}

/// A table such as `[params]` or `[matrix]`: bindings with no key in common. Each element of their
/// Cartesian product is a combination.
#[derive(Clone, Debug, Default)]
pub(crate) struct ParamTable {
    pub bindings: Vec<Binding>,
}

impl ParamTable {
    /// Reads TOML entries, each with [`Binding::single`] or [`Binding::axis`].
    pub fn read<'a>(
        entries: impl IntoIterator<Item = &'a Node>,
        read_binding: fn(&Node) -> Result<Binding>,
    ) -> Result<Self> {
        let mut seen = HashSet::new();
        let mut bindings = Vec::new();
        for entry in entries.into_iter().flat_map(Node::flatten) {
            let binding = read_binding(&entry)?;
            if let Some(key) = binding.keys.iter().find(|&key| !seen.insert(key.clone())) {
                return Err(entry.key_span.error(format!("`{key}` is given twice")));
            }
            check_key_count(seen.len(), &entry.key_span)?;
            bindings.push(binding);
        }
        Ok(Self { bindings })
    }

    pub fn is_empty(&self) -> bool {
        self.bindings.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = &Name> {
        self.bindings.iter().flat_map(|binding| &binding.keys)
    }

    /// Removes keys. The other keys of a linked axis stay linked.
    pub fn remove<K: AsRef<str>>(&mut self, keys: impl IntoIterator<Item = K>) {
        for key in keys {
            let key = key.as_ref();
            self.bindings
                .retain(|binding| binding.keys.iter().any(|own| own.as_ref() != key));
            for binding in &mut self.bindings {
                if let Some(position) = binding.position(key) {
                    binding.keys.remove(position);
                    for choice in Arc::make_mut(&mut binding.choices) {
                        choice.values.remove(position);
                    }
                }
            }
        }
    }

    /// Adds bindings that override the existing ones. A binding takes the position of the one that
    /// it replaces, which keeps the order of the runs.
    pub fn override_with(&mut self, later: &[Binding]) {
        for binding in later {
            match self.bindings.iter().position(|old| old.overlaps(binding)) {
                Some(position) => {
                    self.remove(&binding.keys);
                    self.bindings.insert(position, binding.clone());
                }
                None => self.bindings.push(binding.clone()),
            }
        }
    }

    /// Appends choices to the binding with the same keys. Returns whether there is such a binding.
    pub fn append_choices(&mut self, more: &Binding) -> Result<bool> {
        let Some(binding) = self
            .bindings
            .iter_mut()
            .find(|binding| binding.overlaps(more))
        else {
            return Ok(false);
        };
        if binding.keys != more.keys {
            let given = more.keys.join(",");
            let axis = binding.keys.join(",");
            return Err(
                Diagnostic::new(format!("`{given}` does not match the axis `{axis}`"))
                    .hint(format!("extend it as a whole: `{axis}+=[…]`"))
                    .with_span(&more.key_span),
            );
        }
        Arc::make_mut(&mut binding.choices).extend_from_slice(&more.choices);
        binding.is_axis = true;
        Ok(true)
    }

    /// Applies [`Binding::canonicalize`] to every binding.
    pub fn canonicalize(&mut self, workload: &dyn Workload, variant: Option<usize>) -> Result<()> {
        for binding in &mut self.bindings {
            binding.canonicalize(workload, variant)?;
        }
        Ok(())
    }

    /// The number of combinations, which is 1 for an empty table.
    pub fn combination_count(&self) -> usize {
        let sizes = self.bindings.iter().map(|binding| binding.choices.len());
        sizes.fold(1, usize::saturating_mul)
    }

    /// The keys and values of one combination. The last binding varies fastest with `index`.
    pub fn combination(&self, mut index: usize) -> impl Iterator<Item = (Name, Value)> {
        self.bindings.iter().rev().flat_map(move |binding| {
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
