//! The exit statuses of `orch` and of the processes that it starts.

use std::process::ExitCode;

use diagnostic::{Diagnostic, UsageError};
use store::StoreError;
use sweeps::RecipeError;

/// An exit status. The numbers are documented, and scripts depend on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    /// A job or the command failed.
    Failed = 1,
    /// A bad recipe, flag or input was found before anything ran.
    Usage = 2,
    /// A worker has saved its state and stopped early (`EX_TEMPFAIL`).
    Suspended = 75,
    /// A sweep was stopped by a signal or by `orch cancel`.
    Interrupted = 130,
}

impl Exit {
    /// The status of a command that ends with `error`, which follows from the error's type.
    pub fn for_error(error: &anyhow::Error) -> Self {
        let is_wrong_store = error.downcast_ref().is_some_and(StoreError::is_wrong_store);
        if is_wrong_store || error.is::<UsageError>() || error.is::<RecipeError>() {
            Self::Usage
        } else {
            Self::Failed
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

/// Formats an error with all its causes, and adds a hint if the disk is full.
pub fn explain(error: &anyhow::Error) -> String {
    let mut diagnostic = Diagnostic::from_error(error);
    if error.downcast_ref().is_some_and(StoreError::is_full_disk) {
        diagnostic = diagnostic.hint(
            "finished jobs are safe; free some disk space, perhaps with `orch gc`, and run the sweep again",
        );
    }
    diagnostic.to_string()
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn only_a_usage_error_gives_status_2() {
        let usage = anyhow!(UsageError::new("no such sweep").hint("list them"));
        let usage = usage.context("cannot resume");
        assert_eq!(Exit::for_error(&usage), Exit::Usage);
        assert_eq!(
            explain(&usage),
            "cannot resume: no such sweep\n(hint: list them)"
        );

        let failure = anyhow!(Diagnostic::new("the GPU is faulty").hint("use another"));
        assert_eq!(Exit::for_error(&failure), Exit::Failed);
    }
}
