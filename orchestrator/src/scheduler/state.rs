//! The scheduler's state, and how events change it.

use std::collections::BTreeMap;
use std::mem;

use launch::Share;
use runs::Cause;

use super::breaker::{Breaker, SAMPLE};
use super::pool::Pool;
use super::queue::Queue;
use super::{
    Action, Before, End, Event, Halt, Launch, Limits, Measure, Memory, Notice, Standing, Task,
};

/// Without `--jobs`, no more than this many jobs share a card: beyond it they only slow each other.
const JOBS_PER_CARD: usize = 8;
/// How often a job is started again after its runner was killed.
const LOSSES: u32 = 3;
/// Memory is sampled, so a peak can be missed. A measured job is promised a quarter and this more.
const MEMORY_MARGIN: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// For the jobs that it needs.
    Waiting,
    Queued,
    Running,
    Elsewhere,
    Done,
    /// Failed for good, or cancelled.
    Failed,
    Unwanted,
}

#[derive(Debug)]
pub(super) struct Job {
    pub state: State,
    dependants: Vec<usize>,
    failures: u32,
    losses: u32,
    /// It has run out of memory beside others.
    alone: bool,
    /// The suspect card that it died on.
    moved_from: Option<usize>,
    cancelled: bool,
}

#[derive(Debug)]
pub(super) struct Running {
    pub since: f64,
    cards: Vec<usize>,
    share: Share,
    /// It was stopped to free its card, or has no runner of ours: either way it is to run again.
    resumes: bool,
}

/// The state of one sweep's jobs and cards.
#[derive(Debug)]
pub struct Scheduler {
    pub(super) tasks: Vec<Task>,
    pub(super) jobs: Vec<Job>,
    pub(super) running: BTreeMap<usize, Running>,
    pub(super) queue: Queue,
    pub(super) limits: Limits,
    elsewhere: usize,
    pool: Pool,
    breakers: Vec<Breaker>,
    halt: Option<Halt>,
    actions: Vec<Action>,
}

impl Scheduler {
    /// A scheduler at time 0. It launches nothing until its first event.
    pub fn new(tasks: Vec<Task>, cards: &[Standing], limits: Limits) -> Self {
        let widest = tasks
            .iter()
            .map(|task| task.gpus as usize)
            .max()
            .unwrap_or(0);
        let stages = tasks.iter().map(|task| task.stage + 1).max().unwrap_or(0);
        let mut scheduler = Self {
            jobs: Vec::with_capacity(tasks.len()),
            running: BTreeMap::new(),
            queue: Queue::new(&tasks),
            limits,
            elsewhere: 0,
            pool: Pool::new(cards, widest, limits.jobs.unwrap_or(JOBS_PER_CARD)),
            breakers: vec![Breaker::default(); stages],
            halt: None,
            actions: Vec::new(),
            tasks,
        };
        (0..scheduler.tasks.len()).for_each(|job| scheduler.enrol(job));
        let mut order: Vec<usize> = (0..scheduler.tasks.len()).collect();
        order.sort_by_key(|&job| scheduler.tasks[job].before == Before::Failed);
        order
            .into_iter()
            .for_each(|job| scheduler.queue_if_ready(job));
        scheduler
    }

    fn enrol(&mut self, job: usize) {
        let task = &self.tasks[job];
        task.needs
            .iter()
            .for_each(|&need| self.jobs[need].dependants.push(job));
        let state = match task.before {
            Before::Untried | Before::Failed => State::Waiting,
            Before::Unwanted => State::Unwanted,
            Before::Done(measure) => {
                self.queue.record(task.kind, measure);
                State::Done
            }
            Before::Elsewhere => {
                self.elsewhere += 1;
                State::Elsewhere
            }
            Before::Orphaned => {
                let orphan = Running {
                    since: 0.0,
                    cards: Vec::new(),
                    share: Share::Whole,
                    resumes: true,
                };
                self.running.insert(job, orphan);
                State::Running
            }
        };
        self.jobs.push(Job {
            state,
            dependants: Vec::new(),
            failures: 0,
            losses: 0,
            alone: false,
            moved_from: None,
            cancelled: false,
        });
    }

    /// Takes in what happened at `now` seconds, and says what to do about it.
    #[must_use]
    pub fn step(&mut self, event: Event, now: f64) -> Vec<Action> {
        match event {
            Event::Tick => {}
            Event::Loads(loads) => self.pool.read(loads),
            Event::Ended(job, end) => self.ended(job, end, now),
            Event::Halt(halt) => self.escalate(halt),
            Event::Cancel(job) => self.cancel(job),
            Event::Retry(only) => only
                .map_or(0..self.jobs.len(), |job| job..job + 1)
                .for_each(|job| self.retry(job)),
            Event::AddCard(card) => self.pool.set_standing(card, Standing::InUse),
            Event::RemoveCard { card, evict } => self.remove_card(card, evict),
        }
        if self.halt.is_none() {
            self.move_victims();
            self.launch_what_fits(now);
        }
        mem::take(&mut self.actions)
    }

