//! Runs a user's own method as one more row of the paper's tables.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use command::Commands;
use cover_protocol::corpus::Corpus;
use cover_protocol::outputs::{CORPUS, PREDICTIONS};
use cover_protocol::settings::stage;
use cover_protocol::user_predictions;
use engine::runner::AttemptSpec;
use engine::workload::Workload;
use store::{Attempt, AttemptFolder, FinalMetrics};
use sweeps::Job;

/// Users' commands with `scored = true`. Such a program reads a prepared corpus from `ORCH_CORPUS`
/// and writes its predictions to `ORCH_PREDICTIONS`, from which the paper's metrics are computed.
#[derive(Debug)]
pub struct ScoredCommands;

impl Workload for ScoredCommands {
    fn executes(&self, job: &Job) -> bool {
        job.command().is_some() && job.needs.contains_key(stage::PREPARE)
    }

    fn command(&self, spec: &AttemptSpec, files: &AttemptFolder) -> Result<Command> {
        let mut command = Commands.command(spec, files)?;
        command
            .env("ORCH_CORPUS", corpus_file(spec)?)
            .env("ORCH_PREDICTIONS", predictions_file(files.out()));
        Ok(command)
    }

    /// Checks the program's predictions, and converts them to a prediction table.
    fn collect(&self, spec: &AttemptSpec, attempt: &Attempt) -> Result<FinalMetrics> {
        let files = spec.store.job(spec.job.id).attempt(attempt.number);
        let corpus = Corpus::open(&corpus_file(spec)?)?;
        user_predictions::read(&predictions_file(files.out()), &corpus)
            .context("ORCH_PREDICTIONS")?
            .save(&files.out().join(PREDICTIONS))?;

        let mut reported = Commands.collect(spec, attempt)?;
        if !reported.metrics.is_empty() {
            let note =
                "a scored command's own metrics are not in the table; `orch show JOB` prints them";
            reported.notes.push(note.to_owned());
        }
        Ok(reported)
    }
}

/// The value of `ORCH_CORPUS`: the output of the job's `prepare` dependency.
fn corpus_file(spec: &AttemptSpec) -> Result<PathBuf> {
    let prepare = spec.store.job(spec.job.needs[stage::PREPARE]);
    let file = prepare.finished_file(CORPUS)?;
    file.context("the job's corpus has been deleted")
}

/// The value of `ORCH_PREDICTIONS` for an attempt whose output folder is `out`.
fn predictions_file(out: &Path) -> PathBuf {
    out.join("predictions.jsonl")
}
