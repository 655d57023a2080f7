//! Whether the trainer can use a GPU, and switching a process to the CUDA libraries that fit it.
//!
//! Only a process that computes on the GPU itself is switched. The coordinator and the runners
//! keep the user's environment, and so do the user's programs.

mod activate;
pub mod self_test;

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::bail;
use cuda_toolkit::{MIN_BF16_CAPABILITY, Toolkit, Version};
use nix::sys::utsname::uname;
use nn::OutOfMemory;

pub use activate::activate;

/// Why a build without the `cuda` feature trains on no GPU.
pub const NOT_BUILT: &str = "this orch was built without the `cuda` feature";

/// The driver's version, if the driver starts and sees a GPU.
pub fn driver() -> Result<Version, cuda_toolkit::Error> {
    let version = cuda_toolkit::driver_version()?;
    cuda_toolkit::init_driver()?;
    Ok(version)
}

/// The libraries for a GPU of this machine. The search runs once for each compute capability.
pub fn toolkit(capability: Option<Version>) -> Result<Toolkit, cuda_toolkit::Error> {
    type Searches = HashMap<Option<Version>, Result<Toolkit, cuda_toolkit::Error>>;
    static SEARCHES: LazyLock<Mutex<Searches>> = LazyLock::new(Mutex::default);
    let mut searches = SEARCHES.lock().unwrap_or_else(PoisonError::into_inner);
    let search = || Toolkit::find(driver()?, capability);
    searches.entry(capability).or_insert_with(search).clone()
}

/// Fails for a GPU that is too old for bf16.
pub fn check_bf16(capability: Version) -> anyhow::Result<()> {
    if capability < MIN_BF16_CAPABILITY {
        bail!(
            "bf16 needs a GPU of {} or newer, and this one is {}\n\
             (hint: use a newer GPU, or `--set precision=f32`; `orch bench` takes `--dtype f32`)",
            MIN_BF16_CAPABILITY.sm(),
            capability.sm()
        );
    }
    Ok(())
}

/// Fails if the trainer cannot use a GPU of this machine. Where NVML does not tell the compute
/// capability, the worker finds out from the driver.
pub fn check_gpu(capability: Option<Version>, bf16: bool) -> anyhow::Result<()> {
    if !cfg!(feature = "cuda") {
        bail!(NOT_BUILT);
    }
    if bf16 && let Some(capability) = capability {
        check_bf16(capability)?;
    }
    toolkit(capability)?;
    Ok(())
}

/// Marks a training's error as [`OutOfMemory`] if it is WSL's way of saying that.
pub fn recognise_out_of_memory(error: anyhow::Error) -> anyhow::Error {
    let release = uname().map(|system| system.release().to_string_lossy().into_owned());
    if is_wsl_out_of_memory(&format!("{error:#}"), &release.unwrap_or_default()) {
        return error.context(OutOfMemory);
    }
    error
}

fn is_wsl_out_of_memory(error: &str, kernel_release: &str) -> bool {
    let signs = ["device not ready", "CUDA_ERROR_NOT_READY"];
    kernel_release.to_lowercase().contains("microsoft")
        && signs.iter().any(|sign| error.contains(sign))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_not_ready_means_out_of_memory_only_under_wsl() {
        let (error, wsl) = (
            "the device failed: device not ready",
            "6.6.87.2-microsoft-standard-WSL2",
        );
        assert!(is_wsl_out_of_memory(error, wsl));
        assert!(!is_wsl_out_of_memory(error, "6.8.0-45-generic"));
        assert!(!is_wsl_out_of_memory("an illegal memory access", wsl));
    }
}
