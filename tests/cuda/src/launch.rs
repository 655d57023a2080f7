//! A kernel launch: the GPU's limits on it, and its blocks one after the other.

use anyhow::{Context, Result, ensure};

use crate::counters::Work;
use crate::memory::GlobalMemory;
use crate::ptx::{Kernel, LANES};
use crate::shared_memory::SharedMemory;
use crate::warp::{Block, Position, Warp};

pub(crate) const MAX_THREADS_PER_BLOCK: u32 = 1024;
pub(crate) const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub(crate) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
/// The shared memory of a block on sm_89, for a kernel that opts in to more than the default.
pub(crate) const MAX_SHARED_BYTES: usize = 101_376;
/// The dynamic shared memory that a kernel may have until it opts in to more.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
/// Drivers from 12.1 allow more, but orch supports 12.0.
const MAX_PARAM_BYTES: usize = 4096;

/// The arguments of `cuLaunchKernel`.
#[derive(Clone, Debug)]
pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
    /// What `cuFuncSetAttribute` has allowed the kernel.
    pub max_dynamic_shared_bytes: usize,
    /// The kernel's parameters, laid out as [`Kernel::params`] says.
    pub params: Vec<u8>,
}

/// The coordinates of the element with this index, where x varies fastest.
pub(crate) fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

fn volume(size: [u32; 3]) -> u64 {
    size.into_iter().map(u64::from).product()
}

impl Launch {
    /// Fails where the driver would refuse the launch.
    pub fn check_limits(&self, kernel: &Kernel) -> Result<()> {
        let check = || {
            for (name, size, limits) in [
                ("grid", self.grid, MAX_GRID),
                ("block", self.block, MAX_BLOCK),
            ] {
                ensure!(
                    (0..3).all(|axis| (1..=limits[axis]).contains(&size[axis])),
                    "a {name} of {size:?}, where each side must be from 1 to {limits:?}"
                );
            }
            let max_threads = kernel.max_threads.min(MAX_THREADS_PER_BLOCK);
            let shared_bytes = kernel.static_shared_bytes + self.dynamic_shared_bytes;
            for (name, asked, limit) in [
                (
                    "threads in a block",
                    volume(self.block) as usize,
                    max_threads as usize,
                ),
                ("bytes of shared memory", shared_bytes, MAX_SHARED_BYTES),
                (
                    "bytes of dynamic shared memory",
                    self.dynamic_shared_bytes,
                    self.max_dynamic_shared_bytes,
                ),
                ("bytes of parameters", self.params.len(), MAX_PARAM_BYTES),
            ] {
                ensure!(
                    asked <= limit,
                    "{asked} {name}, where at most {limit} are allowed"
                );
            }
            Ok(())
        };
        check().with_context(|| format!("kernel {}: launch limit exceeded", kernel.name))
    }

    /// Executes the blocks from `first_block` on. The launch must be within the limits.
    pub fn execute(
        mut self,
        kernel: &Kernel,
        global: &mut GlobalMemory,
        first_block: u64,
    ) -> Result<Work> {
        let mut block = Block {
            global,
            shared: SharedMemory::new(kernel.static_shared_bytes + self.dynamic_shared_bytes),
            params: &mut self.params,
            work: Work::default(),
        };
        let threads = volume(self.block) as u32;
        // Warps that have exited. A kernel without barriers needs only one, which stays in the cache.
        let mut spare: Vec<Warp> = Vec::new();
        for index in first_block..volume(self.grid) {
            let block_index = coordinates(index, self.grid);
            let context = || format!("kernel {}, block {block_index:?}", kernel.name);
            block.shared.reset();
            let mut waiting = Vec::new();
            for first_thread in (0..threads).step_by(LANES) {
                let mut warp = spare.pop().unwrap_or_else(|| Warp::new(kernel));
                let position = Position {
                    grid_size: self.grid,
                    block_size: self.block,
                    block_index,
                    first_thread,
                };
                warp.start(kernel, position, threads - first_thread);
                warp.run_to_barrier(kernel, &mut block)
                    .with_context(context)?;
                if warp.has_exited() {
                    spare.push(warp);
                } else {
                    waiting.push(warp);
                }
            }
            while !waiting.is_empty() {
                block.shared.sync_block();
                for warp in &mut waiting {
                    warp.run_to_barrier(kernel, &mut block)
                        .with_context(context)?;
                }
                spare.extend(waiting.extract_if(.., |warp| warp.has_exited()));
            }
        }
        Ok(block.work)
    }
}
