//! The few calls into NVIDIA's libraries that say what is installed.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr::{null, null_mut};

use libloading::Library;
use sweeps::Fault;

use super::{Probe, Version};

const TOOLKIT: &str = "install the CUDA toolkit, or add its lib64 folder to LD_LIBRARY_PATH";

/// A library that is never unloaded, since the driver may have started threads.
struct Loaded(ManuallyDrop<Library>);

impl Loaded {
    /// Opens the file that the trainer would: cudarc tries the names in this order.
    fn open(name: &str, hint: &str) -> Result<Self, Fault> {
        let file = |suffix| format!("lib{name}.so{suffix}");
        let mut message = format!("{} was not found", file(""));
        for file in ["", ".13", ".12", ".11", ".1"].map(file) {
            // SAFETY: NVIDIA's libraries are made to be loaded at run time.
            match unsafe { Library::new(&file) }.map_err(|error| error.to_string()) {
                Ok(library) => return Ok(Self(ManuallyDrop::new(library))),
                // The loader names another file if this one is there, but broken or incomplete.
                Err(cause) if !cause.starts_with(&format!("{file}:")) => {
                    message = format!("cannot load {file}: {cause}");
                }
                Err(_) => {}
            }
        }
        Err(Fault::new(message).hint(hint))
    }

    /// # Safety
    /// `F` must be the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, Fault> {
        let symbol = unsafe { self.0.get::<F>(name.as_bytes()) };
        symbol
            .map(|function| *function)
            .map_err(|error| Fault::new(error.to_string()))
    }
}

/// Calls a function that returns a status, with each argument's type as NVIDIA's headers have it.
macro_rules! call {
    ($library:expr, $name:literal $(, $argument:expr => $type:ty)*) => {
        $library.function::<unsafe extern "C" fn($($type),*) -> c_int>($name)?($($argument),*)
    };
}

/// The newest CUDA that the driver runs, if it starts and has a card.
pub fn driver() -> Probe {
    const NO_DEVICE: c_int = 100;
    let library = Loaded::open(
        "cuda",
        "install the NVIDIA driver; in a container, pass the GPUs in",
    )?;
    let mut number = 0;
    // SAFETY: the types are those of cuda.h.
    let status = unsafe {
        call!(library, "cuDriverGetVersion", &mut number => *mut c_int);
        call!(library, "cuInit", 0 => c_uint)
    };
    match status {
        0 => Ok(Version::of_number(number)),
        NO_DEVICE => Err(Fault::new("the NVIDIA driver has no visible GPU")
            .hint("see `nvidia-smi` and CUDA_VISIBLE_DEVICES")),
        _ => Err(Fault::new(format!("the NVIDIA driver does not start: CUDA error {status}"))
            .hint("a driver that was updated needs a reboot, and LD_LIBRARY_PATH must not hold the toolkit's stubs folder")),
    }
}

pub fn nvrtc() -> Probe {
    let library = Loaded::open("nvrtc", TOOLKIT)?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the types are those of nvrtc.h.
    unsafe { call!(library, "nvrtcVersion", &mut major => *mut c_int, &mut minor => *mut c_int) };
    Ok(Version(major, minor))
}

pub fn cublas() -> Probe {
    let library = Loaded::open("cublas", TOOLKIT)?;
    let mut numbers = [0; 2];
    for (property, number) in (0..).zip(&mut numbers) {
        // SAFETY: the types are those of cublas_api.h. Its properties 0 and 1 are the two numbers.
        unsafe { call!(library, "cublasGetProperty", property => c_int, number => *mut c_int) };
    }
    Ok(Version(numbers[0], numbers[1]))
}

/// NVRTC's first error, if it has one, on the headers that the kernels include.
pub fn compile_headers(folder: &Path) -> Result<Option<String>, Fault> {
    const SOURCE: &CStr = c"#include <cuda_bf16.h>\n#include <mma.h>\n";
    type Text = *const c_char;
    let library = Loaded::open("nvrtc", TOOLKIT)?;
    let search = |folder: &Path| {
        CString::new(format!("--include-path={}", folder.display())).unwrap_or_default()
    };
    let options = [
        c"--gpu-architecture=sm_80".into(),
        search(folder),
        search(&folder.join("cccl")),
    ];
    let options = options.each_ref().map(|option| option.as_ptr());
    let (mut program, mut length) = (null_mut(), 0);
    // SAFETY: the types are those of nvrtc.h, and the log has the length that NVRTC asks for.
    let (status, log) = unsafe {
        call!(library, "nvrtcCreateProgram", &mut program => *mut *mut c_void, SOURCE.as_ptr() => Text,
            null() => Text, 0 => c_int, null() => *const Text, null() => *const Text);
        let status = call!(library, "nvrtcCompileProgram", program => *mut c_void,
            options.len() as c_int => c_int, options.as_ptr() => *const Text);
        call!(library, "nvrtcGetProgramLogSize", program => *mut c_void, &mut length => *mut usize);
        let mut log = vec![0; length];
        call!(library, "nvrtcGetProgramLog", program => *mut c_void, log.as_mut_ptr() => *mut u8);
        call!(library, "nvrtcDestroyProgram", &mut program => *mut *mut c_void);
        (status, log)
    };
    let log = String::from_utf8_lossy(&log);
    let first = log.lines().find(|line| line.contains("error"));
    Ok((status != 0).then(|| first.map_or(format!("status {status}"), str::to_owned)))
}
