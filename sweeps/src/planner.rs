//! From a recipe to a plan.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexSet;

use crate::command::Command;
use crate::digest::Encoder;
use crate::grid::{Draft, Expansion, Grid, SEED};
use crate::overrides::Assignment;
use crate::sections::unknown_label;
use crate::syntax::{Node, Result};
use crate::{Digest, Fault, Graph, Host, Overrides, Params, Plan, Recipe, Report, Run, Workload};

/// Plans a recipe: with its own `[command]` if it has one, and otherwise with `workload`.
///
/// Missing files are no error: they are listed in [`Plan::missing`]. Nothing is downloaded while
/// there are any.
pub fn plan(
    recipe: &Recipe,
    overrides: &Overrides,
    workload: &mut dyn Workload,
    host: &Host,
) -> Result<Plan> {
    let assignments: Vec<_> = overrides
        .set
        .iter()
        .map(|text| Assignment::parse(text))
        .collect::<Result<_>>()?;
    let mut command = Command::of(recipe, &assignments, host)?;
    let workload = command.as_mut().map_or(workload, |command| command);
    let planner = Planner {
        recipe,
        assignments: &assignments,
        only: &overrides.only,
        host,
    };
    let plan = planner.plan(workload)?;
    if host.dry_run || !plan.missing.is_empty() || plan.downloads.is_empty() {
        return Ok(plan);
    }
    for name in &plan.downloads {
        workload.pin_download(name)?;
    }
    planner.plan(workload)
}

struct Planner<'a> {
    recipe: &'a Recipe,
    assignments: &'a [Assignment],
    only: &'a [String],
    host: &'a Host,
}

impl Planner<'_> {
    fn plan(&self, workload: &mut dyn Workload) -> Result<Plan> {
        let grid = Grid::new(self.recipe, self.assignments, workload)?;
        let report = report(self.recipe, workload)?;
        let drafts = self.drafts(&grid, workload)?;
        workload.begin();
        let mut graph = Graph::new(self.host);
        let runs = runs(&grid, drafts, workload, &mut graph)?;
        let kept = grid.rows.iter().filter(|row| self.keeps(&row.label));
        let axes: IndexSet<_> = kept.flat_map(|row| row.axes.iter().cloned()).collect();
        Ok(Plan {
            name: self.recipe.name.clone(),
            recipe: self.recipe.path.clone(),
            own: self.only.is_empty() && self.only_extends(),
            axes: axes.into_iter().collect(),
            jobs: graph.jobs.into_values().collect(),
            runs,
            inputs: graph.inputs.into_values().map(|(input, _)| input).collect(),
            report,
            notes: graph.notes.into_iter().collect(),
            missing: graph.missing,
            downloads: graph.downloads.into_iter().collect(),
        })
    }

    fn keeps(&self, label: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|wanted| wanted == label)
    }

    fn only_extends(&self) -> bool {
        self.assignments.iter().all(|assignment| assignment.extends)
    }

    /// The runs of the rows that are kept.
    fn drafts(&self, grid: &Grid, workload: &dyn Workload) -> Result<Vec<Draft>> {
        let labels = || grid.rows.iter().map(|row| &row.label);
        if let Some(stray) = self
            .only
            .iter()
            .find(|wanted| !labels().any(|label| **label == ***wanted))
        {
            return Err(unknown_label(stray, labels()).into());
        }
        let Expansion {
            mut drafts,
            mut unread,
        } = grid.expand(workload);
        drafts.retain(|draft| self.keeps(&grid.rows[draft.row].label));
        if !self.only_extends() {
            let twins = twin_rows(&drafts);
            if !twins.is_empty() || !unread.is_empty() {
                let as_written = Grid::new(self.recipe, &[], workload)?.expand(workload);
                if let Some(&(a, b)) = twins.difference(&twin_rows(&as_written.drafts)).next() {
                    let (a, b) = (&grid.rows[a].label, &grid.rows[b].label);
                    let fault =
                        Fault::new(format!("`--set` makes the rows `{a}` and `{b}` identical"));
                    return Err(fault
                        .hint("`--set` wins over a row's own values; choose rows with `--only`")
                        .into());
                }
                // A recipe's key is no mistake if it is only the command line that leaves it idle.
                unread.retain(|key, place| place.is_flag() || as_written.unread.contains_key(key));
            }
        }
        if let Some((key, place)) = unread.first() {
            let fault = Fault::new(format!("no run reads `{key}`"));
            return Err(place.blame(Fault {
                hint: workload.who_reads(key),
                ..fault
            }));
        }
        if drafts.is_empty() {
            return Err(Fault::new(format!(
                "`{}` has no runs: its `when` rules skip them all",
                self.recipe.name
            ))
            .into());
        }
        Ok(drafts)
    }
}

