//! From runs and their results to the table that the user asked for.

use std::collections::HashMap;

use indexmap::IndexSet;
use results::{Cell, Condition, LABEL, Metric, RunResult, Table, value_of};
use store::Store;
use sweeps::{Diagnostic, Key, Plan, Run};

use super::unused;
use crate::exit::{refusal, refuse};
use crate::paper::{published, score, tables};

/// What a table shows. The default is what its recipe says.
#[derive(Debug, Default, clap::Args)]
pub struct Query {
    /// Keep the runs with this value; a key that is given twice may have either
    #[arg(long = "where", value_name = "KEY=VALUE")]
    conditions: Vec<Condition>,
    /// One row for each value of these keys, averaged over everything else
    #[arg(long, value_name = "KEY,…", value_delimiter = ',', value_parser = name)]
    by: Vec<String>,
    /// The metrics to show [default: the recipe's]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = name)]
    pub metrics: Vec<String>,
    /// Test each row's difference from this one, paired by seed
    #[arg(long, value_name = "LABEL|KEY=VALUE")]
    against: Option<String>,
    /// Put the paper's published figure beside each of ours
    #[arg(long)]
    paper: bool,
    /// Metrics of which the highest is the best
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = name)]
    maximize: Vec<String>,
    /// Metrics of which the lowest is the best
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = name)]
    minimize: Vec<String>,
}

fn name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned())
        .filter(|name| !name.is_empty())
        .ok_or("a name is empty")
}

impl Query {
    /// The table of `runs`, which come from `plans`.
    pub fn answer(
        &self,
        store: &Store,
        plans: &[&Plan],
        runs: Vec<(&Run, RunResult)>,
    ) -> anyhow::Result<Table> {
        let results = self.filter(runs)?;
        let by: Vec<Key> = self.by.iter().map(|key| key.as_str().into()).collect();
        let mut cells = match by.is_empty() {
            true => results::summarise(&results),
            false => results::pool(&results, &by),
        };
        let paper_notes = tables::notes(&results);
        let runs: Vec<&Run> = results.into_iter().map(|(run, _)| run).collect();
        let is_paper = plans.iter().all(|plan| tables::is_paper(plan));
        if plans.iter().any(|plan| tables::is_paper(plan)) {
            cells.iter_mut().for_each(tables::qualify);
        }
        let shown = self.shown(plans, &cells)?;
        let mut notes = notes(plans);
        notes.extend(paper_notes);
        if !is_paper {
            notes.extend(unreported(&shown, &cells));
        }
        notes.extend(unused::table_note(store, plans));
        notes.extend(wrong_way_searches(plans));
        let columns = columns(plans, &cells);
        if self.by.is_empty()
            && let [plan] = plans
            && runs.iter().any(|run| !run.jobs.is_empty())
        {
            let dropped = plan
                .table
                .report
                .columns
                .iter()
                .filter(|key| !columns.contains(key));
            notes.extend(dropped.map(|key| {
                format!("`{key}` makes no columns, since no row has a single value of it.")
            }));
        }
        if let Some(against) = &self.against {
            let left_out = results::compare(&mut cells, against.trim()).map_err(refusal)?;
            notes.extend(left_out.iter().map(|why| format!("Not compared: {why}.")));
        }
        if self.paper {
            notes.extend(published::add(&mut cells, &runs, &shown, store)?);
        }
        let stated = plans
            .iter()
            .flat_map(|plan| &plan.table.report.higher_is_better)
            .collect();
        Ok(Table {
            axes: (by
                .iter()
                .chain(plans.iter().flat_map(|plan| &plan.table.axes)))
            .cloned()
            .collect(),
            columns,
            metrics: shown
                .iter()
                .map(|name| self.metric(name, &shown, is_paper, &stated))
                .collect(),
            against: self.against.clone(),
            notes,
            cells,
        })
    }

    /// The runs that `--where` keeps. The members of a table's cells point into these.
    pub fn filter<'a>(
        &self,
        mut runs: Vec<(&'a Run, RunResult)>,
    ) -> anyhow::Result<Vec<(&'a Run, RunResult)>> {
        let keys: IndexSet<&String> = self
            .conditions
            .iter()
            .map(|condition| &condition.key)
            .collect();
        for key in self.by.iter().chain(keys.iter().copied()) {
            check_key(key, &runs)?;
        }
        for key in keys {
            let own = || {
                self.conditions
                    .iter()
                    .filter(|condition| condition.key == *key)
            };
            let holds =
                |run: &Run| own().any(|condition| condition.holds(value_of(run, key).as_ref()));
            if !runs.iter().any(|(run, _)| holds(run)) {
                let values: IndexSet<_> = runs
                    .iter()
                    .filter_map(|(run, _)| Some(value_of(run, key)?.to_string()))
                    .collect();
                let written = own()
                    .map(Condition::written)
                    .collect::<Vec<_>>()
                    .join("` or `");
                let fault = Diagnostic::new(format!(
                    "--where leaves no run: none has `{key}` = `{written}`"
                ));
                return Err(refusal(fault.suggest(&written, values)));
            }
            runs.retain(|(run, _)| holds(run));
        }
        Ok(runs)
    }

