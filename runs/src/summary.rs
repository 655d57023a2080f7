//! Means over seeds.

use indexmap::IndexMap;
use serde::Serialize;
use sweeps::{Key, Params, Run};

use crate::Metrics;

/// What one run has come to.
#[derive(Clone, Debug, PartialEq)]
pub enum RunResult {
    /// All its jobs are done.
    Done(Metrics),
    /// One of its jobs has failed.
    Failed,
    /// It is still to come.
    Missing,
}

/// The runs that differ only in their seed.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cell {
    /// The row's label.
    pub label: Key,
    /// The parameters that all its runs share.
    pub params: Params,
    /// Its values on the plan's axes.
    #[serde(skip)]
    pub place: Params,
    /// The runs that are done.
    pub n: usize,
    /// The runs that are planned.
    pub expected: usize,
    /// The runs that have failed.
    pub failed: usize,
    /// Every metric that any of its runs has.
    pub metrics: IndexMap<String, Statistic>,
}

/// One metric over a cell's seeds.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Statistic {
    /// Of the finite values.
    pub mean: Option<f64>,
    /// Their sample deviation.
    pub std: Option<f64>,
    /// How many values are finite.
    pub n: usize,
    /// By seed; `none` for a run that has no seed.
    pub values: IndexMap<String, Option<f64>>,
}

impl Statistic {
    fn conclude(&mut self) {
        let finite = || self.values.values().flatten();
        let n = finite().count();
        // Measured from the first value, equal values have exactly their value as the mean.
        let mean = finite()
            .next()
            .map(|first| first + finite().map(|v| v - first).sum::<f64>() / n as f64);
        let squares = |mean: f64| finite().map(|value| (value - mean).powi(2)).sum::<f64>();
        self.std = mean
            .filter(|_| n > 1)
            .map(|mean| (squares(mean) / (n - 1) as f64).sqrt());
        (self.mean, self.n) = (mean, n);
    }
}

impl Cell {
    fn of(run: &Run) -> Self {
        let mut params = run.params.clone();
        params.remove("seed");
        let (label, place) = (run.label.clone(), run.cell.clone());
        Self {
            label,
            params,
            place,
            n: 0,
            expected: 0,
            failed: 0,
            metrics: IndexMap::new(),
        }
    }

    fn add(&mut self, run: &Run, result: RunResult) {
        self.expected += 1;
        self.params
            .retain(|key, value| run.params.get(key) == Some(value));
        match result {
            RunResult::Missing => {}
            RunResult::Failed => self.failed += 1,
            RunResult::Done(metrics) => {
                self.n += 1;
                let seed = run
                    .seed
                    .as_ref()
                    .map_or_else(|| "none".to_owned(), ToString::to_string);
                for (name, value) in metrics {
                    let value = value.filter(|value| value.is_finite());
                    self.metrics
                        .entry(name)
                        .or_default()
                        .values
                        .insert(seed.clone(), value);
                }
            }
        }
    }
}

/// Groups runs into cells, in the order of their first runs.
pub fn summarise<'a>(runs: impl IntoIterator<Item = (&'a Run, RunResult)>) -> Vec<Cell> {
    let mut cells = IndexMap::new();
    for (run, result) in runs {
        let key = (&run.label, identity(&run.cell));
        cells
            .entry(key)
            .or_insert_with(|| Cell::of(run))
            .add(run, result);
    }
    let mut cells: Vec<Cell> = cells.into_values().collect();
    cells
        .iter_mut()
        .flat_map(|cell| cell.metrics.values_mut())
        .for_each(Statistic::conclude);
    cells
}

/// Something to hash values by, which keeps `1` and `"1"` apart.
pub(crate) fn identity(values: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(values).expect("parameters are plain JSON")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statistic(values: &[Option<f64>]) -> Statistic {
        let values = values
            .iter()
            .enumerate()
            .map(|(seed, value)| (seed.to_string(), *value));
        let mut statistic = Statistic {
            values: values.collect(),
            ..Statistic::default()
        };
        statistic.conclude();
        statistic
    }

    #[test]
    fn the_deviation_is_the_samples_and_leaves_out_what_is_not_finite() {
        let found = statistic(&[Some(1.0), None, Some(3.0), Some(5.0)]);
        assert_eq!((found.mean, found.std, found.n), (Some(3.0), Some(2.0), 3));
    }

    #[test]
    fn too_few_values_give_no_figure() {
        assert_eq!(statistic(&[Some(0.5)]).std, None);
        assert_eq!(statistic(&[None]).mean, None);
    }

    #[test]
    fn equal_values_do_not_deviate() {
        let found = statistic(&[Some(0.1); 3]);
        assert_eq!((found.mean, found.std), (Some(0.1), Some(0.0)));
    }
}
