//! A `command` table: one run of a user's program for each set of parameters.

use std::path::PathBuf;

use crate::patterns::matching;
use crate::syntax::{self, Body, Node};
use crate::{
    Fault, Graph, Host, Input, JobSpec, Key, Params, Reads, Scoring, Value, paths, schema,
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
    arguments: Vec<Vec<Piece>>,
    /// That of the file in which `run` was written.
    folder: PathBuf,
    input_name: String,
    patterns: Vec<String>,
    /// The patterns that match no file.
    unmatched: Vec<String>,
    /// Whether the workload scores its predictions.
    pub scored: bool,
}

/// Says whether a placeholder may name this key.
type CheckKey<'a> = dyn Fn(&str) -> Result<(), Fault> + 'a;

enum Piece {
    Text(String),
    Placeholder(String),
}

impl Command {
    /// Reads the `command` of a recipe or of a variant.
    pub fn read(table: &Node, host: &Host, check_key: &CheckKey) -> syntax::Result<Self> {
        table.allow_only(&schema::names(schema::COMMAND))?;
        let run = table
            .get("run")
            .ok_or_else(|| table.place.error("`[command]` has no `run`"))?;
        let inputs = table.get("inputs").ok_or_else(|| {
            let hint = "list the files whose content decides the results, or write `inputs = []`";
            table
                .place
                .blame(Fault::new("`[command]` has no `inputs`").hint(hint))
        })?;
        let folder = run.place.source.folder.clone();
        let from_store = paths::relative(&folder, &paths::real(&host.store));
        let mut command = Self {
            arguments: Vec::new(),
            input_name: format!("{FOLDER}{}", from_store.display()),
            folder,
            patterns: Vec::new(),
            unmatched: Vec::new(),
            scored: table.flag("scored")?,
        };
        command.read_arguments(run, check_key)?;
        for node in inputs.items() {
            let pattern = node.text()?;
            let files = matching(&command.folder, &pattern, &host.store)
                .map_err(|error| node.place.blame(error.into()))?;
            if files.is_empty() {
                command.unmatched.push(pattern.clone());
            }
            command.patterns.push(pattern);
        }
        Ok(command)
    }

    fn read_arguments(&mut self, run: &Node, check_key: &CheckKey) -> syntax::Result<()> {
        let is_shell_line =
            matches!(run.body, Body::Scalar(_)) && run.text()?.contains(char::is_whitespace);
        if is_shell_line || run.items().is_empty() {
            return Err(run.expected("a list of the program and each argument: no shell splits it"));
        }
        for argument in run.items() {
            let pieces = pieces(&argument.text()?);
            for piece in &pieces {
                if let Piece::Placeholder(key) = piece {
                    check_key(key).map_err(|fault| argument.place.blame(fault))?;
                }
            }
            self.arguments.push(pieces);
        }
        Ok(())
    }
}

/// Cuts an argument at each `{{key}}`. Braces around anything but a name are text, as in JSON.
fn pieces(mut rest: &str) -> Vec<Piece> {
    let is_name = |key: &str| {
        !key.is_empty()
            && key
                .chars()
                .all(|c| c.is_alphanumeric() || "_-.".contains(c))
    };
    let mut pieces = Vec::new();
    while let Some((head, tail)) = rest.split_once("}}") {
        match head
            .rsplit_once("{{")
            .filter(|(_, key)| is_name(key.trim()))
        {
            Some((text, key)) => pieces.extend([
                Piece::Text(text.into()),
                Piece::Placeholder(key.trim().into()),
            ]),
            None => pieces.push(Piece::Text(format!("{head}}}}}"))),
        }
        rest = tail;
    }
    pieces.push(Piece::Text(rest.into()));
    pieces
}

fn fill(pieces: &[Piece], params: &Params) -> Result<String, Fault> {
    let text = |piece: &Piece| match piece {
        Piece::Text(text) => Ok(text.clone()),
        Piece::Placeholder(key) => params.get(&**key).map(Value::to_string).ok_or_else(|| {
            Fault::new(format!(
                "the command uses `{{{{{key}}}}}`, which a run has no value for"
            ))
            .hint("give it a default in `[params]`")
        }),
    };
    pieces.iter().map(text).collect()
}

impl Command {
    /// The keys that its arguments name.
    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.arguments
            .iter()
            .flatten()
            .filter_map(|piece| match piece {
                Piece::Placeholder(key) => Some(&**key),
                Piece::Text(_) => None,
            })
    }

    /// Adds the job of one run.
    pub fn add_run(&self, scoring: Scoring, graph: &mut Graph) -> Result<Reads, Fault> {
        let Scoring {
            params,
            needs,
            mut reads,
        } = scoring;
        let command = self.arguments.iter().map(|pieces| fill(pieces, &params));
        let command = command.collect::<Result<_, _>>()?;
        for pattern in &self.unmatched {
            graph.missing(
                pattern,
                &self.folder.join(pattern),
                "the command's `inputs` name it, and no file matches",
            )?;
        }
        let folder = graph.folder(&self.input_name, &self.folder, &self.patterns)?;
        let stage = Key::from(COMMAND);
        let job = graph.job(JobSpec {
            stage: stage.clone(),
            version: 1,
            params,
            needs,
            inputs: [(stage.clone(), folder)].into(),
            command,
            cost: 1.0,
            gpu: true,
            resources: Default::default(),
        });
        reads.jobs.insert(stage, job);
        Ok(reads)
    }
}
