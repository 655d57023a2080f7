//! What follows from a job's end: its dependants, another try, or the blame.

use std::mem;

use launch::Share;
use store::Cause;

use super::breaker::SAMPLE;
use super::state::{Job, Running, Scheduler, State};
use super::{Action, Before, End, Halt, Measure, Notice, Task};

/// How often a job is started again after its runner was killed.
const LOSSES: u32 = 3;

impl Scheduler {
    pub(super) fn ended(&mut self, job: usize, end: End, now: f64) {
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
            End::Suspended => self.queue_again(job, None),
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
        // Neither another try nor another card would help against a changed input or a wrong recipe.
        if !matches!(cause, Cause::InputChanged | Cause::UnusedParameter) {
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

    pub(super) fn move_victims(&mut self) {
        let at_the_end = self.queue.len() == 0;
        for (job, card) in self.pool.victims(at_the_end) {
            let entry = &mut self.jobs[job];
            if entry.state == State::Failed && entry.moved_from.is_none() && !entry.cancelled {
                entry.moved_from = Some(card);
                self.queue_again(job, Some(Notice::Moving(job)));
            }
        }
    }
}
