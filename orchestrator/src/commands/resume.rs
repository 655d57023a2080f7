//! `orch resume` and `orch retry`.

use store::Store;

use super::execute::{Execution, Options};
use super::sessions_of;
use crate::coordinator::Request;
use crate::exit::{Exit, refuse};
use crate::names::{Found, find_sweep, find_sweep_or_job, short};
use crate::output::say;
use crate::settings::{Folders, Settings};
use crate::{built_in, cluster, machine};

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

pub fn run(args: &Args, store: &Store, folders: &Folders) -> anyhow::Result<Exit> {
    resume(
        find_sweep(store, args.sweep.as_deref())?,
        &args.options,
        store,
        folders,
    )
}

pub fn retry(args: &RetryArgs, store: &Store, folders: &Folders) -> anyhow::Result<Exit> {
    let found = find_sweep_or_job(store, args.target.as_deref())?;
    let job = found.job.map(|job| found.plan.graph.jobs[job].id);
    if let Some(job) = job.filter(|&job| store.job(job).is_done()) {
        refuse!(
            "job {} has succeeded, and a result is never replaced",
            short(job)
        );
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
            // That sweep includes this one, and its other recipes were not asked for.
            let mut own = found.plan.graph.jobs.iter();
            own.try_for_each(|job| session.send(&Request::Retry(Some(job.id))))?;
        }
    }
    say("the running sweep has been asked to try again");
    Ok(Exit::Done)
}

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
    // Forgetting `--devices` would take a colleague's card. On another host it means other cards.
    if std::mem::replace(&mut sweep.host, machine::host()) != sweep.host {
        // One login node is as good as another, though.
        let in_slurm = !cluster::submitted(store, &plan)?.is_empty();
        sweep
            .flags
            .retain(|flag, _| flag == "wandb" || flag == "on" && in_slurm);
    }
    sweep.started = store::now();
    sweep.sequence = store.next_sequence()?;
    let settings = Settings::load(&[&sweep.settings, &sweep.flags], &options.flags)?;
    let workload = built_in::planner(&settings, folders);
    let only_job = job.map(|job| plan.graph.jobs[job].id);
    let plan = store.outcomes(sweep.id)?.unwrap_or(plan);
    Execution {
        store,
        folders,
        sweep,
        plan: &plan,
        settings: &settings,
        options,
        only_job,
    }
    .run(&workload)
}
