//! A block's shared memory, which detects reads of unwritten bytes and data races.
//!
//! Between two barriers the warps run one after the other. A clock advances whenever a warp starts
//! to run or synchronises its lanes, and each byte is stamped with the time and lane of its last
//! write and read. The time alone then tells whether an earlier access is ordered before this one.

use anyhow::{Result, ensure};

use crate::memory::within;

/// A time in the upper bits, and a lane in the lower six.
type Stamp = u32;

const TICK: Stamp = 64;
const NEVER: Stamp = 0;

/// In place of a lane: more than one lane of the warp.
pub const SEVERAL_LANES: usize = 32;

#[derive(Clone, Copy)]
struct Clock {
    /// The block's last barrier. Accesses from then until `warp_start` are other warps'.
    barrier: Stamp,
    /// When the running warp left that barrier.
    warp_start: Stamp,
    /// The running warp's last synchronisation. Accesses since then are not ordered among lanes.
    now: Stamp,
}

impl Clock {
    fn by_other_warp(self, stamp: Stamp) -> bool {
        (self.barrier <= stamp) & (stamp < self.warp_start)
    }

    fn by_other_lane(self, stamp: Stamp, own: Stamp) -> bool {
        (stamp >= self.now) & (stamp != own)
    }

    /// Whether another thread made one of these accesses, with no barrier since.
    #[inline(always)]
    fn any_unordered<const N: usize>(self, stamps: &[Stamp; N], own: Stamp) -> bool {
        any(stamps, |stamp| {
            self.by_other_warp(stamp) | self.by_other_lane(stamp, own)
        })
    }
}

/// Unlike `Iterator::any`, this does not stop early, and so is vectorised.
#[inline(always)]
fn any<const N: usize>(stamps: &[Stamp; N], test: impl Fn(Stamp) -> bool) -> bool {
    let mut found = 0;
    for &stamp in stamps {
        found |= u32::from(test(stamp));
    }
    found != 0
}

/// The `N` stamps at an offset that has been checked.
#[inline(always)]
fn stamps_at<const N: usize>(stamps: &mut [Stamp], offset: usize) -> &mut [Stamp; N] {
    stamps[offset..]
        .first_chunk_mut()
        .expect("there is a stamp for each byte")
}

pub struct SharedMemory {
    bytes: Vec<u8>,
    writes: Vec<Stamp>,
    reads: Vec<Stamp>,
    clock: Clock,
}

impl SharedMemory {
    const START: Clock = Clock {
        barrier: TICK,
        warp_start: TICK,
        now: TICK,
    };

    pub fn new(size: usize) -> Self {
        Self {
            bytes: vec![0; size],
            writes: vec![NEVER; size],
            reads: vec![NEVER; size],
            clock: Self::START,
        }
    }

    /// Makes every byte unwritten, for the next block.
    pub fn reset(&mut self) {
        self.writes.fill(NEVER);
        self.reads.fill(NEVER);
        self.clock = Self::START;
    }

    /// Orders all earlier accesses of the block before all later ones.
    pub fn sync_block(&mut self) {
        self.start_warp();
        self.clock.barrier = self.clock.now;
    }

    /// The accesses that follow are another warp's.
    pub fn start_warp(&mut self) {
        self.sync_warp();
        self.clock.warp_start = self.clock.now;
    }

    /// Orders all earlier accesses of the running warp before its later ones.
    pub fn sync_warp(&mut self) {
        self.clock.now += TICK;
    }

    /// Reads `N` bytes for `lane`. Fails if they are unwritten, or the read races with a write.
    #[inline(always)]
    pub fn read<const N: usize>(&mut self, lane: usize, offset: usize) -> Result<[u8; N]> {
        let clock = self.clock;
        let own = clock.now + lane as Stamp;
        let value = <[u8; N]>::try_from(within(&mut self.bytes, offset, N, "shared memory")?)?;
        let writes = stamps_at::<N>(&mut self.writes, offset);
        // Nearly all reads are of bytes that were written before the last barrier.
        if any(writes, |stamp| {
            stamp.wrapping_sub(TICK) >= clock.barrier - TICK
        }) {
            ensure!(
                !writes.contains(&NEVER),
                "read of unwritten shared memory at offset {offset}, or of a copy that was not waited for"
            );
            ensure!(
                !clock.any_unordered(writes, own),
                "race in shared memory: offset {offset} is read with no barrier since another thread wrote it"
            );
        }
        let reads = stamps_at::<N>(&mut self.reads, offset);
        let mut updated = *reads;
        for stamp in &mut updated {
            let several = clock.now + SEVERAL_LANES as Stamp;
            let latest = if clock.by_other_lane(*stamp, own) {
                several
            } else {
                own
            };
            // Another warp's read stays, because it races with a write by any thread of this warp.
            *stamp = if clock.by_other_warp(*stamp) {
                *stamp
            } else {
                latest
            };
        }
        // Lanes often read the same bytes, and a needless store would stall the next one.
        if updated != *reads {
            *reads = updated;
        }
        Ok(value)
    }

    /// Writes `N` bytes for `lane`. Fails if the write races with another thread's access.
    #[inline(always)]
    pub fn write<const N: usize>(
        &mut self,
        lane: usize,
        offset: usize,
        value: [u8; N],
    ) -> Result<()> {
        self.start_write::<N>(lane, offset)?;
        self.bytes[offset..offset + N].copy_from_slice(&value);
        *stamps_at(&mut self.writes, offset) = [self.clock.now + lane as Stamp; N];
        Ok(())
    }

    /// Starts a write or an asynchronous copy. Its bytes count as unwritten until [`Self::write`].
    #[inline(always)]
    pub fn start_write<const N: usize>(&mut self, lane: usize, offset: usize) -> Result<()> {
        within(&mut self.bytes, offset, N, "shared memory")?;
        let own = self.clock.now + lane as Stamp;
        for (stamps, verb) in [(&mut self.reads, "read"), (&mut self.writes, "wrote")] {
            ensure!(
                !self
                    .clock
                    .any_unordered(stamps_at::<N>(stamps, offset), own),
                "race in shared memory: offset {offset} is written with no barrier since another thread {verb} it"
            );
        }
        *stamps_at(&mut self.writes, offset) = [NEVER; N];
        Ok(())
    }
}
