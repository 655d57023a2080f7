//! The description of a job that the scheduler is given.

use super::GpuIndex;

/// The position of a job in the order in which jobs were added to the scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobIndex(pub usize);

/// Everything that the scheduler knows about a job before it runs.
#[derive(Clone, Debug)]
pub struct JobSpec {
    /// The jobs that must succeed first. Each has a lower index than this job.
    pub needs: Vec<JobIndex>,
    /// The job's stage, numbered from 0.
    pub stage: usize,
    /// A number shared by the jobs that differ only in their seed. Such jobs are expected to take
    /// the same time and memory.
    pub group: usize,
    /// An estimate of the running time, relative to the other jobs.
    pub cost: f64,
    /// What the job needs of this host.
    pub resources: JobResources,
    /// How often the job is started again after a failure.
    pub retries: u32,
    /// The job's state when it is added.
    pub initial: InitialState,
}

/// What a job needs of this host. The default is a CPU job that declares nothing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobResources {
    /// The number of GPUs.
    pub gpus: u32,
    /// The GPUs that the job cannot run on, such as those without bf16.
    pub excluded_gpus: Vec<GpuIndex>,
    /// The memory needed on each GPU.
    pub gpu_memory: GpuMemory,
    /// The cores that the recipe asks for. Without it, the job gets a share of the cores.
    pub cpus: Option<usize>,
    /// The cores that the job keeps busy while it runs on a GPU.
    pub min_threads: usize,
    /// The bytes of host memory that the recipe asks for.
    pub memory: Option<u64>,
}

impl Default for JobResources {
    fn default() -> Self {
        Self {
            gpus: 0,
            excluded_gpus: Vec::new(),
            gpu_memory: GpuMemory::Whole,
            cpus: None,
            min_threads: 1,
            memory: None,
        }
    }
}

/// How much memory a job needs on each of its GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum GpuMemory {
    /// All of the GPU's memory.
    Whole,
    /// The bytes that the recipe declares.
    Declared(u64),
    /// The peak measured for the job's group, or the whole GPU until there is a measurement.
    Measured,
}

/// The state of a job when it is added to the scheduler.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InitialState {
    /// The job is to run.
    Pending,
    /// The job failed in an earlier run of the sweep. It runs again, after the untried jobs.
    FailedBefore,
    /// The job has failed or was cancelled, and runs again only on request.
    Failed,
    /// The job has a result.
    Done(JobStats),
    /// Another sweep is running the job.
    External,
    /// The job is still running from an earlier coordinator of this sweep. It counts against the
    /// limits, and is stopped with the sweep.
    Orphaned,
    /// The job is not to run, and is left out of the progress counts.
    Skipped,
}

/// The time and memory that a successful job used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JobStats {
    /// The running time of the successful attempt.
    pub seconds: f64,
    /// The peak bytes on one GPU, if they could be measured.
    pub gpu_memory: Option<u64>,
}

/// Restrictions on where a job runs, imposed because of how an earlier attempt failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RetryMode {
    /// The job ran out of memory on a shared GPU, and no longer shares its GPUs.
    pub whole_gpu: bool,
    /// The job was killed while other jobs ran, and now runs with no other job of the sweep.
    pub alone: bool,
    /// The job failed on a suspect GPU, and now runs on GPUs that are known to work.
    pub trusted_gpus: bool,
}
