//! Runs orders on this machine.
//!
//! The coordinator asks three things of the place where jobs run: launch an order, stop a job, and
//! tell when one has ended.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Context as _;
use launch::{Heard, Mark, RunnerId, Runners};

use crate::runner::{self, AttemptResult, AttemptSpec, RunnerRequest};

/// How long the sweep stands still for a dead runner's processes to go. The job's next runner and
/// its card's next user wait for the rest.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Local {
    runners: Runners<AttemptResult>,
    busy: HashMap<RunnerId, (usize, Mark)>,
}

impl Local {
    pub fn new() -> Self {
        Self {
            runners: Runners::new(runner::SUBCOMMAND),
            busy: HashMap::new(),
        }
    }

    pub async fn launch(&mut self, job: usize, order: AttemptSpec) -> anyhow::Result<()> {
        let runner = self.runners.take().context("cannot start a runner")?;
        let mark = order.tag;
        self.runners
            .tell(runner, &RunnerRequest::Run(order.into()))
            .await?;
        self.busy.insert(runner, (job, mark));
        Ok(())
    }

    pub async fn stop(&mut self, job: usize, at_once: bool) -> anyhow::Result<()> {
        if let Some((&runner, _)) = self.busy.iter().find(|(_, (held, _))| *held == job) {
            self.runners
                .tell(runner, &RunnerRequest::Stop { at_once })
                .await?;
        }
        Ok(())
    }

    /// The next job to end, with its runner's reply unless that died. Safe to cancel.
    pub async fn ended(&mut self) -> (usize, Option<AttemptResult>) {
        loop {
            let (runner, heard) = self.runners.hear().await;
            match (self.busy.remove(&runner), heard) {
                (None, _) => {}
                (Some((job, _)), Heard::Reply(reply)) => return (job, Some(reply)),
                (Some((job, mark)), Heard::Gone) => {
                    if let Err(error) = mark.kill_all(PATIENCE) {
                        tracing::warn!("{error}");
                    }
                    return (job, None);
                }
            }
        }
    }

    /// The jobs that our runners hold.
    pub fn jobs(&self) -> impl Iterator<Item = usize> {
        self.busy.values().map(|(job, _)| *job)
    }

    /// Returns once the runners, which must all be free, have exited.
    pub async fn close(self) {
        self.runners.close().await;
    }
}
