//! Builds the table that the user asked for from runs and their results.

use std::collections::HashMap;

use diagnostic::{Diagnostic, UsageError};
use indexmap::{IndexMap, IndexSet};
use store::Store;
use sweeps::{Name, Plan, Run};

use crate::aggregate::{aggregate_by, run_value};
use crate::compare::compare;
use crate::reporter::has_built_in_jobs;
use crate::{
    Cell, Condition, LABEL, Metric, Reporter, RunResult, Table, aggregate, notes, reporter_for,
    unread_params,
};

/// What a table is to show. The default query gives the table that the recipe describes.
#[derive(Clone, Debug, Default)]
pub struct Query {
    /// `--where`. A run is kept if, for each key, it matches one of that key's conditions.
    pub conditions: Vec<Condition>,
    /// `--by`: the keys to group the runs by. If empty, only seeds are averaged.
    pub by: Vec<String>,
    /// `--metrics`. If empty, the recipe or the workload chooses.
    pub metrics: Vec<String>,
    /// `--against`: the label or `KEY=VALUE` of the reference rows.
    pub against: Option<String>,
    /// Whether to add the workload's published figures.
    pub published: bool,
    /// The metrics for which higher is better, whatever their names suggest.
    pub maximize: Vec<String>,
    /// The metrics for which lower is better.
    pub minimize: Vec<String>,
}

impl Query {
    /// Builds the table of `results`, whose runs come from `plans`. An error means that the query
    /// does not fit those runs.
    ///
    /// The runs that the conditions exclude are removed from `results`, and
    /// [`CellRun::index`](crate::CellRun::index) refers to the runs that remain.
    pub fn table(
        &self,
        built_in: &dyn Reporter,
        store: &Store,
        plans: &[&Plan],
        results: &mut Vec<(&Run, RunResult)>,
    ) -> Result<Table, UsageError> {
        let reporter = reporter_for(plans, built_in);
        self.filter(results)?;
        let by = Vec::from_iter(self.by.iter().map(|key| Name::from(key.as_str())));
        let mut cells = if by.is_empty() {
            aggregate(results)
        } else {
            aggregate_by(results, &by)
        };
        for cell in &mut cells {
            reporter.annotate_cell(cell);
        }
        let reported = cells.iter().flat_map(|cell| cell.metrics.keys()).collect();
        self.check_metrics(&reported)?;
        let shown = reporter.with_companions(self.requested_metrics(reporter, plans, &cells));
        let columns = column_keys(plans, &cells);
        // Beside a user's program, a metric's name may not mean what it means to the workload.
        let all_built_in = plans.iter().all(|plan| has_built_in_jobs(plan));

        let mut notes = Vec::from_iter(notes::from_plans(plans));
        notes.extend(reporter.notes(results));
        if !all_built_in {
            notes.extend(notes::unreported_metrics(&shown, &reported));
        }
        if let Some(note) = unread_params::table_note(store, plans) {
            notes.push(note);
        }
        notes.extend(notes::wrong_search_directions(plans));
        if let [plan] = plans
            && by.is_empty()
            && results.iter().any(|(run, _)| !run.jobs.is_empty())
        {
            notes.extend(notes::dropped_columns(plan, &columns));
        }
        if let Some(against) = &self.against {
            for reason in compare(&mut cells, against.trim())? {
                notes.push(format!("Not compared: {reason}."));
            }
        }
        if self.published {
            let runs = Vec::from_iter(results.iter().map(|(run, _)| *run));
            notes.extend(built_in.add_published(&mut cells, &runs, &shown, store)?);
        }

        let directions = self.directions(plans);
        let metric = |name: &String| {
            let mut metric = if all_built_in {
                reporter.metric(name, &shown)
            } else {
                Metric::named(name)
            };
            metric.higher_is_better = directions.get(name).copied().or(metric.higher_is_better);
            metric
        };
        let recipe_axes = plans.iter().flat_map(|plan| &plan.table.axes);
        Ok(Table {
            axes: by.iter().chain(recipe_axes).cloned().collect(),
            metrics: shown.iter().map(metric).collect(),
            facets: reporter.facets(),
            against: self.against.clone(),
            cells,
            columns,
            notes,
        })
    }

