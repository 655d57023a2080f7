//! Monitors a running job: stop requests, its timeout, its inputs and its use of GPUs.

use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use launch::{Gpu, GpuSampler, GpuSamples, SupervisedJob};
use store::AttemptFolder;

use super::channel::ControlChannel;
use super::inputs::InputChecker;
use super::writers::wait_for_writers;
use super::{AttemptSpec, RunnerRequest};

/// How often a running job is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The time between SIGTERM and SIGKILL. A training finishes its step before it saves, and a step
/// can be slow on a CPU.
pub const GRACE_PERIOD: Duration = Duration::from_secs(120);
/// The time between SIGTERM and SIGKILL for a job that has timed out, and so has probably hung.
const TIMEOUT_GRACE_PERIOD: Duration = Duration::from_secs(5);
/// Slurm may signal a job's processes this long before it signals their runner. A program that
/// exits with 0 in between may only have saved its state, so the runner waits for a late signal.
const SLURM_SIGNAL_LAG: Duration = Duration::from_secs(1);
/// The longest pause between two searches for a job's ranks. Each search reads the process table.
const MAX_RANK_SEARCH_PAUSE: Duration = Duration::from_secs(10);

/// Why the runner stopped a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StopReason {
    /// The coordinator, `orch cancel` or a signal asked for it.
    Requested,
    /// The job ran for longer than this limit.
    Timeout(Duration),
    /// An input changed, as this message describes.
    InputChanged(String),
}

/// What the runner observed of a job whose processes are all gone.
pub struct ProcessReport {
    /// The exit status of the job's first process.
    pub status: ExitStatus,
    pub stop_reason: Option<StopReason>,
    pub usage: Usage,
    /// The output files that background processes still had open when they were killed, after the
    /// program had exited with 0.
    pub unclosed_files: Vec<PathBuf>,
}

/// What a job was seen to use while it ran.
#[derive(Default)]
pub struct Usage {
    pub gpus: GpuSamples,
    /// The number of the job's ranks, if it had several.
    pub world_size: Option<usize>,
    /// The running time at which to search for ranks again.
    next_rank_search: Duration,
    /// Started with the first sample, so that a very short job does not pay for a thread.
    sampler: Option<GpuSampler>,
}

impl Usage {
    /// Takes a sample of a job that has been running for `elapsed`.
    fn sample(&mut self, spec: &AttemptSpec, elapsed: Duration) -> io::Result<()> {
        let Some(sampler) = &self.sampler else {
            // On Slurm, orch does not know for certain which of a node's GPUs a job was given.
            let search_others = !spec.is_on_slurm();
            self.sampler = Some(GpuSampler::start(
                spec.tag,
                spec.gpus.clone(),
                search_others,
            )?);
            return self.sample(spec, elapsed);
        };
        let gpus = sampler.samples();
        for gpu in &gpus.unassigned[self.gpus.unassigned.len()..] {
            tracing::warn!("{}", unassigned_gpu_note(gpu));
        }
        self.gpus = gpus;
        if self.world_size.is_none() && elapsed >= self.next_rank_search {
            self.world_size = spec.tag.world_size();
            self.next_rank_search = elapsed + (elapsed / 8).min(MAX_RANK_SEARCH_PAUSE);
        }
        Ok(())
    }
}

/// The warning for a program that has held memory on a GPU that it was not given.
pub fn unassigned_gpu_note(gpu: &Gpu) -> String {
    format!(
        "the program used {gpu}, which it was not given; check that it leaves CUDA_VISIBLE_DEVICES as orch sets it"
    )
}

/// The progress of stopping a job: first SIGTERM, and SIGKILL after a grace period.
#[derive(Default)]
struct Shutdown {
    /// `None` as long as the job is allowed to run.
    reason: Option<StopReason>,
    kill_at: Option<Instant>,
}

