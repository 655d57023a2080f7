//! The jobs that are ready, in the order in which they should start.
//!
//! Two things keep each operation cheap with 100,000 jobs:
//!
//! - Groups are ranked, not jobs. A new measurement moves one entry, however many seeds there are.
//! - Entries are kept in one lane for each [`Demand`]. If the first job of a lane does not fit, the
//!   others do not either, so trying the head of each lane finds a job that fits at any depth.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::graph::Job;
use super::job::RetryMode;
use super::{GpuMemory, InitialState, JobIndex, JobResources, JobSpec, JobStats};

/// Identifies a set of jobs with the same [`JobSpec::group`] and the same resources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct GroupIndex(usize);

/// Everything that decides whether a queued job fits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Demand {
    pub resources: JobResources,
    pub retry_mode: RetryMode,
    /// The measured peak of GPU memory, in whole GiB so that the lanes stay few.
    measured_gib: Option<u64>,
}

/// The first job of a lane.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate<'a> {
    pub job: JobIndex,
    pub demand: &'a Demand,
    /// The peak bytes of GPU memory measured for the job's group.
    pub measured_peak: Option<u64>,
}

/// A queue position. Smaller goes first, and variants and fields are compared in their order here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    /// A job that goes before all groups, first in, first out.
    Front(u64),
    Ranked {
        cpu_only: bool,
        /// The failures of an earlier run must not keep the untried jobs from running.
        failed_before: bool,
        no_dependants: bool,
        /// One job of each group starts early, since any group could turn out to be the longest.
        started: bool,
        measured: bool,
        /// The seconds if measured, or else the cost. The bits of a positive float sort as it does.
        length: Reverse<u64>,
    },
}

/// The first queued job of a group. Entries are ordered by priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    priority: Priority,
    group: GroupIndex,
    job: JobIndex,
}

/// The queued jobs of a group, and the measurements of its finished jobs.
#[derive(Debug, Default)]
struct Group {
    resources: JobResources,
    cost: f64,
    /// Whether each job failed in an earlier run, and its index.
    queued: BTreeSet<(bool, JobIndex)>,
    /// The lane and entry that stand for the first of `queued`.
    entry: Option<(Demand, Entry)>,
    has_dependants: bool,
    started: bool,
    finished: u32,
    total_seconds: f64,
    peak_gpu_memory: Option<u64>,
}

impl Group {
    fn mean_seconds(&self) -> Option<f64> {
        (self.finished > 0).then(|| self.total_seconds / f64::from(self.finished))
    }

    fn demand(&self, retry_mode: RetryMode) -> Demand {
        let is_measured = self.resources.gpu_memory == GpuMemory::Measured;
        let peak = self.peak_gpu_memory.filter(|_| is_measured);
        Demand {
            resources: self.resources.clone(),
            retry_mode,
            measured_gib: peak.map(|bytes| bytes >> 30),
        }
    }
}

/// The priority queue of ready jobs.
#[derive(Debug, Default)]
pub(super) struct Queue {
    groups: Vec<Group>,
    group_indices: HashMap<(usize, JobResources), GroupIndex>,
    /// No lane is empty.
    lanes: BTreeMap<Demand, BTreeSet<Entry>>,
    /// The lane and entry of each job that was queued by [`Self::push_front`].
    front: HashMap<JobIndex, (Demand, Entry)>,
    front_pushes: u64,
    len: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Finds or creates the group of a job.
    pub fn group_for(&mut self, spec: &JobSpec) -> GroupIndex {
        let key = (spec.group, spec.resources.clone());
        *self.group_indices.entry(key).or_insert_with(|| {
            self.groups.push(Group {
                resources: spec.resources.clone(),
                cost: spec.cost,
                ..Group::default()
            });
            GroupIndex(self.groups.len() - 1)
        })
    }

