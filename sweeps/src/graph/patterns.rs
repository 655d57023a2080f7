//! Finds the files that glob patterns match.
//!
//! The names that this walk returns are part of job ids, and no crate's walk returns the same ones.
//! `glob` enters the store and virtual environments, and panics on a name that is not UTF-8.
//! `walkdir` and `ignore` take exponential time on folders that link to each other.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use crate::{Diagnostic, InputError, paths};

const ANY_DEPTH: &str = "**";
/// How often one walk follows the same link to a folder. Folders that link to each other can be
/// reached by exponentially many paths, and one path is enough to pin their content.
const MAX_FOLLOWS: usize = 8;

/// The result of [`match_files`].
#[derive(Default)]
pub(crate) struct Matches<'a> {
    pub files: BTreeSet<PathBuf>,
    /// The patterns that match no file.
    pub unmatched: Vec<&'a str>,
}

/// Finds the files that the patterns match, starting at `folder`. A pattern that matches a folder
/// matches all the files below it. Wildcards skip hidden files, Python's caches and the store,
/// because running a job changes those.
pub(crate) fn match_files<'a>(
    folder: &Path,
    patterns: &'a [String],
    store: &Path,
) -> Result<Matches<'a>, InputError> {
    let store = paths::canonical(store);
    let mut matches = Matches::default();
    for pattern in patterns {
        let mut walk = Walk {
            store: &store,
            files: Vec::new(),
            ancestors: Vec::new(),
            follows: HashMap::new(),
        };
        let (start, components) = parse(folder, pattern)?;
        walk.visit(start, &components)?;
        if walk.files.is_empty() {
            matches.unmatched.push(pattern);
        }
        matches.files.extend(walk.files);
    }
    Ok(matches)
}

/// Checks the syntax of a pattern that starts at `folder`.
pub fn check_pattern(folder: &Path, pattern: &str) -> Result<(), Diagnostic> {
    parse(folder, pattern)?;
    Ok(())
}

/// Returns the path at which a walk starts, and a pattern for each path component from there. A
/// path that exists is taken literally.
fn parse(folder: &Path, pattern: &str) -> Result<(PathBuf, Vec<Pattern>), InputError> {
    let path = paths::expand_home(pattern);
    if folder.join(&path).exists() {
        return Ok((folder.join(path), Vec::new()));
    }
    let mut components = path
        .iter()
        .map(|component| Pattern::new(&component.to_string_lossy()))
        .collect::<Result<Vec<_>, _>>()
        .map_err(|cause| InputError::Pattern {
            pattern: pattern.into(),
            cause,
        })?;
    // `**/**` matches the same files as `**`, but would reach each of them many times.
    components.dedup_by(|a, b| a == b && a.as_str() == ANY_DEPTH);
    Ok((folder.into(), components))
}

/// The state of a depth-first walk for one pattern. In the methods, `rest` holds the components of
/// the pattern that are yet to be matched.
struct Walk<'a> {
    store: &'a Path,
    /// The matches so far.
    files: Vec<PathBuf>,
    /// The canonical path of each folder that is being listed, and the length of `rest` there.
    ancestors: Vec<(PathBuf, usize)>,
    /// How often each link has been followed, by the link's path and the length of `rest`.
    follows: HashMap<(PathBuf, usize), usize>,
}

impl Walk<'_> {
    /// Adds the files that `rest` matches, starting at `path`.
    fn visit(&mut self, path: PathBuf, rest: &[Pattern]) -> Result<(), InputError> {
        if !path.is_dir() {
            if rest.iter().all(|component| component.as_str() == ANY_DEPTH) && path.is_file() {
                self.files.push(path.components().collect());
            }
            return Ok(());
        }
        let is_visible = |name: &str| !name.starts_with('.');
        match rest {
            [] => self.visit_children(&path, is_visible, rest),
            [first, after @ ..] if first.as_str() == ANY_DEPTH => {
                self.visit(path.clone(), after)?;
                self.visit_children(&path, is_visible, rest)
            }
            [first, after @ ..] if !first.as_str().contains(['*', '?', '[']) => {
                self.visit(path.join(first.as_str()), after)
            }
            [first, after @ ..] => {
                let options = MatchOptions {
                    require_literal_leading_dot: true,
                    ..MatchOptions::new()
                };
                self.visit_children(&path, |name| first.matches_with(name, options), after)
            }
        }
    }

    /// Visits each entry of `folder` whose name passes `filter`.
    fn visit_children(
        &mut self,
        folder: &Path,
        filter: impl Fn(&str) -> bool,
        rest: &[Pattern],
    ) -> Result<(), InputError> {
        let unreadable = |cause| InputError::Unreadable {
            path: folder.into(),
            cause,
        };
        let canonical = folder.canonicalize().map_err(unreadable)?;
        let entries = fs::read_dir(folder).and_then(Iterator::collect);
        let mut entries: Vec<fs::DirEntry> = entries.map_err(unreadable)?;
        // Which links are followed must not depend on the file system's order.
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        self.ancestors.push((canonical.clone(), rest.len()));
        for entry in entries {
            let name = entry.file_name();
            if name == "__pycache__" || !filter(&name.to_string_lossy()) {
                continue;
            }
            let path = entry.path();
            if !path.is_dir() || self.may_enter(&canonical, canonical.join(name), rest) {
                self.visit(path, rest)?;
            }
        }
        self.ancestors.pop();
        Ok(())
    }

    /// Whether to enter `child`, which is a folder or a link to one in the canonical folder
    /// `parent`. The store and links that lead back up are skipped.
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
        if self.ancestors.contains(&(target, rest.len())) {
            return false;
        }
        let follows = self.follows.entry((child, rest.len())).or_default();
        *follows += 1;
        *follows <= MAX_FOLLOWS
    }
}
