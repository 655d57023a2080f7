//! The commands of one recipe, and which parameters belong to them.

use std::collections::BTreeSet;
use std::sync::Arc;

use diagnostic::Diagnostic;
use sweeps::{Name, PlanContext, Recipe, RecipeError, Workload};

use super::spec::CommandSpec;

/// What each variant of a recipe runs. The default value stands for a recipe without commands.
#[derive(Debug, Default)]
pub(super) struct RecipeCommands {
    /// Each variant's command. `None` for a variant that the built-in workload runs.
    by_variant: Vec<Option<Arc<CommandSpec>>>,
    /// Every key to which the recipe or `--set` gives a value.
    given_keys: BTreeSet<Name>,
    /// The keys that a command's variant or placeholders name, and that the built-in workload lacks.
    pub command_only_keys: BTreeSet<Name>,
    /// The keys that any placeholder names or any `when` rule tests.
    referenced_keys: BTreeSet<Name>,
    /// Whether every variant runs a command.
    only_commands: bool,
    has_scored_command: bool,
    /// Whether any variant reports metrics of its own, whose names are unknown until it has run.
    pub has_unscored_command: bool,
}

impl RecipeCommands {
    /// Reads each variant's command, and notes which parameters the commands use.
    pub fn read(
        recipe: &Recipe,
        set_keys: &[Name],
        built_in: &dyn Workload,
        context: &PlanContext,
    ) -> Result<Self, RecipeError> {
        let mut commands = Self {
            given_keys: recipe.keys().chain(set_keys).cloned().collect(),
            referenced_keys: recipe.matched_keys().cloned().collect(),
            only_commands: true,
            ..Self::default()
        };
        // The recipe's own `[command]` is read once, and only if a variant uses it.
        let mut shared = None;
        for variant in recipe.variants() {
            let check_placeholder = |key: &str, scored: bool| {
                if scored && built_in.shares(key) {
                    Ok(())
                } else {
                    commands.check_given(key)
                }
            };
            let read = |table| CommandSpec::read(table, context, check_placeholder).map(Arc::new);
            let command = match &variant.command {
                Some(table) => Some(read(table)?),
                None => {
                    if shared.is_none() {
                        shared = recipe.command().map(read).transpose()?;
                    }
                    shared.clone()
                }
            };
            if let Some(command) = &command {
                let keys = variant.keys().chain(command.template.placeholders());
                commands
                    .command_only_keys
                    .extend(keys.filter(|key| built_in.check_key(key).is_err()).cloned());
                commands
                    .referenced_keys
                    .extend(command.template.placeholders().cloned());
                commands.has_scored_command |= command.scored;
                commands.has_unscored_command |= !command.scored;
            } else {
                commands.only_commands = false;
            }
            commands.by_variant.push(command);
        }
        Ok(commands)
    }

    /// A variant's command. `None` if the built-in workload runs the variant.
    pub fn of(&self, variant: usize) -> Option<&CommandSpec> {
        self.by_variant.get(variant)?.as_deref()
    }

    /// Checks that the recipe or `--set` gives the key a value. A command has no other parameters.
    pub fn check_given(&self, key: &str) -> Result<(), Diagnostic> {
        if self.given_keys.contains(key) {
            return Ok(());
        }
        Err(
            Diagnostic::new(format!("the recipe has no parameter `{key}`"))
                .suggest(key, &self.given_keys),
        )
    }

    /// Whether any variant has the built-in workload's metrics.
    pub fn has_built_in_metrics(&self) -> bool {
        !self.only_commands || self.has_scored_command
    }

    /// Whether a key belongs to a command and not to the built-in workload: in one variant, or in
    /// all if `variant` is `None`.
    pub fn is_command_key(
        &self,
        variant: Option<usize>,
        key: &str,
        built_in: &dyn Workload,
    ) -> bool {
        let built_in_reads_it = match variant {
            Some(variant) => self
                .of(variant)
                .is_none_or(|command| command.scored && built_in.shares(key)),
            None => !self.only_commands || self.has_scored_command && built_in.shares(key),
        };
        !built_in_reads_it || self.command_only_keys.contains(key)
    }

    /// Whether a key has an effect even if no program reads `ORCH_PARAMS`.
    pub fn is_used(&self, key: &str, built_in: &dyn Workload) -> bool {
        self.referenced_keys.contains(key)
            || !self.is_command_key(None, key, built_in) && built_in.check_key(key).is_ok()
    }
}
