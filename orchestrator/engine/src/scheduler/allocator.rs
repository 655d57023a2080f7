//! Gives cores, memory and GPUs to queued jobs.
//!
//! When the best job in the queue does not fit, smaller jobs may overtake it (backfilling). To keep
//! them from doing so for ever, the overtaken job becomes a [`Waiter`]:
//!
//! 1. As long as the waiter is blocked by jobs that were running when its wait began, any job that
//!    fits may start. The resources would otherwise be idle.
//! 2. Once only later jobs are in its way, the resources that it needs are held for it, and drain.
//!
//! The rule needs no estimate of running times, and applies to the GPU jobs of other sweeps too:
//! the coordinator publishes the [`GpuHold`] next to the GPU reservations.

use std::collections::BTreeMap;

use launch::MemoryRequest;

use super::gpu_pool::GpuPool;
use super::host::HostLoad;
use super::queue::{Candidate, Demand};
use super::{GpuIndex, GpuMemory, GpuState, JobIndex, JobResources, Limits, Shortage, WaitReason};

/// Without `--jobs`, at most this many jobs share a GPU. More would only slow each other down.
const MAX_JOBS_PER_GPU: usize = 8;
/// GPU memory is sampled, so a peak can be missed. A job reserves its group's measured peak, plus a
/// quarter, plus this many bytes.
const MEMORY_MARGIN: u64 = 256 << 20;

/// The GPUs on which no other job may start, because they are being drained for a waiting job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuHold {
    /// Differs from one waiting job to the next.
    pub id: u64,
    /// The held GPUs, if any.
    pub gpus: Vec<GpuIndex>,
}

/// The resources of a job that can start.
#[derive(Clone, Debug)]
pub(super) struct Placement {
    pub gpus: Vec<GpuIndex>,
    pub gpu_memory: MemoryRequest,
}

impl Placement {
    pub const NO_GPU: Self = Self {
        gpus: Vec::new(),
        gpu_memory: MemoryRequest::Whole,
    };
}

/// A running job and its resources.
#[derive(Debug)]
pub(super) struct Allocation {
    pub started: f64,
    pub placement: Placement,
    /// Whether a stop puts the job back into the queue: it is an orphan, or is being evicted.
    pub requeue_if_stopped: bool,
    /// Whether another job of the sweep ran at the same time. Final once the job is released.
    pub overlapped: bool,
    resources: JobResources,
    alone: bool,
    /// The number of jobs that were started before this one.
    sequence: u64,
}

/// A lane of the queue whose first job did not fit when its turn came.
#[derive(Debug)]
struct Waiter {
    demand: Demand,
    /// The number of jobs that had been started when the wait began.
    sequence: u64,
    /// The newest GPU reservation of any sweep when the wait began.
    newest_reservation: Option<u64>,
}

/// The running jobs and the resources that are left.
#[derive(Debug)]
pub(super) struct Allocator {
    pub gpus: GpuPool,
    limits: Limits,
    load: HostLoad,
    running: BTreeMap<JobIndex, Allocation>,
    jobs_started: u64,
    /// At most one waiter with GPUs and one without, oldest first.
    waiters: Vec<Waiter>,
    hold: GpuHold,
    /// The most jobs at once while a killed job waits to run alone. One more job than this is known
    /// to be too many.
    max_jobs_after_kill: Option<usize>,
}

impl Allocator {
    pub fn new(gpus: &[GpuState], limits: Limits) -> Self {
        Self {
            gpus: GpuPool::new(gpus, limits.jobs.unwrap_or(MAX_JOBS_PER_GPU)),
            limits,
            load: HostLoad::new(limits),
            running: BTreeMap::new(),
            jobs_started: 0,
            waiters: Vec::new(),
            hold: GpuHold::default(),
            max_jobs_after_kill: None,
        }
    }

    pub fn running(&self) -> &BTreeMap<JobIndex, Allocation> {
        &self.running
    }

    pub fn hold(&self) -> &GpuHold {
        &self.hold
    }

    /// Records that a job has started.
    pub fn allocate(
        &mut self,
        job: JobIndex,
        resources: &JobResources,
        alone: bool,
        placement: Placement,
        now: f64,
    ) {
        self.load.add(resources, alone);
        self.gpus.occupy(&placement.gpus, job, placement.gpu_memory);
        let allocation = Allocation {
            started: now,
            placement,
            requeue_if_stopped: false,
            overlapped: !self.running.is_empty(),
            resources: resources.clone(),
            alone,
            sequence: self.jobs_started,
        };
        self.running.insert(job, allocation);
        self.jobs_started += 1;
    }

