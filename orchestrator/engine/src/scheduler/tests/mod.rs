//! Feeds events to the scheduler, with no process and no clock.

mod basics;
mod invariants;
mod pool;

use std::collections::{HashMap, VecDeque};

use launch::{GpuUsage, MemoryRequest};
use store::FailureCause;

use super::*;

const GIB: u64 = 1 << 30;
const CORES: usize = 4;
const MEMORY: u64 = 16 * GIB;
const SUCCESS: JobEnd = JobEnd::Succeeded(JobStats {
    seconds: 1.0,
    gpu_memory: None,
});
const FAILURE: JobEnd = JobEnd::Failed(FailureCause::Error);

/// `count` independent jobs with `gpus` GPUs each, and each in a group of its own.
fn jobs(count: usize, gpus: u32) -> Vec<JobSpec> {
    let job = |group| JobSpec {
        needs: Vec::new(),
        stage: 0,
        group,
        cost: 1.0,
        resources: JobResources {
            gpus,
            gpu_memory: GpuMemory::Measured,
            ..JobResources::default()
        },
        retries: 0,
        initial: InitialState::Pending,
    };
    (0..count).map(job).collect()
}

/// A [`Launch`] with plain numbers for the indices.
#[derive(Clone, Debug)]
struct Started {
    job: usize,
    gpus: Vec<usize>,
    gpu_memory: MemoryRequest,
    threads: usize,
}

/// Stands in for the coordinator. Its readings of the GPUs never show the sweep's own jobs.
struct Harness {
    scheduler: Scheduler,
    reading: Vec<Option<GpuUsage>>,
    now: f64,
    running: VecDeque<Started>,
    launched: Vec<Started>,
    other_actions: Vec<Action>,
}

impl Harness {
    /// Starts a sweep on `gpus` empty GPUs of 24 GiB.
    fn start(jobs: Vec<JobSpec>, gpus: usize, max_jobs: Option<usize>) -> Self {
        Self::on(jobs, &vec![(24, 0); gpus], max_jobs)
    }

    /// Starts a sweep on GPUs that are each given by their GiB and the GiB that other programs use.
    fn on(jobs: Vec<JobSpec>, gpus: &[(u64, u64)], max_jobs: Option<usize>) -> Self {
        let usage = |&(memory, foreign): &(u64, u64)| {
            Some(GpuUsage {
                memory: Some(memory * GIB),
                foreign: foreign * GIB,
                ..GpuUsage::default()
            })
        };
        let limits = Limits {
            jobs: max_jobs,
            cores: CORES,
            memory: Some(MEMORY),
            fail_fast: false,
        };
        let mut harness = Self {
            scheduler: Scheduler::new(&vec![GpuState::Active; gpus.len()], limits),
            reading: gpus.iter().map(usage).collect(),
            now: 0.0,
            running: VecDeque::new(),
            launched: Vec::new(),
            other_actions: Vec::new(),
        };
        harness.add(jobs);
        harness
    }

    fn add(&mut self, jobs: Vec<JobSpec>) {
        self.scheduler.add_jobs(jobs, self.now);
        self.send(Event::Tick);
    }

    /// Sends an event, followed by a reading of the GPUs.
    fn send(&mut self, event: Event) {
        for event in [event, Event::GpuUsage(self.reading.clone())] {
            for action in self.scheduler.step(event, self.now) {
                let Action::Launch(launch) = action else {
                    self.other_actions.push(action);
                    continue;
                };
                let started = Started {
                    job: launch.job.0,
                    gpus: launch.gpus.iter().map(|gpu| gpu.0).collect(),
                    gpu_memory: launch.gpu_memory,
                    threads: launch.threads,
                };
                self.launched.push(started.clone());
                self.running.push_back(started);
            }
        }
    }

    fn advance(&mut self, seconds: f64) {
        self.now += seconds;
        self.send(Event::Tick);
    }

    fn end(&mut self, job: usize, end: JobEnd) {
        self.running.retain(|launch| launch.job != job);
        self.send(Event::Ended(JobIndex(job), end));
    }

    /// Ends the running jobs, oldest first, until none is left.
    fn end_all(&mut self, end: impl Fn(&Started) -> JobEnd) {
        while let Some(launch) = self.running.front().cloned() {
            self.end(launch.job, end(&launch));
        }
    }

    /// Like [`Self::end_all`], and asserts that the sweep is over.
    fn run_to_end(&mut self, end: impl Fn(&Started) -> JobEnd) -> SweepProgress {
        self.end_all(end);
        assert!(self.scheduler.is_idle());
        self.progress()
    }

    fn progress(&self) -> SweepProgress {
        self.scheduler.progress(self.now, &HashMap::new())
    }

    /// The jobs in the order of their launches.
    fn order(&self) -> Vec<usize> {
        self.launched.iter().map(|launch| launch.job).collect()
    }

    fn running_jobs(&self) -> Vec<usize> {
        self.running.iter().map(|launch| launch.job).collect()
    }

    fn notices(&self) -> Vec<Notice> {
        let notices = self.other_actions.iter().filter_map(|action| match action {
            Action::Notify(notice) => Some(notice.clone()),
            _ => None,
        });
        notices.collect()
    }
}
