//! Messages about parameters that no argument passes to a user's program.
//!
//! Such a parameter reaches the program only through the file `ORCH_PARAMS`, so it has no effect
//! unless the program opens that file.

use diagnostic::quoted_list;
use indexmap::IndexSet;
use store::{Store, has_opened_params};
use sweeps::{Job, Name, Plan};

/// The note of a dry run, about the parameters that the program must read from `ORCH_PARAMS`.
pub fn dry_run_note(plan: &Plan) -> Option<String> {
    let jobs = plan.graph.jobs.iter();
    let keys = join(jobs.flat_map(Job::required_params).collect())?;
    Some(format!(
        "no argument passes {keys}, so the program must read ORCH_PARAMS"
    ))
}

/// The note below a table. A job fails if it does not read a required parameter, but it may have
/// finished in an earlier sweep, in which the parameter had one value and was not required.
pub(crate) fn table_note(store: &Store, plans: &[&Plan]) -> Option<String> {
    let jobs = plans.iter().flat_map(|plan| &plan.graph.jobs);
    let keys = join(unread(store, jobs, Job::required_params))?;
    Some(format!(
        "Some results do not depend on {keys}: no argument passes that, and the program did not open ORCH_PARAMS."
    ))
}

/// The warning at the end of a sweep, about unread parameters that are not required.
pub fn sweep_warning(store: &Store, plan: &Plan) -> Option<String> {
    let keys = join(unread(store, plan.graph.jobs.iter(), Job::unpassed_params))?;
    Some(format!(
        "no argument passes {keys}, and the program did not open ORCH_PARAMS"
    ))
}

/// The `params` of the jobs that have finished without opening `ORCH_PARAMS`.
fn unread<'a>(
    store: &Store,
    jobs: impl Iterator<Item = &'a Job>,
    params: fn(&Job) -> &[Name],
) -> IndexSet<&'a Name> {
    let mut unread = IndexSet::new();
    for job in jobs {
        if params(job).iter().any(|key| !unread.contains(key)) {
            let folder = store.job(job.id);
            if has_opened_params(&folder) == Some(false) && folder.is_done() {
                unread.extend(params(job));
            }
        }
    }
    unread
}

/// Formats keys as a list. `None` if there are none.
fn join(keys: IndexSet<&Name>) -> Option<String> {
    (!keys.is_empty()).then(|| quoted_list(keys))
}
