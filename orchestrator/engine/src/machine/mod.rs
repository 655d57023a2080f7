//! The resources of this host: its cores, memory and GPUs.

mod gpus;
mod memory;
mod monitor;
mod visible_devices;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use launch::GpuReservations;
use store::Store;
use sweeps::PlanContext;

pub use gpus::Gpus;
pub use memory::memory;
pub use monitor::GpuMonitor;
pub use visible_devices::gpu_variables;

/// The number of cores that this process may use, given its affinity mask and cgroup.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

/// The paths on this host that planning and the checking of inputs use.
pub fn planning_host(store: &Store, dry_run: bool) -> PlanContext {
    PlanContext {
        store: store.root().to_owned(),
        digests: store.digest_cache_folder(),
        dry_run,
    }
}

/// The GPU reservations of all sweeps on this host. The default folder does not follow `TMPDIR`,
/// because all users must agree on it.
pub fn gpu_reservations() -> GpuReservations {
    let folder = env::var_os("ORCH_GPU_LOCKS");
    GpuReservations::new(folder.map_or_else(|| "/tmp/orch-gpu-locks".into(), PathBuf::from))
}

/// The HEAD commit of the git repository that contains `recipe`, if there is one.
pub fn git_commit(recipe: &Path) -> Option<String> {
    let git = Command::new("git")
        .args(["rev-parse", "HEAD"])
        .current_dir(recipe.parent()?)
        .output()
        .ok()?;
    git.status
        .success()
        .then(|| String::from_utf8_lossy(&git.stdout).trim().to_owned())
}
