//! Finding the `when` rules that match a run, without trying each.

use std::collections::{HashMap, HashSet};

use crate::sections::{LABEL, Rule};
use crate::{Key, Params, Value};

/// A recipe's rules, each filed under the values that it accepts for one of its keys.
pub(crate) struct Rules {
    pub all: Vec<Rule>,
    by_value: HashMap<Key, HashMap<Value, Vec<usize>>>,
    /// Those that match every run.
    unconditional: Vec<usize>,
}

impl Rules {
    pub fn new(all: Vec<Rule>) -> Self {
        let mut spread: HashMap<Key, HashSet<Value>> = HashMap::new();
        for (key, values) in all.iter().flat_map(accepted) {
            spread.entry(key).or_default().extend(values);
        }
        let mut by_value: HashMap<_, HashMap<_, Vec<_>>> = HashMap::new();
        let mut unconditional = Vec::new();
        for (index, rule) in all.iter().enumerate() {
            // The key on which the rules differ most tells them apart best.
            let Some((key, values)) = accepted(rule).max_by_key(|(key, _)| spread[key].len())
            else {
                unconditional.push(index);
                continue;
            };
            let filed = by_value.entry(key).or_default();
            for value in values {
                filed.entry(value).or_default().push(index);
            }
        }
        Self {
            all,
            by_value,
            unconditional,
        }
    }

    /// The places of the rules that match, in the recipe's order.
    pub fn matching(&self, label: &Key, params: &Params) -> Vec<usize> {
        let row = Value::Text(label.clone());
        let filed = self.by_value.iter().filter_map(|(key, rules)| {
            rules.get(if **key == *LABEL {
                &row
            } else {
                params.get(key)?
            })
        });
        let candidates = filed.flatten().chain(&self.unconditional).copied();
        let mut found: Vec<_> = candidates
            .filter(|&index| self.all[index].matches(label, params))
            .collect();
        found.sort_unstable();
        found
    }
}

/// Each key that a rule looks at, with the values that can pass.
fn accepted(rule: &Rule) -> impl Iterator<Item = (Key, HashSet<Value>)> {
    let labels = rule
        .labels
        .iter()
        .map(|(label, _)| Value::Text(label.clone()));
    let labels = (!rule.labels.is_empty()).then(|| (LABEL.into(), labels.collect()));
    let conditions = rule.conditions.0.iter().map(|binding| {
        let values = binding
            .choices
            .iter()
            .map(|choice| choice.values[0].clone());
        (binding.keys[0].clone(), values.collect())
    });
    conditions.chain(labels)
}
