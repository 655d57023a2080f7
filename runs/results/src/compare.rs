//! `--against`: paired t-tests between each cell and a reference cell.

use std::collections::HashMap;

use diagnostic::Diagnostic;
use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};
use sweeps::{Name, Value};

use crate::aggregate::{MIXED_LABEL, mean_and_std};
use crate::{Cell, Condition, LABEL, hash_key};

/// A cell's metric minus the same metric of its reference cell, with a two-sided t-test that pairs
/// the runs by seed.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Difference {
    /// The mean difference over the pairs.
    pub delta: Option<f64>,
    /// The 95% confidence interval of `delta`.
    pub interval: Option<[f64; 2]>,
    /// The p-value. `None` with fewer than two pairs, or if no pair differs.
    pub p: Option<f64>,
    /// `p` after Holm's correction over the cells that are compared on this metric.
    pub p_holm: Option<f64>,
    /// The number of seeds for which both cells have a finite value.
    pub pairs: usize,
    /// The title of the reference cell, or `None` if the cell has no reference.
    pub against: Option<String>,
}

impl Difference {
    /// Tests whether the mean of the per-seed differences is zero.
    fn t_test(differences: &[f64]) -> Self {
        let (delta, std) = mean_and_std(differences);
        let pairs = differences.len();
        let mut result = Self {
            delta,
            pairs,
            ..Self::default()
        };
        if let (Some(delta), Some(std)) = (delta, std)
            && let Ok(student) = StudentsT::new(0.0, 1.0, pairs as f64 - 1.0)
        {
            let standard_error = std / (pairs as f64).sqrt();
            let margin = student.inverse_cdf(0.975) * standard_error;
            let t = (delta / standard_error).abs();
            result.interval = Some([delta - margin, delta + margin]);
            result.p = (!t.is_nan()).then(|| 2.0 * student.sf(t));
        }
        result
    }
}

/// Sets the [`Difference`] of every metric of every cell. `against` selects the reference cells, by
/// a label or by `KEY=VALUE`. Returns a reason for each cell that has no reference.
pub(crate) fn compare(cells: &mut [Cell], against: &str) -> Result<IndexSet<String>, Diagnostic> {
    let condition = parse_reference(cells, against)?;
    // If the table has both `1` and `1.0`, the reference is the one that is spelled as typed.
    let is_exact = |cell: &Cell| {
        let value = cell.value(&condition.key);
        value.is_some_and(|value| value.to_string() == condition.written())
    };
    let has_exact = cells.iter().any(is_exact);
    let is_reference = |cell: &Cell| {
        condition.matches(cell.value(&condition.key).as_ref()) && (!has_exact || is_exact(cell))
    };
    // A reference must agree with its cell on the axes that every cell has. Indexing the
    // references by those axes keeps the search from taking quadratic time.
    let shared_axes = shared_axes(cells, &condition.key);
    let index_key = |cell: &Cell| {
        let values = shared_axes.iter().map(|key| cell.coords[key].normalized());
        hash_key(&Vec::from_iter(values))
    };
    let mut references: HashMap<_, CellsByLabel> = HashMap::new();
    for cell in cells.iter().filter(|cell| is_reference(cell)) {
        let by_label = references.entry(index_key(cell)).or_default();
        let same_label = by_label.entry(cell.label.clone()).or_default();
        same_label.push(cell.clone());
    }
    if references.is_empty() {
        return Err(Diagnostic::new(format!("no row has `{against}`")));
    }

    let no_candidates = CellsByLabel::new();
    let mut skipped = IndexSet::new();
    let mut any_compared = false;
    for cell in cells.iter_mut() {
        let mut reference = None;
        if !is_reference(cell) {
            let candidates = references.get(&index_key(cell)).unwrap_or(&no_candidates);
            match find_reference(cell, candidates, &condition.key) {
                Ok(found) => reference = Some(found),
                Err(reason) => {
                    skipped.insert(reason);
                }
            }
        }
        any_compared |= reference.is_some();
        let differences = Vec::from_iter(cell.metrics.keys().map(|metric| match reference {
            Some(reference) => difference(cell, reference, metric),
            None => Difference::default(),
        }));
        for (statistic, difference) in cell.metrics.values_mut().zip(differences) {
            statistic.difference = Some(difference);
        }
    }
    if !any_compared {
        let reason = skipped.first().map_or("it is every row", String::as_str);
        let message = format!("nothing can be compared with `{against}`: {reason}");
        return Err(Diagnostic::new(message)
            .hint("name one row by its label, or narrow the table with --where"));
    }
    apply_holm_correction(cells);
    Ok(skipped)
}

type CellsByLabel = IndexMap<Name, Vec<Cell>>;

/// Reads `against` as a label if a cell has that label, and otherwise as `KEY=VALUE`.
fn parse_reference(cells: &[Cell], against: &str) -> Result<Condition, Diagnostic> {
    let labels: IndexSet<&str> = cells.iter().map(|cell| &*cell.label).collect();
    let parsed = if labels.contains(against) {
        format!("{LABEL}={}", serde_json::Value::from(against)).parse()
    } else {
        against.parse()
    };
    parsed.map_err(|_| {
        let error = Diagnostic::new(format!("no row has the label `{against}`"));
        if labels.contains(MIXED_LABEL) {
            error.hint("add `label` to --by, to keep the labels apart")
        } else {
            error.suggest(against, &labels)
        }
    })
}

/// The axes on which every cell has a coordinate, other than `except`.
fn shared_axes(cells: &[Cell], except: &str) -> Vec<Name> {
    let Some(first) = cells.first() else {
        return Vec::new();
    };
    let is_shared = |key: &&Name| {
        key.as_ref() != except && cells.iter().all(|cell| cell.coords.contains_key(*key))
    };
    first.coords.keys().filter(is_shared).cloned().collect()
}

