//! Follows running jobs through their files and their GPUs.

use std::collections::HashMap;
use std::sync::Arc;

use launch::Gpu;
use results::Metric;
use serde::{Deserialize, Serialize};
use store::{HistoryReader, JobFolder, Metrics, StoreError};

use super::jobs::JobEntry;
use crate::output::duration;
use crate::scheduler::JobIndex;
use crate::worker::Progress;

/// The most bytes of a program's metrics that are read at a time.
const MAX_READ_BYTES: u64 = 1 << 20;

/// How far one running job has got.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobProgress {
    pub title: String,
    /// The `nvidia-smi` numbers of the job's GPUs.
    #[serde(rename = "cards")]
    pub gpus: Vec<u32>,
    /// Such as "12/30".
    pub epoch: Option<String>,
    /// The latest training loss, as text since it may be NaN.
    pub loss: Option<String>,
    /// The best validation score so far.
    pub best: Option<f64>,
    /// The bytes that the job holds on its GPUs.
    pub memory: Option<u64>,
    pub seconds_left: Option<f64>,
    /// A built-in stage's title and progress as one line, for a log.
    #[serde(skip)]
    pub log_line: Option<String>,
}

/// Reads the progress of the running jobs. A job's files or NVML may block, so the coordinator uses
/// this on a thread of its own.
pub struct ProgressReader {
    gpus: Vec<Gpu>,
    trackers: HashMap<JobIndex, AttemptTracker>,
}

impl ProgressReader {
    pub fn new(gpus: Vec<Gpu>) -> Self {
        Self {
            gpus,
            trackers: HashMap::new(),
        }
    }

    /// The progress of the given jobs whose attempts have begun.
    pub fn read(&mut self, running: &[Arc<JobEntry>]) -> HashMap<JobIndex, JobProgress> {
        let mut earlier = std::mem::take(&mut self.trackers);
        let mut progress = HashMap::new();
        for entry in running {
            let mut tracker = earlier.remove(&entry.index).unwrap_or_default();
            if let Some(job) = tracker.read(entry, &self.gpus) {
                progress.insert(entry.index, job);
            }
            self.trackers.insert(entry.index, tracker);
        }
        progress
    }
}

/// What has been read of a job's current attempt.
#[derive(Debug, Default)]
struct AttemptTracker {
    attempt: u32,
    history: HistoryReader,
    /// The latest value of each metric.
    latest: Metrics,
    best: Option<f64>,
}

impl AttemptTracker {
    /// `None` unless an attempt is running.
    fn read(&mut self, entry: &JobEntry, gpus: &[Gpu]) -> Option<JobProgress> {
        let folder = &entry.folder;
        let attempt = folder
            .read_attempt(folder.latest_attempt_number().ok()?)
            .ok()??;
        if attempt.end.is_some() {
            return None;
        }
        if attempt.number != self.attempt {
            *self = Self {
                attempt: attempt.number,
                ..Self::default()
            };
        }
        let mut job = JobProgress {
            title: entry.brief_title.clone(),
            gpus: attempt.gpus.iter().map(|gpu| gpu.index).collect(),
            ..JobProgress::default()
        };
        if !entry.job.is_built_in() {
            // A job is shown even if its metrics cannot be read.
            let _ = self.read_new_metrics(folder);
        } else if let Some(progress) = worker_progress(folder) {
            job.log_line = Some(format!("{}: {}", entry.title, describe_progress(&progress)));
            job.seconds_left = progress.seconds_left;
            self.latest = progress.values.into_iter().collect();
            self.best = self.latest.get("best").copied().flatten();
        }
        if let Ok(tag) = attempt.process_tag.parse() {
            let own = gpus
                .iter()
                .filter(|gpu| attempt.gpus.iter().any(|used| used.uuid == gpu.uuid));
            job.memory = Some(own.map(|gpu| gpu.used_by(tag)).sum()).filter(|&bytes| bytes > 0);
        }
        if let Some(Some(epoch)) = self.latest.get("epoch") {
            job.epoch = Some(match entry.job.params.get("epochs") {
                Some(total) => format!("{}/{total}", epoch.floor()),
                None => epoch.floor().to_string(),
            });
        }
        job.loss = self
            .training_loss()
            .map(|loss| Metric::named("").format(loss));
        job.best = self.best;
        Some(job)
    }

    /// Updates the latest values and the best validation score from newly logged rows.
    fn read_new_metrics(&mut self, folder: &JobFolder) -> Result<(), StoreError> {
        let new = self
            .history
            .take_new(folder, self.attempt, MAX_READ_BYTES)?;
        if new.replace_earlier {
            self.latest.clear();
            self.best = None;
        }
        self.latest.extend(new.rows.iter().flat_map(Metrics::clone));
        if let Some((name, higher_is_better)) = self.validation_metric() {
            let scores = new.rows.iter().filter_map(|row| *row.get(name)?);
            let better = if higher_is_better { f64::max } else { f64::min };
            self.best = scores.chain(self.best).reduce(better);
        }
        Ok(())
    }

    /// The first validation metric whose direction is known, and whether higher is better.
    fn validation_metric(&self) -> Option<(&String, bool)> {
        let mut names = self.latest.keys().filter(|name| is_validation(name));
        names.find_map(|name| Some((name, Metric::named(name).higher_is_better?)))
    }

    /// The latest value of the first loss that is not a validation metric. NaN if it is not finite.
    fn training_loss(&self) -> Option<f64> {
        let is_loss = |name: &str| name.to_lowercase().contains("loss") && !is_validation(name);
        let (_, value) = self.latest.iter().find(|(name, _)| is_loss(name))?;
        Some(value.unwrap_or(f64::NAN))
    }
}

fn is_validation(name: &str) -> bool {
    const WORDS: [&str; 5] = ["val", "valid", "validation", "dev", "eval"];
    let mut words = name.split(|c: char| !c.is_alphanumeric());
    words.any(|word| WORDS.iter().any(|known| known.eq_ignore_ascii_case(word)))
}

/// What the worker of a built-in stage's latest attempt has reported.
pub fn worker_progress(folder: &JobFolder) -> Option<Progress> {
    store::read_json(
        &folder
            .attempt(folder.latest_attempt_number().ok()?)
            .progress(),
    )
    .ok()?
}

/// Such as "40%, 2m 5s left, epoch 3, loss 0.4321". The most useful parts come first, since a narrow
/// terminal cuts off the end.
pub fn describe_progress(progress: &Progress) -> String {
    let percent = progress.done.saturating_mul(100) / progress.total.max(1);
    let mut parts = vec![format!("{percent}%")];
    if let Some(seconds) = progress.seconds_left {
        parts.push(format!("{} left", duration(seconds)));
    }
    for (name, value) in &progress.values {
        let value = value.unwrap_or(f64::NAN);
        let decimals = if value.fract() == 0.0 { 0 } else { 4 };
        parts.push(format!("{name} {value:.decimals$}"));
    }
    parts.join(", ")
}
