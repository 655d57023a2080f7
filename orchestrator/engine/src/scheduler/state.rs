//! The scheduler's state, and how events change it.

use std::collections::BTreeMap;
use std::mem;

use launch::Share;

use super::breaker::{Breaker, SAMPLE};
use super::pool::Pool;
use super::queue::Queue;
use super::{Action, Before, Event, Halt, Limits, Notice, Standing, Task};

/// Without `--jobs`, no more than this many jobs share a card: beyond it they only slow each other.
const JOBS_PER_CARD: usize = 8;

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
    pub dependants: Vec<usize>,
    pub failures: u32,
    pub losses: u32,
    /// It has run out of memory beside others.
    pub alone: bool,
    /// The suspect card that it died on.
    pub moved_from: Option<usize>,
    pub cancelled: bool,
}

#[derive(Debug)]
pub(super) struct Running {
    pub since: f64,
    pub cards: Vec<usize>,
    pub share: Share,
    /// It was stopped to free its card, or has no runner of ours: either way it is to run again.
    pub resumes: bool,
}

/// The state of one sweep's jobs and cards.
#[derive(Debug)]
pub struct Scheduler {
    pub(super) tasks: Vec<Task>,
    pub(super) jobs: Vec<Job>,
    pub(super) running: BTreeMap<usize, Running>,
    pub(super) queue: Queue,
    pub(super) limits: Limits,
    pub(super) elsewhere: usize,
    pub(super) pool: Pool,
    pub(super) breakers: Vec<Breaker>,
    pub(super) halt: Option<Halt>,
    pub(super) actions: Vec<Action>,
}

impl Scheduler {
    /// A scheduler at time 0. It launches nothing until its first event.
    pub fn new(tasks: Vec<Task>, cards: &[Standing], limits: Limits) -> Self {
        let demands = tasks.iter().map(Task::demand).collect();
        let stages = tasks.iter().map(|task| task.stage + 1).max().unwrap_or(0);
        let mut scheduler = Self {
            jobs: Vec::with_capacity(tasks.len()),
            running: BTreeMap::new(),
            queue: Queue::new(&tasks),
            limits,
            elsewhere: 0,
            pool: Pool::new(cards, demands, limits.jobs.unwrap_or(JOBS_PER_CARD)),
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
            Before::GivenUp => State::Failed,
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

    pub(super) fn queue_if_ready(&mut self, job: usize) {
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

    pub(super) fn queue_again(&mut self, job: usize, notice: Option<Notice>) {
        self.jobs[job].state = State::Queued;
        self.queue.push_urgent(job);
        self.actions
            .extend(notice.filter(|_| self.halt.is_none()).map(Action::Tell));
    }

    pub(super) fn escalate(&mut self, halt: Halt) {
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
}
