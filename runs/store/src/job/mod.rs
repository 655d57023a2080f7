//! A job's folder, `jobs/<id>`: its attempts, its checkpoints and its result.
//!
//! [`JobFolder`] reads the folder. Starting and committing an attempt requires the [`JobLock`].

mod attempt;
mod attempt_folder;
mod failure;
mod lock;
mod output;
mod params_watch;
mod resume;
mod submission;

use std::fs;
use std::path::{Path, PathBuf};

use serde::de::Error as _;
use serde::{Deserialize, Serialize};
use sweeps::Digest;

use crate::files::{self, file_name, list_folder};
use crate::{IoContext, StoreError, read_json, replace_json};
pub use attempt::{Attempt, AttemptEnd, GpuInfo, Outcome, StartMode, Success, now};
pub use attempt_folder::AttemptFolder;
pub use failure::{ExitStatus, Failure, FailureCause};
pub use lock::JobLock;
pub use params_watch::{ParamsWatch, has_opened_params};
pub use submission::{SLURM_LOG, Submission};

/// The state of a job, as its files show it.
#[derive(Clone, Debug, PartialEq)]
pub enum JobState {
    /// The job has not started, is queued in Slurm, was stopped, or was interrupted by a crash.
    Pending,
    /// An attempt is running.
    Running(Box<Attempt>),
    /// The latest attempt failed.
    Failed(Box<Attempt>),
    /// An attempt succeeded.
    Done(Success),
}

impl JobState {
    /// The job's result, if it is done.
    pub fn success(&self) -> Option<&Success> {
        match self {
            Self::Done(success) => Some(success),
            _ => None,
        }
    }
}

/// The folder of one job, which may not exist yet.
#[derive(Clone, Debug)]
pub struct JobFolder {
    pub(crate) path: PathBuf,
}

/// The content of `result.json`: the record of the successful attempt.
#[derive(Serialize, Deserialize)]
struct StoredResult {
    #[serde(flatten)]
    attempt: Attempt,
    /// A checksum of the metrics, to detect corruption. Results of release 0.1.0 have none.
    #[serde(default)]
    metrics_digest: Option<Digest>,
}

fn metrics_digest(attempt: &Attempt) -> Option<Digest> {
    let json = serde_json::to_vec(&attempt.success()?.metrics).ok()?;
    Some(blake3::hash(&json).into())
}

impl JobFolder {
    /// The path of the job's folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The checkpoint folder, which all attempts share.
    pub fn checkpoints(&self) -> PathBuf {
        self.path.join("checkpoints")
    }

    /// The files of the attempt with this number.
    pub fn attempt(&self, number: u32) -> AttemptFolder {
        AttemptFolder::new(self.path.join(format!("attempt-{number}")))
    }

    pub(crate) fn result_file(&self) -> PathBuf {
        self.path.join("result.json")
    }

    /// Whether the job has a result.
    pub fn is_done(&self) -> bool {
        self.result_file().exists()
    }

    /// Whether a process holds the job's lock, or the job is submitted to Slurm.
    pub fn is_in_use(&self) -> Result<bool, StoreError> {
        Ok(files::is_locked(&self.path)? || self.submission()?.is_some())
    }

    /// The job's result, if it has one.
    pub fn success(&self) -> Result<Option<Success>, StoreError> {
        Ok(self.result()?.and_then(|attempt| attempt.success()))
    }

    /// The record of the attempt that succeeded.
    fn result(&self) -> Result<Option<Attempt>, StoreError> {
        let path = self.result_file();
        let Some(stored) = read_json::<StoredResult>(&path)? else {
            return Ok(None);
        };
        let problem = match (metrics_digest(&stored.attempt), stored.metrics_digest) {
            (None, _) => "it records no success",
            (Some(found), Some(recorded)) if found != recorded => "its metrics have changed",
            _ => return Ok(Some(stored.attempt)),
        };
        let cause = serde_json::Error::custom(problem);
        Err(StoreError::Damaged { path, cause })
    }

