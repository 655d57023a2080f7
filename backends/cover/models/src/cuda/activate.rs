//! Restarts this process under the environment of the CUDA libraries that fit its GPU.

use std::os::unix::process::CommandExt;
use std::sync::OnceLock;
use std::{env, process};

use anyhow::Context;
use cuda_toolkit::{Toolkit, Version};
use serde::{Deserialize, Serialize};

/// The variable that passes an [`ActiveCuda`] to the restarted process, which then skips the search.
const ACTIVE_VARIABLE: &str = "ORCH_CUDA_ACTIVE";

/// The driver, GPU and libraries that this process computes with.
#[derive(Debug, Serialize, Deserialize)]
pub struct ActiveCuda {
    /// The id of the restarted process. Child processes inherit the variable, but must ignore it
    /// because they may see another GPU.
    pid: u32,
    /// The newest CUDA release that the driver runs.
    pub driver: Version,
    /// The compute capability of the first visible GPU.
    pub capability: Version,
    pub toolkit: Toolkit,
}

/// Makes this process use the libraries that fit the first visible GPU.
///
/// The dynamic loader reads `LD_LIBRARY_PATH` only at startup, so the first call usually replaces the process with
/// a new run of the same command. Call it before reading standard input or writing anything.
pub fn activate() -> anyhow::Result<&'static ActiveCuda> {
    static CURRENT: OnceLock<ActiveCuda> = OnceLock::new();
    if let Some(active) = CURRENT.get() {
        return Ok(active);
    }
    let active = inherited().map_or_else(search_and_restart, Ok)?;
    Ok(CURRENT.get_or_init(|| active))
}

/// The result of the search that this process made before it was restarted.
fn inherited() -> Option<ActiveCuda> {
    let active: ActiveCuda = serde_json::from_str(&env::var(ACTIVE_VARIABLE).ok()?).ok()?;
    (active.pid == process::id()).then_some(active)
}

/// Finds the libraries, and restarts the process unless its environment already selects them.
fn search_and_restart() -> anyhow::Result<ActiveCuda> {
    super::check_enabled()?;
    let driver = cuda_toolkit::probe_driver()?;
    let capability = cuda_toolkit::compute_capability()?;
    let active = ActiveCuda {
        pid: process::id(),
        driver,
        capability,
        toolkit: super::toolkit(Some(capability))?,
    };
    let mut variables = active.toolkit.environment()?;
    variables.retain(|(name, value)| env::var_os(name).as_ref() != Some(value));
    if variables.is_empty() {
        return Ok(active);
    }
    tracing::debug!(nvrtc = %active.toolkit.nvrtc, "restarting with these CUDA libraries");
    let error = launch::self_command()
        .args(env::args_os().skip(1))
        .envs(variables)
        .env(ACTIVE_VARIABLE, serde_json::to_string(&active)?)
        .exec();
    Err(error).context("cannot restart orch with CUDA's libraries")
}
