//! Formats the table of means, with one row for each label and coordinates.

use std::collections::HashSet;
use std::ptr;

use indexmap::{IndexMap, IndexSet};

use super::text_table::{Column, NO_VALUE, TextTable};
use super::{Metric, Table, group_title, key_columns};
use crate::aggregate::group_by;
use crate::{Cell, Published, Statistic, hash_key};

/// A set of a table's cells, by address.
type CellSet = HashSet<*const Cell>;

/// Lays out the means, with a group of columns for each value of the table's column keys.
pub fn format(table: &Table) -> TextTable {
    let column_keys = Vec::from_iter(table.columns.iter().map(String::as_str));
    let mut axes = table.axes_of(&Vec::from_iter(&table.cells));
    axes.retain(|key| !column_keys.contains(&key.as_ref()));
    let row_key = |cell: &Cell| {
        let coords = Vec::from_iter(axes.iter().map(|key| cell.coords.get(key)));
        hash_key(&(&cell.label, coords))
    };
    // One cell represents each row. It is one with a caveat if there is any, so the row gets the †.
    let mut rows = Vec::new();
    for row in group_by(&table.cells, |cell| row_key(cell)) {
        let with_caveat = row.iter().find(|cell| cell.caveat.is_some());
        rows.push(*with_caveat.unwrap_or(&row[0]));
    }
    let mut output = TextTable {
        keys: key_columns(&rows, &axes),
        notes: notes(table),
        ..TextTable::default()
    };
    let best = Vec::from_iter(table.metrics.iter().map(|metric| best_cells(table, metric)));
    for group in table.group_cells(&column_keys) {
        let title = group_title(&column_keys, group[0]);
        let by_row: IndexMap<_, _> = group.iter().map(|&cell| (row_key(cell), cell)).collect();
        let cells = Vec::from_iter(rows.iter().map(|row| by_row.get(&row_key(row)).copied()));
        let counts = cells.iter().map(|cell| cell.map(format_run_count));
        let mut columns = vec![Column::new("n", counts)];
        for (metric, best) in table.metrics.iter().zip(&best) {
            columns.push(mean_column(&cells, metric, best));
            if let Some(column) = published_column(&cells, metric) {
                columns.push(column);
            }
        }
        for mut column in columns {
            column.group = title.clone();
            output.values.push(column);
        }
    }
    complete_footer(&mut output, rows.len());
    output
}

fn notes(table: &Table) -> Vec<String> {
    let caveats: IndexSet<_> = table.cells.iter().filter_map(|cell| cell.caveat).collect();
    let caveats = caveats.into_iter().map(|caveat| format!("† {caveat}"));
    caveats.chain(table.all_notes()).collect()
}

/// If any column ends with a number of test cases, labels that row and pads the other columns.
fn complete_footer(table: &mut TextTable, rows: usize) {
    table.has_footer = table.values.iter().any(|column| column.fields.len() > rows);
    if !table.has_footer {
        return;
    }
    table.keys[0].push("test cases".to_owned());
    for column in table.keys.iter_mut().chain(&mut table.values) {
        if column.fields.len() == rows {
            column.push(String::new());
        }
    }
}

/// A metric's column. `cells` has each row's cell in this group of columns, if there is one.
fn mean_column(cells: &[Option<&Cell>], metric: &Metric, best: &CellSet) -> Column {
    let means = cells.iter().map(|&cell| format_mean(cell?, metric));
    let mut column = Column::new(&metric.name, means);
    column.higher_is_better = metric.higher_is_better;
    for (field, cell) in column.fields.iter_mut().zip(cells) {
        field.is_best = cell.is_some_and(|cell| best.contains(&ptr::from_ref(cell)));
    }
    let cases = |&cell: &Option<&Cell>| cell?.metrics.get(&metric.name)?.cases;
    push_case_count(&mut column, cells.iter().filter_map(cases));
    column
}

/// The column of a metric's published values, if any cell has one.
fn published_column(cells: &[Option<&Cell>], metric: &Metric) -> Option<Column> {
    let published: Vec<Option<&Published>> = cells
        .iter()
        .map(|&cell| cell?.metrics.get(&metric.name)?.published.as_ref())
        .collect();
    if published.iter().all(Option::is_none) {
        return None;
    }
    let format = |published: &Published| {
        let distance = match published.distance {
            Some(distance) => metric.format_signed(distance, published.value.abs()),
            None => NO_VALUE.to_owned(),
        };
        format!("{} ({distance})", metric.format(published.value))
    };
    let mut column = Column::new("published", published.iter().map(|row| row.map(format)));
    column.keep_with_previous = true;
    push_case_count(&mut column, published.iter().filter_map(|&row| row?.cases));
    Some(column)
}

/// Appends the number of test cases, or the range of those numbers, as the column's footer.
fn push_case_count(column: &mut Column, cases: impl Iterator<Item = usize> + Clone) {
    match cases.clone().min().zip(cases.max()) {
        Some((min, max)) if min == max => column.push(max.to_string()),
        Some((min, max)) => column.push(format!("{min} to {max}")),
        None => {}
    }
}

/// The cells whose rounded mean is the best of their comparable group. A cell that lacks a seed
/// does not compete, because the seeds that failed may be its bad ones.
fn best_cells(table: &Table, metric: &Metric) -> CellSet {
    let mut best = CellSet::new();
    let better = match metric.higher_is_better {
        Some(true) => f64::max,
        Some(false) => f64::min,
        None => return best,
    };
    let complete_mean = |cell: &Cell| {
        let statistic = cell.metrics.get(&metric.name)?;
        statistic.mean.filter(|_| statistic.n == cell.expected)
    };
    for cells in table.comparable_groups() {
        let means = cells.iter().filter_map(|cell| complete_mean(cell));
        let Some(top) = means.reduce(better).filter(|_| cells.len() > 1) else {
            continue;
        };
        let rounded = |value| metric.format_at(value, top.abs());
        for cell in cells {
            if complete_mean(cell).map(rounded) == Some(rounded(top)) {
                best.insert(cell);
            }
        }
    }
    best
}

/// Such as "5", "3/5" or "3/5 (1 failed)".
fn format_run_count(cell: &Cell) -> String {
    if cell.n == cell.expected {
        cell.n.to_string()
    } else if cell.failed == 0 {
        format!("{}/{}", cell.n, cell.expected)
    } else {
        format!("{}/{} ({} failed)", cell.n, cell.expected, cell.failed)
    }
}

/// Such as "60.0 ± 14.1", followed by "(2/3)" if a finished run has no finite value.
fn format_mean(cell: &Cell, metric: &Metric) -> Option<String> {
    let &Statistic { mean, std, n, .. } = cell.metrics.get(&metric.name)?;
    let mut text = match (mean, std) {
        (None, _) => "NaN".to_owned(),
        (Some(mean), None) => metric.format(mean),
        (Some(mean), Some(std)) => {
            let format = |value| metric.format_at(value, mean.abs().max(std));
            format!("{} ± {}", format(mean), format(std))
        }
    };
    if n < cell.n {
        text += &format!(" ({n}/{})", cell.expected);
    }
    Some(text)
}
