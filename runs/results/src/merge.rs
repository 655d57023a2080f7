//! `orch results --all`: merges the runs of several sweeps into one list.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use sweeps::{Digest, Input, Job, JobId, Name, Params, Plan, Run, Value};

use crate::{RunResult, config_key};

/// The parameter that distinguishes rows with equal parameters but different code or data.
const SWEEP_KEY: &str = "sweep_id";

/// One sweep's input to [`merge_sweeps`].
pub struct SweepResults<'a> {
    /// The sweep's id as it is to be shown.
    pub id: String,
    pub plan: &'a Plan,
    pub results: Vec<(&'a Run, RunResult)>,
}

/// The runs that have the same label and parameters, apart from the seed.
#[derive(Default)]
struct Config<'a> {
    groups: Vec<SeedGroup<'a>>,
    /// Indices into `groups`, by the sources of their jobs. A run is compared only with these.
    by_sources: HashMap<Vec<JobSource<'a>>, Vec<usize>>,
}

/// The runs of a [`Config`] that also have the same code and data, and so may be averaged.
struct SeedGroup<'a> {
    /// The id of the first sweep that has one of the runs.
    sweep: String,
    by_seed: IndexMap<&'a Option<Value>, (&'a Run, RunResult)>,
}

/// A job's version, and the digests of its inputs by role. Neither depends on the seed.
type JobSource<'a> = (u32, Vec<(&'a Name, Digest)>);

type JobsById<'a> = HashMap<JobId, (&'a Job, JobSource<'a>)>;

/// Lists each distinct run of the sweeps once. If a script has been edited, its old and new runs
/// have equal parameters; each then gets the id of the first sweep that has it as a parameter.
pub fn merge_sweeps(sweeps: Vec<SweepResults<'_>>) -> Vec<(Run, RunResult)> {
    let jobs = index_jobs(&sweeps);
    let mut configs: IndexMap<Vec<u8>, Config<'_>> = IndexMap::new();
    for sweep in sweeps {
        for (run, result) in sweep.results {
            // A run without jobs waits for a search, and its parameters are not final.
            if !run.jobs.is_empty() {
                let config = configs.entry(config_key(run)).or_default();
                let group = config.group_for(run, &sweep.id, &jobs);
                group.by_seed.entry(&run.seed).or_insert((run, result));
            }
        }
    }
    flatten(Vec::from_iter(configs.into_values()))
}

/// The key for a parameter that orch adds: `name`, with underscores appended until none of the
/// users' `params` has it.
pub(crate) fn unused_key<'a>(name: &str, params: impl Iterator<Item = &'a Params> + Clone) -> Name {
    let is_taken = |key: &str| params.clone().any(|params| params.contains_key(key));
    let mut key = name.to_owned();
    while is_taken(&key) {
        key.push('_');
    }
    key.into()
}

impl<'a> Config<'a> {
    /// The group that `run` belongs to, which is created if there is none.
    fn group_for(&mut self, run: &Run, sweep: &str, jobs: &JobsById<'a>) -> &mut SeedGroup<'a> {
        let sources = run.jobs.values().map(|id| jobs[id].1.clone());
        let candidates = self.by_sources.entry(sources.collect()).or_default();
        let accepts = |&&index: &&usize| self.groups[index].accepts(run, jobs);
        if let Some(&index) = candidates.iter().find(accepts) {
            return &mut self.groups[index];
        }
        candidates.push(self.groups.len());
        self.groups.push_mut(SeedGroup {
            sweep: sweep.to_owned(),
            by_seed: IndexMap::new(),
        })
    }
}

impl SeedGroup<'_> {
    /// Whether a run whose jobs have this group's sources is one of the group's runs, or another
    /// seed of them.
    fn accepts(&self, run: &Run, jobs: &JobsById<'_>) -> bool {
        if let Some((same_seed, _)) = self.by_seed.get(&run.seed) {
            return same_seed.jobs == run.jobs;
        }
        let (first, _) = self.by_seed[0];
        let mut pairs = first.jobs.values().zip(run.jobs.values());
        first.jobs.keys().eq(run.jobs.keys())
            && pairs.all(|(a, b)| a == b || jobs[a].0.differs_only_by_seed(jobs[b].0))
    }
}

