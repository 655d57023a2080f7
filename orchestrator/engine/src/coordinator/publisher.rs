//! Builds the sweep's report, and passes it to the observer and to other terminals.

use std::collections::HashMap;
use std::sync::Arc;

use launch::{Gpu, GpuUsage};
use store::Session;

use super::background::BackgroundWorker;
use super::jobs::JobEntry;
use super::progress::ProgressReader;
use super::{GpuReport, JobProgress, SweepReport};
use crate::executor::slurm::PendingReasons;
use crate::scheduler::{GpuIndex, Halt, JobIndex, Scheduler, WaitReason};

/// The stored report is rewritten after this many seconds even if only the time left has changed.
/// That also renews the coordinator's lease.
const REWRITE_INTERVAL: f64 = 5.0;

/// The latest readings of GPUs and running jobs, and the report that was last stored.
pub struct Publisher {
    gpus: Vec<Gpu>,
    /// `None` until the GPUs have first been read.
    pub gpu_usage: Option<Vec<Option<GpuUsage>>>,
    reader: BackgroundWorker<Vec<Arc<JobEntry>>, HashMap<JobIndex, JobProgress>>,
    job_progress: HashMap<JobIndex, JobProgress>,
    stored: Option<SweepReport>,
}

impl Publisher {
    pub fn new(gpus: Vec<Gpu>) -> Self {
        let mut reader = ProgressReader::new(gpus.clone());
        Self {
            gpu_usage: gpus.is_empty().then(Vec::new),
            gpus,
            reader: BackgroundWorker::spawn(move |jobs: Vec<_>| reader.read(&jobs)),
            job_progress: HashMap::new(),
            stored: None,
        }
    }

    /// Whether the stored report is old enough to be rewritten, or the clock was set back.
    pub fn is_due(&self) -> bool {
        let is_fresh =
            |report: &SweepReport| (0.0..REWRITE_INTERVAL).contains(&(store::now() - report.at));
        !self.stored.as_ref().is_some_and(is_fresh)
    }

    /// Takes in the next reading of the running jobs. Cancel-safe.
    pub async fn receive_progress(&mut self) {
        // A sweep does not need its jobs' progress, so it outlives a panic of the reader.
        self.job_progress = self.reader.recv().await.unwrap_or_default();
    }

    /// Builds a report from the latest readings, and starts the next reading of the `running` jobs.
    pub fn report(
        &mut self,
        scheduler: &Scheduler,
        now: f64,
        running: Vec<Arc<JobEntry>>,
        slurm: PendingReasons,
    ) -> SweepReport {
        let mut jobs = Vec::new();
        let mut reported_seconds = HashMap::new();
        for entry in &running {
            let Some(mut job) = self.job_progress.get(&entry.index).cloned() else {
                continue;
            };
            if let Some(seconds) = job.seconds_left {
                reported_seconds.insert(entry.index, seconds);
            } else {
                job.seconds_left = scheduler.seconds_left(entry.index, now);
            }
            jobs.push(job);
        }
        if !self.reader.is_busy() {
            self.reader.send(running);
        }
        let mut progress = scheduler.progress(now, &reported_seconds);
        // The scheduler counts a job as running from its submission.
        let pending = slurm.values().sum::<usize>().min(progress.running);
        if pending > 0 {
            progress.running -= pending;
            progress.waiting.insert(0, (WaitReason::Slurm, pending));
            progress.seconds_left = None;
        }
        let gpus = self.gpus.iter().enumerate().map(|(index, gpu)| GpuReport {
            gpu: gpu.clone(),
            state: scheduler.gpu_state(GpuIndex(index)),
            usage: self.gpu_usage.as_ref().and_then(|usage| usage[index]),
        });
        SweepReport {
            at: store::now(),
            progress,
            gpus: gpus.collect(),
            jobs,
            slurm,
        }
    }

    /// Stores the report if it has changed or is due. While the sweep stops, every report is stored,
    /// which shows `orch cancel` that the coordinator responds.
    pub fn store(&mut self, session: &Session, report: SweepReport, halt: Option<Halt>) {
        let has_changed = self
            .stored
            .as_ref()
            .is_some_and(|last| last.differs_from(&report));
        if has_changed || self.is_due() || halt >= Some(Halt::Interrupted) {
            // On a full disk the runners report the error, and a stale report does little harm.
            let _ = session.publish(&report);
            self.stored = Some(report);
        }
    }
}
