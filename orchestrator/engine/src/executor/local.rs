//! The executor that runs jobs on this host, each in a runner process.

use std::collections::HashMap;
use std::thread;
use std::time::Duration;

use anyhow::Context as _;
use launch::{ProcessTag, RunnerEvent, RunnerId, RunnerPool};
use store::JobFolder;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use super::{Executor, ExecutorEvent, new_finished_attempt};
use crate::runner::{self, AttemptResult, AttemptSpec, RunnerRequest};
use crate::scheduler::{JobEnd, JobIndex};

/// How long a job stays out of the queue while the processes of its dead runner are killed. The
/// job's next runner and its GPU's next user wait for any that remain.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(2);
/// How long idle runners get to exit.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a runner may take to end a cancelled job.
pub(crate) fn stop_timeout(kill: bool) -> Duration {
    let margin = Duration::from_secs(5);
    if kill {
        margin
    } else {
        runner::GRACE_PERIOD + 2 * margin
    }
}

/// Runs each attempt in a runner process on this host.
pub(crate) struct LocalExecutor {
    runners: RunnerPool<AttemptResult>,
    busy: HashMap<RunnerId, Assignment>,
    /// Carries the events that do not come straight from a runner.
    sender: UnboundedSender<ExecutorEvent>,
    receiver: UnboundedReceiver<ExecutorEvent>,
}

/// The attempt that a runner is working on.
struct Assignment {
    job: JobIndex,
    folder: JobFolder,
    known_attempt: u32,
    tag: ProcessTag,
}

impl LocalExecutor {
    pub fn new() -> Self {
        let (sender, receiver) = unbounded_channel();
        Self {
            runners: RunnerPool::new(runner::SUBCOMMAND),
            busy: HashMap::new(),
            sender,
            receiver,
        }
    }

    /// Turns a runner's reply into the event for the coordinator.
    fn handle_result(&self, job: JobIndex, result: AttemptResult) -> ExecutorEvent {
        match result {
            AttemptResult::Ended(attempt) => ExecutorEvent::Finished(job, attempt),
            AttemptResult::AlreadyClaimed => ExecutorEvent::Released(job, JobEnd::ClaimedElsewhere),
            AttemptResult::GpuFull => ExecutorEvent::Released(job, JobEnd::GpuFull),
            AttemptResult::Error(message) => {
                // The error goes first, so that the sweep has halted when the job's slot is freed.
                let _ = self
                    .sender
                    .send(ExecutorEvent::Released(job, JobEnd::Stopped));
                ExecutorEvent::Error(anyhow::Error::msg(message))
            }
        }
    }

    /// Kills the processes of a dead runner's job on another thread, and then reports the job's end.
    fn clean_up_after_runner(&self, assignment: Assignment) {
        let sender = self.sender.clone();
        thread::spawn(move || {
            if let Err(error) = assignment.tag.kill_all(CLEANUP_TIMEOUT) {
                tracing::warn!("{error}");
            }
            // The runner may have died between its commit and its reply.
            let event = match new_finished_attempt(&assignment.folder, assignment.known_attempt) {
                Ok(Some(attempt)) => ExecutorEvent::Finished(assignment.job, attempt.into()),
                _ => ExecutorEvent::Released(assignment.job, JobEnd::RunnerDied),
            };
            let _ = sender.send(event);
        });
    }
}

impl Executor for LocalExecutor {
    fn submit(&mut self, job: JobIndex, spec: AttemptSpec) -> anyhow::Result<()> {
        let runner = self.runners.acquire().context("cannot start a runner")?;
        let assignment = Assignment {
            job,
            folder: spec.store.job(spec.job.id),
            known_attempt: spec.known_attempt,
            tag: spec.tag,
        };
        self.runners
            .send(runner, &RunnerRequest::Run(spec.into()))?;
        self.busy.insert(runner, assignment);
        Ok(())
    }

    fn cancel(&mut self, job: JobIndex, kill: bool) -> anyhow::Result<()> {
        if let Some((&runner, _)) = self.busy.iter().find(|(_, busy)| busy.job == job) {
            self.runners
                .send(runner, &RunnerRequest::Stop { at_once: kill })?;
        }
        Ok(())
    }

    async fn poll(&mut self) -> ExecutorEvent {
        loop {
            let (runner, event) = tokio::select! {
                biased;
                Some(event) = self.receiver.recv() => return event,
                received = self.runners.recv() => received,
            };
            let Some(assignment) = self.busy.remove(&runner) else {
                continue;
            };
            match event {
                RunnerEvent::Reply(result) => return self.handle_result(assignment.job, result),
                RunnerEvent::Exited => self.clean_up_after_runner(assignment),
            }
        }
    }

    fn running(&self) -> Vec<JobIndex> {
        self.busy.values().map(|busy| busy.job).collect()
    }

    fn stop_timeout(&self, kill: bool) -> Duration {
        stop_timeout(kill)
    }

    async fn shutdown(self) {
        let _ = timeout(SHUTDOWN_TIMEOUT, self.runners.close()).await;
    }
}
