//! A sweep's runs, as W&B is to see them.

use std::collections::{HashMap, HashSet};

use results::{RunResult, hash_key, history, run_key, run_results, trials};
use store::{Attempt, HistoryReader, JobState, Store, SweepId, printable};
use sweeps::{JobId, Plan, Run};
use wandb::{Ending, Snapshot};

use crate::REPORTER;
use crate::names::positions;

/// W&B's limits, in characters.
const LONGEST_NAME: usize = 128;
const LONGEST_TAG: usize = 64;
/// The digits that tell apart groups with the same title.
const GROUP_DIGITS: usize = 6;

/// A sweep's runs, for one pass after another.
pub struct Snapshots {
    store: Store,
    sweep: SweepId,
    /// The runs that later passes leave out.
    settled: HashSet<Vec<u8>>,
    /// What has been read of the trainings that go on.
    journals: HashMap<JobId, HistoryReader>,
}

/// A plan with the states of its jobs.
struct Standing<'a> {
    plan: &'a Plan,
    states: Vec<JobState>,
    positions: HashMap<JobId, usize>,
}

impl Snapshots {
    pub fn new(store: &Store, sweep: SweepId) -> Self {
        Self {
            store: store.clone(),
            sweep,
            settled: HashSet::new(),
            journals: HashMap::new(),
        }
    }

    /// Calls `take` with each run that has begun. It answers whether that run is settled.
    pub fn pass(
        &mut self,
        mut take: impl FnMut(&Snapshot) -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        // Included recipes may have a row in common.
        let mut seen = HashSet::new();
        for plan in self.store.plan(self.sweep)?.tables() {
            let mut index = self.store.index();
            let standing = Standing {
                plan,
                states: index.states(plan)?,
                positions: positions(plan),
            };
            let trials = trials::as_plan(plan);
            let mut results = Vec::new();
            if let Some(trials) = &trials {
                results = run_results(REPORTER, &mut index, trials, &standing.states)?;
                trials::hide_metrics(REPORTER, &mut results);
            }
            results.extend(run_results(REPORTER, &mut index, plan, &standing.states)?);
            drop(index);
            for (run, result) in results {
                let key = run_key(run);
                if !self.settled.contains(&key)
                    && seen.insert(key)
                    && let Some(snapshot) = self.snapshot(&standing, run, result)?
                    && take(&snapshot)?
                {
                    self.settled.insert(snapshot.key);
                }
            }
        }
        Ok(())
    }

    /// `None` for a run that has not begun.
    fn snapshot(
        &mut self,
        standing: &Standing<'_>,
        run: &Run,
        result: RunResult,
    ) -> anyhow::Result<Option<Snapshot>> {
        let Standing {
            plan,
            states,
            positions,
        } = standing;
        let Some(training) = history::training_job(REPORTER, run) else {
            return Ok(None);
        };
        let own = || run.jobs.values().map(|job| positions[job]);
        let attempts = self.store.job(training).attempts()?;
        let ending = ending(result, own().map(|job| &states[job]), &attempts);
        let first = attempts.first().map(|attempt| attempt.started);
        let Some(started) = first.or(ending.as_ref().map(|ending| ending.at)) else {
            return Ok(None);
        };
        let history = if ending.is_some() {
            // Read afresh, so that the end is right even if the program has rewritten its file.
            self.journals.remove(&training);
            history::read(REPORTER, &self.store, run, &mut HistoryReader::default())?
        } else {
            history::read(
                REPORTER,
                &self.store,
                run,
                self.journals.entry(training).or_default(),
            )?
        };
        Ok(Some(Snapshot {
            key: run_key(run),
            name: name(run),
            group: group(plan, positions, run),
            tag: printable(&plan.name).chars().take(LONGEST_TAG).collect(),
            config: config(run),
            started,
            history,
            ending,
        }))
    }
}

fn ending<'a>(
    result: RunResult,
    states: impl Iterator<Item = &'a JobState>,
    attempts: &[Attempt],
) -> Option<Ending> {
    let (at, exit_code, metrics) = match result {
        RunResult::Missing => return None,
        RunResult::Done(metrics) => {
            let ends = states.filter_map(|state| Some(state.success()?.at));
            (ends.reduce(f64::max)?, 0, metrics)
        }
        RunResult::Failed => states.into_iter().find_map(|state| match state {
            JobState::Failed(attempt) => Some((
                attempt.end.as_ref()?.at,
                attempt.failure()?.exit_code(),
                Default::default(),
            )),
            _ => None,
        })?,
    };
    let ended = attempts.iter().filter(|attempt| attempt.end.is_some());
    Some(Ending {
        at,
        seconds: ended.map(Attempt::seconds).sum(),
        exit_code,
        metrics,
    })
}

/// The run's label and place, cut so that `end` fits after them.
fn titled(run: &Run, end: &str) -> String {
    let place: String = run
        .cell
        .iter()
        .map(|(key, value)| format!(" {key}={value}"))
        .collect();
    let room = LONGEST_NAME.saturating_sub(end.chars().count());
    let title = printable(&format!("{}{place}", run.label));
    title.chars().take(room).chain(end.chars()).collect()
}

fn name(run: &Run) -> String {
    let seed = run.seed.as_ref().map(|seed| format!(" seed={seed}"));
    titled(run, &seed.unwrap_or_default())
}

/// The group and the name of the first run that each training belongs to.
pub fn names_by_job(plan: &Plan) -> HashMap<JobId, (String, String)> {
    let mut names = HashMap::new();
    for plan in plan.tables() {
        let (positions, trials) = (positions(plan), trials::as_plan(plan));
        let trials = trials.iter().flat_map(|trials| &trials.table.runs);
        for run in trials.chain(&plan.table.runs) {
            if let Some(job) = history::training_job(REPORTER, run) {
                let named = || (group(plan, &positions, run), name(run));
                names.entry(job).or_insert_with(named);
            }
        }
    }
    names
}

/// W&B averages a group, so a smoke test or an edited script must not get the same one.
fn group(plan: &Plan, positions: &HashMap<JobId, usize>, run: &Run) -> String {
    let source = |job: &JobId| {
        let job = &plan.graph.jobs[positions[job]];
        let contents = plan.inputs_of(job).map(|(_, input)| &input.content);
        (job.version, Vec::from_iter(contents))
    };
    let sources = hash_key(&Vec::from_iter(run.jobs.values().map(source)));
    let settings = results::config_key(run);
    let digest = blake3::hash(&[settings, sources].concat()).to_hex();
    titled(run, &format!(" ({})", &digest[..GROUP_DIGITS]))
}

fn config(run: &Run) -> indexmap::IndexMap<String, serde_json::Value> {
    let params = run
        .params
        .iter()
        .map(|(key, value)| (key.to_string(), serde_json::json!(value)));
    params
        .chain([(results::LABEL.to_owned(), (*run.label).into())])
        .collect()
}
