//! What this host has to offer.

mod gpus;
mod visible_devices;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use launch::Ledger;
use store::Store;
use sweeps::Host;

pub use gpus::Gpus;
pub use store::host;
pub use visible_devices::gpu_variables;

/// The cores that we may use.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

/// What planning and the checking of inputs need to know of this host.
pub fn planning_host(store: &Store, dry_run: bool) -> Host {
    Host {
        store: store.root().to_owned(),
        digests: store.digests(),
        dry_run,
    }
}

/// The reservations of all sweeps. It is not under `TMPDIR`, which differs from user to user.
pub fn ledger() -> Ledger {
    Ledger::new(
        env::var_os("ORCH_GPU_LOCKS").map_or_else(|| "/tmp/orch-gpu-locks".into(), PathBuf::from),
    )
}

/// The commit at which the repository around `recipe` stands, if there is one.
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
