//! How people name sweeps and jobs, and how we name them back.

use std::collections::HashSet;
use std::fmt::Display;
use std::path::Path;

use engine::names::SHORT;
pub use engine::names::{Titles, positions, short};
use store::{Store, Sweep};
use sweeps::Plan;

use crate::built_in::LIBRARY;
use crate::exit::refuse;

/// A sweep from the store.
#[derive(Debug)]
pub struct Found {
    pub sweep: Sweep,
    pub plan: Plan,
    /// The position of the job that was named, if a job was.
    pub job: Option<usize>,
}

impl Found {
    fn load(store: &Store, sweep: &Sweep) -> anyhow::Result<Self> {
        Ok(Self {
            sweep: sweep.clone(),
            plan: store.plan(sweep.id)?,
            job: None,
        })
    }
}

/// The sweep of this id, recipe name or recipe path; the latest of all without one.
pub fn find_sweep(store: &Store, name: Option<&str>) -> anyhow::Result<Found> {
    let sweeps = all_sweeps(store)?;
    match name.map_or(Ok(sweeps.first()), |name| pick(&sweeps, name))? {
        Some(sweep) => Found::load(store, sweep),
        None => refuse!(
            "no sweep is called `{}`\n(hint: `orch status` lists them)",
            name.unwrap_or_default()
        ),
    }
}

/// As [`find_sweep`], or else the latest sweep that has the job of this id.
pub fn find_sweep_or_job(store: &Store, name: Option<&str>) -> anyhow::Result<Found> {
    let sweeps = all_sweeps(store)?;
    let Some(name) = name else {
        return find_sweep(store, None);
    };
    let sweep = pick(&sweeps, name)?;
    if let Some(sweep) = sweep.filter(|sweep| !starts_id(sweep.id, name) || name.len() >= SHORT) {
        return Found::load(store, sweep);
    }
    match (sweep, job_among(store, &sweeps, name)?) {
        (Some(sweep), None) => Found::load(store, sweep),
        (None, Some(found)) => Ok(found),
        (Some(_), Some(_)) => {
            refuse!("`{name}` starts the ids of a sweep and of a job\n(hint: type more of it)")
        }
        (None, None) => {
            refuse!("no sweep or job is called `{name}`\n(hint: `orch status --jobs` lists them)")
        }
    }
}

/// Every sweep, the latest first. An empty store is refused.
pub fn all_sweeps(store: &Store) -> anyhow::Result<Vec<Sweep>> {
    let sweeps = store.sweeps()?;
    if sweeps.is_empty() {
        refuse!(
            "{} holds no sweep\n(hint: start one with `orch sweep RECIPE`, or name another --store)",
            store.root().display()
        );
    }
    Ok(sweeps)
}

fn starts_id(id: impl Display, name: &str) -> bool {
    !name.is_empty() && id.to_string().starts_with(name)
}

fn pick<'a>(sweeps: &'a [Sweep], name: &str) -> anyhow::Result<Option<&'a Sweep>> {
    let path = Path::new(name);
    let real = path
        .canonicalize()
        .or_else(|_| std::path::absolute(path))
        .ok();
    let by_path = |sweep: &Sweep| Some(&sweep.recipe) == real.as_ref();
    // After a project has moved, its recipes' old paths say nothing. A built-in recipe has no file
    // either, but it has not moved, and is not the user's file of the same name.
    let has_moved = |recipe: &Path| {
        let is_another = path.exists() && LIBRARY.text(recipe).is_some();
        !recipe.exists() && !is_another
    };
    let by_name = |sweep: &Sweep| {
        sweep.name == name
            || sweep.recipe.file_name() == path.file_name() && has_moved(&sweep.recipe)
    };
    for matches in [&by_path as &dyn Fn(&Sweep) -> bool, &by_name] {
        let mut found = sweeps.iter().filter(|sweep| matches(sweep));
        if let Some(sweep) = found
            .clone()
            .find(|sweep| sweep.own)
            .or_else(|| found.next())
        {
            return Ok(Some(sweep));
        }
    }
    let mut found = sweeps.iter().filter(|sweep| starts_id(sweep.id, name));
    match (found.next(), found.next()) {
        (_, Some(_)) => {
            refuse!("`{name}` starts the ids of several sweeps\n(hint: type more of it)")
        }
        (only, None) => Ok(only),
    }
}

fn job_among(store: &Store, sweeps: &[Sweep], name: &str) -> anyhow::Result<Option<Found>> {
    let (mut ids, mut first) = (HashSet::new(), None);
    for sweep in sweeps {
        let mut found = Found::load(store, sweep)?;
        for (position, job) in found.plan.graph.jobs.iter().enumerate() {
            if starts_id(job.id, name) {
                ids.insert(job.id);
                found.job = Some(position);
            }
        }
        if ids.len() > 1 {
            refuse!("`{name}` starts the ids of several jobs\n(hint: type more of it)");
        }
        first = first.or(found.job.is_some().then_some(found));
        // An id as we show it is too long to be another's by chance, so older plans stay unread.
        if first.is_some() && name.len() >= SHORT {
            break;
        }
    }
    Ok(first)
}
