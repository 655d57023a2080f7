//! The reporting half of a workload: how its runs are scored, tabulated and charted.

use std::collections::BTreeMap;

use anyhow::bail;
use diagnostic::UsageError;
use store::{JobFolder, Metrics, MetricsRow, Store, Success};
use sweeps::{Job, Plan, Run};

use crate::report::{ChartSection, Panel};
use crate::{Cell, Metric, RunResult, Table};

/// The results of a run's jobs, by role.
pub type JobResults<'a> = BTreeMap<&'a str, &'a Success>;

/// What a workload adds to tables, reports and W&B runs.
///
/// The default of every method is the behaviour for users' commands, which report their own
/// metrics. Except where noted, a built-in workload's methods are called only for plans that have
/// built-in jobs (see [`reporter_for`]). Such a plan may also have runs of users' commands.
pub trait Reporter: Sync {
    // Runs

    /// Computes the metrics of a run that has built-in jobs, once all its jobs have succeeded. The
    /// caller caches the result.
    fn score(&self, _run: &Run, _jobs: &JobResults<'_>, _store: &Store) -> anyhow::Result<Metrics> {
        bail!("this build of orch does not include the workload that planned the run")
    }

    /// Adds the metrics that are computed from several of a plan's runs together.
    fn add_pooled_metrics(&self, _results: &mut [(&Run, RunResult)]) {}

    /// Whether a metric from [`Reporter::score`] may be shown for a trial of a search.
    fn shows_in_trials(&self, _metric: &str) -> bool {
        true
    }

    /// The stage that trains a model, which is also its job's role in a run.
    fn training_stage(&self) -> Option<&'static str> {
        None
    }

    /// The rows that a job of [`Reporter::training_stage`] has reported so far.
    fn history(&self, _job: &JobFolder) -> anyhow::Result<Vec<MetricsRow>> {
        Ok(Vec::new())
    }

    // Tables

    /// The metrics that a table shows if its recipe names none.
    fn default_metrics(&self) -> Vec<String> {
        Vec::new()
    }

    /// The requested metrics, together with those that must always be shown beside them.
    fn with_companions(&self, metrics: Vec<String>) -> Vec<String> {
        metrics
    }

    /// The scale, precision and direction of the metric `name` in a table of the metrics `shown`.
    fn metric(&self, name: &str, _shown: &[String]) -> Metric {
        Metric::named(name)
    }

    /// The parameters whose values make results incomparable, such as the data set. Each value gets
    /// its own best result in bold and its own charts, and appears in the titles of jobs.
    fn facets(&self) -> &'static [&'static str] {
        &[]
    }

    /// Sets a cell's caveat, and the numbers of cases behind its metrics.
    fn annotate_cell(&self, _cell: &mut Cell) {}

    /// The notes below a table of these runs.
    fn notes(&self, _results: &[(&Run, RunResult)]) -> Vec<String> {
        Vec::new()
    }

    /// Adds the published figures to the cells (`--paper`), and returns notes about them. `runs` are
    /// the runs that the cells index, and `shown` is the table's metrics. This is called for any plan, so
    /// that the workload can explain why there are no figures.
    fn add_published(
        &self,
        _cells: &mut [Cell],
        _runs: &[&Run],
        _shown: &[String],
        _store: &Store,
    ) -> Result<Vec<String>, UsageError> {
        Err(UsageError::new(
            "--paper has no published figures for a program of your own",
        ))
    }

    /// Adjusts a table just before it is rendered. Cells that would show the same figures may be
    /// merged if `merge_cells` is set; JSON and the report's charts need every cell.
    fn finish_table(&self, _table: &mut Table, _merge_cells: bool) {}

    // The HTML report

    /// Whether a metric in the history of a [`Reporter::training_stage`] job gets a training curve.
    fn has_curve(&self, _metric: &str) -> bool {
        true
    }

    /// The sections that follow the training curves. `runs` are the runs that the cells index. This
    /// is called for any plan, since a user's program may report the workload's metrics.
    fn sections(
        &self,
        _table: &Table,
        _panels: &[Panel<'_>],
        _runs: &[&Run],
        _store: &Store,
    ) -> anyhow::Result<Vec<ChartSection>> {
        Ok(Vec::new())
    }
}

/// The reporter for users' commands.
#[derive(Clone, Copy, Debug)]
pub struct CommandReporter;

impl Reporter for CommandReporter {}

/// `built_in` if any of `plans` has built-in jobs, and otherwise the reporter for users' commands.
/// A user's parameter or metric thus gets no special treatment just because of its name.
pub fn reporter_for<'a>(plans: &[&Plan], built_in: &'a dyn Reporter) -> &'a dyn Reporter {
    if plans.iter().any(|plan| has_built_in_jobs(plan)) {
        built_in
    } else {
        &CommandReporter
    }
}

pub(crate) fn has_built_in_jobs(plan: &Plan) -> bool {
    plan.graph.jobs.iter().any(Job::is_built_in)
}
