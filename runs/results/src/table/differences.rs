//! Formats the table of `--against`, with one row for each metric of each compared cell.

use super::text_table::{Column, TextTable};
use super::{Metric, Table, key_columns};
use crate::{Cell, Difference};

/// The table of each cell's differences from the reference, which `against` names in the note.
pub fn format(table: &Table, against: &str) -> TextTable {
    let mut cells: Vec<&Cell> = Vec::new();
    let mut rows: Vec<(&Metric, &Difference)> = Vec::new();
    for cell in table.comparable_groups().into_iter().flatten() {
        for metric in &table.metrics {
            if let Some(statistic) = cell.metrics.get(&metric.name)
                && let Some(difference) = &statistic.difference
                && difference.against.is_some()
            {
                cells.push(cell);
                rows.push((metric, difference));
            }
        }
    }
    let column = |name, field: fn(&Metric, &Difference) -> Option<String>| {
        Column::new(name, rows.iter().map(|(metric, row)| field(metric, row)))
    };
    let mut keys = key_columns(&cells, &table.axes_of(&cells));
    keys.push(column("metric", |metric, _| Some(metric.name.clone())));
    TextTable {
        keys,
        values: vec![
            column("Δ", |metric, row| {
                Some(metric.format_signed(row.delta?, magnitude(row)))
            }),
            column("95% interval", |metric, row| {
                let format = |bound| metric.format_at(bound, magnitude(row));
                let [low, high] = row.interval?.map(format);
                Some(format!("[{low}, {high}]"))
            }),
            column("p", |_, row| row.p.map(format_p_value)),
            column("Holm", |_, row| row.p_holm.map(format_p_value)),
            column("pairs", |_, row| Some(row.pairs.to_string())),
        ],
        has_footer: false,
        notes: vec![format!(
            "Δ is the mean difference from {against}, paired by seed, and p its two-sided t-test. Holm is p corrected over the rows of the same metric."
        )],
    }
}

/// The largest absolute value among a difference and its bounds, which sets their precision.
fn magnitude(difference: &Difference) -> f64 {
    let bounds = difference.interval.into_iter().flatten();
    let numbers = bounds.chain(difference.delta);
    numbers.map(f64::abs).fold(0.0, f64::max)
}

/// A p-value with three decimals, or `<0.001`.
fn format_p_value(p: f64) -> String {
    if p < 0.001 {
        "<0.001".to_owned()
    } else {
        format!("{p:.3}")
    }
}
