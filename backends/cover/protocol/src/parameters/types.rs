//! The values that each type of parameter accepts, and their canonical spellings.

use std::path::Path;

use formats::hub::ModelName;
use sweeps::{Diagnostic, Value, written_path};

use super::choices::Method;
use crate::baselines::BASELINES;
use crate::corpus::known::{self, CORPORA, KnownCorpus};
use crate::settings::DEMO;
use crate::spelling::same_name;

/// A size or a number of repetitions.
pub const COUNT: ParamType = ParamType::Int(1, 100_000);
pub const SEED: ParamType = ParamType::Int(0, u32::MAX as i64);
/// The name of one of [`crate::modality::ModalityMask::PATTERNS`].
pub const PATTERN: ParamType = ParamType::Choice(&["TAV", "TA", "TV", "AV", "T", "A", "V"]);

/// The values that a parameter accepts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ParamType {
    Bool,
    /// An integer from the first bound to the second, both included.
    Int(i64, i64),
    /// A number above 0.
    Positive,
    /// A number, 0 or more.
    NonNegative,
    /// A number from 0 to 1, both included.
    Fraction,
    /// A number from 0 up to but excluding 1, such as a dropout probability.
    BelowOne,
    /// One of these names, in any case and with any punctuation.
    Choice(&'static [&'static str]),
    /// The name of a language-model method or of a baseline.
    MethodName,
    /// A corpus's name or title, `demo`, or a path.
    Dataset,
    /// `demo`, a hub name, or a folder.
    Backbone,
    /// A list `[-x, x]`.
    SymmetricRange,
    /// A path, or `true` for the default file, or `false` for none.
    FileOrBool,
}

impl ParamType {
    /// Checks the value of `key`, and returns its canonical spelling. A path is relative to `folder`.
    pub fn parse(self, key: &str, value: &Value, folder: &Path) -> Result<Value, Diagnostic> {
        let written = value.to_string();
        let written = written.trim();
        let mismatch = |expected: &str| {
            let error = Diagnostic::new(format!("`{key}` must be {expected}, not `{written}`"));
            match value {
                Value::List(_) => error.hint("a list of values to try belongs in a `matrix`"),
                _ if written.contains(',') => {
                    error.hint("a list is written [1, 2] or [\"a\", \"b\"], and a decimal 0.5")
                }
                _ => error,
            }
        };
        let number = |expected, is_allowed: &dyn Fn(f64) -> bool| {
            parse_number(value)
                .filter(|&x| is_allowed(x))
                .map(Value::from)
                .ok_or_else(|| mismatch(expected))
        };
        match self {
            Self::Bool => written
                .to_lowercase()
                .parse()
                .map(Value::Bool)
                .map_err(|_| mismatch("true or false")),
            Self::Int(min, max) => number(&format!("a whole number from {min} to {max}"), &|x| {
                x.fract() == 0.0 && (min as f64..=max as f64).contains(&x)
            }),
            Self::Positive => number("a number above 0", &|x| x > 0.0),
            Self::NonNegative => number("a number, 0 or more", &|x| x >= 0.0),
            Self::Fraction => number("a number from 0 to 1", &|x| (0.0..=1.0).contains(&x)),
            Self::BelowOne => number("a number from 0 to under 1", &|x| (0.0..1.0).contains(&x)),
            Self::SymmetricRange => parse_label_range(value),
            Self::FileOrBool if matches!(value, Value::Bool(_)) => Ok(value.clone()),
            _ if value.as_str().is_none() || written.is_empty() || written.starts_with('[') => {
                Err(mismatch("a name"))
            }
            Self::Choice(names) => parse_choice(key, written, names),
            Self::MethodName => parse_choice(key, written, &method_names()),
            Self::Dataset => parse_dataset(written, folder),
            Self::Backbone => Ok(parse_backbone(written, folder)),
            Self::FileOrBool => Ok(absolute_path(written, folder)),
        }
    }
}

/// Whether the canonical value of `dataset` or `backbone` is a path. Canonical paths are absolute.
pub fn is_path(name: &str) -> bool {
    name.starts_with('/')
}

/// The values of `method`.
pub(super) fn method_names() -> Vec<&'static str> {
    let baselines = BASELINES.iter().map(|baseline| baseline.name);
    Method::NAMES.iter().copied().chain(baselines).collect()
}

/// Looks up a corpus by its name or title. The error for an unknown one suggests a known name.
pub fn parse_corpus(written: &str) -> Result<&'static KnownCorpus, Diagnostic> {
    known::find_by_spelling(written).ok_or_else(|| {
        let names = CORPORA.iter().map(|known| known.name).chain([DEMO]);
        Diagnostic::new(format!("unknown dataset `{written}`")).suggest(written, names)
    })
}

/// Reads a finite number, which may be in quotes.
fn parse_number(value: &Value) -> Option<f64> {
    let number = value
        .as_f64()
        .or_else(|| value.as_str()?.trim().parse().ok())?;
    number.is_finite().then_some(number)
}

/// The canonical spelling of `written` among `names`, or an error that suggests a similar name.
fn parse_choice(key: &str, written: &str, names: &[&str]) -> Result<Value, Diagnostic> {
    match names.iter().find(|name| same_name(name, written)) {
        Some(&name) => Ok(name.into()),
        None => {
            Err(Diagnostic::new(format!("`{key}` cannot be `{written}`")).suggest(written, names))
        }
    }
}

/// A `dataset` in canonical form: `demo`, a corpus's name, or a path resolved against `folder`.
fn parse_dataset(written: &str, folder: &Path) -> Result<Value, Diagnostic> {
    if written.eq_ignore_ascii_case(DEMO) {
        Ok(DEMO.into())
    } else if written.contains(['/', '.']) {
        Ok(absolute_path(written, folder))
    } else {
        Ok(parse_corpus(written)?.name.into())
    }
}

/// An existing folder takes precedence over a hub model of the same name.
fn parse_backbone(written: &str, folder: &Path) -> Value {
    if written.eq_ignore_ascii_case(DEMO) {
        return DEMO.into();
    }
    match ModelName::parse(written) {
        Some(name) if !written_path(written, folder).is_dir() => name.to_string().as_str().into(),
        _ => absolute_path(written, folder),
    }
}

fn absolute_path(written: &str, folder: &Path) -> Value {
    (*written_path(written, folder).to_string_lossy()).into()
}

/// The range must be symmetric, because the gate treats its middle as neutral and the metrics treat
/// 0 as neutral.
fn parse_label_range(value: &Value) -> Result<Value, Diagnostic> {
    match value.items().iter().map(parse_number).collect::<Vec<_>>()[..] {
        [Some(lo), Some(hi)] if hi > 0.0 && lo == -hi => {
            Ok(Value::List([lo.into(), hi.into()].into()))
        }
        _ => Err(Diagnostic::new(format!(
            "`label_range` must be two numbers with 0 in the middle, such as [-3, 3], not `{value}`"
        ))
        .hint("a label's sign is its polarity, so shift the labels until neutral is 0")),
    }
}