impl Shutdown {
    /// Starts to stop the job, or shortens the grace period of a stop that is under way.
    fn begin(&mut self, job: &SupervisedJob, reason: StopReason, grace_period: Duration) {
        if self.reason.is_none() {
            tracing::debug!(?reason, ?grace_period, "stopping the job");
            if !grace_period.is_zero() {
                job.terminate();
            }
        }
        // A changed input overrides any other reason, since it also invalidates the checkpoints.
        if self.reason.is_none() || matches!(reason, StopReason::InputChanged(_)) {
            self.reason = Some(reason);
        }
        let kill_at = Instant::now() + grace_period;
        self.kill_at = Some(self.kill_at.map_or(kill_at, |earlier| earlier.min(kill_at)));
    }

    /// Handles a request to stop the job, without a grace period if `at_once` is set.
    fn request(&mut self, job: &SupervisedJob, at_once: bool) {
        let grace_period = if at_once {
            Duration::ZERO
        } else {
            GRACE_PERIOD
        };
        self.begin(job, StopReason::Requested, grace_period);
    }
}

/// Monitors a job until it has ended and all its processes are gone.
pub fn run_to_end(
    mut job: SupervisedJob,
    spec: &AttemptSpec,
    files: &AttemptFolder,
    inputs: &mut InputChecker<'_>,
    channel: &mut ControlChannel,
) -> io::Result<ProcessReport> {
    let started = Instant::now();
    let mut last_poll = started;
    let mut shutdown = Shutdown::default();
    let mut usage = Usage::default();
    let status = loop {
        let request = channel.recv(Some(POLL_INTERVAL))?;
        if let Some(status) = job.try_wait()? {
            break status;
        }
        if let Some(RunnerRequest::Stop { at_once }) = request {
            shutdown.request(&job, at_once);
        }
        if last_poll.elapsed() >= POLL_INTERVAL {
            last_poll = Instant::now();
            usage.sample(spec, started.elapsed())?;
            if let Some(change) = inputs.poll() {
                let reason = StopReason::InputChanged(change.to_string());
                shutdown.begin(&job, reason, Duration::ZERO);
            }
            if let Some(limit) = spec.job.resources.timeout
                && started.elapsed() > limit
            {
                shutdown.begin(&job, StopReason::Timeout(limit), TIMEOUT_GRACE_PERIOD);
            }
            if let Some(at_once) = files.stop_requested() {
                shutdown.request(&job, at_once);
            }
        }
        if shutdown.kill_at.is_some_and(|time| Instant::now() >= time) {
            job.kill();
        }
    };

    if let Some(sampler) = usage.sampler.take() {
        usage.gpus = sampler.samples();
    }

    let mut unclosed_files = Vec::new();
    if shutdown.reason.is_none() && status.success() {
        let checkpoints = spec.store.job(spec.job.id).checkpoints();
        let folders = [files.out().to_owned(), checkpoints];
        unclosed_files = wait_for_writers(&mut job, spec.tag, &folders, channel)?;
    }
    if spec.is_on_slurm() {
        let ended = Instant::now();
        while !channel.signalled && ended.elapsed() < SLURM_SIGNAL_LAG {
            channel.recv(Some(POLL_INTERVAL))?;
        }
        if channel.signalled {
            shutdown.kill_at.get_or_insert(ended + GRACE_PERIOD);
        }
    }
    // A system shutdown signals every process, so the job may have exited before the runner could
    // pass the signal on.
    if channel.signalled {
        shutdown.reason.get_or_insert(StopReason::Requested);
    }
    if let Some(deadline) = shutdown.kill_at {
        wait_for_process_group(&mut job, deadline, files, channel)?;
    }
    job.kill_and_wait()?;
    Ok(ProcessReport {
        status,
        stop_reason: shutdown.reason,
        usage,
        unclosed_files,
    })
}

/// Gives the rest of a stopped job's process group until `deadline` to exit. A shell dies of SIGTERM
/// at once, while the program that it started is still saving.
fn wait_for_process_group(
    job: &mut SupervisedJob,
    deadline: Instant,
    files: &AttemptFolder,
    channel: &mut ControlChannel,
) -> io::Result<()> {
    while Instant::now() < deadline && job.group_has_processes()? {
        let request = channel.recv(Some(POLL_INTERVAL))?;
        if matches!(request, Some(RunnerRequest::Stop { at_once: true }))
            || files.stop_requested() == Some(true)
        {
            break;
        }
    }
    Ok(())
}
