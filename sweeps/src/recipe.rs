//! A recipe file, merged with those that it extends.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Place, Source};
use crate::layer::{Binding, Layer};
use crate::library::Found;
use crate::sections::{Round, Rule, Variant, unknown_label};
use crate::syntax::{Body, Node, Result};
use crate::{Fault, Key, Library, paths, schema};

/// Tables in which a child's key replaces its parent's, and nothing more happens.
const TABLES: [&str; 6] = ["report", "command", "resources", "data", "slurm", "wandb"];
/// Keys that a child replaces whole.
const REPLACED: [&str; 2] = ["devices", "include"];
/// Keys with rules of their own.
const GRID: [&str; 5] = ["params", "matrix", "variant", "when", "select"];
/// What the caller gets, unread.
const SETTINGS: [&str; 4] = ["data", "slurm", "wandb", "devices"];

type Settings = serde_json::Map<String, serde_json::Value>;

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
    settings: Settings,
    uses_library: bool,
}

impl Recipe {
    /// Reads a recipe and those that it extends or includes.
    pub fn load(path: &Path) -> Result<Self> {
        Self::load_with(path, Library::default())
    }

    /// As [`Self::load`], where a bare name may also mean one of the library's recipes.
    pub fn load_with(path: &Path, library: Library) -> Result<Self> {
        Self::read(&library.find(path, None)?, None, &[], library)
    }

    /// Whether the library stood in for any of its files.
    pub fn uses_library(&self) -> bool {
        self.uses_library
    }

    /// `including` are the recipes that led here.
    fn read(
        file: &Found,
        named_at: Option<&Place>,
        including: &[PathBuf],
        library: Library,
    ) -> Result<Self> {
        let (path, files) = (&file.path, read_chain(file, named_at, library)?);
        let mut recipe = Self {
            name: path
                .file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
            path: paths::real(path),
            params: Layer::default(),
            matrix: Layer::default(),
            variants: Vec::new(),
            rules: Vec::new(),
            rounds: Vec::new(),
            parts: Vec::new(),
            rest: Node {
                body: Body::Table(Vec::new()),
                ..files[0].clone()
            },
            settings: serde_json::Map::new(),
            uses_library: files.iter().any(|file| file.place.source.built_in),
        };
        // An inherited rule may name a row that a child has replaced.
        let mut labels = Vec::new();
        for file in files.iter().rev() {
            recipe.inherit(file)?;
            labels.extend(recipe.variants.iter().map(|variant| variant.label.clone()));
        }
        recipe.check_labels(labels)?;
        recipe.settings = settings(&recipe.rest)?;
        if let Some(include) = recipe.rest.get("include").cloned() {
            recipe.include(&include, including, library)?;
        }
        Ok(recipe)
    }

    fn include(&mut self, list: &Node, including: &[PathBuf], library: Library) -> Result<()> {
        let sizes = [
            self.params.0.len(),
            self.matrix.0.len(),
            self.variants.len(),
            self.rules.len(),
            self.rounds.len(),
        ];
        let mut tables = ["report", "command", "resources"].into_iter();
        if sizes != [0; 5] || tables.any(|key| self.rest.get(key).is_some()) {
            let fault =
                Fault::new("a recipe with `include` has no parameters, rows or table of its own");
            return Err(list
                .key_place
                .blame(fault.hint("put them in an included recipe, or change all with `--set`")));
        }
        if list.items().is_empty() {
            return Err(list.place.error("`include` is an empty list"));
        }
        let including = [including, std::slice::from_ref(&self.path)].concat();
        let own = std::mem::take(&mut self.settings);
        for name in list.items() {
            let file = find(name, library)?;
            if including.contains(&paths::real(&file.path)) {
                return Err(name.place.error("`include` goes round in a cycle"));
            }
            let mut part = Self::read(&file, Some(&name.place), &including, library)?;
            self.uses_library |= part.uses_library;
            if let Some(key) = lay_over(&mut self.settings, &part.settings)
                .into_iter()
                .find(|key| !has(&own, key))
            {
                let fault = Fault::new(format!(
                    "the included recipes disagree on `{}`",
                    key.join(".")
                ));
                return Err(name
                    .place
                    .blame(fault.hint("one sweep has one value: give it in this recipe")));
            }
            let nested = std::mem::take(&mut part.parts);
            for part in if nested.is_empty() {
                vec![part]
            } else {
                nested
            } {
                match self.parts.iter().find(|known| known.name == part.name) {
                    None => self.parts.push(part),
                    Some(known) if known.path == part.path => {}
                    Some(_) => {
                        return Err(name.place.error(format!(
                            "two included recipes have the name `{}`",
                            part.name
                        )));
                    }
                }
            }
        }
        lay_over(&mut self.settings, &own);
        Ok(())
    }

