//! How far a sweep has got, and how long it will take.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::state::{Scheduler, State};

/// The jobs of a sweep, counted by where they stand.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outlook {
    pub done: usize,
    pub running: usize,
    /// Failed for good, or cancelled.
    pub failed: usize,
    /// They need a job that has failed.
    pub blocked: usize,
    /// Why the others have not started, and how many of them.
    pub waiting: Vec<(Wait, usize)>,
    pub seconds_left: Option<f64>,
}

/// What a job waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wait {
    Dependency,
    OtherSweep,
    Slot,
    Card,
    Slurm,
    /// The running jobs must first show that not everything fails.
    Proof,
    /// The sweep is stopping.
    NextTime,
}

impl Outlook {
    /// All the jobs that this sweep is to see done.
    pub fn total(&self) -> usize {
        let waiting: usize = self.waiting.iter().map(|(_, count)| count).sum();
        self.done + self.running + self.failed + self.blocked + waiting
    }
}

impl Scheduler {
    /// `reported` holds the seconds that running jobs say they still need.
    pub fn outlook(&self, now: f64, reported: &HashMap<usize, f64>) -> Outlook {
        let mut outlook = Outlook::default();
        let mut hopeless = vec![false; self.jobs.len()];
        let mut to_come = Vec::new();
        for (index, (job, task)) in self.jobs.iter().zip(&self.tasks).enumerate() {
            let blocked =
                job.state == State::Waiting && task.needs.iter().any(|&need| hopeless[need]);
            hopeless[index] = blocked || job.state == State::Failed;
            match job.state {
                _ if blocked => outlook.blocked += 1,
                State::Done => outlook.done += 1,
                State::Running => outlook.running += 1,
                State::Failed => outlook.failed += 1,
                State::Unwanted => {}
                State::Waiting | State::Queued | State::Elsewhere => {
                    to_come.push(index);
                    let wait = self.wait_of(index);
                    match outlook.waiting.iter_mut().find(|(known, _)| *known == wait) {
                        Some((_, count)) => *count += 1,
                        None => outlook.waiting.push((wait, 1)),
                    }
                }
            }
        }
        outlook.seconds_left = self.seconds_left(&to_come, now, reported);
        outlook
    }

    /// What a running job still needs, if it takes as long as others of its kind and is not late.
    pub fn job_left(&self, job: usize, now: f64) -> Option<f64> {
        let spent = now - self.running.get(&job)?.since;
        Some(self.queue.seconds(self.tasks[job].kind)? - spent).filter(|left| *left > 0.0)
    }

    fn wait_of(&self, job: usize) -> Wait {
        let full = self
            .limits
            .jobs
            .is_some_and(|limit| self.running.len() >= limit);
        match self.jobs[job].state {
            State::Elsewhere => Wait::OtherSweep,
            _ if self.halt().is_some() => Wait::NextTime,
            State::Waiting => Wait::Dependency,
            _ if self.is_paused() => Wait::Proof,
            _ if full || self.tasks[job].gpus == 0 => Wait::Slot,
            _ => Wait::Card,
        }
    }

    /// A job takes as long as others of its kind or, failing that, as its cost says at the rate
    /// measured on its stage. With no rate for most of the work, there is no answer.
    fn seconds_left(
        &self,
        to_come: &[usize],
        now: f64,
        reported: &HashMap<usize, f64>,
    ) -> Option<f64> {
        let mut projected = HashMap::new();
        for (job, run) in &self.running {
            if let Some(left) = reported.get(job) {
                projected.insert(self.tasks[*job].kind, now - run.since + left);
            }
        }
        let known = |kind| {
            self.queue
                .seconds(kind)
                .or_else(|| projected.get(&kind).copied())
        };
        let mut rates = vec![(0.0, 0.0); self.tasks.iter().map(|task| task.stage + 1).max()?];
        for task in &self.tasks {
            if let Some(seconds) = known(task.kind) {
                rates[task.stage] = (
                    rates[task.stage].0 + seconds,
                    rates[task.stage].1 + task.cost,
                );
            }
        }
        let (mut work, mut longest, mut unknown_cost, mut known_cost) = (0.0, 0.0_f64, 0.0, 0.0);
        for &job in to_come.iter().chain(self.running.keys()) {
            let task = &self.tasks[job];
            let (seconds, cost) = rates[task.stage];
            let whole = known(task.kind).or((cost > 0.0).then(|| seconds / cost * task.cost));
            let spent = self.running.get(&job).map_or(0.0, |run| now - run.since);
            match reported
                .get(&job)
                .copied()
                .or(whole.map(|whole| (whole - spent).max(0.0)))
            {
                Some(left) => {
                    (work, longest, known_cost) =
                        (work + left, longest.max(left), known_cost + task.cost)
                }
                None => unknown_cost += task.cost,
            }
        }
        let at_once = self.running.len();
        (at_once > 0 && unknown_cost < known_cost).then(|| longest.max(work / at_once as f64))
    }
}
