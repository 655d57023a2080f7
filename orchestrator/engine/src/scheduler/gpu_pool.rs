//! The GPUs of a sweep: which are usable, which have room, and which are quarantined.

use itertools::Itertools;
use launch::{ExclusiveMode, GpuUsage, MemoryRequest};
use serde::{Deserialize, Serialize};

use super::gpu_failures::GpuFailures;
use super::queue::Demand;
use super::{GpuMemory, JobIndex, JobResources, Notice, Shortage, Unusable};

/// A GPU counts as lost when it has not answered for this many seconds.
const LOST_AFTER_SECONDS: f64 = 2.0;
/// Jobs wait this many seconds for a GPU that does not answer, as during a reset.
const RECOVERY_TIMEOUT_SECONDS: f64 = 60.0;
/// After a failure, the sweep waits this many seconds for a reading of the job's GPUs.
const READING_TIMEOUT_SECONDS: f64 = 15.0;
/// At most this many sets of GPUs are considered for one job.
const MAX_SETS: usize = 100;

/// The position of a GPU in the list that the scheduler was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GpuIndex(pub usize);

/// Whether a GPU is given jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GpuState {
    /// The GPU is given jobs.
    #[serde(rename = "in_use")]
    Active,
    /// Jobs keep failing on the GPU. It is given only the jobs that the other GPUs could never run.
    #[serde(rename = "set_aside")]
    Quarantined,
    /// The user has not chosen the GPU, or has removed it.
    #[serde(rename = "out")]
    Removed,
}

/// What the pool knows about one GPU.
#[derive(Debug)]
struct Slot {
    state: GpuState,
    /// Whether the user has changed the state during the sweep.
    set_by_user: bool,
    /// The GPUs that were left when this GPU was quarantined.
    substitutes: Vec<GpuIndex>,
    /// The GPU's bytes, once a reading has given them.
    memory: Option<u64>,
    /// The last reading, plus this sweep's launches since then.
    usage: Option<GpuUsage>,
    /// Whether a job has left the GPU since the last reading. No job starts before the next one.
    is_stale: bool,
    /// When a job last left the GPU.
    vacated: f64,
    /// The bytes that other processes used when the GPU was last seen without a job.
    idle_foreign: u64,
    /// The time of the first reading in the current run of failed readings.
    silent_since: Option<f64>,
    is_lost: bool,
    /// This sweep's jobs. A reading may be older than their reservations.
    jobs: Vec<(JobIndex, MemoryRequest)>,
}

impl Slot {
    fn new(state: GpuState) -> Self {
        Self {
            state,
            set_by_user: false,
            substitutes: Vec::new(),
            memory: None,
            usage: None,
            is_stale: true,
            vacated: 0.0,
            idle_foreign: 0,
            silent_since: None,
            is_lost: false,
            jobs: Vec::new(),
        }
    }

    /// Whether the GPU is active and answered the last reading.
    fn is_online(&self) -> bool {
        self.state == GpuState::Active && self.silent_since.is_none()
    }

    /// Whether a job could start on the GPU now.
    fn admits(&self, request: MemoryRequest) -> bool {
        let Some(usage) = self.usage.filter(|_| !self.is_stale) else {
            return false;
        };
        let mut own_usage = usage.without_jobs();
        for &(_, reserved) in &self.jobs {
            own_usage.add(reserved);
        }
        !usage.held_for_other_sweep && usage.admits(request) && own_usage.admits(request)
    }

    /// Whether a job could start on the GPU once the jobs of all sweeps have left it.
    fn admits_when_drained(&self, request: MemoryRequest) -> bool {
        self.usage.is_some_and(|usage| {
            let mut drained = usage.without_jobs();
            // Where the driver cannot attribute memory to processes, a job's memory reads as foreign.
            drained.foreign = usage.foreign.min(self.idle_foreign);
            if usage.jobs > 0 {
                drained.exclusive = usage.exclusive.map(|_| ExclusiveMode::Free);
            }
            drained.admits(request)
        })
    }
}

/// The state and usage of all GPUs.
#[derive(Debug)]
pub(super) struct GpuPool {
    /// The time of the scheduler's current step.
    pub now: f64,
    slots: Vec<Slot>,
    failures: GpuFailures,
    max_jobs_per_gpu: usize,
}

impl GpuPool {
    pub fn new(states: &[GpuState], max_jobs_per_gpu: usize) -> Self {
        Self {
            now: 0.0,
            slots: states.iter().copied().map(Slot::new).collect(),
            failures: GpuFailures::new(states.len()),
            max_jobs_per_gpu,
        }
    }

    fn all(&self) -> impl Iterator<Item = GpuIndex> + use<> {
        (0..self.slots.len()).map(GpuIndex)
    }

    pub fn state(&self, gpu: GpuIndex) -> GpuState {
        self.slots[gpu.0].state
    }

