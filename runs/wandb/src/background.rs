//! The thread that uploads a sweep's runs while the sweep is running.
//!
//! The thread only reads the store, so a slow or failing server cannot affect a job.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use crate::{ExportCounts, Project, SweepRuns, SweepUpload, export};

/// The pause after the first pass. It doubles after each pass, up to [`MAX_INTERVAL`].
const FIRST_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(15);
/// [`BackgroundThread::finish`] gives up when no run has been sent for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(8);
/// How many passes may fail in a row once the sweep has ended.
const MAX_FINAL_TRIES: u32 = 3;

/// What a [`BackgroundThread`] has to tell the user.
#[derive(Debug)]
pub enum Event {
    /// A pass has failed and will be retried. This is reported once for each outage.
    Retrying(anyhow::Error),
    /// The upload has ended. A success holds the number of runs sent.
    Uploaded(anyhow::Result<usize>),
    /// The export of offline runs to this folder has ended.
    Exported(PathBuf, anyhow::Result<ExportCounts>),
}

/// A handle to the thread that uploads or exports a sweep's runs.
pub struct BackgroundThread {
    /// Dropped to tell the thread that the sweep has ended. Nothing is ever sent.
    sweep_running: Sender<()>,
    /// Receives a message for each run that the thread sends, and disconnects when the thread ends.
    progress: Receiver<()>,
}

impl BackgroundThread {
    /// Starts uploading a sweep's runs as they progress.
    pub fn upload(
        runs: SweepRuns,
        project: Project,
        on_event: impl Fn(Event) + Send + 'static,
    ) -> io::Result<Self> {
        Self::spawn(move |sweep_running, on_progress| {
            let result = upload_until_end(runs, &project, sweep_running, on_progress, &on_event);
            on_event(Event::Uploaded(result));
        })
    }

    /// Waits for the sweep to end, and then writes its runs to `wandb/` below `WANDB_DIR`, as the
    /// official client does in offline mode.
    pub fn export(
        runs: SweepRuns,
        project: Project,
        on_event: impl Fn(Event) + Send + 'static,
    ) -> io::Result<Self> {
        Self::spawn(move |sweep_running, on_progress| {
            let _ = sweep_running.recv();
            let out = PathBuf::from(env::var_os("WANDB_DIR").unwrap_or_default()).join("wandb");
            let result = export(runs, &project, &out, on_progress);
            on_event(Event::Exported(out, result));
        })
    }

    /// Runs `work` on a new thread, with a channel that closes at the sweep's end and a progress
    /// callback.
    fn spawn(work: impl FnOnce(&Receiver<()>, &dyn Fn()) + Send + 'static) -> io::Result<Self> {
        let (sweep_running, running_receiver) = mpsc::channel();
        let (progress_sender, progress) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            work(&running_receiver, &|| {
                // Sending fails only after `finish` has given up.
                let _ = progress_sender.send(());
            });
        })?;
        Ok(Self {
            sweep_running,
            progress,
        })
    }

    /// Tells the thread that the sweep has ended, and waits for its last pass for as long as that
    /// makes progress, but at most for `limit`. Returns whether the thread has finished.
    pub fn finish(self, limit: Duration) -> bool {
        drop(self.sweep_running);
        let start = Instant::now();
        while let Some(remaining) = limit.checked_sub(start.elapsed()) {
            if let Err(error) = self.progress.recv_timeout(remaining.min(STALL_TIMEOUT)) {
                return error == RecvTimeoutError::Disconnected;
            }
        }
        false
    }
}

/// Makes passes over the runs until one has succeeded after the sweep's end. Returns how many runs were sent.
fn upload_until_end(
    runs: SweepRuns,
    project: &Project,
    sweep_running: &Receiver<()>,
    on_progress: &dyn Fn(),
    on_event: &dyn Fn(Event),
) -> anyhow::Result<usize> {
    let mut upload = SweepUpload::new(runs, project, false)?;
    let mut interval = FIRST_INTERVAL;
    let mut is_outage_reported = false;
    loop {
        let sweep_has_ended = sweep_running.try_recv() == Err(TryRecvError::Disconnected);
        let start = Instant::now();
        match upload.pass(on_progress) {
            Ok(()) if sweep_has_ended => break,
            Ok(()) => {
                is_outage_reported = false;
                // A slow pass is followed by a longer pause, to leave the CPU to the jobs.
                let pause = interval.max(start.elapsed() * 4).min(MAX_INTERVAL * 2);
                let _ = sweep_running.recv_timeout(pause);
                interval = MAX_INTERVAL.min(interval * 2);
            }
            Err(error) => {
                let Some(delay) = upload.retry_delay(&error) else {
                    return Err(error);
                };
                if sweep_has_ended && upload.failures >= MAX_FINAL_TRIES {
                    return Err(error);
                }
                if !is_outage_reported {
                    on_event(Event::Retrying(error));
                    is_outage_reported = true;
                }
                thread::sleep(delay);
            }
        }
    }
    upload.uploader.mark_preempted()?;
    upload.check_rejections()?;
    Ok(upload.sent_runs())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A thread that reports progress `count` times, 10 ms apart, after the sweep's end.
    fn slow_thread(count: usize) -> BackgroundThread {
        BackgroundThread::spawn(move |sweep_running, on_progress| {
            let _ = sweep_running.recv();
            for _ in 0..count {
                thread::sleep(Duration::from_millis(10));
                on_progress();
            }
        })
        .unwrap()
    }

    #[test]
    fn progress_extends_the_last_wait_only_up_to_its_limit() {
        assert!(slow_thread(10).finish(Duration::MAX));
        assert!(!slow_thread(6000).finish(Duration::from_millis(100)));
    }
}
