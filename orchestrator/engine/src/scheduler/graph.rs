//! The jobs, their dependencies and their statuses.

use std::collections::HashSet;
use std::mem;
use std::ops::{Index, IndexMut};

use super::job::RetryMode;
use super::queue::GroupIndex;
use super::{InitialState, JobIndex, JobSpec};

/// Where a job stands in the scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    /// Some of the job's dependencies are not done.
    Waiting,
    Queued,
    Running,
    /// Another sweep is running the job.
    External,
    Done,
    /// The job has failed with no retry left, or was cancelled.
    Failed,
    Skipped,
}

/// A job, with the history of its attempts under this coordinator.
#[derive(Debug)]
pub(super) struct Job {
    pub spec: JobSpec,
    pub group: GroupIndex,
    pub status: Status,
    pub failures: u32,
    pub runner_deaths: u32,
    pub cancelled: bool,
    pub retry_mode: RetryMode,
    /// The number of dependencies that are not done.
    unmet_needs: usize,
    dependants: Vec<JobIndex>,
}

impl Job {
    /// Whether the job should move to the queue.
    pub fn is_ready(&self) -> bool {
        self.status == Status::Waiting && self.unmet_needs == 0
    }
}

/// All jobs, each after its dependencies.
#[derive(Debug, Default)]
pub(super) struct JobGraph {
    jobs: Vec<Job>,
}

impl JobGraph {
    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (JobIndex, &Job)> {
        (0..).map(JobIndex).zip(&self.jobs)
    }

    pub fn add(&mut self, spec: JobSpec, group: GroupIndex) -> JobIndex {
        let index = JobIndex(self.jobs.len());
        let mut unmet_needs = 0;
        for &need in &spec.needs {
            if self[need].status != Status::Done {
                self[need].dependants.push(index);
                unmet_needs += 1;
            }
        }
        let status = match spec.initial {
            InitialState::Pending | InitialState::FailedBefore => Status::Waiting,
            InitialState::Failed => Status::Failed,
            InitialState::Done(_) => Status::Done,
            InitialState::External => Status::External,
            InitialState::Orphaned => Status::Running,
            InitialState::Skipped => Status::Skipped,
        };
        self.jobs.push(Job {
            spec,
            group,
            status,
            failures: 0,
            runner_deaths: 0,
            cancelled: false,
            retry_mode: RetryMode::default(),
            unmet_needs,
            dependants: Vec::new(),
        });
        index
    }

    /// Marks a job as done, and returns the jobs that depend on it.
    pub fn complete(&mut self, job: JobIndex) -> Vec<JobIndex> {
        self[job].status = Status::Done;
        let dependants = mem::take(&mut self[job].dependants);
        for &dependant in &dependants {
            self[dependant].unmet_needs -= 1;
        }
        dependants
    }

    /// Whether `job` waits, directly or through other waiting jobs, for a job that matches.
    pub fn waits_for(&self, job: JobIndex, matches: impl Fn(JobIndex) -> bool) -> bool {
        let mut seen = HashSet::new();
        let mut stack = vec![job];
        while let Some(job) = stack.pop() {
            if self[job].status == Status::Waiting {
                let needs = self[job].spec.needs.iter().copied();
                if needs.clone().any(&matches) {
                    return true;
                }
                stack.extend(needs.filter(|&need| seen.insert(need)));
            }
        }
        false
    }
}

impl Index<JobIndex> for JobGraph {
    type Output = Job;

    fn index(&self, job: JobIndex) -> &Job {
        &self.jobs[job.0]
    }
}

impl IndexMut<JobIndex> for JobGraph {
    fn index_mut(&mut self, job: JobIndex) -> &mut Job {
        &mut self.jobs[job.0]
    }
}
