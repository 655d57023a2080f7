//! What Slurm's word on a task means for its job. Slurm can tell why a job has no result, but only
//! the job's own commit makes a success.

use std::time::{Duration, UNIX_EPOCH};

use launch::Mark;
use launch::slurm::State;
use store::{Attempt, Cause, End, Failure, JobFolder, Outcome, Submission};

use super::{Submitted, missing};
use crate::runner::written_since;

/// Where a submitted job stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It waits, for this reason.
    Pending(String),
    /// It runs, or its end is not yet certain.
    Running,
    /// `squeue` lacks it, and it is too early to tell whether it has ended.
    Missing {
        /// Whether it was running.
        started: bool,
    },
    /// Its task is over, and its folder says what came of it.
    Ended,
    Cancelled,
    /// It is to be submitted again, for this reason.
    Unfinished(&'static str),
}

impl Fate {
    pub fn is_over(&self) -> bool {
        !matches!(
            self,
            Self::Pending(_) | Self::Running | Self::Missing { .. }
        )
    }

    pub fn is_running(&self) -> bool {
        matches!(self, Self::Running | Self::Missing { started: true })
    }
}

/// What a task has left in its job's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trace {
    /// No attempt, or one that never ended.
    NoOutcome,
    Stopped,
    Failed,
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Is(Fate),
    Fails(Cause, &'static str),
}

/// For a job without a result. `saved` says that the task's last attempt wrote a checkpoint.
fn judge(state: Option<&State>, trace: Trace, saved: bool) -> Verdict {
    use Verdict::{Fails, Is};
    match (state, trace) {
        (Some(State::Pending(reason)), _) => Is(Fate::Pending(reason.clone())),
        // Our script ends with 0 only after a commit, which a network file system may show late.
        (Some(State::Alive | State::Completed), _) => Is(Fate::Running),
        (Some(State::OutOfMemory), _) => Fails(
            Cause::OutOfMemory,
            "out of memory, says Slurm; raise `memory` in [slurm]",
        ),
        (_, Trace::Failed) => Is(Fate::Ended),
        (Some(State::NodeFailure), _) => Fails(Cause::NodeFailure, "its node failed, says Slurm"),
        (Some(State::Deadline), _) => Fails(Cause::Timeout, "it missed its deadline in Slurm"),
        (Some(State::Cancelled), _) => Is(Fate::Cancelled),
        (Some(State::Preempted), _) => Is(Fate::Unfinished("it was preempted")),
        // A job that stops at the warning before its limit counts as failed in Slurm.
        (Some(State::Timeout), _) | (Some(State::Failed), Trace::Stopped) => match saved {
            true => Is(Fate::Unfinished("it reached its time limit")),
            false => Fails(
                Cause::Timeout,
                "it reached Slurm's time limit without saving a checkpoint; raise `time` in [slurm]",
            ),
        },
        (None, Trace::Stopped) => Is(Fate::Unfinished("it was stopped")),
        (Some(State::Failed), Trace::NoOutcome) => Fails(
            Cause::Error,
            "its batch script failed; check `setup` in [slurm], and that the nodes see the store",
        ),
        (None, Trace::NoOutcome) => Fails(
            Cause::NodeFailure,
            "it left Slurm's queue without an outcome",
        ),
    }
}

/// What one call of `squeue` says of a job.
pub enum Listing<'a> {
    Listed(&'a State),
    Missing,
    /// The job is missing, and the user has cancelled it.
    Cancelled,
    /// The call could not have shown the job, for this reason.
    Hidden(String),
}

/// Acts on what the queue said of a job at the time `asked`.
pub fn settle(job: &Submitted, listing: Listing<'_>, asked: f64) -> anyhow::Result<Fate> {
    let (folder, submission) = job;
    if folder.is_done() {
        return Ok(Fate::Ended);
    }
    let last = folder
        .attempts()?
        .pop()
        .filter(|last| last.number > submission.after);
    let trace = trace(last.as_ref());
    let saved = || last.as_ref().is_some_and(|last| has_saved(folder, last));
    let unless_alive = |verdict| -> anyhow::Result<Verdict> {
        Ok(missing::status(job, last.as_ref(), asked)?.map_or(verdict, Verdict::Is))
    };
    let verdict = match listing {
        Listing::Listed(state) => {
            folder.clear_missing()?;
            judge(Some(state), trace, !state.is_alive() && saved())
        }
        _ if trace == Trace::Failed => Verdict::Is(Fate::Ended),
        Listing::Hidden(reason) => Verdict::Is(Fate::Pending(reason)),
        Listing::Cancelled => match &last {
            // `scancel` cannot reach the task, but its runner reads the job's folder.
            Some(attempt) if attempt.end.is_none() => {
                folder.attempt(attempt.number).request_stop(false)?;
                unless_alive(Verdict::Is(Fate::Cancelled))?
            }
            _ => Verdict::Is(Fate::Cancelled),
        },
        Listing::Missing if submission.array.is_none() && last.is_none() => unless_alive(
            Verdict::Is(Fate::Unfinished("its submission never arrived")),
        )?,
        Listing::Missing => unless_alive(judge(None, trace, saved()))?,
    };
    if let Verdict::Is(fate) = &verdict
        && !fate.is_over()
    {
        return Ok(fate.clone());
    }
    // Another command may be at the same work, or have submitted the job anew.
    let Some(claim) = folder.claim()? else {
        return Ok(Fate::Running);
    };
    if !folder.awaits(&submission.name)? {
        return Ok(Fate::Ended);
    }
    let fate = match verdict {
        _ if folder.is_done() => Fate::Ended,
        Verdict::Is(fate) => fate,
        Verdict::Fails(cause, message) => {
            claim.commit(&failed(job, last, cause, message)?)?;
            Fate::Ended
        }
    };
    folder.withdraw()?;
    Ok(fate)
}

