//! The thread behind the Slurm executor: submits arrays, polls the queue and cancels tasks.

use std::collections::BTreeMap;
use std::mem;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use diagnostic::Diagnostic;
use launch::slurm::{self, Client};
use results::units::counted;
use store::{JobFolder, Store, SweepId};
use tokio::sync::mpsc::UnboundedSender;

use super::reconcile::{Reconciler, STOPPING_POLL_INTERVAL, SubmittedJob, WITHDRAWN_WARNING};
use super::submit::{PreparedArray, copy_program};
use super::{Cluster, FOLDER_POLL_INTERVAL, SlurmJobStatus, StatusTable, resources};
use crate::executor::{ExecutorEvent, new_finished_attempt};
use crate::runner::AttemptSpec;
use crate::scheduler::{JobEnd, JobIndex};

/// Jobs that become ready within this time after a submission go into one array.
const BATCH_DELAY: Duration = Duration::from_secs(5);

/// A call of the executor, passed to its worker.
pub enum Command {
    Submit(JobIndex, Box<AttemptSpec>),
    Adopt {
        job: JobIndex,
        folder: JobFolder,
        known_attempt: u32,
    },
    Cancel {
        job: JobIndex,
        kill: bool,
    },
    Halt,
}

/// A job that Slurm has, or may have.
struct WatchedJob {
    folder: JobFolder,
    /// The latest attempt whose end the coordinator already knows.
    known_attempt: u32,
    is_cancelled: bool,
}

/// An attempt that has not been submitted yet.
type QueuedAttempt = (JobIndex, Box<AttemptSpec>);

/// The state of the thread that runs Slurm's commands for one sweep.
pub struct Worker {
    cluster: Cluster,
    reconciler: Reconciler,
    store: Store,
    sweep: SweepId,
    statuses: StatusTable,
    events: UnboundedSender<ExecutorEvent>,
    /// The copy of orch that the nodes run, once it has been made.
    program: Option<PathBuf>,
    queued: Vec<QueuedAttempt>,
    watched: BTreeMap<JobIndex, WatchedJob>,
    is_halted: bool,
    /// The most tasks in the next array. The size shrinks while Slurm reports a queue limit.
    array_size: usize,
    last_poll: Instant,
    next_submission: Instant,
    /// The error that was last shown to the user, until the same kind of command succeeds.
    last_error: Option<slurm::Error>,
    /// Whether the last submission hit a per-user limit while the user had nothing queued.
    hit_limit_while_idle: bool,
    has_warned_of_withdrawal: bool,
}

impl Worker {
    pub fn new(
        cluster: Cluster,
        client: Client,
        store: Store,
        sweep: SweepId,
        statuses: StatusTable,
        events: UnboundedSender<ExecutorEvent>,
    ) -> Self {
        Self {
            array_size: cluster.config.max_array_size,
            cluster,
            reconciler: Reconciler::new(client),
            store,
            sweep,
            statuses,
            events,
            program: None,
            queued: Vec::new(),
            watched: BTreeMap::new(),
            is_halted: false,
            last_poll: Instant::now(),
            next_submission: Instant::now(),
            last_error: None,
            hit_limit_while_idle: false,
            has_warned_of_withdrawal: false,
        }
    }

    /// Works until the executor is shut down.
    pub fn run(mut self, commands: &Receiver<Vec<Command>>) {
        while self.receive(commands, FOLDER_POLL_INTERVAL) {
            if let Err(error) = self.poll() {
                self.fail(error);
                // The jobs stay in Slurm, for the next command to adopt.
                for job in mem::take(&mut self.watched).into_keys() {
                    self.release(job);
                }
            }
            // Polling may have taken long, and nothing must be submitted after a halt.
            if !self.receive(commands, Duration::ZERO) {
                return;
            }
            if !self.is_halted
                && let Err(error) = self.submit_next_array()
            {
                self.fail(error);
            }
            if self.is_halted {
                for (job, _) in mem::take(&mut self.queued) {
                    self.release(job);
                }
            }
        }
    }

    /// Handles all waiting commands, after waiting up to `wait` for the first. Returns `false` once
    /// the executor has been shut down.
    fn receive(&mut self, commands: &Receiver<Vec<Command>>, mut wait: Duration) -> bool {
        loop {
            let batch = match commands.recv_timeout(mem::take(&mut wait)) {
                Ok(batch) => batch,
                Err(error) => return error == RecvTimeoutError::Timeout,
            };
            for command in batch {
                if let Err(error) = self.handle(command) {
                    self.fail(error);
                }
            }
        }
    }

