//! A command line with `{{name}}` placeholders.

use std::fmt::Write;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::digest::Encoder;
use crate::{Digest, Name, Params};

/// A program and its arguments, before parameter values are substituted. Cloning is cheap.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Template(Arc<[Argument]>);

/// One argument of a [`Template`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Argument(Vec<Segment>);

/// A part of an argument: literal text, or `{{param}}`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
enum Segment {
    Text(String),
    Placeholder { param: Name },
}

impl Template {
    /// The parameters that the placeholders name.
    pub fn placeholders(&self) -> impl Iterator<Item = &Name> {
        self.0.iter().flat_map(Argument::placeholders)
    }

    /// Substitutes the parameters' values. A placeholder without a value stays as `{{name}}`.
    pub fn expand(&self, params: &Params) -> Vec<String> {
        let expand = |argument: &Argument| {
            let mut text = String::new();
            argument.expand_into(&mut text, params);
            text
        };
        self.0.iter().map(expand).collect()
    }

    /// A digest of the expanded command line.
    pub fn digest(&self, params: &Params) -> Digest {
        let mut encoder = Encoder::new("command line");
        self.encode(params, &mut encoder);
        encoder.finish()
    }

    /// Adds the expanded command line to an id, without allocating each argument.
    pub(crate) fn encode(&self, params: &Params, encoder: &mut Encoder) {
        let mut text = String::with_capacity(128);
        for argument in self.0.iter() {
            text.clear();
            argument.expand_into(&mut text, params);
            encoder.text(&text);
        }
    }
}

impl FromIterator<Argument> for Template {
    fn from_iter<I: IntoIterator<Item = Argument>>(arguments: I) -> Self {
        Self(arguments.into_iter().collect())
    }
}

impl Argument {
    /// Splits `text` at each `{{name}}`. Braces around anything but a name are text, as in JSON.
    pub fn parse(text: &str) -> Self {
        let is_name = |name: &str| {
            !name.is_empty()
                && name
                    .chars()
                    .all(|c| c.is_alphanumeric() || "_-.".contains(c))
        };
        let mut argument = Self::default();
        let mut rest = text;
        while let Some((head, tail)) = rest.split_once("}}") {
            match head.rsplit_once("{{") {
                Some((text, name)) if is_name(name.trim()) => {
                    argument.push_text(text);
                    argument.push_placeholder(name.trim());
                }
                _ => argument.push_text(&format!("{head}}}}}")),
            }
            rest = tail;
        }
        argument.push_text(rest);
        argument
    }

    /// The parameters that the placeholders name.
    pub fn placeholders(&self) -> impl Iterator<Item = &Name> {
        self.0.iter().filter_map(|segment| match segment {
            Segment::Placeholder { param } => Some(param),
            Segment::Text(_) => None,
        })
    }

    pub(crate) fn push_text(&mut self, text: &str) {
        if !text.is_empty() {
            self.0.push(Segment::Text(text.into()));
        }
    }

    pub(crate) fn push_placeholder(&mut self, name: &str) {
        self.0.push(Segment::Placeholder { param: name.into() });
    }

    /// Appends the argument with its placeholders filled in. One without a value stays as written.
    fn expand_into(&self, expanded: &mut String, params: &Params) {
        for segment in &self.0 {
            // Writing to a `String` cannot fail.
            let _ = match segment {
                Segment::Text(text) => expanded.write_str(text),
                Segment::Placeholder { param } => match params.get(param) {
                    Some(value) => write!(expanded, "{value}"),
                    None => write!(expanded, "{{{{{param}}}}}"),
                },
            };
        }
    }
}
