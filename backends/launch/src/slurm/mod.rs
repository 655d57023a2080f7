//! Slurm's commands: `sbatch`, `squeue`, `scancel` and `scontrol`.
//!
//! [`Client`] runs them. The other modules build their arguments and parse their output, and run
//! nothing.

mod array;
mod client;
mod flags;
mod parse;
mod settings;
mod steps;

use diagnostic::Diagnostic;

pub use array::{Array, Resources};
pub use client::{Client, DEFAULT_TIMEOUT};
pub use parse::{Config, Task, TaskState, parse_queue};
pub use settings::Settings;
pub(crate) use steps::terminate_steps;

/// Why one of Slurm's commands failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The command could not be started.
    #[error(transparent)]
    NotInstalled(Diagnostic),
    /// The controller did not answer, so the command may or may not have taken effect.
    #[error("Slurm does not answer: {0}")]
    Unreachable(String),
    /// A limit on the number of queued jobs is reached. A later submission may succeed.
    #[error("Slurm takes no more jobs for now: {0}")]
    QueueLimit(String),
    /// The controller rejected the request.
    #[error("Slurm refuses: {0}")]
    Refused(String),
}

impl Error {
    /// Whether Slurm named a limit on the user's own jobs, which other users' jobs do not count towards.
    pub fn is_per_user_limit(&self) -> bool {
        let limits = ["AssocMaxSubmitJobLimit", "QOSMaxSubmitJobPerUserLimit"];
        matches!(self, Self::QueueLimit(reason) if limits.iter().any(|limit| reason.contains(limit)))
    }
}
