//! The charts that any sweep can have, and the panels that all charts are cut into.

use indexmap::{IndexMap, IndexSet};

use super::Section;
use super::chart::{Captions, Chart, MOST_SERIES, Point, Series};
use crate::history::COUNTERS;
use crate::summary::identity;
use crate::{Cell, Metric, Metrics, Table};

/// The most rows in a chart of seeds.
const MOST_ROWS: usize = 40;
/// The most metrics that get charts of one kind.
const MOST_METRICS: usize = 8;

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

/// Training curves. `histories` gives the rows of each of a cell's runs, and `wanted` says which
/// of their metrics are drawn. Rows with the same histories share a training, and one line.
pub fn curves<E>(
    panels: &[Panel<'_>],
    histories: impl Fn(&Cell) -> Result<Vec<Vec<Metrics>>, E>,
    wanted: impl Fn(&Cell, &str) -> bool,
) -> Result<Section, E> {
    let mut charts = Vec::new();
    for panel in panels {
        let (mut lines, mut seen) = (IndexMap::<_, Vec<Series>>::new(), IndexSet::new());
        for row in panel.rows.iter().take(MOST_SERIES) {
            let runs = histories(row.cell)?;
            if !seen.insert(blake3::hash(&identity(&runs))) {
                continue;
            }
            let names: IndexSet<&String> = runs.iter().flatten().flat_map(Metrics::keys).collect();
            for name in names
                .into_iter()
                .filter(|name| !COUNTERS.contains(&name.as_str()) && wanted(row.cell, name))
            {
                let (counter, points) = curve(&runs, name);
                if points.len() > 1 {
                    lines
                        .entry((name.clone(), counter))
                        .or_default()
                        .push(row.series(points));
                }
            }
        }
        for ((name, counter), series) in lines.iter().take(MOST_METRICS) {
            charts.extend(Chart::lines(
                &panel.captions(name, counter, name),
                series,
                &[],
            ));
        }
    }
    let text = "The mean ± the sample deviation over the seeds that have got that far. Rows with the same curves, as when they share a training, are drawn once. Different methods' losses may have different terms.";
    Ok(Section::new(
        "Training",
        &(text.to_owned() + &cut(panels, MOST_SERIES)),
        charts,
    ))
}

/// A metric's means, over the first counter that never goes back, or else over its reports.
fn curve(runs: &[Vec<Metrics>], metric: &str) -> (&'static str, Vec<Point>) {
    let rows = |run: &Vec<Metrics>, counter: &str| -> Vec<(Option<f64>, Option<f64>)> {
        let pair = |row: &Metrics| Some((row.get(counter).copied().flatten(), *row.get(metric)?));
        run.iter().filter_map(pair).collect()
    };
    let counts = |counter: &&str| {
        let rises = |rows: Vec<(Option<f64>, _)>| {
            rows.iter().all(|(x, _)| x.is_some()) && rows.is_sorted_by_key(|(x, _)| *x)
        };
        runs.iter().all(|run| rises(rows(run, counter)))
    };
    let counter = COUNTERS.into_iter().find(counts);
    let mut values: IndexMap<u64, Vec<f64>> = IndexMap::new();
    for run in runs {
        let numbered = (1..).zip(rows(run, counter.unwrap_or_default()));
        let last: IndexMap<u64, Option<f64>> = numbered
            .map(|(number, (x, y))| (x.unwrap_or(number.into()).to_bits(), y))
            .collect();
        last.into_iter()
            .for_each(|(x, y)| values.entry(x).or_default().extend(y));
    }
    let mut points: Vec<Point> = values
        .iter()
        .filter_map(|(x, values)| Point::of(f64::from_bits(*x), values))
        .collect();
    points.sort_by(|a, b| a.x.total_cmp(&b.x));
    (counter.unwrap_or("report"), points)
}

/// A cell's scaled mean of a metric.
pub fn mean(cell: &Cell, metric: &Metric) -> Option<f64> {
    Some(cell.metrics.get(&metric.name)?.mean? * metric.scale)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(text: &str) -> Vec<Metrics> {
        crate::rows(text.replace("} ", "}\n").as_bytes()).collect()
    }

    #[test]
    fn a_curve_is_the_mean_over_the_seeds_that_have_the_step() {
        let runs = [
            run(r#"{"epoch":1,"a":9} {"epoch":1,"a":1} {"epoch":2,"a":NaN}"#),
            run(r#"{"epoch":1,"a":3} {"epoch":2,"a":5} {"b":0}"#),
        ];
        let (counter, points) = curve(&runs, "a");
        let found: Vec<_> = points
            .iter()
            .map(|point| (point.x, point.y, point.spread))
            .collect();
        assert_eq!(
            (counter, found),
            ("epoch", vec![(1.0, 2.0, 2f64.sqrt()), (2.0, 5.0, 0.0)])
        );
    }

    #[test]
    fn a_counter_that_starts_again_is_no_axis() {
        let (counter, points) = curve(
            &[run(r#"{"step":1,"a":1} {"step":2,"a":2} {"step":1,"a":3}"#)],
            "a",
        );
        assert_eq!((counter, points.len()), ("report", 3));
    }
}
