//! Starts jobs: GPU discovery and reservation, supervised local processes, and [`slurm`].
//!
//! A coordinator hands each job to a runner from its [`RunnerPool`]. The runner takes a
//! [`Reservation`] on the job's GPUs, starts the job under a [`Supervisor`], and outlives the
//! coordinator if necessary. Every process of a job carries the job's [`ProcessTag`], by which it
//! can be found even after both the coordinator and the runner were killed.

mod gpus;
mod hold;
mod lock_holder;
mod process;
mod reservation;
mod runners;
mod sampler;
pub mod slurm;
mod supervisor;
mod tag;

pub use gpus::{Gpu, GpuError, cuda_ordinals, find_gpus, visible_gpus};
pub use hold::GpuHolds;
pub use lock_holder::lock_holder;
pub use reservation::{ExclusiveMode, GpuReservations, GpuUsage, MemoryRequest, Reservation};
pub use runners::{RunnerEvent, RunnerId, RunnerPool, restore_process_name, self_command};
pub use sampler::{GpuSampler, GpuSamples};
pub use supervisor::{SupervisedJob, Supervisor, WakeReason};
pub use tag::{KILL_TIMEOUT, ProcessTag};
