//! A sweep's runs, as W&B is to see them.

use std::collections::HashSet;

use runs::wandb::{Ending, Snapshot};
use runs::{Attempt, JobState, RunResult, Store, SweepId, identity, printable};
use sweeps::{Plan, Run};

use crate::commands::{results, trials};
use crate::history;
use crate::names::positions;

/// W&B's limits, in characters.
const LONGEST_NAME: usize = 128;
const LONGEST_TAG: usize = 64;
/// The digits that tell apart groups with the same title.
const GROUP_DIGITS: usize = 6;

/// Calls `take` with each run that has begun and is not `settled`.
pub fn each(
    store: &Store,
    sweep: SweepId,
    settled: impl Fn(&[u8]) -> bool,
    mut take: impl FnMut(Snapshot) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    // Included recipes may have a row in common.
    let mut seen = HashSet::new();
    for table in store.plan(sweep)?.tables() {
        let mut is_due = |key: &[u8]| !settled(key) && seen.insert(key.to_vec());
        if let Some(trials) = trials::as_plan(table) {
            of_table(store, &trials, true, &mut is_due, &mut take)?;
        }
        of_table(store, table, false, &mut is_due, &mut take)?;
    }
    Ok(())
}

fn of_table(
    store: &Store,
    plan: &Plan,
    are_trials: bool,
    mut is_due: impl FnMut(&[u8]) -> bool,
    mut take: impl FnMut(Snapshot) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (states, positions) = (store.index().states(plan)?, positions(plan));
    let mut results = results::of_plan(store, plan, &states)?;
    if are_trials {
        trials::hide_test_scores(&mut results);
    }
    for (run, result) in results {
        let key = identity(&(&run.label, &run.jobs, &run.evaluation));
        let Some(training) = history::training(run).filter(|_| is_due(&key)) else {
            continue;
        };
        let own = || run.jobs.values().map(|job| &states[positions[job]]);
        let attempts = store.job(training).attempts()?;
        let ending = ending(result, own(), &attempts);
        let first = attempts.first().map(|attempt| attempt.started);
        let Some(started) = first.or(ending.as_ref().map(|ending| ending.at)) else {
            continue;
        };
        let jobs = run.jobs.values().map(|job| &plan.jobs[positions[job]]);
        let sources: Vec<_> = jobs
            .map(|job| {
                (
                    job.version,
                    Vec::from_iter(plan.inputs_of(job).map(|(_, input)| &input.content)),
                )
            })
            .collect();
        let snapshot = Snapshot {
            key,
            name: titled(
                run,
                &run.seed
                    .iter()
                    .map(|seed| format!(" seed={seed}"))
                    .collect::<String>(),
            ),
            group: group(run, identity(&sources)),
            tag: printable(&plan.name).chars().take(LONGEST_TAG).collect(),
            config: config(run),
            started,
            history: history::of(store, run)?,
            ending,
        };
        take(snapshot)?;
    }
    Ok(())
}

fn ending<'a>(
    result: RunResult,
    states: impl Iterator<Item = &'a JobState> + Clone,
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

/// W&B averages a group, so a smoke test or an edited script must not get the same one.
fn group(run: &Run, sources: Vec<u8>) -> String {
    let settings = runs::settings(run);
    let digest = blake3::hash(&[settings, sources].concat()).to_hex();
    titled(run, &format!(" ({})", &digest[..GROUP_DIGITS]))
}

fn config(run: &Run) -> indexmap::IndexMap<String, serde_json::Value> {
    let params = run
        .params
        .iter()
        .map(|(key, value)| (key.to_string(), serde_json::json!(value)));
    params
        .chain([(runs::LABEL.to_owned(), (*run.label).into())])
        .collect()
}
