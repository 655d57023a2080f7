//! A recipe's `[[variant]]`, `[[select]]`, `[[when]]` and `[resources]` tables.

use std::time::Duration;

use super::error::Result;
use super::params::{Binding, ParamTable};
use super::schema;
use crate::search::direction::is_probably_loss;
use crate::{COMMAND, Diagnostic, Name, Node, Resources, SEED, Span, WithSpan, higher_is_better};

const RESOURCES: &str = "resources";
pub(crate) const LABEL: &str = "label";

/// A `[[variant]]`: a labelled row of the results table, with parameters of its own.
#[derive(Clone, Debug)]
pub struct Variant {
    pub label: Name,
    /// The location of the label.
    pub span: Span,
    /// The variant's own `command` table, which replaces the recipe's.
    pub command: Option<Node>,
    pub(crate) params: ParamTable,
    pub(crate) matrix: ParamTable,
    pub(crate) resources: Resources,
}

impl Variant {
    /// Reads one `[[variant]]` table.
    pub(crate) fn read(node: &Node) -> Result<Self> {
        let fields = node.fields()?;
        let Some(label) = node.get(LABEL) else {
            return Err(node.span.error("this variant has no `label`"));
        };
        if label.text()?.trim().is_empty() {
            return Err(label.span.error("`label` is empty"));
        }
        // Unless `command` is a table, it is an ordinary parameter.
        let is_command = |field: &Node| field.key.as_ref() == COMMAND && field.fields().is_ok();
        let reserved = schema::keys(schema::VARIANT);
        let is_param =
            |field: &&Node| !reserved.contains(&field.key.as_ref()) && !is_command(field);
        Ok(Self {
            label: label.label()?,
            span: label.span.clone(),
            command: node.get(COMMAND).filter(|field| is_command(field)).cloned(),
            params: ParamTable::read(fields.iter().filter(is_param), Binding::single)?,
            matrix: ParamTable::read(node.fields_of("matrix")?, Binding::axis)?,
            resources: read_resources(node)?,
        })
    }

    /// The only variant of a recipe that declares none.
    pub(crate) fn implicit(recipe_name: &str, span: Span) -> Self {
        Self {
            label: recipe_name.into(),
            span,
            command: None,
            params: ParamTable::default(),
            matrix: ParamTable::default(),
            resources: Resources::default(),
        }
    }

    /// The parameters to which the variant gives values.
    pub fn keys(&self) -> impl Iterator<Item = &Name> {
        self.params.keys().chain(self.matrix.keys())
    }
}

/// A `[[select]]`: one round of a search.
#[derive(Clone, Debug)]
pub(crate) struct Round {
    /// The search space. Each combination is a candidate.
    pub space: ParamTable,
    /// The seeds on which candidates are compared. If empty, the matrix's seeds are used.
    pub seeds: ParamTable,
    pub metric: String,
    pub metric_span: Span,
    /// The recipe's `minimize`, if it has one.
    pub minimize: Option<bool>,
}

impl Round {
    /// Reads one `[[select]]` table.
    pub fn read(node: &Node) -> Result<Self> {
        node.allow_only(&schema::keys(schema::ROUND))?;
        let missing = |key: &str| node.span.error(format!("this `select` has no `{key}`"));
        let metric = node.get("metric").ok_or_else(|| missing("metric"))?;
        let space = ParamTable::read(node.fields_of("search")?, Binding::axis)?;
        if space.is_empty() {
            return Err(missing("search"));
        }
        if let Some(seed) = space
            .bindings
            .iter()
            .find(|axis| axis.position(SEED).is_some())
        {
            return Err(
                Diagnostic::new("`seed` cannot be searched: the best seed is no result")
                    .hint("list the seeds to average over in `seeds`")
                    .with_span(&seed.key_span),
            );
        }
        let mut seeds = ParamTable::read(node.get("seeds"), Binding::axis)?;
        for axis in &mut seeds.bindings {
            axis.keys = vec![SEED.into()];
        }
        Ok(Self {
            space,
            seeds,
            metric: metric.text()?,
            metric_span: metric.span.clone(),
            minimize: node.get("minimize").map(Node::boolean).transpose()?,
        })
    }

    /// Whether the highest score wins, if the recipe or the metric's name says.
    pub fn higher_is_better(&self) -> Option<bool> {
        let stated = self.minimize.map(|minimize| !minimize);
        stated.or_else(|| higher_is_better(&self.metric))
    }

