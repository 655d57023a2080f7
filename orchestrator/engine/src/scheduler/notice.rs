//! The scheduler's messages to the user.

use launch::Gpu;

use super::{GpuIndex, JobIndex};
use crate::output::{counted, size};

/// A decision or finding that the user should see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A job runs again after a failure.
    Retrying(JobIndex),
    /// A job that ran out of memory on a shared GPU runs again without sharing.
    RetryingOnWholeGpu(JobIndex),
    /// A job that was killed while other jobs ran runs again alone.
    RetryingAlone(JobIndex),
    /// A job that failed on a suspect GPU runs again on another.
    RetryingOnOtherGpu(JobIndex),
    /// A GPU gets no more jobs, because jobs keep failing on it.
    Quarantined(GpuIndex),
    /// A GPU's quarantine has ended, because its failed jobs fail on other GPUs too.
    Reinstated(GpuIndex),
    /// A GPU has stopped answering.
    GpuLost(GpuIndex),
    /// A lost GPU answers again.
    GpuRecovered(GpuIndex),
    /// A job, and every job with the same resources, would not start even on an idle host.
    CannotStart(JobIndex, Shortage),
}

/// A resource of which a job needs more than the host can offer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Shortage {
    /// Too few cores.
    Cores { needed: usize, available: usize },
    /// Too few bytes of host memory.
    Memory { needed: u64, available: u64 },
    /// Too few usable GPUs. `unusable` gives the reason for each of the other GPUs.
    Gpus {
        needed: usize,
        available: usize,
        unusable: Vec<(GpuIndex, Unusable)>,
    },
}

/// Why a job cannot use a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unusable {
    /// The GPU is too old for the job, or has less memory than the job declares.
    Unsuitable,
    /// The GPU is not in the pool.
    Removed,
    /// The GPU does not answer.
    Lost,
    /// The GPU is quarantined.
    Quarantined,
}

impl Notice {
    /// The text to show. `title` names a job, and `gpus` is the list that [`GpuIndex`] refers to.
    pub fn message(&self, title: impl Fn(JobIndex) -> String, gpus: &[Gpu]) -> String {
        match self {
            Self::Retrying(job) => format!("trying {} again", title(*job)),
            Self::RetryingOnWholeGpu(job) => {
                format!("trying {} again with a GPU to itself", title(*job))
            }
            Self::RetryingAlone(job) => format!(
                "trying {} again alone, in case the kernel killed it because the machine ran out of memory",
                title(*job)
            ),
            Self::RetryingOnOtherGpu(job) => format!("trying {} again on another GPU", title(*job)),
            Self::Quarantined(gpu) => {
                format!("{} is set aside: jobs keep dying on it", gpus[gpu.0])
            }
            Self::Reinstated(gpu) => format!(
                "{} is back in use: its failed jobs fail on other GPUs too",
                gpus[gpu.0]
            ),
            Self::GpuLost(gpu) => format!(
                "warning: {} does not answer, and gets no jobs until it does",
                gpus[gpu.0]
            ),
            Self::GpuRecovered(gpu) => format!("{} answers again", gpus[gpu.0]),
            Self::CannotStart(job, shortage) => format!(
                "warning: {} cannot start: it {}",
                title(*job),
                shortage.describe(gpus)
            ),
        }
    }
}

impl Shortage {
    /// Completes a sentence about a job, as in "a job needs 8 cores, and this machine has 4".
    pub fn describe(&self, gpus: &[Gpu]) -> String {
        match self {
            Self::Cores { needed, available } => format!(
                "needs {} (`cpus`), and this machine has {available}",
                counted(*needed, "core")
            ),
            Self::Memory { needed, available } => format!(
                "needs {} of `memory`, and this machine has {}",
                size(*needed),
                size(*available)
            ),
            Self::Gpus {
                needed,
                available,
                unusable,
            } => {
                let needed = counted(*needed, "GPU");
                let mut text = format!("needs {needed}, and the pool has {available}");
                for (gpu, reason) in unusable {
                    let reason = match reason {
                        Unusable::Unsuitable => "is too small or too old for it",
                        Unusable::Removed => "is not in the pool (`orch devices add` adds it)",
                        Unusable::Lost => "does not answer",
                        Unusable::Quarantined => "is set aside, since jobs keep dying on it",
                    };
                    text += &format!("; {} {reason}", gpus[gpu.0]);
                }
                text
            }
        }
    }
}
