//! Records which jobs failed on which GPUs, in order to find a faulty GPU.
//!
//! One failure does not tell a faulty GPU from a faulty job, and the failure of a job with several
//! GPUs does not say which of them is at fault. A failure therefore counts against each of the
//! job's GPUs, until another job succeeds on that GPU or the same job fails on a trusted GPU too.

use super::{GpuIndex, JobIndex};

/// A GPU is suspect after this many failures in a row.
const SUSPECT_FAILURES: usize = 3;
/// A suspect GPU is singled out if, for each other GPU, at least this many of its failures do not
/// count against that GPU as well.
const UNSHARED_FAILURES: usize = 2;

/// The outcomes of the jobs that have run on one GPU.
#[derive(Clone, Debug, Default)]
struct Record {
    has_succeeded: bool,
    /// Each job that has failed on the GPU since the last success, with all the GPUs that it had.
    failures: Vec<(JobIndex, Vec<GpuIndex>)>,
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
        self.records[gpu.0].failures.push((job, job_gpus.to_vec()));
    }

    /// Stops counting the failure of `job` against `gpu`. Returns whether it was counted.
    pub fn clear_failure(&mut self, gpu: GpuIndex, job: JobIndex) -> bool {
        let failures = &mut self.records[gpu.0].failures;
        let count = failures.len();
        failures.retain(|(failed, _)| *failed != job);
        failures.len() < count
    }

    pub fn clear_failures(&mut self, gpu: GpuIndex) {
        self.records[gpu.0].failures.clear();
    }

    pub fn failed_jobs(&self, gpu: GpuIndex) -> impl Iterator<Item = JobIndex> {
        self.records[gpu.0].failures.iter().map(|(job, _)| *job)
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

    /// Whether the GPU is suspect, and no other GPU would explain its failures as well.
    pub fn is_singled_out(&self, gpu: GpuIndex) -> bool {
        let mut others = (0..).zip(&self.records).filter(|(i, _)| *i != gpu.0);
        self.is_suspect(gpu)
            && others.all(|(_, other)| {
                let failures = other.failures.iter();
                let shared = failures.filter(|(_, gpus)| gpus.contains(&gpu)).count();
                shared + UNSHARED_FAILURES <= self.count(gpu)
            })
    }
}
