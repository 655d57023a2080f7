//! Mistakes, and the places where they were written.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use diagnostic::Diagnostic;
use miette::{LabeledSpan, NamedSource, SourceCode};

use crate::InputError;

impl From<InputError> for Diagnostic {
    fn from(error: InputError) -> Self {
        Self::new(error.to_string())
    }
}

/// A recipe file, or one `--set`.
#[derive(Debug)]
pub(crate) struct Source {
    pub text: NamedSource<String>,
    /// What the paths in it are relative to.
    pub folder: PathBuf,
    /// Whether a [`crate::BuiltInRecipes`] stands in for it.
    pub built_in: bool,
}

impl Source {
    pub fn new(name: &str, text: &str, folder: PathBuf) -> Self {
        Self {
            text: NamedSource::new(name, text.into()),
            folder,
            built_in: false,
        }
    }
}

/// Where something was written.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub source: Arc<Source>,
    pub bytes: Range<usize>,
}

impl Place {
    /// The mistake, at this place.
    pub fn blame(&self, fault: Diagnostic) -> RecipeError {
        RecipeError {
            fault,
            place: Some(self.clone()),
        }
    }

    pub fn error(&self, message: impl Into<String>) -> RecipeError {
        self.blame(Diagnostic::new(message))
    }

    /// Other bytes of the same source.
    pub fn moved_to(&self, bytes: Range<usize>) -> Self {
        Self {
            source: self.source.clone(),
            bytes,
        }
    }

    /// The text that was written here.
    pub fn text(&self) -> &str {
        &self.source.text.inner()[self.bytes.clone()]
    }

    pub fn is_flag(&self) -> bool {
        self.source.text.name() == SET_FLAG
    }

    fn line(&self) -> usize {
        let before = self.source.text.inner().bytes().take(self.bytes.start);
        before.filter(|&byte| byte == b'\n').count() + 1
    }
}

/// The name of a source that is a flag, not a file.
pub(crate) const SET_FLAG: &str = "--set";

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.source.text.name() {
            SET_FLAG => write!(f, "{SET_FLAG} {}", self.source.text.inner()),
            file => write!(f, "{file}:{}", self.line()),
        }
    }
}

/// The bytes of the longest line in a source that is quoted.
const LONGEST_SHOWN: usize = 2000;

/// Why a recipe cannot be planned. `Display` gives the file, the line and the message, and `{:#}`
/// adds the hint. As a [`Diagnostic`] it also has the text around the mistake.
#[derive(Debug)]
pub struct RecipeError {
    fault: Diagnostic,
    place: Option<Place>,
}

impl RecipeError {
    /// How to mend it.
    pub fn hint(&self) -> Option<&str> {
        self.fault.hint.as_deref()
    }
}

impl From<Diagnostic> for RecipeError {
    fn from(fault: Diagnostic) -> Self {
        Self { fault, place: None }
    }
}

impl fmt::Display for RecipeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place
            .iter()
            .try_for_each(|place| write!(f, "{place}: "))?;
        match f.alternate() {
            true => self.fault.fmt(f),
            false => f.write_str(&self.fault.message),
        }
    }
}

impl std::error::Error for RecipeError {}

impl miette::Diagnostic for RecipeError {
    fn help(&self) -> Option<Box<dyn fmt::Display + '_>> {
        Some(Box::new(self.hint()?))
    }

    fn source_code(&self) -> Option<&dyn SourceCode> {
        // A generated recipe can have lines that would fill the screen many times.
        let text = &self.place.as_ref()?.source.text;
        let fits = text.inner().lines().all(|line| line.len() <= LONGEST_SHOWN);
        fits.then_some(text as _)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        let label = LabeledSpan::underline(self.place.as_ref()?.bytes.clone());
        Some(Box::new(std::iter::once(label)))
    }
}
