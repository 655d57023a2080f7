//! The report's training curves.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use indexmap::{IndexMap, IndexSet};
use store::{MetricsRow, X_AXIS_COUNTERS};

use super::panels::{MAX_CHARTED_METRICS, Panel, truncation_note};
use super::{Chart, ChartSection, MAX_SERIES, Point, Series};
use crate::Cell;

/// A longer curve is thinned to this many points, plus its last.
const MAX_POINTS: usize = 300;

/// Charts each metric's history. `histories` reads the history of each of a cell's runs, and
/// `is_drawn` selects the metrics. Rows with equal histories share a training, and get one line.
pub(super) fn training_curves(
    panels: &[Panel<'_>],
    histories: impl Fn(&Cell) -> anyhow::Result<Vec<Vec<MetricsRow>>>,
    is_drawn: impl Fn(&Cell, &str) -> bool,
) -> anyhow::Result<ChartSection> {
    let hasher = RandomState::new();
    let mut charts = Vec::new();
    for panel in panels {
        // The lines of each chart, by its metric and the counter on its x axis.
        let mut lines: IndexMap<(String, &str), Vec<Series>> = IndexMap::new();
        let mut seen = HashSet::new();
        for row in panel.rows.iter().take(MAX_SERIES) {
            let runs = histories(row.cell)?;
            if !seen.insert(hasher.hash_one(&runs)) {
                continue;
            }
            let mut metrics: IndexSet<&str> =
                runs.iter().flatten().flat_map(MetricsRow::names).collect();
            metrics
                .retain(|metric| !X_AXIS_COUNTERS.contains(metric) && is_drawn(row.cell, metric));
            for metric in metrics {
                let is_full = lines.len() >= MAX_CHARTED_METRICS;
                if is_full && lines.keys().all(|(charted, _)| charted != metric) {
                    continue;
                }
                let (counter, points) = curve(&runs, metric);
                if points.len() > 1 {
                    let chart = lines.entry((metric.to_owned(), counter)).or_default();
                    chart.push(row.series(points));
                }
            }
        }
        for ((metric, counter), series) in lines.iter().take(MAX_CHARTED_METRICS) {
            let labels = panel.labels(metric, counter, metric);
            if let Some(chart) = Chart::lines(&labels, series, &[]) {
                charts.push(chart);
            }
        }
    }
    let text = format!(
        "The mean ± the sample deviation over the seeds that have reached each point. Rows with the same curves, as when they share a training, are drawn once. Different methods' losses may have different terms.{}",
        truncation_note(panels, MAX_SERIES)
    );
    Ok(ChartSection::new("Training", &text, charts))
}

/// The name of the x axis, and a metric's mean over the runs at each x. The axis is the first
/// counter that never decreases, or else the number of the report.
fn curve(runs: &[Vec<MetricsRow>], metric: &str) -> (&'static str, Vec<Point>) {
    let along = |counter: Option<&'static str>| {
        let curves = runs.iter().map(|run| run_curve(run, metric, counter));
        let curves: Vec<_> = curves.collect::<Option<_>>()?;
        Some((counter.unwrap_or("report"), curves.concat()))
    };
    let mut counters = X_AXIS_COUNTERS.map(Some).into_iter().chain([None]);
    let (counter, mut samples) = counters.find_map(along).unwrap_or_default();
    samples.sort_by(|a, b| a.0.total_cmp(&b.0));
    let steps: Vec<_> = samples.chunk_by(|a, b| a.0 == b.0).collect();
    let stride = steps.len().div_ceil(MAX_POINTS);
    let kept = steps
        .iter()
        .enumerate()
        .filter(|(index, _)| index % stride == 0 || index + 1 == steps.len());
    let points = kept.filter_map(|(_, step)| {
        Point::from_values(step[0].0, &Vec::from_iter(step.iter().map(|(_, y)| *y)))
    });
    (counter, points.collect())
}

/// One run's last value of a metric at each value of the counter, where that is finite. `None` if
/// the counter decreases, or is missing from a row that has the metric.
fn run_curve(run: &[MetricsRow], metric: &str, counter: Option<&str>) -> Option<Vec<(f64, f64)>> {
    let reports = run.iter().filter_map(|row| Some((row, row.get(metric)?)));
    let mut points: Vec<(f64, Option<f64>)> = Vec::new();
    for (number, (row, y)) in (1..).zip(reports) {
        let x = match counter {
            Some(counter) => row.get(counter)??,
            None => f64::from(number),
        };
        match points.last_mut() {
            Some(last) if x < last.0 => return None,
            Some(last) if x == last.0 => last.1 = y,
            _ => points.push((x, y)),
        }
    }
    let finite = points.into_iter().filter_map(|(x, y)| Some((x, y?)));
    Some(finite.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Vec<MetricsRow> {
        let lines = text.replace("} ", "}\n");
        store::parse_rows(lines.as_bytes())
            .map(MetricsRow::from)
            .collect()
    }

    #[test]
    fn a_curve_is_the_mean_over_the_seeds_that_have_the_step() {
        let runs = [
            parsed(r#"{"epoch":1,"a":9} {"epoch":1,"a":1} {"epoch":2,"a":NaN}"#),
            parsed(r#"{"epoch":1,"a":3} {"epoch":2,"a":5} {"b":0}"#),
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
    fn a_counter_that_restarts_is_not_used_as_the_axis() {
        let (counter, points) = curve(
            &[parsed(
                r#"{"step":1,"a":1} {"step":2,"a":2} {"step":1,"a":3}"#,
            )],
            "a",
        );
        assert_eq!((counter, points.len()), ("report", 3));
    }

    #[test]
    fn a_long_curve_is_thinned_and_keeps_its_ends() {
        let (_, points) = curve(&[parsed(&r#"{"a":1} "#.repeat(3000))], "a");
        assert_eq!(
            (points.len(), points[0].x, points[300].x),
            (301, 1.0, 3000.0)
        );
    }
}
