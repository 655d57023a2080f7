//! Anonymizes tables, so that different rows still have different names.

use std::collections::{HashMap, HashSet};

use indexmap::IndexSet;
use sweeps::{Name, Value};

use super::Anonymizer;
use crate::{SimpleTable, Table, TableValue};

/// The maximum number of path components that are kept to distinguish two paths.
const MAX_DEPTH: usize = 4;

/// The replacement of each text that anonymizing changes.
type Renames = HashMap<Name, Name>;

impl Anonymizer {
    /// Rewrites a table's labels, values, metric names and notes. Returns whether any has changed.
    pub fn table(&self, table: &mut Table) -> bool {
        let mut values: HashMap<Name, IndexSet<Name>> = HashMap::new();
        for cell in &table.cells {
            for (key, value) in cell.coords.iter().chain(&cell.params) {
                collect_texts(value, values.entry(key.clone()).or_default());
            }
        }
        let values: HashMap<Name, Renames> = values
            .into_iter()
            .map(|(key, texts)| (key, self.renames(texts)))
            .collect();
        let labels = self.renames(table.cells.iter().map(|cell| cell.label.clone()).collect());
        let metrics = table.metrics.iter().map(|metric| Name::from(&*metric.name));
        let metrics = self.renames(metrics.collect());

        for cell in &mut table.cells {
            if let Some(label) = labels.get(&cell.label) {
                cell.label = label.clone();
            }
            for (key, value) in cell.coords.iter_mut().chain(&mut cell.params) {
                *value = renamed(value, &values[key]);
            }
            for (old, new) in &metrics {
                if let Some(statistic) = cell.metrics.shift_remove(old.as_ref()) {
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

    /// Rewrites a table's text fields. Returns whether any has changed.
    pub fn simple_table(&self, table: &mut SimpleTable) -> bool {
        let text = |entry: &TableValue| match entry {
            TableValue::Text(text) => Some(Name::from(text.as_str())),
            _ => None,
        };
        let renames = self.renames(table.rows.iter().flatten().filter_map(text).collect());
        for entry in table.rows.iter_mut().flatten() {
            if let Some(new) = text(entry).and_then(|old| renames.get(&old)) {
                *entry = TableValue::Text(new.to_string());
            }
        }
        !renames.is_empty()
    }

    /// Anonymizes texts so that they stay distinct. Paths keep more components if necessary, and
    /// if that is not enough, the changed texts are numbered.
    fn renames(&self, texts: IndexSet<Name>) -> Renames {
        let at_depth =
            |depth| Vec::from_iter(texts.iter().map(|text| self.text_with_depth(text, depth)));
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
            .filter(|(old, new)| old.as_ref() != new)
            .map(|(old, new)| (old.clone(), new.into()))
            .collect()
    }
}

/// Adds a text value, or the text items of a list, to `texts`.
fn collect_texts(value: &Value, texts: &mut IndexSet<Name>) {
    match value {
        Value::Text(text) => {
            texts.insert(text.clone());
        }
        Value::List(items) => {
            for item in items.iter() {
                collect_texts(item, texts);
            }
        }
        _ => {}
    }
}

/// The value with each text in it replaced according to `renames`.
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
