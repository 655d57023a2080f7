//! A recipe file, merged with those that it extends.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;

use crate::layer::{Binding, Layer};
use crate::loader::Loader;
use crate::sections::{Round, Rule, Variant, unknown_label};
use crate::syntax::{Node, Result};
use crate::{BuiltInRecipes, Diagnostic, Name, Value, paths, schema};

/// Tables in which a child's key replaces its parent's, and nothing more happens.
const TABLES: [&str; 6] = ["report", "command", "resources", "data", "slurm", "wandb"];
/// Keys that a child replaces whole.
const REPLACED: [&str; 2] = ["devices", "include"];
/// Keys with rules of their own.
const GRID: [&str; 5] = ["params", "matrix", "variant", "when", "select"];
/// What the caller gets, unread.
const SETTINGS: [&str; 4] = ["data", "slurm", "wandb", "devices"];

pub(crate) type Settings = serde_json::Map<String, serde_json::Value>;

/// A recipe whose shape is sound. Its parameters are checked when it is planned.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    pub(crate) params: Layer,
    pub(crate) matrix: Layer,
    pub(crate) variants: Vec<Variant>,
    pub(crate) rules: Vec<Rule>,
    pub(crate) rounds: Vec<Round>,
    /// The recipes that it includes, directly or not, each once. None of them includes any.
    pub(crate) parts: Vec<Recipe>,
    /// A table of the `TABLES` and the `REPLACED` keys.
    pub(crate) rest: Node,
    pub(crate) settings: Settings,
    pub(crate) uses_library: bool,
}

impl Recipe {
    /// Reads a recipe and those that it extends or includes.
    pub fn load(path: &Path) -> Result<Self> {
        Self::load_with(path, BuiltInRecipes::default())
    }

    /// As [`Self::load`], where a bare name may also mean one of the library's recipes.
    pub fn load_with(path: &Path, library: BuiltInRecipes) -> Result<Self> {
        Loader::new(library).recipe(&library.find(path, None)?, None)
    }

    /// Whether the library stood in for any of its files.
    pub fn uses_library(&self) -> bool {
        self.uses_library
    }

    /// The recipe at `path`, from its file and that file's ancestors, youngest first.
    pub(crate) fn merged(path: &Path, files: &[Node]) -> Result<Self> {
        let mut recipe = Self {
            name: path
                .file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            path: paths::real(path),
            params: Layer::default(),
            matrix: Layer::default(),
            variants: Vec::new(),
            rules: Vec::new(),
            rounds: Vec::new(),
            parts: Vec::new(),
            rest: files[0].emptied(),
            settings: Settings::new(),
            uses_library: files.iter().any(|file| file.place.source.built_in),
        };
        // An inherited rule may name a row that a child has replaced.
        let mut labels = IndexSet::new();
        for file in files.iter().rev() {
            recipe.inherit(file)?;
            labels.extend(recipe.variants.iter().map(|variant| variant.label.clone()));
        }
        recipe.check_labels(labels)?;
        recipe.settings = settings(&recipe.rest)?;
        Ok(recipe)
    }

    /// The recipe's `[data]`, `[slurm]`, `[wandb]` and `devices`. Paths in `[data]` are absolute.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The labels of its rows.
    pub(crate) fn labels(&self) -> Vec<Name> {
        match self.variants.is_empty() {
            true => vec![self.name.as_str().into()],
            false => self
                .variants
                .iter()
                .map(|variant| variant.label.clone())
                .collect(),
        }
    }

    /// Every table that gives keys their values.
    pub(crate) fn layers(&self) -> impl Iterator<Item = &Layer> {
        let variants = self.variants.iter();
        let rounds = self.rounds.iter();
        [&self.params, &self.matrix]
            .into_iter()
            .chain(variants.flat_map(|variant| [&variant.params, &variant.matrix]))
            .chain(self.rules.iter().map(|rule| &rule.set))
            .chain(rounds.flat_map(|round| [&round.search, &round.seeds]))
    }

    /// All the values that it gives a key, as they were written.
    pub(crate) fn values_of(&self, key: &str) -> Vec<Value> {
        let bindings = self.layers().flat_map(|layer| &layer.0);
        let values: IndexSet<_> = bindings
            .flat_map(|binding| binding.values_of(key))
            .collect();
        values.into_iter().cloned().collect()
    }

