//! Splits a table into the panels that charts are drawn for, and draws the dot plots of seeds.

use indexmap::IndexSet;
use store::X_AXIS_COUNTERS;

use super::ChartSection;
use super::chart::{Chart, ChartLabels, DotRow, Point, Series};
use crate::{Cell, Metric, Table};

/// The maximum number of rows in a dot plot.
const MAX_DOT_ROWS: usize = 40;
/// The maximum number of metrics that get a chart of one kind.
pub(super) const MAX_CHARTED_METRICS: usize = 8;

/// The cells that share a chart: those of one group of columns and one value of each facet.
pub struct Panel<'a> {
    /// The values that the cells share, such as "cifar10". Empty if the table has no such groups.
    pub title: String,
    /// The cells, in the table's order.
    pub rows: Vec<PanelRow<'a>>,
}

/// A cell with its name and colour in a [`Panel`].
pub struct PanelRow<'a> {
    /// The label and the coordinates that distinguish the cell from the others in its panel.
    pub name: String,
    /// An index into the palette. Rows with the same name have the same colour in every panel.
    pub colour: usize,
    pub cell: &'a Cell,
}

impl Panel<'_> {
    /// The labels of one of this panel's charts. The title is `subject` and the panel's title.
    pub fn labels(&self, subject: &str, x: &str, y: &str) -> ChartLabels {
        let mut parts = vec![subject, &self.title];
        parts.retain(|part| !part.is_empty());
        ChartLabels {
            title: parts.join(" · "),
            x: x.to_owned(),
            y: y.to_owned(),
        }
    }
}

impl PanelRow<'_> {
    /// A line through `points`, with this row's name and colour.
    pub fn series(&self, points: impl IntoIterator<Item = Point>) -> Series {
        Series {
            name: self.name.clone(),
            colour: self.colour,
            dashed: false,
            points: points.into_iter().collect(),
        }
    }

    /// The row's mean of a metric, multiplied by the metric's scale.
    pub fn scaled_mean(&self, metric: &Metric) -> Option<f64> {
        Some(self.cell.metrics.get(&metric.name)?.mean? * metric.scale)
    }

    /// The row's values of a metric, for a dot plot.
    fn dots(&self, metric: &Metric) -> DotRow {
        let statistic = self.cell.metrics.get(&metric.name);
        let values = statistic.map(|found| found.finite()).unwrap_or_default();
        let mut name = self.name.clone();
        if values.len() < self.cell.expected {
            name += &format!(" ({}/{})", values.len(), self.cell.expected);
        }
        DotRow {
            name,
            colour: self.colour,
            values: values.iter().map(|value| value * metric.scale).collect(),
        }
    }
}

/// Makes a panel of each group of comparable cells.
pub(super) fn panels(table: &Table) -> Vec<Panel<'_>> {
    let mut colours = IndexSet::new();
    let mut panels = Vec::new();
    for cells in table.comparable_groups() {
        let first = cells[0];
        let mut varying_axes = table.axes_of(&cells);
        varying_axes.retain(|key| {
            let differs = |cell: &&Cell| cell.coords.get(key) != first.coords.get(key);
            cells.iter().any(differs)
        });
        let shows_label =
            varying_axes.is_empty() || cells.iter().any(|cell| cell.label != first.label);
        let mut rows = Vec::new();
        for cell in cells {
            let mut words = Vec::new();
            if shows_label {
                words.push(cell.label.to_string());
            }
            for key in &varying_axes {
                if let Some(value) = cell.coords.get(key) {
                    words.push(format!("{key}={value}"));
                }
            }
            let name = words.join(" ");
            let (colour, _) = colours.insert_full(name.clone());
            rows.push(PanelRow { name, colour, cell });
        }
        let title = table.comparable_group_title(first);
        panels.push(Panel { title, rows });
    }
    panels
}

/// A dot plot of the seeds' values, for each panel and each of the table's metrics.
pub(super) fn seed_dots(table: &Table, panels: &[Panel<'_>]) -> ChartSection {
    let is_charted = |metric: &&Metric| !X_AXIS_COUNTERS.contains(&metric.name.as_str());
    let metrics = table.metrics.iter().filter(is_charted);
    let mut charts = Vec::new();
    for panel in panels {
        for metric in metrics.clone().take(MAX_CHARTED_METRICS) {
            let rows = panel.rows.iter().take(MAX_DOT_ROWS);
            let rows = Vec::from_iter(rows.map(|row| row.dots(metric)));
            let labels = panel.labels(&metric.name, &metric.axis_label(), "");
            if let Some(chart) = Chart::dots(&labels, &rows) {
                charts.push(chart);
            }
        }
    }
    let text = format!(
        "A dot is one run, and the bar is the mean.{}",
        truncation_note(panels, MAX_DOT_ROWS)
    );
    ChartSection::new("Each seed", &text, charts)
}

/// A sentence to append to a section's text if a panel has more rows than its charts can show.
pub fn truncation_note(panels: &[Panel<'_>], max_rows: usize) -> String {
    if panels.iter().any(|panel| panel.rows.len() > max_rows) {
        format!(" Only the first {max_rows} rows are drawn; choose others with --where.")
    } else {
        String::new()
    }
}
