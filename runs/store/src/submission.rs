//! The record of a job that has been handed to Slurm.
//!
//! A lock may not reach from a node to the login host, and a job that waits in the queue has no
//! process to hold one. So this file stands in for the lock, until Slurm says that the task is over.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    IoContext, JobFolder, JobLock, Store, StoreError, SweepId, files, now, read_json, replace_json,
};

/// The file in a job's folder that takes what its batch script and `slurmstepd` print.
pub const SLURM_LOG: &str = "slurm.log";

/// Which of Slurm's tasks may run a job. No other task does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    /// The sweep that submitted it.
    pub sweep: SweepId,
    /// Who did, as a uid.
    pub user: u32,
    /// The cluster's `ClusterName`, if it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// The name of its array, which is chosen before Slurm is asked.
    pub name: String,
    /// Its place in the array.
    pub index: usize,
    /// The array's id, if Slurm has been heard to accept it.
    pub array: Option<u64>,
    /// The job's latest attempt at the time.
    pub after: u32,
    /// See [`crate::now`].
    pub at: f64,
}

#[derive(Serialize, Deserialize)]
struct Filed {
    /// The inode of the job's folder. Slurm's task does not work in a copy of it.
    folder: u64,
    submission: Submission,
}

/// The first listing that lacked a submitted job, since its last sign of life.
#[derive(Serialize, Deserialize)]
struct Missing {
    /// The name of its array.
    name: String,
    /// The time of that listing.
    since: f64,
    /// What the job's heartbeat file held then.
    heartbeat: Option<String>,
}

pub(crate) fn inode(folder: &Path) -> Result<u64, StoreError> {
    Ok(folder.metadata().io_context("read", folder)?.ino())
}

impl Store {
    /// The folder for the copies of orch that submitted jobs run, and the links to their logs.
    pub fn executables_folder(&self) -> PathBuf {
        self.root().join("programs")
    }
}

impl JobFolder {
    fn submission_file(&self) -> PathBuf {
        self.path.join("slurm.json")
    }

    /// The end of what its batch script has printed.
    pub fn slurm_log_tail(&self) -> String {
        crate::job::tail(&self.path.join(SLURM_LOG))
    }

    /// Its submission, unless the job is done or this is a copy of the folder.
    pub fn submission(&self) -> Result<Option<Submission>, StoreError> {
        Ok(match read_json::<Filed>(&self.submission_file())? {
            Some(filed) if !self.is_done() && filed.folder == inode(&self.path)? => {
                Some(filed.submission)
            }
            _ => None,
        })
    }

    /// Whether a task of this array may run the job. A node may number its inodes in its own way.
    pub fn is_submitted_as(&self, name: &str) -> Result<bool, StoreError> {
        let filed = read_json::<Filed>(&self.submission_file())?;
        Ok(filed.is_some_and(|filed| filed.submission.name == name))
    }

    fn task_file(&self, name: &str) -> PathBuf {
        self.path.join(format!("slurm.{name}.task"))
    }

    /// The id of the one task that runs the job for this array, once a task has started.
    pub fn assigned_task(&self, name: &str) -> Result<Option<String>, StoreError> {
        read_json(&self.task_file(name))
    }

    /// Makes the task `id` that one, unless another came first: `sbatch` may have sent its request
    /// twice. A task that is requeued keeps its id, and so its right.
    pub fn assign_task(&self, name: &str, id: &str) -> Result<bool, StoreError> {
        let path = self.task_file(name);
        let made = files::save_new(&path, &files::json(&id, &path)?);
        match self.assigned_task(name)? {
            Some(first) => Ok(first == id),
            None => made.map(|()| false),
        }
    }

    fn heartbeat_file(&self) -> PathBuf {
        self.path.join("slurm.heartbeat")
    }

    /// Shows that the job's task is alive. The file is rewritten in place, since a network file
    /// system shows a new content sooner than a new name.
    pub fn write_heartbeat(&self) -> Result<(), StoreError> {
        let path = self.heartbeat_file();
        fs::write(&path, now().to_string()).io_context("write", &path)
    }

    fn missing_file(&self) -> PathBuf {
        self.path.join("slurm.missing")
    }

    /// Records that `squeue` lacked the job's task of the array `name` at the time `asked`. Returns
    /// for how long it has been missing, or `None` if its heartbeat has changed since the last call.
    /// Only the heartbeat's content is compared, so the node's clock does not matter.
    pub fn seconds_missing(&self, name: &str, asked: f64) -> Result<Option<f64>, StoreError> {
        let (path, heartbeat_file) = (self.missing_file(), self.heartbeat_file());
        let heartbeat = files::if_present(fs::read_to_string(&heartbeat_file));
        let heartbeat = heartbeat.io_context("read", &heartbeat_file)?;
        // A record that a power cut has torn only restarts the wait.
        let known = read_json::<Missing>(&path).ok().flatten();
        let seconds = match known.filter(|known| known.name == name && known.since <= asked) {
            Some(known) if known.heartbeat == heartbeat => return Ok(Some(asked - known.since)),
            Some(_) => None,
            None => Some(0.0),
        };
        let missing = Missing {
            name: name.to_owned(),
            since: asked,
            heartbeat,
        };
        replace_json(&path, &missing).map(|()| seconds)
    }

    /// Records that `squeue` lists the job's task.
    pub fn clear_missing(&self) -> Result<(), StoreError> {
        files::remove(&self.missing_file())
    }

    /// Writes the submission, and returns once the disk has it. Only its maker may do so.
    pub fn record_submission(&self, submission: Submission) -> Result<(), StoreError> {
        let (path, folder) = (self.submission_file(), inode(&self.path)?);
        files::save(&path, &files::json(&Filed { folder, submission }, &path)?)
    }

    /// Takes the job back from Slurm. A task that starts after this does nothing, and one that
    /// runs kills its job.
    pub fn clear_submission(&self) -> Result<(), StoreError> {
        files::remove(&self.submission_file())
    }
}

impl JobLock {
    /// Hands the job over to a task that is about to be submitted.
    pub fn submit(self, submission: Submission) -> Result<(), StoreError> {
        files::remove(&self.folder.path.join(SLURM_LOG))?;
        self.folder.record_submission(submission)
    }
}
