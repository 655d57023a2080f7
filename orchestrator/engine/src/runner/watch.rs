//! Watches a running job: requests to stop, its time limit, its inputs and its memory.

use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant, SystemTime};

use launch::Supervised;
use store::AttemptFolder;
use sweeps::{Host, InputError};

use super::channel::ControlChannel;
use super::writers::wait_for_writers;
use super::{AttemptSpec, RunnerRequest};
use crate::machine;

/// How often a running job is looked at.
const INTERVAL: Duration = Duration::from_millis(250);
/// The time to save in after SIGTERM: a training first ends its step, which can be slow on a CPU.
const GRACE: Duration = Duration::from_secs(120);
/// The same for a job that is over its time limit, and has more likely hung.
const TIMEOUT_GRACE: Duration = Duration::from_secs(5);
/// Slurm may signal a job's processes this long before it signals their runner. A program that
/// exits with 0 in that time may only have saved, and nothing tells it from one that has finished.
const SIGNAL_LAG: Duration = Duration::from_secs(1);
/// Checking the inputs takes at most one part in this many of the time.
const CHECKING_PART: u32 = 200;
/// The longest pause between two searches for a job's ranks. Each search reads the process table.
const MAX_RANK_SEARCH_PAUSE: Duration = Duration::from_secs(10);

/// Why a job was stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    Asked,
    Timeout(Duration),
    InputChanged(String),
}

/// A job of which no process is left.
pub struct Watched {
    pub status: ExitStatus,
    pub stop: Option<Stop>,
    pub gpu_memory: Option<u64>,
    /// The number of its ranks, if it was seen to have several.
    pub world_size: Option<usize>,
    /// The output files whose background writers had to be killed after the program had succeeded.
    pub unclosed_files: Vec<PathBuf>,
}

/// Checks a job's inputs against the plan.
pub struct Inputs<'a> {
    order: &'a AttemptSpec,
    host: Host,
    last_good: SystemTime,
    next: Instant,
    /// The last look found a change. An editor that saves by renaming causes one for a moment.
    suspect: bool,
}

impl<'a> Inputs<'a> {
    pub fn new(order: &'a AttemptSpec) -> Self {
        // A node writes to its job's folder only.
        let host = machine::planning_host(&order.store, order.node.is_some());
        Self {
            order,
            host,
            last_good: SystemTime::now(),
            next: Instant::now(),
            suspect: false,
        }
    }

    pub fn check(&mut self) -> Result<(), InputError> {
        let (time, start) = (SystemTime::now(), Instant::now());
        for (input, path) in self.order.inputs.values() {
            input.check_at(path, &self.host)?;
        }
        self.last_good = time;
        self.next = Instant::now() + (start.elapsed() * CHECKING_PART).min(Duration::from_secs(60));
        Ok(())
    }

    /// A time at which the inputs were still as planned.
    pub fn last_good(&self) -> SystemTime {
        self.last_good
    }

    /// Looks now and then while the job runs, since an edit that is undone before the job ends,
    /// as by switching branches and back, would pass the check before the commit.
    fn lasting_change(&mut self) -> Option<InputError> {
        if Instant::now() < self.next {
            return None;
        }
        let change = self
            .check()
            .err()
            .filter(|error| !matches!(error, InputError::Unreadable { .. }));
        let seen_before = std::mem::replace(&mut self.suspect, change.is_some());
        change.filter(|_| seen_before)
    }
}

/// Returns when the job has ended and every one of its processes is gone.
pub fn watch(
    mut job: Supervised,
    order: &AttemptSpec,
    files: &AttemptFolder,
    inputs: &mut Inputs<'_>,
    line: &mut ControlChannel,
) -> io::Result<Watched> {
    let started = Instant::now();
    let (mut stop, mut kill_at, mut peak, mut looked) = (None, None::<Instant>, 0, started);
    let asked = |at_once| (Stop::Asked, if at_once { Duration::ZERO } else { GRACE });
    let (mut world_size, mut next_rank_search) = (None, started);
    let status = loop {
        let heard = line.recv(Some(INTERVAL))?;
        if let Some(status) = job.try_wait()? {
            break status;
        }
        let mut reasons = Vec::new();
        if let Some(RunnerRequest::Stop { at_once }) = heard {
            reasons.push(asked(at_once));
        }
        if looked.elapsed() >= INTERVAL {
            looked = Instant::now();
            peak = order
                .gpus
                .iter()
                .map(|card| card.used_by(order.tag))
                .fold(peak, u64::max);
            if world_size.is_none() && looked >= next_rank_search {
                world_size = order.tag.world_size();
                next_rank_search = looked + (started.elapsed() / 8).min(MAX_RANK_SEARCH_PAUSE);
            }
            let over = order
                .job
                .resources
                .timeout
                .filter(|limit| started.elapsed() > *limit);
            let change = inputs.lasting_change();
            reasons.extend(
                change.map(|change| (Stop::InputChanged(change.to_string()), Duration::ZERO)),
            );
            reasons.extend(over.map(|limit| (Stop::Timeout(limit), TIMEOUT_GRACE)));
            reasons.extend(files.stop_requested().map(asked));
        }
        for (reason, grace) in reasons {
            if stop.is_none() && !grace.is_zero() {
                job.terminate();
            }
            if stop.is_none() || matches!(reason, Stop::InputChanged(_)) {
                stop = Some(reason);
            }
            kill_at = kill_at.into_iter().chain([Instant::now() + grace]).min();
        }
        if kill_at.is_some_and(|time| Instant::now() >= time) {
            job.kill();
        }
    };
    let mut unclosed_files = Vec::new();
    if stop.is_none() && status.success() {
        let checkpoints = order.store.job(order.job.id).checkpoints();
        let folders = [files.out().to_owned(), checkpoints];
        unclosed_files = wait_for_writers(&mut job, order.tag, &folders, line)?;
    }
    let ended = Instant::now();
    while order.node.is_some() && !line.signalled && ended.elapsed() < SIGNAL_LAG {
        line.recv(Some(INTERVAL))?;
    }
    // A shutdown signals every process, so the job may have obeyed before we passed it on.
    let stop = stop.or(line.signalled.then_some(Stop::Asked));
    if order.node.is_some() && line.signalled {
        kill_at = kill_at.or(Some(ended + GRACE));
    }
    // A shell dies of SIGTERM at once, while the program that it started is still saving.
    while kill_at.is_some_and(|time| Instant::now() < time) && job.group_lives()? {
        let at_once = matches!(
            line.recv(Some(INTERVAL))?,
            Some(RunnerRequest::Stop { at_once: true })
        );
        kill_at = kill_at.filter(|_| !at_once && files.stop_requested() != Some(true));
    }
    job.clear()?;
    Ok(Watched {
        status,
        stop,
        gpu_memory: (peak > 0).then_some(peak),
        world_size,
        unclosed_files,
    })
}
