//! `orch cancel`: stops a sweep or one job.

use anyhow::bail;
use diagnostic::UsageError;
use engine::cancel::{Cancellation, cancel_job, cancel_sweep};
use engine::sessions::sessions_of;
use store::{Store, Sweep};

use crate::names::{find_sweep_or_job, short};
use crate::output::say;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A job's id, or a sweep [default: the latest sweep]
    target: Option<String>,
    /// Kill at once, without giving jobs the time to save
    #[arg(long)]
    now: bool,
}

/// Cancels the sweep or job, and returns once it has stopped.
pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    store.check_no_remote_lease()?;
    let found = find_sweep_or_job(store, args.target.as_deref())?;
    let sweep = &found.sweep;
    if let Some(position) = found.job {
        let job = found.plan.graph.jobs[position].id;
        let cancellation = cancel_job(store, sweep.id, job, args.now)?;
        print_outcome(&format!("job {}", short(job)), &cancellation);
    } else {
        let cancellation = cancel_whole_sweep(store, sweep, args.now)?;
        print_outcome(
            &format!("sweep {} ({})", sweep.name, short(sweep.id)),
            &cancellation,
        );
    }
    Ok(())
}

/// Cancels a sweep, but refuses one that runs as a part of another.
fn cancel_whole_sweep(store: &Store, sweep: &Sweep, kill: bool) -> anyhow::Result<Cancellation> {
    let sessions = sessions_of(store, sweep.id)?;
    if let Some(whole) = sessions.iter().find(|session| session.sweep != sweep.id) {
        let message = format!("{} runs as part of a sweep that includes it", sweep.name);
        let hint = format!("`orch cancel {}` stops all of that", short(whole.sweep));
        bail!(UsageError::new(message).hint(hint));
    }
    cancel_sweep(store, sweep.id, &sessions, kill)
}

/// Prints the cancellation's warnings, and whether `target` was running.
fn print_outcome(target: &str, cancellation: &Cancellation) {
    for warning in &cancellation.warnings {
        say(warning);
    }
    if cancellation.was_running {
        say(&format!("{target} is cancelled"));
    } else {
        say(&format!("{target} is not running"));
    }
}
