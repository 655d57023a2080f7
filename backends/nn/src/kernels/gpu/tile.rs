//! Matmuls of tiles in shared memory, in which each warp computes 16 rows.
//!
//! A result lives in registers in the layout of the tensor cores' 16×8 accumulator: for each 8
//! columns, lane l holds rows l/4 and l/4 + 8 of columns 2·(l mod 4) and the next. Each matmul has
//! a tensor-core form, and a scalar form for f32 and for heads whose width is not a multiple of 16.

use super::warp::{self, Pair, lane, pair, zeros};
use cubecl::cmma::{MatrixIdent, MmaDefinition};
use cubecl::frontend::barrier::copy_async;
use cubecl::prelude::*;

/// The compile-time shape of the attention kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The number of query heads.
    pub queries: usize,
    /// The number of key heads.
    pub keys: usize,
    /// The width of a head in elements.
    pub width: usize,
    /// The width in vectors.
    pub vectors: usize,
    /// The row stride in shared memory, in vectors. One vector of padding avoids bank conflicts.
    pub pitch: usize,
    /// The width in blocks of 8 columns.
    pub blocks: usize,
    /// The rows of a cube's tile: 16 for each warp.
    pub outer: usize,
    /// The rows that a cube streams in one round.
    pub inner: usize,
    pub tensor_cores: bool,
}

/// The first of the 16 rows that this thread's warp owns.
#[cube]
pub fn warp_row() -> usize {
    UNIT_POS as usize / 32 * 16
}

/// The row in the cube's tile of this thread's upper (0) or lower (1) results.
#[cube]
pub fn own_row(half: usize) -> usize {
    warp_row() + lane() / 4 + 8 * half
}

/// The column of this thread's result with this index.
#[cube]
pub fn own_column(index: usize) -> usize {
    index / 4 * 8 + lane() % 4 * 2 + index % 2
}

/// Where one head lies in a matrix in global memory: its offset and row stride, in vectors.
#[derive(CubeType, Clone, Copy)]
pub struct HeadLayout {
    pub offset: usize,
    pub stride: usize,
}

/// The global rows that a tile is read from. Row i is `min(first + i, last)`, plus `jump` if that
/// is at least `boundary`, which skips from a prefix to a suffix. Repeating the last row keeps
/// every value finite, and the causal mask discards the repeats.
#[derive(CubeType, Clone, Copy)]
pub struct RowRange {
    pub first: usize,
    pub last: usize,
    pub boundary: usize,
    pub jump: usize,
}

#[cube]
impl RowRange {
    /// The rows from `first` to `last`, with no jump.
    pub fn consecutive(first: usize, last: usize) -> RowRange {
        RowRange {
            first,
            last,
            boundary: 0,
            jump: 0,
        }
    }
}

/// Starts to copy `rows` rows to `tile`, from its row `at` on. See [`wait_for_copies`].
#[cube]
pub fn fetch<E: Float, N: Size>(
    matrix: &[Vector<E, N>],
    head: &HeadLayout,
    source: &RowRange,
    tile: &mut [Vector<E, N>],
    at: usize,
    #[comptime] rows: usize,
    #[comptime] tiling: Tiling,
) {
    let threads = comptime![2 * tiling.outer];
    #[unroll(tiling.tensor_cores)]
    for round in 0..comptime![(rows * tiling.vectors).div_ceil(threads)] {
        let index = round * threads + UNIT_POS as usize;
        if comptime![(rows * tiling.vectors).is_multiple_of(threads)]
            || index < rows * tiling.vectors
        {
            let (row, column) = (index / tiling.vectors, index % tiling.vectors);
            let clamped = (source.first + row).min(source.last);
            let from = select(clamped < source.boundary, clamped, clamped + source.jump)
                * head.stride
                + head.offset
                + column;
            let to = (at + row) * tiling.pitch + column;
            if comptime![tiling.tensor_cores] {
                copy_async(&matrix[from..from + 1], &mut tile[to..to + 1], 8u32);
            } else {
                tile[to] = matrix[from];
            }
        }
    }
}

/// Waits until every thread's copies have arrived and every thread is done with the previous round.
#[cube]
pub fn wait_for_copies(#[comptime] tiling: Tiling) {
    if comptime![tiling.tensor_cores] {
        gpu_asm!("cp.async.wait_all;");
    }
    sync_cube();
}

/// Adds a 16×16 by 16×16 product to `out[at..at + 8]`. `b` holds two 16×8 halves.
#[cube]
fn multiply<E: Float>(
    a: &Array<Vector<E, Pair>>,
    b: &Array<Vector<E, Pair>>,
    out: &mut Array<f32>,
    #[comptime] at: usize,
) {
    warp::multiply::<E>(a, b[0], b[1], out, at);
    warp::multiply::<E>(a, b[2], b[3], out, comptime![at + 4]);
}