    /// Frees the resources of a job. Returns `None` if the job has none.
    pub fn release(&mut self, job: JobIndex) -> Option<Allocation> {
        let mut allocation = self.running.remove(&job)?;
        self.load.remove(&allocation.resources, allocation.alone);
        self.gpus.vacate(&allocation.placement.gpus, job);
        allocation.overlapped |= self.jobs_started > allocation.sequence + 1;
        Some(allocation)
    }

    pub fn requeue_if_stopped(&mut self, job: JobIndex) {
        if let Some(allocation) = self.running.get_mut(&job) {
            allocation.requeue_if_stopped = true;
        }
    }

    /// Keeps other jobs from taking the place of a job that was just killed, and being killed too.
    pub fn throttle_after_kill(&mut self) {
        self.max_jobs_after_kill = Some(self.running.len().max(1));
    }

    /// Stops holding resources, because no job is going to be launched.
    pub fn clear_waiters(&mut self) {
        self.waiters.clear();
        self.hold = GpuHold::default();
    }

    /// Chooses the next job to start among the heads of the queue's lanes, which are best first.
    pub fn choose(&mut self, candidates: &[Candidate<'_>]) -> Option<(JobIndex, Placement)> {
        if !candidates.iter().any(|job| job.demand.retry_mode.alone) {
            self.max_jobs_after_kill = None;
        }
        let previous_hold = std::mem::take(&mut self.hold);
        if self.load.is_at_job_limit() {
            return None;
        }
        let spare_cores = self.spare_cores(candidates);
        let mut load = self.load;
        if let Some((holder, hold)) = self.find_holder(candidates, &previous_hold) {
            if let Some(placement) = self.place(holder, &load, spare_cores) {
                return Some(self.end_wait(holder, placement));
            }
            load.add(&holder.demand.resources, holder.demand.retry_mode.alone);
            self.hold = hold;
        }
        for &candidate in candidates {
            if let Some(placement) = self.place(candidate, &load, spare_cores) {
                return Some(self.end_wait(candidate, placement));
            }
            self.begin_wait(candidate);
        }
        None
    }

    /// The threads for a job that has been allocated.
    pub fn threads(&self, job: &JobResources, candidates: &[Candidate<'_>]) -> usize {
        self.load.threads(job, self.spare_cores(candidates))
    }

    /// Explains why the job would not start even if nothing were running.
    pub fn shortage(&self, job: &JobResources) -> Option<Shortage> {
        self.limits
            .shortage(job)
            .or_else(|| self.gpus.shortage(job))
    }

    /// Whether waiting will not help the job to start.
    pub fn is_unschedulable(&self, job: &JobResources) -> bool {
        self.limits.shortage(job).is_some() || !self.gpus.shortage_may_end(job)
    }

    /// What a queued job is waiting for.
    pub fn wait_reason(&self, job: &JobResources) -> WaitReason {
        if job.gpus > 0 && self.gpus.shortage(job).is_some() {
            WaitReason::UsableGpus
        } else if !self.load.has_memory_for(job) || self.is_throttled() {
            WaitReason::Memory
        } else if job.gpus > 0 && self.load.admits(job, false, 0) {
            WaitReason::Gpu
        } else {
            WaitReason::Slot
        }
    }

    fn is_throttled(&self) -> bool {
        let limit = self.max_jobs_after_kill;
        limit.is_some_and(|limit| self.running.len() >= limit)
    }

    /// The cores for the GPU jobs that wait only for a reading of their GPUs. Without this reserve,
    /// CPU jobs would take every core first.
    fn spare_cores(&self, candidates: &[Candidate<'_>]) -> usize {
        let mut queued = candidates.iter().map(|job| &job.demand.resources);
        let next = queued.find(|job| job.gpus > 0);
        next.map_or(0, |job| {
            self.load.cores_of(job) * self.gpus.awaiting_reading()
        })
    }

    /// Finds room for a job on top of `load`, outside the held GPUs.
    fn place(&self, job: Candidate<'_>, load: &HostLoad, spare_cores: usize) -> Option<Placement> {
        let resources = &job.demand.resources;
        if self.is_throttled()
            || self.limits.shortage(resources).is_some()
            || !load.admits(resources, job.demand.retry_mode.alone, spare_cores)
        {
            return None;
        }
        if resources.gpus == 0 {
            return Some(Placement::NO_GPU);
        }
        let gpu_memory = self.memory_request(job);
        let gpus = self
            .gpus
            .find_free(job.demand, gpu_memory, &self.hold.gpus)?;
        Some(Placement { gpus, gpu_memory })
    }

    /// The memory to reserve on each of the job's GPUs.
    fn memory_request(&self, job: Candidate<'_>) -> MemoryRequest {
        let bytes = match job.demand.resources.gpu_memory {
            _ if job.demand.retry_mode.whole_gpu => None,
            GpuMemory::Whole => None,
            GpuMemory::Declared(bytes) => Some(bytes),
            GpuMemory::Measured => {
                let half_a_gpu = self.gpus.smallest_memory().map(|memory| memory / 2);
                let bytes = job
                    .measured_peak
                    .map(|peak| peak + peak / 4 + MEMORY_MARGIN);
                bytes.filter(|&bytes| half_a_gpu.is_some_and(|half| bytes <= half))
            }
        };
        bytes.map_or(MemoryRequest::Whole, MemoryRequest::Bytes)
    }

    /// Whether the job could start once the jobs of all sweeps have ended. Holding resources for a
    /// job that also waits for another program would leave them idle for an unknown time.
    fn fits_when_drained(&self, job: Candidate<'_>) -> bool {
        let gpus = self.gpus.drainable(job.demand, self.memory_request(job));
        self.limits.shortage(&job.demand.resources).is_none()
            && self.gpus.take_first(job.demand, gpus).is_some()
    }

    /// Makes a job that does not fit a waiter, unless a job of its type is waiting already.
    fn begin_wait(&mut self, job: Candidate<'_>) {
        let uses_gpus = |demand: &Demand| demand.resources.gpus > 0;
        let same_type = |waiter: &Waiter| uses_gpus(&waiter.demand) == uses_gpus(job.demand);
        // A CPU job that declares nothing is as small as a job can be, and needs no hold.
        let resources = &job.demand.resources;
        let may_starve = resources.gpus > 0
            || resources.cpus.is_some()
            || resources.memory.is_some()
            || job.demand.retry_mode.alone;
        if may_starve && !self.waiters.iter().any(same_type) && self.fits_when_drained(job) {
            self.waiters.push(Waiter {
                demand: job.demand.clone(),
                sequence: self.jobs_started,
                newest_reservation: self.gpus.newest_reservation(),
            });
        }
    }

    /// Ends the wait of a job that is about to start, and returns the result of [`Self::choose`].
    fn end_wait(&mut self, job: Candidate<'_>, placement: Placement) -> (JobIndex, Placement) {
        self.waiters.retain(|waiter| waiter.demand != *job.demand);
        (job.job, placement)
    }

    /// Finds the oldest waiter for which resources are now held. Drops the waiters whose jobs have
    /// left the queue or no longer fit.
    fn find_holder<'a>(
        &mut self,
        candidates: &[Candidate<'a>],
        previous: &GpuHold,
    ) -> Option<(Candidate<'a>, GpuHold)> {
        let mut holder = None;
        for waiter in std::mem::take(&mut self.waiters) {
            if let Some(&job) = candidates.iter().find(|job| *job.demand == waiter.demand)
                && self.fits_when_drained(job)
            {
                holder = holder.or_else(|| Some((job, self.hold_for(&waiter, job, previous)?)));
                self.waiters.push(waiter);
            }
        }
        holder
    }

    /// The GPUs to hold for a waiter, or `None` while jobs from before its wait still block it.
    fn hold_for(&self, waiter: &Waiter, job: Candidate<'_>, previous: &GpuHold) -> Option<GpuHold> {
        let demand = job.demand;
        // Only this sweep competes for the cores, so a CPU job has not been overtaken before the
        // sweep has started another job.
        if demand.resources.gpus == 0 && waiter.sequence == self.jobs_started {
            return None;
        }
        let mut gpus = self.gpus.drainable(demand, self.memory_request(job));
        let mut earlier_load = HostLoad::new(self.limits);
        for allocation in self.running.values() {
            if allocation.sequence < waiter.sequence {
                earlier_load.add(&allocation.resources, allocation.alone);
                gpus.retain(|gpu| !allocation.placement.gpus.contains(gpu));
            }
        }
        if !earlier_load.admits(&demand.resources, demand.retry_mode.alone, 0) {
            return None;
        }
        let usage = |gpu| self.gpus.usage(gpu).unwrap_or_default();
        gpus.retain(|&gpu| {
            let oldest = usage(gpu).oldest_reservation;
            oldest.is_none() || oldest > waiter.newest_reservation
        });
        gpus.sort_by_key(|&gpu| {
            let usage = usage(gpu);
            let is_new = !previous.gpus.contains(&gpu);
            (
                usage.held_for_other_sweep,
                usage.jobs > 0,
                is_new,
                usage.jobs,
            )
        });
        Some(GpuHold {
            id: waiter.sequence,
            gpus: self.gpus.take_first(demand, gpus)?,
        })
    }
}
