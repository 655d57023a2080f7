//! The scheduler's inputs and outputs.

use launch::{GpuUsage, MemoryRequest};
use nix::sys::signal::Signal;
use store::{Failure, FailureCause};

use super::{GpuIndex, JobIndex, JobStats, Notice};

/// An input to [`super::Scheduler::step`].
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Time has passed.
    Tick,
    /// A new reading of every GPU, with `None` for a GPU that does not answer.
    GpuUsage(Vec<Option<GpuUsage>>),
    /// A job that was launched, orphaned or external is no longer running.
    Ended(JobIndex, JobEnd),
    /// Launch no more jobs.
    Halt(Halt),
    /// Stop a job, or keep it from starting.
    Cancel(JobIndex),
    /// Run one failed or cancelled job again, or all of them.
    Retry(Option<JobIndex>),
    /// Put a GPU into the pool, and end its quarantine if it has one.
    AddGpu(GpuIndex),
    /// Launch no more jobs on a GPU.
    RemoveGpu {
        /// The GPU to remove.
        gpu: GpuIndex,
        /// Whether the GPU's jobs are stopped and moved to other GPUs.
        evict: bool,
    },
}

/// How a launch ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobEnd {
    /// The job has a result.
    Succeeded(JobStats),
    /// The attempt failed.
    Failed(FailureCause),
    /// The attempt failed by a SIGKILL that orch did not send, which is how the kernel ends a
    /// process when the host runs out of memory.
    Killed,
    /// The job was told to stop before it had finished.
    Stopped,
    /// The job was interrupted through no fault of its own, and goes back to the queue.
    Preempted,
    /// The job's runner died.
    RunnerDied,
    /// The job did not start, because another process had claimed it.
    ClaimedElsewhere,
    /// The job did not start, because its GPUs had filled up since the last reading.
    GpuFull,
}

/// How programs report that one of their child processes was killed by SIGKILL: PyTorch's data
/// loader, `torchrun`, `torch.multiprocessing`, joblib, Python's `subprocess`, and Open MPI.
const CHILD_KILLED: [&str; 6] = [
    "is killed by signal: Killed",
    "Signal 9 (SIGKILL) received",
    "terminated with signal SIGKILL",
    "{SIGKILL(-9)}",
    "died with <Signals.SIGKILL: 9>",
    "exited on signal 9 (Killed)",
];

impl JobEnd {
    /// Classifies the failure of an attempt that ran on this host.
    pub fn from_failure(failure: &Failure) -> Self {
        let was_killed = failure.exit_code() == 128 + Signal::SIGKILL as i32
            || CHILD_KILLED.iter().any(|text| failure.tail.contains(text));
        if failure.cause == FailureCause::Error && was_killed {
            Self::Killed
        } else {
            Self::Failed(failure.cause)
        }
    }
}

/// Why no more jobs are launched.
///
/// The order matters: a later reason overrides an earlier one, and from `Interrupted` on the
/// running jobs are stopped too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Halt {
    /// A job failed under `--fail-fast`.
    FailFast,
    /// Every job of a stage that was tried has failed.
    AllFailing,
    /// None of the remaining jobs can ever start. A [`Notice::CannotStart`] has given the reason.
    Unschedulable,
    /// The store cannot be written.
    StoreError,
    /// The user asked to stop. Running jobs may save first.
    Interrupted,
    /// The user asked to stop at once.
    Killed,
}

/// An output of [`super::Scheduler::step`], for the coordinator to carry out.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Start a job. Exactly one [`Event::Ended`] must follow.
    Launch(Launch),
    /// Stop a running job.
    Stop {
        /// The job to stop.
        job: JobIndex,
        /// Whether the job is killed with no time to save.
        kill: bool,
    },
    /// Show a message to the user.
    Notify(Notice),
}

/// A job to start, with the resources that it is given.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    /// The job to start.
    pub job: JobIndex,
    /// The job's GPUs, in ascending order.
    pub gpus: Vec<GpuIndex>,
    /// The memory to reserve on each of the GPUs.
    pub gpu_memory: MemoryRequest,
    /// The number of CPU threads that the job should use.
    pub threads: usize,
}