    /// The recipe's `[data]`, `[slurm]`, `[wandb]` and `devices`. Paths in `[data]` are absolute.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The labels of its rows.
    pub(crate) fn labels(&self) -> Vec<Key> {
        match self.variants.is_empty() {
            true => vec![self.name.as_str().into()],
            false => self
                .variants
                .iter()
                .map(|variant| variant.label.clone())
                .collect(),
        }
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
        for node in file.fields()? {
            if TABLES.contains(&&*node.key) {
                let mut merged = Node {
                    body: Body::Table(Vec::new()),
                    ..node.clone()
                };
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
            let fault = Fault::new(format!("`{name}` is not inherited, so it cannot be unset"));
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

    fn check_labels(&self, mut known: Vec<Key>) -> Result<()> {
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
            known.push(self.name.as_str().into());
        }
        let mut named = self.rules.iter().flat_map(|rule| &rule.labels);
        match named.find(|(label, _)| !known.contains(label)) {
            Some((label, place)) => Err(place.blame(unknown_label(label, &known))),
            None => Ok(()),
        }
    }
}

/// The recipe that an `extends` or an item of `include` names.
fn find(name: &Node, library: Library) -> Result<Found> {
    let found = library.find(name.text()?.as_ref(), Some(&name.place.source));
    found.map_err(|fault| name.place.blame(fault))
}

/// The file and its ancestors, youngest first.
fn read_chain(file: &Found, named_at: Option<&Place>, library: Library) -> Result<Vec<Node>> {
    let mut files = vec![read_file(file, named_at)?];
    let mut visited = vec![paths::real(&file.path)];
    while let Some(extends) = files.last().and_then(|file| file.get("extends")) {
        let parent = find(extends, library)?;
        let path = paths::real(&parent.path);
        let is_cycle = visited.contains(&path);
        visited.push(path);
        if is_cycle {
            let names: Vec<_> = (visited.iter())
                .map(|path| path.file_name().unwrap_or_default().to_string_lossy())
                .collect();
            return Err(extends.place.error(format!(
                "`extends` goes round in a cycle: {}",
                names.join(" -> ")
            )));
        }
        files.push(read_file(&parent, Some(&extends.place))?);
    }
    Ok(files)
}

fn read_file(Found { path, built_in }: &Found, named_at: Option<&Place>) -> Result<Node> {
    let text = built_in.map_or_else(|| fs::read_to_string(path), |text| Ok(text.into()));
    let text = text.map_err(|error| {
        let fault = Fault::new(format!(
            "cannot read the recipe {}: {error}",
            path.display()
        ));
        match named_at {
            Some(place) => place.blame(fault),
            None => fault.into(),
        }
    })?;
    let folder = paths::real(paths::absolute(path).parent().unwrap_or(path));
    Node::document(Arc::new(Source {
        built_in: built_in.is_some(),
        ..Source::new(
            &path.to_string_lossy(),
            text.trim_start_matches('\u{feff}'),
            folder,
        )
    }))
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

/// Lets `later` win, key by key within a table. Gives the keys whose values it has changed.
fn lay_over(settings: &mut Settings, later: &Settings) -> Vec<Vec<String>> {
    let mut changed = Vec::new();
    for (key, value) in later {
        let known = settings.entry(key).or_insert_with(|| value.clone());
        if let (Some(known), Some(table)) = (known.as_object_mut(), value.as_object()) {
            let inner = lay_over(known, table).into_iter();
            changed.extend(inner.map(|rest| [vec![key.clone()], rest].concat()));
        } else if std::mem::replace(known, value.clone()) != *value {
            changed.push(vec![key.clone()]);
        }
    }
    changed
}

fn has(settings: &Settings, key: &[String]) -> bool {
    let first = settings.get(&key[0]);
    (key[1..].iter().fold(first, |table, part| table?.get(part))).is_some()
}