    /// Whether the lowest score wins. Without a known direction, this is a guess from the name.
    pub fn minimizes(&self) -> bool {
        match self.higher_is_better() {
            Some(higher) => !higher,
            None => is_probably_loss(&self.metric),
        }
    }
}

/// A `[[when]]`: changes or skips the runs that match it.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    /// The variants to which the rule applies. Empty for all.
    pub labels: Vec<(Name, Span)>,
    /// A run matches if it has one of the choices of every binding.
    pub conditions: ParamTable,
    /// The values that matching runs get.
    pub set: ParamTable,
    pub skip: bool,
    pub resources: Resources,
}

impl Rule {
    /// Reads one `[[when]]` table.
    pub fn read(node: &Node) -> Result<Self> {
        node.allow_only(&schema::keys(schema::RULE))?;
        let Some(pattern) = node.get("match") else {
            return Err(node.span.error("this `when` has no `match`"));
        };
        if node.fields()?.len() == 1 {
            return Err(node
                .span
                .error("this `when` needs `set`, `resources` or `skip = true`"));
        }
        let mut conditions = ParamTable::read(pattern.fields()?, Binding::axis)?;
        conditions.remove([LABEL]);
        let read_label = |label: &Node| Ok((label.label()?, label.span.clone()));
        let mut rule = Self {
            labels: pattern
                .items_of(LABEL)
                .iter()
                .map(read_label)
                .collect::<Result<_>>()?,
            conditions,
            set: ParamTable::default(),
            skip: node.flag("skip")?,
            resources: read_resources(node)?,
        };
        if let Some(set) = node.get("set") {
            if rule.skip {
                return Err(set.key_span.error("a `when` cannot both `set` and `skip`"));
            }
            let params = set
                .fields()?
                .iter()
                .filter(|field| field.key.as_ref() != RESOURCES);
            rule.set = ParamTable::read(params, Binding::single)?;
            rule.resources = rule.resources.overridden_by(read_resources(set)?);
        }
        Ok(rule)
    }
}

/// Reads the `resources` of a recipe, a variant or a rule.
pub(crate) fn read_resources(parent: &Node) -> Result<Resources> {
    const COUNT: &str = "a whole number, 0 or more";
    const POSITIVE_COUNT: &str = "a whole number, 1 or more";
    const SIZE: &str = "a size with a unit, such as \"8GiB\"";
    const TIME: &str = "a time with a unit, such as \"90m\" or \"6h\"";

    let Some(table) = parent.get(RESOURCES) else {
        return Ok(Resources::default());
    };
    table.allow_only(&schema::keys(schema::RESOURCES))?;
    let count = |text: &str| text.parse().ok();
    let positive_count = |text: &str| count(text).filter(|&count| count > 0);
    Ok(Resources {
        gpus: parse_field(table, "gpus", COUNT, count)?,
        gpu_memory: parse_field(table, "gpu_memory", SIZE, parse_size)?,
        cpus: parse_field(table, "cpus", POSITIVE_COUNT, positive_count)?,
        memory: parse_field(table, "memory", SIZE, parse_size)?,
        retries: parse_field(table, "retries", COUNT, count)?,
        timeout: parse_field(table, "timeout", TIME, parse_duration)?,
    })
}

/// Parses the text of a table's optional entry. `expected` describes a valid value.
fn parse_field<T>(
    table: &Node,
    key: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let read = |node: &Node| {
        let text = node.value()?.normalized().to_string();
        parse(text.trim()).ok_or_else(|| node.expected(expected))
    };
    table.get(key).map(read).transpose()
}

/// A positive number of bytes. The unit is required, since a bare number could be meant in any.
fn parse_size(text: &str) -> Option<u64> {
    let bytes = text.parse::<bytesize::ByteSize>().ok()?.0;
    (bytes > 0 && text.contains(char::is_alphabetic)).then_some(bytes)
}

fn parse_duration(text: &str) -> Option<Duration> {
    humantime::parse_duration(text)
        .ok()
        .filter(|limit| !limit.is_zero())
}

/// The error for a label that no variant has.
pub(crate) fn unknown_label<'a>(
    label: &str,
    known: impl IntoIterator<Item = &'a Name>,
) -> Diagnostic {
    Diagnostic::new(format!("no row has the label `{label}`")).suggest(label, known)
}
