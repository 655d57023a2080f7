//! Files that are either whole or absent, whenever the writer dies.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;
use walkdir::WalkDir;

use crate::{IoContext, StoreError};

/// Starts the name of a file that is still being written.
pub(crate) const PARTIAL: &str = ".partial-";

/// `None` in place of "no such file".
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Reads a JSON file, if it exists.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, StoreError> {
    let bytes = if_present(fs::read(path)).io_context("read", path)?;
    let parsed = bytes
        .map(|bytes| serde_json::from_slice(&bytes))
        .transpose();
    parsed.map_err(|cause| StoreError::Damaged {
        path: path.into(),
        cause,
    })
}

pub fn json(value: &impl Serialize, path: &Path) -> Result<Vec<u8>, StoreError> {
    serde_json::to_vec(value)
        .map_err(io::Error::from)
        .io_context("write", path)
}

/// Replaces a file in one step. A power cut may undo this; a killed process cannot tear it.
pub fn replace_json(path: &Path, value: &impl Serialize) -> Result<(), StoreError> {
    let bytes = json(value, path)?;
    let replace = || {
        Ok(draft(path, |file| file.write_all(&bytes))?
            .persist(path)
            .map(drop)?)
    };
    replace().io_context("write", path)
}

/// Replaces a file in one step, and returns once the disk has it.
pub fn save(path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    save_with(path, |file| file.write_all(bytes))
}

/// As [`save`], with the content that `fill` writes.
pub fn save_with(
    path: &Path,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<(), StoreError> {
    durably(path, fill, |file| Ok(file.persist(path)?))
}

/// Writes a file in one step, and returns once the disk has it. It fails if the file exists.
pub fn save_new(path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    let fill = |file: &mut File| file.write_all(bytes);
    durably(path, fill, |file| Ok(file.persist_noclobber(path)?))
}

fn durably(
    path: &Path,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
    rename: impl FnOnce(NamedTempFile) -> io::Result<File>,
) -> Result<(), StoreError> {
    let write = || {
        let file = draft(path, fill)?;
        file.as_file().sync_all()?;
        rename(file)?;
        File::open(folder_of(path))?.sync_all()
    };
    write().io_context("write", path)
}

fn draft(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<NamedTempFile> {
    let mut file = tempfile::Builder::new()
        .prefix(PARTIAL)
        // The umask decides, as for any other file: colleagues share stores.
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder_of(path))?;
    fill(file.as_file_mut())?;
    Ok(file)
}

/// Fails if a few blocks cannot be written in `folder` for lack of room. `statvfs` knows nothing of
/// quotas, so only a write shows that one is used up.
pub(crate) fn check_quota(folder: &Path) -> Result<(), StoreError> {
    // More than any file system keeps in an inode.
    const BYTES: usize = 16 << 10;
    let write = || {
        let file = draft(&folder.join("probe"), |file| file.write_all(&[b'x'; BYTES]))?;
        let (file, _deleted_on_drop) = file.into_parts();
        // NFS reports a failed write when the file is closed.
        Ok(nix::unistd::close(file)?)
    };
    match write().io_context("write to", folder) {
        Err(error) if error.is_full_disk() => Err(error),
        // Any other fault is reported by the write that needs to succeed.
        _ => Ok(()),
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Returns once the disk has this file, or this folder's list of names.
pub fn sync(path: &Path) -> Result<(), StoreError> {
    File::open(path)
        .and_then(|file| file.sync_all())
        .io_context("sync", path)
}

/// `path` and everything below it. Links are not followed.
pub(crate) fn walk(path: &Path) -> walkdir::IntoIter {
    WalkDir::new(path).follow_root_links(false).into_iter()
}

/// Whether a file, or anything in a folder, has been modified after `time`.
pub fn modified_since(path: &Path, time: SystemTime) -> bool {
    let modified = |entry: walkdir::DirEntry| entry.metadata().ok()?.modified().ok();
    let mut times = walk(path).flatten().filter_map(modified);
    times.any(|modified| modified > time)
}

/// What a folder holds; nothing, if there is no such folder.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>, StoreError> {
    let listing = if_present(fs::read_dir(folder)).io_context("list", folder)?;
    let paths = listing.into_iter().flatten().map(|entry| Ok(entry?.path()));
    paths.collect::<io::Result<_>>().io_context("list", folder)
}

/// The last part of a path that we named ourselves; empty for anything else.
pub fn name_of(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

/// Deletes a file or a whole folder, if it exists.
pub fn remove(path: &Path) -> Result<(), StoreError> {
    let removed = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path).or_else(|_| {
            make_writable(path);
            fs::remove_dir_all(path)
        }),
        _ => fs::remove_file(path),
    };
    if_present(removed).map(drop).io_context("delete", path)
}

/// Gives the owner full access to the folders of a tree, as far as this user may.
fn make_writable(folder: &Path) {
    // Deleting the tree reports what remains in the way.
    let _ = fs::set_permissions(folder, Permissions::from_mode(0o700));
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            make_writable(&entry.path());
        }
    }
}

/// Whether a lock that was tried is now held.
pub fn got(tried: Result<(), TryLockError>) -> io::Result<bool> {
    match tried {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Whether a living process holds the lock of this file or folder.
pub(crate) fn is_locked(path: &Path) -> Result<bool, StoreError> {
    match if_present(File::open(path)).io_context("open", path)? {
        Some(file) => Ok(!got(file.try_lock_shared()).io_context("lock", path)?),
        None => Ok(false),
    }
}
