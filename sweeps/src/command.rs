//! A `command` table: one run of a user's program for each set of parameters.

use std::path::PathBuf;

use crate::Digest;
use crate::digest::Encoder;
use crate::patterns;
use crate::syntax::{self, Body, Node};
use crate::{
    Action, Argument, Diagnostic, GraphBuilder, Input, JobSpec, Name, PlanContext, RunOutputs,
    ScoringSetup, Template, UserCommand, paths, schema,
};

/// The stage of a user's program, and the role of its job and of its folder.
pub const COMMAND: &str = "command";

/// Starts the name of a command's input. The rest is its folder, relative to the store.
const FOLDER: &str = "command in ";

/// A command's folder relative to the store, if `input` is one.
pub(crate) fn folder_name(input: &Input) -> Option<&str> {
    input.name.strip_prefix(FOLDER)
}

pub(crate) struct Command {
    arguments: Template,
    /// That of the file in which `run` was written.
    folder: PathBuf,
    input_name: String,
    patterns: Vec<String>,
    /// Of the folder's name and the patterns.
    input_key: Digest,
    /// Whether the workload scores its predictions.
    pub scored: bool,
    resumable: bool,
}

/// Says whether a placeholder may name this key.
type CheckKey<'a> = dyn Fn(&str) -> Result<(), Diagnostic> + 'a;

impl Command {
    /// Reads the `command` of a recipe or of a variant.
    pub fn read(table: &Node, host: &PlanContext, check_key: &CheckKey) -> syntax::Result<Self> {
        table.allow_only(&schema::names(schema::COMMAND))?;
        let run = table
            .get("run")
            .ok_or_else(|| table.place.error("`[command]` has no `run`"))?;
        let inputs = table.get("inputs").ok_or_else(|| {
            let hint = "list the files whose content decides the results, or write `inputs = []`";
            table
                .place
                .blame(Diagnostic::new("`[command]` has no `inputs`").hint(hint))
        })?;
        let folder = run.place.source.folder.clone();
        let from_store = paths::relative(&folder, &paths::real(&host.store));
        let input_name = format!("{FOLDER}{}", from_store.display());
        let pattern = |node: &Node| {
            let pattern = node.text()?;
            patterns::parse(&folder, &pattern).map_err(|error| node.place.blame(error.into()))?;
            Ok(pattern)
        };
        let scored = table.flag("scored")?;
        let arguments = arguments(run, check_key)?;
        let patterns: Vec<_> = inputs
            .items()
            .iter()
            .map(pattern)
            .collect::<syntax::Result<_>>()?;
        let mut key = Encoder::new(&input_name);
        patterns
            .iter()
            .map(String::as_str)
            .fold(&mut key, Encoder::text);
        Ok(Self {
            arguments,
            folder,
            input_name,
            patterns,
            input_key: key.finish(),
            scored,
            resumable: table.flag("resumable")?,
        })
    }

    /// The keys that its arguments name.
    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.arguments.placeholders().map(AsRef::as_ref)
    }

    /// Adds the job of one run.
    pub fn add_run(
        &self,
        scoring: ScoringSetup,
        graph: &mut GraphBuilder,
    ) -> Result<RunOutputs, Diagnostic> {
        let ScoringSetup {
            params,
            needs,
            mut reads,
        } = scoring;
        if let Some(key) = self.placeholders().find(|&key| !params.contains_key(key)) {
            let message = format!("the command uses `{{{{{key}}}}}`, which a run has no value for");
            return Err(Diagnostic::new(message).hint("give it a default in `[params]`"));
        }
        let folder = graph.program(
            self.input_key,
            &self.input_name,
            &self.folder,
            &self.patterns,
        )?;
        let stage = Name::from(COMMAND);
        let job = graph.job(JobSpec {
            stage: stage.clone(),
            version: 1,
            params,
            needs,
            inputs: [(stage.clone(), folder)].into(),
            action: Action::Command(UserCommand {
                template: self.arguments.clone(),
                resumable: false,
                required: Vec::new(),
                unpassed: Vec::new(),
            }),
            cost: 1.0,
            gpu: true,
            resources: Default::default(),
        });
        if let Action::Command(command) = &mut graph.jobs[&job].action {
            command.resumable |= self.resumable;
        }
        reads.jobs.insert(stage, job);
        Ok(reads)
    }
}

fn arguments(run: &Node, check_key: &CheckKey) -> syntax::Result<Template> {
    let is_shell_line =
        matches!(run.body, Body::Scalar(_)) && run.text()?.contains(char::is_whitespace);
    if is_shell_line || run.items().is_empty() {
        return Err(run.expected("a list of the program and each argument: no shell splits it"));
    }
    let argument = |node: &Node| {
        let argument = Argument::parse(&node.text()?);
        for key in argument.placeholders() {
            check_key(key).map_err(|fault| node.place.blame(fault))?;
        }
        Ok(argument)
    };
    run.items().iter().map(argument).collect()
}
