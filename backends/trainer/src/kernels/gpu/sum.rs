//! Sums along an axis. burn's own take 50 µs and more for the head's shapes unless they are tuned,
//! and tuning would be repeated for every new shape.

use cubecl::prelude::*;

/// The threads of a cube.
pub const THREADS: usize = 512;

/// Sums `x`, read as `[.., length, inner]`, over `length`, into `out` from `offset`. A cube makes
/// `THREADS / slices` results, each from `slices` partial sums.
#[cube(launch_unchecked)]
pub fn sum(
    x: &[f32],
    out: &mut [f32],
    offset: usize,
    length: usize,
    inner: usize,
    #[comptime] slices: usize,
    #[comptime] along_rows: bool,
) {
    let (unit, results) = (UNIT_POS as usize, comptime![THREADS / slices]);
    // Neighbouring threads read neighbouring numbers.
    let (slice, own, distance) = if along_rows {
        (unit % slices, unit / slices, 1usize.runtime())
    } else {
        (unit / results, unit % results, results.runtime())
    };
    let result = CUBE_POS * results + own;
    let inside = result < x.len() / length;
    let mut total = 0.0f32;
    if inside {
        let first = result / inner * length * inner + result % inner;
        for i in range_stepped(slice, length, slices) {
            total += x[first + i * inner];
        }
    }
    let mut partial = Shared::<[f32]>::new_slice(THREADS);
    #[unroll]
    for round in 0..comptime![slices.ilog2()] {
        let half = comptime![slices >> (round + 1)];
        partial[unit] = total;
        sync_cube();
        if slice < half {
            total += partial[unit + half * distance];
        }
        sync_cube();
    }
    if inside && slice == 0 {
        out[offset + result] = total;
    }
}