/// Every job of the sweeps by id, with its version and the digests of its inputs.
fn index_jobs<'a>(sweeps: &[SweepResults<'a>]) -> JobsById<'a> {
    let mut jobs = HashMap::new();
    for graph in sweeps.iter().map(|sweep| &sweep.plan.graph) {
        let digests = Vec::from_iter(graph.inputs.iter().map(Input::digest));
        for job in &graph.jobs {
            let inputs = job.inputs.iter().map(|(role, id)| (role, digests[id.0]));
            jobs.insert(job.id, (job, (job.version, inputs.collect())));
        }
    }
    jobs
}

/// Lists the runs of all groups. Each run gets its values on the axes of every sweep, because one
/// sweep may vary a parameter that another keeps fixed.
fn flatten(configs: Vec<Config<'_>>) -> Vec<(Run, RunResult)> {
    let groups = configs.iter().flat_map(|config| &config.groups);
    let runs = groups.flat_map(|group| group.by_seed.values().map(|(run, _)| *run));
    let axes: HashSet<&Name> = runs.clone().flat_map(|run| run.cell.keys()).collect();
    let sweep_key = unused_key(SWEEP_KEY, runs.map(|run| &run.params));
    let mut merged = Vec::new();
    for config in configs {
        let is_ambiguous = config.groups.len() > 1;
        for group in config.groups {
            for (run, result) in group.by_seed.into_values() {
                let mut run = run.clone();
                run.cell = run.params.clone();
                run.cell.retain(|key, _| axes.contains(key));
                if is_ambiguous {
                    let id = group.sweep.as_str().into();
                    run.params.insert(sweep_key.clone(), id);
                }
                merged.push((run, result));
            }
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{plan, results};

    /// The seed and the `sweep_id` of each merged run. The sweeps' ids are `a` and `b`.
    fn merged(plans: &[Plan; 2]) -> Vec<String> {
        let sweeps = plans.iter().zip(["a", "b"]).map(|(plan, id)| SweepResults {
            id: id.to_owned(),
            plan,
            results: results(plan),
        });
        let describe = |(run, _): (Run, RunResult)| {
            let sweep = run.params.get(SWEEP_KEY).and_then(Value::as_str);
            format!("{}{}", run.params["seed"], sweep.unwrap_or_default())
        };
        merge_sweeps(sweeps.collect())
            .into_iter()
            .map(describe)
            .collect()
    }

    #[test]
    fn seeds_from_two_sweeps_are_merged_and_a_shared_run_counts_once() {
        let command = "train lr0.1-s{{seed}}";
        let plans = [
            plan(command, &[0.1], &[1, 2]),
            plan(command, &[0.1], &[2, 12]),
        ];
        assert_eq!(merged(&plans), ["1", "2", "12"]);
    }

    #[test]
    fn another_command_line_is_kept_apart_even_if_it_differs_as_the_seeds_do() {
        let plans = [
            plan("train --depth 1 {{seed}}", &[0.1], &[1]),
            plan("train --depth 2 {{seed}}", &[0.1], &[2]),
        ];
        assert_eq!(merged(&plans), ["1a", "2b"]);
    }

    #[test]
    fn a_run_that_waits_for_a_search_is_left_out() {
        let mut plans = [plan("train", &[0.1], &[1]), plan("train", &[0.1], &[2])];
        plans[1].table.runs[0].jobs.clear();
        assert_eq!(merged(&plans), ["1"]);
    }

    #[test]
    fn an_added_key_avoids_the_users_keys() {
        let params = Params::from([("id".into(), Value::Int(1)), ("id_".into(), Value::Int(1))]);
        assert_eq!(&*unused_key("id", [&params].into_iter()), "id__");
    }
}
