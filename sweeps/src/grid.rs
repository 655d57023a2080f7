//! From a recipe and its `--set`s to each run's parameters.

use std::collections::{BTreeSet, HashSet};

use indexmap::IndexMap;

use crate::error::Place;
use crate::layer::{Binding, Layer};
use crate::overrides::Assignment;
use crate::programs::Programs;
use crate::row::{Row, Size};
use crate::rules::Rules;
use crate::sections::{self, Round, Variant};
use crate::syntax::Result;
use crate::{Diagnostic, Name, Params, Recipe, Resources, Workload, limits};

/// The most rules that are named for matching no run.
const MAX_WARNINGS: usize = 10;

/// A recipe's rows and rules, with every value checked.
pub(crate) struct Grid<'a> {
    pub rows: Vec<Row>,
    pub rounds: Vec<Round>,
    pub programs: &'a Programs,
    rules: Rules,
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
    pub unread: IndexMap<Name, Place>,
}

impl<'a> Grid<'a> {
    pub fn new(
        recipe: &Recipe,
        assignments: &[Assignment],
        programs: &'a Programs,
        workload: &dyn Workload,
    ) -> Result<Self> {
        // The workload's own parameters have declared types, whatever the recipe writes.
        let examples = |key: &str| {
            if programs.owns(None, key, workload) {
                recipe.values_of(key)
            } else {
                Vec::new()
            }
        };
        let mut recipe = canonical(recipe, programs, workload)?;
        let mut set = Layer::default();
        for assignment in assignments {
            let mut binding = assignment.binding(&examples)?;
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
        let mut common = Row::empty(&recipe, resources);
        common.apply(&recipe.params);
        common.apply(&recipe.matrix);
        let mut size = Size::default();
        let mut rows = Vec::new();
        for variant in &recipe.variants {
            let row = common.varied(variant, &set, &recipe.rounds);
            size.add(&row, &recipe.rounds);
            size.check(&recipe)?;
            rows.push(row);
        }
        Ok(Self {
            rows,
            programs,
            rules: Rules::new(recipe.rules),
            rounds: recipe.rounds,
        })
    }

    pub fn expand(&self, workload: &dyn Workload) -> Expansion {
        let (mut drafts, mut fired) = (Vec::new(), BTreeSet::new());
        let mut given = Vec::new();
        for (index, row) in self.rows.iter().enumerate() {
            let before = drafts.len();
            for combination in 0..row.layer.combinations() {
                if let Some((draft, rules)) =
                    self.draft(index, combination, &Params::new(), workload)
                {
                    drafts.push(draft);
                    fired.extend(rules);
                }
            }
            given.extend((drafts.len() > before).then_some(&row.layer));
        }
        given.extend(fired.into_iter().map(|rule| &self.rules.all[rule].set));
        let mut unread = IndexMap::new();
        for binding in given.iter().flat_map(|layer| &layer.0) {
            let place = |key: &Name| (key.clone(), binding.key_place.clone());
            unread.extend(binding.keys.iter().map(place));
        }
        let mut keys = drafts.iter().flat_map(|draft| draft.params.keys());
        let mut remaining: HashSet<Name> = unread.keys().cloned().collect();
        while !remaining.is_empty()
            && let Some(key) = keys.next()
        {
            remaining.remove(key);
        }
        unread.retain(|key, _| remaining.contains(key));
        Expansion { drafts, unread }
    }

    /// A warning for each rule about a program's parameters that has matched no run so far. Unlike
    /// the workload's, those values cannot be checked for a mistyped name.
    pub fn unmatched_rules(&self, workload: &dyn Workload) -> Vec<String> {
        let is_programs =
            |condition: &&Binding| self.programs.owns(None, &condition.keys[0], workload);
        let conditions = self
            .rules
            .unmatched()
            .filter_map(|rule| rule.conditions.0.iter().find(is_programs));
        let warning =
            |condition: &Binding| format!("{}: this `when` matches no run", condition.key_place);
        conditions.take(MAX_WARNINGS).map(warning).collect()
    }

    /// One element of a row's product, with the values that a search gives, unless a rule skips it.
    pub fn searched(
        &self,
        base: &Draft,
        values: &Params,
        workload: &dyn Workload,
    ) -> Option<Draft> {
        let (draft, _) = self.draft(base.row, base.combination, values, workload)?;
        Some(draft)
    }

    /// It comes with the places of the rules that have matched.
    fn draft(
        &self,
        index: usize,
        combination: usize,
        searched: &Params,
        workload: &dyn Workload,
    ) -> Option<(Draft, Vec<usize>)> {
        let row = &self.rows[index];
        let given = || row.layer.combination(combination).chain(searched.clone());
        let mut params: Params = given().collect();
        self.programs.fill_defaults(index, &mut params, workload);
        let matched = self.rules.matching(&row.label, &params);
        let rules = || matched.iter().map(|&rule| &self.rules.all[rule]);
        if rules().any(|rule| rule.skip) {
            return None;
        }
        if rules().any(|rule| !rule.set.0.is_empty()) {
            // A rule may change the method or the preset, and with it every default.
            params = given().collect();
            params.extend(rules().flat_map(|rule| rule.set.combination(0)));
            self.programs.fill_defaults(index, &mut params, workload);
        }
        self.programs.keep_read(index, &mut params, workload);
        let draft = Draft {
            row: index,
            combination,
            params,
            resources: rules()
                .map(|rule| rule.resources)
                .fold(row.resources, Resources::overridden_by),
        };
        Some((draft, matched))
    }

    /// Puts a run's fault where the value at fault was written, or else at the run's row.
    pub fn blame(&self, draft: &Draft, mut fault: Diagnostic) -> crate::RecipeError {
        let row = &self.rows[draft.row];
        let layers = || {
            (self.rules.all.iter().rev())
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

/// The recipe with its values checked, and with one row of its own name if it has no variant.
fn canonical(recipe: &Recipe, programs: &Programs, workload: &dyn Workload) -> Result<Recipe> {
    if let Some(round) = recipe.rounds.get(limits::ROUNDS) {
        let message = format!("a search may have up to {} rounds", limits::ROUNDS);
        return Err(round.metric_place.error(message));
    }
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
    let fault = Diagnostic::new(format!("the recipe has no axis `{keys}` to extend"));
    Err(more
        .key_place
        .blame(fault.hint(format!("give all of its values: `{keys}=[…]`"))))
}
