//! Where a job runs: the pool of GPUs, local processes that leave nothing behind, and [`slurm`].
//!
//! A coordinator hands each job to one of its [`RunnerPool`]. The runner takes a [`Reservation`] on
//! the job's cards, starts the job under a [`Supervisor`], and outlives the coordinator if it has
//! to. Every process of a job carries the job's [`ProcessTag`], by which it is found even when both the
//! coordinator and the runner were killed.

mod deprecated;
mod gpus;
mod process;
mod reservation;
mod runners;
pub mod slurm;
mod supervisor;
mod tag;

pub use gpus::{Gpu, GpuError, cuda_ordinals, find_gpus, visible_gpus};
pub use reservation::{ExclusiveMode, GpuReservations, GpuUsage, MemoryRequest, Reservation};
pub use runners::{RunnerEvent, RunnerId, RunnerPool, restore_process_name, self_command};
pub use supervisor::{SupervisedJob, Supervisor, WakeReason};
pub use tag::{KILL_TIMEOUT, ProcessTag};

pub use deprecated::*;