    fn handle(&mut self, command: Command) -> anyhow::Result<()> {
        match command {
            Command::Submit(job, spec) => self.queued.push((job, spec)),
            Command::Adopt {
                job,
                folder,
                known_attempt,
            } => self.watch(job, folder, known_attempt),
            Command::Cancel { job, kill } => self.cancel(job, kill)?,
            Command::Halt => self.is_halted = true,
        }
        Ok(())
    }

    fn emit(&self, event: ExecutorEvent) {
        // Sending fails only when the coordinator has stopped listening.
        let _ = self.events.send(event);
    }

    fn fail(&mut self, error: anyhow::Error) {
        self.is_halted = true;
        self.emit(ExecutorEvent::Error(error));
    }

    /// Adds a job that Slurm has to those that are polled.
    fn watch(&mut self, job: JobIndex, folder: JobFolder, known_attempt: u32) {
        self.statuses.lock().insert(job, SlurmJobStatus::unknown());
        self.watched.insert(
            job,
            WatchedJob {
                folder,
                known_attempt,
                is_cancelled: false,
            },
        );
    }

    /// Forgets a job, and sends the event that ends it.
    fn end(&mut self, job: JobIndex, event: ExecutorEvent) {
        self.watched.remove(&job);
        self.statuses.lock().remove(&job);
        self.emit(event);
    }

    /// Hands a job back to the scheduler's queue, without changing anything in Slurm.
    fn release(&mut self, job: JobIndex) {
        self.end(job, ExecutorEvent::Released(job, JobEnd::Preempted));
    }

    /// Ends a watched job with the outcome that its folder holds.
    fn finish(&mut self, job: JobIndex) -> anyhow::Result<()> {
        let watched = &self.watched[&job];
        match new_finished_attempt(&watched.folder, watched.known_attempt)? {
            Some(attempt) if attempt.success().is_some() || attempt.failure().is_some() => {
                self.end(job, ExecutorEvent::Finished(job, attempt.into()));
            }
            _ => self.release(job),
        }
        Ok(())
    }