    /// Whether there is nothing left to launch or to wait for.
    pub fn is_over(&self) -> bool {
        self.running.is_empty() && (self.halt.is_some() || self.queue.len() + self.elsewhere == 0)
    }

    pub fn halt(&self) -> Option<Halt> {
        self.halt
    }

    pub fn standing(&self, card: usize) -> Standing {
        self.pool.standing(card)
    }

    /// Whether a fresh reading of the cards could start a job.
    pub fn wants_cards(&self) -> bool {
        self.halt.is_none() && self.queue.candidates().any(|job| self.tasks[job].gpus > 0)
    }

    /// Whether launches wait to see if the running jobs fail like all before them. So few jobs as
    /// the sample had are not worth holding back.
    pub(super) fn is_paused(&self) -> bool {
        self.queue.len() > SAMPLE && self.breakers.iter().any(Breaker::is_tripped)
    }

    fn queue_if_ready(&mut self, job: usize) {
        let task = &self.tasks[job];
        let ready = task
            .needs
            .iter()
            .all(|&need| self.jobs[need].state == State::Done);
        if ready && self.jobs[job].state == State::Waiting {
            self.jobs[job].state = State::Queued;
            self.queue.push(job, task);
        }
    }

    fn queue_again(&mut self, job: usize, notice: Option<Notice>) {
        self.jobs[job].state = State::Queued;
        self.queue.push_urgent(job);
        self.actions
            .extend(notice.filter(|_| self.halt.is_none()).map(Action::Tell));
    }

    fn ended(&mut self, job: usize, end: End, now: f64) {
        let run = self.running.remove(&job).unwrap_or_else(|| {
            self.elsewhere -= 1;
            Running {
                since: now,
                cards: Vec::new(),
                share: Share::Whole,
                resumes: true,
            }
        });
        self.pool.vacate(&run.cards, job);
        match end {
            End::Succeeded(measure) => self.succeeded(job, &run, measure),
            _ if self.jobs[job].cancelled => self.jobs[job].state = State::Failed,
            End::Failed(cause) => self.failed(job, &run, cause, now),
            End::Stopped if run.resumes || self.halt.is_some() => self.queue_again(job, None),
            // Someone else has stopped it, and would not want to see it start again.
            End::Stopped => self.jobs[job].state = State::Failed,
            End::Lost if self.jobs[job].losses < LOSSES => {
                self.jobs[job].losses += 1;
                self.queue_again(job, Some(Notice::Retrying(job)));
            }
            End::Lost => self.give_up(job, now - run.since),
            End::Taken => {
                self.jobs[job].state = State::Elsewhere;
                self.elsewhere += 1;
            }
            End::NoRoom => {
                self.pool.distrust_reading(&run.cards);
                self.queue_again(job, None);
            }
        }
    }

    fn succeeded(&mut self, job: usize, run: &Running, measure: Measure) {
        self.jobs[job].state = State::Done;
        self.queue.record(self.tasks[job].kind, measure);
        self.breakers[self.tasks[job].stage].succeeded();
        run.cards.iter().for_each(|&card| self.pool.credit(card));
        if let Some(card) = self.jobs[job].moved_from {
            self.pool.convict(card);
        }
        for dependant in mem::take(&mut self.jobs[job].dependants) {
            self.queue_if_ready(dependant);
        }
    }

    fn failed(&mut self, job: usize, run: &Running, cause: Cause, now: f64) {
        if cause == Cause::OutOfMemory && run.share != Share::Whole {
            self.jobs[job].alone = true;
            return self.queue_again(job, Some(Notice::RetryingAlone(job)));
        }
        // Neither another try nor another card would help against a changed input.
        if cause != Cause::InputChanged {
            self.jobs[job].failures += 1;
            if self.jobs[job].failures <= self.tasks[job].retries {
                return self.queue_again(job, Some(Notice::Retrying(job)));
            }
            let notice = match (self.jobs[job].moved_from, &run.cards[..]) {
                (Some(card), _) => self
                    .pool
                    .acquit(card, job)
                    .then_some(Notice::Reinstated(card)),
                (None, &[card]) => self.pool.blame(card, job).then_some(Notice::SetAside(card)),
                (None, _) => None,
            };
            self.actions.extend(notice.map(Action::Tell));
        }
        self.give_up(job, now - run.since);
    }

    fn give_up(&mut self, job: usize, seconds: f64) {
        self.jobs[job].state = State::Failed;
        if self.limits.fail_fast {
            self.escalate(Halt::FailFast);
        }
        let Task { stage, before, .. } = self.tasks[job];
        // A stage with results does not fail everywhere just because its bad jobs fail again.
        let is_done = |(task, job): (&Task, &Job)| task.stage == stage && job.state == State::Done;
        if before == Before::Failed && self.tasks.iter().zip(&self.jobs).any(is_done) {
            return;
        }
        if self.breakers[stage].failed(seconds) {
            self.draw_sample(stage);
        }
    }

