//! `orch wandb`, and the W&B settings and messages that `sweep` and `doctor` share with it.

mod background;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::bail;
use diagnostic::{Diagnostic, UsageError};
use store::{Store, Sweep};
use sweeps::{JobId, Plan};
use wandb::{
    ApiKey, Client, ExportCounts, Mode, ModeSetting, ProgramEnv, Project, SweepRuns, SweepUpload,
};

use crate::REPORTER;
use crate::names::find_sweep;
use crate::output::{counted, duration, say};
use crate::settings::{Flags, Settings};
pub use background::BackgroundSync;

/// The project of exported runs if none is named. `wandb sync --project` can still choose another.
const DEFAULT_EXPORT_PROJECT: &str = "orch";

#[derive(Debug, clap::Subcommand)]
pub enum Args {
    /// Upload the runs and rows that are missing on the server
    Sync(Target),
    /// Write the runs that have ended as offline runs, for `wandb sync`
    Export {
        #[command(flatten)]
        target: Target,
        /// The folder to write them to
        #[arg(long, short, value_name = "DIR")]
        out: PathBuf,
    },
}

// The arguments that both subcommands take: which sweep goes to which project.
#[derive(Debug, clap::Args)]
pub struct Target {
    /// A sweep's id, or a recipe's name or path [default: the latest sweep]
    sweep: Option<String>,
    /// The project [default: the one that the sweep was run with]
    #[arg(long, visible_alias = "project", value_name = "PROJECT")]
    wandb: Option<String>,
}

/// Runs `orch wandb sync` or `orch wandb export`.
pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let (Args::Sync(target) | Args::Export { target, .. }) = args;
    let sweep = find_sweep(store, target.sweep.as_deref())?.sweep;
    let flags = Flags {
        wandb: target.wandb.clone(),
        ..Flags::default()
    };
    let settings = Settings::load(&[&sweep.settings, &sweep.flags], &flags)?;
    let project = configured_project(&settings)?;
    let runs = SweepRuns::new(store, sweep.id, REPORTER);
    match args {
        Args::Sync(_) => sync(runs, &sweep, project),
        Args::Export { out, .. } => export(runs, project, out),
    }
}

/// Uploads what W&B lacks of the sweep's runs, and prints how many were sent.
fn sync(runs: SweepRuns, sweep: &Sweep, project: Option<Project>) -> anyhow::Result<()> {
    let Some(project) = project else {
        bail!(UsageError::new("no W&B project is named").hint("give --wandb PROJECT"));
    };
    // Offline mode is no obstacle: like `wandb sync`, this command is how its runs get uploaded.
    let setting = ModeSetting::find(&sweep.recipe)?;
    if setting.mode == Mode::Disabled {
        bail!(UsageError::new(not_online_message(&setting)));
    }
    let mut upload = SweepUpload::new(runs, &project, true)?;
    upload.sync(|error, delay| {
        say(&format!(
            "{error}; trying again in {}",
            duration(delay.as_secs_f64())
        ));
    })?;
    say(&sent_message(upload.sent_runs(), &project.name));
    if upload.busy_runs() > 0 {
        say(&format!(
            "{} left to another orch that is sending them",
            counted(upload.busy_runs(), "run")
        ));
    }
    upload.check_rejections()
}

/// Writes the runs to `out` as W&B's offline files, and prints how many were written.
fn export(runs: SweepRuns, project: Option<Project>, out: &Path) -> anyhow::Result<()> {
    let project = match project {
        Some(project) => project,
        None => Project::new(DEFAULT_EXPORT_PROJECT, None)?,
    };
    let counts = wandb::export(runs, &project, out, &|| ())?;
    say(&export_message(counts, out));
    Ok(())
}

/// The project that `--wandb` or a `[wandb]` table names. `WANDB_PROJECT` alone does not enable W&B.
fn configured_project(settings: &Settings) -> Result<Option<Project>, UsageError> {
    let Some(table) = &settings.wandb else {
        return Ok(None);
    };
    let name = table
        .project
        .clone()
        .or_else(|| std::env::var("WANDB_PROJECT").ok());
    name.map(|name| Project::new(&name, table.entity.as_deref()))
        .transpose()
}

/// The `WANDB_*` variables for each of a plan's jobs, in case its program calls `wandb.init`.
pub fn program_envs(
    plan: &Plan,
    settings: &Settings,
) -> anyhow::Result<HashMap<JobId, ProgramEnv>> {
    let project = configured_project(settings)?;
    Ok(wandb::program_envs(plan, project.as_ref(), REPORTER))
}

/// The result of [`check`], with a message for `orch doctor`.
pub enum Connection {
    /// The server accepts the API key.
    Verified(String),
    /// Sweeps upload nothing, so the server was not contacted.
    Unused(String),
}

/// Checks that the server accepts the API key, if the settings make sweeps upload their runs.
pub fn check(settings: &Settings) -> anyhow::Result<Connection> {
    let Some(project) = configured_project(settings)? else {
        let note = Diagnostic::new("nothing is sent")
            .hint("to upload, give --wandb PROJECT or add a `[wandb]` table with a `project`");
        return Ok(Connection::Unused(note.to_string()));
    };
    let setting = ModeSetting::find(Path::new(""))?;
    if setting.mode != Mode::Online {
        return Ok(Connection::Unused(not_online_message(&setting)));
    }
    let key = ApiKey::find(&project)?;
    let message = format!("{} accepts the key from {}", project.server, key.source);
    let user = Client::new(project, key)?.viewer().map_err(|error| {
        Diagnostic::from_error(error)
            .hint("check WANDB_BASE_URL, the network and the key; sweeps run regardless")
    })?;
    Ok(Connection::Verified(format!("{message}, as {user}")))
}

/// Explains which setting keeps the runs from being uploaded.
fn not_online_message(setting: &ModeSetting) -> String {
    format!(
        "nothing is uploaded, since {} sets the mode `{}`",
        setting.source,
        setting.mode.name()
    )
}

fn sent_message(runs: usize, project_name: &str) -> String {
    format!(
        "{} sent to the project {project_name}",
        counted(runs, "run")
    )
}

/// Says how many offline runs were written, and why the others were not.
fn export_message(counts: ExportCounts, out: &Path) -> String {
    let mut message = format!(
        "{} written to {}",
        counted(counts.written, "offline run"),
        out.display()
    );
    for (count, reason) in [
        (counts.existing, "there before"),
        (counts.busy, "in use by another orch"),
        (counts.unfinished, "not ended yet"),
    ] {
        if count > 0 {
            message += &format!(", {count} {reason}");
        }
    }
    message
}
