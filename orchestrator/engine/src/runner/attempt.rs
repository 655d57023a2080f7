//! One attempt at a job, from taking the job's lock to committing the outcome.

use std::io::ErrorKind;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use diagnostic::quoted_list;
use launch::Reservation;
use store::{
    Attempt, AttemptEnd, AttemptFolder, Failure, FailureCause, GpuInfo, JobFolder, JobLock,
    Outcome, ParamsWatch, StartMode,
};

use super::channel::ControlChannel;
use super::inputs::InputChecker;
use super::log::JobLog;
use super::monitor::{self, ProcessReport, StopReason};
use super::out_of_memory::is_out_of_memory;
use super::{AttemptResult, AttemptSpec, kill_orphans};
use crate::exit::{Exit, explain};
use crate::machine;
use crate::names::short;
use crate::workload::Workload;

/// The kernel stamps files with a coarse clock, which can be this far behind [`SystemTime::now`].
const FILE_TIME_TOLERANCE: Duration = Duration::from_millis(50);

/// Makes one attempt, unless the job has ended meanwhile, is locked, or no longer fits its GPUs.
///
/// A job that fails gives [`AttemptResult::Ended`]. An error is one of the store or the machine; it
/// is also written to the job's log, and leaves the job pending.
pub fn run(
    spec: &AttemptSpec,
    workload: &dyn Workload,
    channel: &mut ControlChannel,
) -> Result<AttemptResult> {
    let _span = tracing::debug_span!("job", id = %short(spec.job.id)).entered();
    catch_panic(|| lock_and_run(spec, workload, channel)).map_err(|message| anyhow!(message))?
}

/// Locks the job and runs an attempt, unless the job is claimed or already has a new outcome.
fn lock_and_run(
    spec: &AttemptSpec,
    workload: &dyn Workload,
    channel: &mut ControlChannel,
) -> Result<AttemptResult> {
    let folder = spec.store.job(spec.job.id);
    spec.store.check_free_space()?;
    let Some(lock) = folder.try_lock()? else {
        return Ok(AttemptResult::AlreadyClaimed);
    };
    let may_run_here = match spec.slurm_task() {
        Some((array, _)) => folder.is_submitted_as(array)?,
        None => folder.submission()?.is_none(),
    };
    if !may_run_here {
        return Ok(AttemptResult::AlreadyClaimed);
    }
    let mut previous_world_size = None;
    if let Some(previous) = folder.last_attempt()? {
        let is_new_failure = previous.failure().is_some() && previous.number > spec.known_attempt;
        if is_new_failure || previous.success().is_some() {
            return Ok(AttemptResult::Ended(previous.into()));
        }
        if previous.end.is_none() {
            // The previous runner was killed, and its job may still be writing checkpoints.
            kill_orphans(&previous)?;
        }
        previous_world_size = previous.world_size;
    }
    lock.check_quota()?;
    let Some(reservation) = reserve_gpus(spec)? else {
        return Ok(AttemptResult::GpuFull);
    };

    let mut record = new_record(spec, folder.latest_attempt_number()? + 1);
    if !spec.job.is_built_in() {
        let start = lock.start_mode(record.number, spec.job.is_resumable())?;
        record.start = Some(start);
        if start != StartMode::Fresh {
            record.world_size = previous_world_size;
        }
    }
    let files = lock.begin(&record)?;
    let mut attempt = ActiveAttempt {
        spec,
        workload,
        log: JobLog::open(&files)?,
        folder,
        lock,
        files,
        record,
        peak_gpu_memory: None,
    };
    if let Err(error) = attempt.run_and_commit(reservation, channel) {
        attempt.log.write_runner_error(&explain(&error));
        return Err(error);
    }
    Ok(AttemptResult::Ended(attempt.record.into()))
}

/// Reserves the attempt's GPU memory. Returns `None` if one of the GPUs has no room.
fn reserve_gpus(spec: &AttemptSpec) -> Result<Option<Reservation>> {
    // On a node, Slurm has reserved the GPUs.
    let gpus = if spec.is_on_slurm() {
        &[]
    } else {
        &spec.gpus[..]
    };
    match spec.reservations.reserve(gpus, spec.gpu_memory, spec.tag) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        reserved => Ok(reserved?),
    }
}

