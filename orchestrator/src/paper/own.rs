//! A user's own method as one more row: what it is given, and what is taken from it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cover_protocol::corpus::Corpus;
use cover_protocol::settings::stage;
use cover_protocol::submission;
use store::Store;
use sweeps::Job;

use super::stages::{CORPUS, PREDICTIONS};

/// The files of one attempt of a scored program.
pub struct Exchange {
    /// `ORCH_CORPUS`.
    pub corpus: PathBuf,
    /// `ORCH_PREDICTIONS`.
    pub predictions: PathBuf,
}

impl Exchange {
    /// `None` if the job's command is not scored. `out` is the attempt's output folder.
    pub fn of(job: &Job, store: &Store, out: &Path) -> Result<Option<Self>> {
        let Some(&id) = job.needs.get(stage::PREPARE) else {
            return Ok(None);
        };
        let prepare = store.job(id);
        let done = prepare.success()?.context("its corpus has been deleted")?;
        Ok(Some(Self {
            corpus: prepare.output_file(&done, CORPUS)?,
            predictions: out.join("predictions.jsonl"),
        }))
    }

    /// Checks the predictions, and puts their table beside them.
    pub fn collect(&self) -> Result<()> {
        let table = submission::read(&self.predictions, &Corpus::open(&self.corpus)?);
        table
            .context("ORCH_PREDICTIONS")?
            .save(&self.predictions.with_file_name(PREDICTIONS))
    }
}
