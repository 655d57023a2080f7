//! Reads a recipe's file, and the files that it extends or includes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexSet;

use super::built_in::RecipeFile;
use super::error::{Result, Source};
use super::include::IncludeBuilder;
use crate::limits::MAX_FILE_BYTES;
use crate::{BuiltInRecipes, Diagnostic, Node, Recipe, Span, WithSpan, paths};

/// Follows `extends` and `include`, and detects cycles.
pub(super) struct Loader {
    built_in: BuiltInRecipes,
    /// The included recipes by canonical path. `None` marks a recipe that is still being loaded.
    /// Without this cache, the work could double with every level of `include`.
    included: HashMap<PathBuf, Option<Recipe>>,
}

impl Loader {
    pub fn new(built_in: BuiltInRecipes) -> Self {
        Self {
            built_in,
            included: HashMap::new(),
        }
    }

    /// Loads a recipe. `reference` is where another recipe names the file, if one does.
    pub fn load(&mut self, file: &RecipeFile, reference: Option<&Span>) -> Result<Recipe> {
        let recipe = Recipe::merge(&file.path, &self.parse_with_ancestors(file, reference)?)?;
        let Some(list) = recipe.tables.get("include").cloned() else {
            return Ok(recipe);
        };
        self.included.insert(recipe.path.clone(), None);
        let mut builder = IncludeBuilder::new(recipe, &list)?;
        for name in list.items() {
            builder.add(self.load_included(name)?, &name.span)?;
        }
        Ok(builder.finish())
    }

    /// Loads the recipe that an `include` names, once for each file. Fails on a cycle.
    fn load_included(&mut self, name: &Node) -> Result<Recipe> {
        let file = self.find(name)?;
        match self.included.get(&paths::canonical(&file.path)) {
            Some(Some(loaded)) => Ok(loaded.clone()),
            Some(None) => Err(name.span.error("`include` goes round in a cycle")),
            None => {
                let recipe = self.load(&file, Some(&name.span))?;
                self.included
                    .insert(recipe.path.clone(), Some(recipe.clone()));
                Ok(recipe)
            }
        }
    }

    /// Parses the file, then the file that it extends, and so on.
    fn parse_with_ancestors(
        &self,
        file: &RecipeFile,
        reference: Option<&Span>,
    ) -> Result<Vec<Node>> {
        let mut files = vec![parse(file, reference)?];
        let mut visited = IndexSet::from([paths::canonical(&file.path)]);
        while let Some(extends) = files.last().and_then(|file| file.get("extends")) {
            let parent = self.find(extends)?;
            let path = paths::canonical(&parent.path);
            if !visited.insert(path.clone()) {
                let cycle = visited.iter().chain([&path]);
                let names: Vec<_> = cycle
                    .map(|path| path.file_name().unwrap_or_default().to_string_lossy())
                    .collect();
                let message = format!("`extends` goes round in a cycle: {}", names.join(" -> "));
                return Err(extends.span.error(message));
            }
            files.push(parse(&parent, Some(&extends.span))?);
        }
        Ok(files)
    }

    /// Finds the file that an `extends` or an item of `include` names.
    fn find(&self, name: &Node) -> Result<RecipeFile> {
        self.built_in
            .find(name.text()?.as_ref(), Some(&name.span.source))
            .with_span(&name.span)
    }
}

/// Reads a recipe file as a TOML tree. `reference` is where another recipe names it, for errors.
fn parse(file: &RecipeFile, reference: Option<&Span>) -> Result<Node> {
    let path = &file.path;
    let text = match file.built_in_text {
        Some(text) => text.into(),
        None => read_limited(path).map_err(|error| {
            let message = format!("cannot read the recipe {}: {error}", path.display());
            match reference {
                Some(span) => span.error(message),
                None => Diagnostic::new(message).into(),
            }
        })?,
    };
    // Editors on Windows may start a file with a byte order mark.
    let text = text.trim_start_matches('\u{feff}');
    let folder = paths::canonical(paths::absolute(path).parent().unwrap_or(path));
    Node::parse(Arc::new(Source {
        built_in: file.built_in_text.is_some(),
        ..Source::new(&path.to_string_lossy(), text, folder)
    }))
}

/// Reads a text file of at most [`MAX_FILE_BYTES`].
fn read_limited(path: &Path) -> io::Result<String> {
    let mut reader = File::open(path)?.take(MAX_FILE_BYTES + 1);
    let text = io::read_to_string(&mut reader);
    if reader.limit() == 0 {
        let message = format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20);
        return Err(io::Error::other(message));
    }
    text
}
