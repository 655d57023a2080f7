//! The coordinator's event loop.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use launch::{Gpu, ProcessTag};
use store::{Attempt, FailureCause, Outcome, Session, Store, SweepId};
use sweeps::{JobId, Plan};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{MissedTickBehavior, interval};

use super::Observer;
use super::jobs::{JobBatch, JobEntry};
use super::publisher::Publisher;
use super::searches::Searches;
use super::signals::StopSignal;
use crate::executor::slurm::task::NodeSpec;
use crate::executor::{Executor, ExecutorEvent, new_finished_attempt};
use crate::machine::{self, GpuMonitor};
use crate::output::duration;
use crate::runner::AttemptSpec;
use crate::scheduler::{
    Action, Event, GpuIndex, Halt, JobEnd, JobIndex, JobStats, Launch, Scheduler,
};
use crate::search::{SearchDriver, SearchUpdate};
use crate::sessions::Request;
use crate::{cancel, exit};

/// The first report waits this many seconds for a reading of the GPUs, so that it does not show them
/// as unreadable.
const FIRST_READING_TIMEOUT: f64 = 2.0;

/// What stays the same while a sweep runs.
pub struct Context {
    pub store: Store,
    pub sweep: SweepId,
    pub git_commit: Option<String>,
    /// The GPUs that [`GpuIndex`] refers to.
    pub gpus: Vec<Gpu>,
    pub observer: Arc<dyn Observer>,
    /// How often requests, other sweeps' jobs and the GPUs are polled.
    pub tick: Duration,
    /// Whether the sweep goes on to the jobs of later search rounds.
    pub runs_later_rounds: bool,
}

/// What the event loop leaves when it ends.
pub struct Finished {
    /// The plan as far as its searches were decided.
    pub plan: Arc<Plan>,
    /// The jobs that the scheduler was given to run.
    pub jobs: HashSet<JobId>,
    pub halt: Option<Halt>,
    /// Why the search driver could not go on, if it could not.
    pub search_error: Option<anyhow::Error>,
}

/// Runs the jobs of one sweep with the executor `E`.
pub struct Coordinator<E> {
    context: Context,
    session: Session,
    scheduler: Scheduler,
    executor: E,
    searches: Searches,
    gpu_monitor: GpuMonitor,
    publisher: Publisher,
    started: Instant,
    plan: Arc<Plan>,
    /// The jobs that the sweep is to run.
    jobs: BTreeMap<JobIndex, Arc<JobEntry>>,
    indices: HashMap<JobId, JobIndex>,
    /// Each job's latest attempt whose end has been handled.
    known_attempts: HashMap<JobIndex, u32>,
    /// The jobs that run under another coordinator's runner.
    external: BTreeSet<JobIndex>,
    /// The jobs that left the plan before they started, and run only if they return to it.
    skipped: HashSet<JobId>,
    /// The jobs that were told to stop, and have not ended yet.
    stopping: BTreeSet<JobIndex>,
    /// When an interrupted sweep stops waiting for those jobs.
    stop_deadline: Option<Instant>,
    /// The events that the scheduler has yet to see.
    events: VecDeque<Event>,
    /// The jobs with a result, and those together with the jobs to run, for "[3/10] done".
    done: usize,
    total: usize,
    was_signalled: bool,
    has_reported_error: bool,
    search_error: Option<anyhow::Error>,
}

impl<E: Executor> Coordinator<E> {
    /// A coordinator without jobs. `plan` is the stored plan, and `driver` advances its searches.
    pub fn new(
        context: Context,
        session: Session,
        scheduler: Scheduler,
        executor: E,
        plan: Arc<Plan>,
        driver: Option<SearchDriver>,
    ) -> Self {
        Self {
            searches: Searches::start(driver),
            gpu_monitor: GpuMonitor::start(context.gpus.clone()),
            publisher: Publisher::new(context.gpus.clone()),
            context,
            session,
            scheduler,
            executor,
            started: Instant::now(),
            plan,
            jobs: BTreeMap::new(),
            indices: HashMap::new(),
            known_attempts: HashMap::new(),
            external: BTreeSet::new(),
            skipped: HashSet::new(),
            stopping: BTreeSet::new(),
            stop_deadline: None,
            events: VecDeque::new(),
            done: 0,
            total: 0,
            was_signalled: false,
            has_reported_error: false,
            search_error: None,
        }
    }