/// Finds the candidate that agrees with `cell` on all axes that both have, other than `key`.
/// One with the cell's own label is preferred, and then one that matches exactly (`1`, not `1.0`).
fn find_reference<'a>(
    cell: &Cell,
    candidates: &'a CellsByLabel,
    key: &str,
) -> Result<&'a Cell, String> {
    let agrees = |reference: &Cell, equal: fn(&Value, &Value) -> bool| {
        let mut coords = cell.coords.iter().filter(|(axis, _)| axis.as_ref() != key);
        coords.all(|(axis, value)| {
            let other = reference.coords.get(axis);
            other.is_none_or(|other| equal(other, value))
        })
    };
    let is_match = |reference: &&Cell| agrees(reference, |a, b| a.normalized() == b.normalized());
    let is_exact = |reference: &&Cell| agrees(reference, Value::eq);
    let same_label = candidates.get(&cell.label).into_iter().flatten();
    let mut found: Vec<&Cell> = same_label.filter(is_match).collect();
    if found.is_empty() {
        found = candidates.values().flatten().filter(is_match).collect();
    }
    if found.iter().any(is_exact) {
        found.retain(is_exact);
    }
    match found[..] {
        [only] => Ok(only),
        [] => Err(format!("`{}` has no counterpart", cell.title())),
        [one, other, ..] => Err(format!(
            "`{}` has several counterparts, such as `{}` and `{}`",
            cell.title(),
            one.title(),
            other.title()
        )),
    }
}

/// The paired t-test of `metric` between two cells, over the seeds that they share.
fn difference(cell: &Cell, reference: &Cell, metric: &str) -> Difference {
    let reference_means = means_by_seed(reference, metric);
    let differences: Vec<f64> = means_by_seed(cell, metric)
        .into_iter()
        .filter_map(|(seed, mean)| Some(mean - reference_means.get(seed)?))
        .collect();
    Difference {
        against: Some(reference.title()),
        ..Difference::t_test(&differences)
    }
}

/// A metric's mean for each seed. Runs that share a seed are not independent, so they count once.
/// A seed is omitted unless all of its runs have a finite value.
fn means_by_seed<'a>(cell: &'a Cell, metric: &str) -> IndexMap<&'a str, f64> {
    let statistic = cell.metrics.get(metric);
    let mut by_seed: IndexMap<&str, Vec<Option<f64>>> = IndexMap::new();
    for run in &cell.runs {
        let value = statistic.and_then(|statistic| *statistic.values.get(&run.name)?);
        by_seed.entry(&run.seed).or_default().push(value);
    }
    let mean = |(seed, values): (&'a str, Vec<Option<f64>>)| {
        let values: Vec<f64> = values.into_iter().collect::<Option<_>>()?;
        Some((seed, store::mean(&values)?))
    };
    by_seed.into_iter().filter_map(mean).collect()
}

/// Sets every `p_holm`. Each metric is its own family of tests, so that no p-value depends on which
/// metrics are shown.
fn apply_holm_correction(cells: &mut [Cell]) {
    let mut families: IndexMap<&String, Vec<(f64, &mut Option<f64>)>> = IndexMap::new();
    for (name, statistic) in cells.iter_mut().flat_map(|cell| &mut cell.metrics) {
        if let Some(difference) = &mut statistic.difference
            && let Some(p) = difference.p
        {
            let family = families.entry(name).or_default();
            family.push((p, &mut difference.p_holm));
        }
    }
    for mut family in families.into_values() {
        family.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut highest: f64 = 0.0;
        for (remaining, (p, corrected)) in (1..=family.len()).rev().zip(family) {
            highest = highest.max(p * remaining as f64).min(1.0);
            *corrected = Some(highest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Per-seed differences, with the p-value and the interval from `scipy.stats.ttest_rel` (SciPy 1.17.1).
    const SCIPY: &[(&[f64], [f64; 3])] = &[
        (
            &[0.02, 0.05],
            [
                0.2577621168183132,
                -0.15559307104262043,
                0.22559307104262044,
            ],
        ),
        (
            &[0.1, -0.3, 0.15],
            [0.9175213901157677, -0.6293646839630016, 0.5960313506296684],
        ),
        (
            &[0.012, 0.031, -0.004, 0.022, 0.018],
            [
                0.05364343728086379,
                -0.0003988381759587288,
                0.03199883817595872,
            ],
        ),
        (
            &[-5.0, -5.001, -4.999, -5.002, -5.0],
            [
                6.487523293539867e-16,
                -5.001815714776982,
                -4.998984285223018,
            ],
        ),
        (
            &[1.0, 2.5, -0.5, 3.0, 0.25, 1.5, 2.0, -1.0, 0.75, 4.0],
            [0.023559625080843225, 0.2277531767983243, 2.472246823201676],
        ),
    ];

    #[test]
    fn the_t_test_agrees_with_scipy() {
        for (differences, expected) in SCIPY {
            let found = Difference::t_test(differences);
            let [low, high] = found.interval.unwrap();
            for (ours, theirs) in [found.p.unwrap(), low, high].into_iter().zip(expected) {
                assert!((ours / theirs - 1.0).abs() < 1e-9, "{ours} is not {theirs}");
            }
        }
    }

    #[test]
    fn zero_variance_gives_a_p_of_zero_or_none() {
        assert_eq!(Difference::t_test(&[0.5, 0.5]).p, Some(0.0));
        assert_eq!(Difference::t_test(&[0.0, 0.0]).p, None);
        let single = Difference::t_test(&[0.5]);
        assert_eq!(
            (single.delta, single.p, single.interval),
            (Some(0.5), None, None)
        );
    }
}
