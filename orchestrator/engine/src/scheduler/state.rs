//! The scheduler itself, which turns events into actions with the help of its parts.

use std::collections::{BTreeSet, HashMap};
use std::mem;

use launch::MemoryRequest;
use store::FailureCause;

use super::allocator::{Allocation, Allocator, Placement};
use super::breaker::{Breaker, SAMPLE_SIZE};
use super::graph::{Job, JobGraph, Status};
use super::progress::{JobTime, estimate_seconds_left};
use super::queue::Queue;
use super::{
    Action, Event, GpuHold, GpuIndex, GpuState, Halt, InitialState, JobEnd, JobIndex, JobResources,
    JobSpec, JobStats, Launch, Limits, Notice, SweepProgress, WaitReason,
};

/// How often a job is started again after its runner has died.
const MAX_RUNNER_DEATHS: u32 = 3;

/// What is known about one stage.
#[derive(Clone, Copy, Debug, Default)]
struct Stage {
    breaker: Breaker,
    /// Whether any of the stage's jobs is done, in this run of the sweep or an earlier one.
    has_results: bool,
}

/// The state of one sweep's jobs and GPUs. All times are seconds on a monotonic clock.
#[derive(Debug)]
pub struct Scheduler {
    jobs: JobGraph,
    queue: Queue,
    allocator: Allocator,
    stages: Vec<Stage>,
    /// The number of jobs that other sweeps are running.
    external_jobs: usize,
    /// The resources for which [`Notice::CannotStart`] has been given, and is still true.
    reported_shortages: BTreeSet<JobResources>,
    fail_fast: bool,
    halt: Option<Halt>,
    /// The result of the current step.
    actions: Vec<Action>,
}

impl Scheduler {
    /// A scheduler with no jobs. `gpus` gives the initial state of each GPU.
    pub fn new(gpus: &[GpuState], limits: Limits) -> Self {
        Self {
            jobs: JobGraph::default(),
            queue: Queue::default(),
            allocator: Allocator::new(gpus, limits),
            stages: Vec::new(),
            external_jobs: 0,
            reported_shortages: BTreeSet::new(),
            fail_fast: limits.fail_fast,
            halt: None,
            actions: Vec::new(),
        }
    }

    /// Adds jobs, at any time. Their indices continue from [`Self::job_count`], and they can start
    /// at the next step.
    pub fn add_jobs(&mut self, specs: impl IntoIterator<Item = JobSpec>, now: f64) {
        for spec in specs {
            if spec.stage >= self.stages.len() {
                self.stages.resize(spec.stage + 1, Stage::default());
            }
            for &need in &spec.needs {
                self.queue.mark_has_dependants(self.jobs[need].group);
            }
            let group = self.queue.group_for(&spec);
            let job = self.jobs.add(spec, group);
            let spec = &self.jobs[job].spec;
            match spec.initial {
                InitialState::Done(stats) => {
                    self.queue.record(group, stats);
                    self.stages[spec.stage].has_results = true;
                }
                InitialState::External => self.external_jobs += 1,
                InitialState::Orphaned => {
                    // The orphan's GPUs are not known here. Its reservation shows in each reading.
                    let allocator = &mut self.allocator;
                    allocator.allocate(job, &spec.resources, false, Placement::NO_GPU, now);
                    allocator.requeue_if_stopped(job);
                }
                _ => self.enqueue_if_ready(job),
            }
        }
    }

    /// Lets a failed, cancelled or skipped job run, with all its retries. It can start at the next
    /// step. Any other job is left as it is.
    pub fn requeue(&mut self, index: JobIndex) {
        let job = &mut self.jobs[index];
        if matches!(job.status, Status::Failed | Status::Skipped) {
            job.status = Status::Waiting;
            job.cancelled = false;
            job.failures = 0;
            job.runner_deaths = 0;
            self.stages[job.spec.stage].breaker = Breaker::default();
            self.enqueue_if_ready(index);
        }
    }

