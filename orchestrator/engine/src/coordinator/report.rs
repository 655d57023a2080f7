//! The report that a coordinator publishes for the live view and for other terminals.

use launch::{ExclusiveMode, Gpu, GpuUsage};
use serde::{Deserialize, Serialize};

use super::JobProgress;
use crate::executor::slurm::PendingReasons;
use crate::output::size;
use crate::scheduler::{GpuState, SweepProgress};

/// The live state of a running sweep: its progress, its GPUs and its running jobs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SweepReport {
    /// When the report was made; see [`store::now`].
    pub at: f64,
    #[serde(rename = "outlook")]
    pub progress: SweepProgress,
    #[serde(rename = "cards")]
    pub gpus: Vec<GpuReport>,
    /// The running jobs.
    #[serde(default)]
    pub jobs: Vec<JobProgress>,
    /// Why the jobs that wait in Slurm have not started.
    #[serde(default)]
    pub slurm: PendingReasons,
}

/// One GPU that the sweep uses or could use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuReport {
    #[serde(flatten)]
    pub gpu: Gpu,
    #[serde(rename = "standing")]
    pub state: GpuState,
    /// `None` if the GPU cannot be read.
    #[serde(rename = "load")]
    pub usage: Option<GpuUsage>,
}

impl SweepReport {
    /// Whether anything but the sweep's remaining time differs.
    pub(super) fn differs_from(&self, other: &Self) -> bool {
        let without_time = |report: &Self| SweepProgress {
            seconds_left: report.progress.seconds_left.map(|_| 0.0),
            ..report.progress.clone()
        };
        self.gpus != other.gpus
            || self.slurm != other.slurm
            || self.jobs != other.jobs
            || without_time(self) != without_time(other)
    }

    /// The sweep's remaining time as of now.
    pub fn seconds_left(&self) -> Option<f64> {
        Some((self.progress.seconds_left? - (store::now() - self.at)).max(0.0))
    }
}

impl GpuReport {
    /// The GPU's state in words.
    pub fn describe(&self) -> String {
        match (self.state, self.usage) {
            (GpuState::Removed, _) => "not in the pool".to_owned(),
            (GpuState::Quarantined, _) => "set aside: jobs keep dying on it".to_owned(),
            (GpuState::Active, None) => "cannot be read".to_owned(),
            (GpuState::Active, Some(usage)) => describe_usage(usage),
        }
    }
}

/// How much of a GPU is reserved by jobs and used by other processes, in words.
pub fn describe_usage(usage: GpuUsage) -> String {
    let reserved = if usage.whole {
        "reserved whole".to_owned()
    } else if usage.jobs == 0 {
        "no job".to_owned()
    } else {
        format!("{} reserved", size(usage.reserved))
    };
    let of_total = usage
        .memory
        .map(|memory| format!(" of {}", size(memory)))
        .unwrap_or_default();
    let mode = match usage.exclusive {
        None => "",
        Some(ExclusiveMode::Taken) if usage.jobs == 0 => {
            "; another process has it in exclusive-process mode"
        }
        Some(_) => "; exclusive-process mode",
    };
    format!(
        "{reserved}; other processes use {}{of_total}{mode}",
        size(usage.foreign)
    )
}
