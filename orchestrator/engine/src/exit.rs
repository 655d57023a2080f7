//! Exit statuses, and the errors behind them.

use std::process::ExitCode;

use store::StoreError;

/// How `orch` ends. Scripts depend on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    /// A job or the command failed.
    Failed = 1,
    /// A bad recipe, flag or input, found before anything ran.
    Refused = 2,
    /// A worker has saved its state and stopped early (`EX_TEMPFAIL`).
    Suspended = 75,
    Interrupted = 130,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

#[derive(Debug)]
struct Refusal(anyhow::Error);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for Refusal {}

/// Marks an error as the user's to mend, which gives [`Exit::Refused`].
pub fn refusal(error: impl Into<anyhow::Error>) -> anyhow::Error {
    Refusal(error.into()).into()
}

/// Whether an error is a [`refusal`].
pub fn is_refusal(error: &anyhow::Error) -> bool {
    error.is::<Refusal>()
}

/// Returns a [`refusal`] with a formatted message.
#[macro_export]
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::exit::refusal(anyhow::anyhow!($($message)*)))
    };
}
pub use refuse;

/// An error's text, with the way out if the disk is full.
pub fn explain(error: &anyhow::Error) -> String {
    let hint = match error.downcast_ref().is_some_and(StoreError::is_full_disk) {
        true => {
            "\n(hint: finished jobs are safe; free some disk space, perhaps with `orch gc`, and run the sweep again)"
        }
        false => "",
    };
    format!("{error:#}{hint}")
}
