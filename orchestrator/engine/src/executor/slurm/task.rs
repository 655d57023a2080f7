//! The runner that Slurm starts on a node, for one job.

use std::path::Path;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context as _, bail};
use launch::ProcessTag;
use serde::{Deserialize, Serialize};

use super::heartbeat;
use crate::exit::Exit;
use crate::runner::channel::ControlChannel;
use crate::runner::{AttemptResult, AttemptSpec, attempt};
use crate::workload::Workloads;

/// The hidden command that a batch script runs.
pub const SUBCOMMAND: &str = "task";
/// The file in a job's folder that holds its [`AttemptSpec`].
pub const SPEC_FILE: &str = "slurm.order";

/// A command that inspects a job holds its lock for a moment, so the task tries to lock it this often.
const MAX_LOCK_TRIES: usize = 50;
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(200);

/// The part of an [`AttemptSpec`] that only an attempt on a Slurm node has.
#[derive(Debug, Serialize, Deserialize)]
pub struct NodeSpec {
    /// The number of GPUs that Slurm is asked for.
    pub gpus: u32,
    /// The array's name and the task's `SLURM_JOB_ID`, once the task has started.
    pub task: Option<(String, String)>,
}

/// Runs the job in the folder at `path`, if it is still submitted as `array_name`.
pub fn main(array_name: &str, path: &Path, workloads: Workloads) -> anyhow::Result<Exit> {
    let mut channel = ControlChannel::disconnected()?;
    let mut spec: AttemptSpec = store::read_json(&path.join(SPEC_FILE))?
        .with_context(|| format!("the job's {SPEC_FILE} is missing"))?;
    let node = spec
        .node
        .as_mut()
        .context("the attempt is not meant for a node")?;
    let task_id = env::var("SLURM_JOB_ID").context("SLURM_JOB_ID is not set")?;
    let folder = spec.store.job(spec.job.id);
    if !folder.assign_task(array_name, &task_id)? {
        bail!("{array_name} was submitted twice, and its other task has the job");
    }
    node.task = Some((array_name.to_owned(), task_id));
    if node.gpus > 0 {
        // Only for the attempt's record: Slurm has chosen the GPUs and set CUDA_VISIBLE_DEVICES.
        spec.gpus = launch::visible_gpus().unwrap_or_default();
    }
    // A requeued task reads the same file again, and must not reuse its tag.
    spec.tag = ProcessTag::random();
    heartbeat::start(folder.clone(), array_name.to_owned(), spec.tag);
    for _ in 0..MAX_LOCK_TRIES {
        if !folder.is_submitted_as(array_name)? {
            bail!("the job is no longer meant for {array_name}");
        }
        let result = attempt::run(&spec, workloads.of(&spec.job), &mut channel)?;
        if let AttemptResult::Ended(attempt) = result {
            return Ok(match (attempt.success(), attempt.failure()) {
                (Some(_), _) => Exit::Done,
                (_, Some(_)) => Exit::Failed,
                _ => Exit::Suspended,
            });
        }
        thread::sleep(LOCK_RETRY_DELAY);
    }
    bail!("another process holds the job's lock")
}
