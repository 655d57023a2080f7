//! Reading a recipe's file, and those that it extends or includes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexSet;

use crate::error::{Place, Source};
use crate::include::Inclusion;
use crate::library::Found;
use crate::syntax::{Node, Result};
use crate::{BuiltInRecipes, Diagnostic, Recipe, limits, paths};

pub(crate) struct Loader {
    library: BuiltInRecipes,
    /// By real path. `None` for one whose `include` is being read.
    included: HashMap<PathBuf, Option<Recipe>>,
}

impl Loader {
    pub fn new(library: BuiltInRecipes) -> Self {
        Self {
            library,
            included: HashMap::new(),
        }
    }

    pub fn recipe(&mut self, file: &Found, named_at: Option<&Place>) -> Result<Recipe> {
        let recipe = Recipe::merged(&file.path, &self.chain(file, named_at)?)?;
        let Some(list) = recipe.rest.get("include").cloned() else {
            return Ok(recipe);
        };
        self.included.insert(recipe.path.clone(), None);
        let mut inclusion = Inclusion::new(recipe, &list)?;
        for name in list.items() {
            inclusion.add(self.part(name)?, &name.place)?;
        }
        Ok(inclusion.finish())
    }

    /// Each is read once: the ways to it can double with every level of `include`.
    fn part(&mut self, name: &Node) -> Result<Recipe> {
        let file = self.find(name)?;
        match self.included.get(&paths::real(&file.path)) {
            Some(Some(known)) => Ok(known.clone()),
            Some(None) => Err(name.place.error("`include` goes round in a cycle")),
            None => {
                let part = self.recipe(&file, Some(&name.place))?;
                self.included.insert(part.path.clone(), Some(part.clone()));
                Ok(part)
            }
        }
    }

    /// The file and its ancestors, youngest first.
    fn chain(&self, file: &Found, named_at: Option<&Place>) -> Result<Vec<Node>> {
        let mut files = vec![parse(file, named_at)?];
        let mut visited = IndexSet::from([paths::real(&file.path)]);
        while let Some(extends) = files.last().and_then(|file| file.get("extends")) {
            let parent = self.find(extends)?;
            let path = paths::real(&parent.path);
            if !visited.insert(path.clone()) {
                let cycle = visited.iter().chain([&path]);
                let names: Vec<_> = cycle
                    .map(|path| path.file_name().unwrap_or_default().to_string_lossy())
                    .collect();
                let message = format!("`extends` goes round in a cycle: {}", names.join(" -> "));
                return Err(extends.place.error(message));
            }
            files.push(parse(&parent, Some(&extends.place))?);
        }
        Ok(files)
    }

    /// The recipe that an `extends` or an `include` names.
    fn find(&self, name: &Node) -> Result<Found> {
        let found = self
            .library
            .find(name.text()?.as_ref(), Some(&name.place.source));
        found.map_err(|fault| name.place.blame(fault))
    }
}

fn parse(Found { path, built_in }: &Found, named_at: Option<&Place>) -> Result<Node> {
    let text = built_in.map_or_else(|| read(path), |text| Ok(text.into()));
    let text = text.map_err(|error| {
        let fault = Diagnostic::new(format!(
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

fn read(path: &Path) -> io::Result<String> {
    let mut start = File::open(path)?.take(limits::FILE_BYTES + 1);
    let text = io::read_to_string(&mut start);
    match start.limit() {
        0 => Err(io::Error::other(format!(
            "it is larger than {} MiB",
            limits::FILE_BYTES >> 20
        ))),
        _ => text,
    }
}
