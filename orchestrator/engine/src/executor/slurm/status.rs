//! Derives a submitted job's status from `squeue`'s listing and the job's folder.
//!
//! Slurm can tell why a job has no result, but only the job's own commit makes a success. Nor does
//! the absence from a listing end a job. Slurm forgets a job some minutes after its end, but a live
//! job can be missing too: it is on another cluster that shares the disk, `PrivateData` hides it, or
//! one listing was incomplete.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use launch::ProcessTag;
use launch::slurm::{self, TaskState};
use store::{Attempt, AttemptEnd, Failure, FailureCause, JobFolder, Outcome, Submission};

use super::{SubmittedJob, heartbeat};
use crate::runner::written_since;

/// How long a job that has not started may still be on its way into the queue: `sbatch` got no
/// answer, or the site serves `squeue` from a cache.
const ARRIVAL_TIMEOUT: Duration = slurm::DEFAULT_TIMEOUT.saturating_mul(3);

/// The status of a submitted job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SlurmJobStatus {
    /// Waiting to start, for this reason.
    Pending(String),
    /// Running, or not yet certain to have ended.
    Running,
    /// Not listed by `squeue`, but not for long enough to count as ended.
    Missing { was_running: bool },
    /// The task is over, and the job's folder holds its outcome.
    Ended,
    /// The task was cancelled.
    Cancelled,
    /// The task ended early for this reason, and the job should be submitted again.
    Interrupted(&'static str),
}

impl SlurmJobStatus {
    /// The status of a job about which `squeue` has not been asked yet.
    pub(super) fn unknown() -> Self {
        Self::Pending("not asked yet".to_owned())
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self, Self::Ended | Self::Cancelled | Self::Interrupted(_))
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(self, Self::Running | Self::Missing { was_running: true })
    }
}

/// How many jobs are pending for each reason.
pub type PendingReasons = BTreeMap<String, usize>;

/// Counts the jobs that have not started, by reason.
pub fn pending_reasons<'a>(
    statuses: impl IntoIterator<Item = &'a SlurmJobStatus>,
) -> PendingReasons {
    let mut reasons = PendingReasons::new();
    for status in statuses {
        let reason = match status {
            SlurmJobStatus::Pending(reason) => reason,
            SlurmJobStatus::Missing { was_running: false } => "`squeue` does not list it",
            _ => continue,
        };
        *reasons.entry(reason.to_owned()).or_default() += 1;
    }
    reasons
}

/// A line for each reason, such as "3 pending in Slurm: Priority".
pub fn describe_pending(reasons: &PendingReasons) -> String {
    let line = |(reason, count)| format!("{count} pending in Slurm: {reason}\n");
    reasons.iter().map(line).collect()
}

/// What one `squeue` call says about a job.
pub(super) enum Listing<'a> {
    Listed(&'a TaskState),
    Missing,
    /// The user has cancelled the job, and `scancel` cannot reach it.
    Cancelled,
    /// The call could not have shown the job, for this reason.
    Hidden(String),
}

