//! The GPUs of a sweep, and the resources that each job gets on this host.

use std::env;

use anyhow::bail;
use diagnostic::UsageError;
use indexmap::IndexMap;
use launch::Gpu;
use sweeps::Job;

use crate::output::{counted, size};
use crate::scheduler::{GpuIndex, GpuMemory, GpuState, JobResources, Limits};
use crate::settings::Devices;
use crate::workload::Workloads;

const CPU_CHOSEN: &str = "the devices are set to `cpu`";

/// The GPUs that a sweep may be given, and those that it starts with.
#[derive(Debug)]
pub struct Gpus {
    /// The visible GPUs of this host, which [`GpuIndex`] refers to. Empty on a cluster.
    pub devices: Vec<Gpu>,
    /// The initial state of each of `devices`.
    pub states: Vec<GpuState>,
    /// Why there is no GPU, if there is none.
    pub absence: String,
    /// Whether the user has asked for the CPU only.
    cpu_chosen: bool,
    source: Source,
    workloads: Workloads,
}

/// Where a sweep's GPUs come from.
#[derive(Clone, Copy, Debug)]
enum Source {
    /// The jobs run on this host, within these limits.
    Local(Limits),
    /// The jobs run on Slurm, which chooses their GPUs.
    Slurm { has_gpus: bool },
}

impl Gpus {
    /// Finds the GPUs of this host, and activates those that `devices` selects.
    pub fn find(devices: &Devices, workloads: Workloads) -> anyhow::Result<Self> {
        let cpu_chosen = *devices == Devices::Cpu;
        let (visible, absence) = match (!cpu_chosen).then(launch::visible_gpus) {
            None => (Vec::new(), CPU_CHOSEN.to_owned()),
            Some(Err(error)) => (Vec::new(), error.to_string()),
            Some(Ok(gpus)) if env::var_os("CUDA_VISIBLE_DEVICES").is_some() => (
                gpus,
                "CUDA_VISIBLE_DEVICES leaves no GPU visible".to_owned(),
            ),
            Some(Ok(gpus)) => (gpus, "the NVIDIA driver reports no GPU".to_owned()),
        };
        let chosen = match devices {
            Devices::Named(names) if visible.is_empty() => {
                let message = format!("cannot use the devices `{}`: {absence}", names.join(","));
                bail!(UsageError::new(message).hint("`--devices cpu` would go ahead"));
            }
            Devices::Named(names) => launch::find_gpus(&visible, names).map_err(UsageError)?,
            Devices::All | Devices::Cpu => visible.clone(),
        };
        let state = |gpu| {
            if chosen.contains(gpu) {
                GpuState::Active
            } else {
                GpuState::Removed
            }
        };
        Ok(Self {
            states: visible.iter().map(state).collect(),
            devices: visible,
            absence,
            cpu_chosen,
            source: Source::Local(Limits {
                jobs: None,
                cores: super::cores(),
                memory: super::memory(),
                fail_fast: false,
            }),
            workloads,
        })
    }

    /// The GPUs of a sweep whose jobs run on a cluster, where this host's GPUs play no part.
    pub fn of_cluster(devices: &Devices, has_gpus: bool, workloads: Workloads) -> Self {
        let cpu_chosen = *devices == Devices::Cpu;
        let absence = if cpu_chosen {
            CPU_CHOSEN
        } else {
            "the cluster has no GPUs"
        };
        Self {
            devices: Vec::new(),
            states: Vec::new(),
            absence: absence.to_owned(),
            cpu_chosen,
            source: Source::Slurm {
                has_gpus: has_gpus && !cpu_chosen,
            },
            workloads,
        }
    }

    fn active(&self) -> impl Iterator<Item = &Gpu> {
        let gpus = self.devices.iter().zip(&self.states);
        gpus.filter(|(_, state)| **state == GpuState::Active)
            .map(|(gpu, _)| gpu)
    }

    /// Why the job cannot run on `gpu`, if it cannot. `None` stands for a GPU that Slurm chooses.
    fn incompatibility(&self, job: &Job, gpu: Option<&Gpu>) -> Option<String> {
        if !job.gpu {
            return None;
        }
        let checked = self.workloads.of(job).check_gpu(job, gpu);
        checked.err().map(|error| error.to_string())
    }

    fn is_compatible(&self, job: &Job, gpu: &Gpu) -> bool {
        self.incompatibility(job, Some(gpu)).is_none()
    }

