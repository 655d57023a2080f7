//! Finds the running coordinators of a sweep, and defines what other terminals can ask of them.

use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use store::{SessionHandle, Store, SweepId};
use sweeps::{JobId, Plan};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A request to a running coordinator, sent with [`SessionHandle::send`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Stop the sweep. With `kill`, jobs get no time to save.
    Cancel {
        #[serde(rename = "at_once")]
        kill: bool,
    },
    /// Stop one job.
    CancelJob(JobId),
    /// Run one failed or cancelled job again, or all of them.
    Retry(Option<JobId>),
    /// Let the sweep start jobs on another GPU.
    #[serde(rename = "add_card")]
    AddGpu { uuid: String },
    /// Start no more jobs on a GPU. With `evict`, also stop its running jobs.
    #[serde(rename = "remove_card")]
    RemoveGpu { uuid: String, evict: bool },
}

/// The running coordinators of a sweep, and of any sweep that includes it.
pub fn sessions_of(store: &Store, sweep: SweepId) -> anyhow::Result<Vec<SessionHandle>> {
    let mut sessions = store.sessions()?;
    sessions.retain(|session| is_part_of(store, sweep, session.sweep));
    Ok(sessions)
}

/// Whether the sweep `whole` is the sweep `part`, or includes it.
pub fn is_part_of(store: &Store, part: SweepId, whole: SweepId) -> bool {
    part == whole
        || store
            .plan(whole)
            .is_ok_and(|plan| included_sweeps(&plan).contains(&part))
}

/// The sweeps of the recipes that a plan includes, directly or not.
pub fn included_sweeps(plan: &Plan) -> Vec<SweepId> {
    let mut sweeps = Vec::new();
    for part in &plan.parts {
        sweeps.push(part.id());
        sweeps.extend(included_sweeps(part));
    }
    sweeps
}

/// Polls until another process has made `condition` true. Returns `false` after `timeout`.
pub fn wait_until(
    timeout: Duration,
    mut condition: impl FnMut() -> anyhow::Result<bool>,
) -> anyhow::Result<bool> {
    let started = Instant::now();
    while !condition()? {
        if started.elapsed() >= timeout {
            return Ok(false);
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(true)
}
