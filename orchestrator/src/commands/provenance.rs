//! Where a sweep's figures come from, for its report.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use store::{Attempt, JobState, Store, Sweep};
use sweeps::{Content, Input, Plan};

use crate::output::{date, duration};

/// The fact that lists the hosts that have run jobs.
pub const HOSTS: &str = "Hosts";

/// Each fact's name and values.
pub fn of(
    store: &Store,
    sweep: &Sweep,
    plan: &Plan,
    states: &[JobState],
) -> anyhow::Result<Vec<(&'static str, Vec<String>)>> {
    let attempts = timed_attempts(store, plan, states)?;
    let distinct = |of: fn(&Attempt) -> Vec<String>| {
        Vec::from_iter(attempts.iter().flat_map(of).collect::<IndexSet<_>>())
    };
    // `sum` starts from -0.
    let total = |of: fn(&Attempt) -> f64| {
        attempts
            .iter()
            .map(of)
            .fold(0.0, |sum, seconds| sum + seconds)
    };
    let gpu_hours = total(|attempt| attempt.seconds() * attempt.cards.len() as f64) / 3600.0;
    let gpu_hours = format!(
        "{gpu_hours:.2} (failed attempts count, and a shared card counts for each of its jobs)"
    );
    let changed = if sweep.own {
        ""
    } else {
        ", with --set or --only"
    };
    Ok(vec![
        ("GPU hours", vec![gpu_hours]),
        ("Time of all jobs", vec![duration(total(Attempt::seconds))]),
        ("Ran", Vec::from_iter(period(&attempts))),
        ("Sweep", vec![sweep.id.to_string()]),
        (
            "Recipe",
            vec![format!("{}{changed}", sweep.recipe.display())],
        ),
        (
            "Git commit",
            distinct(|attempt| Vec::from_iter(attempt.git_commit.clone())),
        ),
        ("orch", distinct(|attempt| vec![attempt.version.clone()])),
        (HOSTS, distinct(|attempt| vec![attempt.host.clone()])),
        (
            "GPUs",
            distinct(|attempt| attempt.cards.iter().map(|card| card.name.clone()).collect()),
        ),
        ("Inputs", plan.graph.inputs.iter().flat_map(pins).collect()),
        ("Fixed settings", shared_settings(plan)),
    ])
}

fn timed_attempts(store: &Store, plan: &Plan, states: &[JobState]) -> anyhow::Result<Vec<Attempt>> {
    let mut attempts = Vec::new();
    for (job, state) in plan.graph.jobs.iter().zip(states) {
        // Nobody knows how long an attempt ran whose runner was killed.
        let is_timed = |attempt: &Attempt| {
            attempt.end.is_some()
                || matches!(state, JobState::Running(own) if own.number == attempt.number)
        };
        attempts.extend(store.job(job.id).attempts()?.into_iter().filter(is_timed));
    }
    Ok(attempts)
}

fn period(attempts: &[Attempt]) -> Option<String> {
    let starts = attempts.iter().map(|attempt| attempt.started);
    let ends = attempts
        .iter()
        .map(|attempt| attempt.started + attempt.seconds());
    let (first, last) = (starts.reduce(f64::min)?, ends.reduce(f64::max)?);
    Some(format!("{} to {}", date(first), date(last)))
}

fn pins(input: &Input) -> Vec<String> {
    match &input.content {
        Content::File(digest) => vec![format!("{}: {digest}", input.name)],
        Content::Folder { files, .. } => files
            .iter()
            .map(|(name, digest)| format!("{name}: {digest}"))
            .collect(),
        Content::Revision(commit) => vec![format!("{}@{commit}", input.name)],
        Content::Absent => Vec::new(),
    }
}

/// The parameters that have one value in all the runs that read them.
fn shared_settings(plan: &Plan) -> Vec<String> {
    let mut values = BTreeMap::new();
    for (key, value) in plan.table_runs().flat_map(|run| &run.params) {
        values
            .entry(key)
            .or_insert(Some(value))
            .take_if(|known| *known != value);
    }
    let shared = values
        .into_iter()
        .filter_map(|(key, value)| Some(format!("{key}={}", value?)));
    Vec::from_iter(Some(Vec::from_iter(shared).join(", ")).filter(|text| !text.is_empty()))
}
