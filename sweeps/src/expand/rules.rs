//! Finds the `when` rules that match a run.
//!
//! A generated recipe can have one rule for each of its runs. The rules are therefore indexed by
//! value, since testing every rule on every run would take quadratic time.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use crate::recipe::sections::{LABEL, Rule};
use crate::{Name, Params, Value};

/// A recipe's rules. A rule is identified by its position in `all`.
pub(super) struct RuleSet {
    pub all: Vec<Rule>,
    /// One matcher for each rule.
    matchers: Vec<Matcher>,
    /// By key and value, the rules that a run may match. Each rule is listed under one of its keys.
    index: HashMap<Name, HashMap<Value, Vec<usize>>>,
    /// The rules with an empty `match`, which match every run.
    unconditional: Vec<usize>,
}

/// A rule's `match`, in which the label counts as a parameter.
struct Matcher {
    conditions: Vec<Condition>,
    has_matched: Cell<bool>,
}

/// One entry of a `match`: a key, or several linked ones, and the accepted values.
struct Condition {
    keys: Vec<Name>,
    /// Each element has a value for each key. Values are normalized, so `1` matches `1.0`.
    accepted: HashSet<Vec<Value>>,
}

impl Condition {
    /// The accepted values of the first key.
    fn first_values(&self) -> HashSet<&Value> {
        self.accepted.iter().map(|values| &values[0]).collect()
    }
}

impl Matcher {
    fn new(rule: &Rule) -> Self {
        let mut conditions = Vec::new();
        for binding in &rule.conditions.bindings {
            let choices = binding.choices.iter();
            conditions.push(Condition {
                keys: binding.keys.clone(),
                accepted: choices
                    .map(|choice| choice.values.iter().map(Value::normalized).collect())
                    .collect(),
            });
        }
        if !rule.labels.is_empty() {
            let labels = rule.labels.iter();
            conditions.push(Condition {
                keys: vec![LABEL.into()],
                accepted: labels
                    .map(|(label, _)| vec![Value::Text(label.clone())])
                    .collect(),
            });
        }
        Self {
            conditions,
            has_matched: Cell::new(false),
        }
    }

    fn matches(&self, value_of: impl Fn(&str) -> Option<Value>) -> bool {
        self.conditions.iter().all(|condition| {
            let values: Option<Vec<_>> = condition.keys.iter().map(|key| value_of(key)).collect();
            values.is_some_and(|values| condition.accepted.contains(&values))
        })
    }
}

impl RuleSet {
    pub fn new(all: Vec<Rule>) -> Self {
        let matchers: Vec<_> = all.iter().map(Matcher::new).collect();
        let mut values_by_key: HashMap<&Name, HashSet<&Value>> = HashMap::new();
        for condition in matchers.iter().flat_map(|matcher| &matcher.conditions) {
            values_by_key
                .entry(&condition.keys[0])
                .or_default()
                .extend(condition.first_values());
        }
        let mut index: HashMap<Name, HashMap<Value, Vec<usize>>> = HashMap::new();
        let mut unconditional = Vec::new();
        for (rule, matcher) in matchers.iter().enumerate() {
            // The key with the most distinct values across all rules is the most selective.
            let selectivity = |condition: &&Condition| values_by_key[&condition.keys[0]].len();
            let Some(condition) = matcher.conditions.iter().max_by_key(selectivity) else {
                unconditional.push(rule);
                continue;
            };
            let by_value = index.entry(condition.keys[0].clone()).or_default();
            for value in condition.first_values() {
                by_value.entry(value.clone()).or_default().push(rule);
            }
        }
        Self {
            all,
            matchers,
            index,
            unconditional,
        }
    }

    /// The positions of the rules that match a run, in the recipe's order.
    pub fn matching(&self, label: &Name, params: &Params) -> Vec<usize> {
        let value_of = |key: &str| match key {
            LABEL => Some(Value::Text(label.clone())),
            _ => params.get(key).map(Value::normalized),
        };
        let indexed = self
            .index
            .iter()
            .filter_map(|(key, by_value)| by_value.get(&value_of(key)?));
        let candidates = indexed.flatten().chain(&self.unconditional).copied();
        let mut matched: Vec<_> = candidates
            .filter(|&rule| self.matchers[rule].matches(value_of))
            .collect();
        matched.sort_unstable();
        for &rule in &matched {
            self.matchers[rule].has_matched.set(true);
        }
        matched
    }

    /// The rules that [`Self::matching`] has never returned.
    pub fn unmatched(&self) -> impl Iterator<Item = &Rule> {
        let rules = self.all.iter().zip(&self.matchers);
        rules
            .filter(|(_, matcher)| !matcher.has_matched.get())
            .map(|(rule, _)| rule)
    }
}
