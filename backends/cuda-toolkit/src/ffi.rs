//! Calls into NVRTC and cuBLAS, and the loading that they share with the driver.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr::{null, null_mut};

use crate::{Library, Version};

/// A shared library that is never unloaded, since it may have started threads.
pub struct Loaded(ManuallyDrop<libloading::Library>);

impl Loaded {
    pub fn open(file: impl AsRef<OsStr>) -> Result<Self, String> {
        // SAFETY: NVIDIA's libraries are made to be loaded at run time.
        let library = unsafe { libloading::Library::new(file) };
        let library = library.map_err(|error| error.to_string())?;
        Ok(Self(ManuallyDrop::new(library)))
    }

    /// Loads a library that need not be on the loader's path. Its dependencies are loaded first,
    /// so that the loader finds them by their sonames.
    fn open_with_dependencies(library: &Library) -> Result<Self, String> {
        for file in library.dependencies.values() {
            Self::open(file)?;
        }
        Self::open(&library.file)
    }

    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        let symbol = unsafe { self.0.get::<F>(name.as_bytes()) };
        symbol
            .map(|function| *function)
            .map_err(|error| error.to_string())
    }
}

/// Calls a function that returns a status, with each argument's type as NVIDIA's headers have it.
macro_rules! call {
    ($library:expr, $name:literal $(, $argument:expr => $type:ty)*) => {
        $library.function::<unsafe extern "C" fn($($type),*) -> c_int>($name)?($($argument),*)
    };
}
pub(crate) use call;

/// Loads the NVRTC library at `file`, and asks for its version.
pub fn nvrtc_version(file: &Path) -> Result<Version, String> {
    let library = Loaded::open(file)?;
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: the types are those of nvrtc.h.
    unsafe { call!(library, "nvrtcVersion", &mut major => *mut c_int, &mut minor => *mut c_int) };
    Ok(Version::new(major, minor))
}

/// Loads the cuBLAS library at `file`, and asks for its version.
pub fn cublas_version(file: &Path) -> Result<Version, String> {
    let library = Loaded::open(file)?;
    let mut numbers = [0; 2];
    for (property, number) in (0..).zip(&mut numbers) {
        // SAFETY: the types are those of cublas_api.h. Properties 0 and 1 are the two numbers.
        unsafe { call!(library, "cublasGetProperty", property => c_int, number => *mut c_int) };
    }
    Ok(Version::new(numbers[0], numbers[1]))
}

pub fn load(library: &Library) -> Result<(), String> {
    Loaded::open_with_dependencies(library).map(drop)
}

/// Compiles the header that the kernels include, with CubeCL's options. The error is the
/// loader's, or NVRTC's first.
pub fn compile_headers(nvrtc: &Library, include: &Path, capability: Version) -> Result<(), String> {
    const SOURCE: &CStr = c"#include <cuda_bf16.h>\n";
    type Text = *const c_char;
    let library = Loaded::open_with_dependencies(nvrtc)?;
    let suffix = if capability.major >= 9 { "a" } else { "" };
    let options = [
        format!("--gpu-architecture={}{suffix}", capability.sm()),
        format!("--include-path={}", include.display()),
        format!("--include-path={}", include.join("cccl").display()),
    ];
    let options = options.map(|option| CString::new(option).unwrap_or_default());
    let options = options.each_ref().map(|option| option.as_ptr());
    let mut program = null_mut();
    let mut length = 0;
    // SAFETY: the types are those of nvrtc.h, and the log has the length that NVRTC asks for.
    let (status, log) = unsafe {
        call!(library, "nvrtcCreateProgram", &mut program => *mut *mut c_void, SOURCE.as_ptr() => Text,
            null() => Text, 0 => c_int, null() => *const Text, null() => *const Text);
        let status = call!(library, "nvrtcCompileProgram", program => *mut c_void,
            options.len() as c_int => c_int, options.as_ptr() => *const Text);
        call!(library, "nvrtcGetProgramLogSize", program => *mut c_void, &mut length => *mut usize);
        let mut log = vec![0; length.max(1)];
        call!(library, "nvrtcGetProgramLog", program => *mut c_void, log.as_mut_ptr() => *mut u8);
        call!(library, "nvrtcDestroyProgram", &mut program => *mut *mut c_void);
        (status, log)
    };
    if status == 0 {
        return Ok(());
    }
    let log = String::from_utf8_lossy(&log);
    let mut lines = log.trim_end_matches('\0').lines();
    let first = lines.find(|line| line.contains("error"));
    Err(first.map_or(format!("status {status}"), str::to_owned))
}