    /// Keeps a job that has not started from running until it is requeued. Returns whether the job
    /// was such a job.
    pub fn skip(&mut self, job: JobIndex) -> bool {
        match self.jobs[job].status {
            Status::Queued => self.queue.remove(job, &self.jobs[job]),
            Status::Waiting => {}
            _ => return false,
        }
        self.jobs[job].status = Status::Skipped;
        true
    }

    /// Applies an event that happened at `now`, and returns what to do about it.
    #[must_use]
    pub fn step(&mut self, event: Event, now: f64) -> Vec<Action> {
        self.allocator.gpus.now = now;
        match event {
            Event::Tick => {}
            Event::GpuUsage(reading) => {
                for notice in self.allocator.gpus.update(reading) {
                    self.notify(notice);
                }
            }
            Event::Ended(job, end) => self.handle_end(job, end, now),
            Event::Halt(halt) => self.escalate(halt),
            Event::Cancel(job) => self.cancel(job),
            Event::Retry(only) => {
                let range = only.map_or(0..self.jobs.len(), |job| job.0..job.0 + 1);
                for job in range.map(JobIndex) {
                    if self.jobs[job].status == Status::Failed {
                        self.requeue(job);
                    }
                }
            }
            Event::AddGpu(gpu) => self.allocator.gpus.set_state(gpu, GpuState::Active),
            Event::RemoveGpu { gpu, evict } => self.remove_gpu(gpu, evict),
        }
        if self.halt.is_none() {
            self.retry_on_other_gpus();
            self.check_breakers(now);
        }
        if self.halt.is_none() && !self.is_paused() {
            self.launch_jobs(now);
            self.check_shortages();
        } else {
            self.allocator.clear_waiters();
        }
        let is_idle = self.is_idle();
        if is_idle || self.queue.len() == 0 {
            // No queued job is left to test the GPUs. A settled failure stays so if jobs are added.
            self.allocator.gpus.settle_failures(is_idle);
        }
        mem::take(&mut self.actions)
    }

