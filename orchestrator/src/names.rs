//! Finds the sweep or job that a command-line argument names.

use std::collections::HashSet;
use std::fmt::Display;
use std::path::Path;

use anyhow::{Result, bail};
use diagnostic::UsageError;
use engine::names::SHORT_ID_LENGTH;
pub use engine::names::{JobTitles, short};
use store::{Store, Sweep};
use sweeps::Plan;

use crate::built_in::RECIPES;

/// A sweep that was looked up, with its plan.
#[derive(Debug)]
pub struct Found {
    pub sweep: Sweep,
    pub plan: Plan,
    /// The job's position in the plan, if the argument named a job.
    pub job: Option<usize>,
}

impl Found {
    /// The sweep with its stored plan, and no job selected.
    fn load(store: &Store, sweep: &Sweep) -> Result<Self> {
        Ok(Self {
            sweep: sweep.clone(),
            plan: store.plan(sweep.id)?,
            job: None,
        })
    }
}

/// Finds a sweep by a prefix of its id, or by its recipe's name or path. Without a name, returns
/// the latest sweep.
pub fn find_sweep(store: &Store, name: Option<&str>) -> Result<Found> {
    let sweeps = all_sweeps(store)?;
    let Some(name) = name else {
        return Found::load(store, &sweeps[0]);
    };
    let Some(sweep) = match_sweep(&sweeps, name)? else {
        let message = format!("no sweep is called `{name}`");
        bail!(UsageError::new(message).hint("`orch status` lists them"));
    };
    Found::load(store, sweep)
}

/// As [`find_sweep`], but `name` may also be a prefix of a job's id. A job is returned with the
/// latest sweep that contains it.
pub fn find_sweep_or_job(store: &Store, name: Option<&str>) -> Result<Found> {
    let Some(name) = name else {
        return find_sweep(store, None);
    };
    let sweeps = all_sweeps(store)?;
    let sweep = match_sweep(&sweeps, name)?;
    // Only a short prefix of a sweep's id can also be a prefix of a job's id by chance.
    if let Some(sweep) = sweep
        && (!is_prefix(name, sweep.id) || name.len() >= SHORT_ID_LENGTH)
    {
        return Found::load(store, sweep);
    }
    match (sweep, match_job(store, &sweeps, name)?) {
        (Some(sweep), None) => Found::load(store, sweep),
        (None, Some(found)) => Ok(found),
        (Some(_), Some(_)) => bail!(ambiguous(name, "a sweep and of a job")),
        (None, None) => {
            let message = format!("no sweep or job is called `{name}`");
            bail!(UsageError::new(message).hint("`orch status --jobs` lists them"))
        }
    }
}

/// Every sweep in the store, latest first. Fails if there is none.
pub fn all_sweeps(store: &Store) -> Result<Vec<Sweep>> {
    let sweeps = store.sweeps()?;
    if sweeps.is_empty() {
        let message = format!("{} holds no sweep", store.root().display());
        let hint = "start one with `orch sweep RECIPE`, or name another --store";
        bail!(UsageError::new(message).hint(hint));
    }
    Ok(sweeps)
}

fn is_prefix(name: &str, id: impl Display) -> bool {
    !name.is_empty() && id.to_string().starts_with(name)
}

fn ambiguous(prefix: &str, owners: &str) -> UsageError {
    UsageError::new(format!("`{prefix}` starts the ids of {owners}")).hint("type more of the id")
}

/// Tries `name` as a recipe's path, then as a recipe's name, then as a prefix of a sweep's id.
fn match_sweep<'a>(sweeps: &'a [Sweep], name: &str) -> Result<Option<&'a Sweep>> {
    let path = Path::new(name);
    let absolute = path.canonicalize().or_else(|_| std::path::absolute(path));
    let has_path = |sweep: &Sweep| absolute.as_ref().is_ok_and(|path| *path == sweep.recipe);
    // A recipe whose project has moved is matched by its file name. A built-in recipe has no file
    // either, but must not match the user's own file of the same name.
    let has_moved = |recipe: &Path| {
        let is_shadowed_built_in = path.exists() && RECIPES.text(recipe).is_some();
        !recipe.exists() && !is_shadowed_built_in
    };
    let has_name = |sweep: &Sweep| {
        sweep.name == name
            || sweep.recipe.file_name() == path.file_name() && has_moved(&sweep.recipe)
    };
    if let Some(sweep) = preferred(sweeps, has_path).or_else(|| preferred(sweeps, has_name)) {
        return Ok(Some(sweep));
    }
    let mut matches = sweeps.iter().filter(|sweep| is_prefix(name, sweep.id));
    let first = matches.next();
    if matches.next().is_some() {
        bail!(ambiguous(name, "several sweeps"));
    }
    Ok(first)
}

/// The latest matching sweep that ran its recipe unchanged, or else the latest matching sweep.
fn preferred(sweeps: &[Sweep], is_match: impl Fn(&Sweep) -> bool) -> Option<&Sweep> {
    let unchanged = sweeps.iter().find(|sweep| sweep.own && is_match(sweep));
    unchanged.or_else(|| sweeps.iter().find(|sweep| is_match(sweep)))
}

/// Finds the job whose id starts with `prefix`, in the latest sweep that contains it.
fn match_job(store: &Store, sweeps: &[Sweep], prefix: &str) -> Result<Option<Found>> {
    let mut ids = HashSet::new();
    let mut latest = None;
    for sweep in sweeps {
        let mut found = Found::load(store, sweep)?;
        for (position, job) in found.plan.graph.jobs.iter().enumerate() {
            if is_prefix(prefix, job.id) {
                ids.insert(job.id);
                found.job = Some(position);
            }
        }
        if ids.len() > 1 {
            bail!(ambiguous(prefix, "several jobs"));
        }
        if latest.is_none() && found.job.is_some() {
            latest = Some(found);
        }
        // A prefix of this length matches no other job by chance, so older plans need not be read.
        if latest.is_some() && prefix.len() >= SHORT_ID_LENGTH {
            break;
        }
    }
    Ok(latest)
}
