//! The sheet of means: a row for each label and place, and a group of columns for each corpus.

use std::collections::HashSet;
use std::ptr;

use indexmap::{IndexMap, IndexSet};

use super::sheet::{Column, NOTHING, Sheet};
use super::{Metric, Table, key_columns, title};
use crate::summary::{grouped, identity};
use crate::{Cell, Statistic};

pub fn sheet(table: &Table) -> Sheet {
    let mut axes = table.axes_of(&Vec::from_iter(&table.cells));
    axes.retain(|key| !table.columns.iter().any(|column| **column == **key));
    let row_of = |cell: &Cell| {
        let place: Vec<_> = axes.iter().map(|key| cell.place.get(key)).collect();
        identity(&(&cell.label, place))
    };
    let rows = grouped(&table.cells, |cell| row_of(cell));
    // A row has the mark if any of its cells has.
    let named: Vec<&Cell> = (rows.iter())
        .map(|row| {
            *row.iter()
                .find(|cell| cell.caveat.is_some())
                .unwrap_or(&row[0])
        })
        .collect();
    let mut sheet = Sheet {
        keys: key_columns(&named, &axes),
        notes: notes(table),
        ..Sheet::default()
    };
    let best: Vec<_> = table
        .metrics
        .iter()
        .map(|metric| best(table, metric))
        .collect();
    for group in grouped(&table.cells, |cell| identity(&table.group_of(cell))) {
        let title = title(&table.columns, group[0]);
        let by_row: IndexMap<_, _> = group.into_iter().map(|cell| (row_of(cell), cell)).collect();
        let cells: Vec<_> = named
            .iter()
            .map(|row| by_row.get(&row_of(row)).copied())
            .collect();
        let mut columns = vec![Column::new("n", cells.iter().map(|cell| cell.map(count)))];
        for (metric, best) in table.metrics.iter().zip(&best) {
            columns.extend(metric_columns(&cells, metric, best));
        }
        let titled = |column| Column {
            group: title.clone(),
            ..column
        };
        sheet.figures.extend(columns.into_iter().map(titled));
    }
    close_footer(&mut sheet, named.len());
    sheet
}

fn notes(table: &Table) -> Vec<String> {
    let caveats: IndexSet<_> = table.cells.iter().filter_map(|cell| cell.caveat).collect();
    let caveats = caveats.into_iter().map(|caveat| format!("† {caveat}"));
    caveats.chain(table.remarks()).collect()
}

/// Gives the row of cases its name and its gaps, if any column has reached into it.
fn close_footer(sheet: &mut Sheet, rows: usize) {
    if sheet
        .figures
        .iter()
        .any(|column| column.fields.len() > rows)
    {
        sheet.footer = 1;
        sheet.keys[0].push("test cases".to_owned());
        let columns = sheet.keys.iter_mut().chain(&mut sheet.figures);
        for column in columns.filter(|column| column.fields.len() == rows) {
            column.push(String::new());
        }
    }
}

fn metric_columns(
    cells: &[Option<&Cell>],
    metric: &Metric,
    best: &HashSet<*const Cell>,
) -> Vec<Column> {
    let statistics = || cells.iter().map(|cell| (*cell)?.metrics.get(&metric.name));
    let mut ours = Column::new(
        &metric.name,
        cells.iter().map(|cell| figure((*cell)?, metric)),
    );
    ours.higher_is_better = metric.higher_is_better;
    for (field, cell) in ours.fields.iter_mut().zip(cells) {
        field.best = cell.is_some_and(|cell| best.contains(&ptr::from_ref(cell)));
    }
    add_cases(&mut ours, statistics().filter_map(|found| found?.cases));

    let published = || statistics().map(|found| found?.published.as_ref());
    if published().flatten().next().is_none() {
        return vec![ours];
    }
    let beside = published().map(|figure| {
        let (value, distance) = figure.map(|figure| (figure.value, figure.distance))?;
        let distance = distance.map_or(NOTHING.to_owned(), |by| metric.signed(by, value.abs()));
        Some(format!("{} ({distance})", metric.plain(value)))
    });
    let mut theirs = Column {
        attached: true,
        ..Column::new("published", beside)
    };
    add_cases(&mut theirs, published().filter_map(|figure| figure?.cases));
    vec![ours, theirs]
}

fn add_cases(column: &mut Column, cases: impl Iterator<Item = usize> + Clone) {
    match cases.clone().min().zip(cases.max()) {
        Some((fewest, most)) if fewest == most => column.push(most.to_string()),
        Some((fewest, most)) => column.push(format!("{fewest} to {most}")),
        None => {}
    }
}

/// The cells that show the best mean of their contest. One that lacks a seed does not compete:
/// the seeds that failed may be its bad ones.
fn best(table: &Table, metric: &Metric) -> HashSet<*const Cell> {
    let Some(higher) = metric.higher_is_better else {
        return HashSet::new();
    };
    let mean = |cell: &Cell| {
        let statistic = cell.metrics.get(&metric.name)?;
        statistic.mean.filter(|_| statistic.n == cell.expected)
    };
    let mut winners = HashSet::new();
    for cells in table.contests().into_iter().filter(|cells| cells.len() > 1) {
        let means = cells.iter().filter_map(|cell| mean(cell));
        if let Some(top) = means.reduce(if higher { f64::max } else { f64::min }) {
            let shown = |value| metric.number(value, top.abs());
            let ties = cells
                .into_iter()
                .filter(|cell| mean(cell).map(shown) == Some(shown(top)));
            winners.extend(ties.map(ptr::from_ref));
        }
    }
    winners
}

fn count(cell: &Cell) -> String {
    match (cell.n, cell.expected, cell.failed) {
        (n, expected, _) if n == expected => n.to_string(),
        (n, expected, 0) => format!("{n}/{expected}"),
        (n, expected, failed) => format!("{n}/{expected} ({failed} failed)"),
    }
}

fn figure(cell: &Cell, metric: &Metric) -> Option<String> {
    let &Statistic { mean, std, n, .. } = cell.metrics.get(&metric.name)?;
    let mut text = match (mean, std) {
        (None, _) => "NaN".to_owned(),
        (Some(mean), None) => metric.plain(mean),
        (Some(mean), Some(std)) => {
            let size = mean.abs().max(std);
            format!(
                "{} ± {}",
                metric.number(mean, size),
                metric.number(std, size)
            )
        }
    };
    if n < cell.n {
        text += &format!(" ({n}/{})", cell.expected);
    }
    Some(text)
}
