//! How the engine runs the paper's stages, and users' commands that the paper scores.

use std::process::Command;

use anyhow::{Result, ensure};
use cover_protocol::settings::stage;
use diagnostic::Diagnostic;
use engine::runner::AttemptSpec;
use engine::worker::{self, Device, StageContext, StageOutcome};
use engine::workload::{Requirements, Workload};
use launch::Card;
use store::{Attempt, AttemptFolder, FinalMetrics};
use sweeps::{Job, Value};

use super::own::Exchange;
use crate::cuda;
use crate::programs::Commands;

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

    fn check_gpu(&self, job: &Job, gpu: Option<&Card>) -> Result<()> {
        if let Some(gpu) = gpu {
            return cuda::check_gpu(gpu.capability, is_bf16(job));
        }
        // A login node need not have the driver that the compute nodes have.
        ensure!(cfg!(feature = "cuda"), cuda::NOT_BUILT);
        Ok(())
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
        super::stages::run(context)
    }
}

fn is_bf16(job: &Job) -> bool {
    job.params.get("precision").and_then(Value::as_str) == Some("bf16")
}

/// Users' commands that read a prepared corpus and write predictions, which the paper scores.
#[derive(Debug)]
pub struct ScoredCommands;

impl Workload for ScoredCommands {
    fn executes(&self, job: &Job) -> bool {
        !job.is_built_in() && job.needs.contains_key(stage::PREPARE)
    }

    fn command(&self, spec: &AttemptSpec, files: &AttemptFolder) -> Result<Command> {
        let mut command = Commands.command(spec, files)?;
        if let Some(exchange) = Exchange::of(&spec.job, &spec.store, files.out())? {
            command
                .env("ORCH_CORPUS", exchange.corpus)
                .env("ORCH_PREDICTIONS", exchange.predictions);
        }
        Ok(command)
    }

    fn collect(&self, spec: &AttemptSpec, attempt: &Attempt) -> Result<FinalMetrics> {
        let files = spec.store.job(spec.job.id).attempt(attempt.number);
        if let Some(exchange) = Exchange::of(&spec.job, &spec.store, files.out())? {
            exchange.collect()?;
        }
        let mut reported = Commands.collect(spec, attempt)?;
        if !reported.metrics.is_empty() {
            let note =
                "a scored command's own metrics are not in the table; `orch show JOB` prints them";
            reported.notes.push(note.to_owned());
        }
        Ok(reported)
    }
}
