//! A row of the table, and how many runs the rows ask for.

use indexmap::IndexSet;

use crate::SEED;
use crate::error::Place;
use crate::layer::Layer;
use crate::sections::{Round, Variant};
use crate::{Diagnostic, Name, Recipe, Resources, limits};

/// A variant, with all the layers below and above it applied.
#[derive(Clone)]
pub(crate) struct Row {
    pub label: Name,
    /// The keys that its cells are made of.
    pub axes: IndexSet<Name>,
    pub place: Place,
    pub layer: Layer,
    /// What each round searches: not the keys that the variant or the command line gives.
    pub searches: Vec<Layer>,
    pub resources: Resources,
}

impl Row {
    pub fn empty(recipe: &Recipe, resources: Resources) -> Self {
        Self {
            label: recipe.name.as_str().into(),
            axes: IndexSet::new(),
            place: recipe.rest.place.clone(),
            layer: Layer::default(),
            searches: Vec::new(),
            resources,
        }
    }

    pub fn apply(&mut self, later: &Layer) {
        self.layer.apply(&later.0);
        // An axis that is pinned later stays one, so that its value still heads a column.
        let axes = later.0.iter().filter(|binding| binding.is_axis);
        let keys = axes.flat_map(|axis| &axis.keys);
        self.axes
            .extend(keys.filter(|key| ***key != *SEED).cloned());
    }

    /// The row of a variant, on top of what all rows have in common.
    pub fn varied(&self, variant: &Variant, set: &Layer, rounds: &[Round]) -> Self {
        let unpinned = |round: &Round| {
            let mut search = round.search.clone();
            (variant.keys().chain(set.keys())).for_each(|key| search.remove(key));
            search
        };
        let mut row = Self {
            label: variant.label.clone(),
            place: variant.place.clone(),
            searches: rounds.iter().map(unpinned).collect(),
            resources: self.resources.overridden_by(variant.resources),
            ..self.clone()
        };
        for later in [&variant.params, &variant.matrix, set] {
            row.apply(later);
        }
        row
    }

    /// Its runs, in every outcome of a search.
    fn runs(&self, rounds: &[Round]) -> usize {
        let seed_axis = self
            .layer
            .0
            .iter()
            .find(|binding| binding.column(SEED).is_some());
        let seeds = seed_axis.map_or(1, |axis| axis.choices.len());
        let most_seeds = rounds
            .iter()
            .map(|round| round.seeds.combinations())
            .fold(seeds, usize::max);
        let runs = self.layer.combinations();
        let trials = runs.max((runs / seeds).saturating_mul(most_seeds));
        self.searches
            .iter()
            .map(Layer::combinations)
            .fold(trials, usize::saturating_mul)
    }
}

/// How much the rows so far ask for.
#[derive(Default)]
pub(crate) struct Size {
    runs: usize,
    values: usize,
}

impl Size {
    pub fn add(&mut self, row: &Row, rounds: &[Round]) {
        let runs = row.runs(rounds);
        let layers = row.searches.iter().chain([&row.layer]);
        let values = runs.saturating_mul(layers.flat_map(Layer::keys).count());
        self.runs = self.runs.saturating_add(runs);
        self.values = self.values.saturating_add(values);
    }

    pub fn check(&self, recipe: &Recipe) -> Result<(), Diagnostic> {
        let (count, things, limit) = match self.runs > limits::RUNS {
            true => (self.runs, "runs", limits::RUNS),
            false => (self.values, "values in all its runs", limits::VALUES),
        };
        if count <= limit {
            return Ok(());
        }
        let name = &recipe.name;
        let message =
            format!("`{name}` asks for at least {count} {things}, and the limit is {limit}");
        let hint =
            "every outcome of a search is planned ahead, so the sizes of its rounds multiply";
        Err(Diagnostic {
            hint: recipe.rounds.first().map(|_| hint.into()),
            ..Diagnostic::new(message)
        })
    }
}
