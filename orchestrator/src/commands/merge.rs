//! `--all`: the runs of several sweeps as one list.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexMap;
use results::RunResult;
use sweeps::{Digest, Input, Job, JobId, Key, Params, Plan, Run, Value};

use crate::names::short;

/// The parameter that tells apart rows with the same parameters but other code or data.
const SWEEP: &str = "sweep_id";

/// Runs that differ in nothing but the seed.
struct Family<'a> {
    /// The position of the first sweep that has one of them.
    sweep: usize,
    by_seed: IndexMap<&'a Option<Value>, (&'a Run, RunResult)>,
}

/// The families whose runs have the same label and parameters.
#[derive(Default)]
struct Setting<'a> {
    families: Vec<Family<'a>>,
    /// The families' positions, by what their jobs have in common.
    by_origin: HashMap<Vec<Origin<'a>>, Vec<usize>>,
}

/// A job's version, and the digests of its inputs by role. Every seed has the same.
type Origin<'a> = (u32, Vec<(&'a Key, Digest)>);

type Jobs<'a> = HashMap<JobId, (&'a Job, Origin<'a>)>;

/// Each run once. Parameters do not say everything: after a script has been edited, its new runs
/// are kept apart from the old ones by the id of the first sweep that has them.
pub fn merge<'a>(sweeps: Vec<(&'a Plan, Vec<(&'a Run, RunResult)>)>) -> Vec<(Run, RunResult)> {
    let plans: Vec<&Plan> = sweeps.iter().map(|(plan, _)| *plan).collect();
    let jobs = index_jobs(&plans);
    let mut settings: IndexMap<Vec<u8>, Setting<'a>> = IndexMap::new();
    for (sweep, (_, runs)) in sweeps.into_iter().enumerate() {
        // A run that waits for a search has no settings yet.
        for (run, result) in runs.into_iter().filter(|(run, _)| !run.jobs.is_empty()) {
            let Setting {
                families,
                by_origin,
            } = settings.entry(results::settings(run)).or_default();
            let origins = run.jobs.values().map(|id| jobs[id].1.clone());
            let candidates = by_origin.entry(origins.collect()).or_default();
            let found = candidates
                .iter()
                .find(|&&family| families[family].admits(run, &jobs));
            let family = found.copied().unwrap_or(families.len());
            if family == families.len() {
                candidates.push(family);
                families.push(Family {
                    sweep,
                    by_seed: IndexMap::new(),
                });
            }
            families[family]
                .by_seed
                .entry(&run.seed)
                .or_insert((run, result));
        }
    }
    let settings: Vec<_> = settings
        .into_values()
        .map(|setting| setting.families)
        .collect();
    place(&settings, &plans)
}

fn index_jobs<'a>(plans: &[&'a Plan]) -> Jobs<'a> {
    let mut jobs = HashMap::new();
    for plan in plans {
        let digests: Vec<_> = plan.graph.inputs.iter().map(Input::digest).collect();
        for job in &plan.graph.jobs {
            let inputs = job.inputs.iter().map(|(role, id)| (role, digests[id.0]));
            jobs.insert(job.id, (job, (job.version, inputs.collect())));
        }
    }
    jobs
}

/// Gives every run its values on the axes of all the sweeps: what one pins, another may vary.
fn place(settings: &[Vec<Family<'_>>], plans: &[&Plan]) -> Vec<(Run, RunResult)> {
    let all = settings
        .iter()
        .flatten()
        .flat_map(|family| family.by_seed.values());
    let axes: BTreeSet<_> = all.clone().flat_map(|(run, _)| run.cell.keys()).collect();
    let sweep_key = unused_key(SWEEP, all.map(|(run, _)| &run.params));
    let mut merged = Vec::new();
    let mut ids = HashMap::new();
    for families in settings {
        for family in families {
            for (run, result) in family.by_seed.values() {
                let mut run = (*run).clone();
                run.cell = run.params.clone();
                run.cell.retain(|key, _| axes.contains(key));
                if families.len() > 1 {
                    let id = ids
                        .entry(family.sweep)
                        .or_insert_with(|| short(plans[family.sweep].id()));
                    run.params.insert(sweep_key.clone(), id.as_str().into());
                }
                merged.push((run, result.clone()));
            }
        }
    }
    merged
}

/// The key for a parameter that orch adds: `name`, with underscores after it if a user's parameter
/// has that name.
pub fn unused_key<'a>(name: &str, params: impl Iterator<Item = &'a Params> + Clone) -> Key {
    let mut key = name.to_owned();
    while params
        .clone()
        .any(|params| params.contains_key(key.as_str()))
    {
        key.push('_');
    }
    key.into()
}

impl Family<'_> {
    /// Whether a run whose jobs have this family's origins belongs to it.
    fn admits(&self, run: &Run, jobs: &Jobs<'_>) -> bool {
        if let Some((same, _)) = self.by_seed.get(&run.seed) {
            return same.jobs == run.jobs;
        }
        let first = self.by_seed[0].0;
        let alike = |(a, b): (&JobId, &JobId)| a == b || jobs[a].0.differs_only_by_seed(jobs[b].0);
        first.jobs.keys().eq(run.jobs.keys())
            && first.jobs.values().zip(run.jobs.values()).all(alike)
    }
}
