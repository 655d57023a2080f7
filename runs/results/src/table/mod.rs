//! Tables of results, and their output formats.
//!
//! A [`Table`] is first formatted as one or two `TextTable`s (`means`, `differences`), which the
//! terminal, Markdown, LaTeX and HTML renderers then lay out. CSV is made from the cells directly.

mod csv;
mod differences;
mod latex;
mod markdown;
mod means;
mod metric;
mod simple;
mod terminal;
pub(crate) mod text_table;

use std::collections::HashSet;

use indexmap::IndexSet;
use sweeps::{Name, SEED, Value};

use crate::aggregate::group_by;
use crate::merge::unused_key;
use crate::{Cell, LABEL, hash_key};
pub use metric::Metric;
pub use simple::{SimpleTable, TableValue};
use text_table::{Column, TextTable};

/// The prefix of a parameter's heading if one of the table's own columns has the same name.
const PARAMETER_PREFIX: &str = "params.";

/// Aggregated results, with the description of how to show them.
#[derive(Clone, Debug, Default)]
pub struct Table {
    /// The cells, in the order of the rows.
    pub cells: Vec<Cell>,
    /// The order in which the cells' coordinates are shown.
    pub axes: Vec<Name>,
    /// The parameters whose values become groups of columns.
    pub columns: Vec<String>,
    /// The metrics shown in each group of columns.
    pub metrics: Vec<Metric>,
    /// Further parameters whose values make cells incomparable: see [`crate::Reporter::facets`].
    pub facets: &'static [&'static str],
    /// The argument of `--against`.
    pub against: Option<String>,
    /// Notes to print below the table.
    pub notes: Vec<String>,
}

impl Table {
    /// Concatenates the tables of several recipes. Each cell gets its recipe's name as a parameter.
    pub fn concat(tables: Vec<(&str, Self)>) -> Self {
        let cells = tables.iter().flat_map(|(_, table)| &table.cells);
        let recipe_key = unused_key("recipe_name", cells.map(|cell| &cell.params));
        let mut metric_names = HashSet::new();
        let mut joined = Self {
            axes: vec![recipe_key.clone()],
            ..Self::default()
        };
        for (name, table) in tables {
            for mut cell in table.cells {
                cell.params.insert(recipe_key.clone(), name.into());
                cell.coords.insert(recipe_key.clone(), name.into());
                joined.cells.push(cell);
            }
            for metric in table.metrics {
                if metric_names.insert(metric.name.clone()) {
                    joined.metrics.push(metric);
                }
            }
            for note in table.notes {
                joined.notes.push(format!("{name}: {note}"));
            }
            joined.axes.extend(table.axes);
            joined.against = table.against;
        }
        joined
    }

    /// Renders aligned text without control characters. Columns beyond `width` continue below.
    pub fn terminal(&self, width: Option<usize>) -> String {
        self.render("\n", |table| terminal::render(table, width))
    }

    /// Renders GitHub-flavoured Markdown.
    pub fn markdown(&self) -> String {
        self.render("\n", markdown::render)
    }

    /// Renders LaTeX `tabular` environments, which need the package booktabs.
    pub fn latex(&self) -> String {
        self.render("\n\\bigskip\n", latex::render)
    }

    /// Renders CSV with one row per cell. The values are neither scaled nor rounded.
    pub fn csv(&self) -> String {
        csv::render(self)
    }

    /// [`Self::notes`], after a note that names the keys that the cells are averaged over.
    pub fn all_notes(&self) -> Vec<String> {
        let mut notes = self.notes.clone();
        let keys = self.cells.iter().flat_map(|cell| &cell.averaged_over);
        let keys: IndexSet<&str> = keys.map(AsRef::as_ref).collect();
        if !keys.is_empty() {
            let mut keys = Vec::from_iter(keys).join(", ");
            if !self.cells.iter().all(|cell| cell.coords.contains_key(SEED)) {
                keys += ", as well as over seeds";
            }
            let note =
                format!("Averaged over {keys}: n counts runs, and ± is the spread of all of them.");
            notes.insert(0, note);
        }
        notes
    }

    /// Renders each text table with `render`, and joins them with `separator`.
    fn render(&self, separator: &str, render: impl Fn(&TextTable) -> String) -> String {
        Vec::from_iter(self.text_tables().iter().map(render)).join(separator)
    }

    /// The table of means, and with `--against` the table of differences.
    pub(crate) fn text_tables(&self) -> Vec<TextTable> {
        let mut tables = vec![means::format(self)];
        if let Some(against) = &self.against {
            tables.push(differences::format(self, against));
        }
        tables
    }

    /// The axes on which any of `cells` has a coordinate, in the recipe's order.
    pub(crate) fn axes_of(&self, cells: &[&Cell]) -> Vec<Name> {
        let used: IndexSet<&Name> = cells.iter().flat_map(|cell| cell.coords.keys()).collect();
        let known = self.axes.iter().filter(|key| used.contains(key));
        let ordered: IndexSet<&Name> = known.chain(used.iter().copied()).collect();
        ordered.into_iter().cloned().collect()
    }

    /// The parameters that two cells must share to be compared: those of the columns and the facets.
    fn comparison_keys(&self) -> Vec<&str> {
        let columns = self.columns.iter().map(String::as_str);
        let keys: IndexSet<&str> = columns.chain(self.facets.iter().copied()).collect();
        Vec::from_iter(keys)
    }

    /// Groups the cells that can be compared with each other, for bold type and for charts.
    pub(crate) fn comparable_groups(&self) -> Vec<Vec<&Cell>> {
        self.group_cells(&self.comparison_keys())
    }

    /// The title of the comparable group that contains `cell`.
    pub(crate) fn comparable_group_title(&self, cell: &Cell) -> String {
        group_title(&self.comparison_keys(), cell)
    }

    /// Groups the cells by their values of `keys`.
    fn group_cells(&self, keys: &[&str]) -> Vec<Vec<&Cell>> {
        group_by(&self.cells, |cell| {
            hash_key(&Vec::from_iter(keys.iter().map(|key| cell.value(key))))
        })
    }
}

/// A cell's values of `keys`, such as "cifar10, lr=0.1". A text value is shown without its key.
fn group_title(keys: &[&str], cell: &Cell) -> String {
    let part = |key: &&str| match cell.value(key)? {
        Value::Text(text) => Some(text.to_string()),
        value => Some(format!("{key}={value}")),
    };
    Vec::from_iter(keys.iter().filter_map(part)).join(", ")
}

/// The columns that identify each of `cells`: its label, and its coordinates on `axes`.
fn key_columns(cells: &[&Cell], axes: &[Name]) -> Vec<Column> {
    let labels = cells.iter().map(|cell| match cell.caveat {
        Some(_) => Some(format!("{} †", cell.label)),
        None => Some(cell.label.to_string()),
    });
    let mut columns = vec![Column::new(LABEL, labels)];
    for key in axes {
        let is_reserved = ["n", LABEL].contains(&key.as_ref());
        let prefix = if is_reserved { PARAMETER_PREFIX } else { "" };
        let values = cells
            .iter()
            .map(|cell| Some(cell.coords.get(key)?.to_string()));
        columns.push(Column::new(&format!("{prefix}{key}"), values));
    }
    columns
}

#[cfg(test)]
mod tests;
