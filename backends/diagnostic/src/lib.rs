//! Error messages for users: hints, usage errors, and the quoting of user-supplied text.

mod text;
mod usage;

use std::fmt;

pub use text::{printable, quoted_list};
pub use usage::UsageError;

/// A known name is suggested only if its [`similarity`] to the written one is above this.
const MIN_SIMILARITY: f64 = 0.75;
/// If no name is similar enough, up to this many are listed instead.
const MAX_LISTED_NAMES: usize = 16;

/// An error message with an optional hint, which is displayed on a second line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub message: String,
    /// What the user can do about the error.
    pub hint: Option<String>,
    /// The parameters that caused the error. A recipe error points at the first one that the user wrote.
    pub keys: &'static [&'static str],
}

impl Diagnostic {
    /// A diagnostic without a hint.
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            hint: None,
            keys: &[],
        }
    }

    /// A diagnostic whose message is an error with all its causes.
    pub fn from_error(error: impl fmt::Display) -> Self {
        Self::new(format!("{error:#}"))
    }

    /// Sets the hint.
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self {
            hint: Some(hint.into()),
            ..self
        }
    }

    /// Sets the parameters that caused the error.
    pub fn about(self, keys: &'static [&'static str]) -> Self {
        Self { keys, ..self }
    }

    /// Hints at the known name that is nearest to the `written` one, or lists them if they are few.
    pub fn suggest<S: AsRef<str>>(self, written: &str, known: impl IntoIterator<Item = S>) -> Self {
        let known: Vec<S> = known.into_iter().collect();
        let written = written.to_lowercase();
        let nearest = known
            .iter()
            .map(S::as_ref)
            .map(|name| (similarity(&written, &name.to_lowercase()), name))
            .filter(|(similarity, _)| *similarity > MIN_SIMILARITY)
            .max_by(|a, b| a.0.total_cmp(&b.0));
        match nearest {
            Some((_, name)) => self.hint(format!("did you mean `{name}`?")),
            None if (1..=MAX_LISTED_NAMES).contains(&known.len()) => {
                let names = quoted_list(known.iter().map(S::as_ref));
                self.hint(format!("expected one of {names}"))
            }
            None => self,
        }
    }
}

/// Jaro-Winkler similarity, raised for names that are one edit apart, because Jaro-Winkler misses
/// two swapped letters in a short name.
fn similarity(a: &str, b: &str) -> f64 {
    // Both measures take quadratic time, and nothing so long is a mistyped name.
    if a.len().max(b.len()) > 200 {
        return 0.0;
    }
    let one_typo = strsim::osa_distance(a, b) == 1 && b.len() > 1;
    strsim::jaro_winkler(a, b).max(if one_typo { 0.9 } else { 0.0 })
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if let Some(hint) = &self.hint {
            write!(f, "\n(hint: {hint})")?;
        }
        Ok(())
    }
}

impl std::error::Error for Diagnostic {}