    /// Removes the runs that `--where` excludes.
    fn filter(&self, results: &mut Vec<(&Run, RunResult)>) -> Result<(), Diagnostic> {
        let mut by_key: IndexMap<&String, Vec<&Condition>> = IndexMap::new();
        for condition in &self.conditions {
            by_key.entry(&condition.key).or_default().push(condition);
        }
        for key in self.by.iter().chain(by_key.keys().copied()) {
            check_key(key, results)?;
        }
        for (key, conditions) in by_key {
            let is_kept = |(run, _): &(&Run, RunResult)| {
                let value = run_value(run, key);
                conditions.iter().any(|one| one.matches(value.as_ref()))
            };
            if !results.iter().any(is_kept) {
                let values = results.iter().filter_map(|(run, _)| run_value(run, key));
                let values: IndexSet<_> = values.map(|value| value.to_string()).collect();
                let written = Vec::from_iter(conditions.iter().map(|one| one.written()));
                let written = written.join("` or `");
                let message = format!("--where leaves no run: none has `{key}` = `{written}`");
                return Err(Diagnostic::new(message).suggest(&written, values));
            }
            results.retain(is_kept);
        }
        Ok(())
    }

    /// Checks the metrics that the query names against those that the runs have `reported`.
    fn check_metrics(&self, reported: &IndexSet<&String>) -> Result<(), Diagnostic> {
        for name in [&self.metrics, &self.maximize, &self.minimize]
            .into_iter()
            .flatten()
        {
            // A program's metrics are unknown until one of its runs has finished.
            if !reported.is_empty() && !reported.contains(name) {
                let error = Diagnostic::new(format!("no run has the metric `{name}`"));
                return Err(error.suggest(name, reported));
            }
            if self.maximize.contains(name) && self.minimize.contains(name) {
                let message = format!("`{name}` is given to both --maximize and --minimize");
                return Err(Diagnostic::new(message));
            }
        }
        Ok(())
    }

    /// The metrics of `--metrics`, or else the plans' defaults. Each is listed once.
    fn requested_metrics(
        &self,
        reporter: &dyn Reporter,
        plans: &[&Plan],
        cells: &[Cell],
    ) -> Vec<String> {
        if self.metrics.is_empty() {
            Vec::from_iter(default_metrics(reporter, plans, cells))
        } else {
            Vec::from_iter(self.metrics.iter().cloned().collect::<IndexSet<_>>())
        }
    }

    /// Whether higher is better, for each metric whose direction a search or a flag states. A flag
    /// overrides a search.
    fn directions<'a>(&'a self, plans: &[&'a Plan]) -> HashMap<&'a String, bool> {
        let reports = plans.iter().map(|plan| &plan.table.report);
        let stated = reports.flat_map(|report| &report.higher_is_better);
        let stated = stated.map(|(name, &higher)| (name, higher));
        let maximized = self.maximize.iter().map(|name| (name, true));
        let minimized = self.minimize.iter().map(|name| (name, false));
        stated.chain(maximized).chain(minimized).collect()
    }
}

/// For each plan, the metrics that its recipe names, or else the workload's defaults, or else all
/// that the user's program has reported.
fn default_metrics(reporter: &dyn Reporter, plans: &[&Plan], cells: &[Cell]) -> IndexSet<String> {
    // A program's metrics are found by its labels, so that it does not bring in all the metrics of
    // the other sweeps. The key `None` is for the cells that may belong to any plan.
    let mut by_label: HashMap<Option<&Name>, IndexSet<&String>> = HashMap::new();
    for cell in cells {
        let is_shared = plans.len() == 1 || !cell.averaged_over.is_empty();
        let label = if is_shared { None } else { Some(&cell.label) };
        let metrics = by_label.entry(label).or_default();
        metrics.extend(cell.metrics.keys());
    }
    let mut metrics = IndexSet::new();
    for plan in plans {
        if !plan.table.report.metrics.is_empty() {
            metrics.extend(plan.table.report.metrics.iter().cloned());
        } else if has_built_in_jobs(plan) {
            metrics.extend(reporter.default_metrics());
        } else {
            let labels = plan.table.runs.iter().map(|run| Some(&run.label));
            for label in labels.chain([None]) {
                metrics.extend(by_label.remove(&label).into_iter().flatten().cloned());
            }
        }
    }
    metrics
}

/// Checks that some run has a parameter called `key`.
fn check_key(key: &str, results: &[(&Run, RunResult)]) -> Result<(), Diagnostic> {
    if results.iter().any(|(run, _)| run_value(run, key).is_some()) {
        return Ok(());
    }
    let keys = results.iter().flat_map(|(run, _)| run.params.keys());
    let known: IndexSet<&str> = keys.map(AsRef::as_ref).chain([LABEL]).collect();
    Err(Diagnostic::new(format!("no run has the parameter `{key}`")).suggest(key, known))
}

/// The keys that every recipe lists in `[report] columns`, and of which some cell has one value.
fn column_keys(plans: &[&Plan], cells: &[Cell]) -> Vec<String> {
    let mut requests = plans.iter().map(|plan| &plan.table.report.columns);
    let mut keys = requests.next().cloned().unwrap_or_default();
    for request in requests {
        keys.retain(|key| request.contains(key));
    }
    keys.retain(|key| cells.iter().any(|cell| cell.value(key).is_some()));
    keys
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CommandReporter;
    use crate::fixtures::{self, built_in, results};

    /// A workload that shows `loss` in percent, with `lr` as a facet.
    struct Workload;

    impl Reporter for Workload {
        fn default_metrics(&self) -> Vec<String> {
            vec!["loss".to_owned()]
        }

        fn metric(&self, name: &str, _shown: &[String]) -> Metric {
            Metric {
                scale: 100.0,
                ..Metric::named(name)
            }
        }

        fn facets(&self) -> &'static [&'static str] {
            &["lr"]
        }

        fn notes(&self, _results: &[(&Run, RunResult)]) -> Vec<String> {
            vec!["a note".to_owned()]
        }
    }

