//! `orch resume` continues a sweep, and `orch retry` runs its failed jobs again.

use anyhow::bail;
use diagnostic::UsageError;
use engine::executor::slurm::submitted_jobs;
use engine::sessions::{Request, sessions_of};
use store::Store;

use super::execute::{self, Options, Target};
use crate::built_in;
use crate::exit::Exit;
use crate::names::{Found, find_sweep, find_sweep_or_job, short};
use crate::output::say;
use crate::settings::{Folders, Settings};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep]
    sweep: Option<String>,
    #[command(flatten)]
    options: Options,
}

#[derive(Debug, clap::Args)]
pub struct RetryArgs {
    /// A job's id, or a sweep [default: the latest sweep]
    target: Option<String>,
    #[command(flatten)]
    options: Options,
}

/// `orch resume`.
pub fn run(args: &Args, store: &Store, folders: &Folders) -> anyhow::Result<Exit> {
    resume(
        find_sweep(store, args.sweep.as_deref())?,
        &args.options,
        store,
        folders,
    )
}

/// `orch retry`: asks the running sweep to try again or, if none runs, resumes the sweep.
pub fn retry(args: &RetryArgs, store: &Store, folders: &Folders) -> anyhow::Result<Exit> {
    let found = find_sweep_or_job(store, args.target.as_deref())?;
    let job = found.job.map(|job| found.plan.graph.jobs[job].id);
    if let Some(job) = job.filter(|&job| store.job(job).is_done()) {
        bail!(UsageError::new(format!(
            "job {} has succeeded, and a result is never replaced",
            short(job)
        )));
    }
    let sessions = sessions_of(store, found.sweep.id)?;
    if sessions.is_empty() {
        return resume(found, &args.options, store, folders);
    }
    if let Some(flag) = args.options.first_given() {
        say(&format!(
            "warning: {flag} has no effect, since the sweep is running already"
        ));
    }
    for session in &sessions {
        if job.is_some() || session.sweep == found.sweep.id {
            session.send(&Request::Retry(job))?;
        } else {
            // The session runs a sweep that includes this one, whose other recipes were not asked for.
            for job in &found.plan.graph.jobs {
                session.send(&Request::Retry(Some(job.id)))?;
            }
        }
    }
    say("the running sweep has been asked to try again");
    Ok(Exit::Done)
}

/// Runs a stored sweep as it was planned.
fn resume(
    found: Found,
    options: &Options,
    store: &Store,
    folders: &Folders,
) -> anyhow::Result<Exit> {
    let Found {
        mut sweep,
        plan,
        job,
    } = found;
    // The stored flags still apply, since forgetting `--devices` would take a colleague's GPU. On
    // another host they would mean other GPUs, but any login node can go on with jobs in Slurm.
    if sweep.host != store::hostname() {
        sweep.host = store::hostname();
        let is_in_slurm = !submitted_jobs(store, &plan)?.is_empty();
        sweep
            .flags
            .retain(|flag, _| flag == "wandb" || flag == "on" && is_in_slurm);
    }
    sweep.started = store::now();
    sweep.sequence = store.next_sequence()?;
    let settings = Settings::load(&[&sweep.settings, &sweep.flags], &options.flags)?;
    let target = Target {
        only_job: job.map(|job| plan.graph.jobs[job].id),
        plan: store.full_plan(sweep.id)?.unwrap_or(plan),
        planner: Box::new(built_in::planner(&settings, folders)),
        sweep,
        settings,
    };
    execute::run(target, options, store, folders)
}
