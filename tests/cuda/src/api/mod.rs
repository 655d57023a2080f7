//! The C functions of the driver, cuBLAS and NVML that CubeCL and orch call. A function that is
//! missing here fails when it is looked up, with its name.
//!
//! # Safety
//!
//! Each function requires of its pointers what NVIDIA's documentation of that function requires.

mod cublas;
mod driver;
mod nvml;

use std::ffi::{c_char, c_int};
use std::fmt::Display;
use std::io::Write;
use std::sync::{LazyLock, Mutex};

use anyhow::{Result, ensure};

use crate::counters::Counters;
use crate::memory::GlobalMemory;
use crate::settings::SETTINGS;

/// The status for success in all three libraries.
const SUCCESS: c_int = 0;

/// The exit status of a process in which the emulator found an error (`EX_SOFTWARE`).
const ERROR_EXIT_STATUS: c_int = 70;

static DEVICE: LazyLock<Mutex<Device>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Device {
    memory: GlobalMemory,
    counters: Counters,
    /// The stream of the launches so far.
    stream: Option<usize>,
}

impl Device {
    /// Executing everything at once would hide a missing dependency between two streams.
    fn launch_on(&mut self, stream: usize) -> Result<()> {
        ensure!(
            *self.stream.get_or_insert(stream) == stream,
            "launches on a second stream are not implemented"
        );
        Ok(())
    }
}

/// Runs `work` on the device, and ends the process if it fails.
fn with_device<T>(work: impl FnOnce(&mut Device) -> Result<T>) -> T {
    let mut device = DEVICE.lock().expect("a panic in a C function aborts");
    work(&mut device).unwrap_or_else(|error| stop(format_args!("{error:#}")))
}

/// Ends the process at once. An error that was returned could be ignored, or taken for another.
pub(crate) fn stop(error: impl Display) -> ! {
    print(&format!("emulated GPU: error: {error}\n"));
    // SAFETY: `_exit` has no requirements. Exit handlers would wait for the device's lock.
    unsafe { libc::_exit(ERROR_EXIT_STATUS) }
}

/// Writes to stderr in one piece, and past the output capture of Rust's test harness.
fn print(text: &str) {
    // With stderr closed there is nobody to tell.
    let _ = std::io::stderr().write_all(text.as_bytes());
}

extern "C" fn print_counters() {
    with_device(|device| {
        if SETTINGS.profile {
            for (kernel, work) in &device.counters.by_kernel {
                print(&format!("emulated kernel {kernel}: {work}\n"));
            }
        }
        let peak = device.memory.peak() >> 20;
        print(&format!(
            "emulated GPU: {}, {peak} MiB at the peak\n",
            device.counters
        ));
        Ok(())
    });
}

/// Writes a function's result, and returns success.
unsafe fn output<T>(place: *mut T, value: T) -> c_int {
    // SAFETY: the caller passes a pointer that is valid for a `T`.
    unsafe { place.write(value) };
    SUCCESS
}

/// Writes as much of `text` as fits a C string of `capacity` bytes, and returns success.
unsafe fn output_text(place: *mut c_char, capacity: usize, text: &str) -> c_int {
    let length = text.len().min(capacity - 1);
    // SAFETY: the caller passes a buffer of `capacity` bytes.
    unsafe {
        place.copy_from(text.as_ptr().cast(), length);
        output(place.add(length), 0)
    }
}

/// The driver's version as the driver and NVML encode it.
fn encoded_driver_version() -> c_int {
    let (major, minor) = SETTINGS.driver_version();
    (1000 * major + 10 * minor).cast_signed()
}

/// Defines C functions that each evaluate one expression, in which pointers may be used.
macro_rules! c_functions {
    ($(fn $name:ident($($parameter:tt: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, reason = "some of the functions have no pointer")]
        unsafe extern "C" fn $name($($parameter: $type),*) -> std::ffi::c_int {
            // SAFETY: see the module's documentation.
            unsafe { $body }
        }
    )*};
}
use c_functions;
