//! The id that each of our runs has in a project.

use std::fs::File;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Project, Snapshot};
use results::hash_key;
use store::{Store, StoreError, read_json};

const FILE: &str = "run.json";

/// What is known of one run in one project.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Random, since the server never takes a deleted run's id again.
    pub id: String,
    /// Whose project the server has put it in; `None` until then.
    pub entity: Option<String>,
    /// The time of the ending that the server has been told of.
    pub delivered: Option<f64>,
    /// The time of the ending that was last written to a file, and its id there.
    pub exported: Option<(f64, String)>,
    /// The rows that were sent to the server: their number and their digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent: Option<(usize, String)>,
}

impl Record {
    pub fn fresh() -> Self {
        Self {
            id: new_id(),
            entity: None,
            delivered: None,
            exported: None,
            sent: None,
        }
    }

    /// Whether the run's history begins with the rows that were sent.
    pub fn agrees_with(&self, run: &Snapshot) -> bool {
        self.sent
            .as_ref()
            .is_none_or(|(lines, digest)| run.history_digest(*lines).as_ref() == Some(digest))
    }

    /// Notes that the run's new rows are about to be appended to those that were sent.
    pub fn note_sending(&mut self, run: &Snapshot) {
        let lines = run.history.len();
        if self.sent.as_ref().is_some_and(|(sent, _)| *sent > lines) {
            return;
        }
        // Once the server has mixed two histories, it agrees with none: no digest is empty.
        let digest = run.history_digest(lines).filter(|_| self.agrees_with(run));
        self.sent = Some((lines, digest.unwrap_or_default()));
    }
}

pub fn new_id() -> String {
    format!("{:016x}", rand::random::<u64>())
}

/// The folder of a run's record. A run that went to the account's default entity keeps its record
/// when that entity is later named, or it would be uploaded twice.
fn folder_of(store: &Store, project: &Project, run: &Snapshot) -> Result<PathBuf, StoreError> {
    let folder = |project: &Project| {
        let name = blake3::hash(&[hash_key(project), run.key.clone()].concat()).to_hex();
        store.wandb_folder().join(&name[..32])
    };
    let own = folder(project);
    if project.entity.is_some() && !own.exists() {
        let unnamed = folder(&Project {
            entity: None,
            ..project.clone()
        });
        let record: Option<Record> = read_json(&unnamed.join(FILE))?;
        if record.is_some_and(|record| record.entity == project.entity) {
            return Ok(unnamed);
        }
    }
    Ok(own)
}

/// A record, and the sole right to change it and to send its run.
pub struct Entry {
    pub record: Record,
    /// What the file holds, if there is one.
    saved: Option<Record>,
    file: PathBuf,
    _lock: File,
}

impl Entry {
    /// `None` while another process holds it.
    pub fn open(
        store: &Store,
        project: &Project,
        run: &Snapshot,
    ) -> Result<Option<Self>, StoreError> {
        let folder = folder_of(store, project, run)?;
        let Some(lock) = store::try_lock_folder(&folder)? else {
            return Ok(None);
        };
        let file = folder.join(FILE);
        let saved: Option<Record> = read_json(&file)?;
        Ok(Some(Self {
            record: saved.clone().unwrap_or_else(Record::fresh),
            saved,
            file,
            _lock: lock,
        }))
    }

    /// Call it before the server hears of a new id, or a crash could leave two runs there.
    /// It waits for the disk only if the record has changed.
    pub fn save(&mut self) -> Result<(), StoreError> {
        if self.saved.as_ref() != Some(&self.record) {
            store::save_json(&self.file, &self.record)?;
        }
        let is_new = self.saved.replace(self.record.clone()).is_none();
        let ledger = self.file.ancestors().nth(2).filter(|_| is_new);
        ledger.map_or(Ok(()), store::sync)
    }
}
