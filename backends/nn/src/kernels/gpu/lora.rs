//! Dropout fused with LoRA's down-projection, so that the dropped copies of the input are never
//! stored.
//!
//! A lane loads whole vectors of two rows. The tensor cores number columns in another order, but
//! any order works as long as both operands of a matmul use it. So the four lanes of a row cover a
//! *strip* of four vectors, and pair j of each vector belongs to the jth 8×8 block.

use super::elementwise::{DeviceMask, factors};
use super::warp::{self, Pair, lane, pair, zeros};
use cubecl::prelude::*;

/// The warps of a cube.
pub const WARPS: usize = 4;

/// The compile-time shape of the fused kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LoraShape {
    /// The number of adapters that read one input.
    pub parts: usize,
    /// The LoRA rank: a multiple of 16.
    pub rank: usize,
    /// The vectors in a row of the input: a multiple of 4 · [`WARPS`].
    pub vectors: usize,
    /// The elements in a vector.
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

/// `out[part] = dropout(x) · A[part]ᵀ`, where the A matrices start at the vector `offset` of
/// `adapters`. A cube computes 16 rows, and its warps take different strips of the input.
#[cube(launch_unchecked)]
pub fn lora_down<E: Float, N: Size>(
    x: &[Vector<E, N>],
    adapters: &[Vector<E, N>],
    out: &mut [E],
    offset: usize,
    mask: &DeviceMask,
    #[comptime] shape: LoraShape,
    #[define(E)] _dtype: ElemType,
) {
    let rows = x.len() / shape.vectors;
    let row = CUBE_POS * 16 + lane() / 4;
    let upper = row.min(rows - 1) * shape.vectors;
    let lower = (row + 8).min(rows - 1) * shape.vectors;
    let blocks = comptime![shape.rank / 8];
    let mut sums = zeros(comptime![4 * shape.parts * blocks]);
    for round in 0..comptime![shape.vectors / 4 / WARPS] {
        let column = (round * WARPS + UNIT_POS as usize / 32) * 4 + lane() % 4;
        let (x_upper, x_lower) = (x[upper + column], x[lower + column]);
        #[unroll]
        for part in 0..shape.parts {
            let first =
                dropped::<E, N>(x_upper, factors::<N>(part * x.len() + upper + column, mask));
            let second =
                dropped::<E, N>(x_lower, factors::<N>(part * x.len() + lower + column, mask));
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
                    let low = pair_of::<E, N>(weights, comptime![2 * step]);
                    let high = pair_of::<E, N>(weights, comptime![2 * step + 1]);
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
        let position = (part * 16 + lane() / 4 + i / 2 % 2 * 8) * shape.rank
            + block * 8
            + lane() % 4 * 2
            + i % 2;
        partial[UNIT_POS as usize / 32 * results + position] = sums[i];
    }
    sync_cube();
    for position in range_stepped(UNIT_POS as usize, results, comptime![32 * WARPS]) {
        let mut total = 0.0f32;
        #[unroll]
        for source in 0..WARPS {
            total += partial[source * results + position];
        }
        let part = position / shape.rank / 16;
        let row = CUBE_POS * 16 + position / shape.rank % 16;
        if row < rows {
            out[(part * rows + row) * shape.rank + position % shape.rank] = E::cast_from(total);
        }
    }
}

/// Collects this lane's results for its upper or lower row into a vector, from the blocks of a
/// strip that start at `sums[at]`.
#[cube]
fn strip_row<N: Size>(
    sums: &Array<f32>,
    #[comptime] at: usize,
    #[comptime] half: usize,
    #[comptime] shape: LoraShape,
) -> Vector<f32, N> {
    let mut row = Vector::<f32, N>::new(0.0f32);
    #[unroll]
    for i in 0..shape.vector {
        row.insert(i, sums[comptime![at + i / 2 * 4 + 2 * half + i % 2]]);
    }
    row
}

/// Given `gradient` of [`lora_down`]'s result, adds the gradient of `x` to `grad_input`. Each row
/// of cubes writes its partial gradient of the A matrices to `partials`. A warp stays on one strip,
/// so that its part of the A matrices and of their gradient stay in registers while it goes down
/// the rows.
#[cube(launch_unchecked)]
pub fn lora_down_backward<E: Float, N: Size>(
    x: &[Vector<E, N>],
    adapters: &[E],
    gradient: &[Vector<E, Pair>],
    grad_input: &mut [Vector<E, N>],
    partials: &mut [Vector<f32, N>],
    offset: usize,
    mask: &DeviceMask,
    #[comptime] shape: LoraShape,
    #[define(E)] _dtype: ElemType,
) {
    let rows = x.len() / shape.vectors;
    let strip = (CUBE_POS_X as usize * WARPS + UNIT_POS as usize / 32) * 4;
    let column = strip + lane() % 4;
    // A slab is 16 rows of an A matrix.
    let pairs = comptime![shape.vector / 2];
    let width = comptime![shape.vectors * shape.vector];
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
        let mut grad_output = Array::<Vector<E, Pair>>::new(comptime![4 * shape.parts * slabs]);
        #[unroll]
        for half in 0..2usize {
            let row = first + lane() / 4 + 8 * half;
            inputs[half] = x[row.min(rows - 1) * shape.vectors + column];
            sums[half] = Vector::cast_from(grad_input[row.min(rows - 1) * shape.vectors + column]);
            #[unroll]
            for i in 0..comptime![2 * shape.parts * slabs] {
                let at = (i / 2 / slabs * rows + row.min(rows - 1)) * (shape.rank / 2)
                    + i % (2 * slabs) * 4
                    + lane() % 4;
                grad_output[2 * i + half] =
                    select(row < rows, gradient[at], Vector::new(E::new(0.0f32)));
            }
        }
        #[unroll]
        for part in 0..shape.parts {
            let at = part * x.len() + (first + lane() / 4) * shape.vectors + column;
            let upper = factors::<N>(at, mask);
            let lower = factors::<N>(at + 8 * shape.vectors, mask);
            let kept_upper = dropped::<E, N>(inputs[0], upper);
            let kept_lower = dropped::<E, N>(inputs[1], lower);
            let mut columns = Array::<Vector<E, Pair>>::new(comptime![2 * pairs]);
            #[unroll]
            for j in 0..pairs {
                columns[2 * j] = warp::transpose::<E>(pair_of::<E, N>(kept_upper, j));
                columns[2 * j + 1] = warp::transpose::<E>(pair_of::<E, N>(kept_lower, j));
            }
            let mut grad_dropped = zeros(comptime![4 * pairs]);
            #[unroll]
            for slab in comptime![part * slabs]..comptime![(part + 1) * slabs] {
                let mut straight = Array::<Vector<E, Pair>>::new(4usize);
                let mut transposed = Array::<Vector<E, Pair>>::new(4usize);
                #[unroll]
                for i in 0..4usize {
                    straight[i] = grad_output[4 * slab + i];
                    transposed[i % 2 * 2 + i / 2] = warp::transpose::<E>(grad_output[4 * slab + i]);
                }
                #[unroll]
                for j in 0..pairs {
                    let block = comptime![slab * pairs + j];
                    warp::multiply::<E>(
                        &straight,
                        weights[2 * block],
                        weights[2 * block + 1],
                        &mut grad_dropped,
                        comptime![4 * j],
                    );
                    warp::multiply::<E>(
                        &transposed,
                        columns[2 * j],
                        columns[2 * j + 1],
                        &mut totals,
                        comptime![4 * block],
                    );
                }
            }
            sums[0] += strip_row::<N>(&grad_dropped, 0usize, 0usize, shape) * upper;
            sums[1] += strip_row::<N>(&grad_dropped, 0usize, 1usize, shape) * lower;
        }
        #[unroll]
        for half in 0..2usize {
            let row = first + lane() / 4 + 8 * half;
            if row < rows {
                grad_input[row * shape.vectors + column] = Vector::cast_from(sums[half]);
            }
        }
    }

    #[unroll]
    for i in 0..comptime![2 * shape.parts * slabs] {
        let row = CUBE_POS_Y as usize * comptime![shape.parts * shape.rank] + 8 * i + lane() / 4;
        partials[row * shape.vectors + column] = strip_row::<N>(
            &totals,
            comptime![i / 2 * 4 * pairs],
            comptime![i % 2],
            shape,
        );
    }
}
