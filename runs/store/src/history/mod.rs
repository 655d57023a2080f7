//! What a job has reported over time, and the result that follows from it.
//!
//! A [`HistoryReader`] reads the metrics files of a job's attempts. `rollback` removes the rows of steps
//! that a later attempt computed again, `ranks` averages the rows that several processes wrote for
//! one step, and `result` takes each metric's last value.

mod journal;
mod position;
mod ranks;
mod result;
mod rollback;
mod unreadable;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use sweeps::Key;

use crate::Metrics;
use crate::metrics::parse_line;
pub use journal::{HistoryReader, NewRows};
pub use ranks::average_ranks;
pub use result::FinalMetrics;

/// The metrics that a curve may have as its x axis, the most preferred first.
pub const X_AXIS_COUNTERS: [&str; 5] = ["step", "global_step", "iteration", "iter", "epoch"];

/// Each line's metrics. A line that is unreadable or has none is passed over.
pub fn parse_rows(lines: &[u8]) -> impl Iterator<Item = Metrics> {
    let objects = lines.split(|&byte| byte == b'\n').filter_map(parse_line);
    let rows = objects.flatten().map(|object| object.metrics);
    rows.filter(|row| !row.is_empty())
}

/// One row of a history. There may be millions, so they share their names and are cheap to clone.
#[derive(Clone, Debug, PartialEq)]
pub struct MetricsRow {
    values: Arc<[(Key, Option<f64>)]>,
    /// A hash of the row's text fields, which tell `"split": "train"` from `"split": "val"`.
    labels: u64,
}

impl MetricsRow {
    /// Its metrics. `None` is not finite.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Option<f64>)> {
        self.values.iter().map(|(name, value)| (&**name, *value))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.iter().map(|(name, _)| name)
    }

    pub fn get(&self, name: &str) -> Option<Option<f64>> {
        Some(self.iter().find(|(own, _)| *own == name)?.1)
    }

    /// Its metrics, without those that say which step the row is of.
    fn measurements(&self) -> impl Iterator<Item = (&str, Option<f64>)> {
        self.iter().filter(|(name, _)| !position::is_counter(name))
    }

    /// The row with the metrics that `keep` accepts. `None` if only counters would be left.
    fn filtered(&self, keep: impl FnMut(&&(Key, Option<f64>)) -> bool) -> Option<Self> {
        let row = Self {
            values: self.values.iter().filter(keep).cloned().collect(),
            labels: self.labels,
        };
        let has_measurements = row.measurements().next().is_some();
        has_measurements.then_some(row)
    }
}

impl From<Metrics> for MetricsRow {
    fn from(metrics: Metrics) -> Self {
        let values = metrics.into_iter();
        Self {
            values: values.map(|(name, value)| (name.into(), value)).collect(),
            labels: 0,
        }
    }
}

impl Hash for MetricsRow {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.iter()
            .for_each(|(name, value)| (name, value.map(f64::to_bits)).hash(state));
    }
}

/// A row of a metrics file, or a line of it that could not be read.
#[derive(Clone, Debug)]
struct Entry {
    /// For an unreadable line: its counters, and `None` for each metric that it may have held.
    row: MetricsRow,
    unreadable: Option<Box<unreadable::Unreadable>>,
}

#[cfg(test)]
pub(crate) mod tests;
