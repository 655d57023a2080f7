//! Errors in a recipe or a `--set` flag, with their locations.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use miette::{LabeledSpan, NamedSource, SourceCode};

use crate::Diagnostic;

pub(crate) type Result<T, E = RecipeError> = std::result::Result<T, E>;

/// The name of a [`Source`] that is a flag, not a file.
pub(crate) const SET_FLAG: &str = "--set";

/// An error quotes its source only if no line is longer than this, in bytes. A generated recipe can
/// have lines that would fill the screen many times.
const MAX_QUOTED_LINE: usize = 2000;

/// The text of a recipe file or of one `--set`.
#[derive(Debug)]
pub(crate) struct Source {
    pub text: NamedSource<String>,
    /// The folder at which relative paths in the text start.
    pub folder: PathBuf,
    /// Whether the text comes from [`crate::BuiltInRecipes`], not from the disk.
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

/// A range of bytes in a recipe file or a `--set`. `Display` gives `file:line`, or the flag.
#[derive(Clone, Debug)]
pub struct Span {
    pub(crate) source: Arc<Source>,
    pub(crate) bytes: Range<usize>,
}

impl Span {
    /// An error at this span, without a hint.
    pub fn error(&self, message: impl Into<String>) -> RecipeError {
        Diagnostic::new(message).with_span(self)
    }

    /// The folder at which a relative path written here starts.
    pub fn folder(&self) -> &Path {
        &self.source.folder
    }

    /// Another range of the same source.
    pub(crate) fn with_range(&self, bytes: Range<usize>) -> Self {
        Self {
            source: self.source.clone(),
            bytes,
        }
    }

    /// The text that the span covers.
    pub(crate) fn text(&self) -> &str {
        &self.source.text.inner()[self.bytes.clone()]
    }

    /// Whether the span is in a `--set`.
    pub(crate) fn is_flag(&self) -> bool {
        self.source.text.name() == SET_FLAG
    }

    fn line(&self) -> usize {
        let before = self.source.text.inner().bytes().take(self.bytes.start);
        before.filter(|&byte| byte == b'\n').count() + 1
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.source.text.name() {
            SET_FLAG => write!(f, "{SET_FLAG} {}", self.source.text.inner()),
            file => write!(f, "{file}:{}", self.line()),
        }
    }
}

/// Attaches a location to a [`Diagnostic`], or to the error of a `Result`.
pub trait WithSpan {
    type Output;

    fn with_span(self, span: &Span) -> Self::Output;
}

impl WithSpan for Diagnostic {
    type Output = RecipeError;

    fn with_span(self, span: &Span) -> RecipeError {
        RecipeError {
            diagnostic: self,
            span: Some(span.clone()),
        }
    }
}

impl<T> WithSpan for Result<T, Diagnostic> {
    type Output = Result<T>;

    fn with_span(self, span: &Span) -> Result<T> {
        self.map_err(|diagnostic| diagnostic.with_span(span))
    }
}

/// Why a recipe cannot be planned. `Display` gives the file, the line and the message, and `{:#}`
/// adds the hint. Rendered with `miette`, the error also quotes the source.
#[derive(Debug)]
pub struct RecipeError {
    diagnostic: Diagnostic,
    span: Option<Span>,
}

impl RecipeError {
    /// What the user can do about the error.
    pub fn hint(&self) -> Option<&str> {
        self.diagnostic.hint.as_deref()
    }
}

impl From<Diagnostic> for RecipeError {
    fn from(diagnostic: Diagnostic) -> Self {
        Self {
            diagnostic,
            span: None,
        }
    }
}

impl fmt::Display for RecipeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(span) = &self.span {
            write!(f, "{span}: ")?;
        }
        if f.alternate() {
            self.diagnostic.fmt(f)
        } else {
            f.write_str(&self.diagnostic.message)
        }
    }
}

impl std::error::Error for RecipeError {}

impl miette::Diagnostic for RecipeError {
    fn help(&self) -> Option<Box<dyn fmt::Display + '_>> {
        Some(Box::new(self.hint()?))
    }

    fn source_code(&self) -> Option<&dyn SourceCode> {
        let text = &self.span.as_ref()?.source.text;
        let fits = text
            .inner()
            .lines()
            .all(|line| line.len() <= MAX_QUOTED_LINE);
        fits.then_some(text as _)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        let label = LabeledSpan::underline(self.span.as_ref()?.bytes.clone());
        Some(Box::new(std::iter::once(label)))
    }
}
