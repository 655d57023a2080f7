//! `--set` and `--only`.

use std::sync::Arc;

use crate::error::{Place, SET_FLAG, Source};
use crate::layer::Binding;
use crate::syntax::{Body, Node, Result};
use crate::{Fault, Value, Workload, paths};

/// What the command line changes in a recipe.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// Each `KEY=VALUE` or `KEY+=[…]`, in order.
    pub set: Vec<String>,
    /// The labels of the rows to keep; empty for all.
    pub only: Vec<String>,
}

/// One `--set`.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    pub binding: Binding,
    /// Whether it was `+=`.
    pub extends: bool,
}

impl Assignment {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let source = Arc::new(Source::new(SET_FLAG, text, paths::real(".".as_ref())));
        let whole = Place {
            source,
            bytes: 0..text.len(),
        };
        let (key, value) = (text.split_once('=').filter(|(_, value)| !value.is_empty()))
            .ok_or_else(|| whole.error("expected KEY=VALUE"))?;
        let extends = key.ends_with('+');
        let key = key.trim_end_matches('+').trim_end();
        let value_place = whole.moved_to(text.len() - value.trim_start().len()..text.len());
        let node = Node::flag_value(key, whole.moved_to(0..key.len()), value_place)?;
        let binding = match extends || matches!(node.body, Body::List(_)) {
            true => Binding::axis(&node)?,
            false => Binding::single(&node)?,
        };
        Ok(Self { binding, extends })
    }
}

/// Reads a `KEY=VALUE` that gives one key one value, for a caller that has no recipe.
pub fn parse_setting(text: &str, workload: &dyn Workload) -> Result<(crate::Key, Value)> {
    let Assignment {
        mut binding,
        extends,
    } = Assignment::parse(text)?;
    binding.canonicalise(workload, &|_| false)?;
    match (&binding.keys[..], &binding.choices[..]) {
        ([key], [choice]) if !extends => Ok((key.clone(), choice.values[0].clone())),
        _ => Err(binding
            .key_place
            .blame(Fault::new("only a single value can be set here"))),
    }
}
