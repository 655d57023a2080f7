//! Builds the command that starts a job's process.

use std::fs::File;
use std::process::{Command, Stdio};

use store::{At, AttemptFolder};

use super::AttemptSpec;
use crate::workload::Workload;

/// Writes the files that the job is given, and returns what starts it.
pub fn prepare(
    order: &AttemptSpec,
    workload: &dyn Workload,
    files: &AttemptFolder,
) -> anyhow::Result<Command> {
    let mut command = workload.command(order, files)?;
    let log = File::options()
        .create(true)
        .append(true)
        .open(files.log())
        .at("create", &files.log())?;
    command
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log);
    // Slurm sets CUDA_VISIBLE_DEVICES for the cards that it gives.
    if order.node.is_none() || order.gpu_count() == 0 {
        let is_worker = order.job.is_built_in();
        command.envs(crate::machine::gpu_variables(&order.gpus, is_worker));
    }
    Ok(command)
}