fn fingerprint(params: &Params) -> Digest {
    Encoder::new("run").params(params).finish()
}

/// The pairs of rows that have a run in common.
fn twin_rows(drafts: &[Draft]) -> BTreeSet<(usize, usize)> {
    let mut owners: HashMap<Digest, Vec<usize>> = HashMap::new();
    let mut twins = BTreeSet::new();
    if drafts.first().map(|draft| draft.row) == drafts.last().map(|draft| draft.row) {
        return twins;
    }
    for draft in drafts {
        let rows = owners.entry(fingerprint(&draft.params)).or_default();
        if rows.last() != Some(&draft.row) {
            twins.extend(rows.iter().map(|&earlier| (earlier, draft.row)));
            rows.push(draft.row);
        }
    }
    twins
}

/// Gives each distinct run its jobs.
fn runs(
    grid: &Grid,
    drafts: Vec<Draft>,
    workload: &mut dyn Workload,
    graph: &mut Graph,
) -> Result<Vec<Run>> {
    let mut runs: Vec<Run> = Vec::with_capacity(drafts.len());
    let mut slots = HashMap::with_capacity(drafts.len());
    for draft in drafts {
        let row = &grid.rows[draft.row];
        let on_axis = |key: &crate::Key| Some((key.clone(), draft.params.get(key)?.clone()));
        let cell: Params = row.axes.iter().filter_map(on_axis).collect();
        let seed = draft.params.get(SEED).cloned();
        graph.resources = draft.resources;
        let reads = workload
            .add_run(&draft.params, graph)
            .map_err(|fault| grid.blame(&draft, fault))?;

        let mut slot = Encoder::new("slot");
        seed.iter().fold(slot.params(&cell), Encoder::value);
        let index = *slots
            .entry((draft.row, slot.finish()))
            .or_insert(runs.len());
        match runs.get(index) {
            None => runs.push(Run {
                label: row.label.clone(),
                params: draft.params,
                seed,
                cell,
                jobs: reads.jobs,
                evaluation: reads.evaluation,
            }),
            Some(same) if same.params == draft.params => {}
            Some(_) => {
                let fault = Fault::new(
                    "a `when` rule puts two different runs with one seed in one cell of the table",
                )
                .hint("make an axis of the key that the rule sets, not of the one that it matches");
                return Err(grid.blame(&draft, fault));
            }
        }
    }
    Ok(runs)
}

fn report(recipe: &Recipe, workload: &dyn Workload) -> Result<Report> {
    let Some(table) = recipe.rest.get("report") else {
        return Ok(Report::default());
    };
    table.allow_only(&["columns", "metrics"])?;
    let names = |key, check: &dyn Fn(&str) -> std::result::Result<(), Fault>| {
        let name = |node: &Node| {
            let name = node.text()?;
            check(&name).map_err(|fault| node.place.blame(fault))?;
            Ok(name)
        };
        table.list(key).iter().map(name).collect::<Result<_>>()
    };
    Ok(Report {
        columns: names("columns", &|key| workload.check_key(key))?,
        metrics: names("metrics", &|metric| workload.check_metric(metric))?,
    })
}
