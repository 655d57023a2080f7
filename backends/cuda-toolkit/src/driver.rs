//! The NVIDIA driver's CUDA library.

use std::ffi::{c_int, c_uint};

use crate::ffi::{Loaded, call};
use crate::{Component, Error, MIN_CUDA, Version};

const CUDA_ERROR_STUB_LIBRARY: c_int = 34;
const CUDA_ERROR_NO_DEVICE: c_int = 100;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;

/// The newest CUDA release that the driver runs. This does not initialise the driver.
fn driver_version() -> Result<Version, Error> {
    let mut number = 0;
    // SAFETY: the types are those of cuda.h.
    with_driver(|driver| unsafe {
        Ok(call!(driver, "cuDriverGetVersion", &mut number => *mut c_int))
    })?;
    let version = Version::from_number(number);
    if version < MIN_CUDA {
        return Err(Error::new(
            Component::Driver,
            format!("the NVIDIA driver is for CUDA {version}, and orch needs {MIN_CUDA} or newer"),
            "update the driver to release 525 or newer",
        ));
    }
    Ok(version)
}

/// Checks that the driver is recent enough, starts and sees a GPU. Returns the newest CUDA release
/// that the driver runs.
pub fn probe_driver() -> Result<Version, Error> {
    let version = driver_version()?;
    init_driver()?;
    Ok(version)
}

/// Initialises the driver, which fails without a visible GPU. This creates no context.
fn init_driver() -> Result<(), Error> {
    // SAFETY: the types are those of cuda.h.
    with_driver(|driver| unsafe { Ok(call!(driver, "cuInit", 0 => c_uint)) })
}

/// The compute capability of the first GPU that is visible to this process.
pub fn compute_capability() -> Result<Version, Error> {
    init_driver()?;
    let mut device = 0;
    // SAFETY: the types are those of cuda.h.
    with_driver(|driver| unsafe {
        Ok(call!(driver, "cuDeviceGet", &mut device => *mut c_int, 0 => c_int))
    })?;
    let attribute = |attribute: c_int| {
        let mut value = 0;
        // SAFETY: the types are those of cuda.h.
        with_driver(|driver| unsafe {
            Ok(call!(driver, "cuDeviceGetAttribute",
                &mut value => *mut c_int, attribute => c_int, device => c_int))
        })?;
        Ok(value)
    };
    Ok(Version::new(
        attribute(COMPUTE_CAPABILITY_MAJOR)?,
        attribute(COMPUTE_CAPABILITY_MINOR)?,
    ))
}

/// Makes one call into the driver, and turns its status into an error.
fn with_driver(call: impl FnOnce(&Loaded) -> Result<c_int, String>) -> Result<(), Error> {
    let status = call(&open()?)
        .map_err(|cause| Error::new(Component::Driver, cause, "reinstall the NVIDIA driver"))?;
    let (message, hint) = match status {
        0 => return Ok(()),
        CUDA_ERROR_NO_DEVICE => (
            "the NVIDIA driver has no visible GPU".to_owned(),
            "see `nvidia-smi` and CUDA_VISIBLE_DEVICES",
        ),
        CUDA_ERROR_STUB_LIBRARY => (
            "libcuda.so is the toolkit's stub, not the NVIDIA driver".to_owned(),
            "take the toolkit's `stubs` folder out of LD_LIBRARY_PATH",
        ),
        _ => (
            format!("the NVIDIA driver does not start: CUDA error {status}"),
            "a driver that was updated needs a reboot",
        ),
    };
    Err(Error::new(Component::Driver, message, hint))
}

/// Opens the file that the trainer will: cudarc tries these names in this order.
fn open() -> Result<Loaded, Error> {
    let mut message = "libcuda.so was not found".to_owned();
    for file in ["libcuda.so", "libcuda.so.1"] {
        match Loaded::open(file) {
            Ok(library) => return Ok(library),
            // The loader names another file if this one is there, but broken or incomplete.
            Err(cause) if !cause.starts_with(&format!("{file}:")) => {
                message = format!("cannot load {file}: {cause}");
            }
            Err(_) => {}
        }
    }
    let hint = "install the NVIDIA driver; in a container, pass the GPUs in";
    Err(Error::new(Component::Driver, message, hint))
}
