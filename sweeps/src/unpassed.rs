//! Finds the parameters that can reach a user's program only through `ORCH_PARAMS`.
//!
//! The runner checks whether such a job opens that file.

use std::collections::{BTreeSet, HashMap};

use crate::SEED;
use crate::{COMMAND, Input, Job, Name};

/// Fills in [`Job::unpassed`] and [`Job::required`] for every command's job.
///
/// `is_used` says whether a key has an effect without `ORCH_PARAMS`. `set` are the keys of `--set`.
pub(crate) fn mark(
    jobs: &mut [Job],
    inputs: &[Input],
    set: &BTreeSet<&Name>,
    is_used: impl Fn(&str) -> bool,
) {
    let distinguishing = distinguishing_keys(jobs, inputs);
    let mut used: HashMap<Name, bool> = HashMap::new();
    for (position, job) in jobs.iter_mut().enumerate() {
        let crate::Action::Command(command) = &mut job.action else {
            continue;
        };
        let differing = distinguishing.keys.get(&distinguishing.first[position]);
        // A seed that is not passed only asks for repeats.
        for key in job.params.keys().filter(|key| key.as_ref() != SEED) {
            let is_used = *used.entry(key.clone()).or_insert_with(|| is_used(key));
            if differing.is_some_and(|keys| keys.contains(key)) || !is_used && set.contains(key) {
                command.required.push(key.clone());
            } else if !is_used {
                command.unpassed.push(key.clone());
            }
        }
    }
}

/// What tells apart the jobs that have the same command line and environment.
struct Distinguishing {
    /// For each job, the position of the first job that is started in the same way.
    first: Vec<usize>,
    /// By that position, the keys in which those jobs differ.
    keys: HashMap<usize, BTreeSet<Name>>,
}

fn distinguishing_keys(jobs: &[Job], inputs: &[Input]) -> Distinguishing {
    let mut found = Distinguishing {
        first: (0..jobs.len()).collect(),
        keys: HashMap::new(),
    };
    let mut first_by_launch = HashMap::new();
    for (position, job) in jobs.iter().enumerate() {
        let Some(folder) = job.inputs.get(COMMAND) else {
            continue;
        };
        let launch = (job.argv(), &job.needs, &inputs[folder.0].name);
        let first = *first_by_launch.entry(launch).or_insert(position);
        found.first[position] = first;
        if first != position {
            let keys = found.keys.entry(first).or_default();
            keys.extend(crate::differing_keys(&jobs[first].params, &job.params).cloned());
        }
    }
    found
}
