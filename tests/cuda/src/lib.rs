//! An emulated RTX 4090 for tests: one shared library that stands in for the CUDA driver, cuBLAS
//! and NVML, and interprets the PTX that NVRTC compiles. `tests/cuda/run` starts a command on it.
//!
//! Work is done at once, on the calling thread. docs/gpu-testing.md lists what the emulator checks
//! and what it cannot show.

mod api;
pub mod counters;
pub mod gemm;
pub mod launch;
pub mod memory;
pub mod ptx;
pub mod settings;
mod shared_memory;
mod warp;
