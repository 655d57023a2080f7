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

/// What some patterns name.
#[derive(Default)]
pub(crate) struct Matches<'a> {
    pub files: BTreeSet<PathBuf>,
    /// The patterns that name no file.
    pub unmatched: Vec<&'a str>,
}

/// The files that the patterns name from `folder`, and all those in the folders that they name.
/// Wildcards pass over hidden files, Python's caches and the store: running a job changes them.
pub(crate) fn matching<'a>(
    folder: &Path,
    patterns: &'a [String],
    store: &Path,
) -> Result<Matches<'a>, InputError> {
    let (store, mut matches) = (paths::real(store), Matches::default());
    for pattern in patterns {
        let mut walk = Walk {
            store: &store,
            files: Vec::new(),
        };
        let (start, parts) = parse(folder, pattern)?;
        walk.visit(start, &parts)?;
        matches
            .unmatched
            .extend(walk.files.is_empty().then_some(&**pattern));
        matches.files.extend(walk.files);
    }
    Ok(matches)
}

/// Where a walk starts, and what the names must be from there. A path that exists is no pattern.
pub(crate) fn parse(folder: &Path, pattern: &str) -> Result<(PathBuf, Vec<Pattern>), InputError> {
    let path = paths::expand_home(pattern);
    if folder.join(&path).exists() {
        return Ok((folder.join(path), Vec::new()));
    }
    let parts = path
        .iter()
        .map(|part| Pattern::new(&part.to_string_lossy()));
    let mut parts: Vec<_> =
        parts
            .collect::<Result<_, _>>()
            .map_err(|cause| InputError::Pattern {
                pattern: pattern.into(),
                cause,
            })?;
    // A second `**` names nothing more, and would multiply the ways to each file.
    parts.dedup_by(|a, b| a == b && a.as_str() == ANY_DEPTH);
    Ok((folder.into(), parts))
}

struct Walk<'a> {
    store: &'a Path,
    files: Vec<PathBuf>,
}

impl Walk<'_> {
    /// Adds what the rest of the pattern names from `path`.
    fn visit(&mut self, path: PathBuf, rest: &[Pattern]) -> Result<(), InputError> {
        if !path.is_dir() {
            if rest.iter().all(|part| part.as_str() == ANY_DEPTH) && path.is_file() {
                self.files.push(path.components().collect());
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