    /// Hands back a job that this sweep has not submitted, or has the next poll cancel it.
    fn cancel(&mut self, job: JobIndex, kill: bool) -> anyhow::Result<()> {
        if let Some(position) = self.queued.iter().position(|(queued, _)| *queued == job) {
            self.queued.remove(position);
            self.release(job);
        } else if let Some(watched) = self.watched.get_mut(&job) {
            watched.is_cancelled = true;
            match SubmittedJob::read(watched.folder.clone())? {
                // The sweep that submitted the job still wants it.
                Some(submitted) if submitted.submission.sweep != self.sweep => self.release(job),
                Some(submitted) if kill => submitted.request_kill()?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Checks the watched jobs' folders and, when it is due, the queue.
    fn poll(&mut self) -> anyhow::Result<()> {
        let mut indices = Vec::new();
        let mut jobs = Vec::new();
        for job in Vec::from_iter(self.watched.keys().copied()) {
            let watched = &self.watched[&job];
            let Some(mut submitted) = SubmittedJob::read(watched.folder.clone())? else {
                // The job has its result, or another command has recorded its end.
                self.finish(job)?;
                continue;
            };
            submitted.is_cancelled = watched.is_cancelled;
            let is_unknown = self.statuses.lock().get(&job) == Some(&SlurmJobStatus::unknown());
            if is_unknown && submitted.started_attempt()?.is_some() {
                self.statuses.lock().insert(job, SlurmJobStatus::Running);
            }
            indices.push(job);
            jobs.push(submitted);
        }
        let mut interval = self.cluster.settings.poll_interval();
        if jobs.iter().any(|job| job.is_cancelled) {
            interval = interval.min(STOPPING_POLL_INTERVAL);
        }
        if self.last_poll.elapsed() < interval {
            return Ok(());
        }
        if self.reconciler.bypasses_slurm(&jobs)
            && !mem::replace(&mut self.has_warned_of_withdrawal, true)
        {
            self.emit(ExecutorEvent::Message(WITHDRAWN_WARNING.to_owned()));
        }
        let statuses = self.reconciler.poll(&jobs);
        self.last_poll = Instant::now();
        let statuses = match statuses {
            Ok(statuses) => statuses,
            Err(error) => {
                self.report_wait(error.downcast()?);
                return Ok(());
            }
        };
        self.last_error
            .take_if(|error| !matches!(error, slurm::Error::QueueLimit(_)));
        for (job, status) in indices.into_iter().zip(statuses) {
            match status {
                SlurmJobStatus::Ended => self.finish(job)?,
                SlurmJobStatus::Cancelled => self.end(job, ExecutorEvent::Cancelled(job)),
                SlurmJobStatus::Interrupted(reason) => {
                    self.end(job, ExecutorEvent::Requeued { job, reason });
                }
                alive => drop(self.statuses.lock().insert(job, alive)),
            }
        }
        Ok(())
    }

    /// Tells the user of an error that the sweep waits out, unless it was the last one shown.
    fn report_wait(&mut self, error: slurm::Error) {
        if self.last_error.as_ref() != Some(&error) {
            self.emit(ExecutorEvent::Message(format!("{error}; waiting")));
        }
        self.last_error = Some(error);
    }

    /// Submits at most one array, so that commands are handled between two submissions.
    fn submit_next_array(&mut self) -> anyhow::Result<()> {
        let is_unreachable = matches!(self.last_error, Some(slurm::Error::Unreachable(_)));
        if self.queued.is_empty() || is_unreachable || Instant::now() < self.next_submission {
            return Ok(());
        }
        let requested = resources(&self.queued[0].1);
        let alike = self
            .queued
            .extract_if(.., |(_, spec)| resources(spec) == requested);
        let mut batch: Vec<_> = alike.take(self.array_size).collect();
        if let Err(error) = self.submit(&mut batch) {
            match error.downcast_ref() {
                // The array may have arrived all the same, so its jobs are watched.
                Some(error @ slurm::Error::Unreachable(_)) => self.report_wait(error.clone()),
                Some(limit @ slurm::Error::QueueLimit(_)) => {
                    let size = batch.len();
                    self.queued.splice(..0, batch);
                    return self.back_off(limit.clone(), size);
                }
                _ => {
                    self.queued.extend(batch);
                    return Err(error);
                }
            }
        }
        self.hit_limit_while_idle = false;
        for (job, spec) in batch {
            self.watch(job, self.store.job(spec.job.id), spec.known_attempt);
        }
        if self.queued.is_empty() {
            self.array_size = self.cluster.config.max_array_size;
            self.next_submission =
                Instant::now() + BATCH_DELAY.min(self.cluster.settings.poll_interval());
        }
        Ok(())
    }

    /// Submits a batch as one array. Jobs that turn out to be finished, submitted or claimed already
    /// are removed from the batch.
    fn submit(&mut self, batch: &mut Vec<QueuedAttempt>) -> anyhow::Result<()> {
        let program = match &self.program {
            Some(program) => program.clone(),
            None => self.program.insert(copy_program(&self.store)?).clone(),
        };
        let mut array = PreparedArray::new(&self.cluster.config);
        let mut next = 0;
        while let Some(&(job, ref spec)) = batch.get(next) {
            let folder = self.store.job(spec.job.id);
            let lock = folder.try_lock()?;
            let outcome = new_finished_attempt(&folder, spec.known_attempt)?
                .filter(|attempt| attempt.success().is_some() || attempt.failure().is_some());
            if folder.submission()?.is_some() {
                self.watch(job, folder, spec.known_attempt);
            } else if let Some(attempt) = outcome {
                self.end(job, ExecutorEvent::Finished(job, attempt.into()));
            } else if let Some(lock) = lock {
                array.add(lock, spec)?;
                next += 1;
                continue;
            } else {
                self.end(job, ExecutorEvent::Released(job, JobEnd::ClaimedElsewhere));
            }
            batch.remove(next);
        }
        if let Some((_, spec)) = batch.first() {
            let settings = &self.cluster.settings;
            let id = self
                .reconciler
                .call(|client| array.submit(client, settings, &program, resources(spec)))?;
            self.last_error = None;
            let jobs = counted(batch.len(), "job");
            self.emit(ExecutorEvent::Message(format!(
                "submitted {jobs} as Slurm job {id}"
            )));
        }
        Ok(())
    }

    /// Prepares the next try after an array of `size` tasks has hit a queue limit. Fails if waiting
    /// cannot help: many sites give a user's default account a limit of 0.
    fn back_off(&mut self, limit: slurm::Error, size: usize) -> anyhow::Result<()> {
        let user = nix::unistd::getuid().as_raw();
        let is_idle = limit.is_per_user_limit()
            && self
                .reconciler
                .call(|client| Ok(client.queue([user])?))
                .is_ok_and(|tasks| tasks.iter().all(|task| !task.state.is_alive()));
        // One such answer is no proof, since a job may have ended between `sbatch` and `squeue`.
        if let slurm::Error::QueueLimit(reason) = &limit
            && is_idle
            && self.hit_limit_while_idle
            && size == 1
        {
            let refusal = Diagnostic::from_error(slurm::Error::Refused(reason.clone())).hint(
                "you have no job in the queue, so this account or QOS may not submit at all; \
                 check `account`, `partition` and `--qos` in [slurm]",
            );
            return Err(refusal.into());
        }
        self.hit_limit_while_idle = is_idle;
        self.array_size = size.div_ceil(2);
        if !is_idle {
            self.next_submission = Instant::now() + self.cluster.settings.poll_interval();
        }
        self.report_wait(limit);
        Ok(())
    }
}
