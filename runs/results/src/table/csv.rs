//! A table as CSV: a row for each cell.

use std::collections::HashSet;

use sweeps::Value;

use super::{PARAMETER_PREFIX, Table};
use crate::{Cell, Difference, LABEL, Statistic};
use store::printable;

/// A column's name, and its field in each row.
type Column = (String, Vec<String>);

pub fn render(table: &Table) -> String {
    let cells = &table.cells;
    let column = |name: &str, field: &dyn Fn(&Cell) -> String| {
        (text(name), cells.iter().map(field).collect())
    };
    let mut keys = table.axes_of(&Vec::from_iter(cells));
    let pinned = table
        .columns
        .iter()
        .filter(|key| !keys.iter().any(|axis| **axis == ***key));
    keys.extend(Vec::from_iter(pinned.map(|key| key.as_str().into())));

    let mut columns: Vec<Column> = vec![
        column(LABEL, &|cell| text(&cell.label)),
        column("n", &|cell| cell.n.to_string()),
        column("expected", &|cell| cell.expected.to_string()),
        column("failed", &|cell| cell.failed.to_string()),
    ];
    let remarks = [
        column("averaged_over", &|cell| text(&cell.averaged_over.join(" "))),
        column("caveat", &|cell| text(cell.caveat.unwrap_or_default())),
    ];
    columns.extend(remarks.into_iter().filter(is_used));
    for metric in &table.metrics {
        columns.extend(metric_columns(table, &metric.name));
    }
    let mut taken: HashSet<String> = columns.iter().map(|(name, _)| name.clone()).collect();
    let parameters = keys.iter().map(|key| {
        let mut name = key.to_string();
        while !taken.insert(text(&name)) {
            name.insert_str(0, PARAMETER_PREFIX);
        }
        column(&name, &|cell| {
            value(cell.place.get(key).cloned().or_else(|| cell.value(key)))
        })
    });
    columns.splice(1..1, parameters);
    write(&columns)
}

/// Columns of one length, under their names.
pub fn write(columns: &[Column]) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let mut write = |row: Vec<&String>| {
        writer
            .write_record(row)
            .expect("rows of one length go to memory")
    };
    write(columns.iter().map(|(name, _)| name).collect());
    for row in 0..columns[0].1.len() {
        write(columns.iter().map(|(_, fields)| &fields[row]).collect());
    }
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
}

fn metric_columns(table: &Table, metric: &str) -> Vec<Column> {
    let column = |suffix: &str, field: &dyn Fn(&Statistic) -> Option<String>| -> Column {
        let field = |cell: &Cell| cell.metrics.get(metric).and_then(field).unwrap_or_default();
        (
            text(&format!("{metric}_{suffix}")),
            table.cells.iter().map(field).collect(),
        )
    };
    let number = |suffix, field: fn(&Statistic) -> Option<f64>| {
        column(suffix, &|found| Some(field(found)?.to_string()))
    };
    let mut columns = vec![
        number("mean", |found| found.mean),
        number("std", |found| found.std),
        number("n", |found| Some(found.n as f64)),
    ];
    if table.against.is_some() {
        let compared = |suffix, field: fn(&Difference) -> Option<f64>| {
            column(suffix, &|found| {
                Some(field(found.difference.as_ref()?)?.to_string())
            })
        };
        columns.extend([
            compared("delta", |found| found.delta),
            compared("low", |found| Some(found.interval?[0])),
            compared("high", |found| Some(found.interval?[1])),
            compared("p", |found| found.p),
            compared("p_holm", |found| found.p_holm),
            compared("pairs", |found| Some(found.pairs as f64)),
        ]);
    }
    let optional = [
        number("cases", |found| Some(found.cases? as f64)),
        number("published", |found| Some(found.published.as_ref()?.value)),
        number("distance", |found| found.published.as_ref()?.distance),
    ];
    columns.extend(optional.into_iter().filter(is_used));
    columns
}

fn is_used((_, fields): &Column) -> bool {
    fields.iter().any(|field| !field.is_empty())
}

fn value(value: Option<Value>) -> String {
    match value {
        Some(Value::Text(words)) => text(&words),
        other => other
            .map(|value| printable(&value.to_string()))
            .unwrap_or_default(),
    }
}

/// A spreadsheet takes what follows an apostrophe as text, never as a formula.
pub fn text(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{}", if is_formula { "'" } else { "" }, printable(text))
}
