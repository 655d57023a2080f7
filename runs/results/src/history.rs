//! Reads the metrics that a run's training has reported so far, one row per report.

use store::{HistoryReader, MetricsRow, Store};
use sweeps::{COMMAND, JobId, Run};

use crate::Reporter;

/// The job that does a run's training: the user's command, or else the workload's training stage.
pub fn training_job(reporter: &dyn Reporter, run: &Run) -> Option<JobId> {
    let built_in = || run.jobs.get(reporter.training_stage()?);
    run.jobs.get(COMMAND).or_else(built_in).copied()
}

/// A run's history. Passing the same `reader` again avoids rereading a command's earlier rows.
pub fn read(
    reporter: &dyn Reporter,
    store: &Store,
    run: &Run,
    reader: &mut HistoryReader,
) -> anyhow::Result<Vec<MetricsRow>> {
    let Some(job) = training_job(reporter, run) else {
        return Ok(Vec::new());
    };
    if run.jobs.contains_key(COMMAND) {
        Ok(reader.read(&store.job(job))?)
    } else {
        reporter.history(&store.job(job))
    }
}

/// As [`read`], but the values that a command's ranks reported for one step are averaged.
pub(crate) fn read_averaged_over_ranks(
    reporter: &dyn Reporter,
    store: &Store,
    run: &Run,
) -> anyhow::Result<Vec<MetricsRow>> {
    let rows = read(reporter, store, run, &mut HistoryReader::default())?;
    let Some(&job) = run.jobs.get(COMMAND) else {
        return Ok(rows);
    };
    let attempt = store.job(job).last_attempt()?;
    let world_size = attempt.and_then(|attempt| attempt.world_size);
    Ok(store::average_ranks(rows, world_size))
}
