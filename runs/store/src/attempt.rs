//! The record of one try at a job.

use std::os::unix::process::ExitStatusExt;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fmt, process};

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
    pub cards: Vec<GpuInfo>,
    /// The CPU threads that it was told to use.
    pub threads: usize,
    /// See [`now`].
    pub started: f64,
    /// `None` while it runs, and for good if its runner was killed.
    pub end: Option<AttemptEnd>,
    /// For a user's program: what it inherited. Older records have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<StartMode>,
    /// Whether its command is `resumable`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resumable: bool,
    /// The number of its ranks, if its processes had a `WORLD_SIZE` above 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub world_size: Option<usize>,
    /// See [`crate::FinalMetrics::notes`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// What an attempt of a user's program begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StartMode {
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
pub struct GpuInfo {
    /// Its number at the time.
    pub index: u32,
    /// Its identity.
    pub uuid: String,
    /// Its model.
    pub name: String,
}

/// How an attempt ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttemptEnd {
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
#[serde(from = "StoredFailure")]
pub struct Failure {
    /// The kind of failure, which decides whether the job is retried.
    pub cause: FailureCause,
    /// A one-line description, such as "exit status 3".
    pub message: String,
    /// The end of the attempt's log.
    pub tail: String,
    /// How the job's process ended, if that is what failed the attempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_status: Option<ExitStatus>,
}

impl Failure {
    /// A failure that was not caused by a process's exit status, such as a timeout.
    pub fn new(cause: FailureCause, message: impl Into<String>, tail: String) -> Self {
        Self {
            cause,
            message: message.into(),
            tail,
            exit_status: None,
        }
    }

    /// The failure of a process that ended with `status`.
    pub fn from_exit(cause: FailureCause, status: impl Into<ExitStatus>, tail: String) -> Self {
        let status = status.into();
        let message = match cause {
            FailureCause::OutOfMemory => format!("out of memory ({status})"),
            _ => status.to_string(),
        };
        Self {
            exit_status: Some(status),
            ..Self::new(cause, message, tail)
        }
    }

    /// The exit code as a shell reports it, or 1 if the failure has no exit status.
    pub fn exit_code(&self) -> i32 {
        match self.exit_status {
            Some(ExitStatus::Code(code)) => code,
            Some(ExitStatus::Signal(signal)) => 128 + signal,
            None => 1,
        }
    }
}

/// A [`Failure`] as read from a file. Older records have the exit status only in their message.
#[derive(Deserialize)]
struct StoredFailure {
    cause: FailureCause,
    message: String,
    tail: String,
    exit_status: Option<ExitStatus>,
}

impl From<StoredFailure> for Failure {
    fn from(stored: StoredFailure) -> Self {
        let number_after = |prefix| {
            let (_, rest) = stored.message.split_once(prefix)?;
            rest.trim_end_matches(')').parse().ok()
        };
        let exit_status = stored
            .exit_status
            .or_else(|| number_after("exit status ").map(ExitStatus::Code))
            .or_else(|| number_after("killed by signal ").map(ExitStatus::Signal));
        Self {
            exit_status,
            ..Self::new(stored.cause, stored.message, stored.tail)
        }
    }
}

/// How a process ended: a serializable [`std::process::ExitStatus`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExitStatus {
    /// The process exited with this code.
    Code(i32),
    /// The process was killed by this signal.
    Signal(i32),
}

impl From<process::ExitStatus> for ExitStatus {
    fn from(status: process::ExitStatus) -> Self {
        match status.code() {
            Some(code) => Self::Code(code),
            None => Self::Signal(status.signal().unwrap_or_default()),
        }
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exit status {code}"),
            Self::Signal(signal) => write!(f, "killed by signal {signal}"),
        }
    }
}

/// The kinds of failure that are treated differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureCause {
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
    /// See [`crate::FinalMetrics::notes`].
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
