//! The store's root folder, and the sweeps that it holds.

use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::sys::statvfs::statvfs;
use serde::{Deserialize, Serialize};
use sweeps::{Digest, JobId, Plan};

use crate::files::{self, entries, name_of};
use crate::{IoContext, JobFolder, StoreError, checked_json, read_json};

/// The version of the layout and of every file in it.
pub const FORMAT: u64 = 1;

/// The room that is kept for running jobs to save and commit in: this many bytes or, on a small
/// disk, one part in [`RESERVED_PART`].
const RESERVED_BYTES: u64 = 256 << 20;
const RESERVED_PART: u64 = 50;

/// The file of a plan with searches, in its sweep's folder.
const OUTCOMES: &str = "outcomes.json";

/// The files and folders at the top of a store.
const LAYOUT: [&str; 8] = [
    "format.json",
    "sweeps",
    "jobs",
    "live",
    "programs",
    "wandb",
    "index",
    "digests",
];

/// A plan's id.
pub type SweepId = Digest;

#[derive(Serialize, Deserialize)]
struct Format {
    format: u64,
}

/// What is kept beside a plan, so that sweeps can be listed without reading their plans.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sweep {
    /// The plan's id.
    pub id: SweepId,
    /// The recipe's name.
    pub name: String,
    /// The recipe's absolute path.
    pub recipe: PathBuf,
    /// Whether it was planned without `--set` or `--only`.
    pub own: bool,
    /// How many runs it has.
    pub runs: usize,
    /// When it was last started or resumed; see [`crate::now`].
    pub started: f64,
    /// Orders the starts within the store, even if the clock is set back; see
    /// [`Store::next_sequence`]. Older entries have none, and come first.
    #[serde(default)]
    pub sequence: u64,
    /// Where that was.
    pub host: String,
    /// The settings that the recipe held.
    pub settings: serde_json::Map<String, serde_json::Value>,
    /// The settings that flags gave on that host.
    pub flags: serde_json::Map<String, serde_json::Value>,
}

