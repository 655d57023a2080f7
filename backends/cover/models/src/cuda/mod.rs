//! Checks whether the models can run on a GPU, and switches a process to the CUDA libraries for it.
//!
//! Only a process that computes on the GPU itself is switched. The coordinator, the runners and
//! users' programs keep the user's environment.

mod activate;
pub mod self_test;

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Result, bail, ensure};
use cuda_toolkit::{MIN_BF16_CAPABILITY, Toolkit, Version};
use diagnostic::Diagnostic;
use nix::sys::utsname::uname;
use nn::OutOfMemory;

pub use activate::{ActiveCuda, activate};

/// Whether this build includes the GPU kernels.
pub const ENABLED: bool = cfg!(feature = "cuda");

/// Fails in a build without the GPU kernels.
pub fn check_enabled() -> Result<()> {
    ensure!(ENABLED, "this orch was built without the `cuda` feature");
    Ok(())
}

/// Finds the CUDA libraries for a GPU of this compute capability. The result is cached, since the
/// search is slow.
pub fn toolkit(capability: Option<Version>) -> Result<Toolkit, cuda_toolkit::Error> {
    type Searches = HashMap<Option<Version>, Result<Toolkit, cuda_toolkit::Error>>;
    static SEARCHES: LazyLock<Mutex<Searches>> = LazyLock::new(Mutex::default);
    let mut searches = SEARCHES.lock().unwrap_or_else(PoisonError::into_inner);
    let search = || Toolkit::find(cuda_toolkit::probe_driver()?, capability);
    searches.entry(capability).or_insert_with(search).clone()
}

/// Fails for a GPU that is too old for bf16.
pub fn check_bf16(capability: Version) -> Result<()> {
    if capability < MIN_BF16_CAPABILITY {
        let message = format!(
            "bf16 needs a GPU of {} or newer, and this one is {}",
            MIN_BF16_CAPABILITY.sm(),
            capability.sm()
        );
        bail!(
            Diagnostic::new(message).hint(
                "use a newer GPU, or `--set precision=f32`; `orch bench` takes `--dtype f32`"
            )
        );
    }
    Ok(())
}

/// Fails if the models cannot run on one of this machine's GPUs. `capability` is `None` if NVML does
/// not report it; the worker then asks the driver and repeats the check.
pub fn check_gpu(capability: Option<Version>, bf16: bool) -> Result<()> {
    check_enabled()?;
    if bf16 && let Some(capability) = capability {
        check_bf16(capability)?;
    }
    toolkit(capability)?;
    Ok(())
}

/// Adds [`OutOfMemory`] to a "device not ready" error under WSL, where that means out of memory.
pub(crate) fn recognise_out_of_memory(error: anyhow::Error) -> anyhow::Error {
    let release = uname().map(|system| system.release().to_string_lossy().into_owned());
    if is_wsl_out_of_memory(&format!("{error:#}"), &release.unwrap_or_default()) {
        return error.context(OutOfMemory);
    }
    error
}

fn is_wsl_out_of_memory(error: &str, kernel_release: &str) -> bool {
    let messages = ["device not ready", "CUDA_ERROR_NOT_READY"];
    kernel_release.to_lowercase().contains("microsoft")
        && messages.iter().any(|message| error.contains(message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_not_ready_means_out_of_memory_only_under_wsl() {
        let error = "the device failed: device not ready";
        let wsl = "6.6.87.2-microsoft-standard-WSL2";
        assert!(is_wsl_out_of_memory(error, wsl));
        assert!(!is_wsl_out_of_memory(error, "6.8.0-45-generic"));
        assert!(!is_wsl_out_of_memory("an illegal memory access", wsl));
    }
}
