//! Computes a run's metrics from its prediction table.

use std::collections::BTreeMap;

use crate::diagnosis::Diagnosis;
use crate::evaluate::{self, BEST_EPOCH, HistoryEntry};
use crate::mrbench_h::{self, Clips};
use crate::settings::{role, stage};
use anyhow::Context as _;
use results::{JobResults, RunResult};
use store::{Metrics, Store, read_json};
use sweeps::{COMMAND, Run, from_params};

use super::DATASET;
use crate::outputs::{CORPUS, HISTORY, PREDICTIONS};

/// Computes the metrics of a run from the outputs of its jobs. A metric that is not finite is `None`.
pub fn run_metrics(run: &Run, jobs: &JobResults<'_>, store: &Store) -> anyhow::Result<Metrics> {
    let finished = |role: &str| Some((store.job(*run.jobs.get(role)?), *jobs.get(role)?));
    let output_file = |role: &str, name: &str| {
        let file = finished(role).map(|(job, success)| job.verified_file(success, name));
        file.transpose()
    };
    let output_folder = |role: &str| {
        let folder = finished(role).map(|(job, success)| job.verified_output(success));
        folder.transpose()
    };

    let corpus = output_file(stage::PREPARE, CORPUS)?.context("the run has no corpus")?;
    // Steered predictions replace those of the training.
    let predictor = [stage::PREDICT, stage::TRAIN]
        .into_iter()
        .find(|role| jobs.contains_key(role));
    let predictions = output_file(predictor.unwrap_or(COMMAND), PREDICTIONS)?
        .context("the run has no predictions")?;
    let annotations = output_folder(stage::ANNOTATE)?;
    let evaluation = from_params(&run.evaluation)?;
    let mut metrics =
        evaluate::run_metrics(&corpus, &predictions, annotations.as_deref(), &evaluation)?;
    if let Some(file) = output_file(stage::TRAIN, HISTORY)? {
        let history: Vec<HistoryEntry> = read_json(&file)?.unwrap_or_default();
        if let Some(epoch) = evaluate::best_epoch(&history) {
            metrics.push((BEST_EPOCH.to_owned(), epoch as f64));
        }
    }
    if let Some(folder) = output_folder(role::DIAGNOSIS)? {
        metrics.extend(Diagnosis::load(&folder)?.metrics());
    }
    if let Some(folder) = output_folder(role::CLIPS)? {
        metrics.extend(Clips::load(&folder)?.metrics(evaluation.tau_test)?);
    }
    Ok(metrics
        .into_iter()
        .map(|(name, value)| (name, finite(value)))
        .collect())
}

/// Adds MR-Bench-H's metrics, which are pooled over the corpora, to the runs that set `mrbench_h`.
/// A run gets them once all the runs that differ from it only in their corpus are done.
pub fn add_pooled_metrics(results: &mut [(&Run, RunResult)]) {
    let mut groups: BTreeMap<String, Vec<&mut RunResult>> = BTreeMap::new();
    for (run, result) in results {
        if let Some(items) = run.params.get("mrbench_h") {
            let mut cell = run.cell.clone();
            cell.remove(DATASET);
            let group = format!("{:?}", (&run.label, &run.seed, cell, items));
            groups.entry(group).or_default().push(result);
        }
    }
    for group in groups.into_values() {
        let finished = group.into_iter().map(|result| match result {
            RunResult::Done(metrics) => Some(metrics),
            _ => None,
        });
        let Some(runs) = finished.collect::<Option<Vec<_>>>() else {
            continue;
        };
        let Some(pooled) = mrbench_h::pool(&runs, |metrics, name| *metrics.get(name)?) else {
            continue;
        };
        for metrics in runs {
            metrics.extend(pooled.map(|(name, value)| (name.into(), finite(value))));
        }
    }
}

fn finite(value: f64) -> Option<f64> {
    value.is_finite().then_some(value)
}
