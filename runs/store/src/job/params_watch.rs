//! Uses inotify to check that a program opens `ORCH_PARAMS`, if that file is the only way in which
//! a parameter reaches the program.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use diagnostic::quoted_list;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use sweeps::Job;

use crate::{JobFolder, StoreError, read_json, replace_json};

/// Closing an inotify instance takes milliseconds, so a runner keeps one for all its jobs.
static INOTIFY: LazyLock<nix::Result<Inotify>> =
    LazyLock::new(|| Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC));

/// A watch on one attempt's `ORCH_PARAMS`. The watch is inactive, and the job is not checked, if
/// the job needs no check or the user's inotify limits are exhausted.
pub struct ParamsWatch(Option<(&'static Inotify, WatchDescriptor)>);

impl ParamsWatch {
    /// Starts watching `file`. Call this after the file has been written, and before the program
    /// starts.
    pub fn start(job: &Job, file: &Path) -> Self {
        if job.required_params().is_empty() && job.unpassed_params().is_empty() {
            return Self(None);
        }
        let watch = |inotify: &'static Inotify| {
            let flags = AddWatchFlags::IN_OPEN | AddWatchFlags::IN_ONESHOT;
            Some((inotify, inotify.add_watch(file, flags).ok()?))
        };
        Self(INOTIFY.as_ref().ok().and_then(watch))
    }

    /// Records whether the program has opened the file. Returns an error message for the job if the
    /// job has required parameters and the file was never opened.
    pub fn finish(self, job: &Job, folder: &JobFolder) -> Result<Option<String>, StoreError> {
        let Some((inotify, watch)) = self.0 else {
            return Ok(None);
        };
        // Reading fails with EAGAIN if there is no event.
        let events = inotify.read_events().unwrap_or_default();
        let opened_now = events
            .iter()
            .any(|event| event.wd == watch && event.mask.contains(AddWatchFlags::IN_OPEN));
        // A resumed program may read its parameters from its checkpoint.
        let opened = opened_now || has_opened_params(folder) == Some(true);
        replace_json(&record_file(folder), &opened)?;
        if opened || job.required_params().is_empty() {
            return Ok(None);
        }
        Ok(Some(format!(
            "{} never reached the program: add `{{{{{}}}}}` to `run`, or read the file ORCH_PARAMS",
            quoted_list(job.required_params()),
            job.required_params()[0]
        )))
    }
}

impl Drop for ParamsWatch {
    fn drop(&mut self) {
        if let Some((inotify, watch)) = self.0 {
            // This fails if the watch has fired, and so has removed itself.
            let _ = inotify.rm_watch(watch);
        }
    }
}

/// Whether any attempt of a job has opened `ORCH_PARAMS`. `None` if none was watched.
pub fn has_opened_params(folder: &JobFolder) -> Option<bool> {
    read_json(&record_file(folder)).ok().flatten()
}

/// The file that records whether the job has opened `ORCH_PARAMS`.
fn record_file(folder: &JobFolder) -> PathBuf {
    folder.path().join("params-opened.json")
}
