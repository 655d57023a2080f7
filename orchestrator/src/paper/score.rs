//! A run's metrics, looked up in its prediction table.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Context as _;
use protocol::diagnosis::Diagnosis;
use protocol::evaluate;
use protocol::mrbench_h::{self, Clips};
use protocol::settings::{role, stage};
use runs::{Index, Metrics, RunResult, Store, Success};
use sweeps::{Run, from_params};

use super::stages::{CORPUS, PREDICTIONS};

/// What a table shows if its recipe does not say.
pub const HEADLINE: [&str; 4] = ["Avg.Acc2", "Avg.F1", "Avg.MAE", "Avg.Corr"];

/// The metrics of a run, given the results of its jobs by role.
pub fn metrics(
    run: &Run,
    results: &BTreeMap<&str, &Success>,
    store: &Store,
    index: &mut Index<'_>,
) -> anyhow::Result<Metrics> {
    let output = |role: &str| -> Option<PathBuf> {
        Some(
            store
                .job(*run.jobs.get(role)?)
                .attempt(results.get(role)?.attempt)
                .out()
                .to_owned(),
        )
    };
    let score = || -> anyhow::Result<Metrics> {
        let corpus = output(stage::PREPARE)
            .context("it has no corpus")?
            .join(CORPUS);
        let table = output(stage::PREDICT)
            .or_else(|| output(stage::TRAIN))
            .context("it has no training")?;
        let (annotations, evaluation) = (output(stage::ANNOTATE), from_params(&run.evaluation)?);
        let mut metrics = evaluate::run_metrics(
            &corpus,
            &table.join(PREDICTIONS),
            annotations.as_deref(),
            &evaluation,
        )?;
        if let Some(folder) = output(role::DIAGNOSIS) {
            metrics.extend(Diagnosis::load(&folder)?.metrics());
        }
        if let Some(folder) = output(role::CLIPS) {
            metrics.extend(Clips::load(&folder)?.metrics(evaluation.tau_test)?);
        }
        Ok(metrics
            .into_iter()
            .map(|(name, value)| (name, value.is_finite().then_some(value)))
            .collect())
    };
    // Another build may score differently, and a job that was deleted and run again may differ too.
    let program = std::fs::metadata("/proc/self/exe")?;
    let ended: Vec<f64> = results.values().map(|success| success.at).collect();
    let stamp = serde_json::to_vec(&(program.len(), program.mtime(), ended))?;
    let key = serde_json::to_vec(&("score", &run.jobs, &run.evaluation))?;
    index
        .derived(&key, &stamp, score)
        .with_context(|| format!("cannot score a run of `{}`", run.label))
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
