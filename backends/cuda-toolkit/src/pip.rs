//! The `pip install` line for a driver and a GPU.

use crate::Version;
use crate::locations::PIP_TARGETS;

/// The releases that have wheels, newest first. Drivers report a 12.7, but no toolkit does.
const RELEASES: [Version; 10] = [
    Version::new(13, 0),
    Version::new(12, 9),
    Version::new(12, 8),
    Version::new(12, 6),
    Version::new(12, 5),
    Version::new(12, 4),
    Version::new(12, 3),
    Version::new(12, 2),
    Version::new(12, 1),
    Version::new(12, 0),
];

/// What to do when no installed set fits. If Python `has_wheels` of NVIDIA's already, the new ones
/// go to a folder of their own, because pip would replace the versions that PyTorch pins.
pub fn hint(driver: Version, capability: Option<Version>, has_wheels: bool) -> String {
    let fits = |release: &Version| {
        *release <= driver && capability.is_none_or(|gpu| release.supports(gpu))
    };
    // A GPU newer than all listed releases gets its driver's own release.
    match RELEASES.into_iter().chain([driver]).find(fits) {
        Some(release) if has_wheels => format!(
            "run `{} --upgrade --target ~/{PIP_TARGETS}/{release}`",
            install_line(release)
        ),
        Some(release) => format!("run `{}`", install_line(release)),
        None => format!(
            "no CUDA release that a driver for CUDA {driver} runs supports this GPU; update the driver"
        ),
    }
}

/// The command that installs NVRTC, the runtime and cuBLAS of one CUDA release.
fn install_line(release: Version) -> String {
    // From CUDA 13 on, the wheels' names have no suffix.
    let suffix = if release.major == 12 { "-cu12" } else { "" };
    let packages = ["cuda-nvrtc", "cuda-runtime", "cublas"]
        .map(|package| format!("'nvidia-{package}{suffix}=={release}.*'"));
    format!("pip install {}", packages.join(" "))
}
