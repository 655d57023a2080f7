//! Sums along an axis. burn's own take 50 µs and more for the head's shapes unless they are tuned,
//! and tuning would be repeated for every new shape.

use cubecl::prelude::*;

/// The threads of a cube.
pub const THREADS: usize = 512;

/// How a cube's threads share the lines that are summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lines {
    /// The threads of each line: a power of two.
    pub slices: usize,
    along_rows: bool,
}

impl Lines {
    /// For lines of `length` elements that lie `inner` apart. There are few choices, since each is
    /// a kernel to compile.
    pub fn new(length: usize, inner: usize) -> Self {
        let slices = match (length, inner) {
            (..16, _) => 1,
            (..256, 2..) => 8,
            (..4096, _) | (_, 2..) => 32,
            _ => THREADS,
        };
        Self {
            slices,
            along_rows: inner == 1 && slices > 1,
        }
    }

    /// From one of a line's threads to the next. Neighbouring threads read neighbouring numbers.
    fn distance(self) -> usize {
        if self.along_rows {
            1
        } else {
            THREADS / self.slices
        }
    }
}

/// A thread's line, and which of that line's threads it is.
#[derive(CubeType)]
pub struct Lane {
    pub line: usize,
    pub slice: usize,
}

#[cube]
impl Lane {
    pub fn new(#[comptime] lines: Lines) -> Lane {
        let (unit, count) = (UNIT_POS as usize, comptime![THREADS / lines.slices]);
        let own = if comptime![lines.along_rows] {
            unit / lines.slices
        } else {
            unit % count
        };
        Lane {
            line: CUBE_POS * count + own,
            slice: unit / comptime![lines.distance()] % lines.slices,
        }
    }
}

/// The sum of a line's values, or the `greatest`, in each of its threads. All threads of the cube
/// must call it.
#[cube]
pub fn combine(
    partial: &mut Shared<[f32]>,
    value: f32,
    #[comptime] lines: Lines,
    #[comptime] greatest: bool,
) -> f32 {
    let (unit, mut total) = (UNIT_POS as usize, value);
    #[unroll]
    for round in 0..comptime![lines.slices.ilog2()] {
        partial[unit] = total;
        sync_cube();
        let other = partial[unit ^ comptime![(lines.slices >> (round + 1)) * lines.distance()]];
        total = if comptime![greatest] {
            total.max(other)
        } else {
            total + other
        };
        sync_cube();
    }
    total
}

/// Sums `x`, read as `[.., length, inner]`, over `length`, into `out` from `offset`.
#[cube(launch_unchecked)]
pub fn sum(
    x: &[f32],
    out: &mut [f32],
    offset: usize,
    length: usize,
    inner: usize,
    #[comptime] lines: Lines,
) {
    let lane = Lane::new(lines);
    let inside = lane.line < x.len() / length;
    let mut total = 0.0f32;
    if inside {
        let first = lane.line / inner * length * inner + lane.line % inner;
        for i in range_stepped(lane.slice, length, lines.slices) {
            total += x[first + i * inner];
        }
    }
    let mut partial = Shared::<[f32]>::new_slice(THREADS);
    let total = combine(&mut partial, total, lines, false);
    if inside && lane.slice == 0 {
        out[offset + lane.line] = total;
    }
}
