//! Groups runs into cells, and computes each metric's mean and standard deviation over a cell.

use std::collections::{BTreeSet, HashSet};

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use sweeps::{Name, Params, Run, SEED, Value, differing_keys};

use crate::{Difference, RunResult};

/// The key that refers to a run's label wherever a parameter can be named.
pub const LABEL: &str = "label";
/// The label of a cell whose runs have different labels.
pub(crate) const MIXED_LABEL: &str = "(several)";

/// A group of runs that are averaged together, usually the seeds of one configuration.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cell {
    pub label: Name,
    /// The parameters that all runs of the cell share.
    pub params: Params,
    /// The parameter values that distinguish this cell from others with the same label.
    #[serde(skip)]
    pub coords: Params,
    /// The number of finished runs.
    pub n: usize,
    /// The number of planned runs.
    pub expected: usize,
    /// The number of failed runs.
    pub failed: usize,
    /// The keys, other than the seed, in which the runs differ.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub averaged_over: Vec<Name>,
    /// A warning for readers who compare this cell with others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caveat: Option<&'static str>,
    /// Every metric that any of the runs has.
    pub metrics: IndexMap<String, Statistic>,
    /// The planned runs.
    #[serde(skip)]
    pub runs: Vec<CellRun>,
}

/// One run of a [`Cell`].
#[derive(Clone, Debug, PartialEq)]
pub struct CellRun {
    /// The run's index in the list that was aggregated.
    pub index: usize,
    /// The seed as text, or `none`.
    pub seed: String,
    /// The run's key in [`Statistic::values`]: its seed, and its values of [`Cell::averaged_over`].
    pub name: String,
}

/// One metric over the runs of a cell.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Statistic {
    /// The mean of the finite values.
    pub mean: Option<f64>,
    /// The sample standard deviation of the finite values.
    pub std: Option<f64>,
    /// The number of finite values.
    pub n: usize,
    /// Each run's value, by [`CellRun::name`]. `None` stands for NaN or infinity.
    pub values: IndexMap<String, Option<f64>>,
    /// For a metric that is a fraction of test cases, the smallest number of cases in any run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cases: Option<usize>,
    /// The difference from the reference cell of `--against`.
    #[serde(flatten)]
    pub difference: Option<Difference>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub published: Option<Published>,
}

/// The value that a publication gives for the same metric and configuration.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Published {
    pub value: f64,
    /// The cell's mean minus the published value.
    pub distance: Option<f64>,
    /// Where the value is printed, such as "Table 1, 5 seeds".
    pub source: String,
    /// The number of test cases behind the value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cases: Option<usize>,
}

impl Statistic {
    /// The finite values, which are the ones that the mean includes.
    pub fn finite(&self) -> Vec<f64> {
        self.values.values().flatten().copied().collect()
    }

    /// Computes `mean`, `std` and `n` from `values`.
    fn update(&mut self) {
        let finite = self.finite();
        (self.mean, self.std) = mean_and_std(&finite);
        self.n = finite.len();
    }
}

impl Cell {
    /// The cell's label, or a parameter that all its runs share.
    pub fn value(&self, key: &str) -> Option<Value> {
        match key {
            LABEL => Some(Value::Text(self.label.clone())),
            _ => self.coords.get(key).or(self.params.get(key)).cloned(),
        }
    }

    /// The label and the coordinates, such as "resnet lr=0.1".
    pub fn title(&self) -> String {
        let mut title = self.label.to_string();
        for (key, value) in &self.coords {
            title += &format!(" {key}={value}");
        }
        title
    }

    /// Aggregates the `results` at `indices`.
    fn new(results: &[(&Run, RunResult)], indices: &[usize], coords: Params) -> Self {
        let runs = || indices.iter().map(|&index| results[index].0);
        let first = results[indices[0]].0;
        let mut varying = varying_keys(runs().map(|run| &run.params));
        varying.extend(varying_keys(runs().map(|run| &run.cell)));
        varying.remove(SEED);
        let mut params = first.params.clone();
        params.retain(|key, _| key.as_ref() != SEED && !varying.contains(key));
        let mut cell = Self {
            label: first.label.clone(),
            params,
            coords,
            n: 0,
            expected: indices.len(),
            failed: 0,
            averaged_over: Vec::from_iter(varying),
            caveat: None,
            metrics: IndexMap::new(),
            runs: Vec::new(),
        };
        if runs().any(|run| run.label != first.label) {
            cell.label = MIXED_LABEL.into();
            cell.averaged_over.insert(0, LABEL.into());
        }
        let mut names = HashSet::new();
        for &index in indices {
            let (run, result) = &results[index];
            let mut cell_run = CellRun::new(index, run, &cell.averaged_over);
            // `1` and `"1"` give the same name, and the second run must not replace the first.
            while !names.insert(cell_run.name.clone()) {
                cell_run.name.push('\'');
            }
            cell.add(cell_run, result);
        }
        for statistic in cell.metrics.values_mut() {
            statistic.update();
        }
        cell
    }

