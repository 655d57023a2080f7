//! `--all`: the runs of several sweeps as one list.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexMap;
use runs::RunResult;
use sweeps::{Job, JobId, Key, Plan, Run};

use crate::names::short;

/// The parameter that tells apart rows with the same parameters but other code or data.
const SWEEP: &str = "sweep_id";

/// Runs that differ in nothing but the seed.
struct Family<'a> {
    plan: &'a Plan,
    runs: Vec<(&'a Run, RunResult)>,
}

/// Each run once. Parameters do not say everything: after a script has been edited, its new runs
/// are kept apart from the old ones by the id of the first sweep that has them.
pub fn merge<'a>(sweeps: Vec<(&'a Plan, Vec<(&'a Run, RunResult)>)>) -> Vec<(Run, RunResult)> {
    let jobs = sweeps
        .iter()
        .flat_map(|(plan, _)| plan.jobs.iter().map(move |job| (job.id, (*plan, job))));
    let jobs: Jobs<'a> = jobs.collect();
    let mut settings: IndexMap<Vec<u8>, Vec<Family<'a>>> = IndexMap::new();
    for (plan, runs) in sweeps {
        // A run that waits for a search has no settings yet.
        for (run, result) in runs.into_iter().filter(|(run, _)| !run.jobs.is_empty()) {
            let families = settings.entry(runs::settings(run)).or_default();
            match families.iter_mut().find(|family| family.admits(run, &jobs)) {
                Some(family) if family.runs.iter().any(|(known, _)| known.seed == run.seed) => {}
                Some(family) => family.runs.push((run, result)),
                None => families.push(Family {
                    plan,
                    runs: vec![(run, result)],
                }),
            }
        }
    }
    place(settings.into_values().collect())
}

/// Gives every run its values on the axes of all the sweeps: what one pins, another may vary.
fn place(settings: Vec<Vec<Family<'_>>>) -> Vec<(Run, RunResult)> {
    let all = settings.iter().flatten().flat_map(|family| &family.runs);
    let axes: BTreeSet<_> = all.flat_map(|(run, _)| run.cell.keys()).collect();
    let mut merged = Vec::new();
    let mut ids = HashMap::new();
    for families in &settings {
        for family in families {
            for (run, result) in &family.runs {
                let mut run = (*run).clone();
                let own = |key: &&Key| Some(((*key).clone(), run.params.get(*key)?.clone()));
                run.cell = axes.iter().filter_map(own).collect();
                if families.len() > 1 {
                    let id = ids
                        .entry(std::ptr::from_ref(family.plan))
                        .or_insert_with(|| short(family.plan.id()));
                    run.params.insert(SWEEP.into(), id.as_str().into());
                }
                merged.push((run, result.clone()));
            }
        }
    }
    merged
}

type Jobs<'a> = HashMap<JobId, (&'a Plan, &'a Job)>;

impl Family<'_> {
    fn admits(&self, run: &Run, jobs: &Jobs<'_>) -> bool {
        if let Some((same, _)) = self.runs.iter().find(|(known, _)| known.seed == run.seed) {
            return same.jobs == run.jobs;
        }
        let first = self.runs[0].0;
        let seeds = [first, run].map(|run| {
            run.seed
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default()
        });
        let alike = |(a, b): (&JobId, &JobId)| a == b || differ_by_seed(jobs[a], jobs[b], &seeds);
        first.jobs.keys().eq(run.jobs.keys())
            && first.jobs.values().zip(run.jobs.values()).all(alike)
    }
}

fn differ_by_seed(
    (plan, job): (&Plan, &Job),
    (other_plan, other): (&Plan, &Job),
    [from, to]: &[String; 2],
) -> bool {
    let alike = |(a, b): (&String, &String)| same_but_for(a, b, from, to);
    job.params.get("seed") != other.params.get("seed")
        && job.version == other.version
        && plan.inputs_of(job).eq(other_plan.inputs_of(other))
        && job.command.len() == other.command.len()
        && job.command.iter().zip(&other.command).all(alike)
}

/// Whether `b` is `a` with `to` in some of the places of `from`.
fn same_but_for(a: &str, b: &str, from: &str, to: &str) -> bool {
    let mut places = a
        .char_indices()
        .map(|(at, _)| at)
        .take_while(|&at| b.starts_with(&a[..at]));
    a == b
        || !from.is_empty()
            && places.any(|at| {
                let rests = a[at..].strip_prefix(from).zip(b[at..].strip_prefix(to));
                rests.is_some_and(|(a, b)| same_but_for(a, b, from, to))
            })
}

#[cfg(test)]
mod tests {
    use super::same_but_for;

    #[test]
    fn an_argument_may_hold_the_seeds_digits_elsewhere() {
        assert!(same_but_for("lr0.1-s1", "lr0.1-s12", "1", "12"));
        assert!(!same_but_for("lr0.1-s1", "lr0.3-s12", "1", "12"));
    }
}
