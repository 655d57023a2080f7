//! Several recipes as one.

use indexmap::IndexMap;

use crate::error::Place;
use crate::recipe::Settings;
use crate::syntax::{Node, Result};
use crate::{Diagnostic, Recipe};

/// A recipe with `include`, while its parts are added.
pub(crate) struct Inclusion {
    whole: Recipe,
    /// By name.
    parts: IndexMap<String, Recipe>,
    /// Those of the parts.
    settings: Settings,
}

impl Inclusion {
    pub fn new(whole: Recipe, list: &Node) -> Result<Self> {
        let has_grid = !(whole.params.0.is_empty()
            && whole.matrix.0.is_empty()
            && whole.variants.is_empty()
            && whole.rules.is_empty()
            && whole.rounds.is_empty());
        let mut tables = ["report", "command", "resources"].into_iter();
        if has_grid || tables.any(|key| whole.rest.get(key).is_some()) {
            let fault = Diagnostic::new(
                "a recipe with `include` has no parameters, rows or table of its own",
            )
            .hint("put them in an included recipe, or change all with `--set`");
            return Err(list.key_place.blame(fault));
        }
        if list.items().is_empty() {
            return Err(list.place.error("`include` is an empty list"));
        }
        Ok(Self {
            whole,
            parts: IndexMap::new(),
            settings: Settings::new(),
        })
    }

    /// Adds a recipe, or those that it includes in turn.
    pub fn add(&mut self, part: Recipe, named_at: &Place) -> Result<()> {
        self.whole.uses_library |= part.uses_library;
        let changed = lay_over(&mut self.settings, &part.settings);
        if let Some(key) = changed.iter().find(|key| !has(&self.whole.settings, key)) {
            let fault = Diagnostic::new(format!(
                "the included recipes disagree on `{}`",
                key.join(".")
            ))
            .hint("one sweep has one value: give it in this recipe");
            return Err(named_at.blame(fault));
        }
        let tables = if part.parts.is_empty() {
            vec![part]
        } else {
            part.parts
        };
        for table in tables {
            let (name, path) = (table.name.clone(), table.path.clone());
            let known = self.parts.entry(name).or_insert(table);
            if known.path != path {
                return Err(named_at.error(format!(
                    "two included recipes have the name `{}`",
                    known.name
                )));
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Recipe {
        lay_over(&mut self.settings, &self.whole.settings);
        Recipe {
            parts: self.parts.into_values().collect(),
            settings: self.settings,
            ..self.whole
        }
    }
}

/// Lets `later` win, key by key within a table. Gives the keys whose values it has changed.
fn lay_over(settings: &mut Settings, later: &Settings) -> Vec<Vec<String>> {
    let mut changed = Vec::new();
    for (key, value) in later {
        let known = settings.entry(key).or_insert_with(|| value.clone());
        if let (Some(known), Some(table)) = (known.as_object_mut(), value.as_object()) {
            let inner = lay_over(known, table).into_iter();
            changed.extend(inner.map(|rest| [vec![key.clone()], rest].concat()));
        } else if std::mem::replace(known, value.clone()) != *value {
            changed.push(vec![key.clone()]);
        }
    }
    changed
}

fn has(settings: &Settings, key: &[String]) -> bool {
    let first = settings.get(&key[0]);
    (key[1..].iter().fold(first, |table, part| table?.get(part))).is_some()
}
