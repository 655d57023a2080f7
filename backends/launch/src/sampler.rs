//! Samples a running job's use of GPUs.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::gpus::all_gpus;
use crate::{Gpu, ProcessTag};

/// How often the job's own GPUs are sampled.
const INTERVAL: Duration = Duration::from_millis(250);
/// The longest pause between two searches of the other GPUs.
const MAX_SEARCH_PAUSE: Duration = Duration::from_secs(10);
/// A job without GPUs is first searched for after this time, so that short jobs do not load NVML.
const CPU_JOB_DELAY: Duration = Duration::from_secs(1);

/// What a job was seen to use.
#[derive(Clone, Debug, Default)]
pub struct GpuSamples {
    /// The most bytes that the job held on any one of its own GPUs.
    pub peak_memory: Option<u64>,
    /// The GPUs on which the job held memory although it was not given them.
    pub unassigned: Vec<Gpu>,
}

/// Samples one job until it is dropped. NVML is called on a thread of its own, so that a driver
/// that hangs cannot keep the caller from stopping the job.
#[derive(Debug)]
pub struct GpuSampler {
    samples: Arc<Mutex<GpuSamples>>,
    /// Dropping the sender ends the thread.
    _stop: Sender<()>,
}

impl GpuSampler {
    /// Starts to sample the processes with `tag` on `gpus`. With `search_others`, the other GPUs of
    /// the machine are searched for those processes too.
    pub fn start(tag: ProcessTag, gpus: Vec<Gpu>, search_others: bool) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let samples = Arc::new(Mutex::new(GpuSamples::default()));
        let shared = Arc::clone(&samples);
        let started = Instant::now();
        let mut next_search = Duration::ZERO;
        if gpus.is_empty() {
            next_search = CPU_JOB_DELAY;
        }
        thread::Builder::new().spawn(move || {
            let mut seen = GpuSamples::default();
            loop {
                let used = gpus.iter().map(|gpu| gpu.used_by(tag)).max();
                seen.peak_memory = seen.peak_memory.max(used.filter(|&bytes| bytes > 0));
                let elapsed = started.elapsed();
                if search_others && elapsed >= next_search {
                    next_search = elapsed + (elapsed / 8).min(MAX_SEARCH_PAUSE);
                    for gpu in all_gpus().unwrap_or_default() {
                        let mut known = gpus.iter().chain(&seen.unassigned);
                        if !known.any(|known| known.uuid == gpu.uuid) && gpu.used_by(tag) > 0 {
                            seen.unassigned.push(gpu);
                        }
                    }
                }
                *shared.lock().unwrap_or_else(PoisonError::into_inner) = seen.clone();
                if stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
        })?;
        Ok(Self {
            samples,
            _stop: stop,
        })
    }

    /// What has been seen so far.
    pub fn samples(&self) -> GpuSamples {
        let samples = self.samples.lock();
        samples.unwrap_or_else(PoisonError::into_inner).clone()
    }
}
