//! A sweep's plan as its searches go on, and how it is kept with the recipes that it includes.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use store::{Store, Sweep};
use sweeps::{Job, JobId, Plan, Run};

use super::lost_trials::is_lost;
use crate::REPORTER;

/// The plan as far as the store's results decide its searches. Nothing is written.
pub fn decide<'a>(store: &Store, whole: &'a Plan) -> anyhow::Result<Cow<'a, Plan>> {
    if !whole.has_searches() {
        return Ok(Cow::Borrowed(whole));
    }
    let jobs = whole.graph.jobs.iter().map(|job| (job.id, job)).collect();
    let plan = whole.decide(&mut |run, metric| value(store, &jobs, run, metric))?;
    Ok(Cow::Owned(plan))
}

/// A trial's value of a metric: `None` while it may yet come, and NaN if it will not.
fn value(
    store: &Store,
    jobs: &HashMap<JobId, &Job>,
    run: &Run,
    metric: &str,
) -> anyhow::Result<Option<f64>> {
    let mut successes = BTreeMap::new();
    for (role, &id) in &run.jobs {
        match store.job(id).success()? {
            Some(success) => drop(successes.insert(&**role, success)),
            None if is_lost(store, jobs, id)? => return Ok(Some(f64::NAN)),
            None => {}
        }
    }
    if successes.len() < run.jobs.len() {
        return Ok(None);
    }
    let results = successes
        .iter()
        .map(|(role, success)| (*role, success))
        .collect();
    let metrics = results::run_metrics(REPORTER, run, &results, store)?;
    let value = metrics.get(metric).copied();
    Ok(Some(value.flatten().unwrap_or(f64::NAN)))
}

/// Keeps what `resume` needs to go on from one round to the next. It comes before [`save`].
pub fn save_outcomes(store: &Store, id: store::SweepId, whole: &Plan) -> anyhow::Result<()> {
    if whole.has_searches() {
        store.save_outcomes(id, whole)?;
    }
    whole
        .parts
        .iter()
        .try_for_each(|part| save_outcomes(store, part.id(), part))
}

/// Keeps a plan with its choices. Each recipe that it includes is kept as a sweep of its own too,
/// so that every command finds it by its name.
pub fn save(store: &Store, sweep: &Sweep, plan: &Plan) -> anyhow::Result<()> {
    let runs = plan.table_runs().count();
    store.save(
        &Sweep {
            runs,
            ..sweep.clone()
        },
        plan,
    )?;
    for part in &plan.parts {
        let entry = Sweep {
            id: part.id(),
            name: part.name.clone(),
            recipe: part.recipe.clone(),
            own: part.own,
            // The whole stays the latest sweep.
            started: sweep.started - 0.001,
            ..sweep.clone()
        };
        save(store, &entry, part)?;
    }
    Ok(())
}
