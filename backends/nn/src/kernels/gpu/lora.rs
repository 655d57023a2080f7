//! Dropout and LoRA's first matrix in one kernel, so that the dropped copies never reach memory.
//!
//! A lane loads whole vectors of two rows. That is not the order in which the tensor cores number
//! columns, but any order will do as long as both factors of a product use it. So the four lanes of
//! a row cover a *strip* of four vectors, and pair j of each vector belongs to the jth 8×8 block.

use super::elementwise::{DeviceMask, factors};
use super::warp::{self, Pair, lane, pair, zeros};
use cubecl::prelude::*;

/// The warps of a cube.
pub const WARPS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The adapters that read one input.
    pub parts: usize,
    /// A multiple of 16.
    pub rank: usize,
    /// The vectors in a row of the input, a multiple of 4 · [`WARPS`], and the elements in each.
    pub vectors: usize,
    pub vector: usize,
}

#[cube]
fn pair_of<E: Float, N: Size>(vector: Vector<E, N>, #[comptime] index: usize) -> Vector<E, Pair> {
    pair::<E>(vector.extract(2 * index), vector.extract(2 * index + 1))
}

#[cube]
fn dropped<E: Float, N: Size>(value: Vector<E, N>, factor: Vector<f32, N>) -> Vector<E, N> {
    Vector::cast_from(Vector::<f32, N>::cast_from(value) * factor)
}

/// `out[part] = dropout(x) · A[part]ᵀ`, with the A's in `adapters` from the vector `offset`. A cube
/// makes 16 rows, each of its warps from its own strips.
#[cube(launch_unchecked)]
pub fn narrow<E: Float, N: Size>(
    x: &[Vector<E, N>],
    adapters: &[Vector<E, N>],
    out: &mut [E],
    offset: usize,
    mask: &DeviceMask,
    #[comptime] shape: Shape,
    #[define(E)] _dtype: ElemType,
) {
    let rows = x.len() / shape.vectors;
    let row = CUBE_POS * 16 + lane() / 4;
    let (upper, lower) = (
        row.min(rows - 1) * shape.vectors,
        (row + 8).min(rows - 1) * shape.vectors,
    );
    let blocks = comptime![shape.rank / 8];
    let mut sums = zeros(comptime![4 * shape.parts * blocks]);
    for round in 0..comptime![shape.vectors / 4 / WARPS] {
        let column = (round * WARPS + UNIT_POS as usize / 32) * 4 + lane() % 4;
        let (above, below) = (x[upper + column], x[lower + column]);
        #[unroll]
        for part in 0..shape.parts {
            let first = dropped::<E, N>(above, factors::<N>(part * x.len() + upper + column, mask));
            let second =
                dropped::<E, N>(below, factors::<N>(part * x.len() + lower + column, mask));
            #[unroll]
            for block in 0..blocks {
                let weights = adapters
                    [offset + ((part * blocks + block) * 8 + lane() / 4) * shape.vectors + column];
                #[unroll]
                for step in 0..comptime![shape.vector / 4] {
                    let mut left = Array::<Vector<E, Pair>>::new(4usize);
                    #[unroll]
                    for half in 0..2usize {
                        left[2 * half] = pair_of::<E, N>(first, comptime![2 * step + half]);
                        left[2 * half + 1] = pair_of::<E, N>(second, comptime![2 * step + half]);
                    }
                    let (low, high) = (
                        pair_of::<E, N>(weights, comptime![2 * step]),
                        pair_of::<E, N>(weights, comptime![2 * step + 1]),
                    );
                    warp::multiply::<E>(
                        &left,
                        low,
                        high,
                        &mut sums,
                        comptime![4 * (part * blocks + block)],
                    );
                }
            }
        }
    }

    let results = comptime![16 * shape.parts * shape.rank];
    let mut partial = Shared::<[f32]>::new_slice(comptime![WARPS * results]);
    #[unroll]
    for i in 0..comptime![4 * shape.parts * blocks] {
        let (part, block) = (comptime![i / 4 / blocks], comptime![i / 4 % blocks]);
        let place = (part * 16 + lane() / 4 + i / 2 % 2 * 8) * shape.rank
            + block * 8
            + lane() % 4 * 2
            + i % 2;
        partial[UNIT_POS as usize / 32 * results + place] = sums[i];
    }
    sync_cube();
    for place in range_stepped(UNIT_POS as usize, results, comptime![32 * WARPS]) {
        let mut total = 0.0f32;
        #[unroll]
        for source in 0..WARPS {
            total += partial[source * results + place];
        }
        let (part, row) = (
            place / shape.rank / 16,
            CUBE_POS * 16 + place / shape.rank % 16,
        );
        if row < rows {
            out[(part * rows + row) * shape.rank + place % shape.rank] = E::cast_from(total);
        }
    }
}

/// The vector of this lane's results for one of its rows, out of a strip's blocks from `at`.
#[cube]
fn strip_row<N: Size>(
    sums: &Array<f32>,
    #[comptime] at: usize,
    #[comptime] half: usize,
    #[comptime] shape: Shape,
) -> Vector<f32, N> {
    let mut row = Vector::<f32, N>::new(0.0f32);
    #[unroll]
    for i in 0..shape.vector {
        row.insert(i, sums[comptime![at + i / 2 * 4 + 2 * half + i % 2]]);
    }
    row
}

