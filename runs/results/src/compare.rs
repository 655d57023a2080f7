//! Differences between cells, paired by seed.

use std::collections::HashMap;

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};
use sweeps::{Diagnostic, Key, Value};

use crate::summary::{SEVERAL, identity, moments};
use crate::{Cell, Condition, LABEL};

/// A cell's metric less its reference's, with a two-sided paired t-test.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Difference {
    /// The mean over the pairs.
    pub delta: Option<f64>,
    /// Its 95% confidence interval.
    pub interval: Option<[f64; 2]>,
    /// `None` with fewer than two pairs, or if no pair differs.
    pub p: Option<f64>,
    /// `p` after Holm's correction over the cells that are compared on this metric.
    pub p_holm: Option<f64>,
    /// The seeds at which both cells have a finite value.
    pub pairs: usize,
    /// The reference's title; `None` for a cell that has no reference.
    pub against: Option<String>,
}

impl Difference {
    fn of(differences: &[f64]) -> Self {
        let (delta, std) = moments(differences);
        let pairs = differences.len();
        let mut found = Self {
            delta,
            pairs,
            ..Self::default()
        };
        if let (Some(delta), Some(std)) = (delta, std)
            && let Ok(student) = StudentsT::new(0.0, 1.0, pairs as f64 - 1.0)
        {
            let error = std / (pairs as f64).sqrt();
            let half = student.inverse_cdf(0.975) * error;
            let t = (delta / error).abs();
            found.interval = Some([delta - half, delta + half]);
            found.p = (!t.is_nan()).then(|| 2.0 * student.sf(t));
        }
        found
    }
}

/// Gives every metric of every cell its [`Difference`] from the cell's reference. `against` is a
/// label or `KEY=VALUE`. Returns why, for each cell that has no reference.
pub fn compare(cells: &mut [Cell], against: &str) -> Result<IndexSet<String>, Diagnostic> {
    let condition = condition(cells, against)?;
    // Where the table has both `1` and `1.0`, the one that is spelled as typed is the reference.
    let is_exact = |cell: &Cell| {
        let value = cell.value(&condition.key);
        value.is_some_and(|value| value.to_string() == condition.written())
    };
    let has_exact = cells.iter().any(is_exact);
    let is_reference = |cell: &Cell| {
        condition.holds(cell.value(&condition.key).as_ref()) && (!has_exact || is_exact(cell))
    };
    // A reference must agree on the axes that every cell has, so only those that do are searched.
    let mut common = Vec::from_iter(
        cells
            .iter()
            .take(1)
            .flat_map(|cell| cell.place.keys().cloned()),
    );
    common.retain(|key| {
        **key != condition.key && cells.iter().all(|cell| cell.place.contains_key(key))
    });
    let corner = |cell: &Cell| {
        identity(&Vec::from_iter(
            common.iter().map(|key| cell.place[key].normalized()),
        ))
    };
    let mut references: HashMap<_, IndexMap<Key, Vec<Cell>>> = HashMap::new();
    for cell in cells.iter().filter(|cell| is_reference(cell)) {
        references
            .entry(corner(cell))
            .or_default()
            .entry(cell.label.clone())
            .or_default()
            .push(cell.clone());
    }
    if references.is_empty() {
        return Err(Diagnostic::new(format!("no row has `{against}`")));
    }
    let no_references = IndexMap::new();
    let (mut left_out, mut compared) = (IndexSet::new(), false);
    for cell in cells.iter_mut() {
        let near = references.get(&corner(cell)).unwrap_or(&no_references);
        let reference = (!is_reference(cell)).then(|| reference_of(cell, near, &condition.key));
        let reference = reference.and_then(|found| found.map_err(|why| left_out.insert(why)).ok());
        compared |= reference.is_some();
        for index in 0..cell.metrics.len() {
            let found = reference.map(|reference| difference(cell, reference, index));
            cell.metrics[index].difference = Some(found.unwrap_or_default());
        }
    }
    if !compared {
        let why = left_out.first().map_or("it is every row", String::as_str);
        return Err(
            Diagnostic::new(format!("nothing can be compared with `{against}`: {why}"))
                .hint("name one row by its label, or narrow the table with --where"),
        );
    }
    correct(cells);
    Ok(left_out)
}

