//! Plans the runs of users' commands.

mod recipe;
mod spec;
mod unpassed;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use diagnostic::Diagnostic;
use sweeps::{
    GraphBuilder, Input, JobGraph, Name, Params, PlanContext, Recipe, RecipeError, RunOutputs,
    ScoringSetup, Value, WithSpan, Workload,
};

use self::recipe::RecipeCommands;

/// The workload that plans each variant with its `command`.
///
/// The wrapped built-in workload `W` plans the variants without a command, and scores the commands
/// that have `scored = true`.
#[derive(Debug)]
pub struct CommandPlanner<W = NoBuiltIn> {
    built_in: W,
    has_built_in: bool,
    /// The commands of the recipe that is being planned.
    commands: Arc<RecipeCommands>,
    /// The commands of each recipe that has been loaded, by the recipe's name.
    loaded: HashMap<String, Arc<RecipeCommands>>,
    /// The keys of `--set`.
    set_keys: Vec<Name>,
}

impl<W: Workload> CommandPlanner<W> {
    /// A planner for commands and for the stages of `built_in`.
    pub fn new(built_in: W) -> Self {
        Self {
            built_in,
            has_built_in: true,
            commands: Arc::default(),
            loaded: HashMap::new(),
            set_keys: Vec::new(),
        }
    }

    /// Applies `change` to the parameters that the built-in workload shares with a scored command,
    /// so that the workload neither sees nor adds any other.
    fn change_shared(&self, params: &mut Params, change: impl FnOnce(&mut Params)) {
        let mut shared = params
            .extract_if(.., |key, _| self.built_in.shares(key))
            .collect();
        change(&mut shared);
        params.extend(
            shared
                .into_iter()
                .filter(|(key, _)| self.built_in.shares(key)),
        );
    }

    /// Fails on the first variant that needs a built-in workload.
    fn require_only_commands(&self, recipe: &Recipe) -> Result<(), RecipeError> {
        for (position, variant) in recipe.variants().iter().enumerate() {
            match self.commands.of(position) {
                None => {
                    let problem = format!("the row `{}` has no `[command]`", variant.label);
                    return Err(no_built_in_error(&problem).with_span(&variant.span));
                }
                Some(command) if command.scored => {
                    let problem = "a command with `scored = true` cannot be scored";
                    return Err(no_built_in_error(problem).with_span(&command.span));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}

impl CommandPlanner {
    /// A planner for a build of orch that has no built-in workload.
    pub fn without_built_in() -> Self {
        Self {
            has_built_in: false,
            ..Self::new(NoBuiltIn)
        }
    }
}

impl<W: Workload> Workload for CommandPlanner<W> {
    fn load_recipe(
        &mut self,
        recipe: &Recipe,
        set_keys: &[Name],
        context: &PlanContext,
    ) -> Result<(), RecipeError> {
        self.built_in.load_recipe(recipe, set_keys, context)?;
        self.commands = Arc::new(RecipeCommands::read(
            recipe,
            set_keys,
            &self.built_in,
            context,
        )?);
        self.loaded
            .insert(recipe.name().into(), self.commands.clone());
        self.set_keys = set_keys.to_vec();
        if !self.has_built_in {
            self.require_only_commands(recipe)?;
        }
        Ok(())
    }

    fn check_key(&self, key: &str) -> Result<(), Diagnostic> {
        if self.is_untyped(None, key) {
            self.commands.check_given(key)
        } else {
            self.built_in.check_key(key)
        }
    }

    fn is_untyped(&self, variant: Option<usize>, key: &str) -> bool {
        self.commands.is_command_key(variant, key, &self.built_in)
    }

    fn canonical(&self, key: &str, value: &Value, folder: &Path) -> Result<Value, Diagnostic> {
        self.built_in.canonical(key, value, folder)
    }

    fn takes_list(&self, key: &str) -> bool {
        self.built_in.takes_list(key)
    }

    fn check_metric(&self, name: &str) -> Result<(), Diagnostic> {
        if self.commands.has_unscored_command {
            return Ok(());
        }
        self.built_in.check_metric(name)
    }

    fn check_selection(&self, metric: &str) -> Result<(), Diagnostic> {
        if !self.commands.has_built_in_metrics() {
            return Ok(());
        }
        self.built_in.check_selection(metric)
    }

    fn fill_defaults(&self, variant: usize, params: &mut Params) {
        let fill = |params: &mut Params| self.built_in.fill_defaults(variant, params);
        match self.commands.of(variant) {
            None => fill(params),
            Some(command) if command.scored => self.change_shared(params, fill),
            Some(_) => {}
        }
    }

    fn keep_read(&self, variant: usize, params: &mut Params) {
        let keep_read = |params: &mut Params| self.built_in.keep_read(variant, params);
        match self.commands.of(variant) {
            None => {
                params.retain(|key, _| !self.commands.command_only_keys.contains(key));
                keep_read(params);
            }
            Some(command) if command.scored => self.change_shared(params, keep_read),
            Some(_) => {}
        }
    }

    fn who_reads(&self, key: &str) -> Option<String> {
        self.built_in.who_reads(key)
    }

    fn begin(&mut self) {
        self.built_in.begin();
    }

    fn add_run(
        &mut self,
        variant: usize,
        params: &Params,
        graph: &mut GraphBuilder,
    ) -> Result<RunOutputs, Diagnostic> {
        let Some(command) = self.commands.of(variant) else {
            return self.built_in.add_run(variant, params, graph);
        };
        let setup = if command.scored {
            self.built_in.add_scoring(params, graph)?
        } else {
            ScoringSetup {
                params: params.clone(),
                ..ScoringSetup::default()
            }
        };
        command.add_job(setup, graph)
    }

    fn finish(&self, graph: &mut JobGraph, recipes: &[&Recipe]) {
        self.built_in.finish(graph, recipes);
        unpassed::mark(graph, &self.set_keys, |key| {
            recipes
                .iter()
                .any(|recipe| self.loaded[recipe.name()].is_used(key, &self.built_in))
        });
    }

    fn pin_download(&mut self, name: &str) -> Result<(), Diagnostic> {
        self.built_in.pin_download(name)
    }

    fn fetch(&self, input: &Input, progress: &mut dyn FnMut(&str)) -> Result<(), Diagnostic> {
        self.built_in.fetch(input, progress)
    }

    fn locate(&self, input: &Input) -> Vec<PathBuf> {
        self.built_in.locate(input)
    }
}

/// The empty workload that [`CommandPlanner::without_built_in`] wraps: it has no parameters and
/// can plan no run.
#[derive(Debug)]
pub struct NoBuiltIn;

impl Workload for NoBuiltIn {
    fn check_key(&self, key: &str) -> Result<(), Diagnostic> {
        Err(no_built_in_error(&format!("unknown parameter `{key}`")))
    }

    fn canonical(&self, _key: &str, value: &Value, _folder: &Path) -> Result<Value, Diagnostic> {
        Ok(value.clone())
    }

    fn add_run(
        &mut self,
        _variant: usize,
        _params: &Params,
        _graph: &mut GraphBuilder,
    ) -> Result<RunOutputs, Diagnostic> {
        Err(no_built_in_error("a run has no `[command]`"))
    }
}

fn no_built_in_error(problem: &str) -> Diagnostic {
    Diagnostic::new(format!("{problem}: this orch was built without the built-in methods"))
        .hint("give every row a `[command]` that is not `scored`, or install orch with its default features")
}
