//! The record of one try at a job.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::{Metrics, SweepId};

/// The time as records hold it: seconds since 1970.
pub fn now() -> f64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs_f64()
}

/// Who ran a job, where and when, and how it ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// Counts from 1 within the job.
    pub number: u32,
    /// The sweep that launched it.
    pub sweep: SweepId,
    /// What its processes can be recognised by.
    pub mark: String,
    /// The release of orch.
    pub version: String,
    /// The commit at which the recipe's repository stood.
    pub git_commit: Option<String>,
    /// The machine's name.
    pub host: String,
    /// Its id in Slurm, if it ran there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slurm_job: Option<String>,
    /// Its GPUs; none on the CPU.
    pub cards: Vec<UsedCard>,
    /// The CPU threads that it was told to use.
    pub threads: usize,
    /// See [`now`].
    pub started: f64,
    /// `None` while it runs, and for good if its runner was killed.
    pub end: Option<End>,
    /// For a user's program: what it inherited. Older records have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<Start>,
    /// Whether its command is `resumable`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resumable: bool,
    /// The number of its ranks, if its processes had a `WORLD_SIZE` above 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub world_size: Option<usize>,
    /// See [`crate::Reported::notes`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// What an attempt of a user's program begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// An empty output folder, and no metrics.
    Fresh,
    /// The output folder and the metrics that the attempt before it left.
    Continued {
        /// Whether a checkpoint was written after the last of those metrics.
        saved_last: bool,
    },
}

/// A GPU that an attempt ran on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsedCard {
    /// Its number at the time.
    pub index: u32,
    /// Its identity.
    pub uuid: String,
    /// Its model.
    pub name: String,
}

/// How an attempt ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    /// See [`now`].
    pub at: f64,
    /// The most bytes that it was seen to hold on one card.
    pub gpu_memory: Option<u64>,
    /// What came of it.
    pub outcome: Outcome,
}

/// What came of an attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It finished, with the last value of each metric that it reported.
    Succeeded(Metrics),
    /// It went wrong.
    Failed(Failure),
    /// It was asked to stop before it had finished.
    Stopped,
}

/// Why an attempt failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// What decides whether it is tried again.
    pub cause: Cause,
    /// One line, such as "exit status 3".
    pub message: String,
    /// The end of its output.
    pub tail: String,
}

impl Failure {
    /// The status that the program ended with, as a shell reports it; 1 if that was not the cause.
    pub fn exit_code(&self) -> i32 {
        let after = |words| {
            self.message
                .split_once(words)?
                .1
                .trim_end_matches(')')
                .parse()
                .ok()
        };
        let signal = after("killed by signal ").map(|signal: i32| 128 + signal);
        after("exit status ").or(signal).unwrap_or(1)
    }
}

/// The kinds of failure that are treated differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Anything not listed below.
    Error,
    /// It said that it ran out of memory.
    OutOfMemory,
    /// It ran for longer than its `timeout`.
    Timeout,
    /// One of its inputs is no longer what the plan pinned.
    InputChanged,
    /// It ended without having opened `ORCH_PARAMS`, which alone carries one of its parameters.
    UnusedParameter,
    /// Its Slurm node failed, or its task vanished without a trace of why.
    NodeFailure,
}

/// What queries need to know of a finished job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Success {
    /// The attempt whose output counts.
    pub attempt: u32,
    /// When it ended.
    pub at: f64,
    /// How long that attempt ran.
    pub seconds: f64,
    /// The most bytes that it was seen to hold on one card.
    pub gpu_memory: Option<u64>,
    /// A command's results; empty for other jobs.
    pub metrics: Metrics,
    /// See [`Attempt::world_size`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub world_size: Option<usize>,
    /// See [`crate::Reported::notes`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Attempt {
    /// How long it ran, or has run so far.
    pub fn seconds(&self) -> f64 {
        (self.end.as_ref().map_or_else(now, |end| end.at) - self.started).max(0.0)
    }

    /// Why it failed, if it did.
    pub fn failure(&self) -> Option<&Failure> {
        match &self.end.as_ref()?.outcome {
            Outcome::Failed(failure) => Some(failure),
            _ => None,
        }
    }

    /// Its results, if it succeeded.
    pub fn success(&self) -> Option<Success> {
        let End {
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
