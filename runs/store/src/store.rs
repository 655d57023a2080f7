//! The store's root folder: its layout, its format version, and checks of its file system.

use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::sys::statvfs::statvfs;
use serde::{Deserialize, Serialize};
use sweeps::JobId;

use crate::files::{self, file_name, list_folder};
use crate::{IoContext, JobFolder, StoreError, read_json};

/// The version of the store's layout and file formats.
pub const FORMAT: u64 = 1;

/// The disk space that is reserved for running jobs to save and commit: this many bytes, but at
/// most 1/[`RESERVED_DIVISOR`] of the disk.
const RESERVED_BYTES: u64 = 256 << 20;
const RESERVED_DIVISOR: u64 = 50;

/// The files and folders at the top of a store.
const TOP_LEVEL_NAMES: [&str; 8] = [
    "format.json",
    "sweeps",
    "jobs",
    "live",
    "programs",
    "wandb",
    "index",
    "digests",
];

/// The contents of the file that records the version of the store's layout.
#[derive(Serialize, Deserialize)]
struct FormatFile {
    format: u64,
}

/// A folder of plans and results.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// Opens the store at `root`. A store that does not exist reads as empty, and is not created.
    pub fn open(root: &Path) -> Result<Self, StoreError> {
        let store = Self {
            root: std::path::absolute(root).io_context("find", root)?,
        };
        match read_json(&store.format_file())? {
            Some(FormatFile { format }) if format > FORMAT => {
                return Err(StoreError::NewerFormat {
                    root: root.into(),
                    format,
                });
            }
            Some(_) => store.hide_from_git(),
            None if store.is_foreign_folder()? => {
                return Err(StoreError::NotAStore { root: root.into() });
            }
            None => {}
        }
        Ok(store)
    }

    /// Creates the store's folders and its format file, unless they exist.
    pub(crate) fn initialize(&self) -> Result<(), StoreError> {
        for folder in [self.sweeps_folder(), self.jobs_folder()] {
            fs::create_dir_all(&folder).io_context("create", &folder)?;
        }
        if !self.format_file().exists() {
            files::save_json(&self.format_file(), &FormatFile { format: FORMAT })?;
        }
        self.hide_from_git();
        Ok(())
    }

    /// Writes a `.gitignore` unless there is one, so that `git add -A` leaves the store out.
    fn hide_from_git(&self) {
        let path = self.root.join(".gitignore");
        if path.exists() {
            return;
        }
        let entries = list_folder(&self.root).unwrap_or_default();
        let belongs_to_store = |path: &PathBuf| TOP_LEVEL_NAMES.contains(&file_name(path));
        let patterns = if entries.iter().all(belongs_to_store) {
            "*\n".to_owned()
        } else {
            // The user's own files in this folder must stay visible.
            let names = TOP_LEVEL_NAMES.iter().chain(&[".gitignore"]);
            names.map(|name| format!("/{name}\n")).collect()
        };
        // The store may be read-only for this user.
        let _ = files::save_new(&path, patterns.as_bytes());
    }

    /// Whether the root has an `index` or `live` folder that orch did not create. orch deletes the
    /// contents of both, and creates them only after the format file. A folder with a sweep is a
    /// store even if its format file has been deleted.
    fn is_foreign_folder(&self) -> Result<bool, StoreError> {
        let has_reserved_name = self.index_folder().exists() || self.live_folder().exists();
        // The format file is checked again, since another process may have just created the store.
        Ok(has_reserved_name && !self.format_file().exists() && self.sweep_ids()?.is_empty())
    }

    /// The store's root folder, as an absolute path.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The folder that caches the digests of large inputs.
    pub fn digest_cache_folder(&self) -> PathBuf {
        self.root.join("digests")
    }

    pub(crate) fn index_folder(&self) -> PathBuf {
        self.root.join("index")
    }

    /// The folder of the files of running sweeps; see [`crate::Session`].
    pub(crate) fn live_folder(&self) -> PathBuf {
        self.root.join("live")
    }

    /// The folder of the copies of orch that Slurm jobs run, and of the links to those jobs' logs.
    pub fn executables_folder(&self) -> PathBuf {
        self.root.join("programs")
    }

    /// The folder that records which runs have been sent to W&B.
    pub fn wandb_folder(&self) -> PathBuf {
        self.root.join("wandb")
    }

    pub(crate) fn sweeps_folder(&self) -> PathBuf {
        self.root.join("sweeps")
    }

    fn jobs_folder(&self) -> PathBuf {
        self.root.join("jobs")
    }

    fn format_file(&self) -> PathBuf {
        self.root.join("format.json")
    }

    /// A job's folder.
    pub fn job(&self, id: JobId) -> JobFolder {
        JobFolder {
            path: self.jobs_folder().join(id.to_string()),
        }
    }

    /// The ids of all jobs that have a folder.
    pub fn job_ids(&self) -> Result<Vec<JobId>, StoreError> {
        let folders = list_folder(&self.jobs_folder())?;
        Ok(folders
            .iter()
            .filter_map(|path| file_name(path).parse().ok())
            .collect())
    }

    /// Returns the free bytes on the store's disk. Fails if they are too few to start a job.
    pub fn check_free_space(&self) -> Result<u64, StoreError> {
        self.require_free(RESERVED_BYTES)
    }

    /// Fails if the user's quota is exhausted. The check writes to the store's root, which a Slurm
    /// node must not do; a node uses [`crate::JobLock::check_quota`].
    pub fn check_quota(&self) -> Result<(), StoreError> {
        files::check_quota(&self.root)
    }

    /// Fails if the disk is completely full, so that recent writes may have failed.
    pub fn check_not_full(&self) -> Result<(), StoreError> {
        self.require_free(1).map(drop)
    }

    /// Fails if the store's file system does not support locks. The check leaves no file behind.
    pub fn check_locks(&self) -> Result<(), StoreError> {
        let folder = self.nearest_existing_folder();
        let file = tempfile::tempfile_in(folder).io_context("write into", folder)?;
        file.lock()
            .map_err(|cause| StoreError::lock(&self.root, cause))
    }

    /// Returns the free bytes. Fails if they are fewer than `required`, which is capped on a small disk.
    fn require_free(&self, required: u64) -> Result<u64, StoreError> {
        let disk = statvfs(self.nearest_existing_folder())
            .map_err(io::Error::from)
            .io_context("measure", &self.root)?;
        let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
        let free_bytes = bytes(disk.blocks_available());
        if free_bytes < required.min(bytes(disk.blocks()) / RESERVED_DIVISOR) {
            return Err(StoreError::DiskFull {
                root: self.root.clone(),
                free_bytes,
            });
        }
        Ok(free_bytes)
    }

    /// The root, or its nearest existing ancestor if the store has not been created yet.
    fn nearest_existing_folder(&self) -> &Path {
        let nearest = self.root.ancestors().find(|folder| folder.exists());
        nearest.unwrap_or(&self.root)
    }
}
