//! Finding the `when` rules that match a run, without trying each.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use crate::sections::{LABEL, Rule};
use crate::{Name, Params, Value};

/// A recipe's rules, each filed under the values that it accepts for one of its keys.
pub(crate) struct Rules {
    pub all: Vec<Rule>,
    /// One for each rule.
    matchers: Vec<Matcher>,
    by_value: HashMap<Name, HashMap<Value, Vec<usize>>>,
    /// Those that match every run.
    unconditional: Vec<usize>,
}

/// A rule's `match`, as sets of normalized values: `1` matches `1.0`.
struct Matcher {
    /// The keys of each condition, and the combinations of their values that pass.
    conditions: Vec<(Vec<Name>, HashSet<Vec<Value>>)>,
    has_matched: Cell<bool>,
}

impl Matcher {
    fn new(rule: &Rule) -> Self {
        let mut conditions = Vec::new();
        for binding in &rule.conditions.0 {
            let choices = binding.choices.iter();
            let accepted =
                choices.map(|choice| choice.values.iter().map(Value::normalized).collect());
            conditions.push((binding.keys.clone(), accepted.collect()));
        }
        if !rule.labels.is_empty() {
            let labels = rule.labels.iter();
            let accepted = labels.map(|(label, _)| vec![Value::Text(label.clone())]);
            conditions.push((vec![LABEL.into()], accepted.collect()));
        }
        Self {
            conditions,
            has_matched: Cell::new(false),
        }
    }

    /// The first key of each condition, with the values that can pass.
    fn accepted(&self) -> impl Iterator<Item = (&Name, HashSet<&Value>)> {
        let conditions = self.conditions.iter();
        conditions
            .map(|(keys, accepted)| (&keys[0], accepted.iter().map(|values| &values[0]).collect()))
    }

    fn matches(&self, value_of: impl Fn(&Name) -> Option<Value>) -> bool {
        self.conditions.iter().all(|(keys, accepted)| {
            let values: Option<Vec<_>> = keys.iter().map(&value_of).collect();
            values.is_some_and(|values| accepted.contains(&values))
        })
    }
}

impl Rules {
    pub fn new(all: Vec<Rule>) -> Self {
        let matchers: Vec<_> = all.iter().map(Matcher::new).collect();
        let mut spread: HashMap<&Name, HashSet<&Value>> = HashMap::new();
        for (key, values) in matchers.iter().flat_map(Matcher::accepted) {
            spread.entry(key).or_default().extend(values);
        }
        let mut by_value: HashMap<_, HashMap<_, Vec<_>>> = HashMap::new();
        let mut unconditional = Vec::new();
        for (index, matcher) in matchers.iter().enumerate() {
            // The key on which the rules differ most tells them apart best.
            let Some((key, values)) = matcher.accepted().max_by_key(|(key, _)| spread[key].len())
            else {
                unconditional.push(index);
                continue;
            };
            let filed = by_value.entry(key.clone()).or_default();
            for value in values {
                filed.entry(value.clone()).or_default().push(index);
            }
        }
        Self {
            all,
            matchers,
            by_value,
            unconditional,
        }
    }

    /// The places of the rules that match, in the recipe's order.
    pub fn matching(&self, label: &Name, params: &Params) -> Vec<usize> {
        if self.all.is_empty() {
            return Vec::new();
        }
        let value_of = |key: &Name| {
            if **key == *LABEL {
                Some(Value::Text(label.clone()))
            } else {
                params.get(key).map(Value::normalized)
            }
        };
        let label_key = Name::from(LABEL);
        let keys = params
            .keys()
            .filter(|key| **key != label_key)
            .chain([&label_key]);
        let filed = keys.filter_map(|key| self.by_value.get(key)?.get(&value_of(key)?));
        let candidates = filed.flatten().chain(&self.unconditional).copied();
        let mut found: Vec<_> = candidates
            .filter(|&index| self.matchers[index].matches(value_of))
            .collect();
        found.sort_unstable();
        for &index in &found {
            self.matchers[index].has_matched.set(true);
        }
        found
    }

    /// The rules that [`Self::matching`] has never found.
    pub fn unmatched(&self) -> impl Iterator<Item = &Rule> {
        let rules = self.all.iter().zip(&self.matchers);
        rules.filter_map(|(rule, matcher)| (!matcher.has_matched.get()).then_some(rule))
    }
}
