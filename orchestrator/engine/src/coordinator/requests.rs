//! What other terminals ask of a running sweep.

use serde::{Deserialize, Serialize};
use sweeps::JobId;

use super::Coordinator;
use crate::scheduler::{Event, GpuIndex, Halt, JobIndex};

/// What another terminal can ask of a running sweep.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Cancel {
        at_once: bool,
    },
    CancelJob(JobId),
    /// One job, or all that have failed.
    Retry(Option<JobId>),
    AddCard {
        uuid: String,
    },
    RemoveCard {
        uuid: String,
        evict: bool,
    },
}

impl Coordinator<'_> {
    /// Requests go before all else, so that a job or a card is never used after it was withdrawn.
    pub(super) fn take_requests(&mut self) -> anyhow::Result<()> {
        let requests = self.session.requests()?;
        let later = std::mem::take(&mut self.events);
        requests.into_iter().for_each(|request| self.obey(request));
        self.events.extend(later);
        Ok(())
    }

    fn obey(&mut self, request: Request) {
        let job = |id| self.mission.positions.get(&id).copied().map(JobIndex);
        let card = |uuid| {
            self.mission
                .gpus
                .devices
                .iter()
                .position(|card| card.uuid == uuid)
                .map(GpuIndex)
        };
        let event = match request {
            Request::Cancel { at_once } => {
                return self.halt(if at_once {
                    Halt::Killed
                } else {
                    Halt::Interrupted
                });
            }
            Request::CancelJob(id) => job(id).map(Event::Cancel),
            Request::Retry(None) => Some(Event::Retry(None)),
            Request::Retry(Some(id)) => job(id).map(|job| Event::Retry(Some(job))),
            Request::AddCard { uuid } => card(uuid).map(Event::AddGpu),
            Request::RemoveCard { uuid, evict } => {
                card(uuid).map(|card| Event::RemoveGpu { gpu: card, evict })
            }
        };
        self.events.extend(event);
    }
}
