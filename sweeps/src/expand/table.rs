//! Plans the results table of one recipe, and checks for mistakes that show only after expansion.

use std::collections::HashSet;

use indexmap::IndexSet;

use super::duplicates::DuplicateVariants;
use super::grid::{Expansion, Grid, UnreadKeys};
use super::runs::RunBuilder;
use super::searches::SearchBuilder;
use crate::recipe::error::Result;
use crate::recipe::overrides::Assignment;
use crate::recipe::schema;
use crate::recipe::sections::Round;
use crate::{
    Diagnostic, GraphBuilder, Name, Node, Plan, Recipe, ReportSpec, Span, WithSpan, Workload,
};

/// Fails on the first of the keys that no run reads.
pub(super) fn reject_unread<'a>(
    mut unread: impl Iterator<Item = (&'a Name, &'a Span)>,
    workload: &dyn Workload,
) -> Result<()> {
    let Some((key, span)) = unread.next() else {
        return Ok(());
    };
    let mut error = Diagnostic::new(format!("no run reads `{key}`"));
    error.hint = workload.who_reads(key);
    Err(error.with_span(span))
}

/// One recipe without `include`, and the flags that apply to it.
pub(super) struct TablePlanner<'a> {
    pub recipe: &'a Recipe,
    /// The `--set` flags that apply to this recipe.
    pub assignments: Vec<Assignment>,
    /// The keys of all `--set` flags.
    pub set_keys: Vec<Name>,
    /// The labels of `--only`.
    pub only: &'a [String],
}

