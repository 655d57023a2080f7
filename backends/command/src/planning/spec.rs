//! Reads a `command` table, and makes a job of it for each run.

use diagnostic::Diagnostic;
use sweeps::{
    Action, Argument, COMMAND, CommandFolder, GraphBuilder, JobSpec, Name, Node, PlanContext,
    RecipeError, RunOutputs, ScoringSetup, Span, Template, UserCommand, WithSpan,
};

/// The `command` table of a recipe or of a variant.
#[derive(Debug)]
pub(super) struct CommandSpec {
    pub template: Template,
    /// The working directory, which is the folder of the recipe file that has `run`, and `inputs`.
    folder: CommandFolder,
    /// Whether the built-in workload scores the program's predictions.
    pub scored: bool,
    resumable: bool,
    /// The location of the table.
    pub span: Span,
}

impl CommandSpec {
    /// `check_placeholder` is given each placeholder's key, and whether the command is scored.
    pub fn read(
        table: &Node,
        context: &PlanContext,
        check_placeholder: impl Fn(&str, bool) -> Result<(), Diagnostic>,
    ) -> Result<Self, RecipeError> {
        let scored = table.flag("scored")?;
        table.allow_only(&sweeps::command_keys())?;
        let Some(run) = table.get("run") else {
            return Err(table.span.error("`[command]` has no `run`"));
        };
        let Some(inputs) = table.get("inputs") else {
            return Err(Diagnostic::new("`[command]` has no `inputs`")
                .hint("list the files whose content decides the results, or write `inputs = []`")
                .with_span(&table.span));
        };
        let template = read_template(run, |key| check_placeholder(key, scored))?;
        let folder = run.span.folder();
        let mut patterns = Vec::new();
        for item in inputs.items() {
            let pattern = item.text()?;
            sweeps::check_pattern(folder, &pattern).with_span(&item.span)?;
            patterns.push(pattern);
        }
        Ok(Self {
            template,
            folder: CommandFolder::new(folder, patterns, context),
            scored,
            resumable: table.flag("resumable")?,
            span: table.span.clone(),
        })
    }

    /// Adds the job of one run, and returns the outputs of `setup` with that job added.
    pub fn add_job(
        &self,
        setup: ScoringSetup,
        graph: &mut GraphBuilder,
    ) -> Result<RunOutputs, Diagnostic> {
        if let Some(key) = self
            .template
            .placeholders()
            .find(|&key| !setup.params.contains_key(key))
        {
            let message = format!("the command uses `{{{{{key}}}}}`, which a run has no value for");
            return Err(Diagnostic::new(message).hint("give it a default in `[params]`"));
        }
        let folder = graph.command_folder(&self.folder)?;
        let role = Name::from(COMMAND);
        let job = graph.job(JobSpec {
            stage: role.clone(),
            version: 1,
            params: setup.params,
            needs: setup.needs,
            inputs: [(role.clone(), folder)].into(),
            action: Action::Command(UserCommand {
                template: self.template.clone(),
                resumable: self.resumable,
                required: Vec::new(),
                unpassed: Vec::new(),
            }),
            cost: 1.0,
            gpu: true,
            resources: Default::default(),
        });
        let mut outputs = setup.outputs;
        outputs.jobs.insert(role, job);
        Ok(outputs)
    }
}

/// Reads `run`, which lists the program and its arguments.
fn read_template(
    run: &Node,
    check_placeholder: impl Fn(&str) -> Result<(), Diagnostic>,
) -> Result<Template, RecipeError> {
    let is_shell_line = run.is_scalar() && run.text()?.contains(char::is_whitespace);
    if is_shell_line || run.items().is_empty() {
        return Err(run.expected("a list of the program and each argument: no shell splits it"));
    }
    let read_argument = |node: &Node| {
        let argument = Argument::parse(&node.text()?);
        for key in argument.placeholders() {
            check_placeholder(key).with_span(&node.span)?;
        }
        Ok(argument)
    };
    run.items().iter().map(read_argument).collect()
}
