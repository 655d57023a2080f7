//! The environment variables that configure the emulated GPU.

use std::env;
use std::str::FromStr;
use std::sync::LazyLock;

/// Set by `tests/cuda/run --count`: kernels are decoded and counted, but not executed.
pub const COUNT_ONLY: &str = "EMULATED_GPU_COUNT_ONLY";
/// The CUDA version that the driver reports, such as `12.4`.
pub const DRIVER: &str = "EMULATED_GPU_DRIVER";
/// Set by `tests/cuda/run`: the folder with the emulator under the names of NVIDIA's libraries.
pub const LIBRARIES: &str = "EMULATED_GPU_LIBRARIES";

pub(crate) const NAME: &str = "NVIDIA GeForce RTX 4090 (emulated)";
pub(crate) const UUID: &str = "GPU-00000000-0000-0000-0000-000000004090";

/// The settings of this process.
pub static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::from_env);

/// See docs/gpu-testing.md for the variable of each field.
pub struct Settings {
    pub count_only: bool,
    /// Major and minor CUDA version, if one was asked for.
    pub driver: Option<(u32, u32)>,
    pub compute_capability: (u32, u32),
    /// Device memory in bytes.
    pub memory: usize,
    /// Bytes that are reported as free but cannot be allocated.
    pub unavailable_memory: usize,
    /// Kernels whose name starts with this give wrong results, as on a faulty GPU or driver.
    pub faulty: Option<String>,
    /// Whether to print each kernel's counts at exit.
    pub profile: bool,
}

impl Settings {
    fn from_env() -> Self {
        let mebibytes = |name, default: usize| parse(name).unwrap_or(default) << 20;
        Self {
            count_only: env::var_os(COUNT_ONLY).is_some(),
            driver: version(DRIVER),
            compute_capability: version("EMULATED_GPU_CAPABILITY").unwrap_or((8, 9)),
            // What a process can allocate of the GPU's 24,564 MiB.
            memory: mebibytes("EMULATED_GPU_MIB", 23_500),
            unavailable_memory: mebibytes("EMULATED_GPU_UNAVAILABLE_MIB", 0),
            faulty: parse("EMULATED_GPU_FAULTY"),
            profile: env::var_os("EMULATED_GPU_PROFILE").is_some(),
        }
    }

    pub(crate) fn driver_version(&self) -> (u32, u32) {
        self.driver.unwrap_or((13, 0))
    }

    pub(crate) fn is_faulty(&self, kernel: &str) -> bool {
        let prefix = self.faulty.as_deref();
        prefix.is_some_and(|prefix| kernel.starts_with(prefix))
    }
}

/// The parsed value of an environment variable, if set. An invalid value stops the process.
fn parse<T: FromStr>(name: &str) -> Option<T> {
    let text = env::var(name).ok()?;
    match text.parse() {
        Ok(value) => Some(value),
        Err(_) => crate::api::stop(format_args!("{name} cannot be `{text}`")),
    }
}

/// The major and minor version in an environment variable, if set. An invalid one stops the process.
fn version(name: &str) -> Option<(u32, u32)> {
    let text: String = parse(name)?;
    match parse_version(&text) {
        Some(version) => Some(version),
        None => crate::api::stop(format_args!("{name} must look like 12.4, not `{text}`")),
    }
}

/// Reads `MAJOR.MINOR`.
pub(crate) fn parse_version(text: &str) -> Option<(u32, u32)> {
    let (major, minor) = text.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}
