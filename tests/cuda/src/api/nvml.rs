//! NVML. Each process has an emulated GPU of its own, so none sees another's memory in use.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::{SUCCESS, c_functions, encoded_driver_version, output, output_text};
use crate::settings::{NAME, SETTINGS, UUID};

const INVALID_ARGUMENT: c_int = 2;
const NOT_SUPPORTED: c_int = 3;

type Device = usize;

/// `nvmlMemory_v2_t`
#[repr(C)]
struct Memory {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

c_functions! {
    fn nvmlInit_v2() { SUCCESS }
    fn nvmlShutdown() { SUCCESS }
    fn nvmlSystemGetCudaDriverVersion_v2(version: *mut c_int) { output(version, encoded_driver_version()) }
    fn nvmlDeviceGetCount_v2(count: *mut c_uint) { output(count, 1) }
    fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, device: *mut Device) {
        if index == 0 { output(device, 1) } else { INVALID_ARGUMENT }
    }
    fn nvmlDeviceGetUUID(_: Device, text: *mut c_char, size: c_uint) { output_text(text, size as usize, UUID) }
    fn nvmlDeviceGetName(_: Device, text: *mut c_char, size: c_uint) { output_text(text, size as usize, NAME) }
    fn nvmlDeviceGetCudaComputeCapability(_: Device, major: *mut u32, minor: *mut u32) {
        output(major, SETTINGS.compute_capability.0);
        output(minor, SETTINGS.compute_capability.1)
    }
    fn nvmlDeviceGetComputeMode(_: Device, mode: *mut c_uint) { output(mode, 0) }
    fn nvmlDeviceGetMigMode(_: Device, _: *mut c_uint, _: *mut c_uint) { NOT_SUPPORTED }
    fn nvmlDeviceGetMemoryInfo_v2(_: Device, memory: &mut Memory) {
        let total = SETTINGS.memory as u64;
        *memory = Memory { version: memory.version, total, reserved: 0, free: total, used: 0 };
        SUCCESS
    }
    fn nvmlDeviceGetComputeRunningProcesses_v3(_: Device, count: *mut c_uint, _: *mut c_void) { output(count, 0) }
}
