//! A coordinator's time with a sweep, over all its rounds.

use std::collections::{HashMap, HashSet};

use store::{Session, Store, SweepId};
use tokio::runtime::Runtime;

use super::{Coordinator, Mission, Signals};
use crate::output::say;
use crate::scheduler::{GpuState, Halt};

/// What lasts from one round of a sweep to the next, so that no signal, no request and no change
/// to the pool is lost between them.
pub struct Shift {
    signals: Signals,
    session: Session,
    /// No other coordinator ran the sweep when this one began.
    alone: bool,
    /// By UUID.
    standings: HashMap<String, GpuState>,
    /// The reasons, already printed, why some jobs cannot run on some cards.
    exclusions: HashSet<String>,
    runtime: Runtime,
}

impl Shift {
    pub fn begin(store: &Store, sweep: SweepId) -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        Ok(Self {
            signals: runtime.block_on(async { Signals::listen() })?,
            alone: store
                .sessions()?
                .iter()
                .all(|session| session.sweep != sweep),
            session: store.begin_session(sweep)?,
            standings: HashMap::new(),
            exclusions: HashSet::new(),
            runtime,
        })
    }

    /// Runs the mission's jobs. Returns why it stopped early, if it did.
    pub fn run(&mut self, mission: &mut Mission<'_>) -> anyhow::Result<Option<Halt>> {
        for (card, standing) in mission.gpus.devices.iter().zip(&mut mission.gpus.states) {
            *standing = self.standings.get(&card.uuid).copied().unwrap_or(*standing);
        }
        for job in mission.wanted() {
            for exclusion in mission.gpus.exclusions(&mission.plan.graph.jobs[job]) {
                if self.exclusions.insert(exclusion.clone()) {
                    say(&format!("note: for some jobs, {exclusion}"));
                }
            }
        }
        let scheduler = self.runtime.block_on(async {
            // A signal from between two rounds is heard only once the runtime has had a turn.
            tokio::task::yield_now().await;
            Coordinator::new(mission, &mut self.session, self.alone)
                .run(&mut self.signals)
                .await
        });
        let cards = mission.gpus.devices.iter().enumerate();
        self.standings.extend(cards.map(|(position, card)| {
            (
                card.uuid.clone(),
                scheduler.gpu_state(crate::scheduler::GpuIndex(position)),
            )
        }));
        Ok(scheduler.halt())
    }
}
