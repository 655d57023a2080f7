//! The hidden `self-test` subcommand, through which `orch doctor` tests each GPU in its own process.

use std::process::Stdio;

use anyhow::{Result, anyhow};
use cover_models::cuda;
use launch::Gpu;

use crate::output::emit_json;

pub const SUBCOMMAND: &str = "self-test";

/// The JSON that the subcommand prints: the number of comparisons that passed, or an error message.
type Outcome = Result<usize, String>;

/// Tests the first visible GPU, and prints the [`Outcome`].
pub fn main() -> Result<()> {
    let outcome: Outcome = cuda::self_test::run_all().map_err(|error| format!("{error:#}"));
    Ok(emit_json(&outcome)?)
}

/// Tests `gpu` in a child process, and returns the number of comparisons that passed.
pub fn run_on(gpu: &Gpu) -> Result<usize> {
    let output = launch::self_command()
        .arg(SUBCOMMAND)
        .env("CUDA_VISIBLE_DEVICES", &gpu.uuid)
        .stderr(Stdio::inherit())
        .output()?;
    let outcome: Outcome = serde_json::from_slice(&output.stdout)
        .map_err(|_| anyhow!("the GPU self-test crashed ({})", output.status))?;
    outcome.map_err(|message| anyhow!(message))
}
