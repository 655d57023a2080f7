//! Records which jobs failed on which GPUs, in order to find a faulty GPU.
//!
//! One failure does not tell a faulty GPU from a faulty job, and the failure of a job with several
//! GPUs does not say which of them is at fault. A failure therefore counts against each of the
//! job's GPUs, until another job succeeds on that GPU or the same job fails on a trusted GPU too.

use std::collections::BTreeMap;

use super::{GpuIndex, JobIndex};

/// A GPU is suspect after this many failures in a row.
const SUSPECT_FAILURES: usize = 3;
/// A suspect GPU is singled out if, for each other GPU, at least this many of its failures do not
/// count against that GPU as well.
const UNSHARED_FAILURES: usize = 2;
/// A set of GPUs on which a job has failed is avoided once each of them has this many failures.
const AVOIDED_FAILURES: usize = 2;
/// The longest time for which an avoided set of GPUs is left idle.
const MAX_BACKOFF_SECONDS: f64 = 300.0;

/// The outcomes of the jobs that have run on one GPU.
#[derive(Clone, Debug, Default)]
struct Record {
    has_succeeded: bool,
    /// Each job that has failed on the GPU since the last success, with all the GPUs that it had.
    failures: BTreeMap<JobIndex, Vec<GpuIndex>>,
    /// How often each set of GPUs occurs in `failures`.
    sets: BTreeMap<Vec<GpuIndex>, usize>,
    /// When the back-off after the last failure ends.
    backoff_until: f64,
}

/// The successes and recent failures of each GPU.
#[derive(Debug)]
pub(super) struct GpuFailures {
    records: Vec<Record>,
}

impl GpuFailures {
    pub fn new(gpus: usize) -> Self {
        Self {
            records: vec![Record::default(); gpus],
        }
    }

    pub fn record_success(&mut self, gpu: GpuIndex) {
        self.records[gpu.0].has_succeeded = true;
    }

    /// Counts the failure of `job`, which ran on `job_gpus`, against `gpu`.
    pub fn record_failure(&mut self, gpu: GpuIndex, job: JobIndex, job_gpus: &[GpuIndex]) {
        self.clear_failure(gpu, job);
        let record = &mut self.records[gpu.0];
        record.failures.insert(job, job_gpus.to_vec());
        *record.sets.entry(job_gpus.to_vec()).or_default() += 1;
    }

    /// Starts the back-off after a job that failed in `seconds`. The back-off is long enough for
    /// jobs on other GPUs to fail in the same way, and doubles with each failure.
    pub fn back_off(&mut self, gpu: GpuIndex, seconds: f64, now: f64) {
        let factor = (self.count(gpu).saturating_sub(AVOIDED_FAILURES) as f64).exp2();
        let backoff = ((seconds + 1.0) * factor).min(MAX_BACKOFF_SECONDS);
        self.records[gpu.0].backoff_until = now + backoff;
    }

    pub fn is_backing_off(&self, gpu: GpuIndex, now: f64) -> bool {
        now < self.records[gpu.0].backoff_until
    }

    /// Stops counting the failure of `job` against `gpu`. Returns whether it was counted.
    pub fn clear_failure(&mut self, gpu: GpuIndex, job: JobIndex) -> bool {
        let record = &mut self.records[gpu.0];
        let Some(set) = record.failures.remove(&job) else {
            return false;
        };
        record.sets.entry(set).and_modify(|count| *count -= 1);
        record.sets.retain(|_, count| *count > 0);
        true
    }

    pub fn clear_failures(&mut self, gpu: GpuIndex) {
        self.records[gpu.0].failures.clear();
        self.records[gpu.0].sets.clear();
    }

    pub fn failed_jobs(&self, gpu: GpuIndex) -> impl Iterator<Item = JobIndex> {
        self.records[gpu.0].failures.keys().copied()
    }

    pub fn has_failure_of(&self, job: JobIndex) -> bool {
        let mut records = self.records.iter();
        records.any(|record| record.failures.contains_key(&job))
    }

    pub fn count(&self, gpu: GpuIndex) -> usize {
        self.records[gpu.0].failures.len()
    }

    pub fn has_succeeded(&self, gpu: GpuIndex) -> bool {
        self.records[gpu.0].has_succeeded
    }

    pub fn is_suspect(&self, gpu: GpuIndex) -> bool {
        self.count(gpu) >= SUSPECT_FAILURES
    }

    /// The number of failures against `gpu` in which `partner` took part.
    fn shared(&self, gpu: GpuIndex, partner: GpuIndex) -> usize {
        let sets = self.records[gpu.0].sets.iter();
        let shared = sets.filter(|(set, _)| set.contains(&partner));
        shared.map(|(_, count)| count).sum()
    }

    /// Measures how much `set` resembles the sets on which jobs have failed.
    pub fn overlap(&self, set: &[GpuIndex]) -> usize {
        let pairs = set.iter().flat_map(|&a| set.iter().map(move |&b| (a, b)));
        pairs.map(|(a, b)| self.shared(a, b)).sum()
    }

    /// Whether one more failure on the sorted `set` would not help to tell its GPUs apart.
    pub fn is_avoided(&self, set: &[GpuIndex]) -> bool {
        set.len() > 1
            && set.iter().all(|&gpu| {
                self.count(gpu) >= AVOIDED_FAILURES && self.records[gpu.0].sets.contains_key(set)
            })
    }

    /// Whether the GPU is suspect, and no other GPU would explain its failures as well. Until a job
    /// has succeeded, failures on several GPUs are explained by faulty jobs just as well.
    pub fn is_singled_out(&self, gpu: GpuIndex) -> bool {
        let mut others = (0..self.records.len()).filter(|&other| other != gpu.0);
        self.is_suspect(gpu)
            && (self.records[gpu.0].sets.contains_key(&[gpu][..])
                || self.records.iter().any(|record| record.has_succeeded))
            && others.all(|i| self.shared(GpuIndex(i), gpu) + UNSHARED_FAILURES <= self.count(gpu))
    }
}
