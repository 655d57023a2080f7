//! The coordinator: the process that runs one sweep.
//!
//! [`prepare`] checks a sweep and stores its plan, and [`PreparedSweep::run`] runs it. One event loop
//! owns the sweep's state. It feeds what happens to the scheduler, and passes the scheduler's actions
//! to an executor. Whatever can block has a thread of its own: Slurm's commands, NVML, the jobs'
//! progress files, the search driver, and the terminal behind the [`Observer`].

mod background;
mod event_loop;
mod jobs;
mod progress;
mod publisher;
mod report;
mod searches;
mod signals;
mod sweep;
#[cfg(test)]
mod tests;

pub use jobs::ProgramEnvs;
pub(crate) use jobs::{JobBatch, JobLoader};
pub use progress::{JobProgress, describe_progress, worker_progress};
pub use report::{GpuReport, SweepReport, describe_usage};
pub use sweep::{PreparedSweep, SweepConfig, SweepOutcome, prepare};

/// Receives what a sweep has to tell its user. No method may block.
pub trait Observer: Send + Sync {
    /// Lines that the user should see, such as a failure or a search's winner.
    fn message(&self, text: &str);

    /// A line about routine progress, which a live view makes redundant.
    fn log(&self, text: &str);

    /// The sweep's current report, about twice a second.
    fn report(&self, report: &SweepReport);
}
