//! The status of a stored sweep and of its jobs, as users see them.

use std::cell::LazyCell;
use std::fmt;

use serde::{Serialize, Serializer};
use store::JobState;
use sweeps::Plan;

use crate::names::positions;
use crate::search::{awaits_winner, finished_rounds};

/// A job's [`JobState`], with the pending jobs that cannot start set apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobStatus {
    Done,
    Running,
    Failed,
    /// The job needs a job that has failed or is blocked.
    Blocked,
    Pending,
}

impl JobStatus {
    /// Every status, in the order in which counts are shown.
    pub const ALL: [Self; 5] = [
        Self::Done,
        Self::Running,
        Self::Failed,
        Self::Blocked,
        Self::Pending,
    ];

    /// The word for the status in text and JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Running => "running",
            Self::Failed => "failed",
            Self::Blocked => "blocked",
            Self::Pending => "pending",
        }
    }
}

/// The status of each of a plan's jobs, given their states in the same order.
pub fn job_statuses(plan: &Plan, states: &[JobState]) -> Vec<JobStatus> {
    let positions = LazyCell::new(|| positions(plan));
    let mut statuses = Vec::with_capacity(states.len());
    for (job, state) in plan.graph.jobs.iter().zip(states) {
        let blocks = |need| {
            matches!(
                statuses[positions[need]],
                JobStatus::Failed | JobStatus::Blocked
            )
        };
        statuses.push(match state {
            JobState::Done(_) => JobStatus::Done,
            JobState::Running(_) => JobStatus::Running,
            JobState::Failed(_) => JobStatus::Failed,
            JobState::Pending if job.needs.values().any(blocks) => JobStatus::Blocked,
            JobState::Pending => JobStatus::Pending,
        });
    }
    statuses
}

/// The state of a whole sweep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SweepState {
    /// A coordinator runs the sweep.
    Running,
    /// No coordinator is left, but jobs are still running or queued in Slurm.
    Finishing,
    /// A job has failed, or a search has found no winner.
    Failed,
    /// Jobs remain to be run, and none has failed.
    Stopped,
    Done,
}

impl SweepState {
    /// The state of a sweep that no coordinator runs. `is_in_slurm` says that Slurm still has jobs of it.
    pub fn without_coordinator(plan: &Plan, statuses: &[JobStatus], is_in_slurm: bool) -> Self {
        if is_in_slurm || statuses.contains(&JobStatus::Running) {
            Self::Finishing
        } else if statuses.contains(&JobStatus::Failed)
            || finished_rounds(plan).any(|round| round.winner.is_none())
        {
            Self::Failed
        } else if statuses.contains(&JobStatus::Pending) || awaits_winner(plan) {
            Self::Stopped
        } else {
            Self::Done
        }
    }
}

impl fmt::Display for SweepState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Running => "running",
            Self::Finishing => "finishing",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
            Self::Done => "done",
        })
    }
}

impl Serialize for SweepState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
