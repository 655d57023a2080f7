//! Jobs that `squeue` does not list. Slurm forgets a job some minutes after its end, but a live job
//! can be missing too: it is on another cluster that shares the disk, `PrivateData` hides it, or
//! one listing was incomplete. So the absence alone never ends a job.

use std::time::Duration;

use launch::slurm;
use store::{Attempt, Submission};

use super::{Fate, Submitted, heartbeat};

/// A job that has not started may still be on its way into the queue for this long: `sbatch` got
/// no answer, or the site serves `squeue` from a cache.
const ARRIVAL_TIMEOUT: Duration = slurm::TIMEOUT.saturating_mul(3);

/// Why this user's `squeue` on this cluster cannot show the submission, if it cannot.
pub fn hidden(submission: &Submission, config: &slurm::Config) -> Option<String> {
    if let (Some(theirs), Some(ours)) = (&submission.cluster, &config.name)
        && theirs != ours
    {
        return Some(format!(
            "submitted to the cluster `{theirs}`, and this is `{ours}`; `orch cancel` takes it back"
        ));
    }
    if config.hides_other_users && submission.user != nix::unistd::getuid().as_raw() {
        return Some(format!(
            "submitted by the user {}, whose jobs Slurm hides; `orch cancel` takes it back",
            submission.user
        ));
    }
    None
}

/// The status of a job that the listing of the time `asked` lacks, while it may still be alive.
/// `None` once it has certainly ended. `last` is the latest attempt of this submission.
pub fn status(
    (folder, submission): &Submitted,
    last: Option<&Attempt>,
    asked: f64,
) -> anyhow::Result<Option<Fate>> {
    if last.is_none() && asked - submission.at < ARRIVAL_TIMEOUT.as_secs_f64() {
        let reason = match submission.array {
            Some(_) => "`squeue` does not list it yet",
            None => "its submission is not confirmed",
        };
        return Ok(Some(Fate::Pending(reason.to_owned())));
    }
    if last.is_none() && submission.array.is_none() {
        return Ok(None);
    }
    let started = last.is_some_and(|last| last.end.is_none());
    let Some(seconds) = folder.seconds_missing(&submission.name, asked)? else {
        return Ok(Some(Fate::Running));
    };
    Ok((seconds < heartbeat::TIMEOUT.as_secs_f64()).then_some(Fate::Missing { started }))
}
