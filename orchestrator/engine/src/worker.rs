//! The worker: a process of the `orch` binary that runs one job of a built-in stage.
//!
//! The runner writes a [`StageContext`] to a file and starts the worker on it. The worker passes the
//! context to [`crate::workload::Workload::run_stage`], and reports the outcome by its exit status.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use serde::{Deserialize, Serialize};
use store::{AttemptFolder, IoContext};
use sweeps::{Job, Name, Params};

use crate::exit::Exit;
use crate::names::short;
use crate::runner::AttemptSpec;
use crate::workload::Workloads;

/// The hidden subcommand that starts a worker.
pub const SUBCOMMAND: &str = "worker";

/// The progress file is written at most this often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

/// Set by SIGINT and SIGTERM.
static STOP_REQUESTED: AtomicBool = AtomicBool::new(false);

/// How a stage ended, if not with an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StageOutcome {
    /// The stage's output is complete.
    Finished,
    /// The stage saw [`StageContext::stop_requested`], and has saved what it needs to continue.
    Interrupted,
}

/// What a stage computes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    Cpu,
    /// The first GPU in `CUDA_VISIBLE_DEVICES`.
    Gpu,
}

/// A finished job whose output a stage reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dependency {
    pub params: Params,
    /// The finished job's output folder.
    pub folder: PathBuf,
}

/// Everything that a stage needs to run one job.
#[derive(Debug, Serialize, Deserialize)]
pub struct StageContext {
    pub job: Job,
    /// The paths of the job's inputs on this host, by role.
    pub inputs: BTreeMap<Name, PathBuf>,
    /// The job's dependencies, by role.
    pub needs: BTreeMap<Name, Dependency>,
    /// The attempt's output folder, which exists and is empty. The runner syncs it to the disk.
    pub out: PathBuf,
    /// An existing folder that all the job's attempts share. It is deleted when the job succeeds.
    pub checkpoints: PathBuf,
    pub device: Device,
    /// The number of CPU threads to use, which is also in `RAYON_NUM_THREADS`.
    pub threads: usize,
    #[serde(rename = "reporter")]
    pub progress: ProgressWriter,
}

impl StageContext {
    fn new(spec: &AttemptSpec, files: &AttemptFolder) -> Result<Self> {
        let mut needs = BTreeMap::new();
        for (role, params) in &spec.needs {
            let folder = spec.store.job(spec.job.needs[role]).finished_output()?;
            let dependency = Dependency {
                params: params.clone(),
                folder: folder
                    .with_context(|| format!("the result of `{role}` has been deleted"))?,
            };
            needs.insert(role.clone(), dependency);
        }
        let inputs = spec
            .inputs
            .iter()
            .map(|(role, (_, path))| (role.clone(), path.clone()));
        Ok(Self {
            job: spec.job.clone(),
            inputs: inputs.collect(),
            needs,
            out: files.out().to_owned(),
            checkpoints: spec.store.job(spec.job.id).checkpoints(),
            device: if spec.gpu_count() == 0 {
                Device::Cpu
            } else {
                Device::Gpu
            },
            threads: spec.threads,
            progress: ProgressWriter::new(files.progress()),
        })
    }

    /// The path of the input with this role.
    pub fn input(&self, role: &str) -> Result<&Path> {
        let path = self.inputs.get(role).map(PathBuf::as_path);
        path.with_context(|| format!("the job has no input `{role}`"))
    }

    /// The dependency with this role.
    pub fn dependency(&self, role: &str) -> Result<&Dependency> {
        let dependency = self.needs.get(role);
        dependency.with_context(|| format!("the job does not depend on `{role}`"))
    }

    /// The flag that SIGINT and SIGTERM set. A long stage polls it, and then saves and stops.
    pub fn stop_requested(&self) -> &'static AtomicBool {
        &STOP_REQUESTED
    }
}

/// The content of a worker's progress file, which the live view and `orch status` show.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The number of finished steps, out of `total`.
    pub done: u64,
    pub total: u64,
    /// An estimate from the rate of this attempt so far.
    pub seconds_left: Option<f64>,
    /// Named values such as the epoch and the loss. A value that is not finite is `None`.
    pub values: Vec<(String, Option<f64>)>,
}