/// Loads four 8×8 blocks for the tensor cores (`ldmatrix`). Each lane gives the address of one row.
#[cube]
fn fragments<E: Float, N: Size>(
    tile: &[Vector<E, N>],
    at: usize,
    #[comptime] transpose: bool,
) -> Array<Vector<E, Pair>> {
    let mma = MmaDefinition::<E, E, f32>::new(16usize, 8usize, 16usize);
    mma.load_matrix::<Vector<E, N>, Pair>(&tile[at..at + 1], MatrixIdent::A, 4usize, transpose)
}

/// The dot products of the warp's rows of `outer` with one round of rows of `inner`, from row `at`.
#[cube]
pub fn dots<E: Float, N: Size>(
    outer: &[Vector<E, N>],
    inner: &[Vector<E, N>],
    at: usize,
    #[comptime] tiling: Tiling,
) -> Array<f32> {
    let mut out = zeros(comptime![tiling.inner / 2]);
    if comptime![tiling.tensor_cores] {
        let left = (warp_row() + lane() % 16) * tiling.pitch + lane() / 16;
        let right = (at + lane() / 16 * 8 + lane() % 8) * tiling.pitch + lane() / 8 % 2;
        #[unroll]
        for step in 0..comptime![tiling.width / 16] {
            let a = fragments::<E, N>(outer, left + 2 * step, false);
            #[unroll]
            for block in 0..comptime![tiling.inner / 16] {
                let b =
                    fragments::<E, N>(inner, right + block * 16 * tiling.pitch + 2 * step, false);
                multiply::<E>(&a, &b, &mut out, comptime![8 * block]);
            }
        }
    } else {
        for column in 0..tiling.width {
            #[unroll]
            for i in 0..comptime![tiling.inner / 2] {
                let a = outer[own_row(i / 2 % 2) * tiling.pitch + column].extract(0usize);
                let b = inner[(at + own_column(i)) * tiling.pitch + column].extract(0usize);
                out[i] += f32::cast_from(a) * f32::cast_from(b);
            }
        }
    }
    out
}

/// Adds `weights · inner` to `out`, for one round of rows of `inner` from row `at`. `weights` is
/// laid out like a result of [`dots`].
#[cube]
pub fn add_weighted<E: Float, N: Size>(
    weights: &Array<f32>,
    inner: &[Vector<E, N>],
    at: usize,
    out: &mut Array<f32>,
    #[comptime] tiling: Tiling,
) {
    if comptime![tiling.tensor_cores] {
        let right = (at + lane() % 16) * tiling.pitch + lane() / 16;
        #[unroll]
        for step in 0..comptime![tiling.inner / 16] {
            let mut a = Array::<Vector<E, Pair>>::new(4usize);
            #[unroll]
            for i in 0..4usize {
                a[i] = Vector::cast_from(pair::<f32>(
                    weights[8 * step + 2 * i],
                    weights[8 * step + 2 * i + 1],
                ));
            }
            #[unroll]
            for block in 0..comptime![tiling.width / 16] {
                let b =
                    fragments::<E, N>(inner, right + step * 16 * tiling.pitch + 2 * block, true);
                multiply::<E>(&a, &b, out, comptime![8 * block]);
            }
        }
    } else {
        for other in 0..4u32 {
            #[unroll]
            for i in 0..comptime![tiling.inner / 2] {
                let weight = plane_shuffle(weights[i], UNIT_POS_PLANE / 4 * 4 + other);
                let row = at + i / 4 * 8 + other as usize * 2 + i % 2;
                for index in 0..comptime![2 * tiling.blocks] {
                    let slot = index / 2 * 4 + (i / 2 % 2) * 2 + index % 2;
                    let column = own_column(slot).min(tiling.width - 1);
                    out[slot] +=
                        weight * f32::cast_from(inner[row * tiling.pitch + column].extract(0usize));
                }
            }
        }
    }
}

/// Writes this thread's results for its upper or lower row, times `factor`. `head` is the index of
/// the target among all heads of all rows of `out`.
#[cube]
pub fn write_row<E: Float>(
    values: &Array<f32>,
    factor: f32,
    out: &mut [Vector<E, Pair>],
    head: usize,
    #[comptime] half: usize,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for block in 0..tiling.blocks {
        let column = own_column(4 * block);
        if comptime![tiling.width.is_multiple_of(8)] || column < tiling.width {
            let at = comptime![4 * block + 2 * half];
            out[head * comptime![tiling.width / 2] + column / 2] =
                Vector::cast_from(pair::<f32>(values[at] * factor, values[at + 1] * factor));
        }
    }
}
