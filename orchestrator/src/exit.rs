//! Exit statuses, and the errors behind them.

use std::process::ExitCode;

use miette::{GraphicalReportHandler, GraphicalTheme};
use store::StoreError;
use sweeps::RecipeError;

use crate::output::say;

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
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::exit::refusal(anyhow::anyhow!($($message)*)))
    };
}
pub(crate) use refuse;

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

/// Prints an error, and gives the status that goes with it.
pub fn report(error: &anyhow::Error) -> Exit {
    if let Some(mistake) = error.downcast_ref::<RecipeError>() {
        let handler = GraphicalReportHandler::new_themed(GraphicalTheme::unicode_nocolor());
        let mut text = String::new();
        if handler
            .with_wrap_lines(false)
            .render_report(&mut text, mistake)
            .is_err()
        {
            text = mistake.to_string();
        }
        say(text.trim_end());
        return Exit::Refused;
    }
    say(&format!("error: {}", explain(error)));
    let wrong_store = matches!(
        error.downcast_ref(),
        Some(StoreError::Newer { .. } | StoreError::Foreign { .. } | StoreError::InUse(_))
    );
    if wrong_store || is_refusal(error) {
        Exit::Refused
    } else {
        Exit::Failed
    }
}
