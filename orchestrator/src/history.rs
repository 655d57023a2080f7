//! What a run's training has reported so far, a row at a time.

use cover_protocol::settings::stage;
use store::{Journal, Reading, Store, read_json};
use sweeps::{COMMAND, JobId, Run};

use crate::paper::stages::HISTORY;

/// The job that does a run's training: the user's program, or else ours.
pub fn training(run: &Run) -> Option<JobId> {
    run.jobs
        .get(COMMAND)
        .or(run.jobs.get(stage::TRAIN))
        .copied()
}

/// As [`of`], with one mean for the values that a program's ranks reported for one step.
pub fn averaged_over_ranks(store: &Store, run: &Run) -> anyhow::Result<Vec<Reading>> {
    let rows = of(store, run, &mut Journal::default())?;
    let Some(&job) = run.jobs.get(COMMAND) else {
        return Ok(rows);
    };
    let attempt = store.job(job).last_attempt()?;
    let world_size = attempt.and_then(|attempt| attempt.world_size);
    Ok(store::average_ranks(rows, world_size))
}

/// A program's lines, or a row for each epoch of our own training.
pub fn of(store: &Store, run: &Run, journal: &mut Journal) -> anyhow::Result<Vec<Reading>> {
    let Some(job) = training(run).map(|id| store.job(id)) else {
        return Ok(Vec::new());
    };
    if run.jobs.contains_key(COMMAND) {
        return Ok(journal.read(&job)?);
    }
    // In this order, a training that ends meanwhile is found in one place or the other.
    let live = read_json(&job.checkpoints().join(HISTORY))?;
    let entries: Option<Vec<serde_json::Value>> = match job.success()? {
        Some(done) => read_json(&job.output_file(&done, HISTORY)?)?,
        None => live,
    };
    let lines: String = entries
        .iter()
        .flatten()
        .map(|entry| format!("{entry}\n"))
        .collect();
    let numbered = (1..)
        .zip(store::rows(lines.as_bytes()))
        .map(|(epoch, mut row)| {
            // The file counts from 0, as the authors' does, and everything that we show from 1.
            row.insert("epoch".to_owned(), Some(epoch.into()));
            row.into()
        });
    Ok(numbered.collect())
}
