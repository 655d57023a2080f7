//! Starts and ends the W&B upload that accompanies a sweep, and prints its messages.

use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal, signal};
use store::{Store, Sweep};
use wandb::{BackgroundThread, Event, Mode, ModeSetting, Project, SweepRuns};

use super::{configured_project, export_message, not_online_message, sent_message};
use crate::REPORTER;

use crate::names::short;
use crate::output::say;
use crate::settings::Settings;

/// The longest that an interrupted sweep waits for its upload.
const INTERRUPTED_TIMEOUT: Duration = Duration::from_secs(5);

/// A sweep's upload to W&B or, in offline mode, its export. It does nothing if the sweep does not
/// use W&B. Dropping it waits for the last pass over the runs.
pub struct BackgroundSync {
    /// What to send and where, until [`Self::start`] takes it.
    pending: Option<(SweepRuns, Project, Mode)>,
    thread: Option<BackgroundThread>,
    /// The longest wait on drop.
    timeout: Duration,
    /// How the user can complete an upload that has failed.
    catch_up_advice: String,
}

impl BackgroundSync {
    /// Checks the W&B settings, so that a wrong one is reported before any job runs.
    pub fn new(settings: &Settings, store: &Store, sweep: &Sweep) -> anyhow::Result<Self> {
        let mut pending = None;
        if let Some(project) = configured_project(settings)? {
            let setting = ModeSetting::find(&sweep.recipe)?;
            if setting.mode != Mode::Online {
                say(&format!("W&B: {}", not_online_message(&setting)));
            }
            pending = Some((
                SweepRuns::new(store, sweep.id, REPORTER),
                project,
                setting.mode,
            ));
        }
        Ok(Self {
            pending,
            thread: None,
            timeout: Duration::MAX,
            catch_up_advice: format!("`orch wandb sync {}` catches up", short(sweep.id)),
        })
    }

    /// Starts the upload, once the sweep has been saved in the store. Later calls do nothing.
    pub fn start(&mut self) {
        let Some((runs, project, mode)) = self.pending.take() else {
            return;
        };
        let project_name = project.name.clone();
        let advice = self.catch_up_advice.clone();
        let on_event = move |event| {
            say(&format!(
                "W&B: {}",
                event_message(event, &project_name, &advice)
            ))
        };
        let started = match mode {
            Mode::Online => BackgroundThread::upload(runs, project, on_event),
            Mode::Offline => BackgroundThread::export(runs, project, on_event),
            Mode::Disabled => return,
        };
        match started {
            Ok(thread) => self.thread = Some(thread),
            Err(error) => say(&format!(
                "W&B: cannot start the upload: {error}; {}",
                self.catch_up_advice
            )),
        }
    }

    /// Limits the wait on drop to a few seconds, because the sweep has been interrupted.
    pub fn interrupt(&mut self) {
        self.timeout = INTERRUPTED_TIMEOUT;
    }
}

impl Drop for BackgroundSync {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else {
            return;
        };
        // No job is left to stop in order, so a signal may end the process during the wait.
        for number in [Signal::SIGINT, Signal::SIGTERM] {
            // SAFETY: restoring the default action installs no handler.
            let _ = unsafe { signal(number, SigHandler::SigDfl) };
        }
        if !thread.finish(self.timeout) {
            say(&format!(
                "W&B: the upload is not complete; {}",
                self.catch_up_advice
            ));
        }
    }
}

/// The message for an upload event. `catch_up_advice` follows the error of a failed upload.
fn event_message(event: Event, project_name: &str, catch_up_advice: &str) -> String {
    match event {
        Event::Retrying(error) => {
            format!("{error}; the jobs go on, and the upload will be retried")
        }
        Event::Uploaded(Ok(count)) => sent_message(count, project_name),
        Event::Uploaded(Err(error)) => {
            format!("{error:#}\nW&B: the store has every result; {catch_up_advice}")
        }
        Event::Exported(out, Ok(counts)) => export_message(counts, &out),
        Event::Exported(_, Err(error)) => format!("{error:#}"),
    }
}
