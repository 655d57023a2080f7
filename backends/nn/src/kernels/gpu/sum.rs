//! Sums along an axis. burn's reductions take 50 µs or more for small shapes unless they are
//! autotuned, and autotuning would run again for every new shape.
//!
//! A *line* is the run of elements along the axis that reduces to one value.

use cubecl::prelude::*;

/// The threads of a cube.
pub const THREADS: usize = 512;

/// How the threads of a cube are divided among lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reduction {
    /// The threads that share one line: a power of two.
    pub threads_per_line: usize,
    /// Whether a line is contiguous in memory and has several threads.
    along_rows: bool,
}

impl Reduction {
    /// For lines of `length` elements with the stride `inner`. There are few choices, because each
    /// is a kernel to compile.
    pub fn new(length: usize, inner: usize) -> Self {
        let threads_per_line = match (length, inner) {
            (..16, _) => 1,
            (..256, 2..) => 8,
            (..4096, _) | (_, 2..) => 32,
            _ => THREADS,
        };
        Self {
            threads_per_line,
            along_rows: inner == 1 && threads_per_line > 1,
        }
    }

    /// The distance between two threads of one line, chosen so that memory reads coalesce.
    fn distance(self) -> usize {
        if self.along_rows {
            1
        } else {
            THREADS / self.threads_per_line
        }
    }
}

/// A thread's line, and its index among that line's threads.
#[derive(CubeType)]
pub struct ReductionThread {
    pub line: usize,
    pub thread: usize,
}

#[cube]
impl ReductionThread {
    pub fn new(#[comptime] reduction: Reduction) -> ReductionThread {
        let unit = UNIT_POS as usize;
        let count = comptime![THREADS / reduction.threads_per_line];
        let own = if comptime![reduction.along_rows] {
            unit / reduction.threads_per_line
        } else {
            unit % count
        };
        ReductionThread {
            line: CUBE_POS * count + own,
            thread: unit / comptime![reduction.distance()] % reduction.threads_per_line,
        }
    }
}

/// Gives every thread the sum of `value` over its line's threads or, if `greatest`, the maximum.
/// All threads of the cube must call this.
#[cube]
pub fn combine(
    partial: &mut Shared<[f32]>,
    value: f32,
    #[comptime] reduction: Reduction,
    #[comptime] greatest: bool,
) -> f32 {
    let (unit, mut total) = (UNIT_POS as usize, value);
    #[unroll]
    for round in 0..comptime![reduction.threads_per_line.ilog2()] {
        partial[unit] = total;
        sync_cube();
        let other = partial
            [unit ^ comptime![(reduction.threads_per_line >> (round + 1)) * reduction.distance()]];
        total = if comptime![greatest] {
            total.max(other)
        } else {
            total + other
        };
        sync_cube();
    }
    total
}

/// Reads `x` as `[.., length, inner]`, and writes its sums over `length` to `out` from `offset`.
#[cube(launch_unchecked)]
pub fn sum(
    x: &[f32],
    out: &mut [f32],
    offset: usize,
    length: usize,
    inner: usize,
    #[comptime] reduction: Reduction,
) {
    let lane = ReductionThread::new(reduction);
    let inside = lane.line < x.len() / length;
    let mut total = 0.0f32;
    if inside {
        let first = lane.line / inner * length * inner + lane.line % inner;
        for i in range_stepped(lane.thread, length, reduction.threads_per_line) {
            total += x[first + i * inner];
        }
    }
    let mut partial = Shared::<[f32]>::new_slice(THREADS);
    let total = combine(&mut partial, total, reduction, false);
    if inside && lane.thread == 0 {
        out[offset + lane.line] = total;
    }
}
