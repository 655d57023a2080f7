//! Reads a sweep's runs from the store.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use results::{Reporter, RunResult, history, run_key, run_results, trials};
use serde_json::{Value, json};
use store::{Attempt, HistoryReader, JobState, Metrics, Store, SweepId};
use sweeps::{JobId, Run};

use crate::naming::Namer;
use crate::{RunData, RunEnd};

/// Reads the current data of a sweep's runs, as often as needed while the sweep is running.
pub struct SweepRuns {
    store: Store,
    sweep: SweepId,
    reporter: &'static dyn Reporter,
    /// The keys of the runs that need no further visit.
    finished: HashSet<Vec<u8>>,
    /// A reader for each unfinished training job, so that only its new rows are parsed.
    readers: HashMap<JobId, HistoryReader>,
}

impl SweepRuns {
    /// `reporter` provides the histories and scores of a built-in workload's runs.
    pub fn new(store: &Store, sweep: SweepId, reporter: &'static dyn Reporter) -> Self {
        Self {
            store: store.clone(),
            sweep,
            reporter,
            finished: HashSet::new(),
            readers: HashMap::new(),
        }
    }

    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    /// Calls `visitor` once with each run that has started, including the trials of searches. If
    /// the visitor returns `true`, later calls skip that run.
    pub(crate) fn visit(
        &mut self,
        mut visitor: impl FnMut(&RunData) -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        // The tables of included recipes may share a run.
        let mut seen = HashSet::new();
        for plan in self.store.plan(self.sweep)?.tables() {
            let mut index = self.store.index();
            let states = index.states(plan)?;
            let trial_plan = trials::as_plan(plan);
            let mut results = Vec::new();
            if let Some(trial_plan) = &trial_plan {
                results = run_results(self.reporter, &mut index, trial_plan, &states)?;
                trials::hide_metrics(self.reporter, &mut results);
            }
            results.extend(run_results(self.reporter, &mut index, plan, &states)?);
            // The index must not stay locked while the visitor waits for the server.
            drop(index);

            let job_ids = plan.graph.jobs.iter().map(|job| job.id);
            let states: HashMap<JobId, JobState> = job_ids.zip(states).collect();
            let namer = Namer::new(plan);
            for (run, result) in results {
                let key = run_key(run);
                if !self.finished.contains(&key)
                    && seen.insert(key)
                    && let Some(data) = self.read_run(run, result, &states, &namer)?
                    && visitor(&data)?
                {
                    self.finished.insert(data.key);
                }
            }
        }
        Ok(())
    }

    /// Returns `None` if the run has not started, or has no training job.
    fn read_run(
        &mut self,
        run: &Run,
        result: RunResult,
        states: &HashMap<JobId, JobState>,
        namer: &Namer<'_>,
    ) -> anyhow::Result<Option<RunData>> {
        let Some(training) = history::training_job(self.reporter, run) else {
            return Ok(None);
        };
        let attempts = self.store.job(training).attempts()?;
        let end = run_end(result, run.jobs.values().map(|job| &states[job]), &attempts);
        let first_start = attempts.first().map(|attempt| attempt.started);
        let Some(started) = first_start.or(end.as_ref().map(|end| end.at)) else {
            return Ok(None);
        };
        let reader = if end.is_some() {
            // The final history is read from the start, in case the program has rewritten its file.
            self.readers.remove(&training);
            &mut HistoryReader::default()
        } else {
            self.readers.entry(training).or_default()
        };
        Ok(Some(RunData {
            key: run_key(run),
            name: namer.name(run),
            group: namer.group(run),
            tag: namer.tag(),
            config: config(run),
            started,
            history: history::read(self.reporter, &self.store, run, reader)?,
            end,
        }))
    }
}

/// How a run has ended, given the `states` of its jobs and the `attempts` of its training job.
fn run_end<'a>(
    result: RunResult,
    mut states: impl Iterator<Item = &'a JobState>,
    attempts: &[Attempt],
) -> Option<RunEnd> {
    let ended = attempts.iter().filter(|attempt| attempt.end.is_some());
    let seconds = ended.map(Attempt::seconds).sum();
    match result {
        RunResult::Missing => None,
        RunResult::Done(metrics) => {
            let job_ends = states.filter_map(|state| Some(state.success()?.at));
            Some(RunEnd {
                at: job_ends.reduce(f64::max)?,
                seconds,
                exit_code: 0,
                metrics,
            })
        }
        RunResult::Failed => states.find_map(|state| {
            let JobState::Failed(attempt) = state else {
                return None;
            };
            Some(RunEnd {
                at: attempt.end.as_ref()?.at,
                seconds,
                exit_code: attempt.failure()?.exit_code(),
                metrics: Metrics::new(),
            })
        }),
    }
}

/// A run's W&B config: its parameters and its label.
fn config(run: &Run) -> IndexMap<String, Value> {
    let mut config = IndexMap::new();
    for (name, value) in &run.params {
        config.insert(name.to_string(), json!(value));
    }
    config.insert(results::LABEL.to_owned(), json!(run.label));
    config
}