/// Writes a worker's [`Progress`] to a file, at a limited rate.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProgressWriter {
    file: PathBuf,
    /// `None` before the first update.
    #[serde(skip)]
    timing: Mutex<Option<Timing>>,
}

/// The times of a [`ProgressWriter`]'s updates. The rate is measured from the first update, which
/// leaves out the loading time and the steps of earlier attempts.
#[derive(Debug)]
struct Timing {
    first_update: Instant,
    done_at_first_update: u64,
    next_write: Instant,
}

impl ProgressWriter {
    fn new(file: PathBuf) -> Self {
        Self {
            file,
            timing: Mutex::default(),
        }
    }

    /// Reports that `done` of `total` steps are finished. Cheap enough to call at every step.
    pub fn update(&self, done: u64, total: u64, values: &[(&str, f64)]) {
        let Ok(mut timing) = self.timing.try_lock() else {
            return;
        };
        let now = Instant::now();
        let timing = timing.get_or_insert(Timing {
            first_update: now,
            done_at_first_update: done,
            next_write: now,
        });
        if now < timing.next_write {
            return;
        }
        timing.next_write = now + PROGRESS_INTERVAL;
        let seconds = (now - timing.first_update).as_secs_f64();
        let steps = done.saturating_sub(timing.done_at_first_update);
        let steps_left = total.saturating_sub(done);
        let values = values
            .iter()
            .map(|&(name, value)| (name.to_owned(), Some(value)));
        let progress = Progress {
            done,
            total,
            seconds_left: (steps > 0).then(|| seconds / steps as f64 * steps_left as f64),
            values: values.collect(),
        };
        // A job must not fail because its progress cannot be shown.
        if let Err(error) = store::replace_json(&self.file, &progress) {
            tracing::debug!("cannot report progress: {error}");
        }
    }
}

/// Writes an attempt's [`StageContext`], and returns the command that starts a worker on it.
pub fn command(spec: &AttemptSpec, files: &AttemptFolder) -> Result<Command> {
    let context = serde_json::to_vec(&StageContext::new(spec, files)?)?;
    let path = files.params();
    fs::write(&path, context).io_context("write", &path)?;
    let mut command = launch::self_command();
    command.arg(SUBCOMMAND).arg(path);
    command.env("RAYON_NUM_THREADS", spec.threads.to_string());
    Ok(command)
}

/// The entry point of a worker. `context_file` holds its [`StageContext`].
pub fn main(context_file: &Path, workloads: Workloads) -> Result<Exit> {
    let context: StageContext = store::read_json(context_file)?
        .with_context(|| format!("{} is missing", context_file.display()))?;
    let _span = tracing::debug_span!("job", id = %short(context.job.id)).entered();
    let workload = workloads.of(&context.job);
    workload.init_worker(&context)?;
    install_signal_handlers()?;
    tracing::debug!(stage = %context.job.stage, device = ?context.device, "running the stage");
    Ok(match workload.run_stage(&context)? {
        StageOutcome::Finished => Exit::Done,
        StageOutcome::Interrupted => Exit::Suspended,
    })
}

/// Makes SIGINT and SIGTERM set [`STOP_REQUESTED`], so that the worker can save first.
fn install_signal_handlers() -> nix::Result<()> {
    extern "C" fn request_stop(_signal: i32) {
        STOP_REQUESTED.store(true, Ordering::Relaxed);
    }

    let handler = SigHandler::Handler(request_stop);
    let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_ignores_the_steps_of_earlier_attempts() {
        let folder = tempfile::tempdir().unwrap();
        let writer = ProgressWriter::new(folder.path().join("progress.json"));
        let read = || store::read_json::<Progress>(&writer.file).unwrap().unwrap();

        writer.update(90, 100, &[("loss", f64::NAN)]);
        assert_eq!(read().seconds_left, None);
        assert_eq!(read().values, [("loss".to_owned(), None)]);

        std::thread::sleep(PROGRESS_INTERVAL);
        writer.update(91, 100, &[]);
        assert!(read().seconds_left >= Some(9.0 * PROGRESS_INTERVAL.as_secs_f64()));
    }
}
