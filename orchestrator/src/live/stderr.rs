//! Writes to stderr without ever blocking a running sweep.
//!
//! A write blocks while a pipe is full or a terminal is paused with Ctrl-S. So for as long as a
//! [`BackgroundStderr`] exists, messages and log events are queued, and one thread writes them.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use engine::coordinator::{Observer, SweepReport};
use engine::executor::slurm::describe_pending;
use engine::scheduler::WaitReason;
use nix::sys::signal::{SigSet, Signal};

use super::{LiveView, stall_reason, summary};
use crate::output::{clean, counted};

/// Once this many bytes wait to be written, further messages are dropped and counted.
const MAX_QUEUED_BYTES: usize = 16 << 20;
/// How long an interrupted sweep waits for its last messages to be written.
const INTERRUPTED_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// Without a terminal, the sweep's summary is written at least this often.
const SUMMARY_INTERVAL: Duration = Duration::from_secs(60);

/// `None` while writes go straight to stderr.
static QUEUE: Mutex<Option<Queue>> = Mutex::new(None);
/// Signalled whenever [`QUEUE`] changes.
static CHANGED: Condvar = Condvar::new();

/// What the writer thread has yet to write.
#[derive(Default)]
struct Queue {
    text: String,
    dropped_messages: usize,
    /// Only the latest report is drawn.
    report: Option<SweepReport>,
    /// Set to make the thread write what is left, clear the live view, and end.
    is_closing: bool,
}

fn lock_queue() -> MutexGuard<'static, Option<Queue>> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Changes the queue, and wakes the writer thread. Returns `false` if there is no queue.
fn update_queue(change: impl FnOnce(&mut Queue)) -> bool {
    let is_queued = lock_queue().as_mut().map(change).is_some();
    CHANGED.notify_all();
    is_queued
}

/// Writes whole lines. Errors are ignored, so that a closed terminal does not end a sweep.
fn write_lines(text: &str) {
    let is_queued = update_queue(|queue| {
        if queue.text.len() < MAX_QUEUED_BYTES {
            queue.text += text;
        } else {
            queue.dropped_messages += 1;
        }
    });
    if !is_queued {
        let _ = io::stderr().write_all(text.as_bytes());
    }
}

/// Prints a message on stderr, from any thread. The message stays above a sweep's live view.
pub fn say(text: &str) {
    write_lines(&clean(text));
}

/// The writer for `tracing`, whose events take the same way as [`say`]'s messages.
pub struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        write_lines(&String::from_utf8_lossy(event));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Queues all writes to stderr while it exists. Dropping it waits until they are written.
pub struct BackgroundStderr {
    has_live_view: bool,
    flush_timeout: Duration,
}

impl BackgroundStderr {
    /// Starts the writer thread. Only one may exist at a time.
    pub fn start() -> Self {
        let view = LiveView::open();
        let has_live_view = view.is_some();
        *lock_queue() = Some(Queue::default());
        thread::spawn(move || write_queue(view));
        Self {
            has_live_view,
            flush_timeout: Duration::MAX,
        }
    }

    /// The observer that shows a sweep through this queue.
    pub fn observer(&self) -> Arc<dyn Observer> {
        Arc::new(QueueObserver {
            has_live_view: self.has_live_view,
        })
    }

    /// Makes the drop give up soon on a reader that does not read.
    pub fn interrupt(&mut self) {
        self.flush_timeout = INTERRUPTED_FLUSH_TIMEOUT;
    }
}

impl Drop for BackgroundStderr {
    fn drop(&mut self) {
        update_queue(|queue| queue.is_closing = true);
        // After a timeout the queue stays, so that later messages do not block either.
        drop(CHANGED.wait_timeout_while(lock_queue(), self.flush_timeout, |queue| queue.is_some()));
    }
}

/// Queues the coordinator's messages for stderr. Log lines are dropped if a live view is shown.
struct QueueObserver {
    has_live_view: bool,
}

impl Observer for QueueObserver {
    fn message(&self, text: &str) {
        say(text);
    }

    fn log(&self, text: &str) {
        if !self.has_live_view {
            say(text);
        }
    }

    fn report(&self, report: &SweepReport) {
        update_queue(|queue| queue.report = Some(report.clone()));
    }
}

/// The writer thread. It removes the queue when it ends.
fn write_queue(view: Option<LiveView>) {
    // Under `stty tostop`, a write from the background would otherwise suspend the whole process.
    let _ = SigSet::from(Signal::SIGTTOU).thread_block();
    let mut view = view;
    let mut summaries = SummaryLog::new();
    loop {
        let mut guard = lock_queue();
        let Some(queue) = guard.as_mut() else { return };
        let is_closing = queue.is_closing;
        let mut text = mem::take(&mut queue.text);
        let dropped = mem::take(&mut queue.dropped_messages);
        let report = queue.report.take();
        if text.is_empty() && report.is_none() {
            if !is_closing {
                drop(CHANGED.wait(guard));
                continue;
            } else if view.is_none() {
                *guard = None;
                CHANGED.notify_all();
                return;
            }
        }
        drop(guard);

        if dropped > 0 {
            text += &format!(
                "warning: {} lost, since stderr was not read\n",
                counted(dropped, "message")
            );
        }
        if let Some(report) = &report
            && view.is_none()
        {
            text += &summaries.lines(report);
        }
        if is_closing {
            view = None;
        }
        if let Some(view) = &view {
            view.print(&text);
            if let Some(report) = &report {
                view.draw(report);
            }
        } else {
            let _ = io::stderr().write_all(text.as_bytes());
        }
    }
}

/// Stands in for the live view in a log: writes the sweep's summary now and then, and when there is
/// a new reason why jobs wait.
struct SummaryLog {
    last_written: Instant,
    stall_reason: Option<WaitReason>,
    /// Slurm's reasons for pending jobs that have been written.
    slurm_reasons: HashSet<String>,
}

impl SummaryLog {
    fn new() -> Self {
        Self {
            last_written: Instant::now(),
            stall_reason: None,
            slurm_reasons: HashSet::new(),
        }
    }

    /// The lines to write for a report, which are mostly none.
    fn lines(&mut self, report: &SweepReport) -> String {
        let reason = stall_reason(&report.progress);
        let mut has_news = reason.is_some() && reason != self.stall_reason;
        self.stall_reason = reason;
        for reason in report.slurm.keys() {
            has_news |= self.slurm_reasons.insert(reason.clone());
        }
        if !has_news && self.last_written.elapsed() < SUMMARY_INTERVAL {
            return String::new();
        }
        self.last_written = Instant::now();
        let mut text = summary(&report.progress) + "\n" + &describe_pending(&report.slurm);
        for line in report.jobs.iter().filter_map(|job| job.log_line.as_ref()) {
            text += &format!("  {line}\n");
        }
        clean(&text)
    }
}
