//! Atomic file writes: whenever the writer dies, a reader sees the old content or the new, never a part.
//!
//! Each function lets `fill` write a temporary file in the destination's folder, and then renames it.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// The name prefix of temporary files. A killed writer leaves its temporary file behind.
pub const TEMP_PREFIX: &str = ".partial-";

/// Creates or replaces the file at `path`, and syncs the file and its folder to disk.
pub fn write<E: From<io::Error>>(
    path: &Path,
    fill: impl FnOnce(&mut File) -> Result<(), E>,
) -> Result<(), E> {
    write_synced(path, fill, |file| Ok(file.persist(path)?))
}

/// Like [`write()`], but fails with [`io::ErrorKind::AlreadyExists`] if the file exists.
pub fn write_new<E: From<io::Error>>(
    path: &Path,
    fill: impl FnOnce(&mut File) -> Result<(), E>,
) -> Result<(), E> {
    write_synced(path, fill, |file| Ok(file.persist_noclobber(path)?))
}

/// Like [`write()`], but without syncing: safe against a killed process, not against a power cut.
pub fn write_unsynced(
    path: &Path,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let mut file = temp_file_in(parent_folder(path))?;
    fill(file.as_file_mut())?;
    file.persist(path)?;
    Ok(())
}

/// Creates a temporary file that is deleted on drop. The umask decides its permissions, as for any
/// other file, because several users may share a store.
pub fn temp_file_in(folder: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(TEMP_PREFIX)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
}

/// Fills a temporary file, syncs it, moves it to `path` with `rename`, and syncs the folder.
fn write_synced<E: From<io::Error>>(
    path: &Path,
    fill: impl FnOnce(&mut File) -> Result<(), E>,
    rename: impl FnOnce(NamedTempFile) -> io::Result<File>,
) -> Result<(), E> {
    let folder = parent_folder(path);
    let mut file = temp_file_in(folder)?;
    fill(file.as_file_mut())?;
    file.as_file().sync_all()?;
    rename(file)?;
    Ok(File::open(folder)?.sync_all()?)
}

fn parent_folder(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    #[test]
    fn a_failed_write_keeps_the_old_content_and_leaves_no_temporary_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write(&path, |file| file.write_all(b"old")).unwrap();

        let refused = write_new(&path, |file| file.write_all(b"new")).unwrap_err();
        assert_eq!(refused.kind(), io::ErrorKind::AlreadyExists);
        let failing = |file: &mut File| {
            file.write_all(b"new")?;
            Err(io::Error::other("interrupted"))
        };
        write(&path, failing).unwrap_err();
        write_unsynced(&path, failing).unwrap_err();

        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_bare_file_name_is_in_the_current_folder() {
        assert_eq!(parent_folder(Path::new("out.json")), Path::new("."));
    }
}