    /// The number of the job's latest attempt, or 0 if it has none.
    pub fn latest_attempt_number(&self) -> Result<u32, StoreError> {
        let number = |path: &PathBuf| {
            file_name(path)
                .strip_prefix("attempt-")?
                .strip_suffix(".json")?
                .parse()
                .ok()
        };
        Ok(list_folder(&self.path)?
            .iter()
            .filter_map(number)
            .max()
            .unwrap_or(0))
    }

    /// Reads the record of an attempt that is running or did not succeed. A successful attempt's
    /// end is recorded only in the job's result.
    pub fn read_attempt(&self, number: u32) -> Result<Option<Attempt>, StoreError> {
        match read_json(&self.attempt(number).record_file()) {
            // Only results are synced to disk. A record that a power cut has truncated counts as no
            // attempt.
            Err(StoreError::Damaged { .. }) => Ok(None),
            other => other,
        }
    }

    /// The records of all the job's attempts, oldest first.
    pub fn attempts(&self) -> Result<Vec<Attempt>, StoreError> {
        let result = self.result()?;
        let last = result
            .as_ref()
            .map_or(self.latest_attempt_number()?, |result| {
                result.number.saturating_sub(1)
            });
        let earlier = (1..=last).filter_map(|number| self.read_attempt(number).transpose());
        earlier.chain(result.map(Ok)).collect()
    }

    /// The last of [`Self::attempts`], without reading the others.
    pub fn last_attempt(&self) -> Result<Option<Attempt>, StoreError> {
        if let Some(result) = self.result()? {
            return Ok(Some(result));
        }
        let mut numbers = (1..=self.latest_attempt_number()?).rev();
        numbers
            .find_map(|number| self.read_attempt(number).transpose())
            .transpose()
    }

    /// The job's current state.
    pub fn state(&self) -> Result<JobState, StoreError> {
        let number = self.latest_attempt_number()?;
        // The lock is checked before the records are read, so that an attempt that ends meanwhile
        // is seen as running or as ended, never as pending.
        let is_in_use = number > 0 && self.is_in_use()?;
        let is_queued = self
            .submission()?
            .is_some_and(|submission| submission.previous_attempt >= number);
        if let Some(success) = self.success()? {
            return Ok(JobState::Done(success));
        }
        if is_queued {
            return Ok(JobState::Pending);
        }
        Ok(match self.read_attempt(number)? {
            Some(attempt) if attempt.failure().is_some() => JobState::Failed(attempt.into()),
            Some(attempt) if is_in_use && attempt.end.is_none() => {
                JobState::Running(attempt.into())
            }
            _ => JobState::Pending,
        })
    }

    /// The latest attempt, if its runner died without recording an end.
    pub fn abandoned_attempt(&self) -> Result<Option<Attempt>, StoreError> {
        let number = self.latest_attempt_number()?;
        if number == 0 || self.is_in_use()? || self.is_done() {
            return Ok(None);
        }
        Ok(self
            .read_attempt(number)?
            .filter(|attempt| attempt.end.is_none()))
    }

    /// Records that the user has cancelled this job, which may not have started yet. A search
    /// treats the job's trial as lost.
    pub fn record_cancellation(&self) -> Result<(), StoreError> {
        fs::create_dir_all(&self.path).io_context("create", &self.path)?;
        replace_json(&self.cancellation_file(), &true)
    }

    /// Whether the job was cancelled, and no sweep has scheduled it again since.
    pub fn is_cancelled(&self) -> bool {
        self.cancellation_file().exists()
    }

    /// Clears a cancellation, because the job is about to be retried.
    pub fn clear_cancellation(&self) -> Result<(), StoreError> {
        files::remove(&self.cancellation_file())
    }

    fn cancellation_file(&self) -> PathBuf {
        self.path.join("cancelled.json")
    }
}
