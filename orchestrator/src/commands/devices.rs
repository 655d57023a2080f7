//! `orch devices`.

use results::columns::grid;
use store::{SessionHandle, Store};

use super::{sessions_of, wait_until};
use crate::coordinator::{CardReport, Report, Request};
use crate::exit::{refusal, refuse};
use crate::names::{find_sweep, short};
use crate::output::emit;
use crate::scheduler::GpuState;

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

pub fn run(args: &Args, store: &Store) -> anyhow::Result<()> {
    let sessions = match &args.sweep {
        Some(name) => sessions_of(store, find_sweep(store, Some(name))?.sweep.id)?,
        None => store.sessions()?,
    };
    let mut with_cards = Vec::new();
    for session in sessions {
        if !cards_of(&session)?.is_empty() {
            with_cards.push(session);
        }
    }
    if with_cards.is_empty() {
        refuse!(
            "no sweep is running on GPUs\n(hint: `--devices` chooses them at the start, and `orch doctor` lists them)"
        );
    }
    let mut rows = vec![
        ["sweep", "device", "model", "state"]
            .map(str::to_owned)
            .to_vec(),
    ];
    for session in &with_cards {
        if let Some(change) = &args.change {
            apply(change, session)?;
        }
        let row = |entry: CardReport| {
            vec![
                short(session.sweep),
                entry.card.to_string(),
                entry.card.name.clone(),
                entry.describe(),
            ]
        };
        rows.extend(cards_of(session)?.into_iter().map(row));
    }
    Ok(emit(grid(rows))?)
}

/// The cards that a sweep could use; none once it has ended.
fn cards_of(session: &SessionHandle) -> anyhow::Result<Vec<CardReport>> {
    wait_until(|| Ok(session.report::<Report>()?.is_some() || !session.is_alive()?))?;
    Ok(session
        .report::<Report>()?
        .map(|report| report.cards)
        .unwrap_or_default())
}

/// Returns once the sweep has obeyed.
fn apply(change: &Change, session: &SessionHandle) -> anyhow::Result<()> {
    let (Change::Add { gpus } | Change::Remove { gpus, .. }) = change;
    let known: Vec<_> = cards_of(session)?
        .into_iter()
        .map(|entry| entry.card)
        .collect();
    for card in launch::find_cards(&known, gpus).map_err(refusal)? {
        let uuid = card.uuid.clone();
        let (request, from) = match *change {
            Change::Add { .. } => (
                Request::AddCard { uuid },
                &[GpuState::Removed, GpuState::Quarantined],
            ),
            Change::Remove { now, .. } => (
                Request::RemoveCard { uuid, evict: now },
                &[GpuState::Active, GpuState::Quarantined],
            ),
        };
        session.send(&request)?;
        let unchanged = |entry: &CardReport| entry.card == card && from.contains(&entry.standing);
        wait_until(|| Ok(!session.is_alive()? || !cards_of(session)?.iter().any(unchanged)))?;
    }
    Ok(())
}
