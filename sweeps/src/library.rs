//! Finding the recipe that a path or a bare name means.

use std::path::{Path, PathBuf};

use crate::error::Source;
use crate::{Diagnostic, paths};

/// Built-in files, by name. Each stands in for the file of that name in [`BuiltInRecipes::FOLDER`] for as
/// long as there is none, so writing them out changes no plan.
#[derive(Clone, Copy, Debug, Default)]
pub struct BuiltInRecipes(pub &'static [(&'static str, &'static str)]);

/// A recipe's file.
pub(crate) struct Found {
    pub path: PathBuf,
    /// Its text, if the library stands in for it.
    pub built_in: Option<&'static str>,
}

impl BuiltInRecipes {
    /// Relative to the working directory.
    pub const FOLDER: &str = "recipes";

    /// The names of its recipes.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        (self.0.iter()).filter_map(|(file, _)| file.strip_suffix(".toml"))
    }

    /// The text that it has for this path.
    pub fn text(&self, path: &Path) -> Option<&'static str> {
        let folder = paths::real(Self::FOLDER.as_ref());
        let path = paths::real(path);
        let found = self.0.iter().find(|(file, _)| folder.join(file) == path);
        found.map(|(_, text)| *text)
    }

    /// The recipe that is `written` on the command line, or else in the file `within`.
    pub(crate) fn find(
        &self,
        written: &Path,
        within: Option<&Source>,
    ) -> Result<Found, Diagnostic> {
        let name = written.to_string_lossy();
        let path = within.map_or(written.into(), |source| {
            paths::real(&paths::written_path(&name, &source.folder))
        });
        let is_bare = !name.contains('/') && !name.ends_with(".toml");
        if path.exists() && !(is_bare && path.is_dir()) {
            return Ok(Found::on_disk(path));
        }
        let stand_in = match is_bare {
            true => Path::new(Self::FOLDER).join(format!("{name}.toml")),
            false => path.clone(),
        };
        if is_bare && let Some(own) = own_file(&path, &stand_in, within)? {
            return Ok(Found::on_disk(own));
        }
        // A user's path to a file that has gone must not quietly come to mean ours.
        let may_stand_in = is_bare || within.is_some_and(|source| source.built_in);
        match self.text(&stand_in).filter(|_| may_stand_in) {
            Some(text) => Ok(Found {
                path: stand_in,
                built_in: Some(text),
            }),
            None if is_bare => Err(self.unknown(&format!("there is no recipe `{name}`"), &path)),
            None => Err(self.unknown(
                &format!(
                    "cannot read the recipe {}: there is no such file",
                    path.display()
                ),
                &path,
            )),
        }
    }

    fn unknown(&self, message: &str, path: &Path) -> Diagnostic {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let names = Vec::from_iter(self.names());
        let fault = Diagnostic::new(message);
        if names.contains(&&*stem) {
            fault.hint(format!("the built-in one is called just `{stem}`"))
        } else if names.is_empty() {
            fault
        } else {
            fault.hint(format!("the built-in ones are {}", names.join(", ")))
        }
    }
}

impl Found {
    fn on_disk(path: PathBuf) -> Self {
        Self {
            path,
            built_in: None,
        }
    }
}

/// The user's file for a bare name: the one at `path` with `.toml` added, or `in_folder`.
fn own_file(
    path: &Path,
    in_folder: &Path,
    within: Option<&Source>,
) -> Result<Option<PathBuf>, Diagnostic> {
    // So that table1.toml can extend `table1`.
    let naming = within.map(|source| paths::real(source.text.name().as_ref()));
    let mut files = vec![path.with_added_extension("toml"), in_folder.into()];
    files.retain(|file| file.exists() && Some(paths::real(file)) != naming);
    files.dedup_by_key(|file| paths::real(file));
    match &files[..] {
        [one, other] => Err(Diagnostic::new(format!(
            "that name could mean {} or {}",
            one.display(),
            other.display()
        ))
        .hint("give the path")),
        _ => Ok(files.pop()),
    }
}
