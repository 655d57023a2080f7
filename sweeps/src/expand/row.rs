//! A row of the results table, and the limit on the rows' total size.

use indexmap::IndexSet;

use crate::limits::{MAX_RUNS, MAX_VALUES};
use crate::recipe::params::ParamTable;
use crate::recipe::sections::Round;
use crate::{Diagnostic, Name, Recipe, Resources, SEED, Span, Variant};

/// A variant merged with the recipe's `params` and `matrix`, and with `--set`.
#[derive(Clone)]
pub(super) struct Row {
    pub label: Name,
    pub span: Span,
    /// The keys whose values distinguish the row's cells. `seed` is never one.
    pub axes: IndexSet<Name>,
    /// Each combination is one run.
    pub params: ParamTable,
    /// Each round's search space, without the keys that the variant or `--set` fixes.
    pub search_spaces: Vec<ParamTable>,
    pub resources: Resources,
}

impl Row {
    /// What all rows have in common: the recipe's `params`, `matrix` and `resources`.
    pub fn base(recipe: &Recipe, resources: Resources) -> Self {
        let mut row = Self {
            label: recipe.name.as_str().into(),
            span: recipe.tables.span.clone(),
            axes: IndexSet::new(),
            params: ParamTable::default(),
            search_spaces: Vec::new(),
            resources,
        };
        row.override_with(&recipe.params);
        row.override_with(&recipe.matrix);
        row
    }

    /// This base row, overridden first by a variant and then by the `overrides` of `--set`.
    pub fn with_variant(
        &self,
        variant: &Variant,
        overrides: &ParamTable,
        rounds: &[Round],
    ) -> Self {
        let search_space = |round: &Round| {
            let mut space = round.space.clone();
            space.remove(variant.keys().chain(overrides.keys()));
            space
        };
        let mut row = Self {
            label: variant.label.clone(),
            span: variant.span.clone(),
            search_spaces: rounds.iter().map(search_space).collect(),
            resources: self.resources.overridden_by(variant.resources),
            ..self.clone()
        };
        for later in [&variant.params, &variant.matrix, overrides] {
            row.override_with(later);
        }
        row
    }

    /// Overrides the row's parameters with those of `later`, and adds its axes except `seed`.
    fn override_with(&mut self, later: &ParamTable) {
        self.params.override_with(&later.bindings);
        // An axis that is later fixed to one value stays an axis, so that the value heads a column.
        for axis in later.bindings.iter().filter(|binding| binding.is_axis) {
            self.axes
                .extend(axis.keys.iter().filter(|key| key.as_ref() != SEED).cloned());
        }
    }

    /// The number of runs, counting every possible outcome of a search.
    fn run_count(&self, rounds: &[Round]) -> usize {
        let seed_axis = self
            .params
            .bindings
            .iter()
            .find(|binding| binding.position(SEED).is_some());
        let seeds = seed_axis.map_or(1, |axis| axis.choices.len());
        let round_seeds = rounds.iter().map(|round| round.seeds.combination_count());
        let max_seeds = round_seeds.fold(seeds, usize::max);
        let runs = self.params.combination_count();
        let runs_per_outcome = runs.max((runs / seeds).saturating_mul(max_seeds));
        let candidates = self.search_spaces.iter().map(ParamTable::combination_count);
        candidates.fold(runs_per_outcome, usize::saturating_mul)
    }
}

/// A running total over rows, to reject a recipe that is too large before it is expanded.
#[derive(Default)]
pub(super) struct GridSize {
    runs: usize,
    /// The number of parameter values, summed over the runs.
    values: usize,
}

impl GridSize {
    /// Adds the row's runs and their parameter values to the totals.
    pub fn add(&mut self, row: &Row, rounds: &[Round]) {
        let runs = row.run_count(rounds);
        let tables = row.search_spaces.iter().chain([&row.params]);
        let values = runs.saturating_mul(tables.flat_map(ParamTable::keys).count());
        self.runs = self.runs.saturating_add(runs);
        self.values = self.values.saturating_add(values);
    }

    /// Fails if the total exceeds a limit.
    pub fn check(&self, recipe: &Recipe) -> Result<(), Diagnostic> {
        let excess = if self.runs > MAX_RUNS {
            format!("{} runs, and the limit is {MAX_RUNS}", self.runs)
        } else if self.values > MAX_VALUES {
            format!(
                "{} values in all its runs, and the limit is {MAX_VALUES}",
                self.values
            )
        } else {
            return Ok(());
        };
        let error = Diagnostic::new(format!("`{}` asks for at least {excess}", recipe.name));
        if recipe.rounds.is_empty() {
            return Err(error);
        }
        Err(error.hint(
            "every outcome of a search is planned ahead, so the sizes of its rounds multiply",
        ))
    }
}
