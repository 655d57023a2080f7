//! Computes each run's parameters from a recipe and its `--set` flags.

use std::collections::{BTreeSet, HashSet};

use indexmap::IndexMap;

use super::row::{GridSize, Row};
use super::rules::RuleSet;
use crate::limits::MAX_ROUNDS;
use crate::recipe::error::Result;
use crate::recipe::overrides::Assignment;
use crate::recipe::params::{Binding, ParamTable};
use crate::recipe::sections::{Round, read_resources};
use crate::{
    Diagnostic, Name, Params, Recipe, RecipeError, Resources, Span, Value, WithSpan, Workload,
};

/// The most warnings about rules that match no run.
const MAX_WARNINGS: usize = 10;

/// A recipe with its `--set` flags applied and every value checked, ready to be expanded.
pub(super) struct Grid {
    /// One row for each variant, in the same order.
    pub rows: Vec<Row>,
    pub rounds: Vec<Round>,
    rules: RuleSet,
}

/// The configuration of one run, before the run has jobs.
pub(super) struct RunConfig {
    /// The position of the run's row, and of its variant.
    pub row: usize,
    /// The index of the run's combination in the row's parameters.
    pub combination: usize,
    /// The parameters that the run reads, with defaults filled in.
    pub params: Params,
    pub resources: Resources,
}

/// The keys that were given a value but that no run reads, and where each was written.
pub(super) type UnreadKeys = IndexMap<Name, Span>;

/// The result of [`Grid::expand`].
pub(super) struct Expansion {
    /// The runs, ordered by row.
    pub configs: Vec<RunConfig>,
    pub unread: UnreadKeys,
}

impl Grid {
    pub fn new(
        recipe: &Recipe,
        assignments: &[Assignment],
        workload: &dyn Workload,
    ) -> Result<Self> {
        // `--set` infers the type of an untyped key from the recipe's values.
        let examples = |key: &str| {
            if workload.is_untyped(None, key) {
                recipe.values_of(key)
            } else {
                Vec::new()
            }
        };
        let mut recipe = canonicalize(recipe.clone(), workload)?;
        let mut overrides = ParamTable::default();
        for assignment in assignments {
            let mut binding = assignment.to_binding(examples)?;
            binding.canonicalize(workload, None)?;
            if assignment.appends {
                append_to_axis(&mut recipe, &mut overrides, &binding)?;
            } else {
                overrides.override_with(&[binding]);
            }
        }
        // `--set` wins over rules.
        for rule in &mut recipe.rules {
            rule.set.remove(overrides.keys());
        }
        let base = Row::base(&recipe, read_resources(&recipe.tables)?);
        let mut size = GridSize::default();
        let mut rows = Vec::new();
        for variant in &recipe.variants {
            let row = base.with_variant(variant, &overrides, &recipe.rounds);
            size.add(&row, &recipe.rounds);
            size.check(&recipe)?;
            rows.push(row);
        }
        Ok(Self {
            rows,
            rules: RuleSet::new(recipe.rules),
            rounds: recipe.rounds,
        })
    }

    /// Every run that no rule skips, without searched values.
    pub fn expand(&self, workload: &dyn Workload) -> Expansion {
        let mut configs = Vec::new();
        let mut applied_tables = Vec::new();
        let mut applied_rules = BTreeSet::new();
        for (position, row) in self.rows.iter().enumerate() {
            let count_before = configs.len();
            for combination in 0..row.params.combination_count() {
                if let Some((config, rules)) =
                    self.resolve(position, combination, &Params::new(), workload)
                {
                    configs.push(config);
                    applied_rules.extend(rules);
                }
            }
            if configs.len() > count_before {
                applied_tables.push(&row.params);
            }
        }
        applied_tables.extend(
            applied_rules
                .into_iter()
                .map(|rule| &self.rules.all[rule].set),
        );
        Expansion {
            unread: unread_keys(&applied_tables, &configs),
            configs,
        }
    }

    /// The run `base` with a search's values added. `None` if a rule skips that run.
    pub fn with_searched(
        &self,
        base: &RunConfig,
        searched: &Params,
        workload: &dyn Workload,
    ) -> Option<RunConfig> {
        let (config, _) = self.resolve(base.row, base.combination, searched, workload)?;
        Some(config)
    }

    /// Applies defaults and rules to one combination of a row. Returns the run and the positions of
    /// the rules that matched, or `None` if one of them skips the run.
    fn resolve(
        &self,
        position: usize,
        combination: usize,
        searched: &Params,
        workload: &dyn Workload,
    ) -> Option<(RunConfig, Vec<usize>)> {
        let row = &self.rows[position];
        let given = || row.params.combination(combination).chain(searched.clone());
        let mut params = with_defaults(given().collect(), position, workload);
        let matched = self.rules.matching(&row.label, &params);
        let rules = || matched.iter().map(|&rule| &self.rules.all[rule]);
        if rules().any(|rule| rule.skip) {
            return None;
        }
        if rules().any(|rule| !rule.set.is_empty()) {
            // Defaults may depend on a value that a rule sets, so they are filled in afresh.
            params = given().collect();
            params.extend(rules().flat_map(|rule| rule.set.combination(0)));
            params = with_defaults(params, position, workload);
        }
        workload.keep_read(position, &mut params);
        let config = RunConfig {
            row: position,
            combination,
            params,
            resources: rules()
                .map(|rule| rule.resources)
                .fold(row.resources, Resources::overridden_by),
        };
        Some((config, matched))
    }