fn condition(cells: &[Cell], against: &str) -> Result<Condition, Diagnostic> {
    let labels: IndexSet<&str> = cells.iter().map(|cell| &*cell.label).collect();
    let text = match labels.contains(against) {
        true => format!("{LABEL}={}", serde_json::Value::from(against)),
        false => against.to_owned(),
    };
    let unknown = |_| {
        let fault = Diagnostic::new(format!("no row has the label `{against}`"));
        match labels.contains(SEVERAL) {
            true => fault.hint("add `label` to --by, to keep the labels apart"),
            false => fault.suggest(against, &labels),
        }
    };
    text.parse().map_err(unknown)
}

/// The reference with the same values on the axes that both have, of the same label if there is one.
/// A reference with `1.0` stands in for one with `1` only if there is no such one.
fn reference_of<'a>(
    cell: &Cell,
    by_label: &'a IndexMap<Key, Vec<Cell>>,
    key: &str,
) -> Result<&'a Cell, String> {
    let agrees = |reference: &Cell, form: fn(&Value) -> Value| {
        let mut axes = cell.place.iter().filter(|(axis, _)| axis.as_ref() != key);
        axes.all(|(axis, value)| {
            reference
                .place
                .get(axis)
                .is_none_or(|other| form(other) == form(value))
        })
    };
    let is_near = |reference: &&Cell| agrees(reference, Value::normalized);
    let of_own_label = by_label.get(&cell.label).into_iter().flatten();
    let mut found: Vec<&Cell> = of_own_label.filter(is_near).collect();
    if found.is_empty() {
        found = by_label.values().flatten().filter(is_near).collect();
    }
    if found
        .iter()
        .any(|reference| agrees(reference, Value::clone))
    {
        found.retain(|reference| agrees(reference, Value::clone));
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

fn difference(cell: &Cell, reference: &Cell, metric: usize) -> Difference {
    let name = cell.metrics.get_index(metric).map_or("", |(name, _)| name);
    let theirs = by_seed(reference, name);
    let differences: Vec<f64> = by_seed(cell, name)
        .into_iter()
        .filter_map(|(seed, ours)| Some(ours - theirs.get(seed)?))
        .collect();
    Difference {
        against: Some(reference.title()),
        ..Difference::of(&differences)
    }
}

/// Runs that share a seed are not independent, so they count once, by their mean. A seed that
/// lacks one of its runs is left out.
fn by_seed<'a>(cell: &'a Cell, metric: &str) -> IndexMap<&'a str, f64> {
    let mut seeds: IndexMap<&str, Vec<Option<f64>>> = IndexMap::new();
    for member in &cell.members {
        let value = cell
            .metrics
            .get(metric)
            .and_then(|found| *found.values.get(&member.name)?);
        seeds.entry(&member.seed).or_default().push(value);
    }
    let mean =
        |values: Vec<Option<f64>>| moments(&values.into_iter().collect::<Option<Vec<_>>>()?).0;
    (seeds.into_iter())
        .filter_map(|(seed, values)| Some((seed, mean(values)?)))
        .collect()
}

/// Each metric is a family, so that no p-value depends on which metrics are shown.
fn correct(cells: &mut [Cell]) {
    let mut families: IndexMap<&String, Vec<(f64, &mut Option<f64>)>> = IndexMap::new();
    for (name, statistic) in cells.iter_mut().flat_map(|cell| &mut cell.metrics) {
        if let Some(Difference {
            p: Some(p), p_holm, ..
        }) = &mut statistic.difference
        {
            families.entry(name).or_default().push((*p, p_holm));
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

    /// The differences; then p and the interval from `scipy.stats.ttest_rel` (SciPy 1.17.1).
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
    fn the_test_agrees_with_scipy() {
        for (differences, expected) in SCIPY {
            let found = Difference::of(differences);
            let [low, high] = found.interval.unwrap();
            for (ours, theirs) in [found.p.unwrap(), low, high].into_iter().zip(expected) {
                assert!((ours / theirs - 1.0).abs() < 1e-9, "{ours} is not {theirs}");
            }
        }
    }

    #[test]
    fn without_spread_there_is_certainty_or_no_test() {
        assert_eq!(Difference::of(&[0.5, 0.5]).p, Some(0.0));
        assert_eq!(Difference::of(&[0.0, 0.0]).p, None);
        let single = Difference::of(&[0.5]);
        assert_eq!(
            (single.delta, single.p, single.interval),
            (Some(0.5), None, None)
        );
    }
}
