//! Means over seeds.

use std::collections::{BTreeSet, HashSet};

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use sweeps::{Key, Params, Run, Value, differing_keys};

use crate::Difference;
use store::Metrics;

/// What stands for a run's label wherever a parameter can be named.
pub const LABEL: &str = "label";
const SEED: &str = "seed";
/// The label of a cell that pools several.
pub(crate) const SEVERAL: &str = "(several)";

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

/// The runs that are averaged together.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cell {
    /// The row's label.
    pub label: Key,
    /// The parameters that all its runs share.
    pub params: Params,
    /// The values that tell it from the other cells of its label.
    #[serde(skip)]
    pub place: Params,
    /// The runs that are done.
    pub n: usize,
    /// The runs that are planned.
    pub expected: usize,
    /// The runs that have failed.
    pub failed: usize,
    /// What its runs differ in besides the seed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub averaged_over: Vec<Key>,
    /// What a reader must know before comparing it with other cells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caveat: Option<&'static str>,
    /// Every metric that any of its runs has.
    pub metrics: IndexMap<String, Statistic>,
    /// Its planned runs.
    #[serde(skip)]
    pub members: Vec<Member>,
}

/// One run of a cell.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// Its position among the runs that were summarised.
    pub run: usize,
    /// `none` for a run that has no seed.
    pub seed: String,
    /// Its key in [`Statistic::values`]: its seed, and whatever else it alone has in its cell.
    pub name: String,
}

/// One metric over a cell's runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Statistic {
    /// Of the finite values.
    pub mean: Option<f64>,
    /// Their sample deviation.
    pub std: Option<f64>,
    /// How many values are finite.
    pub n: usize,
    /// By [`Member::name`].
    pub values: IndexMap<String, Option<f64>>,
    /// For a share of some cases, the fewest that it rests on in any run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cases: Option<usize>,
    /// How it compares with another cell's.
    #[serde(flatten)]
    pub difference: Option<Difference>,
    /// Someone else's figure for the same thing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub published: Option<Published>,
}

/// A figure from a paper.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Published {
    /// The paper's mean.
    pub value: f64,
    /// Our mean less that one.
    pub distance: Option<f64>,
    /// Where it is printed, such as "Table 1, 5 seeds".
    pub source: String,
    /// The cases that it rests on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cases: Option<usize>,
}

/// The mean of some values, and their sample deviation.
pub(crate) fn moments(values: &[f64]) -> (Option<f64>, Option<f64>) {
    let n = values.len() as f64;
    let mean = store::mean(values);
    let squares = |mean: f64| values.iter().map(|v| (v - mean).powi(2)).sum::<f64>();
    let std = mean
        .filter(|_| n > 1.0)
        .map(|mean| (squares(mean) / (n - 1.0)).sqrt());
    (mean, std)
}

impl Statistic {
    /// The values that count.
    pub fn finite(&self) -> Vec<f64> {
        self.values.values().flatten().copied().collect()
    }

    fn conclude(&mut self) {
        let finite = self.finite();
        (self.mean, self.std) = moments(&finite);
        self.n = finite.len();
    }
}

/// A run's label, or one of its parameters.
pub fn value_of(run: &Run, key: &str) -> Option<Value> {
    match key {
        LABEL => Some(Value::Text(run.label.clone())),
        _ => run.cell.get(key).or(run.params.get(key)).cloned(),
    }
}

impl Cell {
    /// Its label, or a parameter that all its runs share.
    pub fn value(&self, key: &str) -> Option<Value> {
        match key {
            LABEL => Some(Value::Text(self.label.clone())),
            _ => self.place.get(key).or(self.params.get(key)).cloned(),
        }
    }

    /// Such as "CoVeR dataset=mosi".
    pub fn title(&self) -> String {
        let place = self
            .place
            .iter()
            .map(|(key, value)| format!(" {key}={value}"));
        self.label.to_string() + &place.collect::<String>()
    }

