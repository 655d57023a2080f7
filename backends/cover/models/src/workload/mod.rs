//! How the engine runs the paper's stages, and users' commands that the paper scores.

mod scored_commands;

use std::process::Command;

use anyhow::Result;
use diagnostic::Diagnostic;
use engine::runner::AttemptSpec;
use engine::worker::{self, Device, StageContext, StageOutcome};
use engine::workload::{Requirements, Workload};
use launch::Gpu;
use store::AttemptFolder;
use sweeps::{Job, Value};

use crate::{cuda, stages};
pub use scored_commands::ScoredCommands;

/// The paper's built-in stages, which run in worker processes.
#[derive(Debug)]
pub struct Stages;

impl Workload for Stages {
    fn executes(&self, job: &Job) -> bool {
        job.is_built_in()
    }

    fn requirements(&self, job: &Job) -> Requirements {
        let needs_gpu = is_bf16(job).then(|| {
            Diagnostic::new("the plan trains in bf16, which needs a GPU").hint(
                "`orch sweep RECIPE --devices cpu` would go ahead in f32, which takes weeks at full size",
            )
        });
        Requirements {
            max_gpus: 1,
            // The decoder decides how many layers to recompute from the memory that is free.
            whole_gpu: true,
            // One thread builds each step, and another launches its kernels.
            min_threads: 2,
            needs_gpu,
        }
    }

    fn check_gpu(&self, job: &Job, gpu: Option<&Gpu>) -> Result<()> {
        match gpu {
            Some(gpu) => cuda::check_gpu(gpu.capability, is_bf16(job)),
            // A login node need not have the driver that the compute nodes have.
            None => cuda::check_enabled(),
        }
    }

    fn command(&self, spec: &AttemptSpec, files: &AttemptFolder) -> Result<Command> {
        worker::command(spec, files)
    }

    fn init_worker(&self, context: &StageContext) -> Result<()> {
        if context.device == Device::Gpu {
            cuda::activate()?;
        }
        Ok(())
    }

    fn run_stage(&self, context: &StageContext) -> Result<StageOutcome> {
        stages::run(context)
    }
}

fn is_bf16(job: &Job) -> bool {
    job.params.get("precision").and_then(Value::as_str) == Some("bf16")
}
