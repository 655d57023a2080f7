//! `orch devices`: lists the GPUs of running sweeps, or adds or removes one.

use std::time::Duration;

use anyhow::bail;
use diagnostic::{Diagnostic, UsageError};
use engine::coordinator::{GpuReport, SweepReport};
use engine::scheduler::GpuState;
use engine::sessions::{Request, sessions_of, wait_until};
use results::columns::grid;
use store::{SessionHandle, Store};

use crate::names::{find_sweep, short};
use crate::output::emit;

/// How long a coordinator may take to publish its report, or to carry out a request.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    change: Option<Change>,
    /// Only this sweep [default: every running sweep of the store]
    #[arg(long, global = true)]
    sweep: Option<String>,
}

#[derive(Debug, clap::Subcommand)]
enum Change {
    /// Put GPUs into the pool, also ones that were set aside
    Add {
        /// By nvidia-smi's numbers or by UUID
        #[arg(required = true, value_delimiter = ',')]
        gpus: Vec<String>,
    },
    /// Start no more jobs on these GPUs
    Remove {
        /// By nvidia-smi's numbers or by UUID
        #[arg(required = true, value_delimiter = ',')]
        gpus: Vec<String>,
        /// Also stop their running jobs, which continue elsewhere from their checkpoints
        #[arg(long)]
        now: bool,
    },
}

/// Applies the requested change, if any, and then lists the GPUs of the running sweeps.
pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let sessions = match &args.sweep {
        Some(name) => sessions_of(store, find_sweep(store, Some(name))?.sweep.id)?,
        None => store.sessions()?,
    };
    let mut with_gpus = Vec::new();
    for session in sessions {
        if !gpus_of(&session)?.is_empty() {
            with_gpus.push(session);
        }
    }
    if with_gpus.is_empty() {
        bail!(
            UsageError::new("no sweep is running on GPUs")
                .hint("`--devices` chooses them at the start, and `orch doctor` lists them")
        );
    }
    if let Some(change) = &args.change {
        // All requests go out first, so that a sweep that does not respond holds up no other.
        let mut sent = Vec::new();
        for session in &with_gpus {
            sent.push((session, send_requests(change, session)?));
        }
        for (session, uuids) in sent {
            wait_for_change(change, session, &uuids)?;
        }
    }
    let mut rows = vec![
        ["sweep", "device", "model", "state"]
            .map(str::to_owned)
            .to_vec(),
    ];
    for session in &with_gpus {
        for entry in gpus_of(session)? {
            rows.push(vec![
                short(session.sweep),
                entry.gpu.to_string(),
                entry.gpu.name.clone(),
                entry.describe(),
            ]);
        }
    }
    Ok(emit(grid(rows))?)
}

/// The GPUs that a sweep uses or could use. None once the sweep has ended.
fn gpus_of(session: &SessionHandle) -> anyhow::Result<Vec<GpuReport>> {
    wait_for(session, || Ok(session.report::<SweepReport>()?.is_some()))?;
    let report = session.report::<SweepReport>()?;
    Ok(report.map(|report| report.gpus).unwrap_or_default())
}

/// Asks a sweep for the change, and returns the UUIDs of the GPUs concerned.
fn send_requests(change: &Change, session: &SessionHandle) -> anyhow::Result<Vec<String>> {
    let (Change::Add { gpus } | Change::Remove { gpus, .. }) = change;
    let known: Vec<_> = gpus_of(session)?
        .into_iter()
        .map(|entry| entry.gpu)
        .collect();
    let found = launch::find_gpus(&known, gpus).map_err(UsageError::from_error)?;
    let uuids: Vec<_> = found.into_iter().map(|gpu| gpu.uuid).collect();
    for uuid in uuids.iter().cloned() {
        session.send(&match *change {
            Change::Add { .. } => Request::AddGpu { uuid },
            Change::Remove { now, .. } => Request::RemoveGpu { uuid, evict: now },
        })?;
    }
    Ok(uuids)
}

/// Waits until the session reports that the GPUs in `uuids` have been added or removed.
fn wait_for_change(
    change: &Change,
    session: &SessionHandle,
    uuids: &[String],
) -> anyhow::Result<()> {
    let wanted = match change {
        Change::Add { .. } => GpuState::Active,
        Change::Remove { .. } => GpuState::Removed,
    };
    let is_unchanged = |entry: &GpuReport| uuids.contains(&entry.gpu.uuid) && entry.state != wanted;
    wait_for(session, || Ok(!gpus_of(session)?.iter().any(is_unchanged)))
}

/// Waits until `condition` holds or the sweep has ended. Fails if its coordinator does not respond.
fn wait_for(
    session: &SessionHandle,
    condition: impl Fn() -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    if !wait_until(
        RESPONSE_TIMEOUT,
        || Ok(!session.is_alive()? || condition()?),
    )? {
        let message = format!(
            "the coordinator of sweep {} does not respond",
            short(session.sweep)
        );
        bail!(
            Diagnostic::new(message)
                .hint("if it is suspended, `fg` resumes it, and it then makes the change")
        );
    }
    Ok(())
}
