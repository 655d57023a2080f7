//! The executor that runs jobs on a Slurm cluster.
//!
//! No runner talks to the coordinator from a node. All that is known of a submitted job is in its
//! folder and in `squeue`'s listing, so any command can [`reconcile`] the two.

mod heartbeat;
mod reconcile;
mod status;
mod submit;
pub mod task;
mod worker;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;
use std::{future, mem, thread};

use anyhow::anyhow;
use launch::slurm::{Client, Config, Resources, Settings};
use store::{JobFolder, Store, SweepId};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::{Interval, MissedTickBehavior, interval, timeout};

use super::{Executor, ExecutorEvent};
use crate::runner::AttemptSpec;
use crate::scheduler::{Halt, JobEnd, JobIndex};
pub(crate) use reconcile::cancel;
pub use reconcile::{SubmittedJob, live_jobs, reconcile, submitted_jobs};
pub use status::{PendingReasons, SlurmJobStatus, describe_pending, pending_reasons};
use worker::{Command, Worker};

/// How often the submitted jobs' folders are checked for a result.
const FOLDER_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// How long one of Slurm's commands may take once the user is waiting for jobs to stop. Slurm's own
/// `MessageTimeout` is 10 seconds by default.
fn command_timeout(kill: bool) -> Duration {
    Duration::from_secs(if kill { 3 } else { 10 })
}

/// How long Slurm may take to end a cancelled job. Both limits exceed [`heartbeat::TIMEOUT`].
pub(crate) fn stop_timeout(kill: bool) -> Duration {
    Duration::from_secs(if kill { 45 } else { 180 })
}

/// A Slurm cluster, and how to submit jobs to it.
#[derive(Clone, Debug)]
pub(crate) struct Cluster {
    pub settings: Settings,
    pub config: Config,
}

/// What an attempt requests of Slurm.
fn resources(spec: &AttemptSpec) -> Resources {
    Resources {
        gpus: spec.gpu_count(),
        cpus: spec.job.resources.cpus,
        memory: spec.job.resources.memory,
    }
}

/// The last known status of each job in the executor, shared with the worker thread.
#[derive(Clone, Default)]
struct StatusTable(Arc<Mutex<BTreeMap<JobIndex, SlurmJobStatus>>>);

impl StatusTable {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<JobIndex, SlurmJobStatus>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Submits attempts to Slurm. A [`Worker`] on another thread runs Slurm's commands, so a controller
/// that does not answer never blocks the coordinator.
pub(crate) struct SlurmExecutor {
    settings: Settings,
    client: Client,
    /// The jobs whose end has not been reported yet.
    jobs: BTreeMap<JobIndex, JobFolder>,
    folder_polls: Interval,
    statuses: StatusTable,
    /// Commands are passed on together, so that jobs which become ready together share an array.
    outbox: Vec<Command>,
    commands: mpsc::Sender<Vec<Command>>,
    events: UnboundedReceiver<ExecutorEvent>,
    worker_died: bool,
}

impl SlurmExecutor {
    /// Starts the worker thread. Must be called in a runtime.
    pub fn start(cluster: Cluster, store: Store, sweep: SweepId) -> Self {
        let (commands, command_receiver) = mpsc::channel();
        let (event_sender, events) = unbounded_channel();
        let mut folder_polls = interval(FOLDER_POLL_INTERVAL);
        folder_polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let executor = Self {
            jobs: BTreeMap::new(),
            folder_polls,
            settings: cluster.settings.clone(),
            client: Client::default(),
            statuses: StatusTable::default(),
            outbox: Vec::new(),
            commands,
            events,
            worker_died: false,
        };
        let client = executor.client.clone();
        let statuses = executor.statuses.clone();
        let worker = Worker::new(cluster, client, store, sweep, statuses, event_sender);
        thread::spawn(move || worker.run(&command_receiver));
        executor
    }

