//! Scores the paper's runs, and adds its notes, published figures and charts to tables and reports.

mod charts;
mod published;
mod score;
mod tables;

use crate::evaluate;
use crate::settings::stage;
use diagnostic::UsageError;
use results::report::{ChartSection, Panel};
use results::{Cell, JobResults, Metric, Reporter, RunResult, Table};
use store::{JobFolder, Metrics, MetricsRow, Store, read_json};
use sweeps::Run;

use crate::outputs::HISTORY;

/// The parameter that names a run's corpus.
const DATASET: &str = "dataset";
/// The metrics that a table shows if its recipe names none.
const DEFAULT_METRICS: [&str; 4] = ["Avg.Acc2", "Avg.F1", "Avg.MAE", "Avg.Corr"];
/// The metrics of a training's history that the report draws as curves.
const CURVE_METRICS: [&str; 2] = ["train.total", "valid.Avg.Corr"];

/// The reporter for the paper's runs, and for users' commands that are scored like them.
pub struct PaperReporter;

impl Reporter for PaperReporter {
    fn score(&self, run: &Run, jobs: &JobResults<'_>, store: &Store) -> anyhow::Result<Metrics> {
        score::run_metrics(run, jobs, store)
    }

    fn add_pooled_metrics(&self, results: &mut [(&Run, RunResult)]) {
        score::add_pooled_metrics(results);
    }

    /// Only validation scores are shown, so that nobody chooses settings by the test split.
    fn shows_in_trials(&self, metric: &str) -> bool {
        metric.starts_with("valid.")
    }

    fn training_stage(&self) -> Option<&'static str> {
        Some(stage::TRAIN)
    }

    /// One row for each epoch.
    fn history(&self, job: &JobFolder) -> anyhow::Result<Vec<MetricsRow>> {
        // The live file is read first, so a training that ends meanwhile is found in its output.
        let live = read_json(&job.checkpoints().join(HISTORY))?;
        let entries: Option<Vec<serde_json::Value>> = match job.finished_file(HISTORY)? {
            Some(path) => read_json(&path)?,
            None => live,
        };
        let entries = entries.iter().flatten();
        let lines: String = entries.map(|entry| format!("{entry}\n")).collect();
        let mut rows = Vec::new();
        // The file counts epochs from 0, as the authors' does, but orch shows them from 1.
        for (epoch, mut row) in (1..).zip(store::parse_rows(lines.as_bytes())) {
            row.insert("epoch".to_owned(), Some(epoch.into()));
            rows.push(row.into());
        }
        Ok(rows)
    }

    fn default_metrics(&self) -> Vec<String> {
        DEFAULT_METRICS.map(str::to_owned).to_vec()
    }

    fn with_companions(&self, metrics: Vec<String>) -> Vec<String> {
        evaluate::with_companions(metrics)
    }

    fn metric(&self, name: &str, shown: &[String]) -> Metric {
        tables::metric(name, shown)
    }

    fn facets(&self) -> &'static [&'static str] {
        &[DATASET]
    }

    fn annotate_cell(&self, cell: &mut Cell) {
        tables::annotate_cell(cell);
    }

    fn notes(&self, results: &[(&Run, RunResult)]) -> Vec<String> {
        tables::notes(results)
    }

    fn add_published(
        &self,
        cells: &mut [Cell],
        runs: &[&Run],
        shown: &[String],
        store: &Store,
    ) -> Result<Vec<String>, UsageError> {
        published::add(cells, runs, shown, store)
    }

    fn finish_table(&self, table: &mut Table, merge_cells: bool) {
        tables::mark_pooled_metrics(table, merge_cells);
    }

    fn has_curve(&self, metric: &str) -> bool {
        CURVE_METRICS.contains(&metric)
    }

    fn sections(
        &self,
        table: &Table,
        panels: &[Panel<'_>],
        runs: &[&Run],
        store: &Store,
    ) -> anyhow::Result<Vec<ChartSection>> {
        charts::sections(table, panels, runs, store)
    }
}
