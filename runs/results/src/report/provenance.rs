//! The report's record of where, when and from what a sweep's results were computed.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use store::{Attempt, JobState, Store, StoreError, Sweep};
use sweeps::{Fingerprint, Input, Plan};

use crate::Anonymizer;
use crate::units::{date, duration};

/// The name of the entry that lists the hosts.
const HOSTS: &str = "Hosts";

/// The entries of the report's last section. Each has a name and one or more lines.
#[derive(Debug)]
pub struct Provenance(Vec<(&'static str, Vec<String>)>);

impl Provenance {
    /// Reads the attempts of a sweep's jobs. `states` has the state of each of the plan's jobs.
    pub fn read(
        store: &Store,
        sweep: &Sweep,
        plan: &Plan,
        states: &[JobState],
    ) -> Result<Self, StoreError> {
        let attempts = timed_attempts(store, plan, states)?;
        // An empty `sum()` would be -0, which prints with its sign.
        let mut seconds = 0.0;
        let mut gpu_seconds = 0.0;
        for attempt in &attempts {
            seconds += attempt.seconds();
            gpu_seconds += attempt.seconds() * attempt.gpus.len() as f64;
        }
        let gpu_hours = format!(
            "{:.2} (failed attempts count, and a shared GPU counts for each of its jobs)",
            gpu_seconds / 3600.0
        );
        let mut recipe = sweep.recipe.display().to_string();
        if !sweep.own {
            recipe += ", with --set or --only";
        }
        let commits = attempts.iter().flat_map(|attempt| &attempt.git_commit);
        let versions = attempts.iter().map(|attempt| &attempt.version);
        let hosts = attempts.iter().map(|attempt| &attempt.host);
        let gpus = attempts.iter().flat_map(|attempt| &attempt.gpus);
        let inputs = plan.graph.inputs.iter().flat_map(describe_input);
        let mut entries = vec![
            ("GPU hours", vec![gpu_hours]),
            ("Time of all jobs", vec![duration(seconds)]),
            ("Ran", Vec::from_iter(period(&attempts))),
            ("Sweep", vec![sweep.id.to_string()]),
            ("Recipe", vec![recipe]),
            ("Git commit", distinct(commits)),
            ("orch", distinct(versions)),
            (HOSTS, distinct(hosts)),
            ("GPUs", distinct(gpus.map(|gpu| &gpu.name))),
            ("Inputs", inputs.collect()),
            ("Fixed settings", Vec::from_iter(fixed_params(plan))),
        ];
        entries.retain(|(_, lines)| !lines.is_empty());
        Ok(Self(entries))
    }

    /// The hosts that have run jobs.
    pub fn hosts(&self) -> Vec<String> {
        let entry = self.0.iter().find(|(name, _)| *name == HOSTS);
        entry.map(|(_, hosts)| hosts.clone()).unwrap_or_default()
    }

    pub(super) fn entries(&self) -> &[(&'static str, Vec<String>)] {
        &self.0
    }

    /// Removes the list of hosts, and anonymizes the other entries.
    pub(super) fn anonymize(&mut self, anonymizer: &Anonymizer) {
        self.0.retain(|(name, _)| *name != HOSTS);
        for line in self.0.iter_mut().flat_map(|(_, lines)| lines) {
            *line = anonymizer.text(line);
        }
    }
}

fn distinct<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<String> {
    IndexSet::<_>::from_iter(texts)
        .into_iter()
        .cloned()
        .collect()
}

/// The attempts that have ended or are running. An attempt whose runner was killed is left out,
/// because its duration is unknown.
fn timed_attempts(
    store: &Store,
    plan: &Plan,
    states: &[JobState],
) -> Result<Vec<Attempt>, StoreError> {
    let mut attempts = Vec::new();
    for (job, state) in plan.graph.jobs.iter().zip(states) {
        let is_timed = |attempt: &Attempt| {
            attempt.end.is_some()
                || matches!(state, JobState::Running(running) if running.number == attempt.number)
        };
        attempts.extend(store.job(job.id).attempts()?.into_iter().filter(is_timed));
    }
    Ok(attempts)
}

/// The time from the first attempt's start to the last one's end.
fn period(attempts: &[Attempt]) -> Option<String> {
    let end = |attempt: &Attempt| attempt.started + attempt.seconds();
    let starts = attempts.iter().map(|attempt| attempt.started);
    let first = starts.reduce(f64::min)?;
    let last = attempts.iter().map(end).reduce(f64::max)?;
    Some(format!("{} to {}", date(first), date(last)))
}

/// A line with the digest of each of an input's files, or with its commit.
fn describe_input(input: &Input) -> Vec<String> {
    match &input.content {
        Fingerprint::File(digest) => vec![format!("{}: {digest}", input.name)],
        Fingerprint::Folder { files, .. } => files
            .iter()
            .map(|(name, digest)| format!("{name}: {digest}"))
            .collect(),
        Fingerprint::Revision(commit) => vec![format!("{}@{commit}", input.name)],
        Fingerprint::Absent => Vec::new(),
    }
}

/// The parameters that have the same value in all the runs that read them, as one line.
fn fixed_params(plan: &Plan) -> Option<String> {
    // A parameter's entry becomes `None` when a second value is seen.
    let mut values = BTreeMap::new();
    for (key, value) in plan.table_runs().flat_map(|run| &run.params) {
        let entry = values.entry(key).or_insert(Some(value));
        if *entry != Some(value) {
            *entry = None;
        }
    }
    let fixed = values.into_iter();
    let fixed = Vec::from_iter(fixed.filter_map(|(key, value)| Some(format!("{key}={}", value?))));
    (!fixed.is_empty()).then(|| fixed.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::plan;

    #[test]
    fn a_parameter_is_fixed_only_if_no_run_has_another_value() {
        let fixed = |rates: &[f64]| fixed_params(&plan("train", rates, &[1, 2]));
        assert_eq!(fixed(&[0.1]).as_deref(), Some("lr=0.1"));
        assert_eq!(fixed(&[0.1, 0.2, 0.1]), None);
    }
}