    /// The next event from the worker or from the jobs' folders. Both may report a job's success.
    async fn next_event(&mut self) -> ExecutorEvent {
        loop {
            tokio::select! {
                biased;
                event = self.events.recv() => match event {
                    Some(event) => return event,
                    None => return self.event_without_worker().await,
                },
                // A success is read from the job's folder, even while Slurm does not answer.
                _ = self.folder_polls.tick() => {
                    if let Some(event) = self.find_success() {
                        self.folder_polls.reset_immediately();
                        return event;
                    }
                }
            }
        }
    }

    /// The event for the first job whose folder shows that it has succeeded.
    fn find_success(&self) -> Option<ExecutorEvent> {
        let (&job, folder) = self.jobs.iter().find(|(_, folder)| folder.is_done())?;
        // If the result cannot be read, the worker will report why.
        let attempt = folder.last_attempt().ok()??;
        Some(ExecutorEvent::Finished(job, attempt.into()))
    }

    /// Reports that the worker has panicked, and then releases the jobs one by one. They stay in
    /// Slurm, for the next command to adopt.
    async fn event_without_worker(&mut self) -> ExecutorEvent {
        if !self.worker_died {
            self.worker_died = true;
            return ExecutorEvent::Error(anyhow!("the thread that runs Slurm's commands has died"));
        }
        match self.jobs.keys().next() {
            Some(&job) => ExecutorEvent::Released(job, JobEnd::Preempted),
            None => future::pending().await,
        }
    }

    /// Sends the commands in `outbox` to the worker.
    fn flush(&mut self) {
        if !self.outbox.is_empty() {
            let _ = self.commands.send(mem::take(&mut self.outbox));
        }
    }
}

impl Executor for SlurmExecutor {
    const IS_REMOTE: bool = true;

    fn submit(&mut self, job: JobIndex, mut spec: AttemptSpec) -> anyhow::Result<()> {
        spec.threads = self.settings.cpus(resources(&spec));
        let status = SlurmJobStatus::Pending("not submitted yet".to_owned());
        self.statuses.lock().insert(job, status);
        self.jobs.insert(job, spec.store.job(spec.job.id));
        self.outbox.push(Command::Submit(job, spec.into()));
        Ok(())
    }

    fn adopt(&mut self, job: JobIndex, folder: JobFolder, known_attempt: u32) {
        self.statuses.lock().insert(job, SlurmJobStatus::unknown());
        self.jobs.insert(job, folder.clone());
        self.outbox.push(Command::Adopt {
            job,
            folder,
            known_attempt,
        });
    }

    fn cancel(&mut self, job: JobIndex, kill: bool) -> anyhow::Result<()> {
        self.outbox.push(Command::Cancel { job, kill });
        Ok(())
    }

    fn halt(&mut self, reason: Halt) {
        if reason >= Halt::Interrupted {
            self.client
                .lower_timeout(command_timeout(reason == Halt::Killed));
        }
        self.outbox.push(Command::Halt);
    }

    async fn poll(&mut self) -> ExecutorEvent {
        self.flush();
        loop {
            let event = self.next_event().await;
            if event
                .ended_job()
                .is_none_or(|job| self.jobs.remove(&job).is_some())
            {
                return event;
            }
        }
    }

    fn running(&self) -> Vec<JobIndex> {
        let statuses = self.statuses.lock();
        let is_running = |job: &JobIndex| statuses.get(job).is_some_and(SlurmJobStatus::is_running);
        self.jobs.keys().copied().filter(is_running).collect()
    }

    fn pending(&self) -> PendingReasons {
        let statuses = self.statuses.lock();
        pending_reasons(self.jobs.keys().filter_map(|job| statuses.get(job)))
    }

    fn stop_timeout(&self, kill: bool) -> Duration {
        stop_timeout(kill)
    }

    /// Gives a running `sbatch` a moment to finish, so that its job id is recorded.
    async fn shutdown(mut self) {
        let limit = command_timeout(true);
        self.client.lower_timeout(limit);
        drop(self.commands);
        let worker_exited = async { while self.events.recv().await.is_some() {} };
        let _ = timeout(limit + Duration::from_secs(1), worker_exited).await;
    }
}
