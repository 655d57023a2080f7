//! A job's history, which is the rows of metrics that it has reported, and the final metrics that
//! follow from it.
//!
//! A [`HistoryReader`] reads the metrics files of a job's attempts. `rollback` removes the rows of
//! steps that a later attempt computed again, `ranks` averages the rows that several processes
//! wrote for one step, and `final_metrics` takes each metric's last value. A counter is a metric
//! that says which step a row belongs to, such as `epoch`; see `position`.

mod final_metrics;
mod line;
mod position;
mod quoted_number;
mod ranks;
mod reader;
mod rollback;
mod unreadable;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use indexmap::IndexMap;

pub use final_metrics::FinalMetrics;
pub(crate) use line::parse_line;
pub use position::X_AXIS_COUNTERS;
pub use ranks::average_ranks;
pub use reader::{HistoryReader, NewRows};

/// A metric's name, shared between the rows of a history.
type MetricName = Arc<str>;

/// Metric values by name, in order of first appearance. `None` stands for NaN or infinity.
pub type Metrics = IndexMap<String, Option<f64>>;

/// The arithmetic mean, or `None` of no values. Offsets from the first value are summed, so that
/// the mean of equal values is exact.
pub fn mean(values: &[f64]) -> Option<f64> {
    let first = values.first()?;
    let offsets: f64 = values.iter().map(|value| value - first).sum();
    Some(first + offsets / values.len() as f64)
}

/// Parses JSON lines into rows. Lines that are malformed or have no metrics are skipped.
pub fn parse_rows(lines: &[u8]) -> impl Iterator<Item = Metrics> {
    let objects = lines.split(|&byte| byte == b'\n').filter_map(parse_line);
    let rows = objects.flatten().map(|object| object.metrics);
    rows.filter(|row| !row.is_empty())
}

/// One row of a history. There may be millions, so they share their names and are cheap to clone.
#[derive(Clone, Debug, PartialEq)]
pub struct MetricsRow {
    values: Arc<[(MetricName, Option<f64>)]>,
    /// A hash of the row's text fields, which tell `"split": "train"` from `"split": "val"`.
    text_hash: u64,
}

impl MetricsRow {
    /// The row's metrics. `None` stands for NaN or infinity.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Option<f64>)> {
        self.values
            .iter()
            .map(|(name, value)| (name.as_ref(), *value))
    }

    /// The names of the row's metrics.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.iter().map(|(name, _)| name)
    }

    /// The value of a metric: `None` if the row lacks it, and `Some(None)` if it is not finite.
    pub fn get(&self, name: &str) -> Option<Option<f64>> {
        Some(self.iter().find(|(key, _)| *key == name)?.1)
    }

    /// The row's metrics other than counters.
    fn measurements(&self) -> impl Iterator<Item = (&str, Option<f64>)> {
        self.iter().filter(|(name, _)| !position::is_counter(name))
    }

    /// The row with the metrics that `keep` accepts. `None` if only counters would be left.
    fn filtered(&self, keep: impl FnMut(&&(MetricName, Option<f64>)) -> bool) -> Option<Self> {
        let row = Self {
            values: self.values.iter().filter(keep).cloned().collect(),
            text_hash: self.text_hash,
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
            text_hash: 0,
        }
    }
}

impl Hash for MetricsRow {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for (name, value) in self.iter() {
            (name, value.map(f64::to_bits)).hash(state);
        }
    }
}

/// A row of a metrics file, or a line of it that could not be read.
#[derive(Clone, Debug)]
struct Entry {
    /// For an unreadable line: its counters, and `None` for each metric that it may have held.
    row: MetricsRow,
    unreadable: Option<Box<unreadable::UnreadableLine>>,
}

#[cfg(test)]
mod tests;
