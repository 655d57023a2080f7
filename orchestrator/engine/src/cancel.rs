//! Stops sweeps and jobs from another process.
//!
//! No wait here is unbounded. A coordinator or runner that was suspended is resumed so that it can
//! stop in good order, and one that still does not respond is bypassed.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use diagnostic::Diagnostic;
use launch::{ProcessTag, lock_holder};
use nix::sys::signal::{Signal, kill};
use store::{JobFolder, JobState, SessionHandle, Store, SweepId};
use sweeps::JobId;

use crate::coordinator::SweepReport;
use crate::executor::local;
use crate::executor::slurm::{self, SubmittedJob};
use crate::names::short;
use crate::runner::clear_abandoned;
use crate::sessions::{Request, is_part_of, wait_until};

/// A stopping coordinator publishes a report twice a second. One that has published none for this
/// long is taken to be stuck.
const COORDINATOR_TIMEOUT: Duration = Duration::from_secs(5);
/// The least time that a runner or Slurm gets to react, even if the cancellation is overdue.
const MIN_WAIT: Duration = Duration::from_secs(2);

/// What a cancellation found and did.
#[derive(Debug, Default)]
pub struct Cancellation {
    /// Whether anything was running.
    pub was_running: bool,
    /// What the user should know about parts that did not respond.
    pub warnings: Vec<String>,
}

/// Stops one job of `sweep`, and waits until it has stopped.
pub fn cancel_job(
    store: &Store,
    sweep: SweepId,
    job: JobId,
    kill: bool,
) -> anyhow::Result<Cancellation> {
    let folder = store.job(job);
    if folder.is_done() {
        return Ok(Cancellation::default());
    }
    let sessions = store.sessions()?;
    // Recorded first, so that a search that sees the job stop knows not to wait for it.
    if !sessions.is_empty() || folder.is_in_use()? {
        folder.record_cancellation()?;
    }
    // Every sweep is told, or one that waits for this job would take it over.
    for session in &sessions {
        session.send(&Request::CancelJob(job))?;
    }
    let mut cancellation = stop_jobs(store, &[job], kill, Instant::now(), |_| true)?;
    cancellation.was_running |= sessions.iter().any(|session| session.sweep == sweep);
    Ok(cancellation)
}

/// Stops a sweep's coordinators (`sessions`) and its jobs, and waits until they have stopped.
pub fn cancel_sweep(
    store: &Store,
    sweep: SweepId,
    sessions: &[SessionHandle],
    kill: bool,
) -> anyhow::Result<Cancellation> {
    let started = Instant::now();
    for session in sessions {
        session.send(&Request::Cancel { kill })?;
    }
    for session in sessions {
        wait_for_coordinator(session, COORDINATOR_TIMEOUT)?;
    }
    // Jobs outlive a coordinator that was killed. A search may have started any job of its outcomes.
    let plan = match store.full_plan(sweep)? {
        Some(outcomes) => outcomes,
        None => store.plan(sweep)?,
    };
    let jobs: Vec<_> = plan.graph.jobs.iter().map(|job| job.id).collect();
    let mut known = HashMap::new();
    let is_ours = |owner| {
        *known
            .entry(owner)
            .or_insert_with(|| is_part_of(store, sweep, owner))
    };
    let mut cancellation = stop_jobs(store, &jobs, kill, started, is_ours)?;
    cancellation.was_running |= !sessions.is_empty();
    for session in sessions {
        if !wait_for_coordinator(session, MIN_WAIT)? {
            cancellation.warnings.push(format!(
                "warning: the coordinator{} does not respond; its jobs are stopped, and it will exit when it wakes",
                describe_holder(session.lock_file())
            ));
        }
    }
    Ok(cancellation)
}

