//! From a recipe and its `--set`s to each run's parameters.

use indexmap::{IndexMap, IndexSet};

use crate::error::Place;
use crate::layer::{Binding, Layer};
use crate::overrides::Assignment;
use crate::programs::Programs;
use crate::sections::{self, Round, Rule, Variant};
use crate::syntax::Result;
use crate::{Fault, Key, Params, Recipe, Resources, Workload};

/// The most runs that a recipe may ask for.
pub const MAX_RUNS: usize = 1_000_000;

/// The key that results are averaged over.
pub(crate) const SEED: &str = "seed";

/// A recipe's rows and rules, with every value checked.
pub(crate) struct Grid<'a> {
    pub rows: Vec<Row>,
    pub rounds: Vec<Round>,
    pub programs: &'a Programs,
    rules: Vec<Rule>,
}

/// A variant, with all the layers below and above it applied.
pub(crate) struct Row {
    pub label: Key,
    /// The keys that its cells are made of.
    pub axes: IndexSet<Key>,
    place: Place,
    layer: Layer,
    /// What each round searches: not the keys that the variant or the command line gives.
    pub searches: Vec<Layer>,
    resources: Resources,
}

/// A run that has no jobs yet.
pub(crate) struct Draft {
    pub row: usize,
    /// Its place in the row's product.
    pub combination: usize,
    /// Those that it reads.
    pub params: Params,
    pub resources: Resources,
}

/// Every run of a grid.
pub(crate) struct Expansion {
    pub drafts: Vec<Draft>,
    /// The keys that were given and that no run reads.
    pub unread: IndexMap<Key, Place>,
}

impl<'a> Grid<'a> {
    pub fn new(
        recipe: &Recipe,
        assignments: &[Assignment],
        programs: &'a Programs,
        workload: &dyn Workload,
    ) -> Result<Self> {
        let mut recipe = canonical(recipe, programs, workload)?;
        let mut set = Layer::default();
        for assignment in assignments {
            let mut binding = assignment.binding.clone();
            binding.canonicalise(workload, &|key| programs.owns(None, key, workload))?;
            match assignment.extends {
                true => extend_axis(&mut recipe, &mut set, &binding)?,
                false => set.apply(&[binding]),
            }
        }
        for rule in &mut recipe.rules {
            set.keys().for_each(|key| rule.set.remove(key));
        }
        let resources = sections::resources(&recipe.rest)?;
        let rows: Vec<_> = (recipe.variants.iter())
            .map(|variant| Row::new(&recipe, variant, &set, resources))
            .collect();
        let runs = (rows.iter()).fold(0, |runs: usize, row| {
            runs.saturating_add(
                row.searches
                    .iter()
                    .map(Layer::combinations)
                    .fold(row.layer.combinations(), usize::saturating_mul),
            )
        });
        if runs > MAX_RUNS {
            let count = if runs == usize::MAX {
                "too many".into()
            } else {
                runs.to_string()
            };
            let message = format!(
                "`{}` asks for {count} runs, and the limit is a million",
                recipe.name
            );
            let hint =
                "every outcome of a search is planned ahead, so the sizes of its rounds multiply";
            let hint = recipe.rounds.first().map(|_| hint.into());
            return Err(Fault {
                hint,
                ..Fault::new(message)
            }
            .into());
        }
        Ok(Self {
            rows,
            programs,
            rules: recipe.rules,
            rounds: recipe.rounds,
        })
    }

    pub fn expand(&self, workload: &dyn Workload) -> Expansion {
        let mut unread = IndexMap::new();
        for binding in self
            .rows
            .iter()
            .flat_map(|row| &row.layer.0)
            .chain(self.rules.iter().flat_map(|rule| &rule.set.0))
        {
            unread.extend(
                binding
                    .keys
                    .iter()
                    .map(|key| (key.clone(), binding.key_place.clone())),
            );
        }
        let mut drafts = Vec::new();
        let mut fired = vec![false; self.rules.len()];
        let mut given = IndexSet::new();
        for (index, row) in self.rows.iter().enumerate() {
            let before = drafts.len();
            let combinations = 0..row.layer.combinations();
            drafts.extend(
                combinations
                    .filter_map(|at| self.draft(index, at, &Params::new(), workload, &mut fired)),
            );
            if drafts.len() > before {
                given.extend(row.layer.keys());
            }
        }
        let fired_rules = self.rules.iter().zip(fired).filter(|(_, fired)| *fired);
        given.extend(fired_rules.flat_map(|(rule, _)| rule.set.keys()));
        unread.retain(|key, _| {
            given.contains(key) && !drafts.iter().any(|draft| draft.params.contains_key(key))
        });
        Expansion { drafts, unread }
    }

    /// One element of a row's product, with the values that a search gives, unless a rule skips it.
    pub fn searched(
        &self,
        base: &Draft,
        values: &Params,
        workload: &dyn Workload,
    ) -> Option<Draft> {
        self.draft(
            base.row,
            base.combination,
            values,
            workload,
            &mut vec![false; self.rules.len()],
        )
    }

