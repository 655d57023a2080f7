//! Accounts for the host's cores and memory.
//!
//! A recipe's `cpus` and `memory` are hard limits: while a job that declares `cpus` runs, the cores
//! of all jobs add up to at most those of the host. Without such a job the cores limit only the CPU
//! jobs, because an idle GPU costs more than a shared core.

use super::{JobResources, Shortage};

/// How much may run at once.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// `--jobs`: the most jobs at once. It replaces the default limits of one CPU job for each core
    /// and eight jobs for each GPU.
    pub jobs: Option<usize>,
    /// The cores that jobs may use.
    pub cores: usize,
    /// The bytes of host memory that jobs may use, if known.
    pub memory: Option<u64>,
    /// Whether the first failed job halts the sweep.
    pub fail_fast: bool,
}

impl Limits {
    /// The resource of which a job declares more than the host has, if there is one.
    pub fn shortage(&self, job: &JobResources) -> Option<Shortage> {
        if let Some(needed) = job.cpus
            && needed > self.cores
        {
            let available = self.cores;
            return Some(Shortage::Cores { needed, available });
        }
        let (needed, available) = job.memory.zip(self.memory)?;
        (needed > available).then_some(Shortage::Memory { needed, available })
    }
}

/// The cores and memory that a set of jobs takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct HostLoad {
    limits: Limits,
    jobs: usize,
    /// The number of jobs that must run alone.
    alone_jobs: usize,
    /// The number of jobs that declare `cpus`, and their cores.
    declared_jobs: usize,
    declared_cores: usize,
    /// The number of CPU jobs without `cpus`. Each counts as one core.
    cpu_jobs: usize,
    /// The cores that GPU jobs without `cpus` keep busy.
    gpu_job_cores: usize,
    memory: u128,
}

impl HostLoad {
    /// The load of no job.
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            jobs: 0,
            alone_jobs: 0,
            declared_jobs: 0,
            declared_cores: 0,
            cpu_jobs: 0,
            gpu_job_cores: 0,
            memory: 0,
        }
    }

    pub fn add(&mut self, job: &JobResources, alone: bool) {
        self.jobs += 1;
        self.alone_jobs += usize::from(alone);
        self.declared_jobs += usize::from(job.cpus.is_some());
        self.memory += u128::from(job.memory.unwrap_or(0));
        *self.core_counter(job) += self.cores_of(job);
    }

    pub fn remove(&mut self, job: &JobResources, alone: bool) {
        self.jobs -= 1;
        self.alone_jobs -= usize::from(alone);
        self.declared_jobs -= usize::from(job.cpus.is_some());
        self.memory -= u128::from(job.memory.unwrap_or(0));
        *self.core_counter(job) -= self.cores_of(job);
    }

    /// The field in which a job's cores are counted.
    fn core_counter(&mut self, job: &JobResources) -> &mut usize {
        match (job.cpus, job.gpus) {
            (Some(_), _) => &mut self.declared_cores,
            (None, 0) => &mut self.cpu_jobs,
            (None, _) => &mut self.gpu_job_cores,
        }
    }

    /// The number of cores that a job counts as.
    pub fn cores_of(&self, job: &JobResources) -> usize {
        let busy = if job.gpus > 0 { job.min_threads } else { 1 };
        job.cpus.unwrap_or(1).max(busy).min(self.limits.cores)
    }

    pub fn is_at_job_limit(&self) -> bool {
        self.limits.jobs.is_some_and(|limit| self.jobs >= limit)
    }

    /// Whether one more job fits. `spare_cores` are kept free for GPU jobs that are about to start.
    pub fn admits(&self, job: &JobResources, alone: bool, spare_cores: usize) -> bool {
        if alone {
            return self.jobs == 0;
        }
        self.alone_jobs == 0
            && !self.is_at_job_limit()
            && self.has_memory_for(job)
            && self.has_cores_for(job, spare_cores)
    }

    pub fn has_memory_for(&self, job: &JobResources) -> bool {
        let declared = job.memory.zip(self.limits.memory);
        declared.is_none_or(|(needed, total)| self.memory + u128::from(needed) <= total.into())
    }

    fn has_cores_for(&self, job: &JobResources, spare_cores: usize) -> bool {
        if job.cpus.is_some() || self.declared_jobs > 0 {
            let taken = self.declared_cores + self.cpu_jobs + self.gpu_job_cores;
            let spare = if job.gpus == 0 { spare_cores } else { 0 };
            return taken + spare + self.cores_of(job) <= self.limits.cores;
        }
        job.gpus > 0
            || self.limits.jobs.is_some()
            || self.cpu_jobs < self.cores_for_cpu_jobs(spare_cores)
    }

    /// The cores left for CPU jobs without `cpus`, and at least one.
    fn cores_for_cpu_jobs(&self, spare_cores: usize) -> usize {
        let taken = self.declared_cores + self.gpu_job_cores + spare_cores;
        self.limits.cores.saturating_sub(taken).max(1)
    }

    /// The threads for a job that is part of this load: its `cpus`, or else an even share of the
    /// cores that no job has declared.
    pub fn threads(&self, job: &JobResources, spare_cores: usize) -> usize {
        if let Some(cpus) = job.cpus {
            return cpus;
        }
        let cores = self.limits.cores.saturating_sub(self.declared_cores);
        let even_share = cores / (self.jobs - self.declared_jobs);
        let threads = if job.gpus > 0 {
            even_share.max(self.cores_of(job))
        } else {
            even_share.min(self.cores_for_cpu_jobs(spare_cores) / self.cpu_jobs)
        };
        threads.max(1)
    }
}