fn trace(attempt: Option<&Attempt>) -> Trace {
    match attempt
        .and_then(|attempt| attempt.end.as_ref())
        .map(|end| &end.outcome)
    {
        Some(Outcome::Stopped) => Trace::Stopped,
        Some(Outcome::Failed(_)) => Trace::Failed,
        Some(Outcome::Succeeded(_)) | None => Trace::NoOutcome,
    }
}

fn has_saved(folder: &JobFolder, attempt: &Attempt) -> bool {
    let started = UNIX_EPOCH + Duration::try_from_secs_f64(attempt.started).unwrap_or_default();
    let output = folder.current_output(attempt.number).ok().flatten();
    let places = [
        Some(folder.checkpoints()),
        output.filter(|_| attempt.resumable),
    ];
    let listings = places
        .into_iter()
        .flatten()
        .flat_map(|place| place.read_dir());
    let mut saved = listings.flatten().flatten();
    saved.any(|entry| written_since(&entry.path(), started))
}

/// The task's last attempt, or one in place of the attempt that it never began, as a failure.
fn failed(
    (folder, submission): &Submitted,
    last: Option<Attempt>,
    cause: Cause,
    message: &str,
) -> anyhow::Result<Attempt> {
    let number = folder.latest_number()? + 1;
    let attempt = last.unwrap_or_else(|| unstarted(submission, number));
    let failure = Failure::new(
        cause,
        message,
        folder.attempt(attempt.number).tail() + &folder.slurm_tail(),
    );
    let end = End {
        at: attempt.end.as_ref().map_or_else(store::now, |end| end.at),
        gpu_memory: None,
        outcome: Outcome::Failed(failure),
    };
    Ok(Attempt {
        end: Some(end),
        ..attempt
    })
}

fn unstarted(submission: &Submission, number: u32) -> Attempt {
    Attempt {
        number,
        sweep: submission.sweep,
        mark: Mark::random().to_string(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        git_commit: None,
        host: store::host(),
        slurm_job: submission.array.map(|array| array.to_string()),
        cards: Vec::new(),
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

    fn verdict(state: &str, trace: Trace, saved: bool) -> String {
        let tasks = launch::slurm::parse_queue(&format!("6|5_0|{state}|orch-1|None\n"));
        format!("{:?}", judge(Some(&tasks[0].state), trace, saved))
    }

    #[test]
    fn each_end_is_reported_as_what_it_is() {
        for (state, trace, saved, wanted) in [
            ("OUT_OF_MEMORY", Trace::Failed, true, "Fails(OutOfMemory"),
            (
                "OUT_OF_MEMORY",
                Trace::NoOutcome,
                false,
                "Fails(OutOfMemory",
            ),
            ("NODE_FAIL", Trace::NoOutcome, true, "its node failed"),
            ("BOOT_FAIL", Trace::NoOutcome, false, "its node failed"),
            ("DEADLINE", Trace::NoOutcome, false, "deadline"),
            ("PREEMPTED", Trace::Stopped, false, "Unfinished"),
            ("TIMEOUT", Trace::NoOutcome, true, "Unfinished"),
            ("TIMEOUT", Trace::Stopped, false, "Fails(Timeout"),
            ("FAILED", Trace::Stopped, true, "Unfinished"),
            ("FAILED", Trace::Failed, true, "Ended"),
            ("CANCELLED", Trace::Stopped, true, "Cancelled"),
            ("COMPLETED", Trace::NoOutcome, false, "Running"),
            ("COMPLETING", Trace::Stopped, true, "Running"),
            ("REQUEUED", Trace::Stopped, true, "Running"),
        ] {
            let found = verdict(state, trace, saved);
            assert!(found.contains(wanted), "{state} after {trace:?}: {found}");
        }
        assert!(matches!(
            judge(None, Trace::NoOutcome, true),
            Verdict::Fails(..)
        ));
    }
}
