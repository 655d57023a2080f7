//! Names the parameters that a user's program never got.

use indexmap::IndexSet;
use store::{Store, has_opened_params, quoted_list};
use sweeps::{Job, Key, Plan};

/// For a dry run: the parameters that the program must read from `ORCH_PARAMS`.
pub fn required_keys(plan: &Plan) -> Option<String> {
    let keys: IndexSet<&Key> = plan
        .graph
        .jobs
        .iter()
        .flat_map(|job| job.required_params())
        .collect();
    (!keys.is_empty()).then(|| {
        format!(
            "no argument passes {}, so the program must read ORCH_PARAMS",
            quoted_list(keys)
        )
    })
}

/// For a table. A job that lacks a required parameter fails, but it may have finished in an earlier
/// sweep, where that parameter had only one value.
pub fn table_note(store: &Store, plans: &[&Plan]) -> Option<String> {
    let jobs = plans.iter().flat_map(|plan| &plan.graph.jobs);
    let keys = never_read(store, jobs, |job| job.required_params())?;
    Some(format!(
        "Some results do not depend on {keys}: no argument passes that, and the program did not open ORCH_PARAMS."
    ))
}

/// For the end of a sweep: parameters that make no rows differ, but have had no effect either.
pub fn warning(store: &Store, plan: &Plan) -> Option<String> {
    let keys = never_read(store, plan.graph.jobs.iter(), |job| job.unpassed_params())?;
    Some(format!(
        "no argument passes {keys}, and the program did not open ORCH_PARAMS"
    ))
}

/// The chosen keys of the jobs that have finished without opening `ORCH_PARAMS`, as a list.
fn never_read<'a>(
    store: &Store,
    jobs: impl Iterator<Item = &'a Job>,
    keys_of: fn(&Job) -> &[Key],
) -> Option<String> {
    let mut found = IndexSet::new();
    for job in jobs {
        if keys_of(job).iter().any(|key| !found.contains(key)) {
            let folder = store.job(job.id);
            if has_opened_params(&folder) == Some(false) && folder.is_done() {
                found.extend(keys_of(job));
            }
        }
    }
    (!found.is_empty()).then(|| quoted_list(found))
}
