//! A sweep's folder: its record, its plan and its log.

use std::path::PathBuf;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use sweeps::{Digest, Plan};

use crate::files::{self, file_name, list_folder};
use crate::{IoContext, Store, StoreError, checked_json, read_json};

const RECORD_FILE: &str = "sweep.json";
const PLAN_FILE: &str = "plan.json";
const FULL_PLAN_FILE: &str = "outcomes.json";

/// The id of a sweep, which is the id of its plan.
pub type SweepId = Digest;

/// The summary of a sweep, stored beside its plan so that sweeps can be listed without reading
/// their plans.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sweep {
    pub id: SweepId,
    /// The recipe's name.
    pub name: String,
    /// The recipe's absolute path.
    pub recipe: PathBuf,
    /// Whether the command line left the recipe as written: no `--only`, and no `--set` other than
    /// `+=`.
    pub own: bool,
    /// The number of runs in the sweep's plan.
    pub runs: usize,
    /// When the sweep was last started or resumed, in seconds since the Unix epoch.
    pub started: f64,
    /// Orders the starts of sweeps even if the clock is set back; see [`Store::next_sequence`].
    /// Records of older releases have 0.
    #[serde(default)]
    pub sequence: u64,
    /// The host on which the sweep was last started or resumed.
    pub host: String,
    /// The settings given in the recipe.
    pub settings: serde_json::Map<String, serde_json::Value>,
    /// The settings given by command-line flags on `host`.
    pub flags: serde_json::Map<String, serde_json::Value>,
}

impl Store {
    pub(crate) fn sweep_folder(&self, id: SweepId) -> PathBuf {
        self.sweeps_folder().join(id.to_string())
    }

    /// The file that receives the output of a detached sweep.
    pub fn sweep_log(&self, id: SweepId) -> PathBuf {
        self.sweep_folder(id).join("log")
    }

    /// The ids of all sweeps that have a folder.
    pub(crate) fn sweep_ids(&self) -> Result<Vec<SweepId>, StoreError> {
        let folders = list_folder(&self.sweeps_folder())?;
        Ok(folders
            .iter()
            .filter_map(|path| file_name(path).parse().ok())
            .collect())
    }

    fn read_sweep(&self, id: SweepId) -> Result<Option<Sweep>, StoreError> {
        read_json(&self.sweep_folder(id).join(RECORD_FILE))
    }

    /// Saves a sweep's record and plan, and creates the store if needed.
    pub fn save_sweep(&self, sweep: &Sweep, plan: &Plan) -> Result<(), StoreError> {
        let folder = self.sweep_folder(sweep.id);
        fs::create_dir_all(&folder).io_context("create", &folder)?;
        self.initialize()?;
        let plan_file = folder.join(PLAN_FILE);
        // A plan keeps its id when its input files move, so the stored paths may be out of date.
        let bytes = checked_json::encode(plan, &plan_file)?;
        if fs::read(&plan_file).ok().as_ref() != Some(&bytes) {
            files::save(&plan_file, &bytes)?;
            files::sync(&self.sweeps_folder())?;
        }
        files::save_json(&folder.join(RECORD_FILE), sweep)
    }

    /// All sweeps, the most recently started first.
    pub fn sweeps(&self) -> Result<Vec<Sweep>, StoreError> {
        let mut sweeps: Vec<Sweep> = Vec::new();
        for id in self.sweep_ids()? {
            sweeps.extend(self.read_sweep(id)?);
        }
        sweeps.sort_by(|a, b| (b.sequence.cmp(&a.sequence)).then(b.started.total_cmp(&a.started)));
        Ok(sweeps)
    }

    /// The [`Sweep::sequence`] of a sweep that starts now.
    pub fn next_sequence(&self) -> Result<u64, StoreError> {
        // Another sweep's damaged record must not prevent this sweep from starting.
        let ids = self.sweep_ids()?;
        let sweeps = ids.into_iter().filter_map(|id| self.read_sweep(id).ok()?);
        Ok(sweeps.map(|sweep| sweep.sequence).max().unwrap_or(0) + 1)
    }

    /// Reads a stored sweep's plan.
    pub fn plan(&self, id: SweepId) -> Result<Plan, StoreError> {
        let path = self.sweep_folder(id).join(PLAN_FILE);
        checked_json::read(&path)?
            .ok_or(io::ErrorKind::NotFound.into())
            .io_context("read", &path)
    }

    /// Saves the full plan, which has the jobs for every possible outcome of a sweep's searches.
    /// The plan of [`Self::save_sweep`] has only the outcomes that are decided so far.
    pub fn save_full_plan(&self, id: SweepId, plan: &Plan) -> Result<(), StoreError> {
        let folder = self.sweep_folder(id);
        fs::create_dir_all(&folder).io_context("create", &folder)?;
        let path = folder.join(FULL_PLAN_FILE);
        files::save(&path, &checked_json::encode(plan, &path)?)
    }

    /// Reads the plan of [`Self::save_full_plan`]. Returns `None` if the sweep has no search.
    pub fn full_plan(&self, id: SweepId) -> Result<Option<Plan>, StoreError> {
        checked_json::read(&self.sweep_folder(id).join(FULL_PLAN_FILE))
    }
}
