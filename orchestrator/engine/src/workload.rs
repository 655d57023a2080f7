//! The interface between the engine and the code that its jobs run.
//!
//! A workload has three parts: `sweeps::Workload` plans its jobs, this module's [`Workload`] executes
//! them, and `results::Reporter` scores and reports its runs.

use std::fmt::Debug;
use std::process::Command;

use anyhow::{Result, bail};
use diagnostic::Diagnostic;
use launch::Gpu;
use store::{Attempt, AttemptFolder, FinalMetrics};
use sweeps::Job;

use crate::names::short;
use crate::runner::AttemptSpec;
use crate::worker::{StageContext, StageOutcome};

/// Executes one kind of job, such as users' commands or a paper's built-in stages.
pub trait Workload: Debug + Sync {
    /// Whether `job` is of this workload's kind.
    fn executes(&self, job: &Job) -> bool;

    /// What `job` needs of the machine, beyond the resources that its recipe asks for.
    fn requirements(&self, _job: &Job) -> Requirements {
        Requirements::default()
    }

    /// Fails if `job` cannot run on `gpu`. `None` stands for a GPU that Slurm has yet to choose.
    fn check_gpu(&self, _job: &Job, _gpu: Option<&Gpu>) -> Result<()> {
        Ok(())
    }

    /// Writes the files that an attempt's process reads, and returns the command that starts it.
    /// The runner adds the standard streams and the variables that select GPUs.
    fn command(&self, spec: &AttemptSpec, files: &AttemptFolder) -> Result<Command>;

    /// Checks the output of a job that has finished, and returns its metrics. An error fails the job.
    fn collect(&self, _spec: &AttemptSpec, _attempt: &Attempt) -> Result<FinalMetrics> {
        Ok(FinalMetrics::default())
    }

    /// Prepares a [worker](crate::worker) process for [`Workload::run_stage`]. This runs before the
    /// worker handles signals, so it may replace the process with `exec` without losing one.
    fn init_worker(&self, _context: &StageContext) -> Result<()> {
        Ok(())
    }

    /// Runs a job in a worker process. Only a workload whose [`Workload::command`] is
    /// [`crate::worker::command`] implements this.
    fn run_stage(&self, context: &StageContext) -> Result<StageOutcome> {
        bail!("this release has no stage `{}`", context.job.stage)
    }
}

/// What a job needs of the machine, beyond the resources that its recipe asks for.
#[derive(Clone, Debug)]
pub struct Requirements {
    /// The most GPUs that the job can use.
    pub max_gpus: u32,
    /// Whether the job needs all of a GPU's memory, unless its recipe sets `gpu_memory`.
    pub whole_gpu: bool,
    /// The CPU threads that the job keeps busy while it runs on a GPU.
    pub min_threads: usize,
    /// Why the job cannot run on the CPU, if it cannot.
    pub needs_gpu: Option<Diagnostic>,
}

impl Default for Requirements {
    fn default() -> Self {
        Self {
            max_gpus: u32::MAX,
            whole_gpu: false,
            min_threads: 1,
            needs_gpu: None,
        }
    }
}

/// The workloads that are built into a binary.
#[derive(Clone, Copy, Debug)]
pub struct Workloads(pub &'static [&'static dyn Workload]);

impl Workloads {
    /// The workload that executes `job`. If there is none, starting the job is an error.
    pub fn of(self, job: &Job) -> &'static dyn Workload {
        let found = self.0.iter().find(|workload| workload.executes(job));
        found.copied().unwrap_or(&Unsupported)
    }
}

/// Stands in for a workload that this binary was built without.
#[derive(Debug)]
struct Unsupported;

impl Workload for Unsupported {
    fn executes(&self, _job: &Job) -> bool {
        false
    }

    fn command(&self, spec: &AttemptSpec, _files: &AttemptFolder) -> Result<Command> {
        bail!(
            "this build of orch does not include the workload of the `{}` job {}",
            spec.job.stage,
            short(spec.job.id)
        )
    }
}
