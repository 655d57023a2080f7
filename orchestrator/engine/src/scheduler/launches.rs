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
        for (job, cards, share) in launched {
            let threads = self.threads(job);
            self.actions.push(Action::Launch(Launch {
                job,
                cards,
                share,
                threads,
            }));
        }
    }

    /// A running job's share of the cores.
    fn threads(&self, job: usize) -> usize {
        let (task, cores) = (&self.tasks[job], self.limits.cores);
        let even_share = cores / self.running.len();
        let threads = if task.gpus > 0 {
            even_share.max(task.min_threads).min(cores)
        } else {
            even_share.min(self.cores_for_cpu_jobs() / self.running_on_cpu())
        };
        threads.max(1)
    }

    fn running_on_cpu(&self) -> usize {
        let running = self.running.keys();
        running.filter(|&&job| self.tasks[job].gpus == 0).count()
    }

    /// The cores that GPU jobs leave, and at least one. A GPU job that waits only for the first
    /// reading of a card counts too, or CPU jobs would take every core before it starts.
    fn cores_for_cpu_jobs(&self) -> usize {
        let gpu_threads = |job: usize| {
            let task = &self.tasks[job];
            (task.gpus > 0).then_some(task.min_threads)
        };
        let running: usize = self.running.keys().copied().filter_map(gpu_threads).sum();
        let next = self.queue.candidates().find_map(gpu_threads).unwrap_or(0);
        let reserved = running + next * self.pool.unread();
        self.limits.cores.saturating_sub(reserved).max(1)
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
        let core_is_free =
            self.limits.jobs.is_some() || self.running_on_cpu() < self.cores_for_cpu_jobs();
        self.queue.candidates().find_map(|job| {
            let (gpus, moved) = (self.tasks[job].gpus, self.jobs[job].moved_from.is_some());
            if gpus == 0 {
                return core_is_free.then(|| (job, Vec::new(), Share::Whole));
            }
            let share = self.share(job);
            Some((
                job,
                self.pool.find(&self.tasks[job].demand(), share, moved)?,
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
