//! Finds the recipe that a path or a bare name means: a user's file, or one embedded in the binary.

use std::path::{Path, PathBuf};

use super::error::Source;
use crate::{Diagnostic, paths};

/// The files embedded in the binary, as pairs of name and text. Each is treated as if it were in
/// [`Self::FOLDER`] until a file of that name exists there, so writing them out changes no plan.
#[derive(Clone, Copy, Debug, Default)]
pub struct BuiltInRecipes(pub &'static [(&'static str, &'static str)]);

/// A recipe file that has been located but not parsed.
pub(super) struct RecipeFile {
    pub path: PathBuf,
    /// The embedded text, if the file is not on the disk.
    pub built_in_text: Option<&'static str>,
}

impl RecipeFile {
    fn on_disk(path: PathBuf) -> Self {
        Self {
            path,
            built_in_text: None,
        }
    }
}

impl BuiltInRecipes {
    /// The folder of the built-in files, relative to the working directory.
    pub const FOLDER: &str = "recipes";

    /// The recipes' names, without `.toml`.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0
            .iter()
            .filter_map(|(file, _)| file.strip_suffix(".toml"))
    }

    /// The text of the built-in file that belongs at `path`.
    pub fn text(&self, path: &Path) -> Option<&'static str> {
        let folder = paths::canonical(Self::FOLDER.as_ref());
        let path = paths::canonical(path);
        let found = self.0.iter().find(|(file, _)| folder.join(file) == path);
        found.map(|(_, text)| *text)
    }

    /// Locates the recipe whose name or path is `written` in the file `referrer`, or on the command
    /// line if there is no referrer.
    pub(super) fn find(
        &self,
        written: &Path,
        referrer: Option<&Source>,
    ) -> Result<RecipeFile, Diagnostic> {
        let name = written.to_string_lossy();
        let path = match referrer {
            Some(source) => paths::canonical(&paths::written_path(&name, &source.folder)),
            None => written.into(),
        };
        let is_bare_name = !name.contains('/') && !name.ends_with(".toml");
        if path.exists() && !(is_bare_name && path.is_dir()) {
            return Ok(RecipeFile::on_disk(path));
        }
        if is_bare_name {
            let in_folder = Path::new(Self::FOLDER).join(format!("{name}.toml"));
            if let Some(file) = find_user_file(&path, &in_folder, referrer)? {
                return Ok(RecipeFile::on_disk(file));
            }
            let message = format!("there is no recipe `{name}`");
            return self
                .embedded(&in_folder)
                .ok_or_else(|| self.not_found(message, &path));
        }
        // A user's path to a deleted file must not silently come to mean a built-in one.
        if referrer.is_some_and(|source| source.built_in)
            && let Some(file) = self.embedded(&path)
        {
            return Ok(file);
        }
        let message = format!(
            "cannot read the recipe {}: there is no such file",
            path.display()
        );
        Err(self.not_found(message, &path))
    }

    fn embedded(&self, path: &Path) -> Option<RecipeFile> {
        Some(RecipeFile {
            path: path.into(),
            built_in_text: Some(self.text(path)?),
        })
    }

    /// The error for a recipe that is not at `path`, with a hint about the built-in ones.
    fn not_found(&self, message: String, path: &Path) -> Diagnostic {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let names: Vec<_> = self.names().collect();
        let error = Diagnostic::new(message);
        if names.contains(&stem.as_ref()) {
            error.hint(format!("the built-in one is called just `{stem}`"))
        } else if names.is_empty() {
            error
        } else {
            error.hint(format!("the built-in ones are {}", names.join(", ")))
        }
    }
}

/// The user's file for a bare name: `path` with `.toml` added, or `in_folder`. Fails if both exist.
fn find_user_file(
    path: &Path,
    in_folder: &Path,
    referrer: Option<&Source>,
) -> Result<Option<PathBuf>, Diagnostic> {
    // The referring file is left out, so that `name.toml` can extend the built-in `name`.
    let referrer = referrer.map(|source| paths::canonical(source.text.name().as_ref()));
    let mut files = vec![path.with_added_extension("toml"), in_folder.into()];
    files.retain(|file| file.exists() && Some(paths::canonical(file)) != referrer);
    files.dedup_by_key(|file| paths::canonical(file));
    if let [first, second] = &files[..] {
        let message = format!(
            "that name could mean {} or {}",
            first.display(),
            second.display()
        );
        return Err(Diagnostic::new(message).hint("give the path"));
    }
    Ok(files.pop())
}
