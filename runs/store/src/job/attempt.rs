//! The stored record of an attempt: one execution of a job.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::{Failure, Metrics, SweepId};

/// The current time in seconds since the Unix epoch, as all records store it.
pub fn now() -> f64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs_f64()
}

/// One execution of a job: where and when it ran, and how it ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// The attempt's number within its job, starting at 1.
    pub number: u32,
    /// The sweep that launched the attempt.
    pub sweep: SweepId,
    /// The tag in the environment of the attempt's processes, by which they can be found and
    /// killed.
    #[serde(rename = "mark")]
    pub process_tag: String,
    /// The version of orch that ran the attempt.
    pub version: String,
    /// The checked-out commit of the recipe's repository.
    pub git_commit: Option<String>,
    /// The name of the host that ran the attempt.
    pub host: String,
    /// The Slurm job id, if the attempt ran in Slurm.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slurm_job: Option<String>,
    /// The attempt's GPUs; empty if it ran on the CPU.
    #[serde(rename = "cards")]
    pub gpus: Vec<GpuInfo>,
    /// The number of CPU threads that the job was told to use.
    pub threads: usize,
    /// In seconds since the Unix epoch.
    pub started: f64,
    /// `None` while the attempt runs, and permanently if its runner was killed.
    pub end: Option<AttemptEnd>,
    /// How a user's program started. `None` for built-in stages, and in records of release 0.1.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<StartMode>,
    /// Whether the recipe declares the job's command `resumable`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resumable: bool,
    /// The number of ranks, if the attempt's processes had a `WORLD_SIZE` above 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub world_size: Option<usize>,
    /// Warnings about the result, for the user; see [`crate::FinalMetrics::notes`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// Whether an attempt of a user's program starts from scratch or resumes the previous attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StartMode {
    /// The attempt starts with an empty output folder and no metrics.
    Fresh,
    /// The attempt inherits the previous attempt's output folder and metrics.
    Continued {
        /// Whether a checkpoint was written after the last inherited row of metrics.
        saved_last: bool,
    },
}

/// A GPU that an attempt ran on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuInfo {
    /// The GPU's index on its host at the time.
    pub index: u32,
    pub uuid: String,
    /// The GPU's model name.
    pub name: String,
}

/// When and how an attempt ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttemptEnd {
    /// In seconds since the Unix epoch.
    pub at: f64,
    /// The peak memory that the attempt was seen to use on any one GPU, in bytes.
    pub gpu_memory: Option<u64>,
    pub outcome: Outcome,
}

/// The outcome of an attempt that has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The job finished. Holds the final value of each metric that it reported.
    Succeeded(Metrics),
    /// The job failed.
    Failed(Failure),
    /// The job was stopped on request before it finished, and can be resumed.
    Stopped,
}

/// The summary of a job's successful attempt, which the index caches for queries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Success {
    /// The number of the successful attempt.
    pub attempt: u32,
    /// When the attempt ended, in seconds since the Unix epoch.
    pub at: f64,
    /// The duration of the successful attempt alone.
    pub seconds: f64,
    /// The peak memory that the attempt was seen to use on any one GPU, in bytes.
    pub gpu_memory: Option<u64>,
    /// The final metrics of a user's program; empty for built-in stages.
    pub metrics: Metrics,
    /// See [`Attempt::world_size`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub world_size: Option<usize>,
    /// Warnings about the result, for the user; see [`crate::FinalMetrics::notes`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Attempt {
    /// The attempt's duration, or the time since its start if it has not ended.
    pub fn seconds(&self) -> f64 {
        (self.end.as_ref().map_or_else(now, |end| end.at) - self.started).max(0.0)
    }

    /// The attempt's failure, if it failed.
    pub fn failure(&self) -> Option<&Failure> {
        match &self.end.as_ref()?.outcome {
            Outcome::Failed(failure) => Some(failure),
            _ => None,
        }
    }

    /// The attempt's summary, if it succeeded.
    pub fn success(&self) -> Option<Success> {
        let AttemptEnd {
            at,
            gpu_memory,
            outcome: Outcome::Succeeded(metrics),
        } = self.end.clone()?
        else {
            return None;
        };
        Some(Success {
            attempt: self.number,
            at,
            seconds: self.seconds(),
            gpu_memory,
            metrics,
            world_size: self.world_size,
            notes: self.notes.clone(),
        })
    }
}
