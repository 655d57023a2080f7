//! The error type behind exit status 2.

use std::fmt;

use crate::Diagnostic;

/// A mistake in a flag, setting or input that was found before anything ran.
///
/// `orch` exits with status 2 on this error, also if it has been given an [`anyhow::Context`]. A
/// function that only checks the user's input returns `Result<T, UsageError>`, so that `?` converts
/// every error in it. Elsewhere, write `bail!(UsageError::new(message).hint(hint))`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UsageError(pub Diagnostic);

impl UsageError {
    /// An error without a hint.
    pub fn new(message: impl Into<String>) -> Self {
        Self(Diagnostic::new(message))
    }

    /// A usage error whose message is `error` with all its causes.
    pub fn from_error(error: impl Into<anyhow::Error>) -> Self {
        Self(Diagnostic::from_error(error.into()))
    }

    /// Sets the hint.
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self(self.0.hint(hint))
    }
}

impl From<Diagnostic> for UsageError {
    fn from(diagnostic: Diagnostic) -> Self {
        Self(diagnostic)
    }
}

impl From<anyhow::Error> for UsageError {
    fn from(error: anyhow::Error) -> Self {
        Self::from_error(error)
    }
}

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for UsageError {}