    /// Why the job cannot run on some of the active GPUs, with one message for each reason.
    pub fn exclusions(&self, job: &Job) -> Vec<String> {
        let mut by_reason: IndexMap<String, Vec<String>> = IndexMap::new();
        for gpu in self.active() {
            if let Some(reason) = self.incompatibility(job, Some(gpu)) {
                by_reason.entry(reason).or_default().push(gpu.to_string());
            }
        }
        let describe = |(reason, names): (String, Vec<String>)| {
            format!("{} cannot be used: {reason}", names.join(", "))
        };
        by_reason.into_iter().map(describe).collect()
    }

    /// Why the job cannot have any GPU, if it cannot.
    fn why_no_gpu(&self, job: &Job) -> Option<String> {
        if matches!(self.source, Source::Slurm { has_gpus: true }) {
            self.incompatibility(job, None)
        } else if self.devices.is_empty() {
            Some(self.absence.clone())
        } else if self.active().any(|gpu| self.is_compatible(job, gpu)) {
            None
        } else {
            Some(self.exclusions(job).join("\n"))
        }
    }

    /// The number of GPUs that the job gets.
    pub fn count_for(&self, job: &Job) -> u32 {
        if !job.gpu || self.why_no_gpu(job).is_some() {
            return 0;
        }
        let max_gpus = self.workloads.of(job).requirements(job).max_gpus;
        job.resources.gpus.unwrap_or(1).min(max_gpus)
    }

    /// What the scheduler must find for the job on this host. A job on a cluster needs nothing here.
    pub fn resources_for(&self, job: &Job) -> JobResources {
        if matches!(self.source, Source::Slurm { .. }) {
            return JobResources::default();
        }
        let requirements = self.workloads.of(job).requirements(job);
        let gpus = (0..).map(GpuIndex).zip(&self.devices);
        let excluded = gpus.filter(|(_, gpu)| !self.is_compatible(job, gpu));
        JobResources {
            gpus: self.count_for(job),
            excluded_gpus: excluded.map(|(index, _)| index).collect(),
            gpu_memory: match job.resources.gpu_memory {
                Some(bytes) => GpuMemory::Declared(bytes),
                None if requirements.whole_gpu => GpuMemory::Whole,
                None => GpuMemory::Measured,
            },
            cpus: job.resources.cpus.map(|cpus| cpus as usize),
            min_threads: requirements.min_threads,
            memory: job.resources.memory,
        }
    }

    /// Refuses a job that would never get its resources, or would silently run without its GPU.
    pub fn check(&self, job: &Job) -> anyhow::Result<()> {
        let count = self.count_for(job) as usize;
        if count == 0 {
            self.check_runs_on_cpu(job)?;
        }
        let Source::Local(limits) = self.source else {
            return Ok(());
        };
        if let Some(shortage) = limits.shortage(&self.resources_for(job)) {
            let message = format!("a job {}", shortage.describe(&self.devices));
            bail!(UsageError::new(message).hint("ask for less in the recipe's `resources`"));
        }
        let bytes = job.resources.gpu_memory;
        let suitable = self
            .active()
            .filter(|gpu| self.is_compatible(job, gpu))
            .filter(|gpu| gpu.memory.is_none() || gpu.memory >= bytes)
            .count();
        if suitable < count {
            let needed = counted(count, "GPU");
            let each = bytes.map_or_else(String::new, |bytes| format!(" with {}", size(bytes)));
            bail!(UsageError::new(format!(
                "a job needs {needed}{each}, and the pool has {suitable}"
            )));
        }
        Ok(())
    }

    /// Refuses a job that gets no GPU although its workload or its recipe asks for one.
    fn check_runs_on_cpu(&self, job: &Job) -> Result<(), UsageError> {
        let why = self.why_no_gpu(job);
        let why = why.as_deref().unwrap_or("the recipe sets `gpus = 0`");
        if let Some(mut reason) = self.workloads.of(job).requirements(job).needs_gpu {
            reason.message += &format!(", and {why}");
            return Err(reason.into());
        }
        if job.gpu && job.resources.gpus > Some(0) && !self.cpu_chosen {
            let error = UsageError::new(format!("the recipe asks for a GPU, and {why}"));
            return Err(error.hint("`--devices cpu` would go ahead without one"));
        }
        Ok(())
    }
}
