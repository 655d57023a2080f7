//! A small client for Weights & Biases, and its offline files.
//!
//! The store is the truth, and this only replays it: row n of a history always goes to line n, so
//! an upload can be taken up again wherever the server says that it stopped.

mod account;
mod client;
mod ledger;
mod offline;
mod program;
mod settings;
mod upload;

use indexmap::IndexMap;
use serde_json::Value;

pub use account::{Account, Project};
pub use client::{Client, Trouble};
pub use offline::export;
pub use program::ProgramEnv;
pub use settings::Mode;
use store::{Metrics, MetricsRow};
pub use upload::{Sent, Uploader};

/// One of our runs, as far as it has got.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// What it is known by in the store, in every sweep that has it.
    pub key: Vec<u8>,
    /// Its name for people.
    pub name: String,
    /// Shared by the runs that differ only in their seed.
    pub group: String,
    /// Its sweep's name.
    pub tag: String,
    /// Its parameters.
    pub config: IndexMap<String, Value>,
    /// See [`store::now`].
    pub started: f64,
    /// What it has reported.
    pub history: Vec<MetricsRow>,
    /// `None` while it may still go on.
    pub ending: Option<Ending>,
}

/// How a run has ended.
#[derive(Clone, Debug)]
pub struct Ending {
    /// When; a run that is tried again ends again.
    pub at: f64,
    /// How long its training ran.
    pub seconds: f64,
    /// 0 for success.
    pub exit_code: i32,
    /// Its results.
    pub metrics: Metrics,
}

/// Names with their values as JSON, but for a bare `NaN`, which W&B takes.
type Items = IndexMap<String, String>;

fn item((name, value): (&str, Option<f64>)) -> (String, String) {
    let text = value.map_or_else(|| "NaN".to_owned(), |value| Value::from(value).to_string());
    (name.to_owned(), text)
}

impl Snapshot {
    /// The history from line `first` on, with W&B's own three columns. Rows carry no time of day,
    /// so the clock is the sum of their `train_time`.
    fn rows(&self, first: usize) -> impl Iterator<Item = Items> {
        let runtimes = self.history.iter().scan(0.0, |runtime, row| {
            *runtime += row.get("train_time").flatten().unwrap_or(0.0);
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
                .map(item)
                .chain([step])
                .collect()
        })
    }

    /// The last value of everything, and the results.
    fn summary(&self) -> Items {
        let last: IndexMap<_, _> = self.history.iter().flat_map(MetricsRow::iter).collect();
        let mut summary: Items = last.into_iter().map(item).collect();
        summary.extend(self.rows(self.history.len().saturating_sub(1)).flatten());
        if let Some(ending) = &self.ending {
            summary.extend(
                ending
                    .metrics
                    .iter()
                    .map(|(name, value)| item((name, *value))),
            );
            summary.insert("_runtime".to_owned(), (ending.seconds as i32).to_string());
        }
        summary
    }

    /// A digest of the history's first `lines` rows, without their times; `None` if it is shorter.
    fn history_digest(&self, lines: usize) -> Option<String> {
        let mut hasher = blake3::Hasher::new();
        for row in self.history.get(..lines)? {
            let values = row.iter().filter(|(name, _)| *name != "train_time");
            hasher.update(&results::hash_key(&Vec::from_iter(values)));
        }
        Some(hasher.finalize().to_hex().to_string())
    }

    fn ended_at(&self) -> Option<f64> {
        self.ending.as_ref().map(|ending| ending.at)
    }
}