    /// Adds or removes a GPU at the user's request, and forgets the failures on it.
    pub fn set_state(&mut self, gpu: GpuIndex, state: GpuState) {
        self.slots[gpu.0].state = state;
        self.slots[gpu.0].set_by_user = true;
        self.failures.clear_failures(gpu);
    }

    pub fn usage(&self, gpu: GpuIndex) -> Option<GpuUsage> {
        self.slots[gpu.0].usage
    }

    /// The time stamp of the newest reservation, by any sweep, on any GPU.
    pub fn newest_reservation(&self) -> Option<u64> {
        let stamps = self.slots.iter();
        stamps
            .filter_map(|slot| slot.usage?.newest_reservation)
            .max()
    }

    /// This sweep's jobs on a GPU.
    pub fn jobs_on(&self, gpu: GpuIndex) -> impl Iterator<Item = JobIndex> {
        self.slots[gpu.0].jobs.iter().map(|&(job, _)| job)
    }

    /// Stores a reading of all GPUs, and reports those that were lost or have recovered.
    pub fn update(&mut self, reading: Vec<Option<GpuUsage>>) -> Vec<Notice> {
        let mut notices = Vec::new();
        for (gpu, usage) in self.all().zip(reading) {
            let slot = &mut self.slots[gpu.0];
            slot.usage = usage;
            slot.is_stale = false;
            if let Some(usage) = usage {
                slot.memory = usage.memory;
                slot.silent_since = None;
                if usage.jobs == 0 {
                    slot.idle_foreign = usage.foreign;
                }
            } else {
                slot.silent_since.get_or_insert(self.now);
            }
            // A GPU on which a job has just failed is named at once, since the sweep may end soon.
            let is_lost = slot.silent_since.is_some_and(|since| {
                slot.is_lost
                    || self.failures.count(gpu) > 0
                    || self.now - since >= LOST_AFTER_SECONDS
            });
            if is_lost != slot.is_lost && slot.state != GpuState::Removed {
                notices.push(if is_lost {
                    Notice::GpuLost(gpu)
                } else {
                    Notice::GpuRecovered(gpu)
                });
            }
            slot.is_lost = is_lost;
        }
        notices
    }

    pub fn occupy(&mut self, gpus: &[GpuIndex], job: JobIndex, request: MemoryRequest) {
        for gpu in gpus {
            let slot = &mut self.slots[gpu.0];
            slot.jobs.push((job, request));
            if let Some(usage) = &mut slot.usage {
                usage.add(request);
            }
        }
    }

    pub fn vacate(&mut self, gpus: &[GpuIndex], job: JobIndex) {
        for gpu in gpus {
            let slot = &mut self.slots[gpu.0];
            slot.jobs.retain(|&(other, _)| other != job);
            slot.is_stale = true;
            slot.vacated = self.now;
        }
    }

    /// The memory of the smallest active GPU.
    pub fn smallest_memory(&self) -> Option<u64> {
        let slots = self.slots.iter();
        let active = slots.filter(|slot| slot.state == GpuState::Active);
        active.filter_map(|slot| slot.memory).min()
    }

    /// The number of GPUs that have no job and wait only for a reading to get one.
    pub fn awaiting_reading(&self) -> usize {
        let waits = |slot: &&Slot| slot.is_online() && slot.is_stale && slot.jobs.is_empty();
        self.slots.iter().filter(waits).count()
    }

    // Which GPUs a job can use, however empty they are.

    /// Whether the GPU's model and size suit the job.
    fn suits(&self, gpu: GpuIndex, job: &JobResources) -> bool {
        let is_large_enough = match (job.gpu_memory, self.slots[gpu.0].memory) {
            (GpuMemory::Declared(bytes), Some(memory)) => bytes <= memory,
            _ => true,
        };
        is_large_enough && !job.excluded_gpus.contains(&gpu)
    }

    fn why_unusable(&self, gpu: GpuIndex, job: &JobResources) -> Option<Unusable> {
        let slot = &self.slots[gpu.0];
        let substitutes = slot.substitutes.iter();
        match slot.state {
            _ if !self.suits(gpu, job) => Some(Unusable::Unsuitable),
            GpuState::Removed => Some(Unusable::Removed),
            _ if slot.is_lost => Some(Unusable::Lost),
            GpuState::Active => None,
            GpuState::Quarantined => {
                let suitable = substitutes.filter(|&&other| self.suits(other, job));
                (suitable.count() >= job.gpus as usize).then_some(Unusable::Quarantined)
            }
        }
    }

    fn usable(&self, job: &JobResources) -> impl Iterator<Item = GpuIndex> {
        self.all()
            .filter(move |&gpu| self.why_unusable(gpu, job).is_none())
    }

