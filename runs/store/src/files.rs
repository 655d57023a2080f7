//! File system helpers that return [`StoreError`]s: atomic writes, JSON files, listings and locks.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;
use walkdir::WalkDir;

use crate::{IoContext, StoreError};

/// Converts a "not found" error to `None`.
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

/// Serializes `value` for the file at `path`, which only names the file in an error.
pub fn to_json(value: &impl Serialize, path: &Path) -> Result<Vec<u8>, StoreError> {
    serde_json::to_vec(value)
        .map_err(io::Error::from)
        .io_context("write", path)
}

/// Replaces a JSON file atomically, without syncing it: a power cut may undo or truncate the write.
pub fn replace_json(path: &Path, value: &impl Serialize) -> Result<(), StoreError> {
    let bytes = to_json(value, path)?;
    atomic_file::write_unsynced(path, |file| file.write_all(&bytes)).io_context("write", path)
}

/// Replaces a file atomically, and syncs it to disk.
pub fn save(path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    atomic_file::write(path, |file| file.write_all(bytes)).io_context("write", path)
}

/// Replaces a JSON file atomically, and syncs it to disk.
pub fn save_json(path: &Path, value: &impl Serialize) -> Result<(), StoreError> {
    save(path, &to_json(value, path)?)
}

/// Like [`save`], but fails if the file exists.
pub fn save_new(path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    atomic_file::write_new(path, |file| file.write_all(bytes)).io_context("write", path)
}

/// Fails if the disk or the user's quota is too full to write a few blocks in `folder`. `statvfs`
/// ignores quotas, so only a test write can tell.
pub fn check_quota(folder: &Path) -> Result<(), StoreError> {
    // Larger than any file that a file system stores inline in its inode.
    const BYTES: usize = 16 << 10;
    let write = || {
        let mut file = atomic_file::temp_file_in(folder)?;
        file.as_file_mut().write_all(&[b'x'; BYTES])?;
        let (file, _deleted_on_drop) = file.into_parts();
        // NFS reports a failed write when the file is closed.
        Ok(nix::unistd::close(file)?)
    };
    match write().io_context("write to", folder) {
        Err(error) if error.is_full_disk() => Err(error),
        // Any other error is left for a real write to report.
        _ => Ok(()),
    }
}

/// Syncs a file's content, or a folder's list of entries, to disk.
pub fn sync(path: &Path) -> Result<(), StoreError> {
    File::open(path)
        .and_then(|file| file.sync_all())
        .io_context("sync", path)
}

/// Iterates over `path` and everything below it, without following links.
pub fn walk(path: &Path) -> walkdir::IntoIter {
    WalkDir::new(path).follow_root_links(false).into_iter()
}

/// Whether a file, or anything in a folder, has been modified after `time`.
pub fn modified_since(path: &Path, time: SystemTime) -> bool {
    let modified = |entry: walkdir::DirEntry| entry.metadata().ok()?.modified().ok();
    let mut times = walk(path).flatten().filter_map(modified);
    times.any(|modified| modified > time)
}

/// The paths of a folder's entries. A missing folder has none.
pub fn list_folder(folder: &Path) -> Result<Vec<PathBuf>, StoreError> {
    let listing = if_present(fs::read_dir(folder)).io_context("list", folder)?;
    let paths = listing.into_iter().flatten().map(|entry| Ok(entry?.path()));
    paths.collect::<io::Result<_>>().io_context("list", folder)
}

/// The last component of a path, or "" if it is not UTF-8 and so cannot be one of the store's
/// names.
pub fn file_name(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

/// Deletes a file or a whole folder, if it exists.
pub fn remove(path: &Path) -> Result<(), StoreError> {
    let removed = match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path).or_else(|_| {
            make_writable(path);
            fs::remove_dir_all(path)
        }),
        _ => fs::remove_file(path),
    };
    if_present(removed).map(drop).io_context("delete", path)
}

/// Gives the owner full access to the folders of a tree, where this user is allowed to.
fn make_writable(folder: &Path) {
    // If this fails, the deletion that follows reports the error.
    let _ = fs::set_permissions(folder, Permissions::from_mode(0o700));
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            make_writable(&entry.path());
        }
    }
}

/// Creates a folder if needed, and takes its exclusive lock, which lasts until the returned file is
/// closed. Returns `None` if another process holds the lock.
pub fn try_lock_folder(folder: &Path) -> Result<Option<File>, StoreError> {
    fs::create_dir_all(folder).io_context("create", folder)?;
    let file = File::open(folder).io_context("open", folder)?;
    Ok(is_acquired(file.try_lock(), folder)?.then_some(file))
}

/// Whether a process holds the exclusive lock of a file or folder.
pub fn is_locked(path: &Path) -> Result<bool, StoreError> {
    match if_present(File::open(path)).io_context("open", path)? {
        Some(file) => Ok(!is_acquired(file.try_lock_shared(), path)?),
        None => Ok(false),
    }
}

/// Whether an attempt to lock `path` succeeded; `false` if the lock is held elsewhere.
fn is_acquired(result: Result<(), TryLockError>, path: &Path) -> Result<bool, StoreError> {
    match result {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => Err(StoreError::lock(path, cause)),
    }
}

/// The inode number of a folder. Records hold it to tell their folder from a copy of that folder.
pub fn inode(folder: &Path) -> Result<u64, StoreError> {
    Ok(folder.metadata().io_context("read", folder)?.ino())
}

/// The last 4 KiB of a log, or nothing if the log cannot be read.
pub fn log_tail(path: &Path) -> String {
    const TAIL_BYTES: u64 = 4096;
    let mut bytes = Vec::new();
    // The tail is shown with a job's failure, and an error here must not hide that failure.
    let _ = File::open(path).and_then(|mut log| {
        let start = log.metadata()?.len().saturating_sub(TAIL_BYTES);
        log.seek(SeekFrom::Start(start))?;
        log.take(TAIL_BYTES).read_to_end(&mut bytes)
    });
    String::from_utf8_lossy(&bytes).into_owned()
}
