//! Why an attempt failed.

use std::os::unix::process::ExitStatusExt;
use std::{fmt, process};

use serde::{Deserialize, Serialize};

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

/// The kinds of failure that the scheduler treats differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureCause {
    /// Anything not listed below.
    Error,
    /// The job's log says that it ran out of memory, or Slurm says so.
    OutOfMemory,
    /// The job ran for longer than its `timeout`.
    Timeout,
    /// One of the job's inputs has changed since the sweep was planned.
    InputChanged,
    /// The program never opened `ORCH_PARAMS`, although a parameter reaches it in no other way.
    UnusedParameter,
    /// The job's Slurm node failed, or its task disappeared for no known reason.
    NodeFailure,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_older_record_gets_its_exit_status_from_its_message() {
        for (message, status, code) in [
            ("exit status 3", Some(ExitStatus::Code(3)), 3),
            (
                "out of memory (exit status 2)",
                Some(ExitStatus::Code(2)),
                2,
            ),
            ("killed by signal 9", Some(ExitStatus::Signal(9)), 137),
            (
                "out of memory (killed by signal 6)",
                Some(ExitStatus::Signal(6)),
                134,
            ),
            ("timed out after 5s", None, 1),
        ] {
            let record = json!({"cause": "error", "message": message, "tail": ""});
            let failure: Failure = serde_json::from_value(record).unwrap();
            assert_eq!(
                (failure.exit_status, failure.exit_code()),
                (status, code),
                "{message}"
            );
        }
    }

    #[test]
    fn a_stored_exit_status_does_not_depend_on_the_message() {
        let killed = process::ExitStatus::from_raw(9);
        let mut failure = Failure::from_exit(FailureCause::Error, killed, String::new());
        assert_eq!(failure.message, "killed by signal 9");
        failure.message = "exit status 3".to_owned();
        let record = serde_json::to_value(&failure).unwrap();
        assert_eq!(record["exit_status"], json!({"signal": 9}));
        assert_eq!(serde_json::from_value::<Failure>(record).unwrap(), failure);
    }
}
