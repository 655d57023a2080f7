//! The files that a pattern names.
//!
//! The walk is ours because it must not enter the store or a virtual environment, which can hold
//! more files than everything else, and `glob`'s own panics on a name that is not UTF-8.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use crate::{InputError, paths};

const ANY_DEPTH: &str = "**";
/// How often one walk follows the same link to a folder. Folders that link to each other can be
/// reached by exponentially many paths, and one path is enough to pin their content.
const MAX_FOLLOWS: usize = 8;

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
            open: Vec::new(),
            follows: HashMap::new(),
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
    /// The real path of each folder that is being listed, with the number of the pattern's parts
    /// that its entries have yet to match.
    open: Vec<(PathBuf, usize)>,
    /// How often each link has been followed with that many parts left.
    follows: HashMap<(PathBuf, usize), usize>,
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
        let entries = fs::read_dir(folder).and_then(Iterator::collect);
        let mut entries: Vec<fs::DirEntry> = entries.map_err(unreadable)?;
        // Which paths lead through links must not depend on the file system's order.
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        self.open.push((real_folder.clone(), rest.len()));
        for entry in entries {
            let (name, path) = (entry.file_name(), entry.path());
            if name == "__pycache__" || !wanted(&name.to_string_lossy()) {
                continue;
            }
            if !path.is_dir() || self.may_enter(&real_folder, real_folder.join(name), rest) {
                self.visit(path, rest)?;
            }
        }
        self.open.pop();
        Ok(())
    }

    /// Whether to enter `child`, which is a folder in the real folder `parent` or a link to one.
    fn may_enter(&mut self, parent: &Path, child: PathBuf, rest: &[Pattern]) -> bool {
        let Ok(target) = child.canonicalize() else {
            return true;
        };
        if target == self.store || parent.starts_with(&target) {
            return false;
        }
        if target == child {
            return true;
        }
        if self.open.contains(&(target, rest.len())) {
            return false;
        }
        let follows = self.follows.entry((child, rest.len())).or_default();
        *follows += 1;
        *follows <= MAX_FOLLOWS
    }
}
