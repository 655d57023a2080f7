//! The seam between the engine and what its jobs compute.

use std::fmt::Debug;
use std::process::Command;

use anyhow::{Result, bail};
use diagnostic::Diagnostic;
use launch::Card;
use store::AttemptFolder;
use sweeps::Job;

use crate::runner::AttemptSpec;

/// Executes one kind of job, such as users' commands or a paper's built-in stages.
pub trait Workload: Debug + Sync {
    /// Whether `job` is of this workload's kind.
    fn executes(&self, job: &Job) -> bool;

    /// What `job` needs of the machine, beyond the resources that its recipe asks for.
    fn requirements(&self, _job: &Job) -> Requirements {
        Requirements::default()
    }

    /// Fails if `job` cannot run on `gpu`. `None` stands for a GPU that Slurm has yet to choose.
    fn check_gpu(&self, _job: &Job, _gpu: Option<&Card>) -> Result<()> {
        Ok(())
    }

    /// Writes the files that an attempt's process reads, and returns the command that starts it.
    /// The runner adds the standard streams and the variables that select GPUs.
    fn command(&self, spec: &AttemptSpec, files: &AttemptFolder) -> Result<Command>;

    /// Checks and completes the output of a process that has exited with 0. An error fails the job.
    fn collect(&self, _spec: &AttemptSpec, _files: &AttemptFolder) -> Result<()> {
        Ok(())
    }

    /// The note for an attempt whose process has reported metrics, if tables leave those out.
    fn unused_metrics_note(&self) -> Option<&'static str> {
        None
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
    /// The workload that executes `job`. If there is none, the job fails when it is started.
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
            "this build of orch cannot run the stage `{}`",
            spec.job.stage
        )
    }
}
