//! Scores a search's trials, and decides what a trial without a result means.
//!
//! A trial that has failed or was cancelled loses. A trial that was killed from outside says nothing
//! about its parameters, so it runs again. All of this is read from the store, so it also holds
//! after a restart of the coordinator.

use std::collections::{HashMap, HashSet};

use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGKILL, SIGTERM};
use results::{Reporter, hash_key, run_metrics};
use store::{Attempt, FailureCause, JobFolder, JobState, Store};
use sweeps::{JobId, Plan, Run};

/// A trial that is killed this many times in a row loses. It may itself be the cause, as when it
/// takes more memory than the machine has.
const MAX_KILLS: usize = 4;

/// Reads the scores of trials from the store, each finished trial only once.
pub struct TrialScorer {
    store: Store,
    reporter: &'static dyn Reporter,
    /// The jobs that each job of any outcome needs.
    needs: HashMap<JobId, Vec<JobId>>,
    /// The scores of the trials that have succeeded, by their jobs, evaluation and metric.
    scores: HashMap<Vec<u8>, f64>,
}

impl TrialScorer {
    pub fn new(store: Store, outcomes: &Plan, reporter: &'static dyn Reporter) -> Self {
        let jobs = outcomes.graph.jobs.iter();
        Self {
            store,
            reporter,
            needs: jobs
                .map(|job| (job.id, job.needs.values().copied().collect()))
                .collect(),
            scores: HashMap::new(),
        }
    }

    /// The plan as far as its searches are decided. The `unsettled` jobs may still be tried again,
    /// so a failure of theirs does not count yet.
    pub fn decide(&mut self, outcomes: &Plan, unsettled: &HashSet<JobId>) -> anyhow::Result<Plan> {
        outcomes.decide(&mut |run, metric| self.score(run, metric, unsettled))
    }

    /// A trial's value of a metric: `None` while it may still come, and NaN if it never will.
    fn score(
        &mut self,
        run: &Run,
        metric: &str,
        unsettled: &HashSet<JobId>,
    ) -> anyhow::Result<Option<f64>> {
        let key = hash_key(&(&run.jobs, &run.evaluation, metric));
        if let Some(&score) = self.scores.get(&key) {
            return Ok(Some(score));
        }
        let mut successes = Vec::new();
        for (role, &job) in &run.jobs {
            if let Some(success) = self.store.job(job).success()? {
                successes.push((role.as_ref(), success));
            } else if self.will_not_succeed(job, unsettled)? {
                return Ok(Some(f64::NAN));
            }
        }
        if successes.len() < run.jobs.len() {
            return Ok(None);
        }
        let results: results::JobResults<'_> = successes
            .iter()
            .map(|(role, success)| (*role, success))
            .collect();
        let metrics = run_metrics(self.reporter, run, &results, &self.store)?;
        let score = metrics.get(metric).copied().flatten().unwrap_or(f64::NAN);
        self.scores.insert(key, score);
        Ok(Some(score))
    }

    /// Whether a job has failed for good, was cancelled, or needs such a job.
    fn will_not_succeed(&self, job: JobId, unsettled: &HashSet<JobId>) -> anyhow::Result<bool> {
        if unsettled.contains(&job) {
            return Ok(false);
        }
        let folder = self.store.job(job);
        match folder.state()? {
            JobState::Done(_) | JobState::Running(_) => Ok(false),
            JobState::Failed(_) => Ok(!should_run_again(&folder)?),
            JobState::Pending if folder.is_cancelled() => Ok(true),
            JobState::Pending => {
                for &need in &self.needs[&job] {
                    if self.will_not_succeed(need, unsettled)? {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
        }
    }
}

/// The settled jobs behind the plan's trials that were killed and should run again, each with the
/// number of the killed attempt.
pub fn killed_jobs(
    store: &Store,
    plan: &Plan,
    unsettled: &HashSet<JobId>,
) -> anyhow::Result<Vec<(JobId, u32)>> {
    let trials = plan.tables().iter().flat_map(|table| &table.search.trials);
    let mut behind_trials: HashSet<&JobId> = trials.flat_map(|trial| trial.jobs.values()).collect();
    let mut killed = Vec::new();
    // In reverse order, a job is seen before the jobs that it needs.
    for job in plan.graph.jobs.iter().rev() {
        if !behind_trials.contains(&job.id) {
            continue;
        }
        behind_trials.extend(job.needs.values());
        let folder = store.job(job.id);
        if !unsettled.contains(&job.id)
            && !folder.is_done()
            && let JobState::Failed(attempt) = folder.state()?
            && should_run_again(&folder)?
        {
            killed.push((job.id, attempt.number));
        }
    }
    Ok(killed)
}

/// Whether a failed job's last attempt was killed, and the job has tries left.
fn should_run_again(folder: &JobFolder) -> anyhow::Result<bool> {
    let attempts = folder.attempts()?;
    let kills = attempts
        .iter()
        .rev()
        .take_while(|attempt| was_killed(attempt));
    Ok((1..MAX_KILLS).contains(&kills.count()) && !folder.is_cancelled())
}

/// Whether the attempt lost its node, or ended by a signal that people and schedulers send. The
/// signal may also have hit a child whose status the program's shell passed on.
fn was_killed(attempt: &Attempt) -> bool {
    let statuses = [SIGHUP, SIGINT, SIGKILL, SIGTERM].map(|signal| 128 + signal as i32);
    attempt.failure().is_some_and(|failure| {
        failure.cause == FailureCause::NodeFailure
            || failure.cause == FailureCause::Error && statuses.contains(&failure.exit_code())
    })
}
