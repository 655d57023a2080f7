//! Which queued jobs start now, where, and with how much.

use launch::Share;

use super::state::{Running, Scheduler, State};
use super::{Action, Halt, Launch, Memory};

/// Memory is sampled, so a peak can be missed. A measured job is promised a quarter and this more.
const MEMORY_MARGIN: u64 = 256 << 20;

impl Scheduler {
    pub(super) fn launch_what_fits(&mut self, now: f64) {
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
            Some((
                job,
                self.pool.find(self.tasks[job].demand(), share, moved)?,
                share,
            ))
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
