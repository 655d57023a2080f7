//! What the store's plans record of the corpora and backbones that their trainings read.

use std::collections::HashMap;
use std::path::Path;

use protocol::hub::{Hub, ModelName};
use protocol::settings::stage;
use runs::Store;
use sweeps::{Content, Input, JobId, Plan};

use crate::names::positions;
use crate::output::say;

/// The store's plans, the latest first. A damaged record of one sweep must not stop another, so it
/// is reported and skipped.
fn plans(store: &Store) -> impl Iterator<Item = Plan> {
    let warn = |error: &_| tracing::warn!("cannot look up the inputs of earlier sweeps: {error}");
    let sweeps = store.sweeps().inspect_err(warn).unwrap_or_default();
    (sweeps.into_iter()).filter_map(move |sweep| store.plan(sweep.id).inspect_err(warn).ok())
}

/// The commit at which the store's latest sweep with this model took it.
pub fn commit(store: &Path, model: &ModelName) -> Option<String> {
    let (store, name) = (Store::open(store).ok()?, model.to_string());
    let commit = plans(&store)
        .flat_map(|plan| plan.inputs)
        .find_map(|input| match input.content {
            Content::Revision(commit) if input.name == name => Some(commit),
            _ => None,
        })?;
    if let Some(cached) = Hub::from_env().cached_commit(model)
        && cached != commit
    {
        say(&format!(
            "{model} stays at commit {commit}, as in this store's earlier sweeps\n(hint: for the commit that the cache has now, set `backbone` to {})",
            model.at(&cached)
        ));
    }
    Some(commit)
}

/// The input with this role of a job, or of the jobs that made its corpus. `positions` are those of
/// the plan's jobs.
pub fn in_plan<'a>(
    plan: &'a Plan,
    positions: &HashMap<JobId, usize>,
    job: JobId,
    role: &str,
) -> Option<&'a Input> {
    let job = &plan.jobs[*positions.get(&job)?];
    match job.inputs.get(role) {
        Some(id) => Some(&plan.inputs[id.0]),
        None => in_plan(plan, positions, *job.needs.get(stage::PREPARE)?, role),
    }
}

/// As [`in_plan`], in the store's latest plan that has the job.
pub fn in_store(store: &Store, job: JobId, role: &str) -> Option<Input> {
    plans(store).find_map(|plan| in_plan(&plan, &positions(&plan), job, role).cloned())
}
