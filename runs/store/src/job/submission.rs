//! The files of a job that has been submitted to Slurm.
//!
//! File locks may not be shared between a node and the login host, and a queued job has no process
//! to hold one. So the submission file takes the place of the job's lock until Slurm reports that
//! the task has ended.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{
    IoContext, JobFolder, JobLock, StoreError, SweepId, files, now, read_json, replace_json,
};

/// The file in a job's folder that receives the output of the batch script and of `slurmstepd`.
pub const SLURM_LOG: &str = "slurm.log";

/// A job's submission to Slurm. It names the only array task that may run the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    /// The sweep that submitted the job.
    pub sweep: SweepId,
    /// The uid of the user who submitted the job.
    pub user: u32,
    /// The cluster's `ClusterName`, if it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// The job array's name, which is unique and is chosen before `sbatch` is called.
    pub name: String,
    /// The task's index in the array.
    pub index: usize,
    /// The array's Slurm job id, once `sbatch` has returned it.
    pub array: Option<u64>,
    /// The number of the job's latest attempt at the time of submission.
    #[serde(rename = "after")]
    pub previous_attempt: u32,
    /// The time of submission, in seconds since the Unix epoch.
    #[serde(rename = "at")]
    pub submitted_at: f64,
}

/// The content of `slurm.json`.
#[derive(Serialize, Deserialize)]
struct StoredSubmission {
    /// The inode of the job's folder, so that the submission does not apply to a copy of the store.
    #[serde(rename = "folder")]
    folder_inode: u64,
    submission: Submission,
}

/// The content of `slurm.missing`: the first `squeue` listing without the job's task since the
/// job's last heartbeat.
#[derive(Serialize, Deserialize)]
struct MissingSince {
    /// The job array's name.
    name: String,
    /// The time of the listing, in seconds since the Unix epoch.
    since: f64,
    /// The content of the job's heartbeat file at that time.
    heartbeat: Option<String>,
}

impl JobFolder {
    fn submission_file(&self) -> PathBuf {
        self.path.join("slurm.json")
    }

    /// The end of the job's [`SLURM_LOG`].
    pub fn slurm_log_tail(&self) -> String {
        files::log_tail(&self.path.join(SLURM_LOG))
    }

    /// The job's current submission. Returns `None` if the job is done, or if this folder is a
    /// copy.
    pub fn submission(&self) -> Result<Option<Submission>, StoreError> {
        Ok(
            match read_json::<StoredSubmission>(&self.submission_file())? {
                Some(stored)
                    if !self.is_done() && stored.folder_inode == files::inode(&self.path)? =>
                {
                    Some(stored.submission)
                }
                _ => None,
            },
        )
    }

    /// Whether the job is submitted in the array called `name`. This is for use on a node, so it
    /// does not compare inodes, which a node may number differently.
    pub fn is_submitted_as(&self, name: &str) -> Result<bool, StoreError> {
        let stored = read_json::<StoredSubmission>(&self.submission_file())?;
        Ok(stored.is_some_and(|stored| stored.submission.name == name))
    }

    fn task_file(&self, name: &str) -> PathBuf {
        self.path.join(format!("slurm.{name}.task"))
    }

    /// The Slurm id of the task that runs the job for the array called `name`, once a task has
    /// started.
    pub fn assigned_task(&self, name: &str) -> Result<Option<String>, StoreError> {
        read_json(&self.task_file(name))
    }

    /// Assigns the job to the task `id`, and returns whether that task may run it. Another task may
    /// have come first, because `sbatch` can send its request twice. A requeued task keeps its id,
    /// and so keeps the job.
    pub fn assign_task(&self, name: &str, id: &str) -> Result<bool, StoreError> {
        let path = self.task_file(name);
        let saved = files::save_new(&path, &files::to_json(&id, &path)?);
        match self.assigned_task(name)? {
            Some(first) => Ok(first == id),
            None => saved.map(|()| false),
        }
    }

    fn heartbeat_file(&self) -> PathBuf {
        self.path.join("slurm.heartbeat")
    }

    /// Records that the job's task is alive. The file is rewritten in place, since a network file
    /// system shows new content sooner than a new file.
    pub fn write_heartbeat(&self) -> Result<(), StoreError> {
        let path = self.heartbeat_file();
        fs::write(&path, now().to_string()).io_context("write", &path)
    }

    fn missing_file(&self) -> PathBuf {
        self.path.join("slurm.missing")
    }

    /// Records that `squeue` did not list the job's task of the array `name` at the time
    /// `listed_at`. Returns for how many seconds the task has been missing, or `None` if its
    /// heartbeat has changed since the last call. Only the heartbeat's content is compared, so the
    /// node's clock does not matter.
    pub fn seconds_missing(&self, name: &str, listed_at: f64) -> Result<Option<f64>, StoreError> {
        let path = self.missing_file();
        let heartbeat_file = self.heartbeat_file();
        let heartbeat = files::if_present(fs::read_to_string(&heartbeat_file));
        let heartbeat = heartbeat.io_context("read", &heartbeat_file)?;
        // A record that a power cut has truncated only restarts the wait.
        let earlier = read_json::<MissingSince>(&path).ok().flatten();
        let seconds =
            match earlier.filter(|earlier| earlier.name == name && earlier.since <= listed_at) {
                Some(earlier) if earlier.heartbeat == heartbeat => {
                    return Ok(Some(listed_at - earlier.since));
                }
                Some(_) => None,
                None => Some(0.0),
            };
        let missing = MissingSince {
            name: name.to_owned(),
            since: listed_at,
            heartbeat,
        };
        replace_json(&path, &missing).map(|()| seconds)
    }

    /// Records that `squeue` lists the job's task.
    pub fn clear_missing(&self) -> Result<(), StoreError> {
        files::remove(&self.missing_file())
    }

    /// Writes the submission and syncs it to disk. Only the process that submits the job may call
    /// this.
    pub fn record_submission(&self, submission: Submission) -> Result<(), StoreError> {
        let stored = StoredSubmission {
            folder_inode: files::inode(&self.path)?,
            submission,
        };
        files::save_json(&self.submission_file(), &stored)
    }

    /// Revokes the job's submission. A task that starts later does nothing, and a running task
    /// kills its job.
    pub fn clear_submission(&self) -> Result<(), StoreError> {
        files::remove(&self.submission_file())
    }
}

impl JobLock {
    /// Records the submission of the job and releases the lock. Call this before `sbatch`.
    pub fn submit(self, submission: Submission) -> Result<(), StoreError> {
        files::remove(&self.folder.path.join(SLURM_LOG))?;
        self.folder.record_submission(submission)
    }
}
