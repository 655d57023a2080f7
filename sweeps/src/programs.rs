//! Who runs each row of a recipe: the workload, or a user's program.

use std::collections::BTreeSet;
use std::rc::Rc;

use crate::command::Command;
use crate::overrides::Assignment;
use crate::sections::Variant;
use crate::syntax::{Node, Result};
use crate::value::normalize;
use crate::{
    COMMAND, Diagnostic, GraphBuilder, Name, Params, PlanContext, Recipe, RunOutputs, ScoringSetup,
    Workload,
};

/// A recipe's commands, and the parameters that are theirs.
pub(crate) struct Programs {
    /// `None` for a row of the workload's own.
    rows: Vec<Option<Rc<Command>>>,
    /// Every key that the recipe or the command line gives a value.
    given: BTreeSet<Name>,
    /// The keys that a command's variant or its arguments name, and that the workload lacks.
    foreign: BTreeSet<Name>,
    /// The keys that a placeholder of any command names.
    placeholders: BTreeSet<Name>,
    /// Whether any row is the workload's own.
    has_workload_row: bool,
    /// Whether any command is scored.
    has_scored_command: bool,
}

impl Programs {
    pub fn read(
        recipe: &Recipe,
        assignments: &[Assignment],
        workload: &dyn Workload,
        host: &PlanContext,
    ) -> Result<Self> {
        let mut programs = Self {
            rows: Vec::new(),
            given: given_keys(recipe, assignments),
            foreign: BTreeSet::new(),
            placeholders: BTreeSet::new(),
            has_workload_row: false,
            has_scored_command: false,
        };
        let mut common = None;
        let rows = recipe.variants.iter().map(Some);
        for variant in rows.chain(recipe.variants.is_empty().then_some(None)) {
            let read = |table| programs.command(table, workload, host).map(Rc::new);
            let command = match variant.and_then(|variant| variant.command.as_ref()) {
                Some(own) => Some(read(own)?),
                None if common.is_some() => common.clone(),
                None => {
                    common = recipe.rest.get(COMMAND).map(read).transpose()?;
                    common.clone()
                }
            };
            if let Some(command) = &command {
                let named = variant
                    .into_iter()
                    .flat_map(Variant::keys)
                    .map(|key| &**key);
                let named = named.chain(command.placeholders());
                let unknown = named.filter(|key| workload.check_key(key).is_err());
                programs.foreign.extend(unknown.map(Name::from));
                programs
                    .placeholders
                    .extend(command.placeholders().map(Name::from));
                programs.has_scored_command |= command.scored;
            }
            programs.has_workload_row |= command.is_none();
            programs.rows.push(command);
        }
        Ok(programs)
    }

    fn command(
        &self,
        table: &Node,
        workload: &dyn Workload,
        host: &PlanContext,
    ) -> Result<Command> {
        table.fields()?;
        let scored = table.flag("scored")?;
        Command::read(table, host, &|key| match scored && workload.shares(key) {
            true => Ok(()),
            false => self.check_given(key),
        })
    }

    fn check_given(&self, key: &str) -> std::result::Result<(), Diagnostic> {
        let unknown = || Diagnostic::new(format!("the recipe has no parameter `{key}`"));
        match self.given.contains(key) {
            true => Ok(()),
            false => Err(unknown().suggest(key, &self.given)),
        }
    }

    /// Whether any row has the workload's metrics.
    pub fn any_scored(&self) -> bool {
        self.has_workload_row || self.has_scored_command
    }

    /// Whether every row has them.
    pub fn all_scored(&self) -> bool {
        self.rows.iter().all(is_scored)
    }

    /// Whether a key's values go to a program as they are written: in one row, or else in all.
    pub fn owns(&self, row: Option<usize>, key: &str, workload: &dyn Workload) -> bool {
        let (is_workload, is_scored) = match row.map(|row| &self.rows[row]) {
            Some(Some(command)) => (false, command.scored),
            Some(None) => (true, false),
            None => (self.has_workload_row, self.has_scored_command),
        };
        self.foreign.contains(key) || !(is_workload || is_scored && workload.shares(key))
    }

    /// Whether a placeholder passes this key, or the workload reads it.
    pub fn uses(&self, key: &str, workload: &dyn Workload) -> bool {
        self.placeholders.contains(key)
            || !self.owns(None, key, workload) && workload.check_key(key).is_ok()
    }

    /// Checks that runs can have this parameter.
    pub fn check_key(
        &self,
        key: &str,
        workload: &dyn Workload,
    ) -> std::result::Result<(), Diagnostic> {
        match self.owns(None, key, workload) {
            true => self.check_given(key),
            false => workload.check_key(key),
        }
    }

    /// Adds the default of each key that was not given. A program has only those that it shares.
    /// The workload's parameters have declared types, so `30.0` becomes 30 for them.
    pub fn fill_defaults(&self, row: usize, params: &mut Params, workload: &dyn Workload) {
        let fill = |params: &mut Params| {
            normalize(params);
            workload.fill_defaults(params);
        };
        match &self.rows[row] {
            None => fill(params),
            Some(command) if command.scored => on_shared(params, workload, fill),
            Some(_) => {}
        }
    }

    /// Drops the keys that the run does not read.
    pub fn keep_read(&self, row: usize, params: &mut Params, workload: &dyn Workload) {
        match &self.rows[row] {
            None => {
                params.retain(|key, _| !self.foreign.contains(key));
                workload.keep_read(params);
            }
            Some(command) if command.scored => {
                on_shared(params, workload, |shared| workload.keep_read(shared));
            }
            Some(_) => {}
        }
    }

    /// Adds the jobs of one of a row's runs.
    pub fn add_run(
        &self,
        row: usize,
        params: &Params,
        workload: &mut dyn Workload,
        graph: &mut GraphBuilder,
    ) -> std::result::Result<RunOutputs, Diagnostic> {
        let Some(command) = &self.rows[row] else {
            return workload.add_run(params, graph);
        };
        let scoring = match command.scored {
            true => workload.add_scoring(params, graph)?,
            false => ScoringSetup {
                params: params.clone(),
                ..ScoringSetup::default()
            },
        };
        command.add_run(scoring, graph)
    }
}

fn is_scored(row: &Option<Rc<Command>>) -> bool {
    row.as_ref().is_none_or(|command| command.scored)
}

/// Lets the workload change the parameters that it shares, without seeing a program's own.
fn on_shared(params: &mut Params, workload: &dyn Workload, change: impl FnOnce(&mut Params)) {
    let is_shared = |(key, _): &(Name, _)| workload.shares(key);
    let mut shared;
    (shared, *params) = std::mem::take(params).into_iter().partition(is_shared);
    change(&mut shared);
    params.extend(shared.into_iter().filter(is_shared));
}

fn given_keys(recipe: &Recipe, assignments: &[Assignment]) -> BTreeSet<Name> {
    let set = assignments.iter().flat_map(|assignment| &assignment.keys);
    let written = recipe.layers().flat_map(|layer| layer.keys());
    written.chain(set).cloned().collect()
}
