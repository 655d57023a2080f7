//! How far a sweep has got, and how long the rest will take.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::JobIndex;
use super::graph::{Job, JobGraph, Status};
use super::queue::Queue;

/// The jobs of a sweep, counted by status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SweepProgress {
    /// The jobs that have a result.
    pub done: usize,
    /// The jobs that this sweep is running.
    pub running: usize,
    /// The jobs that have failed with no retry left, or were cancelled.
    pub failed: usize,
    /// The jobs that depend on a failed job.
    pub blocked: usize,
    /// The number of other jobs, by the reason why they have not started.
    pub waiting: Vec<(WaitReason, usize)>,
    /// The estimated time until the sweep ends.
    pub seconds_left: Option<f64>,
}

/// What a job that has not started is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitReason {
    /// A job that it depends on.
    Dependency,
    /// Another sweep, which is running the same job.
    OtherSweep,
    /// Free cores, or a place within `--jobs`.
    Slot,
    /// Free host memory.
    Memory,
    /// A GPU with enough free memory.
    #[serde(rename = "card")]
    Gpu,
    /// More GPUs than are usable at present.
    UsableGpus,
    /// Slurm, in whose queue the job is pending.
    Slurm,
    /// The running jobs, which will show whether every job fails.
    #[serde(rename = "proof")]
    FailureCheck,
    /// The next run of the sweep, since this run is stopping.
    #[serde(rename = "next_time")]
    Stopping,
}

impl WaitReason {
    /// Completes "3 waiting …".
    pub fn description(self) -> &'static str {
        match self {
            Self::Dependency => "for an earlier job",
            Self::OtherSweep => "for another sweep that runs them",
            Self::Slot => "for a free slot",
            Self::Memory => "for free memory",
            Self::Gpu => "for a GPU with room",
            Self::UsableGpus => "for GPUs that were removed, are set aside or do not answer",
            Self::Slurm => "for Slurm",
            Self::FailureCheck => "to see whether the running jobs fail like all before them",
            Self::Stopping => "for the next run, since this one is stopping",
        }
    }
}

impl SweepProgress {
    /// The number of jobs in the sweep, apart from the skipped ones.
    pub fn total(&self) -> usize {
        let waiting: usize = self.waiting.iter().map(|(_, count)| count).sum();
        self.done + self.running + self.failed + self.blocked + waiting
    }

    /// Counts the jobs. Also returns those that have yet to start, and are not blocked.
    pub(super) fn count(
        jobs: &JobGraph,
        wait_reason: impl Fn(&Job) -> WaitReason,
    ) -> (Self, Vec<JobIndex>) {
        let mut progress = Self::default();
        let mut pending = Vec::new();
        let mut has_no_result = vec![false; jobs.len()];
        for (index, job) in jobs.iter() {
            let is_blocked = job.status == Status::Waiting
                && job.spec.needs.iter().any(|need| has_no_result[need.0]);
            has_no_result[index.0] = is_blocked || job.status == Status::Failed;
            match job.status {
                _ if is_blocked => progress.blocked += 1,
                Status::Done => progress.done += 1,
                Status::Running => progress.running += 1,
                Status::Failed => progress.failed += 1,
                Status::Skipped => {}
                Status::Waiting | Status::Queued | Status::External => {
                    pending.push(index);
                    progress.add_waiting(wait_reason(job));
                }
            }
        }
        (progress, pending)
    }

    fn add_waiting(&mut self, reason: WaitReason) {
        match self.waiting.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, count)) => *count += 1,
            None => self.waiting.push((reason, 1)),
        }
    }
}

/// The elapsed and remaining time of a job that is not done.
#[derive(Clone, Copy, Debug)]
pub(super) struct JobTime {
    pub job: JobIndex,
    pub seconds_spent: f64,
    /// The remaining seconds, if the job reports them itself.
    pub reported_left: Option<f64>,
}

/// Estimates the time until the `running` and `pending` jobs are done.
///
/// A job takes as long as the others of its group. If none of them has been timed, its cost is
/// converted at the seconds per cost measured for its stage. There is no estimate while that rate
/// is unknown for most of the remaining cost.
pub(super) fn estimate_seconds_left(
    jobs: &JobGraph,
    queue: &Queue,
    running: &[JobTime],
    pending: &[JobIndex],
) -> Option<f64> {
    let mut projected = HashMap::new();
    for time in running {
        if let Some(left) = time.reported_left {
            projected.insert(jobs[time.job].group, time.seconds_spent + left);
        }
    }
    let group_seconds = |job: &Job| {
        let measured = queue.mean_seconds(job.group);
        measured.or_else(|| projected.get(&job.group).copied())
    };
    let stages = jobs.iter().map(|(_, job)| job.spec.stage + 1).max()?;
    let mut stage_seconds = vec![0.0; stages];
    let mut stage_cost = vec![0.0; stages];
    for (_, job) in jobs.iter() {
        if let Some(seconds) = group_seconds(job) {
            stage_seconds[job.spec.stage] += seconds;
            stage_cost[job.spec.stage] += job.spec.cost;
        }
    }
    let expected_seconds = |job: &Job| {
        let stage = job.spec.stage;
        let by_cost = || stage_seconds[stage] / stage_cost[stage] * job.spec.cost;
        group_seconds(job).or((stage_cost[stage] > 0.0).then(by_cost))
    };

    let not_started = pending.iter().map(|&job| JobTime {
        job,
        seconds_spent: 0.0,
        reported_left: None,
    });
    let mut total = 0.0;
    let mut longest = 0.0_f64;
    let mut known_cost = 0.0;
    let mut unknown_cost = 0.0;
    for time in not_started.chain(running.iter().copied()) {
        let job = &jobs[time.job];
        let expected = expected_seconds(job).map(|whole| (whole - time.seconds_spent).max(0.0));
        if let Some(left) = time.reported_left.or(expected) {
            total += left;
            longest = longest.max(left);
            known_cost += job.spec.cost;
        } else {
            unknown_cost += job.spec.cost;
        }
    }
    let is_known = !running.is_empty() && unknown_cost < known_cost;
    is_known.then(|| longest.max(total / running.len() as f64))
}
