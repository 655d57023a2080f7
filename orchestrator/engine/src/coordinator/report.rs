//! What a running sweep knows beyond its jobs' files, and the words for it.

use launch::{Card, Exclusive, Load};
use serde::{Deserialize, Serialize};
use store::JobFolder;

use crate::output::{duration, size};
use crate::scheduler::{GpuState, SweepProgress, WaitReason};
use crate::worker::Progress;

/// What a coordinator publishes for other terminals.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// See [`store::now`].
    pub at: f64,
    pub outlook: SweepProgress,
    pub cards: Vec<CardReport>,
    #[serde(default)]
    pub jobs: Vec<super::Activity>,
    #[serde(default)]
    pub slurm: crate::cluster::Reasons,
}

/// One card of the pool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CardReport {
    #[serde(flatten)]
    pub card: Card,
    pub standing: GpuState,
    pub load: Option<Load>,
}

impl Report {
    /// Whether more has changed than the time.
    pub(super) fn differs_from(&self, other: &Self) -> bool {
        let timeless = |report: &Self| SweepProgress {
            seconds_left: report.outlook.seconds_left.map(|_| 0.0),
            ..report.outlook.clone()
        };
        self.cards != other.cards
            || self.slurm != other.slurm
            || self.jobs != other.jobs
            || timeless(self) != timeless(other)
    }

    /// The time left as of now.
    pub fn seconds_left(&self) -> Option<f64> {
        Some((self.outlook.seconds_left? - (store::now() - self.at)).max(0.0))
    }
}

impl CardReport {
    pub fn describe(&self) -> String {
        match (self.standing, self.load) {
            (GpuState::Removed, _) => "not in the pool".to_owned(),
            (GpuState::Quarantined, _) => "set aside: jobs keep dying on it".to_owned(),
            (GpuState::Active, None) => "cannot be read".to_owned(),
            (GpuState::Active, Some(load)) => describe_load(load),
        }
    }
}

/// Who has how much of a card.
pub fn describe_load(load: Load) -> String {
    let ours = match load {
        Load { whole: true, .. } => "reserved whole".to_owned(),
        Load { jobs: 0, .. } => "no job".to_owned(),
        Load { reserved, .. } => format!("{} reserved", size(reserved)),
    };
    let of = load
        .memory
        .map(|memory| format!(" of {}", size(memory)))
        .unwrap_or_default();
    let mode = match load.exclusive {
        None => "",
        Some(Exclusive::Taken) if load.jobs == 0 => {
            "; another process has it in exclusive-process mode"
        }
        Some(_) => "; exclusive-process mode",
    };
    format!(
        "{ours}; other processes use {}{of}{mode}",
        size(load.foreign)
    )
}

/// Completes "3 waiting …".
pub fn describe_wait(wait: WaitReason) -> &'static str {
    wait.description()
}

/// What the job's latest worker has reported.
pub fn progress(folder: &JobFolder) -> Option<Progress> {
    store::read_json(&folder.attempt(folder.latest_number().ok()?).progress()).ok()?
}

/// Such as "40%, 2m 5s left, epoch 3, loss 0.4321". A narrow terminal cuts off the end.
pub fn describe_progress(progress: &Progress) -> String {
    let mut parts = vec![format!(
        "{}%",
        progress.done.saturating_mul(100) / progress.total.max(1)
    )];
    parts.extend(
        progress
            .seconds_left
            .map(|left| format!("{} left", duration(left))),
    );
    for (name, value) in &progress.values {
        let value = value.unwrap_or(f64::NAN);
        parts.push(format!(
            "{name} {value:.*}",
            if value.fract() == 0.0 { 0 } else { 4 }
        ));
    }
    parts.join(", ")
}
