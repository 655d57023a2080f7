//! Decides a sweep's searches from the results in the store.
//!
//! A plan with searches holds the jobs of every possible outcome. Deciding it gives the plan of the
//! rounds that have been reached. The decision depends on stored results alone, so a crash or another
//! order of execution cannot change a winner.

mod driver;
mod trials;

use std::borrow::Cow;
use std::collections::HashSet;

use results::Reporter;
use store::{Store, Sweep, SweepId};
use sweeps::{Plan, RoundResult};

pub(crate) use driver::{SearchDriver, SearchRequest, SearchUpdate};
use trials::TrialScorer;

/// The plan as far as the store's results decide its searches. Nothing is written.
pub fn decide<'a>(
    store: &Store,
    outcomes: &'a Plan,
    reporter: &'static dyn Reporter,
) -> anyhow::Result<Cow<'a, Plan>> {
    if !outcomes.has_searches() {
        return Ok(Cow::Borrowed(outcomes));
    }
    let mut scorer = TrialScorer::new(store.clone(), outcomes, reporter);
    Ok(Cow::Owned(scorer.decide(outcomes, &HashSet::new())?))
}

/// The search rounds that have ended, in all of a plan's tables.
pub fn finished_rounds(plan: &Plan) -> impl Iterator<Item = &RoundResult> {
    plan.tables().iter().flat_map(|table| &table.search.rounds)
}

/// Whether one of a plan's cells has no winner yet.
pub fn awaits_winner(plan: &Plan) -> bool {
    plan.table_runs().any(|run| run.jobs.is_empty())
}

/// Stores every outcome of the searches, which `resume` needs for later rounds. Call this before
/// [`save_plan`].
pub(crate) fn save_outcomes(store: &Store, id: SweepId, outcomes: &Plan) -> anyhow::Result<()> {
    if outcomes.has_searches() {
        store.save_full_plan(id, outcomes)?;
    }
    for part in &outcomes.parts {
        save_outcomes(store, part.id(), part)?;
    }
    Ok(())
}

/// Stores a decided plan. Each recipe that it includes is also stored as a sweep of its own, so that
/// every command finds it by name.
pub(crate) fn save_plan(store: &Store, sweep: &Sweep, plan: &Plan) -> anyhow::Result<()> {
    let runs = plan.table_runs().count();
    store.save_sweep(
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
            // The including sweep stays the latest.
            started: sweep.started - 0.001,
            ..sweep.clone()
        };
        save_plan(store, &entry, part)?;
    }
    Ok(())
}
