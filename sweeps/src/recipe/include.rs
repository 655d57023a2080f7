//! `include`: several recipes that run as one sweep.

use indexmap::IndexMap;

use super::Settings;
use super::error::Result;
use crate::{COMMAND, Diagnostic, Node, Recipe, Span, WithSpan};

/// Collects the recipes that one recipe includes.
pub(super) struct IncludeBuilder {
    /// The recipe that has the `include`.
    outer: Recipe,
    /// The included recipes, by name.
    parts: IndexMap<String, Recipe>,
    /// The merged settings of the included recipes.
    settings: Settings,
}

impl IncludeBuilder {
    /// Checks that `outer`, whose `include` is `list`, defines no runs itself.
    pub fn new(outer: Recipe, list: &Node) -> Result<Self> {
        let has_grid = !(outer.params.is_empty()
            && outer.matrix.is_empty()
            && outer.variants.is_empty()
            && outer.rules.is_empty()
            && outer.rounds.is_empty());
        let has_table = |key: &&str| outer.tables.get(key).is_some();
        if has_grid || ["report", COMMAND, "resources"].iter().any(has_table) {
            let message = "a recipe with `include` has no parameters, rows or table of its own";
            return Err(Diagnostic::new(message)
                .hint("put them in an included recipe, or change all with `--set`")
                .with_span(&list.key_span));
        }
        if list.items().is_empty() {
            return Err(list.span.error("`include` is an empty list"));
        }
        Ok(Self {
            outer,
            parts: IndexMap::new(),
            settings: Settings::new(),
        })
    }

    /// Adds a recipe, or the recipes that it includes in turn. `span` is its item in `include`.
    pub fn add(&mut self, included: Recipe, span: &Span) -> Result<()> {
        self.outer.uses_built_in |= included.uses_built_in;
        for key in merge_settings(&mut self.settings, &included.settings) {
            if !contains_setting(&self.outer.settings, &key) {
                let message = format!("the included recipes disagree on `{}`", key.join("."));
                return Err(Diagnostic::new(message)
                    .hint("one sweep has one value: give it in this recipe")
                    .with_span(span));
            }
        }
        let parts = if included.parts.is_empty() {
            vec![included]
        } else {
            included.parts
        };
        for part in parts {
            let path = part.path.clone();
            let first = self.parts.entry(part.name.clone()).or_insert(part);
            if first.path != path {
                let message = format!("two included recipes have the name `{}`", first.name);
                return Err(span.error(message));
            }
        }
        Ok(())
    }

    /// The outer recipe with its parts. Its own settings override theirs.
    pub fn finish(mut self) -> Recipe {
        merge_settings(&mut self.settings, &self.outer.settings);
        Recipe {
            parts: self.parts.into_values().collect(),
            settings: self.settings,
            ..self.outer
        }
    }
}

/// Merges `later` into `settings`, recursively. Returns the key path of each value that changed.
fn merge_settings(settings: &mut Settings, later: &Settings) -> Vec<Vec<String>> {
    let mut changed = Vec::new();
    for (key, value) in later {
        let current = settings.entry(key).or_insert_with(|| value.clone());
        if let (Some(current), Some(table)) = (current.as_object_mut(), value.as_object()) {
            for mut path in merge_settings(current, table) {
                path.insert(0, key.clone());
                changed.push(path);
            }
        } else {
            if current != value {
                changed.push(vec![key.clone()]);
            }
            *current = value.clone();
        }
    }
    changed
}

/// Whether `settings` has a value at the nested keys `key_path`.
fn contains_setting(settings: &Settings, key_path: &[String]) -> bool {
    let mut value = settings.get(&key_path[0]);
    for key in &key_path[1..] {
        value = value.and_then(|table| table.get(key));
    }
    value.is_some()
}