    /// Moves a group ahead of the groups on which no job depends.
    pub fn mark_has_dependants(&mut self, group: GroupIndex) {
        if !self.groups[group.0].has_dependants {
            self.groups[group.0].has_dependants = true;
            self.rerank(group);
        }
    }

    /// Queues a job at the rank of its group.
    pub fn push(&mut self, index: JobIndex, job: &Job) {
        if job.retry_mode != RetryMode::default() {
            // The job does not fit wherever the rest of its group fits, so it needs its own entry.
            return self.push_front(index, job);
        }
        let queued = &mut self.groups[job.group.0].queued;
        queued.insert((failed_before(job), index));
        self.len += 1;
        self.rerank(job.group);
    }

    /// Queues a job ahead of all groups.
    pub fn push_front(&mut self, index: JobIndex, job: &Job) {
        self.front_pushes += 1;
        let entry = Entry {
            priority: Priority::Front(self.front_pushes),
            group: job.group,
            job: index,
        };
        let demand = self.groups[job.group.0].demand(job.retry_mode);
        self.lanes.entry(demand.clone()).or_default().insert(entry);
        self.front.insert(index, (demand, entry));
        self.len += 1;
    }

    /// Takes out a job, which must be queued.
    pub fn remove(&mut self, index: JobIndex, job: &Job) {
        if let Some((demand, entry)) = self.front.remove(&index) {
            self.remove_entry(&demand, entry);
        }
        let group = &mut self.groups[job.group.0];
        group.queued.remove(&(failed_before(job), index));
        group.started = true;
        self.len -= 1;
        self.rerank(job.group);
    }

    /// The first job of each lane, best first.
    pub fn candidates(&self) -> Vec<Candidate<'_>> {
        let lanes = self.lanes.iter();
        let mut heads: Vec<_> = lanes
            .filter_map(|(demand, lane)| Some((lane.first()?, demand)))
            .collect();
        heads.sort_unstable_by_key(|&(entry, _)| entry);
        let candidates = heads.into_iter().map(|(entry, demand)| Candidate {
            job: entry.job,
            demand,
            measured_peak: self.groups[entry.group.0].peak_gpu_memory,
        });
        candidates.collect()
    }

    /// Adds the measurements of a successful job to its group.
    pub fn record(&mut self, index: GroupIndex, stats: JobStats) {
        let group = &mut self.groups[index.0];
        group.started = true;
        group.finished += 1;
        group.total_seconds += stats.seconds;
        group.peak_gpu_memory = group.peak_gpu_memory.max(stats.gpu_memory);
        self.rerank(index);
    }

    /// The mean running time of the group's successful jobs.
    pub fn mean_seconds(&self, group: GroupIndex) -> Option<f64> {
        self.groups[group.0].mean_seconds()
    }

    /// Replaces the entry of a group that has changed.
    fn rerank(&mut self, index: GroupIndex) {
        if let Some((demand, entry)) = self.groups[index.0].entry.take() {
            self.remove_entry(&demand, entry);
        }
        let group = &mut self.groups[index.0];
        let Some(&(failed_before, job)) = group.queued.first() else {
            return;
        };
        let seconds = group.mean_seconds();
        let entry = Entry {
            priority: Priority::Ranked {
                cpu_only: group.resources.gpus == 0,
                failed_before,
                no_dependants: !group.has_dependants,
                started: group.started,
                measured: seconds.is_some(),
                length: Reverse(seconds.unwrap_or(group.cost).to_bits()),
            },
            group: index,
            job,
        };
        let demand = group.demand(RetryMode::default());
        self.lanes.entry(demand.clone()).or_default().insert(entry);
        group.entry = Some((demand, entry));
    }

    fn remove_entry(&mut self, demand: &Demand, entry: Entry) {
        if let Some(lane) = self.lanes.get_mut(demand) {
            lane.remove(&entry);
            if lane.is_empty() {
                self.lanes.remove(demand);
            }
        }
    }
}

fn failed_before(job: &Job) -> bool {
    job.spec.initial == InitialState::FailedBefore
}
