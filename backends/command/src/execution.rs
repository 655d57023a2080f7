//! Executes users' commands: the process, its environment and its metrics.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use engine::runner::AttemptSpec;
use engine::workload::Workload;
use store::{Attempt, AttemptFolder, FinalMetrics, HistoryReader, IoContext, JobFolder};
use sweeps::{COMMAND, Job};

/// The workload of users' own programs, which report their own metrics.
#[derive(Debug)]
pub struct Commands;

impl Workload for Commands {
    fn executes(&self, job: &Job) -> bool {
        // A command with dependencies belongs to the workload that planned those.
        job.command().is_some() && job.needs.is_empty()
    }

    fn command(&self, spec: &AttemptSpec, files: &AttemptFolder) -> Result<Command> {
        let argv = spec.job.argv().unwrap_or_default();
        let (program, args) = argv.split_first().context("the job has no command")?;
        let (_, working_directory) = spec
            .inputs
            .get(COMMAND)
            .context("the plan gives the command no working directory")?;
        let params = files.params();
        fs::write(&params, serde_json::to_vec(&spec.job.params)?).io_context("write", &params)?;

        // `~` is expanded only now, so that the job's id is the same for every user.
        let mut command = if program.starts_with("~/") {
            Command::new(sweeps::written_path(program, working_directory))
        } else {
            Command::new(program)
        };
        let threads = spec.threads.to_string();
        command
            .args(args)
            .current_dir(working_directory)
            .env("PWD", working_directory)
            .env("ORCH_JOB", spec.job.id.to_string())
            .env("ORCH_PARAMS", params)
            .env("ORCH_OUT", files.out())
            .env(
                "ORCH_CHECKPOINTS",
                spec.store.job(spec.job.id).checkpoints(),
            )
            .env("ORCH_METRICS", files.metrics())
            .env("ORCH_THREADS", &threads);
        // Without these defaults every job starts a thread per core, and Python's log lags by hours.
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

    fn collect(&self, spec: &AttemptSpec, attempt: &Attempt) -> Result<FinalMetrics> {
        read_metrics(&spec.store.job(spec.job.id), attempt).context("ORCH_METRICS")
    }
}

/// The final value of each metric that the program has reported, up to and including `attempt`.
fn read_metrics(job: &JobFolder, attempt: &Attempt) -> Result<FinalMetrics> {
    ensure!(
        job.attempt(attempt.number).metrics().exists(),
        "the program has deleted the file"
    );
    let mut history = HistoryReader::default();
    history.update(job, attempt.number, u64::MAX)?;
    history
        .result(attempt.world_size)
        .map_err(|message| anyhow!(message))
}
