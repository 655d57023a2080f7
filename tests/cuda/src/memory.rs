//! Global memory: allocations, and the device addresses that name them.
//!
//! The upper bits of an address select a window. The first windows are the generic addresses of
//! the other state spaces, and each later one holds one allocation. Windows are so far apart that
//! no 32-bit index leads from one allocation into another.

use anyhow::{Result, anyhow, bail, ensure};
use memmap2::{MmapMut, MmapOptions};

const WINDOW_BITS: u32 = 40;
pub(crate) const SHARED_WINDOW: u64 = 1 << WINDOW_BITS;
pub(crate) const LOCAL_WINDOW: u64 = 2 << WINDOW_BITS;
pub(crate) const PARAM_WINDOW: u64 = 3 << WINDOW_BITS;
const FIRST_ALLOCATION: u64 = 4;

/// The byte that memory holds before it is written. Any float made of it is a NaN.
pub(crate) const POISON: u8 = 0xff;

/// Larger allocations start as zeros, because filling them would commit all their pages.
const MAX_POISONED_BYTES: usize = 64 << 20;

/// The start of the window that an address lies in, and the offset from there.
pub(crate) fn split_address(address: u64) -> (u64, usize) {
    let offset = address & ((1 << WINDOW_BITS) - 1);
    (address - offset, offset as usize)
}

/// The device's memory.
#[derive(Default)]
pub struct GlobalMemory {
    /// By window. Freed allocations leave a gap, so that a stale address is never valid again.
    allocations: Vec<Option<MmapMut>>,
    allocated: usize,
    peak: usize,
}

impl GlobalMemory {
    /// Allocates `size` bytes, and returns their address. Pages are committed when they are used.
    pub fn allocate(&mut self, size: usize) -> Result<u64> {
        let bytes = MmapOptions::new().len(size).no_reserve_swap().map_anon()?;
        self.allocations.push(Some(bytes));
        self.allocated += size;
        self.peak = self.peak.max(self.allocated);
        Ok((FIRST_ALLOCATION + self.allocations.len() as u64 - 1) << WINDOW_BITS)
    }

    /// Fills a new allocation with NaNs, so that a kernel cannot rely on zeros.
    pub(crate) fn poison(&mut self, address: u64, size: usize) -> Result<()> {
        if size <= MAX_POISONED_BYTES {
            self.bytes(address, size)?.fill(POISON);
        }
        Ok(())
    }

    /// Frees the allocation that starts at `address`.
    pub(crate) fn free(&mut self, address: u64) -> Result<()> {
        ensure!(
            split_address(address).1 == 0,
            "{address:#x} is inside an allocation, not at its start"
        );
        let allocation = self.allocations.get_mut(Self::index(address));
        let Some(bytes) = allocation.and_then(Option::take) else {
            bail!("{address:#x} is not allocated");
        };
        self.allocated -= bytes.len();
        Ok(())
    }

    /// The bytes that are allocated now.
    pub(crate) fn allocated(&self) -> usize {
        self.allocated
    }

    /// The most bytes that were allocated at one time.
    pub(crate) fn peak(&self) -> usize {
        self.peak
    }

    fn index(address: u64) -> usize {
        (address >> WINDOW_BITS).wrapping_sub(FIRST_ALLOCATION) as usize
    }

    /// The `size` bytes at `address`, which must lie in one allocation.
    #[inline]
    pub fn bytes(&mut self, address: u64, size: usize) -> Result<&mut [u8]> {
        let Some(Some(allocation)) = self.allocations.get_mut(Self::index(address)) else {
            return Err(not_allocated(address));
        };
        within(allocation, split_address(address).1, size, "an allocation")
    }
}

/// The `size` bytes at `offset` of `memory`, which the error calls `name`.
#[inline]
pub(crate) fn within<'a>(
    memory: &'a mut [u8],
    offset: usize,
    size: usize,
    name: &str,
) -> Result<&'a mut [u8]> {
    let length = memory.len();
    memory
        .get_mut(offset..offset.wrapping_add(size))
        .ok_or_else(|| out_of_bounds(offset, size, name, length))
}

#[cold]
fn not_allocated(address: u64) -> anyhow::Error {
    anyhow!("access out of bounds: {address:#x} is in no allocation")
}

#[cold]
fn out_of_bounds(offset: usize, size: usize, name: &str, length: usize) -> anyhow::Error {
    anyhow!("access out of bounds: {size} bytes at offset {offset} of {name} of {length} bytes")
}
