//! The CUDA driver API. It has no function that a driver of CUDA 12.0 lacks.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, slice};

use anyhow::ensure;

use super::{
    SUCCESS, c_functions, encoded_driver_version, output, output_text, print_counters, stop,
    with_device,
};
use crate::counters::Work;
use crate::launch::{self, Launch};
use crate::ptx::{LANES, Module};
use crate::settings::{NAME, SETTINGS, UUID};

const OUT_OF_MEMORY: c_int = 2;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;
const UNSUPPORTED_PTX_VERSION: c_int = 222;
const NOT_FOUND: c_int = 500;

const FUNCTION_MAX_DYNAMIC_SHARED_BYTES: c_int = 8;
const MEMORY_TYPE_HOST: c_uint = 1;

/// A context, stream or event. These have no state, and only need to differ.
type Handle = usize;

fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(0x10, Ordering::Relaxed)
}

/// A loaded module, which also serves as the handle of its one function.
struct Function {
    module: Module,
    max_dynamic_shared_bytes: AtomicUsize,
}

/// One side of `CUDA_MEMCPY2D`.
#[repr(C)]
struct Rows {
    x_bytes: usize,
    y: usize,
    memory_type: c_uint,
    host: *mut u8,
    device: u64,
    array: *mut c_void,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`
#[repr(C)]
struct Copy2d {
    source: Rows,
    destination: Rows,
    width_bytes: usize,
    height: usize,
}

/// One side of a copy.
#[derive(Clone, Copy)]
enum Place {
    Host(*mut u8),
    Device(u64),
}

impl Rows {
    /// The host or device address at which the copy's row `row` starts.
    fn row(&self, row: usize) -> Place {
        let offset = (self.y + row) * self.pitch + self.x_bytes;
        if self.memory_type == MEMORY_TYPE_HOST {
            Place::Host(self.host.wrapping_add(offset))
        } else {
            Place::Device(self.device + offset as u64)
        }
    }
}

/// Without execution, nothing is stored on the device, and the host reads zeros.
unsafe fn copy(destination: Place, source: Place, size: usize) -> c_int {
    if size == 0 {
        return SUCCESS;
    }
    with_device(|device| {
        let mut pointer = |place| match place {
            Place::Host(pointer) => anyhow::Ok(pointer),
            Place::Device(address) => Ok(device.memory.bytes(address, size)?.as_mut_ptr()),
        };
        let to = pointer(destination)?;
        let from = pointer(source)?;
        let to_host = matches!(destination, Place::Host(_));
        if to_host {
            device.counters.bytes_to_host += size as u64;
        } else if matches!(source, Place::Host(_)) {
            device.counters.bytes_to_device += size as u64;
        }
        // SAFETY: device addresses were checked above, and the caller vouches for the host's.
        unsafe {
            if !SETTINGS.count_only {
                to.copy_from(from, size);
            } else if to_host {
                to.write_bytes(0, size);
            }
        }
        Ok(SUCCESS)
    })
}

/// Whether `CUDA_VISIBLE_DEVICES` is unset, or names the emulated GPU first.
fn is_visible() -> bool {
    let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") else {
        return true;
    };
    let first = list.split(',').next().unwrap_or_default().trim();
    first == "0" || (first.starts_with("GPU-") && UUID.starts_with(first))
}

/// The value of a `CUdevice_attribute`.
fn attribute(attribute: c_int) -> u32 {
    match attribute {
        1 => launch::MAX_THREADS_PER_BLOCK,
        2..=4 => launch::MAX_BLOCK[attribute as usize - 2],
        5..=7 => launch::MAX_GRID[attribute as usize - 5],
        10 => LANES as u32,
        // MULTIPROCESSOR_COUNT
        16 => 128,
        // COMPUTE_MODE, where 0 lets processes share the GPU.
        20 => 0,
        75 => SETTINGS.compute_capability.0,
        76 => SETTINGS.compute_capability.1,
        97 => launch::MAX_SHARED_BYTES as u32,
        // MEMORY_POOLS_SUPPORTED
        115 => 1,
        other => stop(format_args!(
            "the device attribute {other} is not implemented"
        )),
    }
}

/// The name that CUDA gives an error code.
fn error_name(error: c_int) -> &'static CStr {
    match error {
        OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
        NO_DEVICE => c"CUDA_ERROR_NO_DEVICE",
        INVALID_DEVICE => c"CUDA_ERROR_INVALID_DEVICE",
        UNSUPPORTED_PTX_VERSION => c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
        NOT_FOUND => c"CUDA_ERROR_NOT_FOUND",
        _ => c"CUDA_ERROR_UNKNOWN",
    }
}

fn wait() -> c_int {
    with_device(|device| {
        device.counters.waits += 1;
        Ok(SUCCESS)
    })
}

/// Checks and executes a kernel launch, and counts its work. Returns CUDA's status code.
fn run(function: &Function, launch: Launch, stream: Handle) -> c_int {
    let kernel = &function.module.kernel;
    with_device(|device| {
        device.launch_on(stream)?;
        launch.check_limits(kernel)?;
        let mut work = Work::default();
        if !SETTINGS.count_only {
            // A faulty kernel leaves out its first block.
            let first_block = SETTINGS.is_faulty(&kernel.name).into();
            work = launch.execute(kernel, &mut device.memory, first_block)?;
        }
        device.counters.add(
            &kernel.name,
            Work {
                launches: 1,
                ..work
            },
        );
        Ok(SUCCESS)
    })
}

// The device, its context, streams and events.
c_functions! {
    fn cuInit(_: c_uint) {
        if is_visible() { SUCCESS } else { NO_DEVICE }
    }
    fn cuDriverGetVersion(version: *mut c_int) { output(version, encoded_driver_version()) }
    fn cuGetErrorName(error: c_int, name: *mut *const c_char) { output(name, error_name(error).as_ptr()) }
    fn cuGetErrorString(error: c_int, text: *mut *const c_char) { cuGetErrorName(error, text) }
    fn cuDeviceGetCount(count: *mut c_int) { output(count, is_visible().into()) }
    fn cuDeviceGet(device: *mut c_int, index: c_int) {
        if index == 0 { output(device, 0) } else { INVALID_DEVICE }
    }
    fn cuDeviceGetName(name: *mut c_char, size: c_int, _: c_int) { output_text(name, size as usize, NAME) }
    fn cuDeviceGetPCIBusId(id: *mut c_char, size: c_int, _: c_int) {
        output_text(id, size as usize, "0000:01:00.0")
    }
    fn cuDeviceGetAttribute(value: *mut u32, which: c_int, _: c_int) { output(value, attribute(which)) }
    fn cuDevicePrimaryCtxRetain(context: *mut Handle, _: c_int) {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| {
            libc::atexit(print_counters);
        });
        output(context, 0x10)
    }
    fn cuCtxSetCurrent(_: Handle) { SUCCESS }
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) {
        output(least, 0);
        output(greatest, -5)
    }
    fn cuStreamCreate(stream: *mut Handle, _: c_uint) { output(stream, new_handle()) }
    fn cuStreamCreateWithPriority(stream: *mut Handle, _: c_uint, _: c_int) { output(stream, new_handle()) }
    fn cuStreamDestroy_v2(_: Handle) { SUCCESS }
    fn cuStreamWaitEvent(_: Handle, _: Handle, _: c_uint) { SUCCESS }
    fn cuEventCreate(event: *mut Handle, _: c_uint) { output(event, new_handle()) }
    fn cuEventRecord(_: Handle, _: Handle) { SUCCESS }
    fn cuEventQuery(_: Handle) { SUCCESS }
    fn cuEventDestroy_v2(_: Handle) { SUCCESS }
    fn cuCtxSynchronize() { wait() }
    fn cuStreamSynchronize(_: Handle) { wait() }
    fn cuEventSynchronize(_: Handle) { wait() }
}

// Memory.
c_functions! {
    fn cuDeviceTotalMem_v2(total: *mut usize, _: c_int) { output(total, SETTINGS.memory) }
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        output(free, with_device(|device| Ok(SETTINGS.memory - device.memory.allocated())));
        output(total, SETTINGS.memory)
    }
    fn cuMemAlloc_v2(result: *mut u64, size: usize) {
        with_device(|device| {
            if device.memory.allocated() + SETTINGS.unavailable_memory + size > SETTINGS.memory {
                return Ok(OUT_OF_MEMORY);
            }
            let address = device.memory.allocate(size)?;
            if !SETTINGS.count_only {
                device.memory.poison(address, size)?;
            }
            Ok(output(result, address))
        })
    }
    fn cuMemAllocAsync(result: *mut u64, size: usize, _: Handle) { cuMemAlloc_v2(result, size) }
    fn cuMemFree_v2(address: u64) {
        with_device(|device| device.memory.free(address));
        SUCCESS
    }
    fn cuMemFreeAsync(address: u64, _: Handle) { cuMemFree_v2(address) }
    fn cuMemAllocHost_v2(pointer: *mut *mut c_void, size: usize) {
        if libc::posix_memalign(pointer, 4096, size) == 0 { SUCCESS } else { OUT_OF_MEMORY }
    }
    fn cuMemFreeHost(pointer: *mut c_void) {
        libc::free(pointer);
        SUCCESS
    }
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *mut u8, size: usize, _: Handle) {
        copy(Place::Device(to), Place::Host(from), size)
    }
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, size: usize, _: Handle) {
        copy(Place::Host(to), Place::Device(from), size)
    }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: usize, _: Handle) {
        copy(Place::Device(to), Place::Device(from), size)
    }
    fn cuMemcpy2DAsync_v2(arguments: *const Copy2d, _: Handle) {
        let Copy2d { source, destination, width_bytes, height } = &*arguments;
        if *height > 1 && source.pitch.min(destination.pitch) < *width_bytes {
            stop("a 2-D copy has a pitch that is less than its width");
        }
        for row in 0..*height {
            copy(destination.row(row), source.row(row), *width_bytes);
        }
        SUCCESS
    }
}

// Kernels.
c_functions! {
    fn cuModuleLoadData(result: *mut *const Function, ptx: *const c_char) {
        let module = with_device(|device| Module::load(CStr::from_ptr(ptx).to_str()?, &mut device.memory));
        if module.release > Some(SETTINGS.driver_version()) {
            return UNSUPPORTED_PTX_VERSION;
        }
        let max_dynamic_shared_bytes = launch::DEFAULT_SHARED_BYTES.into();
        output(result, Box::leak(Box::new(Function { module, max_dynamic_shared_bytes })))
    }
    fn cuModuleGetFunction(result: *mut *const Function, module: &Function, name: *const c_char) {
        if CStr::from_ptr(name).to_bytes() == module.module.kernel.name.as_bytes() {
            output(result, module)
        } else {
            NOT_FOUND
        }
    }
    fn cuFuncSetAttribute(function: &Function, attribute: c_int, value: c_int) {
        with_device(|_| {
            ensure!(
                attribute == FUNCTION_MAX_DYNAMIC_SHARED_BYTES,
                "the function attribute {attribute} is not implemented"
            );
            function.max_dynamic_shared_bytes.store(value.try_into()?, Ordering::Relaxed);
            Ok(SUCCESS)
        })
    }
    fn cuLaunchKernel(
        function: &Function,
        grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint,
        dynamic_shared_bytes: c_uint,
        stream: Handle,
        arguments: *const *const u8,
        _: *const c_void,
    ) {
        let mut params = Vec::new();
        for (index, range) in function.module.kernel.params.iter().enumerate() {
            params.resize(range.start, 0);
            params.extend(slice::from_raw_parts(*arguments.add(index), range.len()));
        }
        let launch = Launch {
            grid: [grid_x, grid_y, grid_z],
            block: [block_x, block_y, block_z],
            dynamic_shared_bytes: dynamic_shared_bytes as usize,
            max_dynamic_shared_bytes: function.max_dynamic_shared_bytes.load(Ordering::Relaxed),
            params,
        };
        run(function, launch, stream)
    }
}
