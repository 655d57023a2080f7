//! The folder for links to the libraries and for compiled kernels.
//!
//! CubeCL keeps kernels in a database whose processes coordinate through a memory-mapped file. That
//! is only sound within one host, so the folder must be on a file system that is known to be local.
//! A list of network file systems would miss some, such as GPFS and BeeGFS.

use std::env;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::statfs::statfs;
use nix::unistd::{AccessFlags, access, geteuid};

use crate::locations::variable;

/// The `statfs` magic numbers of local file systems.
const LOCAL_FILE_SYSTEMS: [u32; 9] = [
    0xEF53,      // ext2, ext3 and ext4
    0x5846_5342, // XFS
    0x9123_683E, // Btrfs
    0x2FC1_2FC1, // ZFS
    0xF2F5_2010, // F2FS
    0xCA45_1A4E, // bcachefs
    0x794C_7630, // overlayfs
    0x0102_1994, // tmpfs
    0x8584_58F6, // ramfs
];

/// A writable folder that belongs to this user.
pub struct CacheFolder {
    pub path: PathBuf,
    /// Whether no other host can use the folder.
    pub is_local: bool,
}

impl CacheFolder {
    /// The user's cache folder if it is local, else a private folder in a local temporary one.
    /// `/var/tmp` comes before `TMPDIR`, which a cluster may empty after each job.
    pub fn find() -> Option<Self> {
        let user_cache = variable("XDG_CACHE_HOME")
            .filter(|folder| folder.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".cache")));
        let temporary = ["/var/tmp".into(), env::temp_dir(), "/dev/shm".into()]
            .map(|folder: PathBuf| folder.join(format!("orch-cache-{}", geteuid())));
        let user_cache = user_cache.map(|folder| folder.join("orch"));
        let mut candidates: Vec<Self> = (user_cache.into_iter().chain(temporary))
            .filter(|path| can_be_on_library_path(path))
            .map(|path| Self {
                is_local: is_local(&path),
                path,
            })
            .collect();
        candidates.sort_by_key(|candidate| !candidate.is_local);
        candidates
            .into_iter()
            .find(|candidate| create_private(&candidate.path))
    }
}

/// The loader splits its path at `:` and `;` and expands `$`, and CubeCL needs UTF-8.
fn can_be_on_library_path(path: &Path) -> bool {
    let is_plain = |text: &str| !text.contains([':', ';', '$']);
    path.is_absolute() && path.to_str().is_some_and(is_plain)
}

fn is_local(path: &Path) -> bool {
    let nearest = path.ancestors().find_map(|folder| statfs(folder).ok());
    nearest.is_some_and(|found| LOCAL_FILE_SYSTEMS.contains(&(found.filesystem_type().0 as u32)))
}

/// Creates the folder if need be. Libraries are loaded from it, so one that another user made or
/// can write to is refused.
pub fn create_private(path: &Path) -> bool {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
    let is_ours = |found: fs::Metadata| found.uid() == geteuid().as_raw();
    created.is_ok()
        && fs::symlink_metadata(path).is_ok_and(is_ours)
        && fs::metadata(path).is_ok_and(|found| found.mode() & 0o022 == 0)
        && access(path, AccessFlags::W_OK).is_ok()
}
