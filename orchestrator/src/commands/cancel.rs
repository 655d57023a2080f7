//! `orch cancel`.

use std::collections::HashMap;

use store::{JobFolder, JobState, Store, SweepId};
use sweeps::JobId;

use super::{included, sessions_of, wait_until};
use crate::cluster;
use crate::coordinator::Request;
use crate::exit::refuse;
use crate::names::{Found, find_sweep_or_job, short};
use crate::output::say;
use crate::runner::clear_abandoned;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A job's id, or a sweep [default: the latest sweep]
    target: Option<String>,
    /// Kill at once, without giving jobs the time to save
    #[arg(long)]
    now: bool,
}

/// Returns once what was cancelled has stopped.
pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    store.check_host()?;
    let found = find_sweep_or_job(store, args.target.as_deref())?;
    let (what, was_running) = match found.job.map(|job| found.plan.graph.jobs[job].id) {
        Some(job) => (
            format!("job {}", short(job)),
            cancel_job(job, found.sweep.id, store, args.now)?,
        ),
        None => (
            format!("sweep {} ({})", found.sweep.name, short(found.sweep.id)),
            cancel_sweep(&found, store, args.now)?,
        ),
    };
    say(&format!(
        "{what} {}",
        if was_running {
            "is cancelled"
        } else {
            "is not running"
        }
    ));
    Ok(())
}

fn cancel_job(job: JobId, sweep: SweepId, store: &Store, at_once: bool) -> anyhow::Result<bool> {
    let folder = store.job(job);
    if folder.is_done() {
        return Ok(false);
    }
    // Every sweep is told, or one that waits for this job would take it over.
    let sessions = store.sessions()?;
    // Recorded first, so that a search that sees the job stop knows that it is not to wait for it.
    if !sessions.is_empty() || folder.is_claimed()? {
        folder.record_cancellation()?;
    }
    sessions
        .iter()
        .try_for_each(|session| session.send(&Request::CancelJob(job)))?;
    Ok(
        stop(&[folder], at_once, |_| true)?
            || sessions.iter().any(|session| session.sweep == sweep),
    )
}

fn cancel_sweep(found: &Found, store: &Store, at_once: bool) -> anyhow::Result<bool> {
    let sessions = sessions_of(store, found.sweep.id)?;
    if let Some(whole) = sessions
        .iter()
        .find(|session| session.sweep != found.sweep.id)
    {
        refuse!(
            "{} runs as part of a sweep that includes it\n(hint: `orch cancel {}` stops all of that)",
            found.sweep.name,
            short(whole.sweep)
        );
    }
    sessions
        .iter()
        .try_for_each(|session| session.send(&Request::Cancel { at_once }))?;
    for session in &sessions {
        wait_until(|| Ok(!session.is_alive()?))?;
    }
    // Jobs go on when their coordinator is killed.
    let folders: Vec<_> = found
        .plan
        .graph
        .jobs
        .iter()
        .map(|job| store.job(job.id))
        .filter(|job| !job.is_done())
        .collect();
    let is_ours = |sweep| is_part_of(store, found.sweep.id, sweep);
    Ok(stop(&folders, at_once, is_ours)? || !sessions.is_empty())
}

/// Whether `whole` is that sweep, or includes it.
fn is_part_of(store: &Store, part: SweepId, whole: SweepId) -> bool {
    part == whole
        || store
            .plan(whole)
            .is_ok_and(|plan| included(&plan).contains(&part))
}

/// Stops what the chosen sweeps have started or submitted, and waits. Returns whether there was any.
fn stop(
    folders: &[JobFolder],
    at_once: bool,
    chosen: impl Fn(SweepId) -> bool,
) -> anyhow::Result<bool> {
    let (mut stopping, mut submitted, mut known) = (Vec::new(), Vec::new(), HashMap::new());
    let mut chosen = |sweep| *known.entry(sweep).or_insert_with(|| chosen(sweep));
    for folder in folders {
        clear_abandoned(folder)?;
        if let Some(submission) = folder.submission()? {
            submitted.extend(chosen(submission.sweep).then(|| (folder.clone(), submission)));
        } else if let JobState::Running(attempt) = folder.state()?
            && chosen(attempt.sweep)
        {
            folder.attempt(attempt.number).request_stop(at_once)?;
            stopping.push((folder, attempt.number));
        }
    }
    let any = !stopping.is_empty() || !submitted.is_empty();
    cluster::cancel(submitted, at_once)?;
    for (folder, number) in &stopping {
        wait_until(|| {
            Ok(!matches!(folder.state()?, JobState::Running(attempt) if attempt.number == *number))
        })?;
    }
    Ok(any)
}