    /// Explains why the job has too few usable GPUs, if it has.
    pub fn shortage(&self, job: &JobResources) -> Option<Shortage> {
        let needed = job.gpus as usize;
        let available = self.usable(job).count();
        let reason = |gpu| Some((gpu, self.why_unusable(gpu, job)?));
        (available < needed).then(|| Shortage::Gpus {
            needed,
            available,
            unusable: self.all().filter_map(reason).collect(),
        })
    }

    /// Whether a shortage of GPUs for the job is worth waiting out: a lost GPU may still recover,
    /// and a user who has removed a GPU may be about to add another.
    pub fn shortage_may_end(&self, job: &JobResources) -> bool {
        let may_serve = |&gpu: &GpuIndex| {
            let slot = &self.slots[gpu.0];
            match self.why_unusable(gpu, job) {
                None => true,
                Some(Unusable::Removed) => slot.set_by_user,
                Some(Unusable::Lost) => slot
                    .silent_since
                    .is_some_and(|since| self.now - since < RECOVERY_TIMEOUT_SECONDS),
                Some(Unusable::Unsuitable | Unusable::Quarantined) => false,
            }
        };
        self.all().filter(may_serve).count() >= job.gpus as usize
    }

    /// Whether the GPU is known to work.
    fn is_trusted(&self, gpu: GpuIndex) -> bool {
        self.slots[gpu.0].is_online()
            && self.failures.has_succeeded(gpu)
            && !self.failures.is_suspect(gpu)
    }

    /// Whether enough trusted GPUs suit the job.
    pub fn has_trusted_gpus_for(&self, job: &JobResources) -> bool {
        self.usable(job).filter(|&gpu| self.is_trusted(gpu)).count() >= job.gpus as usize
    }

    /// Whether the sweep can count on the GPU. An active GPU on which the sweep has never had a
    /// job may be filled by another user.
    fn is_dependable(&self, gpu: GpuIndex) -> bool {
        let slot = &self.slots[gpu.0];
        slot.is_online() && (self.failures.has_succeeded(gpu) || !slot.jobs.is_empty())
    }

    // Placement.

    /// The usable GPUs, narrowed to the trusted ones for a job that failed on a suspect GPU.
    fn eligible(&self, demand: &Demand) -> Vec<GpuIndex> {
        let job = &demand.resources;
        let trusted_only = demand.retry_mode.trusted_gpus && self.has_trusted_gpus_for(job);
        self.usable(job)
            .filter(|&gpu| !trusted_only || self.is_trusted(gpu))
            .collect()
    }

    /// Finds GPUs on which the job can start now, leaving out those in `held`.
    pub fn find_free(
        &self,
        demand: &Demand,
        request: MemoryRequest,
        held: &[GpuIndex],
    ) -> Option<Vec<GpuIndex>> {
        let mut free = self.eligible(demand);
        free.retain(|gpu| {
            let slot = &self.slots[gpu.0];
            slot.jobs.len() < self.max_jobs_per_gpu && slot.admits(request) && !held.contains(gpu)
        });
        free.sort_by_key(|&gpu| {
            let jobs = self.usage(gpu).map(|usage| usage.jobs);
            (jobs, self.failures.count(gpu))
        });
        let probe = self.probe(demand, &free);
        let mut chosen = probe.or_else(|| self.take_first(demand, free))?;
        chosen.sort_unstable();
        Some(chosen)
    }

    /// The GPUs on which the job could start once the jobs of all sweeps have left them.
    pub fn drainable(&self, demand: &Demand, request: MemoryRequest) -> Vec<GpuIndex> {
        let mut gpus = self.eligible(demand);
        gpus.retain(|gpu| self.slots[gpu.0].admits_when_drained(request));
        gpus
    }

    /// Takes as many of `gpus` as the job needs, in order. In place of a set on which jobs keep
    /// failing, the job gets the set that is least like the failed ones. If `gpus` has no such set,
    /// the job waits for other GPUs until the back-off ends.
    pub fn take_first(&self, demand: &Demand, gpus: Vec<GpuIndex>) -> Option<Vec<GpuIndex>> {
        let needed = demand.resources.gpus as usize;
        let mut sets = gpus
            .iter()
            .copied()
            .combinations(needed)
            .update(|set| set.sort_unstable());
        let first = sets.next()?;
        if !self.failures.is_avoided(&first) {
            return Some(first);
        }
        let untried = sets
            .take(MAX_SETS)
            .filter(|set| !self.failures.is_avoided(set));
        let best = untried.min_by_key(|set| self.failures.overlap(set));
        let may_become_free = |gpu: GpuIndex| {
            !gpus.contains(&gpu) && (self.is_dependable(gpu) || self.slots[gpu.0].is_stale)
        };
        let waits = first
            .iter()
            .all(|&gpu| self.failures.is_backing_off(gpu, self.now))
            && self.eligible(demand).into_iter().any(may_become_free);
        best.or((!waits).then_some(first))
    }

