//! `orch wandb`, and the upload beside a sweep.

mod background;
mod delivery;
mod snapshots;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use store::{Store, Sweep, SweepId};
use sweeps::{JobId, Plan};
use wandb::{Account, Client, Mode, ProgramEnv, Project, Sent};

use crate::exit::{refusal, refuse};
use crate::names::find_sweep;
use crate::output::{counted, duration, say};
use crate::settings::{Flags, Settings};
pub use background::Wanted;
use delivery::Delivery;
use snapshots::Snapshots;

/// `sync` gives up after so many failures in a row, or if it is asked to wait longer than this.
const TRIES: u32 = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(300);

#[derive(Debug, clap::Subcommand)]
pub enum Args {
    /// Upload what the server lacks
    Sync(Choice),
    /// Write the runs that have ended as offline runs, for `wandb sync`
    Export {
        #[command(flatten)]
        choice: Choice,
        /// The folder to write them to
        #[arg(long, short, value_name = "DIR")]
        out: PathBuf,
    },
}

#[derive(Debug, clap::Args)]
pub struct Choice {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep]
    sweep: Option<String>,
    /// The project [default: the one that the sweep was run with]
    #[arg(long, visible_alias = "project", value_name = "PROJECT")]
    wandb: Option<String>,
}

pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let (Args::Sync(choice) | Args::Export { choice, .. }) = args;
    let sweep = find_sweep(store, choice.sweep.as_deref())?.sweep;
    let flags = Flags {
        wandb: choice.wandb.clone(),
        ..Flags::default()
    };
    let project = project(&Settings::load(&[&sweep.settings, &sweep.flags], &flags)?)?;
    match (args, project) {
        (Args::Sync(_), Some(project)) => sync(store, &sweep, &project),
        (Args::Sync(_), None) => refuse!("no W&B project is named\n(hint: give --wandb PROJECT)"),
        (Args::Export { out, .. }, project) => {
            // `wandb sync --project` can still choose another.
            let project =
                project.map_or_else(|| Project::new("orch", None).map_err(refused), Ok)?;
            export(store, sweep.id, &project, out, &|| ()).map(|outcome| say(&outcome))
        }
    }
}

fn refused(why: String) -> anyhow::Error {
    refusal(anyhow::Error::msg(why))
}

/// The project that `--wandb` or a `[wandb]` table names. The environment alone names none.
fn project(settings: &Settings) -> anyhow::Result<Option<Project>> {
    let Some(table) = &settings.wandb else {
        return Ok(None);
    };
    let name = table
        .project
        .clone()
        .or_else(|| std::env::var("WANDB_PROJECT").ok());
    let project = name.map(|name| Project::new(&name, table.entity.as_deref()));
    project.transpose().map_err(refused)
}

fn not_online(mode: Mode, source: &str) -> String {
    format!(
        "nothing is uploaded, since {source} sets the mode `{}`",
        mode.name()
    )
}

/// The variables for each of the plan's jobs, in case its program calls `wandb.init`.
pub fn program_envs(
    plan: &Plan,
    settings: &Settings,
) -> anyhow::Result<HashMap<JobId, ProgramEnv>> {
    // Without a project of ours, a wrong mode is for the program's own client to report.
    let mode = Mode::find(&plan.recipe).map_or(Mode::Online, |(mode, _)| mode);
    let env = ProgramEnv::new(mode);
    let mut envs = HashMap::from_iter(plan.graph.jobs.iter().map(|job| (job.id, env.clone())));
    if let Some(project) = project(settings)? {
        for (job, (group, name)) in snapshots::names_by_job(plan) {
            envs.insert(job, env.clone().in_group(&project, &group, &name));
        }
    }
    Ok(envs)
}

fn sync(store: &Store, sweep: &Sweep, project: &Project) -> anyhow::Result<()> {
    // Like `wandb sync`, this is how the runs of the offline mode get uploaded.
    if let (mode @ Mode::Disabled, source) = Mode::find(&sweep.recipe).map_err(refused)? {
        refuse!("{}", not_online(mode, &source));
    }
    let mut delivery = Delivery::new(store, sweep.id, project, true).map_err(refusal)?;
    while let Err(error) = delivery.pass(&|| ()) {
        match delivery.wait_after(&error) {
            Some(wait) if delivery.failures < TRIES && wait <= LONGEST_WAIT => {
                say(&format!(
                    "{error}; trying again in {}",
                    duration(wait.as_secs_f64())
                ));
                thread::sleep(wait);
            }
            _ => return Err(error),
        }
    }
    say(&format!(
        "{} sent to the project {}",
        counted(delivery.sent.len(), "run"),
        project.name
    ));
    if delivery.busy > 0 {
        say(&format!(
            "{} left to another orch that is sending them",
            counted(delivery.busy, "run")
        ));
    }
    ensure!(
        delivery.rejected.is_empty(),
        "{}",
        delivery.rejected.join("\n")
    );
    Ok(())
}

/// Returns what it has done, in words.
fn export(
    store: &Store,
    sweep: SweepId,
    project: &Project,
    out: &Path,
    progress: &dyn Fn(),
) -> anyhow::Result<String> {
    let mut outcomes = Vec::new();
    Snapshots::new(store, sweep).pass(|run| {
        outcomes.push(wandb::export(store, project, run, out)?);
        progress();
        Ok(true)
    })?;
    let count = |kind| outcomes.iter().filter(|outcome| **outcome == kind).count();
    let mut text = format!(
        "{} written to {}",
        counted(count(Some(Sent::News)), "offline run"),
        out.display()
    );
    for (kind, words) in [
        (Some(Sent::Nothing), "there before"),
        (Some(Sent::Busy), "in use by another orch"),
        (None, "not ended yet"),
    ] {
        if count(kind) > 0 {
            text += &format!(", {} {words}", count(kind));
        }
    }
    Ok(text)
}

/// What `doctor` says. Only if runs would be uploaded is the server asked; otherwise it is `Ok(Err(why not))`.
pub fn check(settings: &Settings) -> anyhow::Result<Result<String, String>> {
    let Some(project) = project(settings)? else {
        let hint = "that takes --wandb PROJECT or a `[wandb]` table with a `project`";
        return Ok(Err(format!("nothing is sent\n(hint: {hint})")));
    };
    let (mode, source) = Mode::find(Path::new("")).map_err(refused)?;
    if mode != Mode::Online {
        return Ok(Err(not_online(mode, &source)));
    }
    let account = Account::find(&project).map_err(anyhow::Error::msg)?;
    let words = format!("{} accepts the key from {}", project.server, account.source);
    let hint = |trouble| {
        anyhow::anyhow!(
            "{trouble}\n(hint: check WANDB_BASE_URL, the network and the key; sweeps run regardless)"
        )
    };
    let user = Client::new(project, account)?.viewer().map_err(hint)?;
    Ok(Ok(format!("{words}, as {user}")))
}
