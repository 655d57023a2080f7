//! Path helpers that also work on paths that do not exist yet.

use std::path::{Component, Path, PathBuf};

/// Resolves a path that a user wrote: `~` is the home folder, and a relative path starts at `folder`.
pub fn written_path(text: &str, folder: &Path) -> PathBuf {
    absolute(&folder.join(expand_home(text)))
}

pub(crate) fn expand_home(text: &str) -> PathBuf {
    shellexpand::tilde(text).into_owned().into()
}

pub(crate) fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}

/// Resolves symbolic links and `..`, like [`Path::canonicalize`], but the last components need not
/// exist.
pub(crate) fn canonical(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for component in absolute(path).components() {
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(component);
            resolved = resolved.canonicalize().unwrap_or(resolved);
        }
    }
    resolved
}

/// The relative path from the folder `from` to `to`. Both must be canonical.
pub(crate) fn relative(to: &Path, from: &Path) -> PathBuf {
    let shared = to.iter().zip(from).take_while(|(a, b)| a == b).count();
    let up = from.iter().skip(shared).map(|_| "..".as_ref());
    up.chain(to.iter().skip(shared)).collect()
}