    /// Moves to the front some jobs that are spread evenly over the stage, its last one included.
    fn draw_sample(&mut self, stage: usize) {
        let queued =
            |job: &usize| self.jobs[*job].state == State::Queued && self.tasks[*job].stage == stage;
        let queued: Vec<usize> = (0..self.jobs.len()).filter(queued).collect();
        let count = SAMPLE.min(queued.len());
        for job in (1..=count)
            .rev()
            .map(|part| queued[part * queued.len() / count - 1])
        {
            self.queue.remove(job, &self.tasks[job]);
            self.queue.push_urgent(job);
        }
    }

    fn move_victims(&mut self) {
        let at_the_end = self.queue.len() == 0;
        for (job, card) in self.pool.victims(at_the_end) {
            let entry = &mut self.jobs[job];
            if entry.state == State::Failed && entry.moved_from.is_none() && !entry.cancelled {
                entry.moved_from = Some(card);
                self.queue_again(job, Some(Notice::Moving(job)));
            }
        }
    }

    fn escalate(&mut self, halt: Halt) {
        if Some(halt) > self.halt && halt >= Halt::Interrupted {
            let at_once = halt == Halt::Killed;
            self.actions.extend(
                self.running
                    .keys()
                    .map(|&job| Action::Stop { job, at_once }),
            );
        }
        self.halt = self.halt.max(Some(halt));
    }

    fn cancel(&mut self, job: usize) {
        self.jobs[job].cancelled = true;
        match self.jobs[job].state {
            State::Running => self.actions.push(Action::Stop {
                job,
                at_once: false,
            }),
            State::Queued => {
                self.queue.remove(job, &self.tasks[job]);
                self.jobs[job].state = State::Failed;
            }
            State::Waiting => self.jobs[job].state = State::Failed,
            State::Elsewhere | State::Done | State::Failed | State::Unwanted => {}
        }
    }

    fn retry(&mut self, job: usize) {
        let entry = &mut self.jobs[job];
        if entry.state == State::Failed {
            (entry.state, entry.cancelled, entry.failures, entry.losses) =
                (State::Waiting, false, 0, 0);
            self.breakers[self.tasks[job].stage] = Breaker::default();
            self.queue_if_ready(job);
        }
    }

    fn remove_card(&mut self, card: usize, evict: bool) {
        self.pool.set_standing(card, Standing::Out);
        for job in self.pool.jobs_on(card).into_iter().filter(|_| evict) {
            self.running.entry(job).and_modify(|run| run.resumes = true);
            self.actions.push(Action::Stop {
                job,
                at_once: false,
            });
        }
    }

    fn launch_what_fits(&mut self, now: f64) {
        for (&job, run) in &self.running {
            self.breakers[self.tasks[job].stage].survived(now - run.since);
        }
        if self.is_paused() {
            if self.running.is_empty() {
                self.escalate(Halt::Hopeless);
            }
            return;
        }
        let mut launched = Vec::new();
        while let Some((job, cards, share)) = self.next() {
            self.queue.remove(job, &self.tasks[job]);
            self.pool.occupy(&cards, job, share);
            self.jobs[job].state = State::Running;
            self.running.insert(
                job,
                Running {
                    since: now,
                    cards: cards.clone(),
                    share,
                    resumes: false,
                },
            );
            launched.push((job, cards, share));
        }
        let threads = (self.limits.cores / self.running.len().max(1)).max(1);
        let launches = launched.into_iter().map(|(job, cards, share)| Launch {
            job,
            cards,
            share,
            threads,
        });
        self.actions.extend(launches.map(Action::Launch));
    }

    /// The best job that can start now, and where.
    fn next(&self) -> Option<(usize, Vec<usize>, Share)> {
        if self
            .limits
            .jobs
            .is_some_and(|limit| self.running.len() >= limit)
        {
            return None;
        }
        let on_cpu = self
            .running
            .keys()
            .filter(|&&job| self.tasks[job].gpus == 0)
            .count();
        let core_is_free = self.limits.jobs.is_some() || on_cpu < self.limits.cores;
        self.queue.candidates().find_map(|job| {
            let (gpus, moved) = (self.tasks[job].gpus, self.jobs[job].moved_from.is_some());
            if gpus == 0 {
                return core_is_free.then(|| (job, Vec::new(), Share::Whole));
            }
            let share = self.share(job);
            Some((job, self.pool.find(gpus as usize, share, moved)?, share))
        })
    }

    fn share(&self, job: usize) -> Share {
        let task = &self.tasks[job];
        let bytes = match task.memory {
            _ if self.jobs[job].alone => None,
            Memory::Whole => None,
            Memory::Declared(bytes) => Some(bytes),
            Memory::Measured => (self.queue.gpu_memory(task.kind))
                .map(|peak| peak + peak / 4 + MEMORY_MARGIN)
                .filter(|&bytes| {
                    self.pool
                        .smallest()
                        .is_some_and(|memory| bytes <= memory / 2)
                }),
        };
        bytes.map_or(Share::Whole, Share::Bytes)
    }
}
