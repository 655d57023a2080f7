//! Opening a CUDA card, and CubeCL's configuration.

use super::Gpu;
use anyhow::{Result, ensure};
use burn::tensor::{Device, DeviceType};
use cubecl::config::memory::PersistentMemory;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl_environment::persistence::CacheConfig;
use cubecl_environment::stream::StreamPolicy;
use std::sync::Once;

/// All threads share one stream. Compiled kernels are kept in `ORCH_KERNEL_CACHE`, which
/// `cuda-toolkit` sets to a local folder for this release of NVRTC.
fn configure() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let mut config = CubeClRuntimeConfig::default();
        let cache = std::env::var_os("ORCH_KERNEL_CACHE").filter(|folder| !folder.is_empty());
        config.compilation.cache = cache.is_some();
        config.environment.path = match cache {
            Some(folder) => CacheConfig::Directory(folder.into()),
            None => CacheConfig::Global,
        };
        config.environment.name = "orch".into();
        config.streaming.policy = StreamPolicy::Single;
        // Each buffer then is an allocation of its own, so a memory checker sees its bounds.
        if std::env::var_os("ORCH_NO_CUDA_MEMORY_POOL").is_some() {
            config.memory.persistent_memory = PersistentMemory::Enforced;
        }
        CubeClRuntimeConfig::set(config.override_from_env());
    });
}

/// The first visible card. With `bf16`, attention and the f32 products around the decoder use its
/// tensor cores, so the caller must have checked that it is sm_80 or newer.
///
/// This process must have been started under the environment that `cuda-toolkit` gives.
pub fn open(bf16: bool) -> Result<(Device, Gpu)> {
    configure();
    ensure!(
        !Device::enumerate(DeviceType::Cuda).is_empty(),
        "no CUDA driver with a visible GPU was found"
    );
    let device = Device::cuda(0);
    let gpu = Gpu::new(&device, bf16)?;
    Ok((device, gpu))
}
