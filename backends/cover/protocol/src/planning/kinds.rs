//! The types of the paper's parameters, and the spellings that each accepts.

use std::path::Path;

use sweeps::{Diagnostic, Value, written_path};

use crate::baselines::BASELINES;
use crate::corpus::known::{self, CORPORA, KnownCorpus};
use crate::settings::DEMO;
use crate::spelling::same_name;
use formats::hub::ModelName;

pub(crate) const COUNT: Kind = Kind::Whole(1, 100_000);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Flag,
    /// From the first to the second, both included.
    Whole(i64, i64),
    Positive,
    NonNegative,
    /// From 0 to 1.
    Share,
    /// From 0 to just under 1.
    Rate,
    Choice(&'static [&'static str]),
    Method,
    Dataset,
    Backbone,
    LabelRange,
    /// A file, or whether to take the one in the data folder.
    Items,
}

impl Kind {
    /// Checks the value of `key`, and gives its one spelling.
    pub fn read(self, key: &str, value: &Value, folder: &Path) -> Result<Value, Diagnostic> {
        let written = value.to_string();
        let written = written.trim();
        let wrong = |what: &str| {
            let fault = Diagnostic::new(format!("`{key}` must be {what}, not `{written}`"));
            match value {
                Value::List(_) => fault.hint("a list of values to try belongs in a `matrix`"),
                _ if written.contains(',') => {
                    fault.hint("a list is written [1, 2] or [\"a\", \"b\"], and a decimal 0.5")
                }
                _ => fault,
            }
        };
        let within = |what, allowed: &dyn Fn(f64) -> bool| {
            number(value)
                .filter(|&x| allowed(x))
                .map(Value::from)
                .ok_or_else(|| wrong(what))
        };
        match self {
            Self::Flag => written
                .to_lowercase()
                .parse()
                .map(Value::Bool)
                .map_err(|_| wrong("true or false")),
            Self::Whole(least, most) => {
                within(&format!("a whole number from {least} to {most}"), &|x| {
                    x.fract() == 0.0 && (least as f64..=most as f64).contains(&x)
                })
            }
            Self::Positive => within("a number above 0", &|x| x > 0.0),
            Self::NonNegative => within("a number, 0 or more", &|x| x >= 0.0),
            Self::Share => within("a number from 0 to 1", &|x| (0.0..=1.0).contains(&x)),
            Self::Rate => within("a number from 0 to under 1", &|x| (0.0..1.0).contains(&x)),
            Self::LabelRange => label_range(value),
            Self::Items if matches!(value, Value::Bool(_)) => Ok(value.clone()),
            _ if value.as_str().is_none() || written.is_empty() || written.starts_with('[') => {
                Err(wrong("a name"))
            }
            Self::Choice(known) => choice(key, written, known),
            Self::Method => choice(key, written, &methods()),
            Self::Dataset => dataset(written, folder),
            Self::Backbone => backbone(written, folder),
            Self::Items => Ok(path(written, folder)),
        }
    }
}

/// The values of `method`.
pub(super) fn methods() -> Vec<&'static str> {
    let baselines = BASELINES.iter().map(|baseline| baseline.name);
    Vec::from_iter(
        ["cover", "llm_fusion", "learned_gate"]
            .into_iter()
            .chain(baselines),
    )
}

/// A number, in quotes or not.
fn number(value: &Value) -> Option<f64> {
    let number = value
        .as_f64()
        .or_else(|| value.as_str()?.trim().parse().ok())?;
    number.is_finite().then_some(number)
}

fn choice(key: &str, written: &str, known: &[&str]) -> Result<Value, Diagnostic> {
    match known.iter().find(|name| same_name(name, written)) {
        Some(&name) => Ok(name.into()),
        None => {
            Err(Diagnostic::new(format!("`{key}` cannot be `{written}`")).suggest(written, known))
        }
    }
}

/// The corpus of this name or title.
pub(super) fn corpus(written: &str) -> Result<&'static KnownCorpus, Diagnostic> {
    known::find_by_spelling(written).ok_or_else(|| {
        let names = CORPORA.iter().map(|known| known.name).chain([DEMO]);
        Diagnostic::new(format!("unknown dataset `{written}`")).suggest(written, names)
    })
}

fn dataset(written: &str, folder: &Path) -> Result<Value, Diagnostic> {
    if written.eq_ignore_ascii_case(DEMO) {
        Ok(DEMO.into())
    } else if written.contains(['/', '.']) {
        Ok(path(written, folder))
    } else {
        Ok(corpus(written)?.name.into())
    }
}

fn backbone(written: &str, folder: &Path) -> Result<Value, Diagnostic> {
    if written.eq_ignore_ascii_case(DEMO) {
        return Ok(DEMO.into());
    }
    Ok(match ModelName::parse(written) {
        Some(name) if !written_path(written, folder).is_dir() => name.to_string().as_str().into(),
        _ => path(written, folder),
    })
}

fn path(written: &str, folder: &Path) -> Value {
    (*written_path(written, folder).to_string_lossy()).into()
}

/// The gate takes the middle of the range for neutral and the metrics take 0, so the two must agree.
fn label_range(value: &Value) -> Result<Value, Diagnostic> {
    match value.items().iter().map(number).collect::<Vec<_>>()[..] {
        [Some(lo), Some(hi)] if hi > 0.0 && lo == -hi => {
            Ok(Value::List([lo.into(), hi.into()].into()))
        }
        _ => Err(Diagnostic::new(format!(
            "`label_range` must be two numbers with 0 in the middle, such as [-3, 3], not `{value}`"
        ))
        .hint("a label's sign is its polarity, so shift the labels until neutral is 0")),
    }
}
