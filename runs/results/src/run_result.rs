//! Finds each run's result from the states of its jobs.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Context;
use store::{Index, JobState, Metrics, Store};
use sweeps::{COMMAND, JobId, Plan, Run};

use crate::{JobResults, Reporter, hash_key, reporter_for};

/// The current result of one run.
#[derive(Clone, Debug, PartialEq)]
pub enum RunResult {
    /// All of the run's jobs have succeeded.
    Done(Metrics),
    /// One of the run's jobs has failed.
    Failed,
    /// The run has not finished.
    Missing,
}

/// A key that identifies a run in every sweep and every round of a search that contains it.
pub fn run_key(run: &Run) -> Vec<u8> {
    hash_key(&(&run.label, &run.jobs, &run.evaluation))
}

/// Whether a run's metrics are those that the user's program reports. The metrics of any other run
/// are computed by [`Reporter::score`].
pub(crate) fn reports_own_metrics(run: &Run) -> bool {
    run.jobs.len() == 1 && run.jobs.contains_key(COMMAND)
}

/// The result of each run in a plan's table. `states` has the state of each of the plan's jobs.
pub fn run_results<'a>(
    reporter: &dyn Reporter,
    index: &mut Index<'_>,
    plan: &'a Plan,
    states: &[JobState],
) -> anyhow::Result<Vec<(&'a Run, RunResult)>> {
    let ids = plan.graph.jobs.iter().map(|job| job.id);
    let states: HashMap<JobId, &JobState> = ids.zip(states).collect();
    let mut results = Vec::with_capacity(plan.table.runs.len());
    for run in &plan.table.runs {
        results.push((run, run_result(reporter, index, run, &states)?));
    }
    reporter_for(&[plan], reporter).add_pooled_metrics(&mut results);
    Ok(results)
}

/// The metrics of a run whose jobs have all succeeded. Nothing is cached, or written to the store.
pub fn run_metrics(
    reporter: &dyn Reporter,
    run: &Run,
    jobs: &JobResults<'_>,
    store: &Store,
) -> anyhow::Result<Metrics> {
    if reports_own_metrics(run) {
        Ok(jobs[COMMAND].metrics.clone())
    } else {
        reporter.score(run, jobs, store)
    }
}

/// A run's result: failed if any job failed, missing until all are done, and else its metrics.
fn run_result(
    reporter: &dyn Reporter,
    index: &mut Index<'_>,
    run: &Run,
    states: &HashMap<JobId, &JobState>,
) -> anyhow::Result<RunResult> {
    let mut jobs = JobResults::new();
    for (role, id) in &run.jobs {
        match states[id] {
            JobState::Failed(_) => return Ok(RunResult::Failed),
            JobState::Done(success) => {
                jobs.insert(role, success);
            }
            JobState::Running(_) | JobState::Pending => {}
        }
    }
    if run.jobs.is_empty() || jobs.len() < run.jobs.len() {
        return Ok(RunResult::Missing);
    }
    let metrics = if reports_own_metrics(run) {
        jobs[COMMAND].metrics.clone()
    } else {
        cached_score(reporter, index, run, &jobs)
            .with_context(|| format!("cannot score a run of `{}`", run.label))?
    };
    Ok(RunResult::Done(metrics))
}

/// [`Reporter::score`], cached in the store's index.
fn cached_score(
    reporter: &dyn Reporter,
    index: &mut Index<'_>,
    run: &Run,
    jobs: &JobResults<'_>,
) -> anyhow::Result<Metrics> {
    // The entry is stale if orch has been rebuilt, or if a job was deleted and has run again.
    let executable = fs::metadata("/proc/self/exe")?;
    let end_times = Vec::from_iter(jobs.values().map(|success| success.at));
    let stamp = hash_key(&(executable.len(), executable.mtime(), end_times));
    let key = hash_key(&("score", &run.jobs, &run.evaluation));
    let store = index.store();
    index.get_or_compute(&key, &stamp, || reporter.score(run, jobs, store))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::CommandReporter;
    use crate::fixtures::{self, built_in, done, plan};

    /// Scores each run with the number of times that it has been called before.
    #[derive(Default)]
    struct Counter(AtomicUsize);

    impl Reporter for Counter {
        fn score(&self, _: &Run, _: &JobResults<'_>, _: &Store) -> anyhow::Result<Metrics> {
            let calls = self.0.fetch_add(1, Ordering::Relaxed);
            Ok([("calls".to_owned(), Some(calls as f64))].into())
        }
    }

    #[test]
    fn a_command_has_the_metrics_that_it_reported_once_it_is_done() {
        let (store, _folder) = fixtures::store();
        let mut plan = plan("train", &[0.1], &[1, 2, 3]);
        plan.table.runs[2].jobs.clear();
        let metrics = Metrics::from([("acc".to_owned(), Some(0.5))]);
        let states = [done(&metrics), JobState::Pending, JobState::Pending];
        let results = run_results(&Counter::default(), &mut store.index(), &plan, &states).unwrap();
        assert_eq!(
            Vec::from_iter(results.into_iter().map(|(_, result)| result)),
            [
                RunResult::Done(metrics),
                RunResult::Missing,
                RunResult::Missing
            ]
        );
    }

    #[test]
    fn a_built_in_run_is_scored_once_and_only_by_its_workload() {
        let (store, _folder) = fixtures::store();
        let plan = built_in(plan("train", &[0.1], &[1]));
        let states = [done(&Metrics::new())];
        let mut index = store.index();
        let error = run_results(&CommandReporter, &mut index, &plan, &states).unwrap_err();
        assert!(format!("{error:#}").contains("does not include the workload"));

        let counter = Counter::default();
        let first = run_results(&counter, &mut index, &plan, &states).unwrap();
        let second = run_results(&counter, &mut index, &plan, &states).unwrap();
        assert_eq!(first, second);
    }
}
