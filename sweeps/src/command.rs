//! The workload of a `[command]` recipe: one run of a user's program for each set of parameters.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::overrides::Assignment;
use crate::patterns::matching;
use crate::syntax::{self, Body, Node};
use crate::{
    Fault, Graph, Host, Input, JobSpec, Key, Params, Reads, Recipe, Value, Workload, paths,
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
    /// Every key that the recipe or the command line gives a value.
    keys: BTreeSet<Key>,
}

enum Piece {
    Text(String),
    Placeholder(String),
}

impl Command {
    /// The recipe's command, if it has one.
    pub fn of(
        recipe: &Recipe,
        assignments: &[Assignment],
        host: &Host,
    ) -> syntax::Result<Option<Self>> {
        let Some(table) = recipe.rest.get(COMMAND) else {
            return Ok(None);
        };
        table.allow_only(&["run", "inputs"])?;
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
            keys: given_keys(recipe, assignments),
        };
        command.read_arguments(run)?;
        for node in inputs.items() {
            let pattern = node.text()?;
            let files = matching(&command.folder, &pattern, &host.store)
                .map_err(|error| node.place.blame(error.into()))?;
            if files.is_empty() {
                command.unmatched.push(pattern.clone());
            }
            command.patterns.push(pattern);
        }
        Ok(Some(command))
    }

    fn read_arguments(&mut self, run: &Node) -> syntax::Result<()> {
        let is_shell_line =
            matches!(run.body, Body::Scalar(_)) && run.text()?.contains(char::is_whitespace);
        if is_shell_line || run.items().is_empty() {
            return Err(run.expected("a list of the program and each argument: no shell splits it"));
        }
        for argument in run.items() {
            let pieces = pieces(&argument.text()?);
            for piece in &pieces {
                if let Piece::Placeholder(key) = piece {
                    self.check_key(key)
                        .map_err(|fault| argument.place.blame(fault))?;
                }
            }
            self.arguments.push(pieces);
        }
        Ok(())
    }
}

fn given_keys(recipe: &Recipe, assignments: &[Assignment]) -> BTreeSet<Key> {
    let of_variants = recipe
        .variants
        .iter()
        .flat_map(|variant| [&variant.params, &variant.matrix]);
    let of_rules = recipe.rules.iter().map(|rule| &rule.set);
    let layers = [&recipe.params, &recipe.matrix]
        .into_iter()
        .chain(of_variants)
        .chain(of_rules);
    let set = assignments
        .iter()
        .flat_map(|assignment| &assignment.binding.keys);
    layers
        .flat_map(|layer| layer.keys())
        .chain(set)
        .cloned()
        .collect()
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

impl Workload for Command {
    fn check_key(&self, key: &str) -> Result<(), Fault> {
        match self.keys.contains(key) {
            true => Ok(()),
            false => {
                Err(Fault::new(format!("the recipe has no parameter `{key}`"))
                    .suggest(key, &self.keys))
            }
        }
    }

    fn canonical(&self, _key: &str, value: &Value, _folder: &Path) -> Result<Value, Fault> {
        Ok(value.clone())
    }

    fn add_run(&mut self, params: &Params, graph: &mut Graph) -> Result<Reads, Fault> {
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
            params: params.clone(),
            needs: BTreeMap::new(),
            inputs: [(stage.clone(), folder)].into(),
            command: self
                .arguments
                .iter()
                .map(|pieces| fill(pieces, params))
                .collect::<Result<_, _>>()?,
            cost: 1.0,
            gpu: true,
            gpu_memory: None,
        });
        Ok(Reads {
            jobs: [(stage, job)].into(),
            evaluation: Params::new(),
        })
    }
}
