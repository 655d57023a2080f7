//! A recipe file, merged with the files that it extends.

pub(crate) mod built_in;
pub(crate) mod error;
mod include;
pub(crate) mod literal;
mod loader;
pub(crate) mod node;
pub(crate) mod overrides;
pub(crate) mod params;
pub(crate) mod schema;
pub(crate) mod sections;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;

use self::error::Result;
use self::loader::Loader;
use self::params::{Binding, ParamTable};
use self::sections::{Round, Rule, unknown_label};
use crate::{BuiltInRecipes, COMMAND, Diagnostic, Name, Node, Value, Variant, WithSpan, paths};

/// The top-level keys that define the runs. Each has its own rule of inheritance.
const GRID_KEYS: [&str; 5] = ["params", "matrix", "variant", "when", "select"];
/// The tables that a child recipe overrides key by key.
const MERGED_TABLES: [&str; 6] = ["report", COMMAND, "resources", "data", "slurm", "wandb"];
/// The top-level keys that a child recipe replaces whole.
const REPLACED_KEYS: [&str; 2] = ["devices", "include"];
/// The top-level keys that [`Recipe::settings`] passes on without interpreting them.
const SETTINGS_KEYS: [&str; 4] = ["data", "slurm", "wandb", "devices"];

type Settings = serde_json::Map<String, serde_json::Value>;

/// A recipe whose structure is valid. Its parameters are checked when it is planned.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    pub(crate) params: ParamTable,
    pub(crate) matrix: ParamTable,
    pub(crate) variants: Vec<Variant>,
    pub(crate) rules: Vec<Rule>,
    pub(crate) rounds: Vec<Round>,
    /// The included recipes, each once. Nested includes are flattened.
    pub(crate) parts: Vec<Recipe>,
    /// The [`MERGED_TABLES`] and [`REPLACED_KEYS`] after inheritance, as one table.
    pub(crate) tables: Node,
    settings: Settings,
    uses_built_in: bool,
}

impl Recipe {
    /// Reads a recipe, and the recipes that it extends or includes.
    pub fn load(path: &Path) -> Result<Self> {
        Self::load_with(path, BuiltInRecipes::default())
    }

    /// Like [`Self::load`], but a bare name may also mean a built-in recipe.
    pub fn load_with(path: &Path, built_in: BuiltInRecipes) -> Result<Self> {
        Loader::new(built_in).load(&built_in.find(path, None)?, None)
    }

    /// The file's stem. The names of included recipes are distinct.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether any of the recipe's files came from [`BuiltInRecipes`].
    pub fn uses_built_in(&self) -> bool {
        self.uses_built_in
    }

    /// The recipe's `[data]`, `[slurm]`, `[wandb]` and `devices`. Paths in `[data]` are absolute.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The variants. A recipe that declares none has one, which is labelled with the recipe's name.
    /// A recipe with `include` has none.
    pub fn variants(&self) -> &[Variant] {
        &self.variants
    }

    /// The `[command]` table, for the variants that have none of their own.
    pub fn command(&self) -> Option<&Node> {
        self.tables.get(COMMAND)
    }

    /// The parameters to which any part of the recipe gives a value, with repeats.
    pub fn keys(&self) -> impl Iterator<Item = &Name> {
        self.param_tables().flat_map(ParamTable::keys)
    }

    /// The parameters that the `match` of a `when` rule tests, with repeats.
    pub fn matched_keys(&self) -> impl Iterator<Item = &Name> {
        self.rules.iter().flat_map(|rule| rule.conditions.keys())
    }

    /// The distinct values that the recipe gives a key, as they were written.
    pub(crate) fn values_of(&self, key: &str) -> Vec<Value> {
        let bindings = self.param_tables().flat_map(|table| &table.bindings);
        let values: IndexSet<_> = bindings
            .flat_map(|binding| binding.values_of(key))
            .collect();
        values.into_iter().cloned().collect()
    }

    /// Every table that gives parameters their values.
    fn param_tables(&self) -> impl Iterator<Item = &ParamTable> {
        let variants = self.variants.iter();
        let rounds = self.rounds.iter();
        [&self.params, &self.matrix]
            .into_iter()
            .chain(variants.flat_map(|variant| [&variant.params, &variant.matrix]))
            .chain(self.rules.iter().map(|rule| &rule.set))
            .chain(rounds.flat_map(|round| [&round.space, &round.seeds]))
    }

    /// Merges `files`: the file at `path`, then its parent, then its grandparent, and so on.
    fn merge(path: &Path, files: &[Node]) -> Result<Self> {
        let mut recipe = Self {
            name: path
                .file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            path: paths::canonical(path),
            params: ParamTable::default(),
            matrix: ParamTable::default(),
            variants: Vec::new(),
            rules: Vec::new(),
            rounds: Vec::new(),
            parts: Vec::new(),
            tables: files[0].to_empty_table(),
            settings: Settings::new(),
            uses_built_in: files.iter().any(|file| file.span.source.built_in),
        };
        // An inherited rule may name a variant that a child has replaced.
        let mut labels = IndexSet::new();
        for file in files.iter().rev() {
            recipe.override_with(file)?;
            labels.extend(recipe.variants.iter().map(|variant| variant.label.clone()));
        }
        if recipe.variants.is_empty() {
            let variant = Variant::implicit(&recipe.name, recipe.tables.span.clone());
            labels.insert(variant.label.clone());
            if recipe.tables.get("include").is_none() {
                recipe.variants.push(variant);
            }
        }
        recipe.check_labels(&labels)?;
        recipe.settings = read_settings(&recipe.tables)?;
        Ok(recipe)
    }

