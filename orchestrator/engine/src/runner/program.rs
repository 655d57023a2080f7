//! The process of a job: a user's command, or one of our workers.

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, File};
use std::process::{Command, Stdio};

use anyhow::Context as _;
use store::{At, AttemptFolder, JobFolder};
use sweeps::COMMAND;

use super::Order;
use crate::paper::own::Exchange;
use crate::worker::{self, Dependency, Device, Reporter};

/// Writes the files that the job is given, and returns what starts it.
pub fn prepare(order: &Order, files: &AttemptFolder) -> anyhow::Result<Command> {
    let folder = order.store.job(order.job.id);
    let (mut command, params) = match order.job.command.split_first() {
        Some((program, arguments)) => {
            let mut command = users_command(order, &folder, files, program)?;
            command.args(arguments);
            (command, serde_json::to_vec(&order.job.params)?)
        }
        None => {
            let mut command = launch::own_program();
            command.arg(worker::SUBCOMMAND).arg(files.params());
            command.env("RAYON_NUM_THREADS", order.threads.to_string());
            (
                command,
                serde_json::to_vec(&context(order, &folder, files)?)?,
            )
        }
    };
    fs::write(files.params(), params).at("write", &files.params())?;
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
    if order.node.is_none() || order.gpus() == 0 {
        let is_worker = order.job.command.is_empty();
        command.envs(crate::machine::gpu_variables(&order.cards, is_worker));
    }
    Ok(command)
}

fn users_command(
    order: &Order,
    folder: &JobFolder,
    files: &AttemptFolder,
    program: &str,
) -> anyhow::Result<Command> {
    let (_, home) = order
        .inputs
        .get(COMMAND)
        .context("the plan gives a command no folder")?;
    let threads = order.threads.to_string();
    // Only now is `~` expanded, so that the job's id is the same for every user.
    let mut command = match program.starts_with("~/") {
        true => Command::new(sweeps::written_path(program, home)),
        false => Command::new(program),
    };
    command
        .current_dir(home)
        .env("PWD", home)
        .env("ORCH_JOB", order.job.id.to_string())
        .env("ORCH_PARAMS", files.params())
        .env("ORCH_OUT", files.out())
        .env("ORCH_CHECKPOINTS", folder.checkpoints())
        .env("ORCH_METRICS", files.metrics())
        .env("ORCH_THREADS", &threads);
    if let Some(exchange) = Exchange::of(&order.job, &order.store, files.out())? {
        command
            .env("ORCH_CORPUS", exchange.corpus)
            .env("ORCH_PREDICTIONS", exchange.predictions);
    }
    // Otherwise every job would start a thread for each core, and Python's log would lag by hours.
    for (name, value) in [
        ("OMP_NUM_THREADS", threads.as_str()),
        ("PYTHONUNBUFFERED", "1"),
    ] {
        if env::var_os(name).is_none() {
            command.env(name, value);
        }
    }
    Ok(command)
}

fn context(
    order: &Order,
    folder: &JobFolder,
    files: &AttemptFolder,
) -> anyhow::Result<worker::Context> {
    let mut needs = BTreeMap::new();
    for (role, params) in &order.needs {
        let needed = order.store.job(order.job.needs[role]);
        let success = needed
            .success()?
            .with_context(|| format!("the result of `{role}` has been deleted"))?;
        let folder = needed.output(&success)?;
        needs.insert(
            role.clone(),
            Dependency {
                params: params.clone(),
                folder,
            },
        );
    }
    Ok(worker::Context {
        job: order.job.clone(),
        inputs: order
            .inputs
            .iter()
            .map(|(role, (_, path))| (role.clone(), path.clone()))
            .collect(),
        needs,
        out: files.out().to_owned(),
        checkpoints: folder.checkpoints(),
        device: if order.gpus() == 0 {
            Device::Cpu
        } else {
            Device::Gpu
        },
        threads: order.threads,
        reporter: Reporter::new(files.progress()),
    })
}
