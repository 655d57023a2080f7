//! Finds the parameters that can reach a user's program only through the file `ORCH_PARAMS`.
//!
//! The runner checks whether a job with such parameters opens that file.

use std::collections::{BTreeSet, HashMap};

use sweeps::{Action, COMMAND, JobGraph, Name, SEED, differing_keys};

/// Fills in [`required`](sweeps::UserCommand::required) and
/// [`unpassed`](sweeps::UserCommand::unpassed) for every job that runs a command.
///
/// `is_used` says whether a key has an effect without `ORCH_PARAMS`.
pub(super) fn mark(graph: &mut JobGraph, set_keys: &[Name], is_used: impl Fn(&str) -> bool) {
    let groups = LaunchGroups::new(graph);
    let mut used_cache: HashMap<Name, bool> = HashMap::new();
    for (position, job) in graph.jobs.iter_mut().enumerate() {
        let Action::Command(command) = &mut job.action else {
            continue;
        };
        let differing = groups.differing_keys.get(&groups.first_job[position]);
        // A seed that is not passed only asks for repeats.
        for key in job.params.keys().filter(|key| key.as_ref() != SEED) {
            let is_used = *used_cache
                .entry(key.clone())
                .or_insert_with(|| is_used(key));
            if differing.is_some_and(|keys| keys.contains(key))
                || !is_used && set_keys.contains(key)
            {
                command.required.push(key.clone());
            } else if !is_used {
                command.unpassed.push(key.clone());
            }
        }
    }
}

/// Groups the jobs that are launched identically: with the same command line, folder and
/// dependencies. Within a group, a program can tell the jobs apart only by `ORCH_PARAMS`.
struct LaunchGroups {
    /// For each job, the position of the first job of its group.
    first_job: Vec<usize>,
    /// The keys in which a group's jobs differ, by the position of the group's first job.
    differing_keys: HashMap<usize, BTreeSet<Name>>,
}

impl LaunchGroups {
    fn new(graph: &JobGraph) -> Self {
        let mut groups = Self {
            first_job: (0..graph.jobs.len()).collect(),
            differing_keys: HashMap::new(),
        };
        let mut first_by_launch = HashMap::with_capacity(graph.jobs.len());
        for (position, job) in graph.jobs.iter().enumerate() {
            let (Some(command), Some(folder)) = (job.command(), job.inputs.get(COMMAND)) else {
                continue;
            };
            let command_line = command.template.digest(&job.params);
            let launch = (command_line, &job.needs, &graph.inputs[folder.0].name);
            let first = *first_by_launch.entry(launch).or_insert(position);
            groups.first_job[position] = first;
            if first != position {
                let keys = differing_keys(&graph.jobs[first].params, &job.params);
                groups
                    .differing_keys
                    .entry(first)
                    .or_default()
                    .extend(keys.cloned());
            }
        }
        groups
    }
}
