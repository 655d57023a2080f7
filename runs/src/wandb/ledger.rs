//! The id that each of our runs has in a project.

use std::fs::{self, File};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Project, Snapshot};
use crate::{At, Store, StoreError, files, identity, read_json};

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
}

impl Record {
    pub fn fresh() -> Self {
        Self {
            id: new_id(),
            entity: None,
            delivered: None,
            exported: None,
        }
    }
}

pub fn new_id() -> String {
    format!("{:016x}", rand::random::<u64>())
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
        let name = blake3::hash(&[identity(project), run.key.clone()].concat()).to_hex();
        let folder = store.root().join("wandb").join(&name[..32]);
        let lock = fs::create_dir_all(&folder).and_then(|()| File::open(&folder));
        let lock = lock.at("create", &folder)?;
        if !files::got(lock.try_lock()).at("lock", &folder)? {
            return Ok(None);
        }
        let file = folder.join("run.json");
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
            files::save(&self.file, &files::json(&self.record, &self.file)?)?;
        }
        let is_new = self.saved.replace(self.record.clone()).is_none();
        let ledger = self.file.ancestors().nth(2).filter(|_| is_new);
        ledger.map_or(Ok(()), files::sync)
    }
}
