//! The runner: a process that locks a job, starts and monitors its program, and commits the outcome.
//!
//! An [`AttemptSpec`] holds everything that an attempt needs, and the runner writes the outcome to
//! the store itself. A job therefore finishes even if the coordinator has died, or is on another
//! host as under Slurm.

pub mod attempt;
pub mod channel;
mod inputs;
mod log;
mod monitor;
mod out_of_memory;
mod writers;

use std::collections::BTreeMap;
use std::path::PathBuf;

use launch::{Gpu, GpuReservations, KILL_TIMEOUT, MemoryRequest, ProcessTag};
use serde::{Deserialize, Serialize};
use store::{Attempt, JobFolder, Store, SweepId};
use sweeps::{Input, Job, Name, Params};

use crate::executor::slurm::task::NodeSpec;
use crate::exit::explain;
use crate::workload::Workloads;
pub use attempt::written_since;
use channel::ControlChannel;
pub(crate) use monitor::GRACE_PERIOD;

/// The hidden subcommand that starts a runner.
pub const SUBCOMMAND: &str = "runner";

/// A message from the coordinator to a runner.
#[derive(Debug, Serialize, Deserialize)]
pub enum RunnerRequest {
    /// Make this attempt, and reply with an [`AttemptResult`].
    Run(Box<AttemptSpec>),
    /// Stop the running job: with SIGTERM and time to save, or with SIGKILL if `at_once` is set.
    Stop { at_once: bool },
}

/// Everything that a runner needs for one attempt at one job.
#[derive(Debug, Serialize, Deserialize)]
pub struct AttemptSpec {
    pub store: Store,
    /// The sweep that launches the attempt.
    pub sweep: SweepId,
    /// The commit of the recipe's repository, for the attempt's record.
    pub git_commit: Option<String>,
    pub job: Job,
    /// The job's inputs by role: each as the plan pinned it, with its path on this host.
    pub inputs: BTreeMap<Name, (Input, PathBuf)>,
    /// The parameters of the job's dependencies, by role.
    pub needs: BTreeMap<Name, Params>,
    /// The number of the last attempt that the coordinator has seen. If another sweep has since made
    /// an attempt that failed, the runner reports that failure and does not run the job again.
    pub known_attempt: u32,
    /// The `WANDB_*` variables for a user's program.
    #[serde(default)]
    pub wandb: wandb::ProgramEnv,
    /// Where the runner reserves the job's GPU memory.
    #[serde(rename = "ledger")]
    pub reservations: GpuReservations,
    #[serde(rename = "cards")]
    pub gpus: Vec<Gpu>,
    /// The memory to reserve on each GPU.
    #[serde(rename = "share")]
    pub gpu_memory: MemoryRequest,
    /// The number of CPU threads that the job is told to use.
    pub threads: usize,
    /// The tag that all the attempt's processes carry.
    #[serde(rename = "mark")]
    pub tag: ProcessTag,
    /// Set if the attempt runs on a Slurm node.
    pub node: Option<NodeSpec>,
}

impl AttemptSpec {
    /// The number of GPUs that the job gets.
    pub fn gpu_count(&self) -> u32 {
        match &self.node {
            Some(node) => node.gpus,
            None => self.gpus.len() as u32,
        }
    }

    /// Whether the attempt runs on a Slurm node.
    fn is_on_slurm(&self) -> bool {
        self.node.is_some()
    }

    /// The name of the Slurm job array and the task's id, if the attempt runs on Slurm.
    fn slurm_task(&self) -> Option<&(String, String)> {
        self.node.as_ref()?.task.as_ref()
    }
}

/// A runner's reply to [`RunnerRequest::Run`].
#[derive(Debug, Serialize, Deserialize)]
pub enum AttemptResult {
    /// The record of the job's last attempt, which has ended. Another sweep may have made it.
    Ended(Box<Attempt>),
    /// Another process holds the job's lock, or has submitted the job to Slurm.
    AlreadyClaimed,
    /// One of the GPUs has filled up since the coordinator chose it.
    GpuFull,
    /// An error of the store or the machine, which would hit the next job too.
    Error(String),
}

/// The entry point of a runner. Serves requests from stdin until the coordinator closes it.
pub fn main(workloads: Workloads) -> anyhow::Result<()> {
    let mut channel = ControlChannel::open()?;
    while let Some(spec) = channel.next_attempt()? {
        let result = attempt::run(&spec, workloads.of(&spec.job), &mut channel)
            .unwrap_or_else(|error| AttemptResult::Error(explain(&error)));
        channel.send(&result)?;
    }
    Ok(())
}

/// Kills the processes of the job's last attempt, if that attempt's runner has died.
pub fn clear_abandoned(folder: &JobFolder) -> anyhow::Result<()> {
    match folder.abandoned_attempt()? {
        Some(attempt) => kill_orphans(&attempt),
        None => Ok(()),
    }
}

/// Kills the processes of an attempt whose runner has died, and waits until they are gone.
fn kill_orphans(attempt: &Attempt) -> anyhow::Result<()> {
    let tag: ProcessTag = attempt.process_tag.parse().map_err(anyhow::Error::msg)?;
    Ok(tag.kill_all(KILL_TIMEOUT)?)
}
