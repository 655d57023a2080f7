//! Averages what the ranks of a distributed program report for one step, so that neither a result
//! nor a curve depends on which rank wrote last.

use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap, HashSet};

use indexmap::IndexMap;

use super::position::{Position, is_counter};
use super::{MetricName, MetricsRow};

/// The fields that name the rank that wrote a row.
const RANK_FIELDS: [&str; 3] = ["rank", "global_rank", "local_rank"];

fn is_rank_field(name: &str) -> bool {
    RANK_FIELDS.contains(&name)
}

/// The rank that wrote a row, if the row says so.
fn rank(row: &MetricsRow) -> Option<u64> {
    let rank = RANK_FIELDS.iter().find_map(|field| row.get(field)?)?;
    (rank >= 0.0 && rank.fract() == 0.0).then_some(rank as u64)
}

/// Replaces the values that the ranks reported for a metric at one step with their mean.
///
/// Values are taken to come from different ranks if their rows have distinct `rank` fields
/// including 0, or else if the step has exactly `world_size` values. Rows without a counter are
/// averaged only if they follow the last averaged step, since rank 0 alone may also write
/// `world_size` such rows.
pub fn average_ranks(rows: Vec<MetricsRow>, world_size: Option<usize>) -> Vec<MetricsRow> {
    average(rows, world_size).rows
}

/// A history that has been averaged over ranks.
pub(super) struct Averaged {
    pub rows: Vec<MetricsRow>,
    /// The metrics for which the ranks reported different values.
    pub disagreed: BTreeSet<MetricName>,
    /// For each metric, the last step that has a mean.
    last_averaged_step: HashMap<MetricName, Position>,
}

impl Averaged {
    /// Handles a file that has lost rows, so that some steps lack a rank and were not averaged.
    /// Removes such a step if a slow rank wrote it after the last averaged step. Fails with a
    /// metric's name if the metric's last step is incomplete.
    pub fn drop_incomplete_steps(&mut self) -> Result<(), MetricName> {
        let mut seen_mean = HashSet::new();
        let mut incomplete = None;
        self.rows.retain(|row| {
            let position = Position::of(row);
            let mut is_late = false;
            for (name, _) in row.values.iter() {
                let Some((name, last_mean)) = self.last_averaged_step.get_key_value(name) else {
                    continue;
                };
                match position.compare(last_mean) {
                    Some(Ordering::Equal) => {
                        seen_mean.insert(name);
                    }
                    Some(Ordering::Less) if seen_mean.contains(name) => is_late = true,
                    Some(Ordering::Greater) if seen_mean.contains(name) => incomplete = Some(name),
                    _ => {}
                }
            }
            !is_late
        });
        incomplete.cloned().map_or(Ok(()), Err)
    }
}

/// Implements [`average_ranks`], and also returns what the final metrics need to know.
pub(super) fn average(rows: Vec<MetricsRow>, world_size: Option<usize>) -> Averaged {
    let mut groups: IndexMap<_, Vec<usize>> = IndexMap::new();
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
        let key = if occurrence.is_some() {
            (position, 0, occurrence)
        } else if world_size.is_some() {
            (position, row.text_hash, None)
        } else {
            continue;
        };
        groups.entry(key).or_default().push(index);
    }
    let mut disagreed = BTreeSet::new();
    let mut replacements = HashMap::new();
    let mut last_averaged_step = HashMap::new();
    // The index of the first row of the last step that has a mean.
    let mut last_step_start = None;
    let (steps, uncounted): (Vec<_>, Vec<_>) = groups
        .iter()
        .filter(|(_, members)| members.len() > 1)
        .partition(|((position, ..), _)| position.is_known());
    for ((position, _, occurrence), members) in steps.into_iter().chain(uncounted) {
        let mut members = &members[..];
        if !position.is_known() && occurrence.is_none() {
            let Some(start) = last_step_start else {
                continue;
            };
            members = &members[members.partition_point(|&index| index < start)..];
        }
        let means = means(
            members.iter().map(|&index| &rows[index]),
            world_size,
            &mut disagreed,
        );
        if means.is_empty() {
            continue;
        }
        if position.is_known() {
            last_step_start = Some(members[0]);
            last_averaged_step.extend(means.keys().map(|name| (name.clone(), *position)));
        }
        // The first row with a metric gets its mean, which keeps the steps in their order.
        let mut placed = HashSet::new();
        for &index in members {
            let rest = rows[index].filtered(|(name, _)| {
                let is_repeated = means.contains_key(name) && !placed.insert(name.clone());
                !is_repeated && !is_rank_field(name)
            });
            let with_means = |row: MetricsRow| MetricsRow {
                values: (row.values.iter())
                    .map(|(name, value)| (name.clone(), *means.get(name).unwrap_or(value)))
                    .collect(),
                ..row
            };
            replacements.insert(index, rest.map(with_means));
        }
    }
    let rows = rows.into_iter().enumerate();
    let rows = rows.filter_map(|(index, row)| replacements.remove(&index).unwrap_or(Some(row)));
    Averaged {
        rows: rows.collect(),
        disagreed,
        last_averaged_step,
    }
}

/// The mean of each metric that the ranks have reported in these rows of one step.
fn means<'a>(
    rows: impl Iterator<Item = &'a MetricsRow>,
    world_size: Option<usize>,
    disagreed: &mut BTreeSet<MetricName>,
) -> HashMap<MetricName, Option<f64>> {
    let mut reports: IndexMap<&MetricName, Vec<_>> = IndexMap::new();
    for row in rows {
        let rank = rank(row);
        for (name, value) in row.values.iter() {
            if !is_counter(name) && !is_rank_field(name) {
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
            crate::mean(&values)
        });
        means.insert(name.clone(), mean);
    }
    means
}