    /// For a job with several GPUs, combines one free GPU that has failures with trusted GPUs that
    /// have none. The job's outcome then either clears that GPU or points to it.
    fn probe(&self, demand: &Demand, free: &[GpuIndex]) -> Option<Vec<GpuIndex>> {
        let needed = demand.resources.gpus as usize;
        if needed < 2 || demand.retry_mode.trusted_gpus {
            return None;
        }
        let has_failures = |gpu| self.failures.count(gpu) > 0;
        let tested = free.iter().copied().rfind(|&gpu| has_failures(gpu))?;
        let sound = |&gpu: &GpuIndex| self.is_trusted(gpu) && !has_failures(gpu);
        let partners = free.iter().copied().filter(sound).take(needed - 1);
        let gpus: Vec<_> = partners.chain([tested]).collect();
        (gpus.len() == needed).then_some(gpus)
    }

    // Quarantine.

    pub fn record_success(&mut self, gpus: &[GpuIndex]) {
        for &gpu in gpus {
            self.failures.record_success(gpu);
            // A quarantined GPU keeps its failures, whose retries decide whether it comes back.
            if self.state(gpu) != GpuState::Quarantined {
                self.failures.clear_failures(gpu);
            }
        }
    }

    /// Counts a job's failure, after `seconds`, against each of its GPUs that a retry could avoid.
    pub fn record_failure(
        &mut self,
        job: JobIndex,
        resources: &JobResources,
        gpus: &[GpuIndex],
        seconds: f64,
    ) {
        for &gpu in gpus {
            let others = self.usable(resources).filter(|&other| other != gpu);
            if others.count() >= gpus.len() {
                self.failures.record_failure(gpu, job, gpus);
                self.failures.back_off(gpu, seconds, self.now);
            }
        }
    }

    /// Stops counting a job's failure against any GPU, because the job has failed on other GPUs
    /// too. Returns the quarantined GPUs that this reinstates, since no failure is left on them.
    pub fn clear_failure(&mut self, job: JobIndex) -> Vec<GpuIndex> {
        let mut reinstated = Vec::new();
        for gpu in self.all() {
            if self.failures.clear_failure(gpu, job)
                && self.failures.count(gpu) == 0
                && self.state(gpu) == GpuState::Quarantined
            {
                self.slots[gpu.0].state = GpuState::Active;
                reinstated.push(gpu);
            }
        }
        reinstated
    }

    /// Whether a reading is due that may show that a job has failed because its GPU was lost.
    pub fn awaits_reading_after_failure(&self) -> bool {
        self.all().zip(&self.slots).any(|(gpu, slot)| {
            slot.is_stale
                && self.failures.count(gpu) > 0
                && self.now - slot.vacated < READING_TIMEOUT_SECONDS
        })
    }

    /// Forgets the failures on the GPUs that a fresh reading shows to be trusted, or with
    /// `include_untrusted` on all GPUs, so that those jobs are not retried on another GPU.
    pub fn settle_failures(&mut self, include_untrusted: bool) {
        for gpu in self.all() {
            if include_untrusted || self.is_trusted(gpu) && !self.slots[gpu.0].is_stale {
                self.failures.clear_failures(gpu);
            }
        }
    }

    /// Quarantines and returns the GPUs that the failures single out, as long as another remains.
    pub fn quarantine_faulty(&mut self) -> Vec<GpuIndex> {
        let mut quarantined = Vec::new();
        for gpu in self.all() {
            if self.state(gpu) != GpuState::Active || !self.failures.is_singled_out(gpu) {
                continue;
            }
            let is_other = |&other: &GpuIndex| other != gpu && self.slots[other.0].is_online();
            let others: Vec<_> = self.all().filter(is_other).collect();
            if others.iter().any(|&other| self.is_dependable(other)) {
                self.slots[gpu.0].state = GpuState::Quarantined;
                self.slots[gpu.0].substitutes = others;
                quarantined.push(gpu);
            }
        }
        quarantined
    }

    /// Whether the job's failure counts against a GPU.
    pub fn has_failure_of(&self, job: JobIndex) -> bool {
        self.failures.has_failure_of(job)
    }

    /// The failed jobs whose GPU may be at fault, because it is quarantined or does not answer.
    /// With `include_untrusted`, any GPU that is not known to work may be.
    pub fn jobs_to_retry(&self, include_untrusted: bool) -> Vec<JobIndex> {
        let may_be_faulty = |&gpu: &GpuIndex| {
            !self.slots[gpu.0].is_online() || include_untrusted && !self.is_trusted(gpu)
        };
        let gpus = self.all().filter(may_be_faulty);
        gpus.flat_map(|gpu| self.failures.failed_jobs(gpu))
            .collect()
    }
}
