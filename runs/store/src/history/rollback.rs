//! Removes the rows that were reported after the checkpoint from which an attempt continues.
//!
//! orch cannot read a checkpoint. The evidence is the new attempt's first row that has a counter
//! and a metric of the earlier rows: if the earlier rows had already got that far, then the steps
//! from there on are being computed again.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};

use super::position::{Position, is_counter};
use super::{Entry, MetricsRow};

/// An attempt that repeats more rows than this is not just evaluating its checkpoint.
const MAX_REPEATS: usize = 16;

/// Looks at a continuing attempt's first rows, until one shows where the attempt resumed.
#[derive(Debug)]
pub(super) struct Rollback {
    /// The metrics of the earlier rows that have a counter.
    names: HashSet<String>,
    /// Whether a checkpoint was written after the last of the earlier rows.
    saved_last: bool,
    /// How many new rows have had the same step and values as an earlier one.
    repeats: usize,
}

/// The names by which a row is matched with earlier ones. Rows of counters alone match each other.
fn matched_names(row: &MetricsRow) -> impl Iterator<Item = &str> {
    let only_counters = row.measurements().next().is_none();
    let names = row.measurements().map(|(name, _)| name);
    names.chain(only_counters.then_some(""))
}

impl Rollback {
    /// `None` if no row of `past` has a counter, so that nothing can be rolled back.
    pub fn new(past: &[Entry], saved_last: bool) -> Option<Self> {
        let rows = past.iter().map(|entry| &entry.row);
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
    pub fn is_evidence(&self, row: &MetricsRow) -> bool {
        Position::of(row).is_known() && matched_names(row).any(|name| self.names.contains(name))
    }

    /// Removes from `past` what the new `row` replaces. Returns whether that settles the matter.
    pub fn apply(&mut self, past: &mut Vec<Entry>, row: &MetricsRow) -> bool {
        let position = Position::of(row);
        let order = |entry: &Entry| Position::of(&entry.row).compare(&position);
        let names: HashSet<&str> = matched_names(row).collect();
        let matches = |entry: &Entry| matched_names(&entry.row).any(|name| names.contains(name));

        // Going backwards, stop at an earlier step, or at the end of an earlier pass of a counter
        // that starts again, as an epoch does in each fold.
        let (mut reached, mut is_first_step) = (Vec::new(), true);
        for (index, entry) in past.iter().enumerate().rev() {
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
        let Some(&(first_match, first_order)) = reached.iter().find(|(at, _)| matches(&past[*at]))
        else {
            return true;
        };
        let later_steps = reached.iter().find(|(_, order)| order.is_gt());
        let later_steps = later_steps.map(|(index, _)| *index);
        let may_be_checkpoint = match later_steps {
            Some(_) => !is_first_step,
            None => self.saved_last || self.repeats > 0,
        };

        // The same values for the same step: the program evaluates its checkpoint before it goes
        // on, so that step's other metrics still hold. The next row may show otherwise.
        if first_order.is_eq()
            && may_be_checkpoint
            && self.repeats < MAX_REPEATS
            && repeats(&past[first_match], row)
        {
            past.truncate(later_steps.unwrap_or(past.len()));
            let old = &mut past[first_match].row;
            match old.filtered(|(name, _)| is_counter(name) || !names.contains(&**name)) {
                Some(rest) => *old = rest,
                None => drop(past.remove(first_match)),
            }
            self.repeats += 1;
            return false;
        }
        let cut = later_steps.map_or(first_match, |later| later.min(first_match));
        let removed = past.split_off(cut);
        if is_first_step {
            // A counter that starts again may also begin a new phase. Rows without a counter, such
            // as the last phase's score, stay: a training that is repeated reports them again.
            let has_no_counter = |entry: &Entry| !Position::of(&entry.row).is_known();
            past.extend(removed.into_iter().filter(has_no_counter));
        }
        true
    }
}

/// Whether `row` has the values of `old` for the metrics that both have.
fn repeats(old: &Entry, row: &MetricsRow) -> bool {
    let values: HashMap<_, _> = row.measurements().collect();
    let mut old_values = old.row.measurements();
    old.unreadable.is_none()
        && old_values.all(|(name, old)| values.get(name).is_none_or(|new| *new == old))
}
