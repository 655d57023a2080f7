//! When the GPU self-test runs: before the first use of a GPU's kernels, and in `orch doctor`.
//!
//! A pass is recorded as an empty file in the kernel cache. Its folder is named for the GPU model,
//! the driver, the libraries and this build, and the file for the precision and the model's shape.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{fs, io};

use anyhow::{Context, Result, anyhow};
use launch::Card;
use nn::Backend;
use nn::self_test::{self, DecoderShape, Mismatch};

/// The hidden command that tests the first visible GPU, and prints its [`Outcome`] as JSON.
pub const SUBCOMMAND: &str = "self-test";

/// The number of comparisons that passed, or why the test failed.
pub type Outcome = Result<usize, String>;

const HINT: &str = "no result of this GPU can be trusted. `orch doctor` repeats the test; if it \
                    fails on a second GPU too, report the versions that it prints";

/// Fails unless this process's GPU has passed the self-test for this decoder, or passes it now.
pub fn ensure_passed(gpu: &Backend, decoder: Option<DecoderShape>) -> Result<()> {
    if !record(gpu, decoder)?.is_some_and(|file| file.exists()) {
        run(gpu, decoder)?;
    }
    Ok(())
}

/// Runs the self-test, and returns the number of comparisons. A mismatch also cancels the earlier
/// passes of this GPU model, so that the next job tests again.
pub fn run(gpu: &Backend, decoder: Option<DecoderShape>) -> Result<usize> {
    let result = self_test::run(gpu, decoder);
    if result.as_ref().is_err_and(|error| !error.is::<Mismatch>()) {
        return result;
    }
    if let Some(file) = record(gpu, decoder)?
        && let Err(error) = update_record(&file, result.is_ok())
    {
        tracing::warn!("cannot record the self-test in {}: {error}", file.display());
    }
    result.map_err(|error| anyhow!("{error:#}\n(hint: {HINT})"))
}

/// Runs the self-test on one card, in a process of its own.
pub fn run_on(card: &Card) -> Result<usize> {
    let mut command = launch::own_program();
    command
        .arg(SUBCOMMAND)
        .env("CUDA_VISIBLE_DEVICES", &card.uuid);
    let output = command.stderr(Stdio::inherit()).output()?;
    let outcome: Outcome = serde_json::from_slice(&output.stdout)
        .map_err(|_| anyhow!("the GPU self-test crashed ({})", output.status))?;
    outcome.map_err(|message| anyhow!(message))
}

fn update_record(file: &Path, passed: bool) -> io::Result<()> {
    let folder = file.with_file_name("");
    fs::create_dir_all(&folder)?;
    if passed {
        fs::write(file, "")
    } else {
        fs::remove_dir_all(folder)
    }
}

/// The file that records a pass. Without a kernel cache there is none, and every job tests.
fn record(gpu: &Backend, decoder: Option<DecoderShape>) -> Result<Option<PathBuf>> {
    let cuda = super::activate()?;
    let Some(cache) = cuda.toolkit.kernel_cache() else {
        return Ok(None);
    };
    // The driver's release, such as 535.183.01. WSL has no such file.
    let release = fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
    let mut installation = format!("{} {} {release}", gpu.name(), cuda.driver);
    // Version numbers do not tell patch releases or builds apart.
    for file in [
        &cuda.toolkit.nvrtc.file,
        &cuda.toolkit.cublas.file,
        Path::new("/proc/self/exe"),
    ] {
        let metadata =
            fs::metadata(file).with_context(|| format!("cannot read {}", file.display()))?;
        installation += &format!(" {} {}", metadata.len(), metadata.mtime());
    }
    let digest = |text: String| blake3::hash(text.as_bytes()).to_hex()[..32].to_owned();
    let folder = cache.join("self-tests").join(digest(installation));
    Ok(Some(
        folder.join(digest(format!("{:?} {decoder:?}", gpu.dtype))),
    ))
}