    fn draft(
        &self,
        index: usize,
        combination: usize,
        searched: &Params,
        workload: &dyn Workload,
        fired: &mut [bool],
    ) -> Option<Draft> {
        let row = &self.rows[index];
        let given = || row.layer.combination(combination).chain(searched.clone());
        let mut params: Params = given().collect();
        self.programs.fill_defaults(index, &mut params, workload);
        let matched: Vec<_> = (self.rules.iter().zip(fired))
            .filter(|(rule, _)| rule.matches(&row.label, &params))
            .collect();
        if matched.iter().any(|(rule, _)| rule.skip) {
            return None;
        }
        if matched.iter().any(|(rule, _)| !rule.set.0.is_empty()) {
            // A rule may change the method or the preset, and with it every default.
            params = given().collect();
            params.extend(matched.iter().flat_map(|(rule, _)| rule.set.combination(0)));
            self.programs.fill_defaults(index, &mut params, workload);
        }
        let mut resources = row.resources;
        for (rule, fired) in matched {
            resources = resources.overridden_by(rule.resources);
            *fired = true;
        }
        self.programs.keep_read(index, &mut params, workload);
        Some(Draft {
            row: index,
            combination,
            params,
            resources,
        })
    }

    /// Puts a run's fault where the value at fault was written, or else at the run's row.
    pub fn blame(&self, draft: &Draft, mut fault: Fault) -> crate::RecipeError {
        let row = &self.rows[draft.row];
        let layers = || {
            self.rules
                .iter()
                .rev()
                .map(|rule| &rule.set)
                .chain(&row.searches)
                .chain([&row.layer])
        };
        let written = fault.keys.iter().find_map(|&key| {
            let value = draft.params.get(key)?;
            layers()
                .flat_map(|layer| &layer.0)
                .find_map(|binding| binding.choice_of(key, value))
        });
        if self.rows.len() > 1 {
            fault.message = format!("{} (in the row `{}`)", fault.message, row.label);
        }
        written
            .map_or(&row.place, |choice| &choice.place)
            .blame(fault)
    }
}

impl Row {
    fn new(recipe: &Recipe, variant: &Variant, set: &Layer, resources: Resources) -> Self {
        let mut layer = Layer::default();
        let mut axes = IndexSet::new();
        for later in [
            &recipe.params,
            &recipe.matrix,
            &variant.params,
            &variant.matrix,
            set,
        ] {
            layer.apply(&later.0);
            // An axis that is pinned later stays one, so that its value still heads a column.
            let keys = later
                .0
                .iter()
                .filter(|binding| binding.is_axis)
                .flat_map(|axis| &axis.keys);
            axes.extend(keys.filter(|key| ***key != *SEED).cloned());
        }
        let unpinned = |round: &Round| {
            let mut search = round.search.clone();
            variant
                .keys()
                .chain(set.keys())
                .for_each(|key| search.remove(key));
            search
        };
        Self {
            searches: recipe.rounds.iter().map(unpinned).collect(),
            label: variant.label.clone(),
            axes,
            place: variant.place.clone(),
            layer,
            resources: resources.overridden_by(variant.resources),
        }
    }
}

/// The recipe with its values checked, and with one row of its own name if it has no variant.
fn canonical(recipe: &Recipe, programs: &Programs, workload: &dyn Workload) -> Result<Recipe> {
    let mut recipe = recipe.clone();
    if recipe.variants.is_empty() {
        recipe.variants.push(Variant {
            label: recipe.name.as_str().into(),
            place: recipe.rest.place.clone(),
            params: Layer::default(),
            matrix: Layer::default(),
            command: None,
            resources: Resources::default(),
        });
    }
    for (row, variant) in recipe.variants.iter_mut().enumerate() {
        for layer in [&mut variant.params, &mut variant.matrix] {
            layer.canonicalise(workload, &|key| programs.owns(Some(row), key, workload))?;
        }
    }
    let of_rounds = recipe
        .rounds
        .iter_mut()
        .flat_map(|round| [&mut round.search, &mut round.seeds]);
    let of_rules = recipe
        .rules
        .iter_mut()
        .flat_map(|rule| [&mut rule.conditions, &mut rule.set]);
    for layer in [&mut recipe.params, &mut recipe.matrix]
        .into_iter()
        .chain(of_rounds)
        .chain(of_rules)
    {
        layer.canonicalise(workload, &|key| programs.owns(None, key, workload))?;
    }
    // A program has the keys that are given, and a rule that matches another would never fire.
    for condition in recipe.rules.iter().flat_map(|rule| &rule.conditions.0) {
        let mut checks = condition
            .keys
            .iter()
            .map(|key| programs.check_key(key, workload));
        checks.try_for_each(|check| check.map_err(|fault| condition.key_place.blame(fault)))?;
    }
    Ok(recipe)
}

/// Applies a `+=` to an earlier `--set` of the key, or else wherever the recipe varies it.
fn extend_axis(recipe: &mut Recipe, set: &mut Layer, more: &Binding) -> Result<()> {
    if set.extend(more)? {
        return Ok(());
    }
    let mut found = recipe.matrix.extend(more)? || recipe.params.extend(more)?;
    for variant in &mut recipe.variants {
        found |= variant.matrix.extend(more)?;
    }
    if found {
        return Ok(());
    }
    let keys = more.keys.join(",");
    let fault = Fault::new(format!("the recipe has no axis `{keys}` to extend"));
    Err(more
        .key_place
        .blame(fault.hint(format!("give all of its values: `{keys}=[…]`"))))
}
