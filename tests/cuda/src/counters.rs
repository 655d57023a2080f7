//! What a process has asked of the GPU, for the line that is printed at its exit.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;

/// The work of some launches. Only `launches` and `gemm_flops` are counted without execution.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// Kernel launches and cuBLAS calls.
    pub launches: u64,
    /// Instructions, each counted once for a warp.
    pub instructions: u64,
    /// Bytes that kernels loaded from or stored to global memory. No cache is modelled.
    pub bytes: u64,
    /// `mma` instructions, each counted once for a warp.
    pub mma: u64,
    /// Floating-point operations of cuBLAS calls.
    pub gemm_flops: u64,
}

impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.launches += other.launches;
        self.instructions += other.instructions;
        self.bytes += other.bytes;
        self.mma += other.mma;
        self.gemm_flops += other.gemm_flops;
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} launches, {} instructions, {} bytes moved by kernels, {} mma, {} cuBLAS FLOP",
            self.launches, self.instructions, self.bytes, self.mma, self.gemm_flops
        )
    }
}

/// The counts of a process.
#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub by_kernel: BTreeMap<String, Work>,
    /// Times that the host waited for the device.
    pub waits: u64,
    pub bytes_to_device: u64,
    pub bytes_to_host: u64,
}

impl Counters {
    pub fn add(&mut self, kernel: &str, work: Work) {
        *self.by_kernel.entry(kernel.to_owned()).or_default() += work;
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut total = Work::default();
        for &work in self.by_kernel.values() {
            total += work;
        }
        write!(
            f,
            "{total}, {} waits, {} bytes to the device, {} bytes to the host",
            self.waits, self.bytes_to_device, self.bytes_to_host
        )
    }
}
