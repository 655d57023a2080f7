//! Finding the coordinators of a sweep, and waiting for them.

use std::thread;
use std::time::Duration;

use store::{SessionHandle, Store, SweepId};
use sweeps::Plan;

/// The living coordinators of a sweep, and of any sweep that includes it.
pub fn sessions_of(store: &Store, sweep: SweepId) -> anyhow::Result<Vec<SessionHandle>> {
    let includes = |id| {
        store
            .plan(id)
            .is_ok_and(|plan| included(&plan).contains(&sweep))
    };
    let mut sessions = store.sessions()?;
    sessions.retain(|session| session.sweep == sweep || includes(session.sweep));
    Ok(sessions)
}

/// The sweeps of the recipes that a plan includes.
pub fn included(plan: &Plan) -> Vec<SweepId> {
    let with_own = |part: &Plan| [vec![part.id()], included(part)].concat();
    plan.parts.iter().flat_map(with_own).collect()
}

/// Waits for another process to bring something about.
pub fn wait_until(mut reached: impl FnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    while !reached()? {
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
