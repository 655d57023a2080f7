//! Uploads all the runs of a sweep, and decides when to retry after an error.

use std::collections::HashSet;
use std::time::Duration;

use diagnostic::UsageError;

use crate::upload::Uploader;
use crate::{ApiKey, Client, Project, SendStatus, SweepRuns, UploadError};

/// The longest wait between two tries, unless the server asks for a longer one.
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// After this many internal server errors in a row, a pass assumes that the whole server is down.
const MAX_INTERNAL_ERRORS: usize = 5;
/// [`SweepUpload::sync`] gives up after this many failed passes in a row.
const MAX_SYNC_TRIES: u32 = 5;
/// [`SweepUpload::sync`] gives up if the server asks for a longer wait than this.
const MAX_SYNC_WAIT: Duration = Duration::from_secs(300);

/// The upload of one sweep, made in passes over its runs.
pub struct SweepUpload {
    runs: SweepRuns,
    pub(crate) uploader: Uploader,
    /// The keys of the runs of which something has been sent.
    sent: HashSet<Vec<u8>>,
    /// A message for each run that the server has rejected.
    rejections: Vec<String>,
    busy_runs: usize,
    /// How many passes have failed since a run was last sent.
    pub(crate) failures: u32,
}

impl SweepUpload {
    /// Fails if there is no API key, or if a proxy variable is invalid. With `verify`, a run that
    /// was uploaded before is sent again if the server has lost it.
    pub fn new(runs: SweepRuns, project: &Project, verify: bool) -> Result<Self, UsageError> {
        let key = ApiKey::find(project)?;
        let client = Client::new(project.clone(), key).map_err(UsageError::from_error)?;
        Ok(Self {
            uploader: Uploader::new(runs.store().clone(), client, verify),
            runs,
            sent: HashSet::new(),
            rejections: Vec::new(),
            busy_runs: 0,
            failures: 0,
        })
    }

    /// Uploads everything that the server lacks, with a few retries. `on_retry` is called with the
    /// error and the wait before each retry.
    pub fn sync(&mut self, on_retry: impl Fn(&anyhow::Error, Duration)) -> anyhow::Result<()> {
        while let Err(error) = self.pass(&|| ()) {
            match self.retry_delay(&error) {
                Some(delay) if self.failures < MAX_SYNC_TRIES && delay <= MAX_SYNC_WAIT => {
                    on_retry(&error, delay);
                    std::thread::sleep(delay);
                }
                _ => return Err(error),
            }
        }
        Ok(())
    }

    /// The number of runs of which something has been sent.
    pub fn sent_runs(&self) -> usize {
        self.sent.len()
    }

    /// The number of runs that the last pass skipped because another process was sending them.
    pub fn busy_runs(&self) -> usize {
        self.busy_runs
    }

    /// Fails, naming each run, if the server has rejected any.
    pub fn check_rejections(&self) -> anyhow::Result<()> {
        anyhow::ensure!(self.rejections.is_empty(), self.rejections.join("\n"));
        Ok(())
    }

    /// Sends what is new of each run, and stops at the first error that concerns more than one run.
    /// `on_progress` is called when a run is first sent, and when a successful run is complete.
    pub(crate) fn pass(&mut self, on_progress: &dyn Fn()) -> anyhow::Result<()> {
        self.busy_runs = 0;
        let mut deferred_error = None;
        let mut errors_in_a_row = 0;
        self.runs.visit(|run| match self.uploader.send(run) {
            Ok(SendStatus::Busy) => {
                self.busy_runs += 1;
                Ok(false)
            }
            Ok(status) => {
                errors_in_a_row = 0;
                let is_first_send = status == SendStatus::Sent && self.sent.insert(run.key.clone());
                if is_first_send || run.has_succeeded() {
                    self.failures = 0;
                    on_progress();
                }
                Ok(run.has_succeeded())
            }
            Err(
                error @ (UploadError::Rejected(_)
                | UploadError::Deleted(_)
                | UploadError::Conflict(_)),
            ) => {
                self.rejections.push(format!("{}: {error}", run.name));
                Ok(true)
            }
            Err(error @ UploadError::Internal(_)) if errors_in_a_row < MAX_INTERNAL_ERRORS => {
                errors_in_a_row += 1;
                deferred_error = Some(error);
                Ok(false)
            }
            Err(error) => Err(error.into()),
        })?;
        if let Some(error) = deferred_error {
            return Err(error.into());
        }
        self.failures = 0;
        Ok(())
    }

    /// Counts a failed pass, and returns the wait before the next. `None` if retrying cannot help.
    pub(crate) fn retry_delay(&mut self, error: &anyhow::Error) -> Option<Duration> {
        self.failures += 1;
        let backoff = Duration::from_millis(250 << self.failures.min(10)).min(MAX_BACKOFF);
        match error.downcast_ref() {
            Some(UploadError::Transient(_, requested)) => {
                Some(requested.unwrap_or_default().max(backoff))
            }
            Some(UploadError::Internal(_)) => Some(backoff),
            _ => None,
        }
    }
}