    /// Adds a run to the cell, with its metrics if it is done.
    fn add(&mut self, run: CellRun, result: &RunResult) {
        match result {
            RunResult::Missing => {}
            RunResult::Failed => self.failed += 1,
            RunResult::Done(metrics) => {
                self.n += 1;
                for (metric, value) in metrics {
                    let statistic = self.metrics.entry(metric.clone()).or_default();
                    let value = value.filter(|value| value.is_finite());
                    statistic.values.insert(run.name.clone(), value);
                }
            }
        }
        self.runs.push(run);
    }
}

impl CellRun {
    fn new(index: usize, run: &Run, averaged_over: &[Name]) -> Self {
        let seed = match &run.seed {
            Some(seed) => seed.to_string(),
            None => "none".to_owned(),
        };
        let mut name = seed.clone();
        for key in averaged_over {
            if let Some(value) = run_value(run, key) {
                name += &format!(" {key}={value}");
            }
        }
        Self { index, seed, name }
    }
}

/// Makes a cell of each group of runs that differ only in their seed, in the order of the runs.
pub fn aggregate(results: &[(&Run, RunResult)]) -> Vec<Cell> {
    let groups = group_by(0..results.len(), |&index| {
        let run = results[index].0;
        [config_key(run), hash_key(&run.cell)].concat()
    });
    let mut cells: Vec<Cell> = groups
        .iter()
        .map(|indices| Cell::new(results, indices, results[indices[0]].0.cell.clone()))
        .collect();
    // Two cells can have the same coordinates but different parameters, because of a rule that
    // matches a seed, or because they come from two sweeps. Those parameters become coordinates.
    let extra_axes: IndexSet<Name> =
        group_by(&cells, |cell| hash_key(&(&cell.label, &cell.coords)))
            .iter()
            .flat_map(|cells| varying_keys(cells.iter().map(|cell| &cell.params)))
            .collect();
    for cell in &mut cells {
        for key in &extra_axes {
            if let Some(value) = cell.params.get(key) {
                cell.coords.insert(key.clone(), value.clone());
            }
        }
    }
    cells
}

/// Makes a cell of each group of runs that agree on `keys`, whatever else they differ in (`--by`).
pub fn aggregate_by(results: &[(&Run, RunResult)], keys: &[Name]) -> Vec<Cell> {
    let values = |index: usize| -> Params {
        let entry = |key: &Name| Some((key.clone(), run_value(results[index].0, key)?));
        keys.iter().filter_map(entry).collect()
    };
    let cell = |indices: &Vec<usize>| {
        let mut coords = values(indices[0]);
        coords.remove(LABEL);
        Cell::new(results, indices, coords)
    };
    let groups = group_by(0..results.len(), |&index| hash_key(&values(index)));
    groups.iter().map(cell).collect()
}

/// A run's label, or one of its parameters.
pub(crate) fn run_value(run: &Run, key: &str) -> Option<Value> {
    match key {
        LABEL => Some(Value::Text(run.label.clone())),
        _ => run.cell.get(key).or(run.params.get(key)).cloned(),
    }
}

/// A key that is equal for runs with the same label and the same parameters, ignoring the seed.
pub fn config_key(run: &Run) -> Vec<u8> {
    let params = run.params.iter().filter(|(key, _)| key.as_ref() != SEED);
    hash_key(&(&run.label, Vec::from_iter(params)))
}

/// A hashable key for values that may contain floats. It keeps `1`, `1.0` and `"1"` apart.
pub fn hash_key(values: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(values).expect("parameters are plain JSON")
}

/// Groups items by a key, in the order of each group's first item.
pub(crate) fn group_by<T>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> Vec<u8>,
) -> Vec<Vec<T>> {
    let mut groups: IndexMap<_, Vec<T>> = IndexMap::new();
    for item in items {
        groups.entry(key(&item)).or_default().push(item);
    }
    groups.into_values().collect()
}

/// The mean and the sample standard deviation. They need at least one and two values.
pub(crate) fn mean_and_std(values: &[f64]) -> (Option<f64>, Option<f64>) {
    let n = values.len() as f64;
    let mean = store::mean(values);
    let squares = |mean: f64| values.iter().map(|v| (v - mean).powi(2)).sum::<f64>();
    let std = mean
        .filter(|_| n > 1.0)
        .map(|mean| (squares(mean) / (n - 1.0)).sqrt());
    (mean, std)
}

/// The keys whose value is not the same in all of the parameter sets.
fn varying_keys<'a>(mut sets: impl Iterator<Item = &'a Params>) -> BTreeSet<Name> {
    let Some(first) = sets.next() else {
        return BTreeSet::new();
    };
    let mut keys = BTreeSet::new();
    for other in sets {
        keys.extend(differing_keys(first, other).cloned());
    }
    keys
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
        statistic.update();
        statistic
    }

    #[test]
    fn std_is_the_sample_std_of_the_finite_values() {
        let found = statistic(&[Some(1.0), None, Some(3.0), Some(5.0)]);
        assert_eq!((found.mean, found.std, found.n), (Some(3.0), Some(2.0), 3));
    }

    #[test]
    fn too_few_values_give_no_mean_or_std() {
        assert_eq!(statistic(&[Some(0.5)]).std, None);
        assert_eq!(statistic(&[None]).mean, None);
    }

    #[test]
    fn equal_values_have_zero_std() {
        let found = statistic(&[Some(0.1); 3]);
        assert_eq!((found.mean, found.std), (Some(0.1), Some(0.0)));
    }
}
