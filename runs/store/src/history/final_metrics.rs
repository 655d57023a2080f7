//! The final metrics of a finished program: the last value of each metric that it reported.

use std::collections::{BTreeSet, HashMap, HashSet};

use diagnostic::quoted_list;
use indexmap::IndexMap;

use super::position::{Position, is_counter};
use super::unreadable::UnreadableCause;
use super::{HistoryReader, MetricsRow, ranks};
use crate::Metrics;

/// The most metric names that one note lists.
const MAX_LISTED_NAMES: usize = 5;
const INTERLEAVED_ADVICE: &str = "several processes have mixed their lines; write each line with one call and flush it, or report from rank 0 only";

/// The result of a user's program, computed from its history.
#[derive(Debug, Default, PartialEq)]
pub struct FinalMetrics {
    /// The last value of each metric.
    pub metrics: Metrics,
    /// Warnings about reported values that were averaged, were ambiguous or are missing from
    /// `metrics`.
    pub notes: Vec<String>,
}

impl FinalMetrics {
    /// Adds the note "NAMES: `text`", unless `names` is empty.
    fn note<'a>(&mut self, names: impl IntoIterator<Item = &'a str>, text: &str) {
        let names = BTreeSet::from_iter(names);
        let listed = quoted_list(names.iter().take(MAX_LISTED_NAMES));
        match names.len() {
            0 => {}
            1..=MAX_LISTED_NAMES => self.notes.push(format!("{listed}: {text}")),
            count => {
                let more = count - MAX_LISTED_NAMES;
                self.notes.push(format!("{listed} and {more} more: {text}"));
            }
        }
    }
}

impl HistoryReader {
    /// Computes the final metrics from the rows read so far, for an attempt that has ended.
    ///
    /// An unreadable line is an error if skipping it could make an earlier value the final one.
    pub fn result(mut self, world_size: Option<usize>) -> Result<FinalMetrics, String> {
        self.end_file(UnreadableCause::Malformed);
        let truncated = self.check_unreadable_lines()?;
        let mut averaged = ranks::average(self.rows().collect(), world_size);
        if self.has_interleaved {
            averaged.drop_incomplete_steps().map_err(|name| {
                format!("a rank's last value of `{name}` is unreadable: {INTERLEAVED_ADVICE}")
            })?;
        }
        let rows = averaged.rows;
        let mut last = IndexMap::new();
        for row in &rows {
            last.extend(row.iter().map(|(name, value)| (name, (value, row))));
        }
        let mut result = FinalMetrics::default();
        for (&name, &(value, _)) in &last {
            let value = value.filter(|_| !truncated.contains(name));
            result.metrics.insert(name.to_owned(), value);
        }
        result.note(
            truncated.iter().copied(),
            "the last value is unknown, because its line was cut off when an attempt ended, and the next attempt did not report it again",
        );
        result.note(
            averaged.disagreed.iter().map(|name| name.as_ref()),
            "the ranks report different values for one step, and their mean is used",
        );
        result.note(
            ambiguous_metrics(&rows, &last, world_size),
            "reported with different values for the last step, and the one written last is used; if they come from several ranks, report from rank 0 only or add a `rank` field",
        );
        let non_numeric = self.non_numeric.iter().map(String::as_str);
        result.note(
            non_numeric.filter(|name| last.get(name).is_none_or(|(value, _)| value.is_none())),
            "reported as text or as a list, which is not a metric",
        );
        let reported: HashSet<&str> = self.entries().flat_map(|entry| entry.row.names()).collect();
        let known = self.names.iter().map(|name| name.as_ref());
        result.note(
            known.filter(|name| !reported.contains(name)),
            "left out, because it was reported only after the checkpoint from which the job continued",
        );
        if self.has_interleaved {
            let note = format!("some rows before the last are unreadable: {INTERLEAVED_ADVICE}");
            result.notes.push(note);
        }
        Ok(result)
    }

    /// Returns the metrics whose last value is in a line that was truncated when an attempt ended.
    /// Fails if the current attempt wrote a malformed line, or if any other unreadable line may
    /// hold a metric's last value.
    fn check_unreadable_lines(&self) -> Result<HashSet<&str>, String> {
        let mut truncated = HashSet::new();
        let mut error = None;
        let Some(first) = self.entries().position(|entry| entry.unreadable.is_some()) else {
            return Ok(truncated);
        };
        let entries = Vec::from_iter(self.entries().skip(first));
        let mut later = HashSet::new();
        for entry in entries.into_iter().rev() {
            let Some(line) = &entry.unreadable else {
                later.extend(entry.row.names());
                continue;
            };
            let names = entry.row.measurements().map(|(name, _)| name);
            let mut unreplaced = names.filter(|name| !later.contains(name));
            let is_earlier = line.attempt < self.attempt;
            if line.cause == UnreadableCause::Truncated {
                truncated.extend(unreplaced);
            } else if !is_earlier && line.cause == UnreadableCause::Malformed
                || unreplaced.next().is_some()
            {
                error = Some((line, is_earlier));
            }
        }
        let Some((line, is_earlier)) = error else {
            return Ok(truncated);
        };
        let mut message = format!(
            "line {} is not one JSON object: {}",
            line.number, line.excerpt
        );
        if line.cause == UnreadableCause::Interleaved {
            message += &format!(" ({INTERLEAVED_ADVICE})");
        }
        if is_earlier {
            message += &format!(
                " (attempt {} wrote it; correct it in the job's attempt-{}.metrics)",
                line.attempt, self.attempt
            );
        }
        Err(message)
    }
}

/// The metrics that have different values at the step of their last value.
fn ambiguous_metrics<'a>(
    rows: &'a [MetricsRow],
    last: &IndexMap<&'a str, (Option<f64>, &MetricsRow)>,
    world_size: Option<usize>,
) -> Vec<&'a str> {
    // For each metric: how often it was reported at its last step, and whether any of those values
    // differs from the last.
    let mut counts: HashMap<&str, (usize, bool)> = HashMap::new();
    let mut positions = HashMap::new();
    let mut position_of = |row: &MetricsRow| {
        let address = std::ptr::from_ref(row);
        *positions
            .entry(address)
            .or_insert_with(|| Position::of(row))
    };
    let last: HashMap<&str, _> = (last.iter())
        .filter(|(name, _)| !is_counter(name))
        .map(|(&name, &(value, row))| (name, (value, position_of(row))))
        .collect();
    let last_steps: HashSet<Position> = last.values().map(|(_, position)| *position).collect();
    for row in rows {
        let position = Position::of(row);
        if !last_steps.contains(&position) || (!position.is_known() && world_size.is_none()) {
            continue;
        }
        for (name, value) in row.iter() {
            if let Some((last_value, _)) = last
                .get(name)
                .filter(|(_, last_position)| *last_position == position)
            {
                let (count, differs) = counts.entry(name).or_default();
                *count += 1;
                *differs |= value != *last_value;
            }
        }
    }
    // Rows without a counter are successive steps, unless there is exactly one for each rank.
    let is_one_step = |name, count| last[name].1.is_known() || Some(count) == world_size;
    counts
        .into_iter()
        .filter(|&(name, (count, differs))| differs && is_one_step(name, count))
        .map(|(name, _)| name)
        .collect()
}
