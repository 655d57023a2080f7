//! Training curves.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use indexmap::{IndexMap, IndexSet};

use super::figures::{MOST_METRICS, Panel, cut};
use super::{Chart, MOST_SERIES, Point, Section, Series};
use crate::Cell;
use store::COUNTERS;
use store::Reading;

/// The most points of a curve that are drawn, besides its last.
const MOST_POINTS: usize = 300;

/// `histories` gives the history of each of a cell's runs, and `wanted` says which of their metrics
/// are drawn. Rows with the same histories share a training, and one line.
pub fn curves<E>(
    panels: &[Panel<'_>],
    histories: impl Fn(&Cell) -> Result<Vec<Vec<Reading>>, E>,
    wanted: impl Fn(&Cell, &str) -> bool,
) -> Result<Section, E> {
    let (mut charts, hasher) = (Vec::new(), RandomState::new());
    for panel in panels {
        let (mut lines, mut seen) = (IndexMap::<_, Vec<Series>>::new(), HashSet::new());
        for row in panel.rows.iter().take(MOST_SERIES) {
            let runs = histories(row.cell)?;
            if !seen.insert(hasher.hash_one(&runs)) {
                continue;
            }
            let mut names: IndexSet<&str> =
                runs.iter().flatten().flat_map(Reading::names).collect();
            names.retain(|name| !COUNTERS.contains(name) && wanted(row.cell, name));
            for name in names {
                if lines.len() >= MOST_METRICS && lines.keys().all(|(drawn, _)| drawn != name) {
                    continue;
                }
                let (counter, points) = curve(&runs, name);
                if points.len() > 1 {
                    lines
                        .entry((name.to_owned(), counter))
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
fn curve(runs: &[Vec<Reading>], metric: &str) -> (&'static str, Vec<Point>) {
    let over = |counter| {
        let tracks = runs.iter().map(|run| track(run, metric, counter));
        Some((
            counter.unwrap_or("report"),
            tracks.collect::<Option<Vec<_>>>()?,
        ))
    };
    let mut counters = COUNTERS.map(Some).into_iter().chain([None]);
    let (counter, tracks) = counters.find_map(over).unwrap_or_default();
    let mut values = tracks.concat();
    values.sort_by(|a, b| a.0.total_cmp(&b.0));
    let places: Vec<_> = values.chunk_by(|a, b| a.0 == b.0).collect();
    let stride = places.len().div_ceil(MOST_POINTS);
    let kept =
        (places.iter().enumerate()).filter(|(at, _)| at % stride == 0 || at + 1 == places.len());
    let points = kept.filter_map(|(_, place)| {
        Point::of(place[0].0, &Vec::from_iter(place.iter().map(|(_, y)| *y)))
    });
    (counter, points.collect())
}

/// One run's last value at each count, where that is finite. `None` if the counter is missing from
/// a report of the metric, or goes back.
fn track(run: &[Reading], metric: &str, counter: Option<&str>) -> Option<Vec<(f64, f64)>> {
    let reports = run.iter().filter_map(|row| Some((row, row.get(metric)?)));
    let mut track: Vec<(f64, Option<f64>)> = Vec::new();
    for (number, (row, y)) in (1..).zip(reports) {
        let x = counter.map_or(Some(f64::from(number)), |counter| row.get(counter)?)?;
        match track.last_mut() {
            Some(last) if x < last.0 => return None,
            Some(last) if x == last.0 => last.1 = y,
            _ => track.push((x, y)),
        }
    }
    Some(
        track
            .into_iter()
            .filter_map(|(x, y)| Some((x, y?)))
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Vec<Reading> {
        let lines = text.replace("} ", "}\n");
        store::rows(lines.as_bytes()).map(Reading::from).collect()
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
    fn a_counter_that_starts_again_is_no_axis() {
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
