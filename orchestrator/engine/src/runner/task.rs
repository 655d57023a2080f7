//! A runner that Slurm has started on a node, for one job.

use std::path::Path;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context as _, bail};
use launch::Mark;
use serde::{Deserialize, Serialize};

use super::channel::ControlChannel;
use super::{AttemptResult, AttemptSpec, attempt};
use crate::cluster::heartbeat;
use crate::exit::Exit;
use crate::workload::Workloads;

/// The hidden command that a batch script runs.
pub const SUBCOMMAND: &str = "task";
/// The file in a job's folder that holds its [`AttemptSpec`].
pub const ORDER: &str = "slurm.order";

/// Whoever looks at a job holds its lock for a moment, so a claim is tried this often.
const TRIES: usize = 50;
const PAUSE: Duration = Duration::from_millis(200);

/// What an order has besides, if it is for a node.
#[derive(Debug, Serialize, Deserialize)]
pub struct OnNode {
    /// The GPUs that Slurm is asked for.
    pub gpus: u32,
    /// The name of the array and the id of the task, once that has started.
    pub task: Option<(String, String)>,
}

/// Runs the job in `folder`, if it is still meant for the array `name`.
pub fn main(name: &str, folder: &Path, workloads: Workloads) -> anyhow::Result<Exit> {
    let mut line = ControlChannel::disconnected()?;
    let mut order: AttemptSpec =
        store::read_json(&folder.join(ORDER))?.context("the job's order is missing")?;
    let node = order.node.as_mut().context("the order is not for a node")?;
    let id = env::var("SLURM_JOB_ID").context("SLURM_JOB_ID is not set")?;
    let job = order.store.job(order.job.id);
    if !job.assign(name, &id)? {
        bail!("{name} was submitted twice, and its other task has the job");
    }
    node.task = Some((name.to_owned(), id));
    if node.gpus > 0 {
        // They are only for the record: Slurm has chosen them, and has set the variable.
        order.gpus = launch::visible_cards().unwrap_or_default();
    }
    // A task that is requeued reads the same order again.
    order.tag = Mark::random();
    heartbeat::start(job.clone(), name.to_owned(), order.tag);
    for _ in 0..TRIES {
        if !job.awaits(name)? {
            bail!("the job is no longer meant for {name}");
        }
        if let AttemptResult::Ended(attempt) =
            attempt::run(&order, workloads.of(&order.job), &mut line)?
        {
            return Ok(match (attempt.success(), attempt.failure()) {
                (Some(_), _) => Exit::Done,
                (_, Some(_)) => Exit::Failed,
                _ => Exit::Suspended,
            });
        }
        thread::sleep(PAUSE);
    }
    bail!("another process holds the job")
}
