//! Files that are either whole or absent, whenever the writer dies.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::{At, StoreError};

/// Starts the name of a file that is still being written.
pub(crate) const PARTIAL: &str = ".partial-";

/// `None` in place of "no such file".
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Reads a JSON file, if it exists.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, StoreError> {
    let bytes = if_present(fs::read(path)).at("read", path)?;
    let parsed = bytes
        .map(|bytes| serde_json::from_slice(&bytes))
        .transpose();
    parsed.map_err(|cause| StoreError::Damaged {
        path: path.into(),
        cause,
    })
}

pub(crate) fn json(value: &impl Serialize, path: &Path) -> Result<Vec<u8>, StoreError> {
    serde_json::to_vec(value)
        .map_err(io::Error::from)
        .at("write", path)
}

/// Replaces a file in one step. A power cut may undo this; a killed process cannot tear it.
pub fn replace_json(path: &Path, value: &impl Serialize) -> Result<(), StoreError> {
    let bytes = json(value, path)?;
    let replace = || Ok(draft(path, &bytes)?.persist(path).map(drop)?);
    replace().at("write", path)
}

/// Replaces a file in one step, and returns once the disk has it.
pub(crate) fn save(path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    durably(path, bytes, |file| Ok(file.persist(path)?))
}

/// Writes a file in one step, and returns once the disk has it. It fails if the file exists.
pub fn save_new(path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    durably(path, bytes, |file| Ok(file.persist_noclobber(path)?))
}

fn durably(
    path: &Path,
    bytes: &[u8],
    rename: impl FnOnce(NamedTempFile) -> io::Result<File>,
) -> Result<(), StoreError> {
    let write = || {
        let file = draft(path, bytes)?;
        file.as_file().sync_all()?;
        rename(file)?;
        File::open(folder_of(path))?.sync_all()
    };
    write().at("write", path)
}

fn draft(path: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let mut file = tempfile::Builder::new()
        .prefix(PARTIAL)
        // The umask decides, as for any other file: colleagues share stores.
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder_of(path))?;
    file.as_file_mut().write_all(bytes)?;
    Ok(file)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Returns once the disk has this file, or this folder's list of names.
pub(crate) fn sync(path: &Path) -> Result<(), StoreError> {
    File::open(path)
        .and_then(|file| file.sync_all())
        .at("sync", path)
}

/// Returns once the disk has everything below `folder`. Links and pipes are not followed.
pub(crate) fn sync_tree(folder: &Path) -> Result<(), StoreError> {
    let paths = entries(folder)?;
    for path in &paths {
        let kind = path.symlink_metadata().at("read", path)?.file_type();
        if kind.is_dir() {
            sync_tree(path)?;
        } else if kind.is_file() {
            sync(path)?;
        }
    }
    if paths.is_empty() {
        Ok(())
    } else {
        sync(folder)
    }
}

/// What a folder holds; nothing, if there is no such folder.
pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>, StoreError> {
    let listing = if_present(fs::read_dir(folder)).at("list", folder)?;
    let paths = listing.into_iter().flatten().map(|entry| Ok(entry?.path()));
    paths.collect::<io::Result<_>>().at("list", folder)
}

/// The last part of a path that we named ourselves; empty for anything else.
pub(crate) fn name_of(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

/// Deletes a file or a whole folder, if it exists.
pub(crate) fn remove(path: &Path) -> Result<(), StoreError> {
    let removed = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    };
    if_present(removed).map(drop).at("delete", path)
}

/// Whether a lock that was tried is now held.
pub(crate) fn got(tried: Result<(), TryLockError>) -> io::Result<bool> {
    match tried {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Whether a living process holds the lock of this file or folder.
pub(crate) fn is_locked(path: &Path) -> Result<bool, StoreError> {
    match if_present(File::open(path)).at("open", path)? {
        Some(file) => Ok(!got(file.try_lock_shared()).at("lock", path)?),
        None => Ok(false),
    }
}
