//! A job's lock, and the writes that require it: starting an attempt and committing its outcome.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use super::{StoredResult, metrics_digest, output};
use crate::files::{self, if_present};
use crate::{Attempt, AttemptFolder, IoContext, JobFolder, StartMode, StoreError, replace_json};

impl JobFolder {
    /// Locks the job for this process. Returns `None` if another process holds the lock.
    pub fn try_lock(&self) -> Result<Option<JobLock>, StoreError> {
        let Some(file) = files::try_lock_folder(&self.path)? else {
            return Ok(None);
        };
        // `gc` may have deleted the folder between the opening and the locking.
        let locked = file.metadata().io_context("read", &self.path)?;
        let current = if_present(self.path.metadata()).io_context("read", &self.path)?;
        if current.is_none_or(|current| current.ino() != locked.ino()) {
            return Ok(None);
        }
        Ok(Some(JobLock {
            folder: self.clone(),
            _lock: file,
        }))
    }
}

/// The exclusive right to run a job and to write to its folder. The lock is released on drop, or
/// when the process dies.
#[derive(Debug)]
pub struct JobLock {
    pub(super) folder: JobFolder,
    _lock: File,
}

impl JobLock {
    /// Records the start of an attempt, and creates its folders and, for a user's program, its
    /// metrics file.
    pub fn begin(&self, attempt: &Attempt) -> Result<AttemptFolder, StoreError> {
        let mut files = self.folder.attempt(attempt.number);
        replace_json(&files.record_file(), attempt)?;
        if let Some(StartMode::Continued { .. }) = attempt.start {
            if let Some(out) = self.folder.current_output(attempt.number)? {
                files.out = out;
            }
            self.inherit_metrics(attempt.number)?;
        } else {
            // A power cut can lose an attempt's record, so that its number is reused and its output
            // folder already exists.
            files::remove(files.out())?;
        }
        if attempt.start == Some(StartMode::Fresh) {
            fs::write(files.metrics(), "").io_context("write", &files.metrics())?;
        }
        for folder in [files.out(), &self.folder.checkpoints()] {
            // If the program has replaced a folder with a file or a link, that is left as it is.
            if folder.symlink_metadata().is_err() {
                fs::create_dir_all(folder).io_context("create", folder)?;
            }
        }
        Ok(files)
    }

    /// Records how an attempt ended. A success is synced to disk together with its output before
    /// this returns, and can never be replaced.
    pub fn commit(&self, attempt: &Attempt) -> Result<(), StoreError> {
        let files = self.folder.attempt(attempt.number);
        if attempt.success().is_none() {
            return replace_json(&files.record_file(), attempt);
        }
        self.rename_output(attempt.number)?;
        output::checksum_and_sync(&files)?;
        let stored = StoredResult {
            metrics_digest: metrics_digest(attempt),
            attempt: attempt.clone(),
        };
        let result = self.folder.result_file();
        files::save_new(&result, &files::to_json(&stored, &result)?)?;
        self.folder.path.parent().map_or(Ok(()), files::sync)
    }

    /// Fails if the user's quota is exhausted, which the disk's free space does not show.
    pub fn check_quota(&self) -> Result<(), StoreError> {
        files::check_quota(&self.folder.path)
    }

    /// Deletes the job's checkpoints.
    pub fn discard_checkpoints(&self) -> Result<(), StoreError> {
        files::remove(&self.folder.checkpoints())
    }
}