    /// The names of the table's metrics.
    fn shown(&self, plans: &[&Plan], cells: &[Cell]) -> anyhow::Result<Vec<String>> {
        let known = known_metrics(cells);
        for name in self
            .metrics
            .iter()
            .chain(&self.maximize)
            .chain(&self.minimize)
        {
            // Until a run is done, nobody knows what a program reports.
            if !known.is_empty() && !known.contains(name) {
                let fault = Diagnostic::new(format!("no run has the metric `{name}`"));
                return Err(refusal(fault.suggest(name, &known)));
            }
            if self.maximize.contains(name) && self.minimize.contains(name) {
                refuse!("`{name}` is given to both --maximize and --minimize");
            }
        }
        let shown = if self.metrics.is_empty() {
            default_metrics(plans, cells)
        } else {
            self.metrics.iter().cloned().collect()
        };
        Ok(cover_protocol::evaluate::with_companions(
            shown.into_iter().collect(),
        ))
    }

    /// `stated` has the directions that the recipes' searches give with `minimize`.
    fn metric(
        &self,
        name: &String,
        shown: &[String],
        is_paper: bool,
        stated: &HashMap<&String, &bool>,
    ) -> Metric {
        let mut metric = if is_paper {
            tables::metric(name, shown)
        } else {
            Metric::named(name)
        };
        if self.maximize.contains(name) || self.minimize.contains(name) {
            metric.higher_is_better = Some(self.maximize.contains(name));
        } else if let Some(&&higher) = stated.get(name) {
            metric.higher_is_better = Some(higher);
        }
        metric
    }
}

/// The metrics that the plans name. A program's plan that names none shows all that it reports.
fn default_metrics(plans: &[&Plan], cells: &[Cell]) -> IndexSet<String> {
    // Beside a sweep of the paper, its dozens of metrics are not this program's. `None` stands for
    // the cells that may belong to any plan.
    let mut by_label: HashMap<Option<&Key>, IndexSet<&String>> = HashMap::new();
    for cell in cells {
        let is_shared = plans.len() == 1 || !cell.averaged_over.is_empty();
        let label = (!is_shared).then_some(&cell.label);
        by_label
            .entry(label)
            .or_default()
            .extend(cell.metrics.keys());
    }
    let mut shown = IndexSet::new();
    for plan in plans {
        if !plan.table.report.metrics.is_empty() {
            shown.extend(plan.table.report.metrics.iter().cloned());
        } else if tables::is_paper(plan) {
            shown.extend(score::HEADLINE.map(str::to_owned));
        } else {
            let labels = plan
                .table
                .runs
                .iter()
                .map(|run| Some(&run.label))
                .chain([None]);
            shown.extend(
                labels
                    .filter_map(|label| by_label.remove(&label))
                    .flatten()
                    .cloned(),
            );
        }
    }
    shown
}

fn check_key(key: &str, runs: &[(&Run, RunResult)]) -> anyhow::Result<()> {
    if runs.iter().any(|(run, _)| value_of(run, key).is_some()) {
        return Ok(());
    }
    let keys = runs
        .iter()
        .flat_map(|(run, _)| run.params.keys())
        .map(|key| &**key);
    let known: IndexSet<&str> = keys.chain([LABEL]).collect();
    Err(refusal(
        Diagnostic::new(format!("no run has the parameter `{key}`")).suggest(key, known),
    ))
}

/// A note for each metric that the recipe names, and that none of a program's finished runs has.
fn unreported(shown: &[String], cells: &[Cell]) -> Vec<String> {
    let known = known_metrics(cells);
    let absent = shown
        .iter()
        .filter(|name| !known.is_empty() && !known.contains(name));
    let note = |name: &String| {
        let fault = Diagnostic::new(format!("No finished run reports `{name}`"));
        fault.suggest(name, &known).to_string().replace('\n', " ") + "."
    };
    absent.map(note).collect()
}

/// A note for each metric by which a stored plan has chosen against its known direction, without
/// a record that the recipe asked for that.
fn wrong_way_searches(plans: &[&Plan]) -> IndexSet<String> {
    let mut notes = IndexSet::new();
    for plan in plans {
        for choice in &plan.search.rounds {
            let metric = &choice.metric;
            let is_stated =
                choice.minimize || plan.table.report.higher_is_better.contains_key(metric);
            if !is_stated && sweeps::higher_is_better(metric) == Some(false) {
                notes.insert(format!(
                    "This search took the highest `{metric}`, though lower is better. `orch sweep` chooses again from the stored trials."
                ));
            }
        }
    }
    notes
}

fn known_metrics(cells: &[Cell]) -> IndexSet<&String> {
    cells.iter().flat_map(|cell| cell.metrics.keys()).collect()
}

/// The groups of columns that all the plans ask for, and that the cells still have a value of.
fn columns(plans: &[&Plan], cells: &[Cell]) -> Vec<String> {
    let first = plans
        .iter()
        .take(1)
        .flat_map(|plan| &plan.table.report.columns);
    let wanted = first.filter(|key| {
        plans
            .iter()
            .all(|plan| plan.table.report.columns.contains(key))
    });
    let kept = wanted.filter(|key| cells.iter().any(|cell| cell.value(key).is_some()));
    kept.cloned().collect()
}

fn notes(plans: &[&Plan]) -> Vec<String> {
    let mut notes = IndexSet::new();
    for plan in plans {
        notes.extend(plan.table.notes.iter().map(|note| match plans {
            [_] => note.clone(),
            _ => format!("{}: {note}", plan.name),
        }));
    }
    notes.into_iter().collect()
}
