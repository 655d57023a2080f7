//! Restarts this process under the environment of the CUDA libraries that fit its GPU.

use std::os::unix::process::CommandExt;
use std::sync::OnceLock;
use std::{env, process};

use anyhow::{Context, bail};
use cuda_toolkit::{Toolkit, Version};
use serde::{Deserialize, Serialize};

/// Hands the result of the search to the restarted process, which so does not search again.
const ACTIVE: &str = "ORCH_CUDA_ACTIVE";

/// The CUDA that this process computes with.
#[derive(Debug, Serialize, Deserialize)]
pub struct Active {
    /// The process that was restarted. Its children inherit the variable, but may see another GPU.
    pid: u32,
    pub driver: Version,
    /// The compute capability of the first visible GPU.
    pub capability: Version,
    pub toolkit: Toolkit,
}

/// Makes this process use the libraries that fit the first visible GPU.
///
/// The loader reads its path only at startup, so the first call usually replaces the process with
/// a new run of the same command. Call it before reading standard input or writing anything.
pub fn activate() -> anyhow::Result<&'static Active> {
    static CURRENT: OnceLock<Active> = OnceLock::new();
    if let Some(active) = CURRENT.get() {
        return Ok(active);
    }
    let active = inherited().map_or_else(search_and_restart, Ok)?;
    Ok(CURRENT.get_or_init(|| active))
}

fn inherited() -> Option<Active> {
    let active: Active = serde_json::from_str(&env::var(ACTIVE).ok()?).ok()?;
    (active.pid == process::id()).then_some(active)
}

/// Returns only if the environment is the right one already, or with an error.
fn search_and_restart() -> anyhow::Result<Active> {
    if !cfg!(feature = "cuda") {
        bail!(super::NOT_BUILT);
    }
    let driver = super::driver()?;
    let capability = cuda_toolkit::compute_capability()?;
    let active = Active {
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
    let error = launch::own_program()
        .args(env::args_os().skip(1))
        .envs(variables)
        .env(ACTIVE, serde_json::to_string(&active)?)
        .exec();
    Err(error).context("cannot restart orch with CUDA's libraries")
}