    /// Lays a file over what its parents gave.
    fn inherit(&mut self, file: &Node) -> Result<()> {
        file.allow_only(&schema::names(schema::RECIPE))?;
        for name in file.list("unset") {
            self.unset(name)?;
        }
        let params = Layer::under(file, "params", Binding::single)?;
        let matrix = Layer::under(file, "matrix", Binding::axis)?;
        params.keys().for_each(|key| self.matrix.remove(key));
        matrix.keys().for_each(|key| self.params.remove(key));
        self.params.apply(&params.0);
        self.matrix.apply(&matrix.0);

        let keep = file.flag("keep_variants")?;
        if !keep && file.get("variant").is_some() {
            self.variants.clear();
        }
        if !keep && file.get("select").is_some() {
            self.rounds.clear();
        }
        for round in file.list("select") {
            self.rounds.push(Round::read(round)?);
        }
        for variant in file.list("variant") {
            self.variants.push(Variant::read(variant)?);
        }
        for rule in file.list("when") {
            self.rules.push(Rule::read(rule)?);
        }
        self.inherit_rest(file)
    }

    fn inherit_rest(&mut self, file: &Node) -> Result<()> {
        for node in file.fields()? {
            if TABLES.contains(&&*node.key) {
                let mut merged = node.emptied();
                let inherited = self.rest.get(&node.key).map_or(Ok(&[][..]), Node::fields)?;
                inherited
                    .iter()
                    .chain(node.fields()?)
                    .for_each(|field| merged.put(field.clone()));
                self.rest.put(merged);
            } else if REPLACED.contains(&&*node.key) {
                self.rest.put(node.clone());
            }
        }
        Ok(())
    }

    fn unset(&mut self, node: &Node) -> Result<()> {
        let name = node.text()?;
        let known = self.unsettable();
        if !known.contains(&name) {
            let fault =
                Diagnostic::new(format!("`{name}` is not inherited, so it cannot be unset"));
            return Err(node.place.blame(fault.suggest(&name, known)));
        }
        match name.split_once('.') {
            Some(("params", key)) => self.params.remove(key),
            Some(("matrix", keys)) => keys.split(',').for_each(|key| self.matrix.remove(key)),
            Some((table, key)) => {
                if let Some(mut table) = self.rest.take(table) {
                    table.take(key);
                    self.rest.put(table);
                }
            }
            None => match &*name {
                "params" => self.params.0.clear(),
                "matrix" => self.matrix.0.clear(),
                "variant" => self.variants.clear(),
                "when" => self.rules.clear(),
                "select" => self.rounds.clear(),
                other => drop(self.rest.take(other)),
            },
        }
        Ok(())
    }

    fn unsettable(&self) -> Vec<String> {
        let mut names: Vec<_> = (GRID.iter().chain(&TABLES).chain(&REPLACED))
            .map(|name| name.to_string())
            .collect();
        names.extend(self.params.keys().map(|key| format!("params.{key}")));
        names.extend(self.matrix.keys().map(|key| format!("matrix.{key}")));
        names.extend(
            self.matrix
                .0
                .iter()
                .map(|axis| format!("matrix.{}", axis.keys.join(","))),
        );
        for table in TABLES.iter().filter_map(|name| self.rest.get(name)) {
            let fields = table.fields().unwrap_or_default();
            names.extend(
                fields
                    .iter()
                    .map(|field| format!("{}.{}", table.key, field.key)),
            );
        }
        names
    }

    fn check_labels(&self, mut known: IndexSet<Name>) -> Result<()> {
        let mut seen = HashSet::new();
        if let Some(twin) = self
            .variants
            .iter()
            .find(|variant| !seen.insert(&variant.label))
        {
            return Err(twin
                .place
                .error(format!("two variants have the label `{}`", twin.label)));
        }
        if self.variants.is_empty() {
            known.insert(self.name.as_str().into());
        }
        let mut named = self.rules.iter().flat_map(|rule| &rule.labels);
        match named.find(|(label, _)| !known.contains(label)) {
            Some((label, place)) => Err(place.blame(unknown_label(label, &known))),
            None => Ok(()),
        }
    }
}

fn settings(rest: &Node) -> Result<Settings> {
    let nodes = SETTINGS.iter().filter_map(|key| rest.get(key));
    let mut settings: serde_json::Map<_, _> = nodes
        .map(|node| (node.key.to_string(), node.json()))
        .collect();
    for file in rest.get("data").map_or(Ok(&[][..]), Node::fields)? {
        let path = paths::written_path(&file.text()?, &file.place.source.folder);
        settings["data"][&*file.key] = path.to_string_lossy().into();
    }
    Ok(settings)
}
