//! Looks up in the store's plans which corpus and backbone a training has read.

use std::collections::HashMap;
use std::path::Path;

use cover_protocol::settings::stage;
use diagnostic::Diagnostic;
use engine::names::positions;
use formats::hub::{Hub, ModelName};
use store::Store;
use sweeps::{Fingerprint, Input, JobId, Plan};

use crate::output::say;

/// The store's plans, the latest first. A damaged plan is skipped with a warning, so that it cannot
/// stop an unrelated sweep.
fn plans(store: &Store) -> impl Iterator<Item = Plan> {
    let warn = |error: &_| tracing::warn!("cannot look up the inputs of earlier sweeps: {error}");
    let sweeps = store.sweeps().inspect_err(warn).unwrap_or_default();
    sweeps
        .into_iter()
        .filter_map(move |sweep| store.plan(sweep.id).inspect_err(warn).ok())
}

/// The commit of a hub model in the latest sweep that has used the model. A new sweep takes the same
/// commit, so that its results stay comparable and are reused.
pub fn pinned_commit(store: &Path, model: &ModelName) -> Option<String> {
    let store = Store::open(store).ok()?;
    let commit = plans(&store)
        .flat_map(|plan| plan.graph.inputs)
        .find_map(|input| commit_of(input, model))?;
    if let Some(cached) = Hub::from_env().cached_commit(model)
        && cached != commit
    {
        let message =
            format!("{model} stays at commit {commit}, as in this store's earlier sweeps");
        let hint = format!(
            "for the commit that the cache has now, set `backbone` to {}",
            model.at(&cached)
        );
        say(&Diagnostic::new(message).hint(hint).to_string());
    }
    Some(commit)
}

/// The commit of `input`, if the input is this model. An input is named as the user wrote it, with
/// or without `@main`.
fn commit_of(input: Input, model: &ModelName) -> Option<String> {
    match input.content {
        Fingerprint::Revision(commit) if ModelName::parse(&input.name)? == *model => Some(commit),
        _ => None,
    }
}

/// A job's input with this role, or else that of the jobs that prepared its corpus. `positions` has
/// the index of each job in the plan.
pub fn in_plan<'a>(
    plan: &'a Plan,
    positions: &HashMap<JobId, usize>,
    job: JobId,
    role: &str,
) -> Option<&'a Input> {
    let job = &plan.graph.jobs[*positions.get(&job)?];
    match job.inputs.get(role) {
        Some(id) => Some(&plan.graph.inputs[id.0]),
        None => in_plan(plan, positions, *job.needs.get(stage::PREPARE)?, role),
    }
}

/// As [`in_plan`], in the store's latest plan that has the job.
pub fn in_store(store: &Store, job: JobId, role: &str) -> Option<Input> {
    plans(store).find_map(|plan| in_plan(&plan, &positions(&plan), job, role).cloned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_commit_is_found_under_either_spelling_of_the_main_branch() {
        for (stored, asked, is_found) in [
            ("lab/model@main", "lab/model@main", true),
            ("lab/model@main", "lab/model", true),
            ("lab/model", "lab/model@main", true),
            ("lab/model@dev", "lab/model", false),
        ] {
            let input = Input {
                name: stored.to_owned(),
                path: "snapshot".into(),
                content: Fingerprint::Revision("1".repeat(40)),
            };
            let commit = commit_of(input, &ModelName::parse(asked).unwrap());
            assert_eq!(commit.is_some(), is_found, "{stored} for {asked}");
        }
    }
}