    /// Applies one file on top of what its ancestors gave.
    fn override_with(&mut self, file: &Node) -> Result<()> {
        file.allow_only(&schema::keys(schema::RECIPE))?;
        for name in file.items_of("unset") {
            self.unset(name)?;
        }
        let params = ParamTable::read(file.fields_of("params")?, Binding::single)?;
        let matrix = ParamTable::read(file.fields_of("matrix")?, Binding::axis)?;
        self.matrix.remove(params.keys());
        self.params.remove(matrix.keys());
        self.params.override_with(&params.bindings);
        self.matrix.override_with(&matrix.bindings);

        let keep = file.flag("keep_variants")?;
        if !keep && file.get("variant").is_some() {
            self.variants.clear();
        }
        if !keep && file.get("select").is_some() {
            self.rounds.clear();
        }
        for round in file.items_of("select") {
            self.rounds.push(Round::read(round)?);
        }
        for variant in file.items_of("variant") {
            self.variants.push(Variant::read(variant)?);
        }
        for rule in file.items_of("when") {
            self.rules.push(Rule::read(rule)?);
        }

        for node in file.fields()? {
            if MERGED_TABLES.contains(&node.key.as_ref()) {
                let mut merged = node.to_empty_table();
                for field in self
                    .tables
                    .fields_of(&node.key)?
                    .iter()
                    .chain(node.fields()?)
                {
                    merged.insert(field.clone());
                }
                self.tables.insert(merged);
            } else if REPLACED_KEYS.contains(&node.key.as_ref()) {
                self.tables.insert(node.clone());
            }
        }
        Ok(())
    }

    /// Removes the inherited table or key that an item of `unset` names.
    fn unset(&mut self, node: &Node) -> Result<()> {
        let name = node.text()?;
        let known = self.unsettable_names();
        if !known.contains(&name) {
            return Err(Diagnostic::new(format!(
                "`{name}` is not inherited, so it cannot be unset"
            ))
            .suggest(&name, known)
            .with_span(&node.span));
        }
        match name.split_once('.') {
            Some(("params", key)) => self.params.remove([key]),
            Some(("matrix", keys)) => self.matrix.remove(keys.split(',')),
            Some((table, key)) => {
                if let Some(mut table) = self.tables.remove(table) {
                    table.remove(key);
                    self.tables.insert(table);
                }
            }
            None => match name.as_str() {
                "params" => self.params.bindings.clear(),
                "matrix" => self.matrix.bindings.clear(),
                "variant" => self.variants.clear(),
                "when" => self.rules.clear(),
                "select" => self.rounds.clear(),
                other => {
                    self.tables.remove(other);
                }
            },
        }
        Ok(())
    }

    /// Everything that `unset` may name, such as `select` or `matrix.lr`.
    fn unsettable_names(&self) -> Vec<String> {
        let top_level = GRID_KEYS
            .into_iter()
            .chain(MERGED_TABLES)
            .chain(REPLACED_KEYS);
        let mut names: Vec<_> = top_level.map(String::from).collect();
        names.extend(self.params.keys().map(|key| format!("params.{key}")));
        names.extend(self.matrix.keys().map(|key| format!("matrix.{key}")));
        for axis in &self.matrix.bindings {
            names.push(format!("matrix.{}", axis.keys.join(",")));
        }
        for table in MERGED_TABLES {
            for field in self.tables.fields_of(table).unwrap_or_default() {
                names.push(format!("{table}.{}", field.key));
            }
        }
        names
    }

    /// Checks that the variants' labels are distinct, and that rules name only `known` labels.
    fn check_labels(&self, known: &IndexSet<Name>) -> Result<()> {
        let mut seen = HashSet::new();
        for Variant { label, span, .. } in &self.variants {
            if !seen.insert(label) {
                return Err(span.error(format!("two variants have the label `{label}`")));
            }
        }
        for (label, span) in self.rules.iter().flat_map(|rule| &rule.labels) {
            if !known.contains(label) {
                return Err(unknown_label(label, known).with_span(span));
            }
        }
        Ok(())
    }
}

/// Converts the [`SETTINGS_KEYS`] to JSON, and makes the paths in `[data]` absolute.
fn read_settings(tables: &Node) -> Result<Settings> {
    let nodes = SETTINGS_KEYS.iter().filter_map(|key| tables.get(key));
    let mut settings: Settings = nodes
        .map(|node| (node.key.to_string(), node.to_json()))
        .collect();
    for file in tables.fields_of("data")? {
        let path = paths::written_path(&file.text()?, file.span.folder());
        settings["data"][file.key.as_ref()] = path.to_string_lossy().into();
    }
    Ok(settings)
}