    fn plan() -> Plan {
        fixtures::plan("train", &[0.1, 0.2, 0.3], &[1, 2])
    }

    fn table(query: &Query, reporter: &dyn Reporter, plan: &Plan) -> Result<Table, UsageError> {
        let (store, _folder) = fixtures::store();
        query.table(reporter, &store, &[plan], &mut results(plan))
    }

    fn filtered(conditions: &[&str]) -> Query {
        Query {
            conditions: conditions
                .iter()
                .map(|text| text.parse().unwrap())
                .collect(),
            ..Query::default()
        }
    }

    #[test]
    fn conditions_on_one_key_are_alternatives_and_those_on_different_keys_all_apply() {
        let query = filtered(&["lr=0.1", "seed=2", "lr=0.3"]);
        let cells = table(&query, &CommandReporter, &plan()).unwrap().cells;
        let summary = |cell: &Cell| (cell.title(), cell.metrics["acc"].finite());
        assert_eq!(
            Vec::from_iter(cells.iter().map(summary)),
            ["r lr=0.1", "r lr=0.3"].map(|title| (title.to_owned(), vec![2.0]))
        );
    }

    #[test]
    fn a_query_that_does_not_fit_says_why() {
        let metrics = |name: &str| vec![name.to_owned()];
        let unknown_metric = Query {
            metrics: metrics("los"),
            ..Query::default()
        };
        let both_directions = Query {
            maximize: metrics("acc"),
            minimize: metrics("acc"),
            ..Query::default()
        };
        for (query, expected) in [
            (filtered(&["sed=1"]), "did you mean `seed`?"),
            (filtered(&["lr=7"]), "none has `lr` = `7`"),
            (unknown_metric, "did you mean `loss`?"),
            (both_directions, "both --maximize and --minimize"),
        ] {
            let error = table(&query, &CommandReporter, &plan()).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }

    #[test]
    fn a_flag_overrides_a_search_and_a_search_overrides_the_name() {
        let mut plan = plan();
        plan.table.report.higher_is_better = [("acc".into(), false), ("loss".into(), true)].into();
        let query = Query {
            maximize: vec!["acc".to_owned()],
            ..Query::default()
        };
        let metrics = table(&query, &CommandReporter, &plan).unwrap().metrics;
        let directions = Vec::from_iter(metrics.iter().map(|metric| metric.higher_is_better));
        assert_eq!(directions, [Some(true), Some(true)]);
    }

    #[test]
    fn a_workload_shapes_only_the_tables_of_its_own_plans() {
        let own = table(&Query::default(), &Workload, &built_in(plan())).unwrap();
        assert_eq!((own.metrics.len(), own.metrics[0].scale), (1, 100.0));
        assert_eq!((own.facets, own.notes.len()), (&["lr"][..], 1));

        let users = table(&Query::default(), &Workload, &plan()).unwrap();
        assert_eq!((users.metrics.len(), users.metrics[0].scale), (2, 1.0));
        assert!(users.facets.is_empty() && users.notes.is_empty());
    }
}