impl TablePlanner<'_> {
    /// Adds the recipe's jobs to `graph`. Returns the plan without its graph, and the keys of
    /// `--set` that no run reads. If this `is_only_table` of the sweep, such keys are an error.
    pub fn plan(
        &self,
        workload: &mut dyn Workload,
        graph: &mut GraphBuilder,
        is_only_table: bool,
    ) -> Result<(Plan, UnreadKeys)> {
        let grid = Grid::new(self.recipe, &self.assignments, workload)?;
        let mut plan = Plan {
            name: self.recipe.name.clone(),
            recipe: self.recipe.path.clone(),
            own: self.is_unmodified(),
            ..Plan::default()
        };
        plan.table.report = self.report_spec(workload)?;
        self.check_rounds(workload)?;
        let Expansion {
            configs,
            mut unread,
        } = self.expand(&grid, workload)?;
        let check_unread = |unread: &UnreadKeys, workload: &dyn Workload| {
            let errors = unread
                .iter()
                .filter(|(_, span)| is_only_table || !span.is_flag());
            reject_unread(errors, workload)
        };
        if grid.rounds.is_empty() {
            check_unread(&unread, workload)?;
        }
        if configs.is_empty() {
            let message = format!(
                "`{}` has no runs: its `when` rules skip them all",
                plan.name
            );
            return Err(Diagnostic::new(message).into());
        }

        workload.begin();
        let mut runs = RunBuilder {
            grid: &grid,
            workload,
            graph,
        };
        if grid.rounds.is_empty() {
            plan.table.runs = runs.add_runs(configs)?;
        } else {
            let mut searches = SearchBuilder::new(runs);
            plan.search.trees = searches.add_searches(configs)?;
            // A key may be read only together with a searched value.
            unread.retain(|key, _| !searches.read_keys.contains(key));
            let searched_keys = searches.searched_keys;
            check_unread(&unread, workload)?;
            self.check_searched(&searched_keys)?;
        }

        for warning in grid.rounds.iter().filter_map(guessed_direction_warning) {
            graph.note(&warning);
            plan.preview.warnings.push(warning);
        }
        if plan.own {
            plan.preview
                .warnings
                .extend(grid.unmatched_rule_warnings(workload));
        }
        let kept_rows = grid.rows.iter().filter(|row| self.keeps(&row.label));
        let axes: IndexSet<_> = kept_rows.flat_map(|row| &row.axes).collect();
        plan.table.axes = axes.into_iter().cloned().collect();
        plan.table.notes = graph.take_notes();
        Ok((plan, unread))
    }

    /// Whether `--only` keeps the variant with this label.
    pub fn keeps(&self, label: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|wanted| wanted == label)
    }

    /// Whether any `--set` replaces a value, as opposed to appending with `+=`.
    fn replaces_values(&self) -> bool {
        self.assignments
            .iter()
            .any(|assignment| !assignment.appends)
    }

    /// Whether the flags leave every run of the recipe as it was written.
    fn is_unmodified(&self) -> bool {
        self.only.is_empty() && !self.replaces_values()
    }

    /// Checks each round's metric, and that no searched key is also an axis of the matrix.
    fn check_rounds(&self, workload: &dyn Workload) -> Result<()> {
        for round in &self.recipe.rounds {
            workload
                .check_selection(&round.metric)
                .with_span(&round.metric_span)?;
            for axis in &round.space.bindings {
                if let Some(key) = self
                    .recipe
                    .matrix
                    .keys()
                    .find(|key| axis.keys.contains(key))
                {
                    let message = format!("`{key}` is both searched and an axis of the matrix");
                    return Err(Diagnostic::new(message)
                        .hint("each cell has its own winner, so take it out of one")
                        .with_span(&axis.key_span));
                }
            }
        }
        Ok(())
    }

    /// Fails on a key of a search space that no row searches, unless the flags may be the cause.
    fn check_searched(&self, searched: &HashSet<Name>) -> Result<()> {
        if !self.is_unmodified() {
            return Ok(());
        }
        for axis in self
            .recipe
            .rounds
            .iter()
            .flat_map(|round| &round.space.bindings)
        {
            if let Some(key) = axis.keys.iter().find(|&key| !searched.contains(key)) {
                return Err(Diagnostic::new(format!("no row searches `{key}`"))
                    .hint("each row either does not read it, or gives it a value of its own")
                    .with_span(&axis.key_span));
            }
        }
        Ok(())
    }

    /// Expands the variants that `--only` keeps, and fails if `--set` makes two of them identical.
    fn expand(&self, grid: &Grid, workload: &dyn Workload) -> Result<Expansion> {
        let mut expansion = grid.expand(workload);
        expansion
            .configs
            .retain(|config| self.keeps(&grid.rows[config.row].label));
        if !self.replaces_values() {
            return Ok(expansion);
        }
        let duplicates = DuplicateVariants::find(&expansion.configs);
        if duplicates.is_empty() && expansion.unread.is_empty() {
            return Ok(expansion);
        }
        // Duplicates are an error only if `--set` caused them, and a recipe's unread key only if
        // `--set` did not. Telling which takes the expansion without `--set`.
        let original = Grid::new(self.recipe, &[], workload)?.expand(workload);
        if let Some((a, b)) = duplicates.first_new_pair(&DuplicateVariants::find(&original.configs))
        {
            let [a, b] = [a, b].map(|row| &grid.rows[row].label);
            return Err(Diagnostic::new(format!(
                "`--set` makes the rows `{a}` and `{b}` identical"
            ))
            .hint("`--set` wins over a row's own values; choose rows with `--only`")
            .into());
        }
        expansion
            .unread
            .retain(|key, span| span.is_flag() || original.unread.contains_key(key));
        Ok(expansion)
    }

    /// Reads and checks the recipe's `[report]`.
    fn report_spec(&self, workload: &dyn Workload) -> Result<ReportSpec> {
        let stated_direction = |round: &Round| Some((round.metric.clone(), !round.minimize?));
        let mut report = ReportSpec {
            higher_is_better: self
                .recipe
                .rounds
                .iter()
                .filter_map(stated_direction)
                .collect(),
            ..ReportSpec::default()
        };
        if let Some(table) = self.recipe.tables.get("report") {
            table.allow_only(&schema::keys(schema::REPORT))?;
            report.columns = read_names(table.items_of("columns"), |key| workload.check_key(key))?;
            report.metrics = read_names(table.items_of("metrics"), |name| {
                workload.check_metric(name)
            })?;
        }
        Ok(report)
    }
}

/// The text of each item. An error from `check` points at the item in the recipe.
fn read_names(
    items: &[Node],
    check: impl Fn(&str) -> Result<(), Diagnostic>,
) -> Result<Vec<String>> {
    let read = |node: &Node| {
        let name = node.text()?;
        check(&name).with_span(&node.span)?;
        Ok(name)
    };
    items.iter().map(read).collect()
}

/// A warning if neither the recipe nor the metric's name says whether a round minimizes.
fn guessed_direction_warning(round: &Round) -> Option<String> {
    if round.higher_is_better().is_some() {
        return None;
    }
    let best = if round.minimizes() {
        "lowest"
    } else {
        "highest"
    };
    Some(format!(
        "The name `{}` does not say which way is better, so the search takes the {best}. \
         Set `minimize` to true or false in `select`.",
        round.metric,
    ))
}