/// Given the gradient of [`narrow`]'s result, adds that of `x` to `below` and writes each cube
/// row's share of the A's to `shares`. A warp keeps to one strip, so that its part of the A's and of
/// their gradient stay in registers while it goes down the rows.
#[cube(launch_unchecked)]
pub fn narrow_backward<E: Float, N: Size>(
    x: &[Vector<E, N>],
    adapters: &[E],
    gradient: &[Vector<E, Pair>],
    below: &mut [Vector<E, N>],
    shares: &mut [Vector<f32, N>],
    offset: usize,
    mask: &DeviceMask,
    #[comptime] shape: Shape,
    #[define(E)] _dtype: ElemType,
) {
    let rows = x.len() / shape.vectors;
    let strip = (CUBE_POS_X as usize * WARPS + UNIT_POS as usize / 32) * 4;
    let column = strip + lane() % 4;
    // A slab is 16 rows of an A.
    let (pairs, width) = (
        comptime![shape.vector / 2],
        comptime![shape.vectors * shape.vector],
    );
    let slabs = comptime![shape.rank / 16];

    let mut weights = Array::<Vector<E, Pair>>::new(comptime![2 * shape.parts * slabs * pairs]);
    #[unroll]
    for i in 0..comptime![2 * shape.parts * slabs * pairs] {
        let rank = i / 2 / pairs * 16 + i % 2 * 8 + lane() % 4 * 2;
        let at = offset
            + rank * width
            + (strip + lane() / 8) * shape.vector
            + i / 2 % pairs * 2
            + lane() / 4 % 2;
        weights[i] = pair::<E>(adapters[at], adapters[at + width]);
    }

    let mut totals = zeros(comptime![4 * shape.parts * slabs * pairs]);
    for first in range_stepped(CUBE_POS_Y as usize * 16, rows, CUBE_COUNT_Y as usize * 16) {
        let mut inputs = Array::<Vector<E, N>>::new(2usize);
        let mut sums = Array::<Vector<f32, N>>::new(2usize);
        let mut above = Array::<Vector<E, Pair>>::new(comptime![4 * shape.parts * slabs]);
        #[unroll]
        for half in 0..2usize {
            let row = first + lane() / 4 + 8 * half;
            inputs[half] = x[row.min(rows - 1) * shape.vectors + column];
            sums[half] = Vector::cast_from(below[row.min(rows - 1) * shape.vectors + column]);
            #[unroll]
            for i in 0..comptime![2 * shape.parts * slabs] {
                let at = (i / 2 / slabs * rows + row.min(rows - 1)) * (shape.rank / 2)
                    + i % (2 * slabs) * 4
                    + lane() % 4;
                above[2 * i + half] = select(row < rows, gradient[at], Vector::new(E::new(0.0f32)));
            }
        }
        #[unroll]
        for part in 0..shape.parts {
            let at = part * x.len() + (first + lane() / 4) * shape.vectors + column;
            let (upper, lower) = (
                factors::<N>(at, mask),
                factors::<N>(at + 8 * shape.vectors, mask),
            );
            let (kept_upper, kept_lower) = (
                dropped::<E, N>(inputs[0], upper),
                dropped::<E, N>(inputs[1], lower),
            );
            let mut columns = Array::<Vector<E, Pair>>::new(comptime![2 * pairs]);
            #[unroll]
            for j in 0..pairs {
                columns[2 * j] = warp::transpose::<E>(pair_of::<E, N>(kept_upper, j));
                columns[2 * j + 1] = warp::transpose::<E>(pair_of::<E, N>(kept_lower, j));
            }
            let mut wide = zeros(comptime![4 * pairs]);
            #[unroll]
            for slab in comptime![part * slabs]..comptime![(part + 1) * slabs] {
                let mut straight = Array::<Vector<E, Pair>>::new(4usize);
                let mut turned = Array::<Vector<E, Pair>>::new(4usize);
                #[unroll]
                for i in 0..4usize {
                    straight[i] = above[4 * slab + i];
                    turned[i % 2 * 2 + i / 2] = warp::transpose::<E>(above[4 * slab + i]);
                }
                #[unroll]
                for j in 0..pairs {
                    let block = comptime![slab * pairs + j];
                    warp::multiply::<E>(
                        &straight,
                        weights[2 * block],
                        weights[2 * block + 1],
                        &mut wide,
                        comptime![4 * j],
                    );
                    warp::multiply::<E>(
                        &turned,
                        columns[2 * j],
                        columns[2 * j + 1],
                        &mut totals,
                        comptime![4 * block],
                    );
                }
            }
            sums[0] += strip_row::<N>(&wide, 0usize, 0usize, shape) * upper;
            sums[1] += strip_row::<N>(&wide, 0usize, 1usize, shape) * lower;
        }
        #[unroll]
        for half in 0..2usize {
            let row = first + lane() / 4 + 8 * half;
            if row < rows {
                below[row * shape.vectors + column] = Vector::cast_from(sums[half]);
            }
        }
    }

    #[unroll]
    for i in 0..comptime![2 * shape.parts * slabs] {
        let row = CUBE_POS_Y as usize * comptime![shape.parts * shape.rank] + 8 * i + lane() / 4;
        shares[row * shape.vectors + column] = strip_row::<N>(
            &totals,
            comptime![i / 2 * 4 * pairs],
            comptime![i % 2],
            shape,
        );
    }
}
