//! Averages what the ranks of a distributed program report for one step, so that neither a result
//! nor a curve depends on which rank wrote last.

use std::collections::{BTreeSet, HashMap, HashSet};

use indexmap::IndexMap;
use sweeps::Key;

use super::Reading;
use super::position::{Position, is_counter};

/// The fields by which a row says which rank wrote it.
const RANK_FIELDS: [&str; 3] = ["rank", "global_rank", "local_rank"];

fn rank(row: &Reading) -> Option<u64> {
    let rank = RANK_FIELDS.iter().find_map(|field| row.get(field)?)?;
    (rank >= 0.0 && rank.fract() == 0.0).then_some(rank as u64)
}

/// The rows, with one mean in place of the ranks' values of a metric at one step.
///
/// Values are the ranks' if their rows have different `rank` fields, of which one is 0, or else if
/// the step has exactly `world_size` of them.
pub fn average_ranks(rows: Vec<Reading>, world_size: Option<usize>) -> Vec<Reading> {
    average(rows, world_size).0
}

/// As [`average_ranks`], and also the metrics on which ranks disagreed.
pub(super) fn average(
    rows: Vec<Reading>,
    world_size: Option<usize>,
) -> (Vec<Reading>, BTreeSet<Key>) {
    let mut groups: HashMap<_, Vec<usize>> = HashMap::new();
    let mut occurrences: HashMap<_, usize> = HashMap::new();
    for (index, row) in rows.iter().enumerate() {
        let position = Position::of(row);
        // A rank's n-th row of a step belongs with the other ranks' n-th rows.
        let occurrence = rank(row).map(|rank| {
            let names = Vec::from_iter(row.names().take(RANK_FIELDS.len()));
            let count = occurrences.entry((position, rank, names)).or_default();
            *count += 1;
            *count
        });
        if occurrence.is_some() {
            groups.entry((position, 0, occurrence)).or_default()
        } else if world_size.is_some() && position.is_known() {
            groups.entry((position, row.labels, None)).or_default()
        } else {
            continue;
        }
        .push(index);
    }
    let mut disagreed = BTreeSet::new();
    let mut replacements = HashMap::new();
    for members in groups.values().filter(|members| members.len() > 1) {
        let means = means(
            members.iter().map(|&at| &rows[at]),
            world_size,
            &mut disagreed,
        );
        if means.is_empty() {
            continue;
        }
        // The first row with a metric gets its mean, which keeps the steps in their order.
        let mut placed = HashSet::new();
        for &at in members {
            let rest = rows[at].filtered(|(name, _)| {
                let is_repeated = means.contains_key(name) && !placed.insert(name.clone());
                !is_repeated && !RANK_FIELDS.contains(&&**name)
            });
            let with_means = |row: Reading| Reading {
                values: (row.values.iter())
                    .map(|(name, own)| (name.clone(), *means.get(name).unwrap_or(own)))
                    .collect(),
                ..row
            };
            replacements.insert(at, rest.map(with_means));
        }
    }
    let rows = rows.into_iter().enumerate();
    let rows = rows.filter_map(|(at, row)| replacements.remove(&at).unwrap_or(Some(row)));
    (rows.collect(), disagreed)
}

/// The mean of each metric that the ranks have reported in these rows of one step.
fn means<'a>(
    rows: impl Iterator<Item = &'a Reading>,
    world_size: Option<usize>,
    disagreed: &mut BTreeSet<Key>,
) -> HashMap<Key, Option<f64>> {
    let mut reports: IndexMap<&Key, Vec<_>> = IndexMap::new();
    for row in rows {
        let rank = rank(row);
        for (name, value) in row.values.iter() {
            if !is_counter(name) && !RANK_FIELDS.contains(&&**name) {
                reports.entry(name).or_default().push((rank, *value));
            }
        }
    }
    let mut means = HashMap::new();
    for (name, reports) in reports {
        let ranks: HashSet<_> = reports.iter().map(|(rank, _)| *rank).collect();
        let is_per_rank = if ranks.contains(&None) {
            Some(reports.len()) == world_size
        } else {
            ranks.len() == reports.len() && ranks.contains(&Some(0))
        };
        if !is_per_rank || reports.len() < 2 {
            continue;
        }
        if reports.iter().any(|(_, value)| *value != reports[0].1) {
            disagreed.insert(name.clone());
        }
        let values: Option<Vec<f64>> = reports.iter().map(|(_, value)| *value).collect();
        let mean = values.and_then(|mut values| {
            // Rounding must not depend on the order of the rows either.
            values.sort_by(f64::total_cmp);
            crate::summary::moments(&values).0
        });
        means.insert(name.clone(), mean);
    }
    means
}
