//! Runs users' commands.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context as _, Result};
use engine::runner::AttemptSpec;
use engine::workload::Workload;
use store::{At, AttemptFolder};
use sweeps::{COMMAND, Job};

/// The workload of users' own programs.
#[derive(Debug)]
pub struct Commands;

impl Workload for Commands {
    fn executes(&self, job: &Job) -> bool {
        !job.is_built_in() && job.needs.is_empty()
    }

    fn command(&self, order: &AttemptSpec, files: &AttemptFolder) -> Result<Command> {
        let argv = order.job.argv().unwrap_or_default();
        let (program, arguments) = argv.split_first().context("the job has no command")?;
        let folder = order.store.job(order.job.id);
        fs::write(files.params(), serde_json::to_vec(&order.job.params)?)
            .at("write", &files.params())?;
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
            .args(arguments)
            .current_dir(home)
            .env("PWD", home)
            .env("ORCH_JOB", order.job.id.to_string())
            .env("ORCH_PARAMS", files.params())
            .env("ORCH_OUT", files.out())
            .env("ORCH_CHECKPOINTS", folder.checkpoints())
            .env("ORCH_METRICS", files.metrics())
            .env("ORCH_THREADS", &threads);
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
}