    fn of(runs: &[(&Run, RunResult)], positions: &[usize], place: Params) -> Self {
        let own = || positions.iter().map(|&position| runs[position].0);
        let first = runs[positions[0]].0;
        let mut averaged_over = differing(own().map(|run| &run.params));
        averaged_over.extend(differing(own().map(|run| &run.cell)));
        averaged_over.remove(SEED);
        let mut params = first.params.clone();
        params.retain(|key, _| &**key != SEED && !averaged_over.contains(key));
        let one_label = own().all(|run| run.label == first.label);
        let label = (!one_label).then(|| Key::from(LABEL));
        let mut cell = Self {
            label: if one_label {
                first.label.clone()
            } else {
                SEVERAL.into()
            },
            params,
            place,
            n: 0,
            expected: positions.len(),
            failed: 0,
            averaged_over: label.into_iter().chain(averaged_over).collect(),
            caveat: None,
            metrics: IndexMap::new(),
            members: Vec::new(),
        };
        let mut names = HashSet::new();
        for &position in positions {
            let (run, result) = &runs[position];
            let mut member = cell.member(position, run);
            // `1` and `"1"` read alike, and the second run's values must not replace the first's.
            while !names.insert(member.name.clone()) {
                member.name.push('\'');
            }
            cell.add(member, result);
        }
        cell.metrics.values_mut().for_each(Statistic::conclude);
        cell
    }

    fn member(&self, position: usize, run: &Run) -> Member {
        let seed = (run.seed.as_ref()).map_or_else(|| "none".to_owned(), ToString::to_string);
        let own = |key: &Key| Some(format!(" {key}={}", value_of(run, key)?));
        let name = seed.clone()
            + &self
                .averaged_over
                .iter()
                .filter_map(own)
                .collect::<String>();
        Member {
            run: position,
            seed,
            name,
        }
    }

    fn add(&mut self, member: Member, result: &RunResult) {
        match result {
            RunResult::Missing => {}
            RunResult::Failed => self.failed += 1,
            RunResult::Done(metrics) => {
                self.n += 1;
                for (metric, value) in metrics {
                    let statistic = self.metrics.entry(metric.clone()).or_default();
                    let value = value.filter(|value| value.is_finite());
                    statistic.values.insert(member.name.clone(), value);
                }
            }
        }
        self.members.push(member);
    }
}

/// The keys that do not have one value in all of these.
fn differing<'a>(mut all: impl Iterator<Item = &'a Params>) -> BTreeSet<Key> {
    let mut keys = BTreeSet::new();
    let Some(first) = all.next() else {
        return keys;
    };
    for other in all {
        keys.extend(differing_keys(first, other).cloned());
    }
    keys
}

/// The same for two runs if they have one label, and no parameter but the seed differs.
pub fn settings(run: &Run) -> Vec<u8> {
    let params = run.params.iter().filter(|(key, _)| &***key != SEED);
    identity(&(&run.label, Vec::from_iter(params)))
}

/// Groups the runs that differ only in their seed, in the order of their first runs.
pub fn summarise(runs: &[(&Run, RunResult)]) -> Vec<Cell> {
    let cell =
        |positions: Vec<usize>| Cell::of(runs, &positions, runs[positions[0]].0.cell.clone());
    let groups = grouped(0..runs.len(), |&position| {
        let run = runs[position].0;
        [settings(run), identity(&run.cell)].concat()
    });
    let mut cells: Vec<Cell> = groups.into_iter().map(cell).collect();
    // A rule that matches a seed, or another sweep, can put other settings in the same place.
    let alike = grouped(&cells, |cell| identity(&(&cell.label, &cell.place)));
    let hidden: IndexSet<Key> = (alike.iter())
        .flat_map(|cells| differing(cells.iter().map(|cell| &cell.params)))
        .collect();
    for cell in &mut cells {
        let own = |key: &Key| Some((key.clone(), cell.params.get(key)?.clone()));
        cell.place.extend(hidden.iter().filter_map(own));
    }
    cells
}

/// Groups the runs that agree on the keys `by`, whatever else they differ in.
pub fn pool(runs: &[(&Run, RunResult)], by: &[Key]) -> Vec<Cell> {
    let place = |position: usize| -> Params {
        let own = |key: &Key| Some((key.clone(), value_of(runs[position].0, key)?));
        by.iter().filter_map(own).collect()
    };
    let cell = |positions: Vec<usize>| {
        let mut place = place(positions[0]);
        place.remove(LABEL);
        Cell::of(runs, &positions, place)
    };
    let groups = grouped(0..runs.len(), |&position| identity(&place(position)));
    groups.into_iter().map(cell).collect()
}

/// The items that have the same key, in the order of each group's first.
pub(crate) fn grouped<T>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> Vec<u8>,
) -> Vec<Vec<T>> {
    let mut groups: IndexMap<_, Vec<T>> = IndexMap::new();
    for item in items {
        groups.entry(key(&item)).or_default().push(item);
    }
    groups.into_values().collect()
}

/// Something to hash values by, which keeps `1` and `"1"` apart.
pub fn identity(values: &impl Serialize) -> Vec<u8> {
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
