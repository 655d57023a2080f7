//! Paths as recipes write them.

use std::path::{Component, Path, PathBuf};

/// The path that `text` names when it is written in `folder`, with `~` for the home folder.
pub fn written_path(text: &str, folder: &Path) -> PathBuf {
    absolute(&folder.join(expand_home(text)))
}

pub(crate) fn expand_home(text: &str) -> PathBuf {
    shellexpand::tilde(text).into_owned().into()
}

pub(crate) fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}

/// The path without links or `..`, the same before and after its last parts are created.
pub(crate) fn real(path: &Path) -> PathBuf {
    let mut real = PathBuf::new();
    for part in absolute(path).components() {
        if part == Component::ParentDir {
            real.pop();
        } else {
            real.push(part);
            real = real.canonicalize().unwrap_or(real);
        }
    }
    real
}

/// The way from the folder `from` to `to`. Both must be real.
pub(crate) fn relative(to: &Path, from: &Path) -> PathBuf {
    let shared = to.iter().zip(from).take_while(|(a, b)| a == b).count();
    let up = from.iter().skip(shared).map(|_| "..".as_ref());
    up.chain(to.iter().skip(shared)).collect()
}
