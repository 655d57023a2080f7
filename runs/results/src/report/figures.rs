//! The panels that all charts are cut into, and the chart of seeds.

use indexmap::IndexSet;

use super::Section;
use super::chart::{Captions, Chart, Point, Series};
use crate::{Cell, Metric, Table};
use store::COUNTERS;

/// The most rows in a chart of seeds.
const MOST_ROWS: usize = 40;
/// The most metrics that get charts of one kind.
pub(super) const MOST_METRICS: usize = 8;

/// The cells that share a chart: those of one corpus and one group of columns.
pub struct Panel<'a> {
    /// Such as "mosi"; empty if there is nothing to tell it from.
    pub title: String,
    /// In the table's order.
    pub rows: Vec<Row<'a>>,
}

/// A cell, as a panel shows it.
pub struct Row<'a> {
    /// Its label, and the values that tell it from the others of its panel.
    pub name: String,
    /// The same for the same row in every panel.
    pub colour: usize,
    /// The figures.
    pub cell: &'a Cell,
}

impl Panel<'_> {
    /// The captions of one of its charts.
    pub fn captions(&self, what: &str, x: &str, y: &str) -> Captions {
        let parts = [what, &self.title]
            .into_iter()
            .filter(|part| !part.is_empty());
        Captions {
            title: Vec::from_iter(parts).join(" · "),
            x: x.to_owned(),
            y: y.to_owned(),
        }
    }
}

impl Row<'_> {
    /// Its line through some points.
    pub fn series(&self, points: impl IntoIterator<Item = Point>) -> Series {
        Series {
            name: self.name.clone(),
            colour: self.colour,
            dashed: false,
            points: points.into_iter().collect(),
        }
    }
}

impl Table {
    /// Its cells, by the charts that they share.
    pub fn panels(&self) -> Vec<Panel<'_>> {
        let (mut colours, mut panels) = (IndexSet::new(), Vec::new());
        for cells in self.contests() {
            let varies = |key: &sweeps::Key| {
                cells
                    .iter()
                    .any(|cell| cell.place.get(key) != cells[0].place.get(key))
            };
            let axes: Vec<_> = self.axes_of(&cells).into_iter().filter(varies).collect();
            let one_label = cells.iter().all(|cell| cell.label == cells[0].label);
            let mut rows = Vec::new();
            for &cell in &cells {
                let label = (!one_label || axes.is_empty()).then(|| cell.label.to_string());
                let place = axes
                    .iter()
                    .filter_map(|key| Some(format!("{key}={}", cell.place.get(key)?)));
                let name = Vec::from_iter(label.into_iter().chain(place)).join(" ");
                rows.push(Row {
                    colour: colours.insert_full(name.clone()).0,
                    name,
                    cell,
                });
            }
            panels.push(Panel {
                title: self.contest_title(cells[0]),
                rows,
            });
        }
        panels
    }
}

/// Each seed as a dot, for each of the table's metrics.
pub fn seeds(table: &Table, panels: &[Panel<'_>]) -> Section {
    let metrics = table
        .metrics
        .iter()
        .filter(|metric| !COUNTERS.contains(&&*metric.name));
    let mut charts = Vec::new();
    for panel in panels {
        for metric in metrics.clone().take(MOST_METRICS) {
            let row = |row: &Row<'_>| {
                let values = row
                    .cell
                    .metrics
                    .get(&metric.name)
                    .map(|found| found.finite())
                    .unwrap_or_default();
                let gap = (values.len() < row.cell.expected)
                    .then(|| format!(" ({}/{})", values.len(), row.cell.expected));
                let scaled = values.iter().map(|value| value * metric.scale).collect();
                (
                    row.name.clone() + &gap.unwrap_or_default(),
                    row.colour,
                    scaled,
                )
            };
            let rows: Vec<_> = panel.rows.iter().take(MOST_ROWS).map(row).collect();
            charts.extend(Chart::dots(
                &panel.captions(&metric.name, &metric.caption(), ""),
                &rows,
            ));
        }
    }
    let text = "A dot is one run, and the bar is the mean.";
    Section::new(
        "Each seed",
        &(text.to_owned() + &cut(panels, MOST_ROWS)),
        charts,
    )
}

/// What is said of charts that have room for `most` rows only.
pub fn cut(panels: &[Panel<'_>], most: usize) -> String {
    match panels.iter().any(|panel| panel.rows.len() > most) {
        true => format!(" Only the first {most} rows are drawn; choose others with --where."),
        false => String::new(),
    }
}

/// A cell's scaled mean of a metric.
pub fn mean(cell: &Cell, metric: &Metric) -> Option<f64> {
    Some(cell.metrics.get(&metric.name)?.mean? * metric.scale)
}
