//! Removes the rows that were reported after the checkpoint from which an attempt resumes.
//!
//! orch cannot read a checkpoint, so it infers the resume point from the new attempt's first row
//! that has a counter and shares a metric with the inherited rows. If the inherited rows had
//! already reached that step, the steps from there on are being computed again.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::iter;

use super::position::{Position, is_counter};
use super::{Entry, MetricsRow};

/// An attempt that repeats more rows than this is not just evaluating its checkpoint.
const MAX_REPEATS: usize = 16;

/// Examines a resuming attempt's first rows until one shows where the attempt resumed.
#[derive(Debug)]
pub(super) struct Rollback {
    /// The metric names of the inherited rows that have a counter.
    names: HashSet<String>,
    /// Whether a checkpoint was written after the last inherited row.
    saved_last: bool,
    /// How many new rows have had the same step and values as an earlier one.
    repeats: usize,
}

/// The names by which a row is matched with inherited rows. A row with only counters has the name
/// "", so that such rows match each other.
fn matched_names(row: &MetricsRow) -> impl Iterator<Item = &str> {
    let mut names = row.measurements().map(|(name, _)| name);
    iter::once(names.next().unwrap_or("")).chain(names)
}

impl Rollback {
    /// Returns `None` if no inherited row has a counter, so that nothing can be rolled back.
    pub fn new(inherited: &[Entry], saved_last: bool) -> Option<Self> {
        let rows = inherited.iter().map(|entry| &entry.row);
        let counted = rows.filter(|row| Position::of(row).is_known());
        let names: HashSet<&str> = counted.flat_map(matched_names).collect();
        let names: HashSet<String> = names.into_iter().map(str::to_owned).collect();
        (!names.is_empty()).then_some(Self {
            names,
            saved_last,
            repeats: 0,
        })
    }

    /// Whether a new row can show where the attempt resumed.
    pub fn shows_resume_point(&self, row: &MetricsRow) -> bool {
        Position::of(row).is_known() && matched_names(row).any(|name| self.names.contains(name))
    }

    /// Removes the inherited rows that the new `row` replaces. Returns `true` if the rollback is
    /// complete, and `false` if the next row must be examined too.
    pub fn apply(&mut self, inherited: &mut Vec<Entry>, row: &MetricsRow) -> bool {
        let position = Position::of(row);
        let order = |entry: &Entry| Position::of(&entry.row).compare(&position);
        let names: HashSet<&str> = matched_names(row).collect();
        let matches = |entry: &Entry| matched_names(&entry.row).any(|name| names.contains(name));

        // Collect the inherited rows at or after the new row's step. Going backwards, stop at an
        // earlier step, or at the end of an earlier pass of a counter that restarts, as `epoch`
        // does in each fold.
        let mut reached = Vec::new();
        let mut is_first_step = true;
        for (index, entry) in inherited.iter().enumerate().rev() {
            match (order(entry), reached.last()) {
                (None, _) => {}
                (Some(Ordering::Less), _) => {
                    is_first_step = false;
                    break;
                }
                (Some(Ordering::Greater), Some((_, Ordering::Equal))) => break,
                (Some(order), _) => reached.push((index, order)),
            }
        }
        reached.reverse();
        let Some(&(first_match, first_order)) = reached
            .iter()
            .find(|(index, _)| matches(&inherited[*index]))
        else {
            return true;
        };
        let later_steps = reached.iter().find(|(_, order)| order.is_gt());
        let later_steps = later_steps.map(|(index, _)| *index);
        let may_be_checkpoint = match later_steps {
            Some(_) => !is_first_step,
            None => self.saved_last || self.repeats > 0,
        };

        // The same values for the same step mean that the program is evaluating its checkpoint
        // before it trains on, so that step's other metrics are kept. The next row may still remove
        // them.
        if first_order.is_eq()
            && may_be_checkpoint
            && self.repeats < MAX_REPEATS
            && has_same_values(&inherited[first_match], row)
        {
            inherited.truncate(later_steps.unwrap_or(inherited.len()));
            let old = &mut inherited[first_match].row;
            match old.filtered(|(name, _)| is_counter(name) || !names.contains(name.as_ref())) {
                Some(rest) => *old = rest,
                None => {
                    inherited.remove(first_match);
                }
            }
            self.repeats += 1;
            return false;
        }
        let cut = later_steps.map_or(first_match, |later| later.min(first_match));
        let removed = inherited.split_off(cut);
        if is_first_step {
            // A counter that restarts may also begin a new phase. Rows without a counter, such as
            // the previous phase's score, are kept: if the training is being repeated, it will
            // report them again.
            let has_no_counter = |entry: &Entry| !Position::of(&entry.row).is_known();
            inherited.extend(removed.into_iter().filter(has_no_counter));
        }
        true
    }
}

/// Whether `row` has the values of `old` for the metrics that both have.
fn has_same_values(old: &Entry, row: &MetricsRow) -> bool {
    let values: HashMap<_, _> = row.measurements().collect();
    let mut old_values = old.row.measurements();
    old.unreadable.is_none()
        && old_values.all(|(name, old)| values.get(name).is_none_or(|new| *new == old))
}