/// Waits for a coordinator to exit, for as long as it publishes a report within every `timeout`.
/// Returns whether it has exited.
fn wait_for_coordinator(session: &SessionHandle, timeout: Duration) -> anyhow::Result<bool> {
    let published_at = || Some(session.report::<SweepReport>().ok()??.at);
    while session.is_alive()? {
        resume_holder(session.lock_file());
        let last = published_at();
        if !wait_until(timeout, || {
            Ok(!session.is_alive()? || published_at() != last)
        })? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Stops the jobs that a sweep for which `is_ours` holds has started or submitted, and waits.
/// Timeouts count from `started`.
fn stop_jobs(
    store: &Store,
    jobs: &[JobId],
    kill: bool,
    started: Instant,
    mut is_ours: impl FnMut(SweepId) -> bool,
) -> anyhow::Result<Cancellation> {
    let mut running = Vec::new();
    let mut submitted = Vec::new();
    for &job in jobs {
        let folder = store.job(job);
        if folder.is_done() {
            continue;
        }
        clear_abandoned(&folder)?;
        if let Some(in_slurm) = SubmittedJob::read(folder.clone())? {
            if is_ours(in_slurm.submission.sweep) {
                submitted.push(in_slurm);
            }
        } else if let JobState::Running(attempt) = folder.state()?
            && is_ours(attempt.sweep)
        {
            request_stop(&folder, attempt.number, kill)?;
            running.push((job, attempt.number));
        }
    }
    let mut cancellation = Cancellation {
        was_running: !running.is_empty() || !submitted.is_empty(),
        warnings: Vec::new(),
    };
    let remaining = |timeout: Duration| timeout.saturating_sub(started.elapsed()).max(MIN_WAIT);
    let deadline = Instant::now() + remaining(slurm::stop_timeout(kill));
    if let Some(warning) = slurm::cancel(submitted, kill, deadline)? {
        cancellation.warnings.push(warning.to_owned());
    }
    if !wait_for_attempts(store, &mut running, remaining(local::stop_timeout(kill)))? {
        for &(job, _) in &running {
            if force_stop(&store.job(job))? {
                let job = short(job);
                cancellation.warnings.push(format!(
                    "warning: the runner of job {job} did not respond, so the job was killed"
                ));
            }
        }
        if !wait_for_attempts(store, &mut running, MIN_WAIT)? {
            let job = running[0].0;
            let message = format!(
                "the runner{} of job {} has not recorded the job's end yet",
                describe_holder(store.job(job).path()),
                short(job)
            );
            let hint = "it may be storing a large result, or be stuck or another user's; `orch cancel` waits again";
            return Err(Diagnostic::new(message).hint(hint).into());
        }
    }
    Ok(cancellation)
}

/// Waits for attempts, given by job and number, and removes those that end. Returns whether all have.
fn wait_for_attempts(
    store: &Store,
    attempts: &mut Vec<(JobId, u32)>,
    timeout: Duration,
) -> anyhow::Result<bool> {
    wait_until(timeout, || {
        let mut running = Vec::new();
        for &(job, number) in &*attempts {
            if matches!(store.job(job).state()?, JobState::Running(attempt) if attempt.number == number)
            {
                running.push((job, number));
            }
        }
        *attempts = running;
        Ok(attempts.is_empty())
    })
}

/// Asks the runner of an attempt to stop it, through the job's folder.
pub(crate) fn request_stop(folder: &JobFolder, attempt: u32, kill: bool) -> anyhow::Result<()> {
    folder.attempt(attempt).request_stop(kill)?;
    resume_holder(folder.path());
    Ok(())
}

/// Kills a local job whose runner has ignored a request to stop it, together with that runner.
/// Returns `false`, and spares the runner, if no process of the job is left: the runner may then be
/// committing a result.
pub(crate) fn force_stop(folder: &JobFolder) -> anyhow::Result<bool> {
    let JobState::Running(attempt) = folder.state()? else {
        return Ok(false);
    };
    let tag: ProcessTag = attempt.process_tag.parse().map_err(anyhow::Error::msg)?;
    if attempt.slurm_job.is_some() || !tag.has_processes() {
        return Ok(false);
    }
    // The runner goes first, or it could wake and record the kill as the job's failure.
    if let Some(runner) = lock_holder(folder.path()) {
        let _ = kill(runner, Signal::SIGKILL);
    }
    tag.kill_all(MIN_WAIT)?;
    Ok(true)
}

/// Resumes the process that has locked `path`, in case Ctrl-Z or SIGSTOP has suspended it.
fn resume_holder(path: &Path) {
    if let Some(holder) = lock_holder(path) {
        let _ = kill(holder, Signal::SIGCONT);
    }
}

/// Such as " (process 123)", or nothing if the holder of the lock is unknown.
fn describe_holder(path: &Path) -> String {
    lock_holder(path)
        .map(|pid| format!(" (process {pid})"))
        .unwrap_or_default()
}
