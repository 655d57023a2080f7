//! The job graph: jobs, their dependencies and their input files.

pub(crate) mod builder;
pub(crate) mod context;
pub(crate) mod input;
pub(crate) mod job;
pub(crate) mod patterns;
pub(crate) mod template;

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use crate::{Input, Job, JobId, Run};

/// The jobs to run, and the files that they read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobGraph {
    /// Every job once, each after the jobs that it needs.
    pub jobs: Vec<Job>,
    pub inputs: Vec<Input>,
}

/// An index into [`JobGraph::inputs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct InputId(pub usize);

impl JobGraph {
    /// A graph of some of this graph's jobs, with only the inputs that they read.
    pub(crate) fn subgraph<'a>(&self, jobs: impl Iterator<Item = &'a Job>) -> Self {
        let mut jobs: Vec<Job> = jobs.cloned().collect();
        let mut used = IndexSet::new();
        for id in jobs.iter_mut().flat_map(|job| job.inputs.values_mut()) {
            let (position, _) = used.insert_full(*id);
            *id = InputId(position);
        }
        let inputs = used.iter().map(|id| self.inputs[id.0].clone()).collect();
        Self { jobs, inputs }
    }
}

/// Looks up a graph's jobs by id.
pub(crate) struct JobIndex<'a> {
    jobs: &'a [Job],
    positions: HashMap<JobId, usize>,
}

impl<'a> JobIndex<'a> {
    pub fn new(jobs: &'a [Job]) -> Self {
        let positions = jobs.iter().map(|job| job.id).zip(0..).collect();
        Self { jobs, positions }
    }

    /// The jobs of `runs` and all their dependencies, in the graph's order.
    pub fn needed_by<'r>(
        &self,
        runs: impl Iterator<Item = &'r Run>,
    ) -> std::vec::IntoIter<&'a Job> {
        let mut stack: Vec<JobId> = runs.flat_map(|run| run.jobs.values().copied()).collect();
        let mut found = BTreeSet::new();
        while let Some(id) = stack.pop() {
            if let Some(&position) = self.positions.get(&id)
                && found.insert(position)
            {
                stack.extend(self.jobs[position].needs.values());
            }
        }
        Vec::from_iter(found.into_iter().map(|position| &self.jobs[position])).into_iter()
    }
}
