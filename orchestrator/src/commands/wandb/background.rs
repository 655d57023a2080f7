//! The upload that goes on beside a sweep. Nothing that happens here reaches a job.

use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigHandler, Signal, signal};
use store::{Store, SweepId};
use wandb::{Mode, Project};

use super::delivery::Delivery;
use crate::coordinator::board::tell;
use crate::names::short;
use crate::output::{counted, say};
use crate::settings::Settings;

/// The first two passes are this far apart, and later ones twice as far, up to the second.
const INTERVALS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(15));
/// After its last job, a sweep waits for the upload until nothing has got through for this long.
const PATIENCE: Duration = Duration::from_secs(8);
/// The tries that may fail in a row once the sweep is over.
const LAST_TRIES: u32 = 3;

/// What a sweep does about W&B, if anything.
pub enum Wanted {
    Upload(Project),
    Files(Project),
}

impl Wanted {
    /// Refuses a setting that is wrong, before anything runs.
    pub fn of(settings: &Settings, recipe: &Path) -> anyhow::Result<Option<Self>> {
        let Some(project) = super::project(settings)? else {
            return Ok(None);
        };
        let (mode, source) = Mode::find(recipe).map_err(super::refused)?;
        if mode != Mode::Online {
            say(&format!("W&B: {}", super::not_online(mode, &source)));
        }
        Ok(match mode {
            Mode::Online => Some(Self::Upload(project)),
            Mode::Offline => Some(Self::Files(project)),
            Mode::Disabled => None,
        })
    }

    /// Starts on a sweep that is in the store.
    pub fn start(self, store: &Store, sweep: SweepId) -> Option<Background> {
        let ((running, is_over), (alive, signs)) = (mpsc::channel(), mpsc::channel());
        let (store, hint) = (
            store.clone(),
            format!("`orch wandb sync {}` catches up", short(sweep)),
        );
        let later = hint.clone();
        let progress = move || alive.send(()).unwrap_or_default();
        let work = move || match self {
            Self::Upload(project) => {
                let delivery = Delivery::new(&store, sweep, &project, false);
                match delivery.and_then(|delivery| upload(delivery, &is_over, &progress)) {
                    Ok(sent) => tell(&format!(
                        "W&B: {} sent to the project {}",
                        counted(sent, "run"),
                        project.name
                    )),
                    Err(error) => tell(&format!(
                        "W&B: {error:#}\nW&B: the store has every result; {later}"
                    )),
                }
            }
            Self::Files(project) => {
                let _ = is_over.recv();
                let out =
                    std::path::PathBuf::from(std::env::var_os("WANDB_DIR").unwrap_or_default())
                        .join("wandb");
                let written = super::export(&store, sweep, &project, &out, &progress);
                tell(&format!(
                    "W&B: {}",
                    written.unwrap_or_else(|error| format!("{error:#}"))
                ));
            }
        };
        thread::Builder::new().spawn(work).ok()?;
        Some(Background {
            running: Some(running),
            signs,
            hint,
        })
    }
}

/// Dropping it ends the upload, after a last pass.
pub struct Background {
    running: Option<Sender<()>>,
    /// A sign for each run that gets through, and closed at the end.
    signs: Receiver<()>,
    hint: String,
}

impl Drop for Background {
    fn drop(&mut self) {
        self.running = None;
        for number in [Signal::SIGINT, Signal::SIGTERM] {
            // SAFETY: the default action runs no code of ours. With no job left, it can end the wait.
            let _ = unsafe { signal(number, SigHandler::SigDfl) };
        }
        loop {
            match self.signs.recv_timeout(PATIENCE) {
                Ok(()) => {}
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    return tell(&format!("W&B: the upload is not complete; {}", self.hint));
                }
            }
        }
    }
}

/// Returns how many runs were sent.
fn upload(
    mut delivery: Delivery,
    is_over: &Receiver<()>,
    progress: &dyn Fn(),
) -> anyhow::Result<usize> {
    let (mut interval, mut warned) = (INTERVALS.0, false);
    loop {
        let is_last = is_over.try_recv() == Err(mpsc::TryRecvError::Disconnected);
        let start = Instant::now();
        match delivery.pass(progress) {
            Ok(()) if is_last => break,
            Ok(()) => {
                warned = false;
                // A large sweep's passes must leave the cores to its jobs.
                let _ =
                    is_over.recv_timeout(interval.max(start.elapsed() * 4).min(INTERVALS.1 * 2));
                interval = INTERVALS.1.min(interval * 2);
            }
            Err(error) => {
                let Some(wait) = delivery
                    .wait_after(&error)
                    .filter(|_| !is_last || delivery.failures < LAST_TRIES)
                else {
                    return Err(error);
                };
                if !std::mem::replace(&mut warned, true) {
                    tell(&format!(
                        "W&B: {error}; the jobs go on, and it will be tried again"
                    ));
                }
                thread::sleep(wait);
            }
        }
    }
    delivery.uploader.pause()?;
    anyhow::ensure!(
        delivery.rejected.is_empty(),
        "{}",
        delivery.rejected.join("\n")
    );
    Ok(delivery.sent.len())
}
