//! A run in the form that W&B takes: its names, config, history and summary.

use indexmap::IndexMap;
use serde_json::Value;
use store::{Metrics, MetricsRow};

/// The metric in which a job may report the seconds that a row's training took.
const DURATION_METRIC: &str = "train_time";

/// The current data of one run.
#[derive(Clone, Debug)]
pub struct RunData {
    /// Identifies the run in the store, across all sweeps that contain it.
    pub key: Vec<u8>,
    /// The display name.
    pub name: String,
    /// The W&B group, shared by the runs that differ only in their seed.
    pub group: String,
    /// The W&B tag, which is the sweep's name.
    pub tag: String,
    /// The run's parameters.
    pub config: IndexMap<String, Value>,
    /// In seconds since the Unix epoch.
    pub started: f64,
    /// The rows of metrics reported so far.
    pub history: Vec<MetricsRow>,
    /// `None` until the run has succeeded or failed.
    pub end: Option<RunEnd>,
}

/// How a run has ended.
#[derive(Clone, Debug)]
pub struct RunEnd {
    /// When the run ended, in seconds since the Unix epoch. A retried run gets a new end.
    pub at: f64,
    /// The total duration of the training job's attempts.
    pub seconds: f64,
    /// 0 for success.
    pub exit_code: i32,
    /// The run's final metrics.
    pub metrics: Metrics,
}

/// Field names with their values as JSON text. A value may also be a bare `NaN`, which W&B accepts.
pub type JsonFields = IndexMap<String, String>;

fn json_field((name, value): (&str, Option<f64>)) -> (String, String) {
    let text = value.map_or_else(|| "NaN".to_owned(), |value| Value::from(value).to_string());
    (name.to_owned(), text)
}

impl RunData {
    /// The history from row `first` on, with W&B's `_runtime`, `_timestamp` and `_step` columns
    /// added. Rows have no timestamps, so the runtime is the running sum of [`DURATION_METRIC`].
    pub fn rows(&self, first: usize) -> impl Iterator<Item = JsonFields> {
        let runtimes = self.history.iter().scan(0.0, |runtime, row| {
            *runtime += row.get(DURATION_METRIC).flatten().unwrap_or(0.0);
            Some(*runtime)
        });
        let rows = self.history.iter().zip(runtimes).enumerate().skip(first);
        rows.map(|(step, (row, runtime))| {
            let clock = [
                ("_runtime", Some(runtime)),
                ("_timestamp", Some(self.started + runtime)),
            ];
            let step = ("_step".to_owned(), step.to_string());
            clock
                .into_iter()
                .chain(row.iter())
                .map(json_field)
                .chain([step])
                .collect()
        })
    }

    /// The run's summary: the last value of each metric, overridden by the final metrics.
    pub fn summary(&self) -> JsonFields {
        let last: IndexMap<_, _> = self.history.iter().flat_map(MetricsRow::iter).collect();
        let mut summary: JsonFields = last.into_iter().map(json_field).collect();
        summary.extend(self.rows(self.history.len().saturating_sub(1)).flatten());
        if let Some(end) = &self.end {
            summary.extend(
                end.metrics
                    .iter()
                    .map(|(name, value)| json_field((name, *value))),
            );
            summary.insert("_runtime".to_owned(), (end.seconds as i32).to_string());
        }
        summary
    }

    /// A digest of the history's first `lines` rows, ignoring [`DURATION_METRIC`]. Returns `None`
    /// if the history is shorter.
    pub fn history_digest(&self, lines: usize) -> Option<String> {
        let mut hasher = blake3::Hasher::new();
        for row in self.history.get(..lines)? {
            let values = row.iter().filter(|(name, _)| *name != DURATION_METRIC);
            hasher.update(&results::hash_key(&Vec::from_iter(values)));
        }
        Some(hasher.finalize().to_hex().to_string())
    }

    /// Whether the run has ended with success, so that its data can no longer change.
    pub fn has_succeeded(&self) -> bool {
        self.end.as_ref().is_some_and(|end| end.exit_code == 0)
    }

    pub fn ended_at(&self) -> Option<f64> {
        self.end.as_ref().map(|end| end.at)
    }
}