/// A folder of plans and results.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// The store at `root`. One that does not exist reads as empty, and is not made.
    pub fn open(root: &Path) -> Result<Self, StoreError> {
        let store = Self {
            root: std::path::absolute(root).io_context("find", root)?,
        };
        match read_json(&store.format_file())? {
            Some(Format { format }) if format > FORMAT => Err(StoreError::Newer {
                path: root.into(),
                found: format,
            }),
            // These two are ours to delete, and are never made before the format file.
            None if [store.index_folder(), store.live_folder()]
                .iter()
                .any(|ours| ours.exists())
                && !store.format_file().exists()
                && !store.has_sweep()? =>
            {
                Err(StoreError::Foreign { path: root.into() })
            }
            Some(_) => {
                store.hide_from_git();
                Ok(store)
            }
            None => Ok(store),
        }
    }

    /// Writes a `.gitignore` unless there is one, so that `git add -A` leaves the store out.
    fn hide_from_git(&self) {
        let path = self.root.join(".gitignore");
        if path.exists() {
            return;
        }
        let found = entries(&self.root).unwrap_or_default();
        let is_own = |path: &PathBuf| LAYOUT.contains(&name_of(path));
        let patterns = if found.iter().all(is_own) {
            "*\n".to_owned()
        } else {
            // The user's own files in this folder must stay visible.
            let names = LAYOUT.iter().chain(&[".gitignore"]);
            names.map(|name| format!("/{name}\n")).collect()
        };
        // A store that this user may only read is still of use.
        let _ = files::save_new(&path, patterns.as_bytes());
    }

    /// Whether it holds a sweep's folder, which shows it to be a store even without its format file.
    fn has_sweep(&self) -> Result<bool, StoreError> {
        let folders = entries(&self.root.join("sweeps"))?;
        Ok(folders
            .iter()
            .any(|folder| name_of(folder).parse::<SweepId>().is_ok()))
    }

    /// The folder itself.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The folder that remembers the digests of large inputs.
    pub fn digest_cache_folder(&self) -> PathBuf {
        self.root.join("digests")
    }

    pub(crate) fn index_folder(&self) -> PathBuf {
        self.root.join("index")
    }

    fn format_file(&self) -> PathBuf {
        self.root.join("format.json")
    }

    pub(crate) fn sweep_folder(&self, id: SweepId) -> PathBuf {
        self.root.join(format!("sweeps/{id}"))
    }

    /// Where a detached sweep writes what it would have shown.
    pub fn sweep_log(&self, id: SweepId) -> PathBuf {
        self.sweep_folder(id).join("log")
    }

    /// A job's folder.
    pub fn job(&self, id: JobId) -> JobFolder {
        JobFolder {
            path: self.root.join(format!("jobs/{id}")),
        }
    }

    /// Every job that was ever claimed.
    pub fn job_ids(&self) -> Result<Vec<JobId>, StoreError> {
        let folders = entries(&self.root.join("jobs"))?;
        Ok(folders
            .iter()
            .filter_map(|path| name_of(path).parse().ok())
            .collect())
    }

    /// Keeps a plan and its entry, making the store if this is its first.
    pub fn save(&self, sweep: &Sweep, plan: &Plan) -> Result<(), StoreError> {
        let folder = self.sweep_folder(sweep.id);
        for folder in [&folder, &self.root.join("jobs")] {
            fs::create_dir_all(folder).io_context("create", folder)?;
        }
        let (format, plan_file) = (self.format_file(), folder.join("plan.json"));
        if !format.exists() {
            files::save(&format, &files::json(&Format { format: FORMAT }, &format)?)?;
        }
        self.hide_from_git();
        // One id can come with other paths, after the data has moved.
        let bytes = checked_json::encode(plan, &plan_file)?;
        if fs::read(&plan_file).ok().as_ref() != Some(&bytes) {
            files::save(&plan_file, &bytes)?;
            files::sync(&self.root.join("sweeps"))?;
        }
        let entry = folder.join("sweep.json");
        files::save(&entry, &files::json(sweep, &entry)?)
    }

    /// Every sweep, the one that was started last first.
    pub fn sweeps(&self) -> Result<Vec<Sweep>, StoreError> {
        let mut sweeps: Vec<Sweep> = Vec::new();
        for folder in entries(&self.root.join("sweeps"))? {
            if name_of(&folder).parse::<SweepId>().is_ok() {
                sweeps.extend(read_json(&folder.join("sweep.json"))?);
            }
        }
        sweeps.sort_by(|a, b| (b.sequence.cmp(&a.sequence)).then(b.started.total_cmp(&a.started)));
        Ok(sweeps)
    }

    /// The [`Sweep::sequence`] of a sweep that starts now.
    pub fn next_sequence(&self) -> Result<u64, StoreError> {
        // Another sweep's damaged entry is no reason to refuse this one.
        let entry = |folder: &PathBuf| read_json::<Sweep>(&folder.join("sweep.json")).ok()?;
        let folders = entries(&self.root.join("sweeps"))?;
        let sequences = folders.iter().filter_map(entry).map(|sweep| sweep.sequence);
        Ok(sequences.max().unwrap_or(0) + 1)
    }

    /// The plan of one of [`Self::sweeps`].
    pub fn plan(&self, id: SweepId) -> Result<Plan, StoreError> {
        let path = self.sweep_folder(id).join("plan.json");
        checked_json::read(&path)?
            .ok_or(io::ErrorKind::NotFound.into())
            .io_context("read", &path)
    }

    /// Keeps every outcome of a sweep's searches, beside the plan that has been made of them.
    pub fn save_outcomes(&self, id: SweepId, whole: &Plan) -> Result<(), StoreError> {
        let folder = self.sweep_folder(id);
        fs::create_dir_all(&folder).io_context("create", &folder)?;
        let path = folder.join(OUTCOMES);
        files::save(&path, &checked_json::encode(whole, &path)?)
    }

    /// What [`Self::save_outcomes`] has kept, if the sweep has a search.
    pub fn outcomes(&self, id: SweepId) -> Result<Option<Plan>, StoreError> {
        checked_json::read(&self.sweep_folder(id).join(OUTCOMES))
    }

    /// The bytes that are free. Fails if they are so few that no job should start.
    pub fn check_free_space(&self) -> Result<u64, StoreError> {
        self.require_free(RESERVED_BYTES)
    }

    /// Fails if the user's quota is used up. It writes in the store, which Slurm's nodes must not.
    pub fn check_quota(&self) -> Result<(), StoreError> {
        files::check_quota(&self.root)
    }

    /// Fails if the disk is so full that writes may have been refused.
    pub fn check_not_full(&self) -> Result<(), StoreError> {
        self.require_free(1).map(drop)
    }

    fn require_free(&self, wanted: u64) -> Result<u64, StoreError> {
        let nearest = self.root.ancestors().find(|folder| folder.exists());
        let disk = statvfs(nearest.unwrap_or(&self.root))
            .map_err(io::Error::from)
            .io_context("measure", &self.root)?;
        let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
        let free = bytes(disk.blocks_available());
        if free < wanted.min(bytes(disk.blocks()) / RESERVED_PART) {
            return Err(StoreError::Full {
                path: self.root.clone(),
                free,
            });
        }
        Ok(free)
    }
}
