//! A recipe's `[[variant]]`, `[[when]]`, `[[select]]` and `[resources]` tables.

use crate::SEED;
use crate::direction::is_probably_loss;
use crate::error::Place;
use crate::layer::{Binding, Layer};
use crate::syntax::{Node, Result};
use crate::{COMMAND, Diagnostic, Name, Resources, higher_is_better, schema};

const RESOURCES: &str = "resources";
pub(crate) const LABEL: &str = "label";

/// A labelled row.
#[derive(Clone, Debug)]
pub(crate) struct Variant {
    pub label: Name,
    pub place: Place,
    pub params: Layer,
    pub matrix: Layer,
    /// Its own program.
    pub command: Option<Node>,
    pub resources: Resources,
}

impl Variant {
    pub fn read(node: &Node) -> Result<Self> {
        let own_keys = schema::names(schema::VARIANT);
        let is_command = |field: &Node| *field.key == *COMMAND && field.fields().is_ok();
        let params = node
            .fields()?
            .iter()
            .filter(|field| !own_keys.contains(&&*field.key) && !is_command(field));
        let label = node
            .get(LABEL)
            .ok_or_else(|| node.place.error("this variant has no `label`"))?;
        if label.text()?.trim().is_empty() {
            return Err(label.place.error("`label` is empty"));
        }
        Ok(Self {
            label: label.label()?,
            place: label.place.clone(),
            params: Layer::read(params, Binding::single)?,
            matrix: Layer::under(node, "matrix", Binding::axis)?,
            command: node.get(COMMAND).filter(|field| is_command(field)).cloned(),
            resources: resources(node)?,
        })
    }

    /// The keys that it gives values.
    pub fn keys(&self) -> impl Iterator<Item = &Name> {
        self.params.keys().chain(self.matrix.keys())
    }
}

/// One round of a search.
#[derive(Clone, Debug)]
pub(crate) struct Round {
    /// Its product gives the candidates.
    pub search: Layer,
    /// Empty for the seeds of the matrix.
    pub seeds: Layer,
    pub metric: String,
    pub metric_place: Place,
    /// The recipe's `minimize`, if it has one.
    pub minimize: Option<bool>,
}

impl Round {
    pub fn read(node: &Node) -> Result<Self> {
        node.allow_only(&schema::names(schema::ROUND))?;
        let lacks = |key: &str| node.place.error(format!("this `select` has no `{key}`"));
        let metric = node.get("metric").ok_or_else(|| lacks("metric"))?;
        let search = Layer::under(node, "search", Binding::axis)?;
        if search.0.is_empty() {
            return Err(lacks("search"));
        }
        if let Some(seed) = search.0.iter().find(|axis| axis.column(SEED).is_some()) {
            let fault = Diagnostic::new("`seed` cannot be searched: the best seed is no result");
            return Err(seed
                .key_place
                .blame(fault.hint("list the seeds to average over in `seeds`")));
        }
        let mut seeds = Layer::read(node.get("seeds"), Binding::axis)?;
        seeds
            .0
            .iter_mut()
            .for_each(|axis| axis.keys = vec![SEED.into()]);
        Ok(Self {
            search,
            seeds,
            metric: metric.text()?,
            metric_place: metric.place.clone(),
            minimize: node
                .get("minimize")
                .map(|_| node.flag("minimize"))
                .transpose()?,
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

/// An exception for the runs that match.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    /// Empty for any label.
    pub labels: Vec<(Name, Place)>,
    /// A run must have one of the choices of each binding.
    pub conditions: Layer,
    pub set: Layer,
    pub skip: bool,
    pub resources: Resources,
}

impl Rule {
    pub fn read(node: &Node) -> Result<Self> {
        node.allow_only(&schema::names(schema::RULE))?;
        let matching = node
            .get("match")
            .ok_or_else(|| node.place.error("this `when` has no `match`"))?;
        if node.fields()?.len() == 1 {
            return Err(node
                .place
                .error("this `when` needs `set`, `resources` or `skip = true`"));
        }
        let mut conditions = Layer::read(matching.fields()?, Binding::axis)?;
        conditions.remove(LABEL);
        let label = |label: &Node| Ok((label.label()?, label.place.clone()));
        let mut rule = Self {
            labels: matching
                .list(LABEL)
                .iter()
                .map(label)
                .collect::<Result<_>>()?,
            conditions,
            set: Layer::default(),
            skip: node.flag("skip")?,
            resources: resources(node)?,
        };
        if let Some(set) = node.get("set") {
            if rule.skip {
                return Err(set.key_place.error("a `when` cannot both `set` and `skip`"));
            }
            let params = set
                .fields()?
                .iter()
                .filter(|field| *field.key != *RESOURCES);
            rule.set = Layer::read(params, Binding::single)?;
            rule.resources = rule.resources.overridden_by(resources(set)?);
        }
        Ok(rule)
    }
}

/// Reads the `resources` of a recipe, a variant or a rule.
pub(crate) fn resources(parent: &Node) -> Result<Resources> {
    let Some(table) = parent.get(RESOURCES) else {
        return Ok(Resources::default());
    };
    table.allow_only(&schema::names(schema::RESOURCES))?;
    let count = |text: &str| text.parse().ok();
    // A bare number could be meant in any unit.
    let bytes = |text: &str| {
        let size: bytesize::ByteSize = text.parse().ok()?;
        (size.0 > 0 && text.contains(char::is_alphabetic)).then_some(size.0)
    };
    let duration = |text: &str| {
        humantime::parse_duration(text)
            .ok()
            .filter(|limit| !limit.is_zero())
    };
    Ok(Resources {
        gpus: field(table, "gpus", "a whole number, 0 or more", count)?,
        gpu_memory: field(
            table,
            "gpu_memory",
            "a size with a unit, such as \"8GiB\"",
            bytes,
        )?,
        cpus: field(table, "cpus", "a whole number, 1 or more", |text| {
            count(text).filter(|&cpus| cpus > 0)
        })?,
        memory: field(
            table,
            "memory",
            "a size with a unit, such as \"32GiB\"",
            bytes,
        )?,
        retries: field(table, "retries", "a whole number, 0 or more", count)?,
        timeout: field(
            table,
            "timeout",
            "a time with a unit, such as \"90m\" or \"6h\"",
            duration,
        )?,
    })
}

fn field<T>(
    table: &Node,
    key: &str,
    what: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let read = |node: &Node| {
        parse(node.value()?.normalized().to_string().trim()).ok_or_else(|| node.expected(what))
    };
    table.get(key).map(read).transpose()
}

/// The fault of naming a row that does not exist.
pub(crate) fn unknown_label<'a>(
    label: &str,
    known: impl IntoIterator<Item = &'a Name>,
) -> Diagnostic {
    Diagnostic::new(format!("no row has the label `{label}`")).suggest(label, known)
}
