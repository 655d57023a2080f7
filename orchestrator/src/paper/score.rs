//! A run's metrics, looked up in its prediction table.

use std::collections::BTreeMap;

use anyhow::Context as _;
use cover_protocol::diagnosis::Diagnosis;
use cover_protocol::evaluate::{self, BEST_EPOCH, HistoryEntry};
use cover_protocol::mrbench_h::{self, Clips};
use cover_protocol::settings::{role, stage};
use results::RunResult;
use store::{Metrics, Store, Success, read_json};
use sweeps::{COMMAND, Run, from_params};

use super::stages::{CORPUS, HISTORY, PREDICTIONS};

/// What a table shows if its recipe does not say.
pub const HEADLINE: [&str; 4] = ["Avg.Acc2", "Avg.F1", "Avg.MAE", "Avg.Corr"];

/// The metrics of a run, given the results of its jobs by role. It writes nothing.
pub fn compute(
    run: &Run,
    results: &BTreeMap<&str, &Success>,
    store: &Store,
) -> anyhow::Result<Metrics> {
    let result = |role: &str| Some((store.job(*run.jobs.get(role)?), *results.get(role)?));
    let output = |role: &str| result(role).map(|(job, done)| job.output(done)).transpose();
    let (prepare, prepared) = result(stage::PREPARE).context("it has no corpus")?;
    let corpus = prepare.output_file(prepared, CORPUS)?;
    let predictor = [stage::PREDICT, stage::TRAIN, COMMAND]
        .into_iter()
        .find_map(result);
    let (predictor, predicted) = predictor.context("it has no training")?;
    let table = predictor.output_file(predicted, PREDICTIONS)?;
    let (annotations, evaluation) = (output(stage::ANNOTATE)?, from_params(&run.evaluation)?);
    let mut metrics = evaluate::run_metrics(&corpus, &table, annotations.as_deref(), &evaluation)?;
    if let Some((training, done)) = result(stage::TRAIN) {
        let history: Vec<HistoryEntry> =
            read_json(&training.output_file(done, HISTORY)?)?.unwrap_or_default();
        if let Some(epoch) = evaluate::best_epoch(&history) {
            metrics.push((BEST_EPOCH.to_owned(), epoch as f64));
        }
    }
    if let Some(folder) = output(role::DIAGNOSIS)? {
        metrics.extend(Diagnosis::load(&folder)?.metrics());
    }
    if let Some(folder) = output(role::CLIPS)? {
        metrics.extend(Clips::load(&folder)?.metrics(evaluation.tau_test)?);
    }
    let finite = |(name, value): (String, f64)| (name, value.is_finite().then_some(value));
    Ok(metrics.into_iter().map(finite).collect())
}

/// Gives each run with `mrbench_h` the benchmark's figures, once the runs that differ from it only
/// in their corpus are all done.
pub fn pool_corpora(results: &mut [(&Run, RunResult)]) {
    let mut groups: BTreeMap<String, Vec<&mut RunResult>> = BTreeMap::new();
    for (run, result) in results {
        if let Some(items) = run.params.get("mrbench_h") {
            let cell = Vec::from_iter(run.cell.iter().filter(|(key, _)| &***key != "dataset"));
            let group = format!("{:?}", (&run.label, &run.seed, cell, items));
            groups.entry(group).or_default().push(result);
        }
    }
    for group in groups.into_values() {
        let done = group.into_iter().map(|result| match result {
            RunResult::Done(metrics) => Some(metrics),
            _ => None,
        });
        let runs: Vec<_> = done.collect::<Option<_>>().unwrap_or_default();
        let pooled = mrbench_h::pool(&runs, |metrics, name| *metrics.get(name)?);
        for metrics in runs {
            let figures = pooled.into_iter().flatten();
            metrics.extend(
                figures.map(|(name, value)| (name.into(), value.is_finite().then_some(value))),
            );
        }
    }
}