    /// The run's values on its row's axes, which identify its cell in the results table.
    pub fn cell(&self, config: &RunConfig) -> Params {
        select(&config.params, &self.rows[config.row].axes)
    }

    /// A warning for each rule that tests an untyped key and has matched no run so far. The values
    /// of such a key cannot be checked, so this is the only sign of a typo.
    pub fn unmatched_rule_warnings(&self, workload: &dyn Workload) -> Vec<String> {
        let is_untyped = |condition: &&Binding| workload.is_untyped(None, &condition.keys[0]);
        self.rules
            .unmatched()
            .filter_map(|rule| rule.conditions.bindings.iter().find(is_untyped))
            .take(MAX_WARNINGS)
            .map(|condition| format!("{}: this `when` matches no run", condition.key_span))
            .collect()
    }

    /// Locates an error about one run: at the value of one of [`Diagnostic::keys`] if the user
    /// wrote that value, and otherwise at the run's variant.
    pub fn locate_error(&self, config: &RunConfig, mut error: Diagnostic) -> RecipeError {
        let row = &self.rows[config.row];
        let written = error.keys.iter().find_map(|&key| {
            let value = config.params.get(key)?;
            let rule_tables = self.rules.all.iter().rev().map(|rule| &rule.set);
            rule_tables
                .chain(&row.search_spaces)
                .chain([&row.params])
                .flat_map(|table| &table.bindings)
                .find_map(|binding| binding.find_choice(key, value))
        });
        if self.rows.len() > 1 {
            error.message = format!("{} (in the row `{}`)", error.message, row.label);
        }
        error.with_span(written.map_or(&row.span, |choice| &choice.span))
    }
}

/// The entries of `params` that have one of these keys.
pub(super) fn select<'a>(params: &Params, keys: impl IntoIterator<Item = &'a Name>) -> Params {
    let entry = |key: &Name| Some((key.clone(), params.get(key)?.clone()));
    keys.into_iter().filter_map(entry).collect()
}

/// Normalizes the values of typed keys, so that `30.0` becomes 30, and adds the defaults.
fn with_defaults(mut params: Params, variant: usize, workload: &dyn Workload) -> Params {
    for (key, value) in &mut params {
        if matches!(value, Value::Float(_) | Value::List(_))
            && !workload.is_untyped(Some(variant), key)
        {
            *value = value.normalized();
        }
    }
    workload.fill_defaults(variant, &mut params);
    params
}

/// The keys of `tables` that none of the runs reads.
fn unread_keys(tables: &[&ParamTable], configs: &[RunConfig]) -> UnreadKeys {
    let mut unread = UnreadKeys::new();
    for binding in tables.iter().flat_map(|table| &table.bindings) {
        for key in &binding.keys {
            unread.insert(key.clone(), binding.key_span.clone());
        }
    }
    let mut remaining: HashSet<Name> = unread.keys().cloned().collect();
    for key in configs.iter().flat_map(|config| config.params.keys()) {
        if remaining.is_empty() {
            break;
        }
        remaining.remove(key);
    }
    unread.retain(|key, _| remaining.contains(key));
    unread
}

/// Checks all of a recipe's keys and values, and replaces each value by its canonical form.
fn canonicalize(mut recipe: Recipe, workload: &dyn Workload) -> Result<Recipe> {
    if let Some(round) = recipe.rounds.get(MAX_ROUNDS) {
        return Err(round
            .metric_span
            .error(format!("a search may have up to {MAX_ROUNDS} rounds")));
    }
    for (position, variant) in recipe.variants.iter_mut().enumerate() {
        variant.params.canonicalize(workload, Some(position))?;
        variant.matrix.canonicalize(workload, Some(position))?;
    }
    recipe.params.canonicalize(workload, None)?;
    recipe.matrix.canonicalize(workload, None)?;
    for round in &mut recipe.rounds {
        round.space.canonicalize(workload, None)?;
        round.seeds.canonicalize(workload, None)?;
    }
    for rule in &mut recipe.rules {
        rule.conditions.canonicalize(workload, None)?;
        rule.set.canonicalize(workload, None)?;
    }
    // Untyped keys are checked here too, because a rule on a key that no run has could never match.
    for condition in recipe
        .rules
        .iter()
        .flat_map(|rule| &rule.conditions.bindings)
    {
        for key in &condition.keys {
            workload.check_key(key).with_span(&condition.key_span)?;
        }
    }
    Ok(recipe)
}

/// Applies a `+=` to an earlier `--set` of the same key, or else wherever the recipe has the key.
fn append_to_axis(recipe: &mut Recipe, overrides: &mut ParamTable, more: &Binding) -> Result<()> {
    if overrides.append_choices(more)? {
        return Ok(());
    }
    let mut found = recipe.matrix.append_choices(more)? || recipe.params.append_choices(more)?;
    for variant in &mut recipe.variants {
        found |= variant.matrix.append_choices(more)?;
    }
    if found {
        return Ok(());
    }
    let keys = more.keys.join(",");
    Err(
        Diagnostic::new(format!("the recipe has no axis `{keys}` to extend"))
            .hint(format!("give all of its values: `{keys}=[…]`"))
            .with_span(&more.key_span),
    )
}
