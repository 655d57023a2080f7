//! Runs the GPU self-test, which compares a GPU's kernels with the CPU's, and remembers its passes.
//!
//! The test runs before a job first uses a GPU's kernels, and in `orch doctor`. A pass is recorded
//! as an empty marker file in the kernel cache. The marker's folder is named after the GPU model,
//! the driver, the libraries and this build, and the file after the precision and the decoder's shape.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail};
use cover_protocol::SavedRunConfig;
use cover_protocol::settings::Precision;
use diagnostic::Diagnostic;
use engine::worker::Device;
use nn::Backend;
use nn::self_test::{self, DecoderShape, Mismatch};

use crate::{backbone, lacks_bf16, open_backend};

/// Fails unless the GPU has passed the self-test for this decoder before, or passes it now.
/// `decoder` is `None` for the kernels that the baselines use.
pub fn ensure_passed(gpu: &Backend, decoder: Option<DecoderShape>) -> Result<()> {
    if !marker_file(gpu, decoder)?.is_some_and(|file| file.exists()) {
        run(gpu, decoder)?;
    }
    Ok(())
}

/// Tests the first visible GPU with the kernels of Table 1's backbone and of the baselines, whether
/// or not it has passed before. Returns the number of comparisons.
pub fn run_all() -> Result<usize> {
    let overrides = ["dataset=mosi".to_owned(), "method=cover".to_owned()];
    let settings = SavedRunConfig::preset(&overrides, lacks_bf16(Device::Gpu)?)?.training()?;
    let backbone = backbone::shape("qwen3-0.6b").context("the shape is not built in")?;
    let decoder = DecoderShape::new(&backbone.config, settings.lora_r);
    let for_decoder = run(
        &open_backend(Device::Gpu, settings.precision)?,
        Some(decoder),
    )?;
    let for_baselines = run(&open_backend(Device::Gpu, Precision::F32)?, None)?;
    Ok(for_decoder + for_baselines)
}

/// Runs the self-test, records its result, and returns the number of comparisons.
fn run(gpu: &Backend, decoder: Option<DecoderShape>) -> Result<usize> {
    let result = match self_test::run(gpu, decoder) {
        // An error such as a lack of memory says nothing about the GPU's arithmetic.
        Err(error) if !error.is::<Mismatch>() => return Err(error),
        result => result,
    };
    if let Some(file) = marker_file(gpu, decoder)?
        && let Err(error) = record_result(&file, result.is_ok())
    {
        tracing::warn!("cannot record the self-test in {}: {error}", file.display());
    }
    match result {
        Ok(comparisons) => Ok(comparisons),
        Err(mismatch) => bail!(Diagnostic::from_error(mismatch).hint(
            "no result of this GPU can be trusted. `orch doctor` repeats the test; if it fails on \
             a second GPU too, report the versions that it prints"
        )),
    }
}

/// Writes the marker of a pass. A failure deletes all the markers of this GPU model, so that the
/// next job tests again.
fn record_result(marker: &Path, passed: bool) -> io::Result<()> {
    let folder = marker.with_file_name("");
    fs::create_dir_all(&folder)?;
    if passed {
        fs::write(marker, "")
    } else {
        fs::remove_dir_all(folder)
    }
}

/// The file that records a pass. Without a kernel cache there is none, and every job runs the test.
fn marker_file(gpu: &Backend, decoder: Option<DecoderShape>) -> Result<Option<PathBuf>> {
    let cuda = super::activate()?;
    let Some(cache) = cuda.toolkit.kernel_cache() else {
        return Ok(None);
    };
    // The driver's release, such as 535.183.01. WSL has no such file.
    let release = fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
    let mut installation = format!("{} {} {release}", gpu.name(), cuda.driver);
    // Version numbers do not distinguish patch releases or builds, but sizes and times do.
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
