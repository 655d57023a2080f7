//! Opening a CUDA GPU, and configuring CubeCL.

use super::Gpu;
use anyhow::{Result, ensure};
use burn::tensor::{Device, DeviceType};
use cubecl::config::memory::PersistentMemory;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl_environment::persistence::CacheConfig;
use cubecl_environment::stream::StreamPolicy;
use std::sync::Once;

/// Makes all threads share one stream, and caches compiled kernels in `ORCH_KERNEL_CACHE`, which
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
        // Makes each buffer a separate allocation, so that a memory checker sees its bounds.
        if std::env::var_os("ORCH_NO_CUDA_MEMORY_POOL").is_some() {
            config.memory.persistent_memory = PersistentMemory::Enforced;
        }
        CubeClRuntimeConfig::set(config.override_from_env());
    });
}

/// Opens the first visible GPU. With `bf16`, attention and the f32 matmuls use tensor cores, so the
/// caller must have checked that the GPU is sm_80 or newer.
///
/// This process must have been started in the environment that `cuda-toolkit` provides.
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
