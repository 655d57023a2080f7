//! The paths of one attempt's files in its job's folder.

use std::path::{Path, PathBuf};

use crate::{StoreError, files, read_json, replace_json};

/// The files of one attempt: the output folder `attempt-N`, and orch's own `attempt-N.*` files
/// beside it, which the job cannot damage by clearing its output folder.
#[derive(Clone, Debug)]
pub struct AttemptFolder {
    /// The path `attempt-N`, without an extension.
    stem: PathBuf,
    /// The output folder: `stem`, or an earlier attempt's folder while this attempt resumes in it.
    pub(super) out: PathBuf,
}

impl AttemptFolder {
    pub(super) fn new(stem: PathBuf) -> Self {
        Self {
            out: stem.clone(),
            stem,
        }
    }

    /// The folder that the job writes its output to.
    pub fn out(&self) -> &Path {
        &self.out
    }

    /// The file with the job's standard output and standard error.
    pub fn log(&self) -> PathBuf {
        self.stem.with_extension("log")
    }

    /// The file to which a user's program appends its metrics as JSON lines (`ORCH_METRICS`).
    pub fn metrics(&self) -> PathBuf {
        self.stem.with_extension("metrics")
    }

    /// The file with a program's parameters (`ORCH_PARAMS`), or with a built-in stage's input.
    pub fn params(&self) -> PathBuf {
        self.stem.with_extension("params")
    }

    /// The file in which a built-in stage reports its progress.
    pub fn progress(&self) -> PathBuf {
        self.stem.with_extension("progress")
    }

    pub(super) fn record_file(&self) -> PathBuf {
        self.stem.with_extension("json")
    }

    fn stop_file(&self) -> PathBuf {
        self.stem.with_extension("stop")
    }

    /// Asks the attempt's runner to stop the job: gracefully, or immediately if `kill` is set.
    pub fn request_stop(&self, kill: bool) -> Result<(), StoreError> {
        let kill = kill || self.stop_requested() == Some(true);
        replace_json(&self.stop_file(), &kill)
    }

    /// `Some(kill)` once [`Self::request_stop`] has been called.
    pub fn stop_requested(&self) -> Option<bool> {
        read_json(&self.stop_file()).ok().flatten()
    }

    /// The end of the attempt's log; empty if there is no log.
    pub fn log_tail(&self) -> String {
        files::log_tail(&self.log())
    }
}
