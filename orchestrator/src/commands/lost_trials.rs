//! Decides what a trial without a result means for its search.
//!
//! A trial that has failed or was cancelled loses. One that was killed from outside says nothing
//! about its parameters, so it runs again. All of this is read from the store, so that it holds
//! after the coordinator is restarted too.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGKILL, SIGTERM};
use runs::{At, Attempt, Cause, JobFolder, JobState, Store};
use sweeps::{Job, JobId, Plan};

/// A trial that is killed this many times in a row loses: it may be the cause, as when it takes
/// more memory than the machine has.
const MAX_KILLS: usize = 4;

/// Whether a job has no result to wait for, or needs a job that has none.
pub fn is_lost(store: &Store, jobs: &HashMap<JobId, &Job>, id: JobId) -> anyhow::Result<bool> {
    let folder = store.job(id);
    match folder.state()? {
        JobState::Done(_) | JobState::Running(_) => Ok(false),
        JobState::Failed(_) => Ok(!runs_again(&folder)?),
        JobState::Pending if cancellation(&folder).exists() => Ok(true),
        JobState::Pending => (jobs[&id].needs.values())
            .try_fold(false, |lost, &need| Ok(lost || is_lost(store, jobs, need)?)),
    }
}

/// The jobs behind the plan's trials that were killed and are to run again, each with the number of
/// the attempt that was killed. `states` are those of the plan's jobs.
pub fn killed(
    store: &Store,
    plan: &Plan,
    states: &[JobState],
) -> anyhow::Result<Vec<(JobId, u32)>> {
    let trials = plan.tables().iter().flat_map(|table| &table.trials);
    let mut behind_trials: HashSet<&JobId> = trials.flat_map(|trial| trial.jobs.values()).collect();
    let mut killed = Vec::new();
    // A job comes after those that it needs.
    for (job, state) in plan.jobs.iter().zip(states).rev() {
        if behind_trials.contains(&job.id) {
            behind_trials.extend(job.needs.values());
            if let JobState::Failed(attempt) = state
                && runs_again(&store.job(job.id))?
            {
                killed.push((job.id, attempt.number));
            }
        }
    }
    Ok(killed)
}

fn runs_again(folder: &JobFolder) -> anyhow::Result<bool> {
    let attempts = folder.attempts()?;
    let kills = attempts
        .iter()
        .rev()
        .take_while(|attempt| was_killed(attempt));
    Ok((1..MAX_KILLS).contains(&kills.count()) && !cancellation(folder).exists())
}

/// Whether a signal of the kind that people and schedulers send has ended the program, or a child
/// whose status its shell passed on.
fn was_killed(attempt: &Attempt) -> bool {
    let statuses = [SIGHUP, SIGINT, SIGKILL, SIGTERM].map(|signal| 128 + signal as i32);
    let failure = attempt.failure();
    failure.is_some_and(|failure| {
        failure.cause == Cause::Error && statuses.contains(&failure.exit_code())
    })
}

/// Records that the user has cancelled this job, which may not have started yet.
pub fn record_cancellation(folder: &JobFolder) -> anyhow::Result<()> {
    std::fs::create_dir_all(folder.path()).at("create", folder.path())?;
    Ok(runs::replace_json(&cancellation(folder), &true)?)
}

/// Forgets a cancellation, because the job is about to be tried again.
pub fn clear_cancellation(folder: &JobFolder) -> anyhow::Result<()> {
    let file = cancellation(folder);
    match std::fs::remove_file(&file) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => Ok(removed.at("delete", &file)?),
    }
}

fn cancellation(folder: &JobFolder) -> PathBuf {
    folder.path().join("cancelled.json")
}
