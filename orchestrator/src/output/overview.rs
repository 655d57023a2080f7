//! Describes the status of a plan's jobs in text, for `status`, `report` and the end of a sweep.

use engine::coordinator::{describe_progress, worker_progress};
use engine::status::{JobStatus, SweepState, job_statuses};
use store::{Attempt, JobState, Store};
use sweeps::{Job, Plan};

use super::{counted, duration, last_lines};
use crate::built_in::REPORTER;
use crate::names::JobTitles;

/// The maximum number of failed jobs that are listed, and likewise of blocked jobs.
const MAX_LISTED: usize = 10;
/// The number of lines of a failed job's output that are shown.
const TAIL_LINES: usize = 5;

/// A plan's jobs with their statuses and titles.
pub struct Overview<'a> {
    plan: &'a Plan,
    states: &'a [JobState],
    statuses: Vec<JobStatus>,
    pub titles: JobTitles<'a>,
}

/// One job of an [`Overview`].
pub struct JobOverview<'a> {
    pub job: &'a Job,
    pub status: JobStatus,
    /// The attempt that is running or has failed.
    pub attempt: Option<&'a Attempt>,
}

impl<'a> Overview<'a> {
    /// `states` has the state of each of the plan's jobs.
    pub fn new(plan: &'a Plan, states: &'a [JobState]) -> Self {
        Self {
            plan,
            states,
            statuses: job_statuses(plan, states),
            titles: JobTitles::new(plan, REPORTER),
        }
    }

    /// The job at a position in the plan.
    pub fn job(&self, position: usize) -> JobOverview<'a> {
        JobOverview {
            job: &self.plan.graph.jobs[position],
            status: self.statuses[position],
            attempt: match &self.states[position] {
                JobState::Running(attempt) | JobState::Failed(attempt) => Some(attempt),
                JobState::Done(_) | JobState::Pending => None,
            },
        }
    }

    /// All jobs, in the plan's order.
    pub fn jobs(&self) -> impl Iterator<Item = JobOverview<'a>> {
        (0..self.statuses.len()).map(|position| self.job(position))
    }

    pub fn with_status(&self, status: JobStatus) -> impl Iterator<Item = JobOverview<'a>> {
        self.jobs().filter(move |job| job.status == status)
    }

    pub fn count(&self, status: JobStatus) -> usize {
        self.statuses.iter().filter(|&&own| own == status).count()
    }

    /// The sweep's state. `has_coordinator` says that a coordinator runs the sweep, and
    /// `is_in_slurm` that Slurm still has some of its jobs.
    pub fn sweep_state(&self, has_coordinator: bool, is_in_slurm: bool) -> SweepState {
        if has_coordinator {
            SweepState::Running
        } else {
            SweepState::without_coordinator(self.plan, &self.statuses, is_in_slurm)
        }
    }

    /// The number of jobs with each status, such as "5 jobs: 3 done, 2 failed".
    pub fn counts(&self) -> String {
        let mut parts = Vec::new();
        for status in JobStatus::ALL {
            let count = self.count(status);
            if count > 0 {
                parts.push(format!("{count} {}", status.as_str()));
            }
        }
        let pending: usize = self.plan.search.pending.values().sum();
        if pending > 0 {
            parts.push(format!("and about {pending} more after a search"));
        }
        let total = counted(self.statuses.len(), "job");
        format!("{total}: {}", parts.join(", "))
    }

    /// Lists the failed jobs with the end of their output, and then the jobs that they block.
    pub fn failures(&self) -> String {
        let mut text = String::new();
        for status in [JobStatus::Failed, JobStatus::Blocked] {
            let word = status.as_str();
            for JobOverview { job, attempt, .. } in self.with_status(status).take(MAX_LISTED) {
                let title = self.titles.with_id(job);
                match attempt.and_then(Attempt::failure) {
                    Some(failure) => {
                        text += &format!("{word} {title}: {}\n", failure.message);
                        text += &last_lines(&failure.tail, TAIL_LINES);
                    }
                    None => text += &format!("{word} {title}\n"),
                }
            }
            let omitted = self.count(status).saturating_sub(MAX_LISTED);
            if omitted > 0 {
                text += &format!("and {omitted} more {word} (`orch status --jobs` lists all)\n");
            }
        }
        text
    }

    /// Lists the running jobs, each with its device, its time so far and its progress.
    pub fn running(&self, store: &Store) -> String {
        let mut text = String::new();
        for JobOverview { job, attempt, .. } in self.with_status(JobStatus::Running) {
            let Some(attempt) = attempt else { continue };
            text += &format!(
                "running {} on {} for {}",
                self.titles.with_id(job),
                describe_device(attempt),
                duration(attempt.seconds())
            );
            if let Some(progress) = worker_progress(&store.job(job.id)) {
                text += &format!(": {}", describe_progress(&progress));
            }
            text.push('\n');
        }
        text
    }
}

/// Where an attempt runs: its Slurm node, its GPUs, or "CPU".
fn describe_device(attempt: &Attempt) -> String {
    if let Some(id) = &attempt.slurm_job {
        format!("{} (Slurm job {id})", attempt.host)
    } else if attempt.gpus.is_empty() {
        "CPU".to_owned()
    } else {
        let gpus = attempt.gpus.iter().map(|gpu| format!("GPU {}", gpu.index));
        Vec::from_iter(gpus).join(", ")
    }
}
