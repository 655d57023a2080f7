//! Planning one recipe's table.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};

use crate::error::Place;
use crate::grid::{Expansion, Grid};
use crate::overrides::Assignment;
use crate::programs::Programs;
use crate::rounds::Builder;
use crate::sections::Round;
use crate::syntax::{Node, Result};
use crate::twins::Twins;
use crate::{Diagnostic, GraphBuilder, Name, Plan, Recipe, ReportSpec, Workload, schema};

/// Keys that no run reads, and where they were written.
pub(crate) type Unread = IndexMap<Name, Place>;

/// Refuses the first of these keys.
pub(crate) fn check_read<'a>(
    mut unread: impl Iterator<Item = (&'a Name, &'a Place)>,
    workload: &dyn Workload,
) -> Result<()> {
    unread.next().map_or(Ok(()), |(key, place)| {
        Err(place.blame(Diagnostic {
            hint: workload.who_reads(key),
            ..Diagnostic::new(format!("no run reads `{key}`"))
        }))
    })
}

/// Plans one table.
pub(crate) struct Planner<'a> {
    pub recipe: &'a Recipe,
    pub programs: Programs,
    pub assignments: Vec<Assignment>,
    pub only: &'a [String],
}

impl Planner<'_> {
    /// The plan without its jobs and inputs, and the keys of `--set` that it does not read. If it
    /// is the sweep's one table, or `alone`, those are an error.
    pub fn plan(
        &self,
        workload: &mut dyn Workload,
        graph: &mut GraphBuilder,
        alone: bool,
    ) -> Result<(Plan, Unread)> {
        let grid = Grid::new(self.recipe, &self.assignments, &self.programs, workload)?;
        let report = self.report(workload)?;
        self.check_rounds(workload)?;
        let Expansion { drafts, mut unread } = self.drafts(&grid, workload)?;
        let check = |unread: &Unread, workload: &dyn Workload| {
            check_read(
                unread.iter().filter(|(_, place)| alone || !place.is_flag()),
                workload,
            )
        };
        if grid.rounds.is_empty() {
            check(&unread, workload)?;
        }
        if drafts.is_empty() {
            let name = &self.recipe.name;
            return Err(Diagnostic::new(format!(
                "`{name}` has no runs: its `when` rules skip them all"
            ))
            .into());
        }
        workload.begin();
        let mut builder = Builder {
            grid: &grid,
            workload,
            graph,
            read: HashSet::new(),
            searched: HashSet::new(),
        };
        let mut plan = Plan::default();
        if grid.rounds.is_empty() {
            plan.table.runs = builder.runs(drafts)?;
        } else {
            plan.search.trees = builder.searches(drafts)?;
            unread.retain(|key, _| !builder.read.contains(key));
            check(&unread, builder.workload)?;
            self.check_searched(&builder.searched)?;
        }
        for round in grid
            .rounds
            .iter()
            .filter(|round| round.higher_is_better().is_none())
        {
            let note = format!(
                "The name `{}` does not say which way is better, so the search takes the {}. Set `minimize` to true or false in `select`.",
                round.metric,
                if round.minimizes() {
                    "lowest"
                } else {
                    "highest"
                }
            );
            builder.graph.note(&note);
            plan.preview.warnings.push(note);
        }
        if self.is_own() {
            plan.preview
                .warnings
                .extend(grid.unmatched_rules(builder.workload));
        }
        let kept = grid.rows.iter().filter(|row| self.keeps(&row.label));
        let axes: IndexSet<_> = kept.flat_map(|row| row.axes.iter().cloned()).collect();
        let plan = Plan {
            name: self.recipe.name.clone(),
            recipe: self.recipe.path.clone(),
            own: self.is_own(),
            table: crate::TableSpec {
                axes: axes.into_iter().collect(),
                report,
                notes: graph.notes.drain(..).collect(),
                ..plan.table
            },
            ..plan
        };
        Ok((plan, unread))
    }

    pub fn takes(&self, assignment: &Assignment, workload: &dyn Workload) -> bool {
        let mut keys = assignment.keys.iter();
        keys.all(|key| self.programs.check_key(key, workload).is_ok())
    }

    /// The keys that a `when` rule looks at. Such a key has an effect even if no program gets it.
    pub fn matched_keys(&self) -> impl Iterator<Item = &Name> {
        self.recipe
            .rules
            .iter()
            .flat_map(|rule| rule.conditions.keys())
    }

    fn is_own(&self) -> bool {
        self.only.is_empty() && self.only_extends()
    }

    fn check_rounds(&self, workload: &dyn Workload) -> Result<()> {
        for round in &self.recipe.rounds {
            if self.programs.any_scored() {
                workload
                    .check_selection(&round.metric)
                    .map_err(|fault| round.metric_place.blame(fault))?;
            }
            for axis in &round.search.0 {
                if let Some(key) = self
                    .recipe
                    .matrix
                    .keys()
                    .find(|key| axis.keys.contains(key))
                {
                    let fault = Diagnostic::new(format!(
                        "`{key}` is both searched and an axis of the matrix"
                    ));
                    return Err(axis
                        .key_place
                        .blame(fault.hint("each cell has its own winner, so take it out of one")));
                }
            }
        }
        Ok(())
    }

    /// Refuses a key that is searched in no row, unless the command line is the cause.
    fn check_searched(&self, searched: &HashSet<Name>) -> Result<()> {
        let axes = self.recipe.rounds.iter().flat_map(|round| &round.search.0);
        for axis in axes.filter(|_| self.is_own()) {
            if let Some(key) = axis.keys.iter().find(|&key| !searched.contains(key)) {
                let fault = Diagnostic::new(format!("no row searches `{key}`"));
                return Err(axis.key_place.blame(
                    fault.hint("each row either does not read it, or gives it a value of its own"),
                ));
            }
        }
        Ok(())
    }

    pub fn keeps(&self, label: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|wanted| wanted == label)
    }

    fn only_extends(&self) -> bool {
        self.assignments.iter().all(|assignment| assignment.extends)
    }

    /// The runs of the rows that are kept.
    fn drafts(&self, grid: &Grid, workload: &dyn Workload) -> Result<Expansion> {
        let Expansion {
            mut drafts,
            mut unread,
        } = grid.expand(workload);
        drafts.retain(|draft| self.keeps(&grid.rows[draft.row].label));
        if !self.only_extends() {
            let twins = Twins::of(&drafts);
            if !twins.is_empty() || !unread.is_empty() {
                let as_written =
                    Grid::new(self.recipe, &[], &self.programs, workload)?.expand(workload);
                if let Some((a, b)) = twins.new_pair(&Twins::of(&as_written.drafts)) {
                    let (a, b) = (&grid.rows[a].label, &grid.rows[b].label);
                    let fault = Diagnostic::new(format!(
                        "`--set` makes the rows `{a}` and `{b}` identical"
                    ));
                    return Err(fault
                        .hint("`--set` wins over a row's own values; choose rows with `--only`")
                        .into());
                }
                // A recipe's key is no mistake if it is only the command line that leaves it idle.
                unread.retain(|key, place| place.is_flag() || as_written.unread.contains_key(key));
            }
        }
        Ok(Expansion { drafts, unread })
    }

    fn report(&self, workload: &dyn Workload) -> Result<ReportSpec> {
        let stated = |round: &Round| Some((round.metric.clone(), !round.minimize?));
        let higher_is_better = self.recipe.rounds.iter().filter_map(stated).collect();
        let Some(table) = self.recipe.rest.get("report") else {
            return Ok(ReportSpec {
                higher_is_better,
                ..ReportSpec::default()
            });
        };
        table.allow_only(&schema::names(schema::REPORT))?;
        let names = |key, check: &dyn Fn(&str) -> std::result::Result<(), Diagnostic>| {
            let name = |node: &Node| {
                let name = node.text()?;
                check(&name).map_err(|fault| node.place.blame(fault))?;
                Ok(name)
            };
            table.list(key).iter().map(name).collect::<Result<_>>()
        };
        Ok(ReportSpec {
            higher_is_better,
            columns: names("columns", &|key| self.programs.check_key(key, workload))?,
            // Until a program has run, nobody knows what it reports.
            metrics: names("metrics", &|metric| match self.programs.all_scored() {
                true => workload.check_metric(metric),
                false => Ok(()),
            })?,
        })
    }
}
