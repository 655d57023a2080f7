//! Decides what a trial without a result means for its search.
//!
//! A trial that has failed or was cancelled loses. One that was killed from outside says nothing
//! about its parameters, so it runs again. All of this is read from the store, so that it holds
//! after the coordinator is restarted too.

use std::collections::{HashMap, HashSet};

use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGKILL, SIGTERM};
use store::{Attempt, Cause, JobFolder, JobState, Store};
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
        JobState::Pending if folder.is_cancelled() => Ok(true),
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
    let trials = plan.tables().iter().flat_map(|table| &table.search.trials);
    let mut behind_trials: HashSet<&JobId> = trials.flat_map(|trial| trial.jobs.values()).collect();
    let mut killed = Vec::new();
    // A job comes after those that it needs.
    for (job, state) in plan.graph.jobs.iter().zip(states).rev() {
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
    Ok((1..MAX_KILLS).contains(&kills.count()) && !folder.is_cancelled())
}

/// Whether the attempt lost its node, or a signal of the kind that people and schedulers send has
/// ended the program or a child whose status its shell passed on.
fn was_killed(attempt: &Attempt) -> bool {
    let statuses = [SIGHUP, SIGINT, SIGKILL, SIGTERM].map(|signal| 128 + signal as i32);
    attempt.failure().is_some_and(|failure| {
        failure.cause == Cause::NodeFailure
            || failure.cause == Cause::Error && statuses.contains(&failure.exit_code())
    })
}
