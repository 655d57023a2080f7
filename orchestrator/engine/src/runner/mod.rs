//! The process that sees a job through: it claims, starts, watches and commits it.
//!
//! All that an attempt needs is in its [`AttemptSpec`], and all that comes of it is committed from here.
//! So a runner finishes its job without the coordinator, as it does on a node of Slurm.

pub(crate) mod attempt;
pub(crate) mod channel;
mod out_of_memory;
mod program;
pub mod task;
mod watch;
mod writers;

use std::collections::BTreeMap;
use std::path::PathBuf;

use launch::{Card, Ledger, Mark, Share};
use serde::{Deserialize, Serialize};
use store::{Attempt, JobFolder, Store, SweepId};
use sweeps::{Input, Job, Key, Params};

use crate::exit::explain;
use crate::workload::Workloads;
pub use attempt::written_since;
use channel::ControlChannel;

/// The hidden command that starts a runner.
pub const SUBCOMMAND: &str = "runner";

/// What a coordinator says to a runner.
#[derive(Debug, Serialize, Deserialize)]
pub enum RunnerRequest {
    Run(Box<AttemptSpec>),
    Stop { at_once: bool },
}

/// One attempt at one job.
#[derive(Debug, Serialize, Deserialize)]
pub struct AttemptSpec {
    pub store: Store,
    pub sweep: SweepId,
    pub git_commit: Option<String>,
    pub job: Job,
    /// Each input as it was pinned, and where it is on this host.
    pub inputs: BTreeMap<Key, (Input, PathBuf)>,
    /// The parameters of each job that it needs.
    pub needs: BTreeMap<Key, Params>,
    /// The latest attempt that the coordinator knows of. The failure of a later one, by another
    /// sweep, is passed on instead of repeated.
    pub known_attempt: u32,
    #[serde(default)]
    pub wandb: wandb::ProgramEnv,
    #[serde(rename = "ledger")]
    pub reservations: Ledger,
    #[serde(rename = "cards")]
    pub gpus: Vec<Card>,
    #[serde(rename = "share")]
    pub gpu_memory: Share,
    pub threads: usize,
    #[serde(rename = "mark")]
    pub tag: Mark,
    /// `None` for a runner on this host.
    pub node: Option<task::OnNode>,
}

impl AttemptSpec {
    /// How many GPUs the job has.
    pub fn gpu_count(&self) -> u32 {
        self.node
            .as_ref()
            .map_or(self.gpus.len() as u32, |node| node.gpus)
    }

    /// The name of its array and its id in Slurm, if it runs there.
    fn task(&self) -> Option<&(String, String)> {
        self.node.as_ref()?.task.as_ref()
    }
}

/// What came of an [`AttemptSpec`].
#[derive(Debug, Serialize, Deserialize)]
pub enum AttemptResult {
    /// This attempt has ended. Another sweep may have made it.
    Ended(Box<Attempt>),
    /// Another process has claimed the job.
    AlreadyClaimed,
    /// A card has filled up since the coordinator looked.
    GpuFull,
    /// The store or the machine failed us, as it would the next job.
    Error(String),
}

/// Serves orders from standard input until the coordinator is gone.
pub fn main(workloads: Workloads) -> anyhow::Result<()> {
    let mut line = ControlChannel::open()?;
    while let Some(order) = line.next_order()? {
        let reply = attempt::run(&order, workloads.of(&order.job), &mut line)
            .unwrap_or_else(|error| AttemptResult::Error(explain(&error)));
        line.reply(&reply)?;
    }
    Ok(())
}

/// Kills the processes of an attempt whose runner has died, and waits until they are gone.
fn kill_leftovers(attempt: &Attempt) -> anyhow::Result<()> {
    let mark: Mark = attempt.mark.parse().map_err(anyhow::Error::msg)?;
    Ok(mark.kill_all(launch::PATIENCE)?)
}

/// Kills what is left of the job's last attempt, if its runner was killed.
pub fn clear_abandoned(folder: &JobFolder) -> anyhow::Result<()> {
    folder
        .abandoned()?
        .map_or(Ok(()), |attempt| kill_leftovers(&attempt))
}