    /// Gives the scheduler more jobs, and takes over those that are already running.
    pub fn add_jobs(&mut self, batch: JobBatch) {
        self.done += batch.done();
        self.total += batch.done() + batch.entries.len();
        self.scheduler.add_jobs(batch.specs, self.now());
        for entry in batch.entries {
            let job = entry.index;
            if entry.was_submitted {
                self.executor
                    .adopt(job, entry.folder.clone(), entry.known_attempt);
            } else if entry.was_running {
                self.external.insert(job);
            }
            self.indices.insert(entry.job.id, job);
            self.known_attempts.insert(job, entry.known_attempt);
            self.jobs.insert(job, Arc::new(entry));
        }
        self.events.push_back(Event::Tick);
    }

    /// Runs until every job has ended and every search is decided, or until the sweep has halted.
    pub async fn run(mut self, mut signals: UnboundedReceiver<StopSignal>) -> Finished {
        let mut ticks = interval(self.context.tick);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.is_finished() {
            let mut should_publish = false;
            tokio::select! {
                biased;
                Some(signal) = signals.recv() => {
                    if E::IS_REMOTE && signal == StopSignal::Terminate {
                        self.message("leaving: the jobs that Slurm has go on");
                        // The actions would stop the jobs, and so are not carried out.
                        let _ = self.scheduler.step(Event::Halt(Halt::Interrupted), self.now());
                        break;
                    }
                    // Only a second Ctrl-C kills: shells and service managers repeat other signals.
                    let kill = signal == StopSignal::Interrupt && self.was_signalled;
                    self.was_signalled = true;
                    self.interrupt(kill);
                }
                _ = ticks.tick() => {
                    if self.stop_deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                        self.abandon_stopping_jobs();
                        break;
                    }
                    self.poll_external_jobs();
                    self.events.push_back(Event::Tick);
                    should_publish = true;
                }
                update = self.searches.recv() => self.handle_search_update(update),
                usage = self.gpu_monitor.recv() => match usage {
                    Ok(usage) => {
                        should_publish = self.publisher.gpu_usage.replace(usage.clone()).is_none();
                        self.events.push_back(Event::GpuUsage(usage));
                    }
                    Err(error) => self.halt_on_error(Err(error.into())),
                },
                () = self.publisher.receive_progress() => {}
                event = self.executor.poll() => self.handle_executor_event(event),
            }
            // Requests go first, so that a job or a GPU is never used after it was withdrawn.
            self.handle_requests();
            while let Some(event) = self.events.pop_front() {
                self.step(event);
            }
            self.consult_searches();
            if should_publish {
                self.publish();
                // Ticks take priority, so slow ones must not follow each other without a pause.
                ticks.reset();
            }
        }
        let halt = self.scheduler.halt();
        self.executor.shutdown().await;
        Finished {
            plan: self.plan,
            jobs: self.indices.into_keys().collect(),
            halt,
            search_error: self.search_error,
        }
    }

    fn is_finished(&self) -> bool {
        self.scheduler.is_idle() && (self.is_interrupted() || self.searches.is_up_to_date())
    }

    fn is_interrupted(&self) -> bool {
        self.scheduler.halt() >= Some(Halt::Interrupted)
    }

    /// The scheduler's clock: the seconds since the sweep started.
    fn now(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    fn message(&self, text: &str) {
        self.context.observer.message(text);
    }

    /// After an error no more jobs start, but the running jobs are still seen to their end.
    fn halt_on_error(&mut self, result: anyhow::Result<()>) {
        let Err(error) = result else { return };
        // Later errors are usually the first one again, met by other jobs.
        if !self.has_reported_error {
            self.has_reported_error = true;
            self.message(&format!(
                "error: no more jobs are started: {}",
                exit::explain(&error)
            ));
        }
        self.events.push_front(Event::Halt(Halt::StoreError));
    }

    /// Halts the sweep, and asks its running jobs to stop or, with `kill`, kills them.
    fn interrupt(&mut self, kill: bool) {
        if !kill && !self.is_interrupted() {
            self.message("stopping: running jobs may save first (Ctrl-C again kills them)");
        }
        self.step(Event::Halt(if kill {
            Halt::Killed
        } else {
            Halt::Interrupted
        }));
    }

    /// Passes one event to the scheduler, and carries out its actions.
    fn step(&mut self, event: Event) {
        let is_reading = matches!(event, Event::GpuUsage(_));
        let frees_gpus = matches!(event, Event::Ended(_, end) if end != JobEnd::GpuFull);
        let is_tick = matches!(event, Event::Tick);
        let earlier_halt = self.scheduler.halt();
        let may_settle_failure = self.scheduler.awaits_reading_after_failure();
        let actions = self.scheduler.step(event, self.now());
        if may_settle_failure || !is_tick && !is_reading {
            self.searches.invalidate();
        }
        if let Some(halt) = self
            .scheduler
            .halt()
            .filter(|&halt| Some(halt) != earlier_halt)
        {
            self.begin_halt(halt);
        }
        for action in actions {
            let result = match action {
                Action::Launch(launch) => self.launch(&launch),
                Action::Stop { job, kill } => self.stop(job, kill),
                Action::Notify(notice) => {
                    let text =
                        notice.message(|job| self.jobs[&job].title.clone(), &self.context.gpus);
                    tracing::debug!(?notice, "scheduler notice");
                    self.message(&text);
                    Ok(())
                }
            };
            self.halt_on_error(result);
        }
        if frees_gpus || is_tick && (self.scheduler.needs_gpu_usage() || self.publisher.is_due()) {
            self.gpu_monitor.request(self.scheduler.held_gpus());
        }
    }

    /// Tells the executor of a new halt. An interruption also sets the deadline for jobs to stop.
    fn begin_halt(&mut self, halt: Halt) {
        tracing::debug!(?halt, "halting");
        self.executor.halt(halt);
        self.searches.invalidate();
        if halt >= Halt::Interrupted {
            let deadline = Instant::now() + self.executor.stop_timeout(halt == Halt::Killed);
            self.stop_deadline = Some(
                self.stop_deadline
                    .map_or(deadline, |earlier| earlier.min(deadline)),
            );
        }
    }

    /// Builds the attempt that the scheduler has placed, and submits it to the executor.
    fn launch(&mut self, launch: &Launch) -> anyhow::Result<()> {
        let entry = &self.jobs[&launch.job];
        tracing::debug!(parent: &entry.span, gpus = ?launch.gpus, threads = launch.threads, "launching");
        let gpus: Vec<_> = launch
            .gpus
            .iter()
            .map(|gpu| self.context.gpus[gpu.0].clone())
            .collect();
        let place = if gpus.is_empty() {
            "CPU".to_owned()
        } else {
            Vec::from_iter(gpus.iter().map(Gpu::to_string)).join(", ")
        };
        let inputs = entry
            .inputs
            .iter()
            .map(|(role, input)| (role.clone(), input.as_ref().clone()));
        let spec = AttemptSpec {
            store: self.context.store.clone(),
            sweep: self.context.sweep,
            git_commit: self.context.git_commit.clone(),
            job: entry.job.clone(),
            inputs: inputs.collect(),
            needs: entry.needs.clone(),
            known_attempt: self.known_attempts[&launch.job],
            wandb: entry.wandb.clone(),
            reservations: machine::gpu_reservations(),
            gpus,
            gpu_memory: launch.gpu_memory,
            threads: launch.threads,
            tag: ProcessTag::random(),
            node: E::IS_REMOTE.then_some(NodeSpec {
                gpus: entry.gpu_count,
                task: None,
            }),
        };
        if let Err(error) = self.executor.submit(launch.job, spec) {
            self.end_job(launch.job, JobEnd::Stopped);
            return Err(error);
        }
        if !E::IS_REMOTE {
            self.context
                .observer
                .log(&format!("started {} on {place}", entry.title));
        }
        Ok(())
    }

    /// Asks a job to stop through the executor, or through its folder if the job is external.
    fn stop(&mut self, job: JobIndex, kill: bool) -> anyhow::Result<()> {
        // Requests reach the scheduler before queued ends. By now another sweep may have the job.
        let ends_job = |event: &Event| matches!(event, Event::Ended(ended, _) if *ended == job);
        if self.events.iter().any(ends_job) {
            return Ok(());
        }
        let entry = &self.jobs[&job];
        tracing::debug!(parent: &entry.span, kill, "stopping");
        self.stopping.insert(job);
        if self.external.contains(&job) {
            cancel::request_stop(&entry.folder, entry.folder.latest_attempt_number()?, kill)
        } else {
            self.executor.cancel(job, kill)
        }
    }

    /// Stops waiting for the jobs that have outlasted the stop deadline, and kills the local ones.
    fn abandon_stopping_jobs(&self) {
        for job in &self.stopping {
            let JobEntry { title, folder, .. } = self.jobs[job].as_ref();
            self.message(&match cancel::force_stop(folder) {
                Ok(true) => format!("killed {title}: its runner did not respond"),
                Ok(false) => format!(
                    "{title} has not ended in time, and is no longer waited for; see `orch status`"
                ),
                Err(error) => format!("cannot kill {title}: {error:#}"),
            });
        }
    }

    fn handle_executor_event(&mut self, event: ExecutorEvent) {
        match event {
            ExecutorEvent::Finished(job, attempt) => self.finish_attempt(job, &attempt),
            ExecutorEvent::Released(job, end) => {
                let title = &self.jobs[&job].title;
                let observer = &self.context.observer;
                match end {
                    JobEnd::RunnerDied => {
                        observer.message(&format!("lost {title}: its runner was killed"))
                    }
                    JobEnd::GpuFull => {
                        observer.log(&format!("{title} waits after all: its GPU has filled up"))
                    }
                    JobEnd::ClaimedElsewhere => {
                        observer.log(&format!("{title} is left to the sweep that has it"));
                        self.external.insert(job);
                    }
                    _ => {}
                }
                self.end_job(job, end);
            }
            ExecutorEvent::Cancelled(job) => {
                if self.scheduler.halt().is_none() {
                    self.message(&format!("stopped {}", self.jobs[&job].title));
                    self.events.push_back(Event::Cancel(job));
                    let recorded = self.jobs[&job].folder.record_cancellation();
                    self.halt_on_error(recorded.map_err(Into::into));
                }
                self.end_job(job, JobEnd::Stopped);
            }
            ExecutorEvent::Requeued { job, reason } => {
                self.message(&format!(
                    "{} goes back to the queue: {reason}",
                    self.jobs[&job].title
                ));
                self.end_job(job, JobEnd::Preempted);
            }
            ExecutorEvent::Message(text) => self.message(&text),
            ExecutorEvent::Error(error) => self.halt_on_error(Err(error)),
        }
    }

    /// Ends the external jobs whose locks have been released.
    fn poll_external_jobs(&mut self) {
        for job in self.external.clone() {
            let folder = &self.jobs[&job].folder;
            if folder.is_in_use().unwrap_or(false) {
                continue;
            }
            self.external.remove(&job);
            // If the folder cannot be read, this sweep's own runner will report why.
            match new_finished_attempt(folder, self.known_attempts[&job]) {
                Ok(Some(attempt)) => self.finish_attempt(job, &attempt),
                _ => self.end_job(job, JobEnd::Stopped),
            }
        }
    }

    /// Reports a committed attempt to the user and to the scheduler.
    fn finish_attempt(&mut self, job: JobIndex, attempt: &Attempt) {
        self.known_attempts.insert(job, attempt.number);
        let entry = &self.jobs[&job];
        let title = &entry.title;
        let seconds = attempt.seconds();
        let own_timeout = entry.job.resources.timeout;
        let end = match attempt
            .end
            .as_ref()
            .map(|end| (&end.outcome, end.gpu_memory))
        {
            Some((Outcome::Succeeded(_), gpu_memory)) => {
                self.done += 1;
                let line = format!(
                    "[{}/{}] done {title} in {}",
                    self.done,
                    self.total,
                    duration(seconds)
                );
                self.context.observer.log(&line);
                JobEnd::Succeeded(JobStats {
                    seconds,
                    gpu_memory,
                })
            }
            // Another sweep has ended the attempt for a time limit that this sweep does not have.
            Some((Outcome::Failed(failure), _))
                if failure.cause == FailureCause::Timeout
                    && attempt.sweep != self.context.sweep
                    && own_timeout.is_none_or(|limit| limit.as_secs_f64() > seconds) =>
            {
                JobEnd::Preempted
            }
            Some((Outcome::Failed(failure), _)) => {
                self.message(&format!("failed {title}: {}", failure.message));
                if E::IS_REMOTE {
                    JobEnd::Failed(failure.cause)
                } else {
                    JobEnd::from_failure(failure)
                }
            }
            Some((Outcome::Stopped, _)) | None => {
                self.message(&format!("stopped {title}"));
                JobEnd::Stopped
            }
        };
        self.end_job(job, end);
    }

    fn end_job(&mut self, job: JobIndex, end: JobEnd) {
        tracing::debug!(parent: &self.jobs[&job].span, ?end, "ended");
        self.stopping.remove(&job);
        self.events.push_back(Event::Ended(job, end));
    }

    /// Applies the requests that other terminals have sent to this sweep's session.
    fn handle_requests(&mut self) {
        match self.session.requests() {
            Ok(requests) => {
                for request in requests {
                    self.handle_request(request);
                }
            }
            Err(error) => self.halt_on_error(Err(error.into())),
        }
    }

    /// Requests about jobs and GPUs that this sweep does not have are ignored.
    fn handle_request(&mut self, request: Request) {
        tracing::debug!(?request, "request from another terminal");
        let job = |id| self.indices.get(&id).copied();
        let gpu = |uuid| {
            self.context
                .gpus
                .iter()
                .position(|gpu| gpu.uuid == uuid)
                .map(GpuIndex)
        };
        let event = match request {
            Request::Cancel { kill } => return self.interrupt(kill),
            Request::CancelJob(id) => job(id).map(Event::Cancel),
            Request::Retry(None) => Some(Event::Retry(None)),
            Request::Retry(Some(id)) => job(id).map(|job| Event::Retry(Some(job))),
            Request::AddGpu { uuid } => gpu(uuid).map(Event::AddGpu),
            Request::RemoveGpu { uuid, evict } => {
                gpu(uuid).map(|gpu| Event::RemoveGpu { gpu, evict })
            }
        };
        if let Some(Event::Retry(only)) = event {
            self.halt_on_error(self.clear_cancellations(only));
        }
        if let Some(event) = event {
            self.step(event);
        }
    }

    /// Clears the records of cancellation of the jobs that a retry of `only`, or of all jobs, runs
    /// again. A job that is still stopping is not retried, and keeps its record.
    fn clear_cancellations(&self, only: Option<JobIndex>) -> anyhow::Result<()> {
        let jobs = only.map_or_else(|| self.jobs.range(..), |job| self.jobs.range(job..=job));
        for (&job, entry) in jobs {
            if self.scheduler.is_settled(job) {
                entry.folder.clear_cancellation()?;
            }
        }
        Ok(())
    }

    /// Sends the search driver the unsettled jobs, if a new decision is due.
    fn consult_searches(&mut self) {
        if self.is_interrupted() {
            return;
        }
        let wants_jobs = self.context.runs_later_rounds && self.scheduler.halt().is_none();
        self.searches
            .request_if_due(self.scheduler.is_idle(), wants_jobs, || {
                let unsettled = self
                    .jobs
                    .values()
                    .filter(|entry| !self.scheduler.is_settled(entry.index));
                unsettled.map(|entry| entry.job.id).collect()
            });
    }

    /// Applies the search driver's answer to the scheduler, or halts if the driver has failed.
    fn handle_search_update(&mut self, update: anyhow::Result<SearchUpdate>) {
        match update {
            Ok(update) => {
                self.plan = update.plan;
                self.update_skipped_jobs(&update.dropped);
                for job in update.requeue.iter().filter_map(|id| self.indices.get(id)) {
                    tracing::debug!(parent: &self.jobs[job].span, "requeued after a kill");
                    self.scheduler.requeue(*job);
                }
                self.add_jobs(update.batch);
            }
            Err(error) => {
                if !self.scheduler.is_idle() {
                    self.message(
                        "no more jobs are started, because of an error that is shown at the end",
                    );
                }
                self.search_error = Some(error);
                self.events.push_front(Event::Halt(Halt::StoreError));
            }
        }
    }

    /// Skips the `dropped` jobs that have not started, and requeues those that are back in the plan.
    /// Running jobs go on, since their candidate may yet win.
    fn update_skipped_jobs(&mut self, dropped: &[JobId]) {
        for id in dropped {
            if self.scheduler.skip(self.indices[id]) {
                self.skipped.insert(*id);
                self.total -= 1;
                self.searches.invalidate();
            }
        }
        for job in &self.plan.graph.jobs {
            if self.skipped.remove(&job.id) {
                self.scheduler.requeue(self.indices[&job.id]);
                self.total += 1;
                self.searches.invalidate();
            }
        }
    }

    /// Builds the sweep's report, and passes it to the observer and to other terminals.
    fn publish(&mut self) {
        let now = self.now();
        if self.publisher.gpu_usage.is_none() && now < FIRST_READING_TIMEOUT {
            return;
        }
        let mut running = self.external.clone();
        running.extend(self.executor.running());
        let running = running.iter().map(|job| self.jobs[job].clone()).collect();
        let report = self
            .publisher
            .report(&self.scheduler, now, running, self.executor.pending());
        self.context.observer.report(&report);
        self.publisher
            .store(&self.session, report, self.scheduler.halt());
    }
}
