//! Decides which job runs when, and on which GPUs.
//!
//! [`Scheduler::step`] is a synchronous function from an [`Event`] to [`Action`]s. The scheduler
//! reads no clock and touches no file or process, so the same code serves local processes, Slurm
//! and the tests.
//!
//! | Part | Question that it answers |
//! |---|---|
//! | `graph` | What is the status of each job, and are its dependencies done? |
//! | `queue` | In which order should the ready jobs start? |
//! | `allocator` | Which queued job fits now, and for which job are resources held back? |
//! | `host` | Are there enough cores and memory? |
//! | `gpu_pool` | Which GPUs are usable and have room? |
//! | `gpu_failures` | Do failures point to a faulty GPU? |
//! | `breaker` | Does every job of a stage fail? |
//! | `state` | What follows from each event? |

mod allocator;
mod breaker;
mod event;
mod gpu_failures;
mod gpu_pool;
mod graph;
mod host;
mod job;
mod notice;
mod progress;
mod queue;
mod state;
#[cfg(test)]
mod tests;

pub use allocator::GpuHold;
pub use event::{Action, Event, Halt, JobEnd, Launch};
pub use gpu_pool::{GpuIndex, GpuState};
pub use host::Limits;
pub use job::{GpuMemory, InitialState, JobIndex, JobResources, JobSpec, JobStats};
pub use notice::{Notice, Shortage, Unusable};
pub use progress::{SweepProgress, WaitReason};
pub use state::Scheduler;
