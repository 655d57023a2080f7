//! Executors: the places where jobs run.
//!
//! [`local`] runs jobs as processes on this host, and [`slurm`] submits them to a cluster.

#[cfg(test)]
pub(crate) mod fake;
pub(crate) mod local;
pub mod slurm;

use std::time::Duration;

use store::{Attempt, JobFolder, StoreError};

use crate::runner::AttemptSpec;
use crate::scheduler::{Halt, JobEnd, JobIndex};
use slurm::PendingReasons;

/// Runs attempts for a coordinator.
///
/// No method may block, since all are called on the coordinator's event loop. Each job that is
/// submitted or adopted gets exactly one event that ends it.
pub(crate) trait Executor {
    /// Whether jobs run on other hosts, where they should continue when the user logs out.
    const IS_REMOTE: bool = false;

    /// Starts an attempt, or queues it. After an error the executor does not have the job.
    fn submit(&mut self, job: JobIndex, spec: AttemptSpec) -> anyhow::Result<()>;

    /// Takes over a job that an earlier coordinator submitted. `known_attempt` is the job's latest
    /// attempt before that submission.
    fn adopt(&mut self, _job: JobIndex, _folder: JobFolder, _known_attempt: u32) {}

    /// Asks a job to save and stop, or kills it.
    fn cancel(&mut self, job: JobIndex, kill: bool) -> anyhow::Result<()>;

    /// Tells the executor that the sweep has halted, so that it starts no job that it has queued.
    fn halt(&mut self, _reason: Halt) {}

    /// Waits for the next event. Cancel-safe.
    async fn poll(&mut self) -> ExecutorEvent;

    /// The jobs that have started and not ended.
    fn running(&self) -> Vec<JobIndex>;

    /// Why the other submitted jobs have not started.
    fn pending(&self) -> PendingReasons {
        PendingReasons::new()
    }

    /// How long a cancelled job may take to end before the coordinator stops waiting for it.
    fn stop_timeout(&self, kill: bool) -> Duration;

    /// Releases the executor's processes and threads, within a few seconds. Jobs that are still
    /// running continue.
    async fn shutdown(self);
}

/// What an [`Executor`] reports.
#[derive(Debug)]
pub(crate) enum ExecutorEvent {
    /// An attempt at the job has ended, and is committed. Another sweep may have made it.
    Finished(JobIndex, Box<Attempt>),
    /// The job has left the executor without a committed attempt.
    Released(JobIndex, JobEnd),
    /// The job was cancelled in Slurm.
    Cancelled(JobIndex),
    /// Slurm has ended the job early, and it should be submitted again.
    Requeued { job: JobIndex, reason: &'static str },
    /// A line for the user.
    Message(String),
    /// A failure that the next job would meet too, so the sweep halts.
    Error(anyhow::Error),
}

impl ExecutorEvent {
    /// The job that this event ends, if any.
    fn ended_job(&self) -> Option<JobIndex> {
        match *self {
            Self::Finished(job, _)
            | Self::Released(job, _)
            | Self::Cancelled(job)
            | Self::Requeued { job, .. } => Some(job),
            Self::Message(_) | Self::Error(_) => None,
        }
    }
}

/// The job's latest attempt, if it has ended and is later than `known_attempt`.
pub(crate) fn new_finished_attempt(
    folder: &JobFolder,
    known_attempt: u32,
) -> Result<Option<Attempt>, StoreError> {
    let last = folder.last_attempt()?;
    Ok(last.filter(|last| last.end.is_some() && last.number > known_attempt))
}
