//! The records in the store's `wandb` folder: each run's id in a project, and what has been sent.

use std::fs::File;
use std::path::PathBuf;

use results::hash_key;
use serde::{Deserialize, Serialize};
use store::{Store, StoreError, read_json};

use crate::{Project, RunData};

const RECORD_FILE: &str = "run.json";

/// The upload state of one run in one project.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunRecord {
    /// The W&B run id. It is random, because the server never accepts a deleted run's id again.
    pub id: String,
    /// The entity under which the server has created the run; `None` until then.
    pub entity: Option<String>,
    /// The time of the run's end, once that end has been uploaded.
    #[serde(rename = "delivered")]
    pub uploaded_end: Option<f64>,
    /// The time of the end that was last exported, and the run id in that offline file.
    pub exported: Option<(f64, String)>,
    /// The number and the digest of the history rows that were sent to the server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent: Option<(usize, String)>,
}

impl RunRecord {
    /// The record of a run that has a fresh id, and of which nothing has been sent.
    pub fn with_new_id() -> Self {
        Self {
            id: new_run_id(),
            entity: None,
            uploaded_end: None,
            exported: None,
            sent: None,
        }
    }

    /// Whether the run's history begins with the rows that were sent.
    pub fn is_prefix_of(&self, run: &RunData) -> bool {
        self.sent
            .as_ref()
            .is_none_or(|(lines, digest)| run.history_digest(*lines).as_ref() == Some(digest))
    }

    /// Records that the run's new rows are about to be appended to those already sent.
    pub fn record_sent_rows(&mut self, run: &RunData) {
        let lines = run.history.len();
        if self.sent.as_ref().is_some_and(|(sent, _)| *sent > lines) {
            return;
        }
        // If the server has rows of two different histories, the empty digest makes the record
        // match neither.
        let digest = run.history_digest(lines).filter(|_| self.is_prefix_of(run));
        self.sent = Some((lines, digest.unwrap_or_default()));
    }
}

pub fn new_run_id() -> String {
    format!("{:016x}", rand::random::<u64>())
}

/// The folder of a run's record. A run that was sent to the default entity keeps its record when
/// the user later names that entity, so that the run is not uploaded twice.
fn record_folder(store: &Store, project: &Project, run: &RunData) -> Result<PathBuf, StoreError> {
    let folder = |project: &Project| {
        let name = blake3::hash(&[hash_key(project), run.key.clone()].concat()).to_hex();
        store.wandb_folder().join(&name[..32])
    };
    let exact = folder(project);
    if project.entity.is_some() && !exact.exists() {
        let default_entity = folder(&Project {
            entity: None,
            ..project.clone()
        });
        let record: Option<RunRecord> = read_json(&default_entity.join(RECORD_FILE))?;
        if record.is_some_and(|record| record.entity == project.entity) {
            return Ok(default_entity);
        }
    }
    Ok(exact)
}

/// A run's record, locked so that only this process changes it and sends the run.
pub struct LockedRecord {
    pub record: RunRecord,
    /// The content of the file, if it exists.
    on_disk: Option<RunRecord>,
    file: PathBuf,
    _lock: File,
}

impl LockedRecord {
    /// Locks and reads a run's record, or starts a new one. Returns `None` if another process holds
    /// the lock.
    pub fn open(
        store: &Store,
        project: &Project,
        run: &RunData,
    ) -> Result<Option<Self>, StoreError> {
        let folder = record_folder(store, project, run)?;
        let Some(lock) = store::try_lock_folder(&folder)? else {
            return Ok(None);
        };
        let file = folder.join(RECORD_FILE);
        let on_disk: Option<RunRecord> = read_json(&file)?;
        Ok(Some(Self {
            record: on_disk.clone().unwrap_or_else(RunRecord::with_new_id),
            on_disk,
            file,
            _lock: lock,
        }))
    }

    /// Writes the record if it has changed. Call this before a new id is sent to the server, or a
    /// crash could leave a duplicate run there.
    pub fn save(&mut self) -> Result<(), StoreError> {
        if self.on_disk.as_ref() != Some(&self.record) {
            store::save_json(&self.file, &self.record)?;
        }
        let is_new = self.on_disk.replace(self.record.clone()).is_none();
        if is_new && let Some(wandb_folder) = self.file.ancestors().nth(2) {
            // The record's own folder is new too.
            store::sync(wandb_folder)?;
        }
        Ok(())
    }
}
