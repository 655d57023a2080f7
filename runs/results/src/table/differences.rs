//! The sheet of `--against`: a row for each metric of each cell that was compared.

use super::sheet::{Column, Sheet};
use super::{Metric, Table, key_columns};
use crate::{Cell, Difference};

pub fn sheet(table: &Table, against: &str) -> Sheet {
    let mut rows: Vec<(&Cell, &Metric, &Difference)> = Vec::new();
    for cell in table.contests().into_iter().flatten() {
        for metric in &table.metrics {
            let found =
                (cell.metrics.get(&metric.name)).and_then(|found| found.difference.as_ref());
            let found = found.filter(|difference| difference.against.is_some());
            rows.extend(found.map(|difference| (cell, metric, difference)));
        }
    }
    let cells: Vec<&Cell> = rows.iter().map(|(cell, ..)| *cell).collect();
    let column = |name, text: fn(&Metric, &Difference) -> Option<String>| {
        Column::new(
            name,
            rows.iter().map(|(_, metric, found)| text(metric, found)),
        )
    };
    let mut keys = key_columns(&cells, &table.axes_of(&cells));
    keys.push(column("metric", |metric, _| Some(metric.name.clone())));
    Sheet {
        keys,
        figures: vec![
            column("Δ", |metric, found| {
                Some(metric.signed(found.delta?, size(found)))
            }),
            column("95% interval", |metric, found| {
                let [low, high] = found.interval?.map(|end| metric.number(end, size(found)));
                Some(format!("[{low}, {high}]"))
            }),
            column("p", |_, found| found.p.map(probability)),
            column("Holm", |_, found| found.p_holm.map(probability)),
            column("pairs", |_, found| Some(found.pairs.to_string())),
        ],
        footer: 0,
        notes: vec![format!(
            "Δ is the mean difference from {against}, paired by seed, and p its two-sided t-test. Holm is p corrected over the rows of the same metric."
        )],
    }
}

fn size(difference: &Difference) -> f64 {
    let numbers = difference
        .interval
        .into_iter()
        .flatten()
        .chain(difference.delta);
    numbers.map(f64::abs).fold(0.0, f64::max)
}

fn probability(p: f64) -> String {
    if p < 0.001 {
        "<0.001".to_owned()
    } else {
        format!("{p:.3}")
    }
}