    /// The number of jobs that have been added.
    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }

    /// Whether there is nothing left to launch or to wait for.
    pub fn is_idle(&self) -> bool {
        self.allocator.running().is_empty()
            && (self.halt.is_some() || self.queue.len() + self.external_jobs == 0)
            && !self.awaits_reading_after_failure()
    }

    /// Whether the next [`Event::GpuUsage`] may settle a failure, or have its job retried.
    pub fn awaits_reading_after_failure(&self) -> bool {
        self.halt.is_none() && self.allocator.gpus.awaits_reading_after_failure()
    }

    /// Whether the job's outcome is final unless it is requeued. A failure is not final while the
    /// job's GPU may yet turn out to be at fault.
    pub fn is_settled(&self, job: JobIndex) -> bool {
        let has_failed = |job: JobIndex| {
            self.jobs[job].status == Status::Failed
                && !(self.may_change_gpus(job) && self.allocator.gpus.has_failure_of(job))
        };
        matches!(self.jobs[job].status, Status::Done | Status::Skipped)
            || has_failed(job)
            || self.jobs.waits_for(job, has_failed)
    }

    /// Why no more jobs are launched, if that is so.
    pub fn halt(&self) -> Option<Halt> {
        self.halt
    }

    /// Whether a GPU is given jobs.
    pub fn gpu_state(&self, gpu: GpuIndex) -> GpuState {
        self.allocator.gpus.state(gpu)
    }

    /// Whether a new [`Event::GpuUsage`] could start a job.
    pub fn needs_gpu_usage(&self) -> bool {
        let candidates = self.queue.candidates();
        self.halt.is_none() && candidates.iter().any(|job| job.demand.resources.gpus > 0)
            || self.awaits_reading_after_failure()
    }

    /// The GPUs that other sweeps should leave to a waiting job of this sweep.
    pub fn held_gpus(&self) -> GpuHold {
        self.allocator.hold().clone()
    }

    /// Counts the jobs and estimates the time left, which takes time linear in the number of jobs.
    /// `reported` holds the seconds that running jobs say they still need.
    pub fn progress(&self, now: f64, reported: &HashMap<JobIndex, f64>) -> SweepProgress {
        let is_paused = self.is_paused();
        let wait_reason = |job: &Job| match job.status {
            Status::External => WaitReason::OtherSweep,
            _ if self.halt.is_some() => WaitReason::Stopping,
            Status::Waiting => WaitReason::Dependency,
            _ if is_paused => WaitReason::FailureCheck,
            _ => self.allocator.wait_reason(&job.spec.resources),
        };
        let (mut progress, pending) = SweepProgress::count(&self.jobs, wait_reason);
        let time = |(&job, allocation): (&JobIndex, &Allocation)| JobTime {
            job,
            seconds_spent: now - allocation.started,
            reported_left: reported.get(&job).copied(),
        };
        let running: Vec<_> = self.allocator.running().iter().map(time).collect();
        progress.seconds_left = estimate_seconds_left(&self.jobs, &self.queue, &running, &pending);
        progress
    }

    /// The time that a running job still needs if it takes as long as the others of its group.
    /// `None` if the group has not been timed, or the job is overdue.
    pub fn seconds_left(&self, job: JobIndex, now: f64) -> Option<f64> {
        let spent = now - self.allocator.running().get(&job)?.started;
        let left = self.queue.mean_seconds(self.jobs[job].group)? - spent;
        (left > 0.0).then_some(left)
    }

    // Requests.

    fn notify(&mut self, notice: Notice) {
        self.actions.push(Action::Notify(notice));
    }

    /// Halts the sweep, unless it is halted for a stronger reason already.
    fn escalate(&mut self, halt: Halt) {
        if Some(halt) > self.halt && halt >= Halt::Interrupted {
            let kill = halt == Halt::Killed;
            for &job in self.allocator.running().keys() {
                self.actions.push(Action::Stop { job, kill });
            }
        }
        self.halt = self.halt.max(Some(halt));
    }

    fn cancel(&mut self, job: JobIndex) {
        self.jobs[job].cancelled = true;
        match self.jobs[job].status {
            Status::Running => self.actions.push(Action::Stop { job, kill: false }),
            Status::Queued => {
                self.queue.remove(job, &self.jobs[job]);
                self.jobs[job].status = Status::Failed;
            }
            Status::Waiting => self.jobs[job].status = Status::Failed,
            Status::External | Status::Done | Status::Failed | Status::Skipped => {}
        }
    }

    fn remove_gpu(&mut self, gpu: GpuIndex, evict: bool) {
        self.allocator.gpus.set_state(gpu, GpuState::Removed);
        if evict {
            let jobs: Vec<_> = self.allocator.gpus.jobs_on(gpu).collect();
            for job in jobs {
                self.allocator.requeue_if_stopped(job);
                self.actions.push(Action::Stop { job, kill: false });
            }
        }
    }

    // Starting jobs.

    fn enqueue_if_ready(&mut self, job: JobIndex) {
        if self.jobs[job].is_ready() {
            self.jobs[job].status = Status::Queued;
            self.queue.push(job, &self.jobs[job]);
        }
    }

    /// Puts a job that has had its turn back at the front of the queue.
    fn enqueue_again(&mut self, job: JobIndex) {
        self.jobs[job].status = Status::Queued;
        self.queue.push_front(job, &self.jobs[job]);
    }

    /// Like [`Self::enqueue_again`], and tells the user unless the sweep is stopping.
    fn retry(&mut self, job: JobIndex, notice: Notice) {
        self.enqueue_again(job);
        if self.halt.is_none() {
            self.notify(notice);
        }
    }

    /// Launches every queued job that fits.
    fn launch_jobs(&mut self, now: f64) {
        let mut launched = Vec::new();
        while let Some((index, placement)) = self.allocator.choose(&self.queue.candidates()) {
            let job = &mut self.jobs[index];
            job.status = Status::Running;
            self.queue.remove(index, job);
            launched.push((index, placement.clone()));
            let resources = &job.spec.resources;
            self.allocator
                .allocate(index, resources, job.retry_mode.alone, placement, now);
        }
        // A job's share of the cores depends on how many jobs start with it.
        let candidates = self.queue.candidates();
        for (job, placement) in launched {
            let resources = &self.jobs[job].spec.resources;
            self.actions.push(Action::Launch(Launch {
                job,
                gpus: placement.gpus,
                gpu_memory: placement.gpu_memory,
                threads: self.allocator.threads(resources, &candidates),
            }));
        }
    }

    /// Reports queued jobs that would not start even on an idle host, and halts the sweep when only
    /// such jobs are left.
    fn check_shortages(&mut self) {
        let reported_before = mem::take(&mut self.reported_shortages);
        let candidates = self.queue.candidates();
        let mut is_stuck = !candidates.is_empty();
        for candidate in candidates {
            let resources = &candidate.demand.resources;
            let Some(shortage) = self.allocator.shortage(resources) else {
                is_stuck = false;
                continue;
            };
            is_stuck &= self.allocator.is_unschedulable(resources);
            if self.reported_shortages.insert(resources.clone())
                && !reported_before.contains(resources)
            {
                let notice = Notice::CannotStart(candidate.job, shortage);
                self.actions.push(Action::Notify(notice));
            }
        }
        if is_stuck && self.allocator.running().is_empty() && self.external_jobs == 0 {
            self.escalate(Halt::Unschedulable);
        }
    }

    // Ending jobs.

    fn handle_end(&mut self, job: JobIndex, end: JobEnd, now: f64) {
        if self.jobs[job].status == Status::External {
            self.external_jobs -= 1;
        } else if self.jobs[job].status != Status::Running {
            return;
        }
        // An external job has no allocation.
        let allocation = self.allocator.release(job);
        let allocation = allocation.as_ref();
        let gpus = allocation.map_or(&[][..], |run| &run.placement.gpus);
        let seconds = allocation.map_or(0.0, |run| now - run.started);
        let shared_gpu =
            allocation.is_some_and(|run| run.placement.gpu_memory != MemoryRequest::Whole);
        let shared_host = allocation.is_some_and(|run| run.overlapped);
        let requeue_if_stopped =
            self.halt.is_some() || allocation.is_none_or(|run| run.requeue_if_stopped);
        let entry = &mut self.jobs[job];
        match end {
            JobEnd::Succeeded(stats) => self.handle_success(job, gpus, stats),
            _ if entry.cancelled => entry.status = Status::Failed,
            JobEnd::Failed(FailureCause::OutOfMemory) if shared_gpu => {
                entry.retry_mode.whole_gpu = true;
                self.retry(job, Notice::RetryingOnWholeGpu(job));
            }
            JobEnd::Killed if shared_host && !entry.retry_mode.alone => {
                entry.retry_mode.alone = true;
                self.allocator.throttle_after_kill();
                self.retry(job, Notice::RetryingAlone(job));
            }
            // Neither a retry nor another GPU helps against a changed input or a wrong recipe.
            JobEnd::Failed(FailureCause::InputChanged | FailureCause::UnusedParameter) => {
                self.fail(job, seconds)
            }
            JobEnd::Failed(_) | JobEnd::Killed => self.handle_failure(job, gpus, seconds),
            JobEnd::Preempted | JobEnd::GpuFull => self.enqueue_again(job),
            JobEnd::Stopped if requeue_if_stopped => self.enqueue_again(job),
            // Someone else has stopped the job, and would not want it to start again.
            JobEnd::Stopped => entry.status = Status::Failed,
            JobEnd::RunnerDied if entry.runner_deaths < MAX_RUNNER_DEATHS => {
                entry.runner_deaths += 1;
                self.retry(job, Notice::Retrying(job));
            }
            JobEnd::RunnerDied => self.fail(job, seconds),
            JobEnd::ClaimedElsewhere => {
                entry.status = Status::External;
                self.external_jobs += 1;
            }
        }
        for gpu in self.allocator.gpus.quarantine_faulty() {
            self.notify(Notice::Quarantined(gpu));
        }
    }

    fn handle_success(&mut self, job: JobIndex, gpus: &[GpuIndex], stats: JobStats) {
        self.queue.record(self.jobs[job].group, stats);
        let stage = &mut self.stages[self.jobs[job].spec.stage];
        stage.breaker.record_success();
        stage.has_results = true;
        self.allocator.gpus.record_success(gpus);
        for dependant in self.jobs.complete(job) {
            self.enqueue_if_ready(dependant);
        }
    }

    /// Retries a failed job if it has retries left, and otherwise records the failure.
    fn handle_failure(&mut self, index: JobIndex, gpus: &[GpuIndex], seconds: f64) {
        let job = &mut self.jobs[index];
        job.failures += 1;
        if job.failures <= job.spec.retries {
            return self.retry(index, Notice::Retrying(index));
        }
        let pool = &mut self.allocator.gpus;
        if job.retry_mode.trusted_gpus {
            for gpu in pool.clear_failure(index) {
                self.notify(Notice::Reinstated(gpu));
            }
        } else {
            pool.record_failure(index, &job.spec.resources, gpus, seconds);
        }
        self.fail(index, seconds);
    }

    /// Marks a job as failed, after an attempt that ran for `seconds`.
    fn fail(&mut self, job: JobIndex, seconds: f64) {
        self.jobs[job].status = Status::Failed;
        if self.fail_fast {
            self.escalate(Halt::FailFast);
        }
        let spec = &self.jobs[job].spec;
        let stage = &mut self.stages[spec.stage];
        // A stage with results is not broken just because its bad jobs fail again.
        let is_repeat = spec.initial == InitialState::FailedBefore && stage.has_results;
        if !is_repeat && stage.breaker.record_failure(seconds) {
            self.draw_sample(spec.stage);
        }
    }

    /// Whether a failed job could still get its one retry on other GPUs.
    fn may_change_gpus(&self, job: JobIndex) -> bool {
        let job = &self.jobs[job];
        job.status == Status::Failed && !job.retry_mode.trusted_gpus && !job.cancelled
    }

    /// Gives the jobs that may have failed because of their GPU one more attempt, on trusted GPUs.
    /// Weaker suspicions are followed up once the queue is empty.
    fn retry_on_other_gpus(&mut self) {
        for job in self.allocator.gpus.jobs_to_retry(self.queue.len() == 0) {
            let resources = &self.jobs[job].spec.resources;
            if self.may_change_gpus(job) && self.allocator.gpus.has_trusted_gpus_for(resources) {
                self.jobs[job].retry_mode.trusted_gpus = true;
                self.retry(job, Notice::RetryingOnOtherGpu(job));
            }
        }
    }

    // The circuit breaker.

    /// Whether launches wait to see if the running jobs fail like all before them. A queue no
    /// longer than the sample is not worth holding back.
    fn is_paused(&self) -> bool {
        self.queue.len() > SAMPLE_SIZE && self.stages.iter().any(|stage| stage.breaker.is_tripped())
    }

    /// Ends a pause if a job has kept running, and halts the sweep if no job is left running.
    fn check_breakers(&mut self, now: f64) {
        if !self.stages.iter().any(|stage| stage.breaker.is_tripped()) {
            return;
        }
        for (&job, allocation) in self.allocator.running() {
            let stage = &mut self.stages[self.jobs[job].spec.stage];
            stage.breaker.record_running(now - allocation.started);
        }
        if self.is_paused() && self.allocator.running().is_empty() {
            self.escalate(Halt::AllFailing);
        }
    }

    /// Moves some jobs to the front that are spread evenly over the stage, including its last.
    fn draw_sample(&mut self, stage: usize) {
        let jobs = self.jobs.iter();
        let queued: Vec<JobIndex> = jobs
            .filter(|(_, job)| job.status == Status::Queued && job.spec.stage == stage)
            .map(|(index, _)| index)
            .collect();
        let count = SAMPLE_SIZE.min(queued.len());
        for part in (1..=count).rev() {
            let job = queued[part * queued.len() / count - 1];
            self.queue.remove(job, &self.jobs[job]);
            self.queue.push_front(job, &self.jobs[job]);
        }
    }
}