/// Why this user's `squeue` on this cluster cannot show the submission, if it cannot.
pub(super) fn hidden_reason(submission: &Submission, config: &slurm::Config) -> Option<String> {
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

/// A failure that Slurm has caused, and that the job's runner could not record as such.
#[derive(Debug, PartialEq, Eq)]
struct TaskFailure {
    cause: FailureCause,
    message: &'static str,
}

/// Interprets a task's state for a job without a result. `state` is `None` if the task has left the
/// queue, `outcome` is that of the task's last attempt, and `has_saved` says whether that attempt
/// wrote a checkpoint.
fn classify(
    state: Option<&TaskState>,
    outcome: Option<&Outcome>,
    has_saved: bool,
) -> Result<SlurmJobStatus, TaskFailure> {
    use SlurmJobStatus::{Cancelled, Ended, Interrupted, Pending, Running};
    let failure = |cause, message| Err(TaskFailure { cause, message });
    match (state, outcome) {
        (Some(TaskState::Pending(reason)), _) => Ok(Pending(reason.clone())),
        // The script exits with 0 only after a commit, which a network file system may show late.
        (Some(TaskState::Active | TaskState::Completed), _) => Ok(Running),
        (Some(TaskState::OutOfMemory), _) => failure(
            FailureCause::OutOfMemory,
            "out of memory, says Slurm; raise `memory` in [resources] or [slurm]",
        ),
        (_, Some(Outcome::Failed(_))) => Ok(Ended),
        (Some(TaskState::NodeFailure), _) => {
            failure(FailureCause::NodeFailure, "its node failed, says Slurm")
        }
        (Some(TaskState::Deadline), _) => {
            failure(FailureCause::Timeout, "it missed its deadline in Slurm")
        }
        (Some(TaskState::Cancelled), _) => Ok(Cancelled),
        (Some(TaskState::Preempted), _) => Ok(Interrupted("it was preempted")),
        // A job that stops at the warning before its time limit counts as failed in Slurm.
        (Some(TaskState::Timeout), _) | (Some(TaskState::Failed), Some(Outcome::Stopped)) => {
            if has_saved {
                Ok(Interrupted("it reached its time limit"))
            } else {
                failure(
                    FailureCause::Timeout,
                    "it reached Slurm's time limit without saving a checkpoint; raise `time` in [slurm]",
                )
            }
        }
        (Some(TaskState::Failed), _) => failure(
            FailureCause::Error,
            "its batch script failed; check `setup` in [slurm], and that the nodes see the store",
        ),
        (None, Some(Outcome::Stopped)) => Ok(Interrupted("it was stopped")),
        (None, _) => failure(
            FailureCause::NodeFailure,
            "it left Slurm's queue without an outcome",
        ),
    }
}

/// The job's status according to the listing taken at `listed_at`. If the task is over, this
/// records its failure, if any, and withdraws the submission.
pub(super) fn update_status(
    job: &SubmittedJob,
    listing: Listing<'_>,
    listed_at: f64,
) -> anyhow::Result<SlurmJobStatus> {
    let SubmittedJob {
        folder, submission, ..
    } = job;
    if folder.is_done() {
        return Ok(SlurmJobStatus::Ended);
    }
    let last = folder
        .last_attempt()?
        .filter(|last| last.number > submission.previous_attempt);
    let classified = classify_listing(job, listing, last.as_ref(), listed_at)?;
    if let Ok(status) = &classified
        && !status.is_over()
    {
        return Ok(status.clone());
    }
    // Another command may be recording the same end, or may have submitted the job again.
    let Some(lock) = folder.try_lock()? else {
        return Ok(SlurmJobStatus::Running);
    };
    if !folder.is_submitted_as(&submission.name)? {
        return Ok(SlurmJobStatus::Ended);
    }
    let status = match classified {
        _ if folder.is_done() => SlurmJobStatus::Ended,
        Ok(status) => status,
        Err(failure) => {
            lock.commit(&failed_attempt(job, last, &failure)?)?;
            SlurmJobStatus::Ended
        }
    };
    folder.clear_submission()?;
    Ok(status)
}

/// [`classify`] for any listing. `last` is the latest attempt of this submission.
fn classify_listing(
    job: &SubmittedJob,
    listing: Listing<'_>,
    last: Option<&Attempt>,
    listed_at: f64,
) -> anyhow::Result<Result<SlurmJobStatus, TaskFailure>> {
    let folder = &job.folder;
    let outcome = last
        .and_then(|last| last.end.as_ref())
        .map(|end| &end.outcome);
    let has_saved = || last.is_some_and(|last| has_saved(folder, last));
    let was_asked_to_stop =
        || last.is_some_and(|last| folder.attempt(last.number).stop_requested().is_some());
    let unless_alive = |ended| Ok(status_while_missing(job, last, listed_at)?.map_or(ended, Ok));
    match listing {
        Listing::Listed(state) => {
            folder.clear_missing()?;
            // A runner that obeys a stop request exits as it does before its time limit.
            if *state == TaskState::Failed
                && outcome == Some(&Outcome::Stopped)
                && was_asked_to_stop()
            {
                return Ok(Ok(SlurmJobStatus::Cancelled));
            }
            Ok(classify(
                Some(state),
                outcome,
                !state.is_alive() && has_saved(),
            ))
        }
        _ if matches!(outcome, Some(Outcome::Failed(_))) => Ok(Ok(SlurmJobStatus::Ended)),
        Listing::Hidden(reason) => Ok(Ok(SlurmJobStatus::Pending(reason))),
        Listing::Cancelled => match last {
            // `scancel` cannot reach the task, but its runner reads the job's folder.
            Some(attempt) if attempt.end.is_none() => {
                folder.attempt(attempt.number).request_stop(false)?;
                unless_alive(Ok(SlurmJobStatus::Cancelled))
            }
            _ => Ok(Ok(SlurmJobStatus::Cancelled)),
        },
        Listing::Missing if job.submission.array.is_none() && last.is_none() => unless_alive(Ok(
            SlurmJobStatus::Interrupted("its submission never arrived"),
        )),
        Listing::Missing => unless_alive(classify(None, outcome, has_saved())),
    }
}

/// The status of a job that `squeue` does not list, while it may still be alive. `None` once it has
/// certainly ended.
fn status_while_missing(
    job: &SubmittedJob,
    last: Option<&Attempt>,
    listed_at: f64,
) -> anyhow::Result<Option<SlurmJobStatus>> {
    let submission = &job.submission;
    if last.is_none() && listed_at - submission.submitted_at < ARRIVAL_TIMEOUT.as_secs_f64() {
        let reason = match submission.array {
            Some(_) => "`squeue` does not list it yet",
            None => "its submission is not confirmed",
        };
        return Ok(Some(SlurmJobStatus::Pending(reason.to_owned())));
    }
    if last.is_none() && submission.array.is_none() {
        return Ok(None);
    }
    let Some(seconds) = job.folder.seconds_missing(&submission.name, listed_at)? else {
        return Ok(Some(SlurmJobStatus::Running));
    };
    let was_running = last.is_some_and(|last| last.end.is_none());
    let may_be_alive = seconds < heartbeat::TIMEOUT.as_secs_f64();
    Ok(may_be_alive.then_some(SlurmJobStatus::Missing { was_running }))
}

/// Whether the attempt has written anything that the next attempt would continue from.
fn has_saved(folder: &JobFolder, attempt: &Attempt) -> bool {
    let started = UNIX_EPOCH + Duration::try_from_secs_f64(attempt.started).unwrap_or_default();
    let mut places = vec![folder.checkpoints()];
    if attempt.resumable
        && let Ok(Some(output)) = folder.current_output(attempt.number)
    {
        places.push(output);
    }
    let listings = places.iter().flat_map(|place| place.read_dir());
    let mut entries = listings.flatten().flatten();
    entries.any(|entry| written_since(&entry.path(), started))
}

/// The task's last attempt with `failure` as its outcome, or a new one if the task started none.
fn failed_attempt(
    job: &SubmittedJob,
    last: Option<Attempt>,
    failure: &TaskFailure,
) -> anyhow::Result<Attempt> {
    let number = job.folder.latest_attempt_number()? + 1;
    let attempt = last.unwrap_or_else(|| unstarted_attempt(&job.submission, number));
    let tail = job.folder.attempt(attempt.number).log_tail() + &job.folder.slurm_log_tail();
    let end = AttemptEnd {
        at: attempt.end.as_ref().map_or_else(store::now, |end| end.at),
        gpu_memory: None,
        outcome: Outcome::Failed(Failure::new(failure.cause, failure.message, tail)),
    };
    Ok(Attempt {
        end: Some(end),
        ..attempt
    })
}

/// The record of an attempt whose task has ended before its runner could begin one.
fn unstarted_attempt(submission: &Submission, number: u32) -> Attempt {
    Attempt {
        number,
        sweep: submission.sweep,
        process_tag: ProcessTag::random().to_string(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        git_commit: None,
        host: store::hostname(),
        slurm_job: submission.array.map(|array| array.to_string()),
        gpus: Vec::new(),
        threads: 0,
        started: store::now(),
        end: None,
        start: None,
        resumable: false,
        world_size: None,
        notes: Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_end_is_reported_as_what_it_is() {
        let failure = Outcome::Failed(Failure::new(FailureCause::Error, "", String::new()));
        let failed = Some(&failure);
        let stopped = Some(&Outcome::Stopped);
        for (state, outcome, has_saved, wanted) in [
            ("OUT_OF_MEMORY", failed, true, "cause: OutOfMemory"),
            ("OUT_OF_MEMORY", None, false, "cause: OutOfMemory"),
            ("NODE_FAIL", None, true, "its node failed"),
            ("BOOT_FAIL", None, false, "its node failed"),
            ("DEADLINE", None, false, "deadline"),
            ("PREEMPTED", stopped, false, "Interrupted"),
            ("TIMEOUT", None, true, "Interrupted"),
            ("TIMEOUT", stopped, false, "cause: Timeout"),
            ("FAILED", stopped, true, "Interrupted"),
            ("FAILED", failed, true, "Ended"),
            ("CANCELLED", stopped, true, "Cancelled"),
            ("COMPLETED", None, false, "Running"),
            ("COMPLETING", stopped, true, "Running"),
            ("REQUEUED", stopped, true, "Running"),
        ] {
            let tasks = slurm::parse_queue(&format!("6|5_0|{state}|orch-1|None\n"));
            let found = format!("{:?}", classify(Some(&tasks[0].state), outcome, has_saved));
            assert!(found.contains(wanted), "{state} after {outcome:?}: {found}");
        }
        assert!(classify(None, None, true).is_err());
    }
}
