//! Renders a table as CSV, with one row for each cell.

use std::collections::HashSet;

use diagnostic::printable;
use sweeps::{Name, Value};

use super::{PARAMETER_PREFIX, Table};
use crate::{Cell, Difference, LABEL, Statistic};

/// A column's heading, and its field in each row.
type CsvColumn = (String, Vec<String>);

/// The table as CSV: each cell's label, parameters and run counts, then each metric's columns.
pub fn render(table: &Table) -> String {
    let column = |name: &str, field: &dyn Fn(&Cell) -> String| {
        (escape(name), table.cells.iter().map(field).collect())
    };
    let mut columns: Vec<CsvColumn> = vec![
        column(LABEL, &|cell| escape(&cell.label)),
        column("n", &|cell| cell.n.to_string()),
        column("expected", &|cell| cell.expected.to_string()),
        column("failed", &|cell| cell.failed.to_string()),
    ];
    let optional = [
        column("averaged_over", &|cell| {
            escape(&cell.averaged_over.join(" "))
        }),
        column("caveat", &|cell| escape(cell.caveat.unwrap_or_default())),
    ];
    columns.extend(optional.into_iter().filter(has_values));
    for metric in &table.metrics {
        columns.extend(metric_columns(table, &metric.name));
    }

    // The parameters follow the label. They are added last, so that their headings can avoid the others'.
    let mut headings: HashSet<String> = columns.iter().map(|(name, _)| name.clone()).collect();
    let parameters = parameter_keys(table).into_iter().map(|key| {
        let mut heading = key.to_string();
        while !headings.insert(escape(&heading)) {
            heading.insert_str(0, PARAMETER_PREFIX);
        }
        column(&heading, &|cell| {
            format_parameter(cell.coords.get(&key).cloned().or_else(|| cell.value(&key)))
        })
    });
    columns.splice(1..1, parameters);
    write(&columns)
}

/// Writes columns of equal length as CSV.
pub fn write(columns: &[CsvColumn]) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let mut write_row = |row: Vec<&String>| {
        let written = writer.write_record(row);
        written.expect("the rows have equal lengths, and go to memory");
    };
    write_row(columns.iter().map(|(heading, _)| heading).collect());
    for row in 0..columns[0].1.len() {
        write_row(columns.iter().map(|(_, fields)| &fields[row]).collect());
    }
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
}

/// The axes, followed by the parameters of the column groups that are not axes.
fn parameter_keys(table: &Table) -> Vec<Name> {
    let axes = table.axes_of(&Vec::from_iter(&table.cells));
    let columns = table.columns.iter().map(|key| Name::from(key.as_str()));
    let others = Vec::from_iter(columns.filter(|key| !axes.contains(key)));
    [axes, others].concat()
}

/// One metric's columns: mean, std and n, then any comparison, case count and published value.
fn metric_columns(table: &Table, metric: &str) -> Vec<CsvColumn> {
    let column = |suffix: &str, value: &dyn Fn(&Statistic) -> Option<f64>| -> CsvColumn {
        let field = |cell: &Cell| match cell.metrics.get(metric).and_then(value) {
            Some(number) => number.to_string(),
            None => String::new(),
        };
        let heading = escape(&format!("{metric}_{suffix}"));
        (heading, table.cells.iter().map(field).collect())
    };
    let mut columns = vec![
        column("mean", &|stat| stat.mean),
        column("std", &|stat| stat.std),
        column("n", &|stat| Some(stat.n as f64)),
    ];
    if table.against.is_some() {
        let compared = |suffix, value: fn(&Difference) -> Option<f64>| {
            column(suffix, &|stat| value(stat.difference.as_ref()?))
        };
        columns.extend([
            compared("delta", |diff| diff.delta),
            compared("low", |diff| Some(diff.interval?[0])),
            compared("high", |diff| Some(diff.interval?[1])),
            compared("p", |diff| diff.p),
            compared("p_holm", |diff| diff.p_holm),
            compared("pairs", |diff| Some(diff.pairs as f64)),
        ]);
    }
    let optional = [
        column("cases", &|stat| Some(stat.cases? as f64)),
        column("published", &|stat| Some(stat.published.as_ref()?.value)),
        column("distance", &|stat| stat.published.as_ref()?.distance),
    ];
    columns.extend(optional.into_iter().filter(has_values));
    columns
}

fn has_values((_, fields): &CsvColumn) -> bool {
    fields.iter().any(|field| !field.is_empty())
}

/// A parameter's value as a CSV field, which is empty if there is no value.
fn format_parameter(value: Option<Value>) -> String {
    match value {
        Some(Value::Text(text)) => escape(&text),
        Some(other) => printable(&other.to_string()),
        None => String::new(),
    }
}

/// Escapes control characters, and puts an apostrophe before text that a spreadsheet would
/// otherwise run as a formula.
pub fn escape(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{}", if is_formula { "'" } else { "" }, printable(text))
}
