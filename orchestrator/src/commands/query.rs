//! From runs and their results to the table that the user asked for.

use indexmap::IndexSet;
use runs::{Cell, Condition, LABEL, Metric, RunResult, Store, Table, value_of};
use sweeps::{Fault, Key, Plan, Run};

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
            true => runs::summarise(&results),
            false => runs::pool(&results, &by),
        };
        let warmup_note = tables::warmup_note(&results);
        let runs: Vec<&Run> = results.into_iter().map(|(run, _)| run).collect();
        let is_paper = plans.iter().all(|plan| tables::is_paper(plan));
        if plans.iter().any(|plan| tables::is_paper(plan)) {
            cells.iter_mut().for_each(tables::qualify);
        }
        let shown = self.shown(plans, &cells)?;
        let mut notes = notes(plans);
        notes.extend(warmup_note);
        if !is_paper {
            notes.extend(unreported(&shown, &cells));
        }
        if let Some(against) = &self.against {
            let left_out = runs::compare(&mut cells, against.trim()).map_err(refusal)?;
            notes.extend(left_out.iter().map(|why| format!("Not compared: {why}.")));
        }
        if self.paper {
            notes.extend(published::add(&mut cells, &runs, &shown, store)?);
        }
        Ok(Table {
            axes: (by.iter().chain(plans.iter().flat_map(|plan| &plan.axes)))
                .cloned()
                .collect(),
            columns: columns(plans, &cells),
            metrics: shown
                .iter()
                .map(|name| self.metric(name, &shown, is_paper))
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
                let fault = Fault::new(format!(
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
                let fault = Fault::new(format!("no run has the metric `{name}`"));
                return Err(refusal(fault.suggest(name, &known)));
            }
            if self.maximize.contains(name) && self.minimize.contains(name) {
                refuse!("`{name}` is given to both --maximize and --minimize");
            }
        }
        let usual = |plan: &&Plan| match &plan.report.metrics[..] {
            [] if tables::is_paper(plan) => score::HEADLINE.map(str::to_owned).to_vec(),
            [] => {
                // Beside a sweep of the paper, its dozens of metrics are not this program's.
                let labels: IndexSet<_> = plan.runs.iter().map(|run| &run.label).collect();
                let is_own = |cell: &&Cell| {
                    plans.len() == 1
                        || labels.contains(&cell.label)
                        || !cell.averaged_over.is_empty()
                };
                let own = cells.iter().filter(is_own);
                own.flat_map(|cell| cell.metrics.keys()).cloned().collect()
            }
            named => named.to_vec(),
        };
        let shown: IndexSet<String> = match self.metrics.is_empty() {
            true => plans.iter().flat_map(usual).collect(),
            false => self.metrics.iter().cloned().collect(),
        };
        Ok(protocol::evaluate::with_companions(
            shown.into_iter().collect(),
        ))
    }

    fn metric(&self, name: &String, shown: &[String], is_paper: bool) -> Metric {
        let mut metric = if is_paper {
            tables::metric(name, shown)
        } else {
            Metric::named(name)
        };
        if self.maximize.contains(name) || self.minimize.contains(name) {
            metric.higher_is_better = Some(self.maximize.contains(name));
        }
        metric
    }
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
        Fault::new(format!("no run has the parameter `{key}`")).suggest(key, known),
    ))
}

/// A note for each metric that the recipe names, and that none of a program's finished runs has.
fn unreported(shown: &[String], cells: &[Cell]) -> Vec<String> {
    let known = known_metrics(cells);
    let absent = shown
        .iter()
        .filter(|name| !known.is_empty() && !known.contains(name));
    let note = |name: &String| {
        let fault = Fault::new(format!("No finished run reports `{name}`"));
        fault.suggest(name, &known).to_string().replace('\n', " ") + "."
    };
    absent.map(note).collect()
}

fn known_metrics(cells: &[Cell]) -> IndexSet<&String> {
    cells.iter().flat_map(|cell| cell.metrics.keys()).collect()
}

/// The groups of columns that all the plans ask for, and that the cells still have a value of.
fn columns(plans: &[&Plan], cells: &[Cell]) -> Vec<String> {
    let first = plans.iter().take(1).flat_map(|plan| &plan.report.columns);
    let wanted = first.filter(|key| plans.iter().all(|plan| plan.report.columns.contains(key)));
    let kept = wanted.filter(|key| cells.iter().any(|cell| cell.value(key).is_some()));
    kept.cloned().collect()
}

fn notes(plans: &[&Plan]) -> Vec<String> {
    let mut notes = IndexSet::new();
    for plan in plans {
        notes.extend(plan.notes.iter().map(|note| match plans {
            [_] => note.clone(),
            _ => format!("{}: {note}", plan.name),
        }));
    }
    notes.into_iter().collect()
}