/// The record of an attempt that is about to start.
fn new_record(spec: &AttemptSpec, number: u32) -> Attempt {
    let gpus = spec.gpus.iter().map(|gpu| GpuInfo {
        index: gpu.index,
        uuid: gpu.uuid.clone(),
        name: gpu.name.clone(),
    });
    Attempt {
        number,
        sweep: spec.sweep,
        process_tag: spec.tag.to_string(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        git_commit: spec.git_commit.clone(),
        host: store::hostname(),
        slurm_job: spec.slurm_task().map(|(_, id)| id.clone()),
        gpus: gpus.collect(),
        threads: spec.threads,
        started: store::now(),
        end: None,
        start: None,
        resumable: spec.job.is_resumable(),
        world_size: None,
        notes: Vec::new(),
    }
}

/// An attempt whose start is recorded in the store, and whose outcome is not yet.
struct ActiveAttempt<'a> {
    spec: &'a AttemptSpec,
    workload: &'a dyn Workload,
    log: JobLog,
    folder: JobFolder,
    lock: JobLock,
    files: AttemptFolder,
    record: Attempt,
    peak_gpu_memory: Option<u64>,
}

impl ActiveAttempt<'_> {
    /// Runs the job, releases its GPUs, and stores the attempt's end.
    fn run_and_commit(
        &mut self,
        reservation: Reservation,
        channel: &mut ControlChannel,
    ) -> Result<()> {
        // A panic may be caused by this job's output, so it fails the job and not the sweep.
        let outcome = catch_panic(|| self.run(channel)).unwrap_or_else(|message| {
            self.log.write_runner_error(&message);
            Ok(self.failed(FailureCause::Error, message))
        })?;
        drop(reservation);
        self.record.end = Some(AttemptEnd {
            at: store::now(),
            gpu_memory: self.peak_gpu_memory,
            outcome,
        });
        self.lock.commit(&self.record)?;
        let succeeded = self.record.success().is_some();
        tracing::debug!(succeeded, "committed the attempt");
        // A user's program may keep its best model among its checkpoints, so those wait for `gc`.
        if succeeded && self.spec.job.is_built_in() {
            self.lock.discard_checkpoints()?;
        }
        Ok(())
    }

    /// Runs the job until all its processes are gone.
    fn run(&mut self, channel: &mut ControlChannel) -> Result<Outcome> {
        let spec = self.spec;
        let mut inputs = InputChecker::new(spec);
        if let Err(change) = inputs.check() {
            return Ok(self.failed(FailureCause::InputChanged, change.to_string()));
        }
        let mut command = self.command()?;
        // Not the whole command: its environment may hold credentials.
        tracing::debug!(
            attempt = self.record.number,
            program = ?command.get_program(),
            args = ?Vec::from_iter(command.get_args()),
            gpus = ?Vec::from_iter(spec.gpus.iter().map(|gpu| gpu.index)),
            threads = spec.threads,
            start = ?self.record.start,
            "starting the job"
        );
        let params_watch = ParamsWatch::start(&spec.job, &self.files.params());
        let process = match channel.supervisor.spawn(&mut command, spec.tag) {
            Ok(process) => process,
            Err(error) => {
                let program = command.get_program().display();
                let message = format!("cannot start `{program}`: {error}");
                return Ok(self.failed(FailureCause::Error, message));
            }
        };
        let report = monitor::run_to_end(process, spec, &self.files, &mut inputs, channel)?;
        // Read before the runner logs anything, since the last lines tell why a program has failed.
        let tail = self.files.log_tail();
        tracing::debug!(status = %report.status, "the job's processes have ended");
        self.record_observations(&report);
        let unused_parameter = params_watch.finish(&spec.job, &self.folder)?;

        let input_change = match &report.stop_reason {
            Some(StopReason::InputChanged(message)) => Some(message.clone()),
            _ => inputs.check().err().map(|change| change.to_string()),
        };
        if let Some(message) = input_change {
            self.discard_progress_since(inputs.last_unchanged())?;
            return Ok(self.failed(FailureCause::InputChanged, message));
        }
        self.outcome(&report, unused_parameter, tail)
    }

    /// The workload's command, with the job's log, GPUs and W&B run.
    fn command(&self) -> Result<Command> {
        let spec = self.spec;
        let mut command = self.workload.command(spec, &self.files)?;
        self.log.attach(&mut command)?;
        // Slurm sets CUDA_VISIBLE_DEVICES itself for a job with GPUs.
        if !spec.is_on_slurm() || spec.gpu_count() == 0 {
            command.envs(machine::gpu_variables(&spec.gpus, spec.job.is_built_in()));
        }
        if let Some(start) = self.record.start {
            let continues = start != StartMode::Fresh;
            command.envs(spec.wandb.for_attempt(&self.folder, continues)?);
        }
        Ok(command)
    }

    /// Copies the job's measured usage, and notes on unassigned GPUs and open files, to its record.
    fn record_observations(&mut self, report: &ProcessReport) {
        self.peak_gpu_memory = report.usage.gpus.peak_memory;
        for gpu in &report.usage.gpus.unassigned {
            self.record.notes.push(monitor::unassigned_gpu_note(gpu));
        }
        self.record.world_size = report.usage.world_size.or(self.record.world_size);
        if !report.unclosed_files.is_empty() {
            let names = report
                .unclosed_files
                .iter()
                .filter_map(|file| file.file_name());
            self.record.notes.push(format!(
                "{}: a background process still had it open when the job ended, so it may be incomplete",
                quoted_list(names.map(|name| name.display()))
            ));
        }
    }

    /// Decides the outcome of a job whose inputs have not changed. `unused_parameter` is the error of
    /// a program that has not read a parameter that it needs, and `tail` is the end of the log.
    fn outcome(
        &mut self,
        report: &ProcessReport,
        unused_parameter: Option<String>,
        tail: String,
    ) -> Result<Outcome> {
        let is_worker = self.spec.job.is_built_in();
        let status = report.status;
        // A worker exits with 0 only if it has finished. A user's program may also do so after
        // saving its state, when it is told to stop.
        if is_worker && status.success() {
            return Ok(self.collect());
        }
        match report.stop_reason {
            Some(StopReason::Timeout(limit)) => {
                let message = format!("timed out after {}", humantime::format_duration(limit));
                return Ok(self.failed(FailureCause::Timeout, message));
            }
            Some(_) => return Ok(Outcome::Stopped),
            None => {}
        }
        if is_worker && status.code() == Some(Exit::Suspended as i32) {
            return Ok(Outcome::Stopped);
        }
        if !status.success() {
            let cause = if is_out_of_memory(&tail) {
                FailureCause::OutOfMemory
            } else {
                FailureCause::Error
            };
            let mut failure = Failure::from_exit(cause, status, tail);
            // Notes are shown only for results, and the wrong GPU is a likely cause of the failure.
            for gpu in &report.usage.gpus.unassigned {
                failure.message += &format!("; {}", monitor::unassigned_gpu_note(gpu));
            }
            return Ok(Outcome::Failed(failure));
        }
        if let Some(message) = unused_parameter {
            return Ok(self.failed(FailureCause::UnusedParameter, message));
        }
        // On a full disk, a program may have lost its last lines or files without noticing.
        self.spec.store.check_not_full()?;
        self.lock.check_quota()?;
        Ok(self.collect())
    }

    /// The outcome of a job that has finished: success, unless the workload rejects its output.
    fn collect(&mut self) -> Outcome {
        match self.workload.collect(self.spec, &self.record) {
            Ok(collected) => {
                self.record.notes.extend(collected.notes);
                Outcome::Succeeded(collected.metrics)
            }
            Err(error) => self.failed(FailureCause::Error, format!("{error:#}")),
        }
    }

    fn failed(&self, cause: FailureCause, message: String) -> Outcome {
        Outcome::Failed(Failure::new(cause, message, self.files.log_tail()))
    }

    /// Deletes what the next attempt would continue from, if any of it was written after `time`.
    /// Such files may come from a changed input, and would taint the result once the input is restored.
    fn discard_progress_since(&self, time: SystemTime) -> Result<()> {
        let output_is_inherited = self.record.start.is_some();
        if written_since(&self.folder.checkpoints(), time)
            || output_is_inherited && written_since(self.files.out(), time)
        {
            self.lock.discard_progress(&self.files)?;
        }
        Ok(())
    }
}

/// Calls `function`, and turns a panic into a message that blames the runner.
fn catch_panic<T>(function: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(function)).map_err(|payload| {
        let message = match payload.downcast_ref::<String>() {
            Some(message) => message,
            None => payload
                .downcast_ref::<&str>()
                .copied()
                .unwrap_or("no message"),
        };
        format!("orch's runner panicked, which is a bug in orch: {message}")
    })
}

/// Whether a file, or anything in a folder, may have been modified since `time`.
pub fn written_since(path: &Path, time: SystemTime) -> bool {
    store::modified_since(path, time - FILE_TIME_TOLERANCE)
}
