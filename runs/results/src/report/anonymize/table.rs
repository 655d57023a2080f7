//! Anonymizes a table, whose rows must stay apart.

use std::collections::{HashMap, HashSet};

use indexmap::IndexSet;
use sweeps::{Key, Value};

use super::Anonymizer;
use crate::{Entry, Plain, Table};

/// The most parts of a path that are shown to tell it from another.
const MAX_DEPTH: usize = 4;

/// The texts that change, with what they become.
type Renames = HashMap<Key, Key>;

impl Anonymizer {
    /// Rewrites a table's labels, values, metric names and notes. Returns whether any has changed.
    pub fn table(&self, table: &mut Table) -> bool {
        let mut values: HashMap<Key, IndexSet<Key>> = HashMap::new();
        for cell in &table.cells {
            for (key, value) in cell.place.iter().chain(&cell.params) {
                collect_texts(value, values.entry(key.clone()).or_default());
            }
        }
        let values: HashMap<Key, Renames> = values
            .into_iter()
            .map(|(key, texts)| (key, self.renames(texts)))
            .collect();
        let labels = self.renames(table.cells.iter().map(|cell| cell.label.clone()).collect());
        let metrics = table.metrics.iter().map(|metric| Key::from(&*metric.name));
        let metrics = self.renames(metrics.collect());

        for cell in &mut table.cells {
            if let Some(label) = labels.get(&cell.label) {
                cell.label = label.clone();
            }
            for (key, value) in cell.place.iter_mut().chain(&mut cell.params) {
                *value = renamed(value, &values[key]);
            }
            for (old, new) in &metrics {
                if let Some(statistic) = cell.metrics.shift_remove(&**old) {
                    cell.metrics.insert(new.to_string(), statistic);
                }
            }
        }
        for metric in &mut table.metrics {
            if let Some(name) = metrics.get(&*metric.name) {
                metric.name = name.to_string();
            }
        }
        for note in table.notes.iter_mut().chain(&mut table.against) {
            *note = self.text(note);
        }
        let axes = table.axes.iter().filter_map(|key| values.get(key));
        axes.chain([&labels, &metrics])
            .any(|renames| !renames.is_empty())
    }

    /// Rewrites a table's fields of text. Returns whether any has changed.
    pub fn plain(&self, table: &mut Plain) -> bool {
        let text = |entry: &Entry| match entry {
            Entry::Text(text) => Some(Key::from(&**text)),
            _ => None,
        };
        let renames = self.renames(table.rows.iter().flatten().filter_map(text).collect());
        for entry in table.rows.iter_mut().flatten() {
            if let Some(new) = text(entry).and_then(|old| renames.get(&old)) {
                *entry = Entry::Text(new.to_string());
            }
        }
        !renames.is_empty()
    }

    /// Different texts stay different: paths keep more of their parts, and else they are numbered.
    fn renames(&self, texts: IndexSet<Key>) -> Renames {
        let at_depth = |depth| Vec::from_iter(texts.iter().map(|text| self.keeping(text, depth)));
        let are_distinct =
            |new: &Vec<String>| HashSet::<&String>::from_iter(new).len() == new.len();
        let numbered = || {
            let numbered = at_depth(1).into_iter().zip(&texts).zip(1..);
            Vec::from_iter(numbered.map(|((new, old), number)| {
                if new == **old {
                    new
                } else {
                    format!("{new} ({number})")
                }
            }))
        };
        let new = (1..=MAX_DEPTH).map(at_depth).find(are_distinct);
        let pairs = texts.iter().zip(new.unwrap_or_else(numbered));
        pairs
            .filter(|(old, new)| ***old != **new)
            .map(|(old, new)| (old.clone(), new.into()))
            .collect()
    }
}

fn collect_texts(value: &Value, texts: &mut IndexSet<Key>) {
    match value {
        Value::Text(text) => {
            texts.insert(text.clone());
        }
        Value::List(items) => items.iter().for_each(|item| collect_texts(item, texts)),
        _ => {}
    }
}

fn renamed(value: &Value, renames: &Renames) -> Value {
    match value {
        Value::Text(text) => Value::Text(renames.get(text).unwrap_or(text).clone()),
        Value::List(items) => {
            Value::List(items.iter().map(|item| renamed(item, renames)).collect())
        }
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::anonymizer;

    #[test]
    fn different_paths_stay_different() {
        for (paths, wanted) in [
            (["/d/x/a.pt", "/d/x/b.pt"], [".../a.pt", ".../b.pt"]),
            (["/d/x/a/m", "/d/x/b/m"], [".../a/m", ".../b/m"]),
            (["/d/ann/m", "/d/bob/m"], [".../m (1)", ".../m (2)"]),
        ] {
            let renames = anonymizer().renames(paths.map(Into::into).into());
            assert_eq!(paths.map(|path| &*renames[path]), wanted);
        }
    }
}
