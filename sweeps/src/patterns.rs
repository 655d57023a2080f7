//! The files that a pattern names.
//!
//! The walk is ours because it must not enter the store or a virtual environment, which can hold
//! more files than everything else, and `glob`'s own panics on a name that is not UTF-8.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use crate::{InputError, paths};

const ANY_DEPTH: &str = "**";

/// The files that `pattern` names from `folder`, and all those in the folders that it names.
/// Wildcards pass over hidden files, Python's caches and the store: running a job changes them.
pub(crate) fn matching(
    folder: &Path,
    pattern: &str,
    store: &Path,
) -> Result<BTreeSet<PathBuf>, InputError> {
    let path = paths::expand_home(pattern);
    let parts = path
        .iter()
        .map(|part| Pattern::new(&part.to_string_lossy()));
    let parts = match folder.join(&path).exists() {
        true => Ok(vec![]),
        false => parts.collect::<Result<_, _>>(),
    };
    let parts = parts.map_err(|cause| InputError::Pattern {
        pattern: pattern.into(),
        cause,
    })?;
    let start = if parts.is_empty() {
        folder.join(path)
    } else {
        folder.into()
    };
    let mut walk = Walk {
        store: paths::real(store),
        files: BTreeSet::new(),
    };
    walk.visit(start, &parts)?;
    Ok(walk.files)
}

struct Walk {
    store: PathBuf,
    files: BTreeSet<PathBuf>,
}

impl Walk {
    /// Adds what the rest of the pattern names from `path`.
    fn visit(&mut self, path: PathBuf, rest: &[Pattern]) -> Result<(), InputError> {
        if !path.is_dir() {
            if rest.iter().all(|part| part.as_str() == ANY_DEPTH) && path.is_file() {
                self.files.insert(path.components().collect());
            }
            return Ok(());
        }
        match rest {
            [] => self.visit_children(&path, |name| !name.starts_with('.'), rest),
            [part, after @ ..] if part.as_str() == ANY_DEPTH => {
                self.visit(path.clone(), after)?;
                self.visit_children(&path, |name| !name.starts_with('.'), rest)
            }
            [part, after @ ..] if !part.as_str().contains(['*', '?', '[']) => {
                self.visit(path.join(part.as_str()), after)
            }
            [part, after @ ..] => {
                let options = MatchOptions {
                    require_literal_leading_dot: true,
                    ..MatchOptions::new()
                };
                self.visit_children(&path, |name| part.matches_with(name, options), after)
            }
        }
    }

    fn visit_children(
        &mut self,
        folder: &Path,
        wanted: impl Fn(&str) -> bool,
        rest: &[Pattern],
    ) -> Result<(), InputError> {
        let unreadable = |cause| InputError::Unreadable {
            path: folder.into(),
            cause,
        };
        let real_folder = folder.canonicalize().map_err(unreadable)?;
        for entry in fs::read_dir(folder).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let (name, path) = (entry.file_name(), entry.path());
            if name == "__pycache__" || !wanted(&name.to_string_lossy()) {
                continue;
            }
            // A link to a folder above this one would never end.
            let is_barred = |real: PathBuf| real == self.store || real_folder.starts_with(real);
            if !(path.is_dir() && path.canonicalize().is_ok_and(is_barred)) {
                self.visit(path, rest)?;
            }
        }
        Ok(())
    }
}
