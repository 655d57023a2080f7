//! Cells as a table, in each format.

mod csv;
mod differences;
mod latex;
mod markdown;
mod means;
mod metric;
mod plain;
pub(crate) mod sheet;
mod terminal;

use indexmap::IndexSet;
use sweeps::{Key, Value};

use crate::Cell;
use crate::summary::{grouped, identity};
pub use metric::Metric;
pub use plain::{Entry, Plain};
use sheet::{Column, Sheet};

/// Figures on different corpora do not compete, and are not drawn on one scale.
const DATASET: &str = "dataset";

/// Starts the heading of a parameter that has the name of one of the table's own columns.
const PARAMETER_PREFIX: &str = "params.";

/// What a table shows, and where.
#[derive(Clone, Debug, Default)]
pub struct Table {
    /// In the order of the rows.
    pub cells: Vec<Cell>,
    /// The order of the keys that tell cells of one label apart.
    pub axes: Vec<Key>,
    /// The parameters whose values become groups of columns.
    pub columns: Vec<String>,
    /// The metrics of each group.
    pub metrics: Vec<Metric>,
    /// What the cells were compared with, as the user named it.
    pub against: Option<String>,
    /// What a reader must be told, besides what the cells themselves say.
    pub notes: Vec<String>,
}

impl Table {
    /// Aligned text with no control character. Columns that do not fit in `width` go below.
    pub fn terminal(&self, width: Option<usize>) -> String {
        self.each_sheet("\n", |sheet| terminal::render(sheet, width))
    }

    /// GitHub's Markdown.
    pub fn markdown(&self) -> String {
        self.each_sheet("\n", markdown::render)
    }

    /// `tabular` environments that need the package booktabs.
    pub fn latex(&self) -> String {
        self.each_sheet("\n\\bigskip\n", latex::render)
    }

    /// A row for each cell, unscaled and unrounded.
    pub fn csv(&self) -> String {
        csv::render(self)
    }

    /// What a reader must be told in every format.
    pub fn remarks(&self) -> Vec<String> {
        let pooled: IndexSet<&str> = (self.cells.iter())
            .flat_map(|cell| &cell.averaged_over)
            .map(|key| &**key)
            .collect();
        let pooled = (!pooled.is_empty()).then(|| {
            let keys = Vec::from_iter(pooled).join(", ");
            let has_one_seed = |cell: &Cell| cell.place.contains_key("seed");
            let seeds = match self.cells.iter().all(has_one_seed) {
                true => "",
                false => ", as well as over seeds",
            };
            format!(
                "Averaged over {keys}{seeds}: n counts runs, and ± is the spread of all of them."
            )
        });
        pooled.into_iter().chain(self.notes.clone()).collect()
    }

    fn each_sheet(&self, between: &str, render: impl Fn(&Sheet) -> String) -> String {
        let texts: Vec<String> = self.sheets().iter().map(render).collect();
        texts.join(between)
    }

    pub(crate) fn sheets(&self) -> Vec<Sheet> {
        let differences = (self.against.as_ref()).map(|against| differences::sheet(self, against));
        [means::sheet(self)]
            .into_iter()
            .chain(differences)
            .collect()
    }

    /// The keys that any of these cells has a place on, in the recipe's order.
    pub(crate) fn axes_of(&self, cells: &[&Cell]) -> Vec<Key> {
        let used: IndexSet<&Key> = cells.iter().flat_map(|cell| cell.place.keys()).collect();
        let known = self.axes.iter().filter(|key| used.contains(key));
        let ordered: IndexSet<&Key> = known.chain(used.iter().copied()).collect();
        ordered.into_iter().cloned().collect()
    }

    fn group_of(&self, cell: &Cell) -> Vec<Option<Value>> {
        self.columns.iter().map(|key| cell.value(key)).collect()
    }

    /// What the cells of a cell's contest have in common.
    pub(crate) fn contest_title(&self, cell: &Cell) -> String {
        let keys: IndexSet<String> = self
            .columns
            .iter()
            .cloned()
            .chain([DATASET.to_owned()])
            .collect();
        title(&Vec::from_iter(keys), cell)
    }

    /// The cells whose figures can be compared with each other.
    pub(crate) fn contests(&self) -> Vec<Vec<&Cell>> {
        grouped(&self.cells, |cell| {
            identity(&(self.group_of(cell), cell.value(DATASET)))
        })
    }
}

/// Such as "mosi, lr=0.1".
fn title(keys: &[String], cell: &Cell) -> String {
    let word = |key: &String| {
        let value = cell.value(key)?;
        Some((value.as_str()).map_or_else(|| format!("{key}={value}"), str::to_owned))
    };
    Vec::from_iter(keys.iter().filter_map(word)).join(", ")
}

/// The columns that name these cells.
fn key_columns(cells: &[&Cell], axes: &[Key]) -> Vec<Column> {
    let label = |cell: &&Cell| {
        Some(format!(
            "{}{}",
            cell.label,
            cell.caveat.map_or("", |_| " †")
        ))
    };
    let axis = |key: &Key| {
        let values = cells
            .iter()
            .map(|cell| Some(cell.place.get(key)?.to_string()));
        if ["n", crate::LABEL].contains(&key.as_ref()) {
            Column::new(&format!("{PARAMETER_PREFIX}{key}"), values)
        } else {
            Column::new(key, values)
        }
    };
    let labels = Column::new(crate::LABEL, cells.iter().map(label));
    [labels].into_iter().chain(axes.iter().map(axis)).collect()
}

#[cfg(test)]
mod tests;
