//! The process in which one job of a built-in stage runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use serde::{Deserialize, Serialize};
use store::{At, AttemptFolder, JobFolder};
use sweeps::{Job, Key, Params};

use crate::exit::Exit;
use crate::runner::AttemptSpec;

/// The hidden command that starts a worker.
pub const SUBCOMMAND: &str = "worker";

/// Progress is written at most this often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

static INTERRUPT: AtomicBool = AtomicBool::new(false);

/// How a stage ended, if not with an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ended {
    /// Its output is complete.
    Finished,
    /// It saw [`Context::interrupt`], and has saved what it needs to continue.
    Interrupted,
}

/// What a job computes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    Cpu,
    /// The first card that `CUDA_VISIBLE_DEVICES` shows.
    Gpu,
}

/// A finished job that this one reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dependency {
    pub params: Params,
    /// Its committed output.
    pub folder: PathBuf,
}

/// Everything that a stage is given.
#[derive(Debug, Serialize, Deserialize)]
pub struct Context {
    pub job: Job,
    /// Where its inputs are on this host, by role.
    pub inputs: BTreeMap<Key, PathBuf>,
    /// The jobs that it needs, by role.
    pub needs: BTreeMap<Key, Dependency>,
    /// This attempt's output folder. It exists and is empty; the runner syncs it.
    pub out: PathBuf,
    /// A folder that outlasts attempts. It exists, and is deleted once the job has succeeded.
    pub checkpoints: PathBuf,
    pub device: Device,
    /// The CPU threads that are its share. `RAYON_NUM_THREADS` says the same.
    pub threads: usize,
    pub reporter: Reporter,
}

impl Context {
    /// The input of this role.
    pub fn input(&self, role: &str) -> anyhow::Result<&Path> {
        let path = self.inputs.get(role).map(PathBuf::as_path);
        path.with_context(|| format!("the job has no input `{role}`"))
    }

    /// The needed job of this role.
    pub fn need(&self, role: &str) -> anyhow::Result<&Dependency> {
        self.needs
            .get(role)
            .with_context(|| format!("the job does not depend on `{role}`"))
    }

    /// Set by SIGINT and SIGTERM.
    pub fn interrupt(&self) -> &'static AtomicBool {
        &INTERRUPT
    }

    /// Tells the progress bars and `orch status` how far the job has got. Cheap enough for every step.
    pub fn progress(&self, done: u64, total: u64, values: &[(&str, f64)]) {
        self.reporter.report(done, total, values);
    }
}

/// How far a worker has got.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
    /// At the rate of this attempt so far.
    pub seconds_left: Option<f64>,
    /// Such as the epoch and the loss. `None` is not finite.
    pub values: Vec<(String, Option<f64>)>,
}

/// Writes a worker's [`Progress`] to a file.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reporter {
    file: PathBuf,
    #[serde(skip)]
    pace: Mutex<Option<Pace>>,
}

#[derive(Debug)]
struct Pace {
    /// The first report. Rates are measured from it, which leaves out loading and earlier attempts.
    first: (Instant, u64),
    written: Option<Instant>,
}

impl Reporter {
    /// A reporter that writes to `file`.
    pub fn new(file: PathBuf) -> Self {
        Self {
            file,
            pace: Mutex::default(),
        }
    }

    fn report(&self, done: u64, total: u64, values: &[(&str, f64)]) {
        let Ok(mut pace) = self.pace.try_lock() else {
            return;
        };
        let now = Instant::now();
        let pace = pace.get_or_insert(Pace {
            first: (now, done),
            written: None,
        });
        if pace
            .written
            .is_some_and(|written| now - written < PROGRESS_INTERVAL)
        {
            return;
        }
        pace.written = Some(now);
        let (since, steps) = (now - pace.first.0, done.saturating_sub(pace.first.1));
        let seconds_left = (steps > 0)
            .then(|| since.as_secs_f64() / steps as f64 * total.saturating_sub(done) as f64);
        let values = values
            .iter()
            .map(|&(name, value)| (name.to_owned(), Some(value)))
            .collect();
        // A job must not fail for want of a progress bar.
        let _ = store::replace_json(
            &self.file,
            &Progress {
                done,
                total,
                seconds_left,
                values,
            },
        );
    }
}

extern "C" fn note_interrupt(_: i32) {
    INTERRUPT.store(true, Ordering::Relaxed);
}

/// Runs the job that the file describes.
pub fn main(
    assignment: &Path,
    prepare_gpu: fn() -> anyhow::Result<()>,
    run: fn(&Context) -> anyhow::Result<Ended>,
) -> anyhow::Result<Exit> {
    let context: Context =
        store::read_json(assignment)?.context("the worker's assignment is missing")?;
    // This restarts the process, so it comes before the handlers, whose flag would be lost.
    if context.device == Device::Gpu {
        prepare_gpu()?;
    }
    let handler = SigHandler::Handler(note_interrupt);
    let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the handler does nothing but store to an atomic.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(match run(&context)? {
        Ended::Finished => Exit::Done,
        Ended::Interrupted => Exit::Suspended,
    })
}

/// Writes an attempt's [`Context`], and returns the command that starts a worker on it.
pub fn command(order: &AttemptSpec, files: &AttemptFolder) -> anyhow::Result<Command> {
    let context = context(order, &order.store.job(order.job.id), files)?;
    std::fs::write(files.params(), serde_json::to_vec(&context)?).at("write", &files.params())?;
    let mut command = launch::own_program();
    command.arg(SUBCOMMAND).arg(files.params());
    command.env("RAYON_NUM_THREADS", order.threads.to_string());
    Ok(command)
}

fn context(
    order: &AttemptSpec,
    folder: &JobFolder,
    files: &AttemptFolder,
) -> anyhow::Result<Context> {
    let mut needs = BTreeMap::new();
    for (role, params) in &order.needs {
        let needed = order.store.job(order.job.needs[role]);
        let success = needed
            .success()?
            .with_context(|| format!("the result of `{role}` has been deleted"))?;
        let folder = needed.output(&success)?;
        needs.insert(
            role.clone(),
            Dependency {
                params: params.clone(),
                folder,
            },
        );
    }
    Ok(Context {
        job: order.job.clone(),
        inputs: order
            .inputs
            .iter()
            .map(|(role, (_, path))| (role.clone(), path.clone()))
            .collect(),
        needs,
        out: files.out().to_owned(),
        checkpoints: folder.checkpoints(),
        device: if order.gpu_count() == 0 {
            Device::Cpu
        } else {
            Device::Gpu
        },
        threads: order.threads,
        reporter: Reporter::new(files.progress()),
    })
}
