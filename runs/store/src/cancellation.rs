//! The record that the user has cancelled one job. A search reads it to let that trial lose.

use std::fs;
use std::path::PathBuf;

use crate::{IoContext, JobFolder, StoreError, files, replace_json};

impl JobFolder {
    /// Records that the user has cancelled this job, which may not have started yet.
    pub fn record_cancellation(&self) -> Result<(), StoreError> {
        fs::create_dir_all(&self.path).io_context("create", &self.path)?;
        replace_json(&self.cancellation_file(), &true)
    }

    /// Whether the job was cancelled, and no sweep has set out to try it again since.
    pub fn is_cancelled(&self) -> bool {
        self.cancellation_file().exists()
    }

    /// Forgets a cancellation, because the job is about to be tried again.
    pub fn clear_cancellation(&self) -> Result<(), StoreError> {
        files::remove(&self.cancellation_file())
    }

    fn cancellation_file(&self) -> PathBuf {
        self.path.join("cancelled.json")
    }
}
